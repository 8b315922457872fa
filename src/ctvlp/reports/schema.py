"""The form of a vocabulary file: reading it, checking it and merging it into another."""

import difflib
import math
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ctvlp.errors import ReportError
from ctvlp.reports.phrases import phrase_slots
from ctvlp.reports.words import name_key

FORMAT_VERSION = 1
UNSTATED = "unstated"
CUES = (
    *("negation_before", "negation_adjacent", "negation_prefix", "negation_after", "neutral", "plain"),
    *("hedge_before", "hedge_after", "versus", "likely", "aside_before", "aside_after"),
    *("clause_break", "clause_start", "which", "verb", "and", "or", "with", "preposition", "article", "definite"),
    *("neighbour", "earlier", "distance", "advice", "negation_suffix"),
)
HINTS = (
    *("normal", "continuing", "seen", "previously", "side", "refers_back", "lesion", "foreign", "exam", "clinical"),
    *("context_label", "other_exam", "this_exam", "score", "unsure", "doubted", "exception", "focal", "solid_organ"),
)
REGIONS = ("chest", "abdomen", "head")
BURDEN_SCALES = ("severity", "count", "extent", "change")
_MAX_PHRASE_FORMS = 5000

Check = Callable[[Any, str], Any]


class _Invalid(Exception):
    """Holds a cause and a remedy."""


class _TextLoader(yaml.BaseLoader):
    """Reads every value as text, so that the cue ``no`` is not False, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        raise ReportError(
            f"cannot be read ({error.strerror})", "Give a vocabulary's YAML file.", source=path
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        remedy = "Indent with spaces, and quote a phrase that starts with * or holds a colon, a comma or a ?."
        raise ReportError(f"is not valid YAML ({line}{error.problem})", remedy, source=path) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ReportError("is not YAML text in UTF-8", "Save it as UTF-8.", source=path) from error


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str) or not name_key(value):
        raise _Invalid(f"{where} holds {value!r:.60} where a word or a phrase belongs", "Write it as text, in quotes.")
    return value.strip()


def _phrase(value: Any, where: str) -> str:
    if set(_text(value, where)) & set("?\\[]()^${}+"):
        remedy = "Use plain words, `a|b` for either of two, and * at a word's start or end."
        raise _Invalid(f"{where} has {value!r}, but a phrase is not a regular expression", remedy)
    try:
        if math.prod(map(len, phrase_slots(value))) > _MAX_PHRASE_FORMS:
            raise ValueError("it has too many combinations")
    except ValueError as error:
        raise _Invalid(f"{where} has the phrase {value!r}, but {error}", "Write it as several phrases.") from None
    return value.strip()


def _number(value: Any, where: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise _Invalid(f"{where} holds {value!r:.60} where a number belongs", "Write one such as 0.5.")


def _size(value: Any, where: str) -> float:
    if (size := _number(value, where)) <= 0:
        raise _Invalid(f"{where} is {value!r:.60}", "Give a size in mm above 0.")
    return size


def _organ(value: Any, where: str) -> str | None:
    return None if value in (None, "", "~", "null", "none") else _text(value, where)


def _one_of(*choices: str) -> Check:
    def check(value: Any, where: str) -> str:
        if str(value).lower() not in choices:
            raise _Invalid(f"{where} is {value!r:.60}", f"Use {' or '.join(choices)}.")
        return str(value).lower()

    return check


def _list_of(item: Check) -> Check:
    def check(value: Any, where: str) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise _Invalid(f"{where} must be a list", "Write it in brackets: [first, second].")
        return [item(entry, where) for entry in value]

    return check


def _mapping(value: Any, where: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise _Invalid(f"{where or 'the vocabulary'} must be a mapping", "Write it as lines of `key: value`.")
    return value


def _named(item: Check, key: Check = _text) -> Check:
    return lambda value, where: {key(k, where): item(v, f"{where}.{k}") for k, v in _mapping(value, where).items()}


def _record(**fields: Check) -> Check:
    def check(value: Any, where: str) -> dict[str, Any]:
        prefix = f"{where}." if where else ""
        for key in _mapping(value, where):
            if key not in fields:
                close = difflib.get_close_matches(str(key), fields, n=1)
                remedy = f"Did you mean {close[0]}?" if close else f"The keys there are {', '.join(fields)}."
                raise _Invalid(f"{prefix}{key} is not a key of a vocabulary", remedy)
        return {key: fields[key](entry, prefix + key) for key, entry in value.items()}

    return check


_phrases = _list_of(_phrase)
_rule = _record(
    terms=_phrases,
    sites=_list_of(_text),
    skip_sites=_list_of(_text),
    near=_phrases,
    not_near=_phrases,
    means=_one_of("present", "absent", "uncertain", "implied", "overriding"),
)
_finding = _record(
    organ=_organ,
    typical_mm=_size,
    aliases=_list_of(_text),
    sites=_list_of(_text),
    terms=_phrases,
    rules=_list_of(_rule),
    ignore=_phrases,
    anywhere=_one_of("true", "false"),
    replace=_one_of("true", "false"),
)
_vocabulary = _record(
    format_version=_number,
    extends=_one_of("default", *REGIONS),
    region=_one_of(*REGIONS),
    regions=_named(_record(core=_phrases, edge=_phrases)),
    labels=_list_of(_text),
    sides=_record(left=_phrases, right=_phrases, bilateral=_phrases),
    sections=_record(describing=_named(_list_of(_text)), context=_named(_list_of(_text))),
    cues=_record(**dict.fromkeys(CUES, _phrases)),
    burden=_record(**dict.fromkeys(BURDEN_SCALES, _named(_number, _phrase))),
    sites=_named(_phrases),
    organs=_named(_list_of(_text)),
    findings=_named(_finding),
    hints=_record(**dict.fromkeys(HINTS, _phrases)),
)


def resolve(data: Any, default: Callable[[str], dict[str, Any]], source: Path | None = None) -> dict[str, Any]:
    """Check `data`, and give it whole: merged into the default vocabulary if it extends that."""
    try:
        version = _number(_mapping(data, "").get("format_version", FORMAT_VERSION), "format_version")
        if version > FORMAT_VERSION:
            raise _Invalid(f"the vocabulary has format {version:g}, newer than {FORMAT_VERSION}", "Upgrade ctvlp.")
        checked = _vocabulary(data, "")
        base = default(checked.pop("extends")) if "extends" in checked else {}
        findings = _merge_findings(base.pop("findings", {}), checked.pop("findings", {}))
        whole = merge(base, checked) | {"findings": findings, "format_version": FORMAT_VERSION}
        _check_references(whole)
    except _Invalid as error:
        raise ReportError(*error.args, source=source) from None
    return whole


def merge(base: Any, extra: Any) -> Any:
    if isinstance(base, dict) and isinstance(extra, dict):
        return base | {key: merge(base.get(key), value) for key, value in extra.items()}
    if isinstance(base, list) and isinstance(extra, list):
        return base + [entry for entry in extra if entry not in base]
    return extra


def _merge_findings(base: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    known = {name_key(alias): name for name, entry in base.items() for alias in (name, *entry.get("aliases", ()))}
    for name, entry in extra.items():
        name = known.get(name_key(name), name)
        base[name] = entry if entry.pop("replace", None) == "true" else merge(base.get(name), entry)
    return base


def _check_references(data: dict[str, Any]) -> None:
    if not any(phrases for cue, phrases in data.get("cues", {}).items() if cue.startswith("negation")):
        remedy = "Add the line `extends: default` to build on the default vocabulary, or list cues.negation_before."
        raise _Invalid("the vocabulary has no negation cue, so it would read every denial as a finding", remedy)
    sites, organs = data.get("sites", {}), data.get("organs", {})
    for organ, parts in organs.items():
        _require_known(parts, sites, f"organs.{organ}")
    owners: dict[str, str] = {}
    for name, entry in data["findings"].items():
        for alias in (name, *entry.get("aliases", ())):
            if owners.setdefault(name_key(alias), name) != name:
                raise _Invalid(f"{alias!r} names both {owners[name_key(alias)]!r} and {name!r}", "Keep one of them.")
        if entry.get("organ"):
            _require_known([entry["organ"]], organs | sites, f"findings.{name}.organ")
        _require_known(entry.get("sites", ()), [*sites, UNSTATED], f"findings.{name}.sites")
        for rule in entry.get("rules", ()):
            if not rule.get("terms"):
                raise _Invalid(f"a rule of findings.{name} has no terms", "List the words that it looks for.")
            _require_known(rule.get("sites", ()), [*sites, UNSTATED], f"findings.{name}.rules")


def _require_known(names: Any, known: Any, where: str) -> None:
    for name in names:
        if name not in known:
            remedy = f"Add it to sites, check for the line `extends: default`, or use one of: {', '.join(known)}."
            raise _Invalid(f"{where} names {name!r}, which is not defined", remedy)
