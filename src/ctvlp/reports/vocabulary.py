"""The words that the parser knows, indexed for searching."""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ctvlp.files import StrPath
from ctvlp.reports.phrases import PhraseIndex, Tag
from ctvlp.reports.schema import name_key, read_yaml, resolve

CT_RATE_FINDINGS = (
    "Medical material",
    "Arterial wall calcification",
    "Cardiomegaly",
    "Pericardial effusion",
    "Coronary artery wall calcification",
    "Hiatal hernia",
    "Lymphadenopathy",
    "Emphysema",
    "Atelectasis",
    "Lung nodule",
    "Lung opacity",
    "Pulmonary fibrotic sequela",
    "Pleural effusion",
    "Mosaic attenuation pattern",
    "Peribronchial thickening",
    "Consolidation",
    "Bronchiectasis",
    "Interlobular septal thickening",
)


@dataclass(frozen=True, eq=False)
class Rule:
    """One way in which a report speaks of a finding."""

    finding: str
    sites: frozenset[str] = frozenset()
    needs_near: bool = False
    means: str = "present"


class Vocabulary:
    """Findings, anatomy and cue words. Build one with `default`, `load` or `from_dict`."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data
        self._names = {
            name_key(alias): name
            for name, entry in data["findings"].items()
            for alias in (name, *entry.get("aliases", ()))
        }

    @staticmethod
    @cache
    def default() -> "Vocabulary":
        """English chest CT."""
        return Vocabulary.load(Path(__file__).with_name("vocabulary.yaml"))

    @classmethod
    def load(cls, path: StrPath) -> "Vocabulary":
        """Read a YAML file. With ``extends: default`` it adds to the default vocabulary; without, it replaces it."""
        return cls(resolve(read_yaml(Path(path)), lambda: cls.default().to_dict(), Path(path)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Vocabulary":
        return cls(resolve(data, lambda: cls.default().to_dict()))

    def to_dict(self) -> dict[str, Any]:
        """The whole vocabulary, fit for JSON, so that a saved model reads reports as it did in training."""
        return copy.deepcopy(self._data)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the content."""
        return hashlib.sha256(json.dumps(self._data, sort_keys=True).encode()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self._data,)  # without the index, whose memo would change a dataset's fingerprint

    @property
    def findings(self) -> tuple[str, ...]:
        return tuple(self._data["findings"])

    @cached_property
    def organs(self) -> tuple[str, ...]:
        mapped = [entry["organ"] for entry in self._data["findings"].values() if entry.get("organ")]
        return tuple(dict.fromkeys([*self._data.get("organs", ()), *mapped]))

    def canonical(self, finding: str) -> str | None:
        """The vocabulary's own name for a finding, or None if it has none."""
        return self._names.get(name_key(finding))

    def knows(self, finding: str) -> bool:
        return self.canonical(finding) is not None

    def organ_of(self, finding: str) -> str | None:
        return self._data["findings"].get(self.canonical(finding), {}).get("organ")

    def typical_mm(self, name: str) -> float | None:
        """The size of an ordinary case, for a finding under the vocabulary's own name."""
        return self._data["findings"].get(name, {}).get("typical_mm")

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
        for kind, table in (("cue", "cues"), ("site", "sites")):
            for name, phrases in self._data.get(table, {}).items():
                yield from ((phrase, (kind, name)) for phrase in phrases)
        for scale, values in self._data.get("burden", {}).items():
            yield from ((phrase, ("grade", (scale, value))) for phrase, value in values.items())
        for hint, phrases in self._data.get("hints", {}).items():
            yield from ((phrase, (hint, None)) for phrase in phrases)
        for name, entry in self._data["findings"].items():
            yield from ((phrase, ("ignore", name)) for phrase in entry.get("ignore", ()))
            own_names = [name_key(alias) for alias in (name, *entry.get("aliases", ()))]
            plain = {"terms": own_names + entry.get("terms", []), "sites": entry.get("sites", ())}
            for given in (plain, *entry.get("rules", ())):
                sites = frozenset(given.get("sites", ()))
                rule = Rule(name, sites, bool(given.get("near")), given.get("means", "present"))
                for key, kind in (("terms", "term"), ("near", "near"), ("not_near", "not_near")):
                    yield from ((phrase, (kind, rule)) for phrase in given.get(key, ()))
