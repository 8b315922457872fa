"""Mined concepts: what a report says of each, and whether they support a label."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ctvlp.core.files import StrPath
from ctvlp.core.validation import record, require_format, validate
from ctvlp.errors import ModelError
from ctvlp.reports.concepts.phrases import LOBES, SIDES, SIZES, Phrase, label_parts, read_phrases
from ctvlp.reports.concepts.words import Stems, organs
from ctvlp.reports.scope import Stance

FORMAT_VERSION = 1
PRESENT, ABSENT, UNKNOWN = 1, 0, -1
_REMEMBERED = 100_000
_COPY_IT_BACK = "Copy it back from the original. Without the file, the model cannot tell which labels it knows."
_SHOWN = ("patients", "qualifiers", "is_taught")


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
        implied_by: The positions of concepts that mostly come with it. Beside one, its silence is no denial.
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

    @property
    def name(self) -> str:
        return next(iter(self.wordings))

    def summary(self) -> dict[str, Any]:
        """What a reader needs of it."""
        synonyms = list(self.wordings)[1:]
        return {"name": self.name, "synonyms": synonyms} | {key: getattr(self, key) for key in _SHOWN}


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
            stated, possible = concepts.matches(phrase)
            if phrase.stance is Stance.DENIED:
                self.denied.update(at for at in (*stated, *possible) if phrase.stems <= concepts.keys[at])
            elif phrase.stance is not Stance.ASIDE:
                self.possible.update(possible)
                for at in stated:
                    key = concepts.keys[at]
                    if phrase.stance is Stance.HEDGED or any(
                        word <= key and not how <= key for how, word in phrase.partly
                    ):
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
        told = [one for axis in (SIDES, LOBES, SIZES) if not stated.isdisjoint(axis) for one in axis]
        if "left" in told:
            told += [lobe for lobe in LOBES if lobe.split()[0] not in stated]
        return {qualifier: PRESENT if qualifier in stated else ABSENT for qualifier in told}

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
        unread: How many reports were passed over, as they are not in English.
        earlier: Those that a model learned before, from other reports. They support labels, and are not trained on.
        is_complete: False if the model was also trained on reports of which there is no record.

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

    def __post_init__(self) -> None:
        self.keys = [frozenset(concept.stems) for concept in self.concepts]
        self._matches: dict[tuple[Stems, Stems], tuple[list[int], list[int]]] = {}

    def __len__(self) -> int:
        return len(self.concepts)

    def __getitem__(self, at: Any) -> Any:
        return self.concepts[at]

    def __reduce__(self) -> tuple[Any, ...]:
        return Concepts, tuple(getattr(self, item.name) for item in fields(self))  # without the memos

    @cached_property
    def statements(self) -> list[Statement]:
        """All that can be taught."""
        return [
            Statement(at, qualifier)
            for at, concept in enumerate(self.concepts)
            for qualifier in [""] * concept.is_taught + list(concept.qualifiers)
        ]

    @cached_property
    def subjects(self) -> list[str]:
        """The single words for what nearly every report affirms."""
        return [
            word for concept in self.concepts if not concept.is_taught for word in concept.wordings if " " not in word
        ]

    def read(self, report: str) -> Reading:
        return Reading(self, read_phrases(report))

    def matches(self, phrase: Phrase) -> tuple[list[int], list[int]]:
        """The concepts that a phrase states, and those that it may mean but does not place: "an effusion"."""
        key = phrase.stems, phrase.context
        if key not in self._matches:
            if len(self._matches) == _REMEMBERED:
                self._matches.clear()
            said, stated, possible = phrase.stems | phrase.context, [], []
            for at, what in (entry for one in sorted(phrase.stems) for entry in self._by_stem.get(one, ())):
                if what <= said:
                    missing = self.keys[at] - said
                    if not missing:
                        stated.append(at)
                    elif missing.isdisjoint(organs()) or said.isdisjoint(organs()):
                        possible.append(at)
            self._matches[key] = list(dict.fromkeys(stated)), list(dict.fromkeys(possible))
        return self._matches[key]

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[int, Stems]]]:
        """Each concept's stems without its anatomy, under each of them."""
        index = defaultdict(list)
        for at, concept in enumerate(self.concepts):
            for one in (what := self.keys[at].difference(concept.places)):
                index[one].append((at, what))
        return index

    def supports(self, label: str) -> bool:
        """Whether the reports describe a label: all of its words together, and with its side, lobe and size."""
        stems, qualifiers = label_parts(label)
        return any(
            set(concept.stems).difference(concept.places) <= stems <= {*concept.stems, *concept.context}
            and (qualifiers <= concept.qualifiers.keys() if qualifiers else concept.is_taught)
            for concept in (*self.concepts, *self.earlier)
        )

    def after(self, earlier: "Concepts") -> "Concepts":
        """These, for a model that has learned `earlier` already."""
        new = set(map(repr, self.concepts))
        before = {key: one for one in (*earlier.concepts, *earlier.earlier) if (key := repr(one)) not in new}
        return replace(self, earlier=list(before.values()), is_complete=earlier.is_complete)

    def save(self, path: StrPath) -> None:
        Path(path).write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}), encoding="utf-8")

    @classmethod
    def load(cls, path: StrPath) -> "Concepts":
        try:
            saved = json.loads(Path(path).read_bytes())
            version = saved.pop("format_version")
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError("is damaged", _COPY_IT_BACK, source=path) from error
        require_format(version, FORMAT_VERSION, path, ModelError)
        concepts = list[record({item.name: item.type for item in fields(Concept)})]  # type: ignore[misc, valid-type]
        types = {"concepts": concepts, "earlier": concepts, "patients": int, "unread": int, "is_complete": bool}
        saved = validate(saved, record(types), path, error=ModelError)
        lists = {name: saved.get(name, []) for name in ("concepts", "earlier")}
        if not all(one.get("wordings") and one.get("stems") for own in lists.values() for one in own):
            raise ModelError("holds a concept without words", _COPY_IT_BACK, source=path)
        return cls(**saved | {name: [Concept(**one) for one in own] for name, own in lists.items()})
