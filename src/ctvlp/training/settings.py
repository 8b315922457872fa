"""Reading settings from YAML, and checking them against the dataclasses that they fill."""

import difflib
import re
import typing
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.dataclasses import type_validator

from ctvlp.errors import RecipeError

Settings = dict[str, Any]


class _Loader(yaml.SafeLoader):
    """Scalars as in YAML 1.2, where ``1e-3`` is a number and ``no`` is a word. A key given twice is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_BOOL = "tag:yaml.org,2002:bool"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag != _BOOL]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_BOOL, re.compile(r"^(?:true|false)$", re.IGNORECASE), list("tTfF"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d*\.?\d+[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error).splitlines()[0]
        raise RecipeError(f"is not valid YAML ({cause})", "Correct it; files must be UTF-8.", source=source) from error


def read_settings(path: Path) -> Settings:
    try:
        settings = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise RecipeError(f"cannot be read ({error.strerror})", "Check the path.", source=path) from error
    if not isinstance(settings, dict):
        raise RecipeError("is not a recipe", "Start it with a line such as `extends: t3d`.", source=path)
    return settings


def parse_assignment(assignment: str) -> Settings:
    """``a.b=1`` as ``{"a": {"b": 1}}``."""
    key, equals, text = assignment.partition("=")
    if not equals or "." not in key:
        remedy = "Write SECTION.NAME=VALUE, such as training.learning_rate=1e-4."
        raise RecipeError("is not a setting", remedy, source=f"--set {assignment}")
    value = parse_yaml(text, f"--set {key}")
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


def require_keys(settings: Any, known: Collection[str], prefix: str) -> None:
    if not isinstance(settings, dict):
        raise RecipeError(f"cannot be {settings!r}", "It holds settings by name.", source=prefix.rstrip("."))
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(str(name), list(known), n=1)
            remedy = (
                f"Did you mean {prefix}{close[0]}?" if close else f"The settings there: {', '.join(sorted(known))}."
            )
            raise RecipeError("is an unknown setting", remedy, source=f"{prefix}{name}")


def field_types(*classes: type) -> dict[str, Any]:
    return {field.name: field.type for cls in classes for field in fields(cls) if field.init}


def require_types(settings: Any, types: Mapping[str, Any], prefix: str) -> None:
    require_keys(settings, types, prefix)
    for name, value in settings.items():
        if not isinstance(types[name], str) and not any(_fits(form, types[name]) for form in (value, _floats(value))):
            expected = re.sub(r"<class '(.*?)'>", r"\1", str(types[name]))
            raise RecipeError(f"cannot be {value!r}", f"It must be of the type {expected}.", source=prefix + name)


def _fits(value: Any, expected: Any) -> bool:
    if isinstance(value, bool) and not {bool, Any} & {expected, *typing.get_args(expected)}:
        return False
    try:
        type_validator("value", value, expected)
    except (TypeError, ValueError):
        return False
    return True


def _floats(value: Any) -> Any:
    """A whole number will do where a float is expected."""
    if isinstance(value, dict):
        return {key: _floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_floats(item) for item in value]
    return float(value) if type(value) is int else value
