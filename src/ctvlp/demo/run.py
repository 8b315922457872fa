"""`ctvlp demo`: make phantoms, train the small T3D on them, and score it on phantoms that it never saw."""

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache

from ctvlp.core.files import StrPath, contents, locked, require_free
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.tables.io import read_table
from ctvlp.demo.cohort import write_cohort
from ctvlp.errors import ModelError, OutputError, RecipeError, warn
from ctvlp.evaluation import evaluate
from ctvlp.inference.explain.explaining import write_explanations
from ctvlp.training import Recipe, load_recipe, train
from ctvlp.training.recipes import RECIPE_FILE

logger = logging.getLogger(__name__)

EXPLAINED = "Lung nodule"
_TEXT_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def run_demo(out: StrPath, count: int, assignments: Sequence[str] = (), stages: Stages = unwatched) -> dict[str, Any]:
    """Returns the test metrics. A step whose result is in `out` already is not repeated."""
    folder = Path(out)
    manifest, model = folder / "manifest.csv", folder / "model"
    evaluation, explanation = folder / "evaluation", folder / "explanation"
    recipe = load_recipe("t3d", "small", assignments)
    with locked(folder), tempfile.TemporaryDirectory() as downloads:
        if is_trained := (model / "config.json").exists():
            _note_earlier_model(model, recipe)
        else:
            for results in (evaluation, explanation):  # they would pass for the new model's
                require_free(results)
            towers = {"text": _fetch(recipe.towers.get("text"), downloads)}
        _ensure_phantoms(manifest, count, stages)
        if not is_trained:
            train(recipe, [manifest], model, stages=stages, local_towers=towers)
        if not contents(evaluation):
            evaluate([model], [manifest], evaluation, stages=stages, erase=40)
        if not contents(explanation):
            # A few phantoms may not teach this label. The map then carries a note that says so.
            write_explanations(model, first_test_scan(folder), EXPLAINED, explanation, force=True, stages=stages)
    try:
        return json.loads((evaluation / "metrics.json").read_bytes())
    except (OSError, ValueError) as error:
        raise OutputError("has no readable metrics.json", "Remove it, and run again.", source=evaluation) from error


def _ensure_phantoms(manifest: Path, count: int, stages: Stages) -> None:
    if not manifest.exists():
        with stages("Making phantoms") as progress:
            write_cohort(manifest.parent, count, progress=progress)
    elif not manifest.with_name("phantoms").is_dir():
        raise OutputError("is not the demo's", "Choose another --out.", source=manifest)
    elif (made := len(read_table(manifest))) != count:
        warn(f"has {made} phantoms already, which are used in place of {count}.", source=manifest.parent)


def _note_earlier_model(model: Path, recipe: Recipe) -> None:
    logger.info("%s is trained already. Remove %s to start over.", model, model.parent)
    earlier = load_recipe(model / RECIPE_FILE) if (model / RECIPE_FILE).exists() else recipe
    earlier.data.findings = earlier.data.findings if recipe.data.findings else None  # the run filled them in
    if earlier != recipe:
        warn("was trained with other settings, and these results are for those. Choose another --out.", source=model)


def first_test_scan(out: StrPath) -> str:
    """One with the finding that the demo explains, if there is any."""
    table = read_table(Path(out) / "manifest.csv").sort_values(EXPLAINED, ascending=False, kind="stable")
    return str(Path(out) / table["volume"][table["split"] == "test"].iloc[0])


def _fetch(name: str | None, downloads: str) -> str:
    """A folder that holds the text encoder. The user's Hub cache is read, but never written."""
    if not name:
        raise RecipeError("names no text encoder", "Set it to a repo id or a folder.", source="towers.text")
    try:
        if Path(name).is_dir():
            return name
        cached = [try_to_load_from_cache(name, file) for file in _TEXT_FILES]
        if all(isinstance(path, str) for path in cached):
            return str(Path(str(cached[0])).parent)
        return snapshot_download(name, allow_patterns=[*_TEXT_FILES, "README.md"], cache_dir=downloads)
    except (OSError, ValueError) as error:
        remedy = "Connect to the internet, or give a folder that holds it: --set towers.text=DIR."
        raise ModelError("the demo's text encoder could not be downloaded", remedy, source=name) from error
