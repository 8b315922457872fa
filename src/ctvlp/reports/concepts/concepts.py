"""Mined concepts: what a report says of each, and whether they support a label."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ctvlp.core.files import StrPath
from ctvlp.core.validation import record, require_format, validate
from ctvlp.errors import ModelError
from ctvlp.reports.concepts.labels import finding_of, is_negated, needs_other_studies
from ctvlp.reports.concepts.lexicon import Stems, is_shipped, organs
from ctvlp.reports.concepts.phrases import LOBES, SIDES, SIZES, Phrase, label_parts, read_phrases
from ctvlp.reports.parsing import parse_report
from ctvlp.reports.scope import Stance
from ctvlp.reports.vocabulary import REGIONS, Vocabulary
from ctvlp.reports.words import name_key

FORMAT_VERSION = 2
PRESENT, ABSENT, UNKNOWN = 1, 0, -1
PUBLIC_PATIENTS, PUBLIC_REPORTS = 20, 100
"""A word that ctvlp does not ship is published if this many patients share it; or, without their ids, reports."""
_CACHED_PHRASES = 100_000
_REMEDY = "Copy it back from the original. Without the file, the model cannot tell which labels it knows."


@dataclass
class Concept:
    """One thing that many patients' reports describe.

    Attributes:
        wordings: The reports' phrases for it, the commonest first, each with the number of patients who share it.
        stems: The stems that a phrase must have to state it.
        places: Those of them that are anatomy.
        context: Other stems that often go with it.
        patients: How many patients' reports affirm it.
        is_taught: False if nearly every report affirms it, so that only its qualifiers can be learned.
        qualifiers: The sides, lobes and sizes that can be learned, each with its number of patients.
        cuts: The mm below which it is small, and above which it is large: thirds of its measurements.
        implied_by: The positions of concepts that mostly come with it. If one is present and this concept is
            not mentioned, its label is unknown.
        has_patient_ids: Whether its counts are of named patients. Otherwise one patient may have counted many times.
    """

    wordings: dict[str, int]
    stems: list[str]
    places: list[str] = field(default_factory=list)
    context: list[str] = field(default_factory=list)
    patients: int = 0
    is_taught: bool = True
    qualifiers: dict[str, int] = field(default_factory=dict)
    cuts: list[float] = field(default_factory=list)
    implied_by: list[int] = field(default_factory=list)
    has_patient_ids: bool = False

    @property
    def name(self) -> str:
        return next(iter(self.wordings))

    def summary(self) -> dict[str, Any]:
        """The row that `ctvlp concepts` shows."""
        shown = {key: getattr(self, key) for key in ("patients", "qualifiers", "is_taught")}
        return {"name": self.name, "synonyms": list(self.wordings)[1:]} | shown

    def public(self) -> "Concept | None":
        """A copy with no count, measurement or rare word. None if each wording has a rare word."""
        least = PUBLIC_PATIENTS if self.has_patient_ids else PUBLIC_REPORTS
        names = (text for text, count in self.wordings.items() if count >= least or all(map(is_shipped, text.split())))
        if (name := next(names, None)) is None:
            return None
        context, qualifiers = list(filter(is_shipped, self.context)), dict.fromkeys(self.qualifiers, 0)
        shared = {name: PUBLIC_REPORTS * (not all(map(is_shipped, name.split())))}  # so that it is published again
        return Concept(shared, self.stems, self.places, context, is_taught=self.is_taught, qualifiers=qualifiers)


class Statement(NamedTuple):
    """A concept by its position, alone or with one side, lobe or size."""

    concept: int
    qualifier: str = ""


class Reading:
    """What one report says of the concepts."""

    def __init__(self, concepts: "Concepts", phrases: Sequence[Phrase] | None) -> None:
        self.concepts, self.is_read = concepts, phrases is not None
        self.affirmed: dict[int, list[Phrase]] = {}
        self.hedged, self.denied, self.possible = set[int](), set[int](), set[int]()
        for phrase in phrases or ():
            stated, possible = concepts.matches(phrase.stems, phrase.context)
            if phrase.stance is Stance.DENIED:
                self.denied.update(at for at in (*stated, *possible) if phrase.stems <= concepts.keys[at])
            elif phrase.stance is not Stance.ASIDE:
                self.possible.update(possible)
                for at in stated:
                    key = concepts.keys[at]
                    is_partial = any(word <= key and not how <= key for how, word in phrase.partly)
                    if is_partial or phrase.stance is Stance.HEDGED:
                        self.hedged.add(at)
                    else:
                        self.affirmed.setdefault(at, []).append(phrase)

    def qualified(self, at: int) -> dict[str, int]:
        """Of an affirmed concept, whether each side, lobe and size is `PRESENT` or `ABSENT`, where the report tells."""
        cuts, stated = self.concepts[at].cuts, set[str]()
        for phrase in self.affirmed[at]:
            stated |= phrase.qualifiers
            if cuts and phrase.mm and phrase.qualifiers.isdisjoint(SIZES):
                stated.add(SIZES[(phrase.mm > cuts[0]) + (phrase.mm > cuts[1])])
        if {"left", "right"} <= stated:
            stated.add("bilateral")
        known = [one for axis in (SIDES, LOBES, SIZES) if not stated.isdisjoint(axis) for one in axis]
        if "left" in known:
            known += [lobe for lobe in LOBES if lobe.split()[0] not in stated]
        return {qualifier: PRESENT if qualifier in stated else ABSENT for qualifier in known}

    def target(self, statement: Statement, unmentioned_is_absent: bool = True) -> int:
        """`PRESENT`, `ABSENT` or `UNKNOWN`."""
        at, qualifier = statement
        if at in self.affirmed:
            return self.qualified(at).get(qualifier, UNKNOWN) if qualifier else PRESENT
        if at in self.hedged or not self.is_read:
            return UNKNOWN
        if at in self.denied:
            return ABSENT
        is_implied = at in self.possible or not self.affirmed.keys().isdisjoint(self.concepts[at].implied_by)
        return ABSENT if unmentioned_is_absent and not is_implied else UNKNOWN


@dataclass
class Concepts(Sequence[Concept]):
    """What `mine_concepts` found: a sequence of `Concept`s, the commonest first.

    Args:
        concepts: Those of the reports.
        patients: How many patients' reports were read.
        unread: How many reports were skipped, as they are not in English.
        earlier: Those that a model learned before, from other reports. They support labels, and are not trained on.
        is_complete: False if the model was also trained on reports of which there is no record.
        findings: The vocabularies' findings that the parser found, each with the sides and sizes that can be learned.
            None in a file of format 1.
        never_affirmed: Those of the processor's findings that no report affirms.

    Example:
        >>> concepts = mine_concepts(reports, patients)
        >>> concepts[0].name, concepts.supports("Banana")
        ('lung nodule', False)
    """

    concepts: list[Concept] = field(default_factory=list)
    patients: int = 0
    unread: int = 0
    earlier: list[Concept] = field(default_factory=list)
    is_complete: bool = True
    findings: dict[str, list[str]] | None = None
    never_affirmed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.keys = [frozenset(concept.stems) for concept in self.concepts]
        self.matches = lru_cache(_CACHED_PHRASES)(self._matches)
        self._by_stem = defaultdict[str, list[tuple[int, Stems]]](list)  # a concept's stems without its anatomy
        for at, concept in enumerate(self.concepts):
            for one in (what := self.keys[at].difference(concept.places)):
                self._by_stem[one].append((at, what))

    def __len__(self) -> int:
        return len(self.concepts)

    def __getitem__(self, at: Any) -> Any:
        return self.concepts[at]

    def __reduce__(self) -> tuple[Any, ...]:
        return Concepts, tuple(getattr(self, item.name) for item in fields(self))  # without the caches

    @cached_property
    def statements(self) -> list[Statement]:
        """Each concept and each of its qualifiers that can be taught."""
        return [
            Statement(at, qualifier)
            for at, concept in enumerate(self.concepts)
            for qualifier in [""] * concept.is_taught + list(concept.qualifiers)
        ]

    @cached_property
    def subjects(self) -> list[str]:
        """The single words for what nearly every report affirms."""
        return [word for one in self.concepts if not one.is_taught for word in one.wordings if " " not in word]

    def read(self, report: str) -> Reading:
        return Reading(self, read_phrases(report))

    def _matches(self, stems: Stems, context: Stems) -> tuple[list[int], list[int]]:
        """The concepts that a phrase states, and those that it may mean but does not place: "an effusion"."""
        words, stated, possible = stems | context, [], []
        for at, what in dict.fromkeys(entry for one in sorted(stems) for entry in self._by_stem.get(one, ())):
            missing = self.keys[at] - words
            if not missing:
                stated.append(at)
            elif what <= words and (missing.isdisjoint(organs()) or words.isdisjoint(organs())):
                possible.append(at)
        return stated, possible

    @property
    def is_recorded(self) -> bool:
        return bool(self.patients) or self.findings is not None

    @cached_property
    def parsed_findings(self) -> dict[str, list[str]]:
        """`findings`. Format 1 did not keep them, so there the parser reads the concepts: "catheter" is a device."""
        if self.findings is not None:
            return self.findings
        names, found = known_findings(Vocabulary.default()), dict[str, list[str]]()
        for concept in (*self.concepts, *self.earlier):
            for name, finding in parse_report(concept.name, names, organs=()).findings.items():
                if finding.present and concept.is_taught:
                    found[name] = sorted({*found.get(name, ()), *concept.qualifiers})
        return found

    def supports(self, label: str, vocabulary: Vocabulary | None = None) -> bool:
        """Whether the reports describe a label, with its side, lobe and size: as a finding, or by all of its words."""
        vocabulary = vocabulary or Vocabulary.default()
        if is_negated(label, vocabulary) or needs_other_studies(label):
            return False
        name, qualifiers = finding_of(label, vocabulary)
        if any(name_key(one) == name and qualifiers.issubset(known) for one, known in self.parsed_findings.items()):
            return True
        stems, qualifiers = label_parts(label)
        return any(
            set(concept.stems).difference(concept.places) <= stems <= {*concept.stems, *concept.context}
            and (qualifiers <= concept.qualifiers.keys() if qualifiers else concept.is_taught)
            for concept in (*self.concepts, *self.earlier)
        )

    def after(self, earlier: "Concepts") -> "Concepts":
        """These concepts, recorded for a model that has learned `earlier` already."""
        new, learned = set(map(repr, self.concepts)), {repr(one): one for one in (*earlier.concepts, *earlier.earlier)}
        before = [one for key, one in learned.items() if key not in new]
        old, found = earlier.parsed_findings, self.parsed_findings
        findings = {name: sorted({*old.get(name, ()), *found.get(name, ())}) for name in old | found}
        is_new_model = earlier.is_complete and not earlier.is_recorded
        never = [name for name in self.never_affirmed if is_new_model or name in earlier.never_affirmed]
        return Concepts(self.concepts, self.patients, self.unread, before, earlier.is_complete, findings, never)

    def public(self) -> "Concepts":
        """A record that supports the same labels, but for those with a rare word. It holds no patient's text."""
        concepts = filter(None, (concept.public() for concept in (*self.concepts, *self.earlier)))
        return Concepts([], 0, 0, list(concepts), self.is_complete, self.parsed_findings, self.never_affirmed)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    def save(self, path: StrPath) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: StrPath) -> "Concepts":
        try:
            saved = json.loads(Path(path).read_bytes())
            version = saved.pop("format_version")
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError("is damaged", _REMEDY, source=path) from error
        require_format(version, FORMAT_VERSION, path, ModelError)
        concepts = list[record({item.name: item.type for item in fields(Concept)})]  # type: ignore[misc, valid-type]
        types = {item.name: item.type for item in fields(cls)} | {"concepts": concepts, "earlier": concepts}
        saved = validate(saved, record(types), path, error=ModelError)
        for name in ("concepts", "earlier"):
            if not all(one.get("wordings") and one.get("stems") for one in saved.get(name, [])):
                raise ModelError("holds a concept without words", _REMEDY, source=path)
            saved[name] = [Concept(**one) for one in saved.get(name, [])]
        return cls(**saved)


def known_findings(vocabulary: Vocabulary) -> list[str]:
    """The findings of a vocabulary, and those of the other regions that it looks up."""
    shipped = (name for region in REGIONS for name in Vocabulary.default(region).findings)
    return list(dict.fromkeys(filter(None, map(vocabulary.canonical, (*vocabulary.findings, *shipped)))))
