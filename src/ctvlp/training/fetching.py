"""`ctvlp fetch`: the models that recipes need, gathered into a bundle."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ctvlp.conversion import RELEASES, hub_files
from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages
from ctvlp.errors import RecipeError, warn
from ctvlp.hub.bundles import WHOLE_MODEL, write_bundle
from ctvlp.hub.terms import base_models
from ctvlp.inference.task import task_of
from ctvlp.models.pretrained import is_on_hub
from ctvlp.training.recipes import Recipe, load_recipe


def fetch(recipes: Sequence[Recipe], models: Sequence[str], out: StrPath, stages: Stages) -> dict[str, Any]:
    """Gather what the recipes read, and any further `models`, into the bundle `out`. Returns what it holds."""
    if not recipes and not models:
        raise RecipeError("there is nothing to fetch", "Name a recipe, or a model with --model.")
    names = [name for recipe in recipes for name in needed_models(recipe)]
    repos = {}
    for name in dict.fromkeys([*names, *(name for name in models if name not in RELEASES)]):
        if is_on_hub(name):
            repos[name] = WHOLE_MODEL
        elif Path(name).exists():
            warn(f"{name} is on this disk, so it is not in the bundle. Carry it too.")
        else:
            raise RecipeError("is neither a repo id nor a folder", "Correct the name.", source=name)
    released = hub_files(name for name in [*models, *(recipe.method for recipe in recipes)] if name in RELEASES)
    wordnet = any(task_of(recipe.classes.config).needs_wordnet for recipe in recipes)
    return write_bundle(repos | released, out, wordnet=wordnet, stages=stages)


def needed_models(recipe: Recipe) -> list[str]:
    defaults = asdict(recipe.classes.processor.settings_class())
    return list(base_models(asdict(recipe) | {"processor": defaults | recipe.processor}).values())


def load_recipes(names: Sequence[StrPath], preset: str | None, assignments: Sequence[str]) -> list[Recipe]:
    """An assignment holds for the recipes that have its setting. One that none has is an error."""
    taken: dict[StrPath, list[str]] = {name: [] for name in names}
    for assignment in assignments:
        refusals = []
        for name in taken:
            try:
                load_recipe(name, preset, [*taken[name], assignment])
                taken[name].append(assignment)
            except RecipeError as error:
                refusals.append(error)
        if refusals and len(refusals) == len(taken):
            raise refusals[-1]
    return [load_recipe(name, preset, taken[name]) for name in taken]
