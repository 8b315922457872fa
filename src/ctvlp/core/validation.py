"""Checking what users write: YAML, the names and types of settings, and a stored file's format version."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BeforeValidator, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from ctvlp.core.files import StrPath
from ctvlp.errors import InputError, did_you_mean

MAX_YAML_BYTES = 4 * 2**20
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 500_000


def validate(
    value: Any, kind: Any, source: StrPath | None = None, *, name: str = "", error: type[InputError] = InputError
) -> Any:
    """Check `value` against a type, and return it as pydantic reads it.

    Types are strict: "1" is no number and `True` no 1, unless `kind` says `Strict(False)`.

    Args:
        kind: Any annotation. See `record` and `must_be`.
        source: The file that the value came from.
        name: What the user calls the value, such as "training".
        error: What to raise. Its message reads ``source: name.key: cannot be 3. It must be text.``
    """
    config = ConfigDict(strict=True, arbitrary_types_allowed=True)
    try:
        return TypeAdapter(tuple[kind], config=config).validate_python((value,))[0]
    except ValidationError as found:
        placed = [(_keys(value, problem["loc"][1:]), problem) for problem in found.errors()]
    keys, problem = max(placed, key=lambda pair: len(pair[0]))  # of a union's branches, the one that got furthest
    if problem["type"] == "unknown_key":
        keys, cause, remedy = [*keys, problem["ctx"]["key"]], "is an unknown setting", problem["ctx"]["remedy"]
    else:
        messages = [other["msg"] for at, other in placed if at == keys]
        expected = dict.fromkeys(re.sub(r"^\w+ should |^Value error, ", "", message) for message in messages)
        cause, remedy = f"cannot be {problem['input']!r:.80}", f"It must {' or '.join(expected)}."
    place = ".".join(filter(None, [name, *keys]))
    raise error(cause, remedy, source=": ".join(map(str, filter(None, [source, place]))) or None)


def record(fields: Mapping[str, Any]) -> Any:
    """The type of a mapping that has any of these keys and no other, each with a value of its type."""

    def known_keys(value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError("hold settings by name, as lines of `key: value`")
        for key, remedy in unknown_names(value, fields).items():
            raise PydanticCustomError("unknown_key", "", {"key": str(key), "remedy": remedy})
        return dict(value)

    types = {key: Any if isinstance(kind, str) else kind for key, kind in fields.items()}
    return Annotated[TypedDict("Record", types, total=False), BeforeValidator(known_keys)]  # type: ignore[operator]


def must_be(expected: str, holds: Callable[[Any], object]) -> AfterValidator:
    """A rule for an annotation: ``Annotated[int, must_be("even", lambda count: count % 2 == 0)]``."""

    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"be {expected}")
        return value

    return AfterValidator(check)


def unknown_names(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Those of `names` that are not `known`, each with a remedy: the nearest known name, or else all of them."""
    return {
        name: did_you_mean(name, known) or f"The settings there: {', '.join(sorted(known))}."
        for name in names
        if name not in known
    }


def require_format(version: Any, newest: int, source: StrPath | None, error: type[InputError] = InputError) -> None:
    """Refuse what a later ctvlp wrote."""
    if validate(version, float, source, name="format_version", error=error) > newest:
        cause = f"was written by a newer ctvlp, in format {version:g}; this one reads up to {newest}"
        raise error(cause, "Upgrade ctvlp.", source=source)


def read_yaml(path: Path, error: type[InputError] = InputError, *, as_text: bool = False) -> Any:
    try:
        with path.open("rb") as file:
            return parse_yaml(file.read(MAX_YAML_BYTES + 1), path, error, as_text=as_text)
    except OSError as cause:
        raise error(f"cannot be read ({cause.strerror})", "Check the path.", source=path) from cause


def parse_yaml(
    text: str | bytes, source: StrPath, error: type[InputError] = InputError, *, as_text: bool = False
) -> Any:
    """YAML with scalars as in version 1.2, where ``1e-3`` is a number and ``no`` a word. No key may come twice.

    With `as_text`, every scalar stays text, as a vocabulary's words must.
    """
    if len(text) > MAX_YAML_BYTES:
        raise error(f"is larger than {MAX_YAML_BYTES >> 20} MB", "Check that it is the right file.", source=source)
    try:
        _require_small(text)
        return yaml.load(text, _TextLoader if as_text else _Loader)
    except (yaml.YAMLError, ValueError) as found:
        mark = getattr(found, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(found, 'problem', '')}" if mark else str(found).splitlines()[0]
        remedy = "Save it as UTF-8, indent with spaces, and quote text that starts with * or holds a colon or a comma."
        raise error(f"is not valid YAML ({cause})", remedy, source=source) from found


def _keys(value: Any, location: Iterable[Any]) -> list[str]:
    """The steps of a location that are keys of `value`. The others are positions in lists, or name a union's branch."""
    keys = []
    for step in location:
        if isinstance(value, Mapping) and step in value:
            keys.append(str(step))
            value = value[step]
        elif isinstance(value, list | tuple) and isinstance(step, int) and step < len(value):
            value = value[step]
    return keys


def _require_small(text: str | bytes) -> None:
    """Count the values as aliases would expand them, without building any."""
    count, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = MAX_YAML_VALUES + 1  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_YAML_DEPTH or count > MAX_YAML_VALUES:
            raise ValueError(f"it nests deeper than {MAX_YAML_DEPTH} levels, or holds over {MAX_YAML_VALUES:,} values")


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    yaml_implicit_resolvers = {}  # noqa: RUF012


_TAG = "tag:yaml.org,2002:"
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (f"{_TAG}bool", f"{_TAG}value")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}bool", re.compile(r"^(?:true|false)$", re.IGNORECASE), list("tTfF"))
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"^[-+]?\d*\.?\d+[eE][-+]?\d+$"), list("-+.0123456789"))
