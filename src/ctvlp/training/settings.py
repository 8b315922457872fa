"""Reading a recipe's settings, merging them, and checking them against the dataclasses that they fill."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ctvlp.core.validation import MAX_YAML_DEPTH, parse_yaml, read_yaml, record, validate
from ctvlp.errors import RecipeError

Settings = dict[str, Any]


def read_settings(path: Path) -> Settings:
    settings = read_yaml(path, RecipeError)
    if not isinstance(settings, dict):
        raise RecipeError("is not a recipe", "Start it with a line such as `extends: t3d`.", source=path)
    return settings


def parse_assignment(assignment: str) -> Settings:
    """``a.b=1`` as ``{"a": {"b": 1}}``."""
    key, equals, text = assignment.partition("=")
    if not equals or not 0 < key.count(".") < MAX_YAML_DEPTH:
        remedy = "Write SECTION.NAME=VALUE, such as training.learning_rate=1e-4."
        raise RecipeError("is not a setting", remedy, source=f"--set {assignment:.200}")
    value = parse_yaml(text, f"--set {key}", RecipeError)
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    return value


def merge(base: Settings, *layers: Mapping[str, Any]) -> Settings:
    """Later layers win, key by key. A tower of another `model_type` replaces the earlier one whole."""
    merged = dict(base)
    for layer in layers:
        for key, value in layer.items():
            old = merged.get(key)
            if isinstance(value, dict) and isinstance(old, dict):
                kinds = {
                    settings["model_type"] for settings in (old, value) if isinstance(settings.get("model_type"), str)
                }
                value = value if len(kinds) > 1 else merge(old, value)
            merged[key] = value
    return merged


def field_types(*classes: type) -> dict[str, Any]:
    return {field.name: field.type for cls in classes for field in fields(cls) if field.init}


def require_keys(settings: Any, known: Collection[str], name: str = "", source: Path | None = None) -> None:
    require_types(settings, dict.fromkeys(known, Any), name, source)


def require_types(settings: Any, types: Mapping[str, Any], name: str = "", source: Path | None = None) -> None:
    """Only the types of the settings that were given are compiled, as `TrainingArguments` has over a hundred."""
    given = {key: kind if isinstance(settings, dict) and key in settings else Any for key, kind in types.items()}
    validate(settings, record(given), source, name=name, error=RecipeError)
