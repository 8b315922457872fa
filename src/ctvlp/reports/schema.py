"""The form of a vocabulary file: checking it, and merging it into another."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Strict

from ctvlp.core.validation import must_be, record, require_format, validate
from ctvlp.errors import ReportError
from ctvlp.reports.phrases import phrase_slots
from ctvlp.reports.words import name_key

FORMAT_VERSION = 1
UNSTATED = "unstated"
CUES = (
    *("negation_before", "negation_adjacent", "negation_prefix", "negation_after", "neutral", "plain"),
    *("hedge_before", "hedge_after", "versus", "likely", "aside_before", "aside_after"),
    *("clause_break", "clause_start", "which", "verb", "and", "or", "with", "preposition", "article", "definite"),
    *("neighbour", "earlier", "distance", "advice", "negation_suffix", "unassessed_before", "unassessed_after"),
)
HINTS = (
    *("normal", "continuing", "seen", "previously", "side", "refers_back", "lesion", "foreign", "exam", "clinical"),
    *("context_label", "other_exam", "this_exam", "score", "unsure", "doubted", "exception", "focal", "solid_organ"),
    *("negator", "auxiliary", "unchanged", "nondiagnostic", "additional"),
)
REGIONS = ("chest", "abdomen", "head")
BURDEN_SCALES = ("severity", "count", "extent", "change")


def _phrase(text: str) -> str:
    if set(text) & set("?\\[]()^${}+"):
        raise ValueError("be plain words, not a regular expression: `a|b` is either of two, and * any letters")
    try:
        phrase_slots(text)
    except ValueError as error:
        raise ValueError(f"be written as several phrases, since {error}") from None
    return text


def _one_of(*choices: str) -> Any:
    return Annotated[Literal[choices], BeforeValidator(lambda value: str(value).lower())]


_Text = Annotated[str, must_be("a word or a phrase", name_key), AfterValidator(str.strip)]
_Phrase = Annotated[_Text, AfterValidator(_phrase)]
_Texts = Annotated[list[_Text], Strict(False)]
_Phrases = Annotated[list[_Phrase], Strict(False)]
_Number = Annotated[float, Field(strict=False, allow_inf_nan=False)]
_Organ = Annotated[_Text | None, BeforeValidator(lambda name: None if name in ("", "~", "null", "none") else name)]
_RULE = record(
    {
        **dict.fromkeys(("terms", "near", "not_near"), _Phrases),
        **dict.fromkeys(("sites", "skip_sites"), _Texts),
        "means": _one_of("present", "absent", "uncertain", "implied", "overriding"),
    }
)
_FINDING = record(
    {
        **dict.fromkeys(("terms", "ignore"), _Phrases),
        **dict.fromkeys(("aliases", "sites"), _Texts),
        **dict.fromkeys(("anywhere", "replace"), _one_of("true", "false")),
        "organ": _Organ,
        "typical_mm": Annotated[_Number, Field(gt=0)],
        "rules": Annotated[list[_RULE], Strict(False)],  # type: ignore[valid-type]
    }
)
_EXTENT = record(dict.fromkeys(("core", "edge"), _Phrases))
_VOCABULARY = record(
    {
        "format_version": _Number,
        "extends": _one_of("default", *REGIONS),
        "region": _one_of(*REGIONS),
        "regions": dict[_Text, _EXTENT],  # type: ignore[valid-type]
        "labels": _Texts,
        "sections": record(dict.fromkeys(("describing", "context"), dict[_Text, _Texts])),
        "cues": record(dict.fromkeys(CUES, _Phrases)),
        "negated": record(dict.fromkeys(CUES, _Phrases)),
        "burden": record(dict.fromkeys(BURDEN_SCALES, dict[_Phrase, _Number])),
        "sides": record(dict.fromkeys(("left", "right", "bilateral"), _Phrases)),
        "sites": dict[_Text, _Phrases],
        "organs": dict[_Text, _Texts],
        "findings": dict[_Text, _FINDING],  # type: ignore[valid-type]
        "hints": record(dict.fromkeys(HINTS, _Phrases)),
    }
)


def resolve(data: Any, default: Callable[[str], dict[str, Any]], source: Path | None = None) -> dict[str, Any]:
    """Check `data`, and give it whole: merged into a shipped vocabulary if it extends one."""
    if isinstance(data, Mapping) and "format_version" in data:
        version = validate(data["format_version"], _Number, source, name="format_version", error=ReportError)
        require_format(version, FORMAT_VERSION, source, ReportError)
    checked = validate(data, _VOCABULARY, source, error=ReportError)
    base = default(checked.pop("extends")) if "extends" in checked else {}
    findings = base.pop("findings", {})
    known = dict(spellings(findings))
    for name, entry in checked.pop("findings", {}).items():
        name = known.get(name_key(name), name)
        findings[name] = entry if entry.pop("replace", None) == "true" else merge(findings.get(name), entry)
    whole = merge(base, checked) | {"findings": findings, "format_version": FORMAT_VERSION}
    _check_references(whole, source)
    return whole


def merge(base: Any, extra: Any) -> Any:
    if isinstance(base, dict) and isinstance(extra, dict):
        return base | {key: merge(base.get(key), value) for key, value in extra.items()}
    if isinstance(base, list) and isinstance(extra, list):
        return base + [entry for entry in extra if entry not in base]
    return extra


def spellings(findings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The `name_key` of each finding's name and of each of its aliases, with that name."""
    for name, entry in findings.items():
        yield from ((name_key(alias), name) for alias in (name, *entry.get("aliases", ())))


def _check_references(data: dict[str, Any], source: Path | None) -> None:
    if not any(phrases for cue, phrases in data.get("cues", {}).items() if cue.startswith("negation")):
        remedy = "Add the line `extends: default` to build on the default vocabulary, or list cues.negation_before."
        cause = "the vocabulary has no negation cue, so it would read every denial as a finding"
        raise ReportError(cause, remedy, source=source)
    owners: dict[str, str] = {}
    for key, name in spellings(data["findings"]):
        if owners.setdefault(key, name) != name:
            raise ReportError(f"{key!r} names both {owners[key]!r} and {name!r}", "Keep one of them.", source=source)

    def require_defined(names: Iterable[str], defined: list[str], where: str) -> None:
        if undefined := [name for name in names if name not in defined]:
            remedy = f"Add it to sites, check for the line `extends: default`, or use one of: {', '.join(defined)}."
            raise ReportError(f"{where} names {undefined[0]!r}, which is not defined", remedy, source=source)

    sites, organs = list(data.get("sites", ())), data.get("organs", {})
    for organ, parts in organs.items():
        require_defined(parts, sites, f"organs.{organ}")
    for name, entry in data["findings"].items():
        require_defined(filter(None, [entry.get("organ")]), [*organs, *sites], f"findings.{name}.organ")
        for rule in (entry, *entry.get("rules", ())):
            require_defined(rule.get("sites", []) + rule.get("skip_sites", []), [*sites, UNSTATED], f"findings.{name}")
        if not all(rule.get("terms") for rule in entry.get("rules", ())):
            raise ReportError(f"a rule of findings.{name} has no terms", "List the words to find.", source=source)
