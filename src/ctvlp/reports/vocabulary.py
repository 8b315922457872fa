"""The words that the parser knows, indexed for searching, and the form of the file that holds them."""

import copy
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, Strict

from ctvlp.core.files import StrPath
from ctvlp.core.validation import must_be, read_yaml, record, require_format, validate
from ctvlp.errors import ReportError
from ctvlp.reports.words import PhraseIndex, Tag, name_key, phrase_slots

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
CT_RATE_FINDINGS = (
    *("Medical material", "Arterial wall calcification", "Cardiomegaly", "Pericardial effusion"),
    *("Coronary artery wall calcification", "Hiatal hernia", "Lymphadenopathy", "Emphysema", "Atelectasis"),
    *("Lung nodule", "Lung opacity", "Pulmonary fibrotic sequela", "Pleural effusion", "Mosaic attenuation pattern"),
    *("Peribronchial thickening", "Consolidation", "Bronchiectasis", "Interlobular septal thickening"),
)
MERLIN_FINDINGS = (
    *("submucosal_edema", "renal_hypodensities", "aortic_valve_calcification", "coronary_calcification", "thrombosis"),
    *("metastatic_disease", "pancreatic_atrophy", "renal_cyst", "osteopenia", "surgically_absent_gallbladder"),
    *("atelectasis", "abdominal_aortic_aneurysm", "anasarca", "hiatal_hernia", "lymphadenopathy", "prostatomegaly"),
    *("biliary_ductal_dilation", "cardiomegaly", "splenomegaly", "hepatomegaly", "atherosclerosis", "ascites"),
    *("pleural_effusion", "hepatic_steatosis", "appendicitis", "gallstones", "hydronephrosis", "bowel_obstruction"),
    *("free_air", "fracture"),
)
_FILES = {"default": "vocabulary.yaml", "chest": "vocabulary.yaml", "abdomen": "abdomen.yaml", "head": "head.yaml"}


@dataclass(frozen=True, eq=False)
class Rule:
    """One way in which a report speaks of a finding."""

    finding: str
    sites: frozenset[str] = frozenset()
    needs_near: bool = False
    means: str = "present"
    skip_sites: frozenset[str] = frozenset()


class Vocabulary:
    """Findings, anatomy and cue words. Build one with `default`, `load` or `from_dict`.

    One that holds the default's findings looks up any other name in the shipped abdomen and head vocabularies.

    Attributes:
        findings: The names of its findings. `definitions` has the entry of each, as in the YAML file.
        organs: The organs whose sentences `parse_report` gathers by default.
        region: The part of the body whose reports it reads, or None.
        fingerprint: A digest of the content.

    Example:
        >>> Vocabulary.default().organ_of("cholelithiasis")
        'gallbladder'
        >>> Vocabulary.default("head").default_findings[0]
        'Intracranial hemorrhage'
    """

    def __init__(self, data: dict[str, Any]) -> None:
        self._data, self.definitions = data, data["findings"]
        self._names = dict(_spellings(self.definitions))
        self._extends_default = all(name_key(name) in self._names for name in CT_RATE_FINDINGS)
        self.findings: tuple[str, ...] = tuple(self.definitions)
        mapped = [entry["organ"] for entry in self.definitions.values() if entry.get("organ")]
        self.organs: tuple[str, ...] = tuple(dict.fromkeys([*data.get("organs", ()), *mapped]))
        self.region: str | None = data.get("region")
        self.fingerprint = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]

    @staticmethod
    def default(region: str = "chest") -> "Vocabulary":
        """The shipped English vocabulary of a region: ``chest``, ``abdomen`` or ``head``."""
        if region not in _FILES:
            raise ReportError(f"there is no vocabulary for the region {region!r}", f"Use {' or '.join(REGIONS)}.")
        return _shipped(_FILES[region])

    @classmethod
    def load(cls, path: StrPath) -> "Vocabulary":
        """Read a YAML file. With ``extends: default`` it adds to the default vocabulary; without, it replaces it."""
        return cls(_resolve(read_yaml(Path(path), ReportError, as_text=True), Path(path)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Vocabulary":
        return cls(_resolve(data))

    def to_dict(self) -> dict[str, Any]:
        """The whole vocabulary, fit for JSON, so that a saved model reads reports as it did in training."""
        return copy.deepcopy(self._data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self._data,)  # without the index, whose cache would change a dataset's fingerprint

    @cached_property
    def default_findings(self) -> tuple[str, ...]:
        """What is labelled unless findings are named: the region's usual ones, and whichever a user's file adds."""
        if not self._extends_default:
            return self.findings
        shipped = Vocabulary.default(self.region or "chest")
        added = (name for name in self.findings if name not in shipped.findings)
        return tuple(dict.fromkeys([*self._data.get("labels", CT_RATE_FINDINGS), *added]))

    def for_region(self, region: str) -> "Vocabulary":
        """The shipped vocabulary of `region`, with whatever this one adds to the default."""
        return self if region == (self.region or "chest") else _for_region(self, region)

    @cached_property
    def all_regions(self) -> tuple["Vocabulary", ...]:
        """Vocabularies that between them know every region's findings. The others hold the chest's too."""
        return (self.for_region("abdomen"), self.for_region("head")) if self._extends_default else (self,)

    def owner(self, finding: str) -> "Vocabulary | None":
        """The vocabulary that defines a finding: this one, or else that of another region."""
        key = name_key(finding)
        if key in self._names:
            return self
        others = REGIONS if self._extends_default else ()
        return next((self.for_region(other) for other in others if key in Vocabulary.default(other)._names), None)

    def region_of(self, finding: str) -> str | None:
        """The region that a report must cover for no mention to mean absent. None if any will do."""
        owner, name = self.owner(finding), self.canonical(finding)
        if owner is None or owner.region is None or name not in Vocabulary.default(owner.region).findings:
            return None
        if owner.definitions[name].get("anywhere") == "true":
            return None
        is_usual = name in map(owner.canonical, owner.default_findings)
        return "chest" if name in Vocabulary.default().findings and not is_usual else owner.region

    def canonical(self, finding: str) -> str | None:
        """The vocabulary's name for a finding, or None if it has none."""
        return (self.owner(finding) or self)._names.get(name_key(finding))

    def knows(self, finding: str) -> bool:
        return self.canonical(finding) is not None

    def organ_of(self, finding: str) -> str | None:
        return (self.owner(finding) or self).definitions.get(self.canonical(finding), {}).get("organ")

    def names_of(self, finding: str) -> tuple[str, ...]:
        """A finding's name in the vocabulary that defines it, and its aliases."""
        name = self.canonical(finding)
        return (name, *(self.owner(finding) or self).definitions[name].get("aliases", ())) if name else ()

    def sites_of(self, organ: str) -> frozenset[str]:
        """The sites that make up an organ. A site is an organ too; any other name has none."""
        for name in (organ, organ.lower()):
            if name in self._data.get("organs", ()):
                return frozenset(self._data["organs"][name])
            if name in self._data.get("sites", ()):
                return frozenset([name])
        return frozenset()

    @cached_property
    def headings(self) -> dict[str, tuple[str, bool]]:
        """For each heading's `name_key`: its section, and whether that describes this scan."""
        return {
            name_key(heading): (section, kind == "describing")
            for kind, sections in self._data.get("sections", {}).items()
            for section, headings in sections.items()
            for heading in (section, *headings)
        }

    @cached_property
    def index(self) -> PhraseIndex:
        return PhraseIndex(self._tagged_phrases())

    def _tagged_phrases(self) -> Iterator[tuple[str, Tag]]:
        for kind, table in (("cue", "cues"), ("negated", "negated"), ("site", "sites"), ("laterality", "sides")):
            for name, phrases in self._data.get(table, {}).items():
                yield from ((phrase, (kind, name)) for phrase in phrases)
                yield from ((phrase, ("unassessed", None)) for phrase in phrases if name.startswith("unassessed"))
        for region, words in self._data.get("regions", {}).items():
            for part, phrases in words.items():
                yield from ((phrase, ("region", (region, part == "core"))) for phrase in phrases)
        for scale, values in self._data.get("burden", {}).items():
            yield from ((phrase, ("grade", (scale, value))) for phrase, value in values.items())
        for hint, phrases in self._data.get("hints", {}).items():
            yield from ((phrase, (hint, None)) for phrase in phrases)
        for name, entry in self.definitions.items():
            yield from ((phrase, ("ignore", name)) for phrase in entry.get("ignore", ()))
            names = [name_key(alias) for alias in (name, *entry.get("aliases", ()))]
            plain = {"terms": names + entry.get("terms", []), "sites": entry.get("sites", ())}
            for given in (plain, *entry.get("rules", ())):
                sites = frozenset(given.get("sites", ()))
                skipped = frozenset(given.get("skip_sites", ()))
                rule = Rule(name, sites, bool(given.get("near")), given.get("means", "present"), skipped)
                for key, kind in (("terms", "term"), ("near", "near"), ("not_near", "not_near")):
                    yield from ((phrase, (kind, rule)) for phrase in given.get(key, ()))


def as_vocabulary(given: Any) -> Vocabulary:
    """From a file, a dict or a `Vocabulary`. None stands for the default."""
    if given is None or isinstance(given, Vocabulary):
        return given or Vocabulary.default()
    return Vocabulary.from_dict(given) if isinstance(given, dict) else Vocabulary.load(given)


@cache
def _shipped(file: str) -> Vocabulary:
    return Vocabulary.load(Path(__file__).with_name(file))


@lru_cache(maxsize=16)
def _for_region(vocabulary: Vocabulary, region: str) -> Vocabulary:
    shipped, base = Vocabulary.default(region), Vocabulary.default(vocabulary.region or "chest")
    if vocabulary == base:
        return shipped
    if not vocabulary._extends_default:
        remedy = "Add the line `extends: default` to it, or name no region."
        raise ReportError(f"the vocabulary replaces the default, so it has no words for the {region}", remedy)
    tables = {table: entry for table, entry in vocabulary.to_dict().items() if table not in ("region", "labels")}
    changed = {name: entry for name, entry in tables.pop("findings").items() if entry != base.definitions.get(name)}
    whole = merge(shipped.to_dict(), tables)
    whole["findings"] |= changed
    return Vocabulary(whole)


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


def _resolve(data: Any, source: Path | None = None) -> dict[str, Any]:
    """Check `data`, and give it whole: merged into a shipped vocabulary if it extends one."""
    if isinstance(data, Mapping) and "format_version" in data:
        version = validate(data["format_version"], _Number, source, name="format_version", error=ReportError)
        require_format(version, FORMAT_VERSION, source, ReportError)
    checked = validate(data, _VOCABULARY, source, error=ReportError)
    base = Vocabulary.default(checked.pop("extends")).to_dict() if "extends" in checked else {}
    findings = base.pop("findings", {})
    known = dict(_spellings(findings))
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


def _spellings(findings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The `name_key` of each finding's name and of each of its aliases, with that name."""
    for name, entry in findings.items():
        yield from ((name_key(alias), name) for alias in (name, *entry.get("aliases", ())))


def _check_references(data: dict[str, Any], source: Path | None) -> None:
    if not any(phrases for cue, phrases in data.get("cues", {}).items() if cue.startswith("negation")):
        remedy = "Add the line `extends: default` to build on the default vocabulary, or list cues.negation_before."
        cause = "the vocabulary has no negation cue, so it would read every denial as a finding"
        raise ReportError(cause, remedy, source=source)
    owners: dict[str, str] = {}
    for key, name in _spellings(data["findings"]):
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
