"""A resolved recipe with nothing in it that belongs to the machine it ran on."""

from collections.abc import Iterator, Mapping
from typing import Any

from ctvlp.hub.terms import base_models
from ctvlp.models.base.repo_ids import is_on_hub

WITHHELD = "(local)"
_SECTIONS = ("towers", "model", "processor", "data")
_CHOICES = ("lr_scheduler_type", "optim", "bf16", "eval_strategy", "save_strategy", "sampler")
"""Settings whose text is one of a few fixed words."""


def public_recipe(recipe: Mapping[str, Any], saved: Any) -> dict[str, Any]:
    """Numbers and switches stay. Text stays only if it names a Hub repo, is a fixed choice, or is in `saved`.

    `saved` is the config and the processor's settings, which get published anyway. So a new setting that takes a
    path is withheld without being listed here.
    """
    public = {*texts_in(saved), *filter(is_on_hub, base_models(recipe).values())}

    def screened(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: screened(item, name) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [screened(item) for item in value]
        is_plain = value is None or isinstance(value, int | float)
        return value if is_plain or (isinstance(value, str) and (key in _CHOICES or value in public)) else WITHHELD

    training = {name: screened(value, name) for name, value in recipe["training"].items() if "hub" not in name}
    sections = {name: screened(recipe[name]) for name in _SECTIONS}
    sections["training"] = {name: value for name, value in training.items() if value != WITHHELD}
    return {"method": recipe["method"], "preset": recipe["preset"], **sections}


def texts_in(tree: Any) -> Iterator[str]:
    """Every string among the values of nested dicts and lists."""
    if isinstance(tree, str):
        yield tree
    elif isinstance(tree, Mapping | list | tuple):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from texts_in(item)
