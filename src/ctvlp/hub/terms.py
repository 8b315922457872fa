"""What a model is made from, and the licence terms that each part passes on. What is not stated is unknown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctvlp.core.files import StrPath
from ctvlp.data.manifest.io import origins
from ctvlp.errors import ModelError, warn
from ctvlp.hub.repos import METADATA_KEY, Card, find_card
from ctvlp.models.pretrained import is_on_hub

UNKNOWN = "unknown"
NONE = "none"
DATA = "training data"
UNNAMED_DATA = "undisclosed data"
PHANTOMS = "ctvlp's synthetic phantoms"

_PERMISSIVE = {"apache-2.0", "mit", "bsd", "bsd-2-clause", "bsd-3-clause", "cc0-1.0"}
_HUB_IDS = {
    *_PERMISSIVE,
    *("cc-by-3.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0", "cc-by-nd-4.0"),
    *("cc-by-nc-3.0", "cc-by-nc-4.0", "cc-by-nc-sa-3.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-3.0", "cc-by-nc-nd-4.0"),
    *("llama2", "llama3", "llama3.1", "llama3.2", "llama3.3", "gemma", "openrail", UNKNOWN),
}
_CC_CLAUSES = {"by": "credit the source", "nc": "non-commercial", "sa": "share alike", "nd": "no derivatives"}


@dataclass(frozen=True)
class Source:
    """A dataset or a model that went into this one. `repo_id` is its name on the Hub, if it has one."""

    role: str
    name: str
    licence: str = UNKNOWN
    repo_id: str | None = None

    @property
    def terms(self) -> str:
        if self.licence not in _HUB_IDS or not self.licence.startswith("cc-by"):
            return self.licence
        clauses = [words for clause, words in _CC_CLAUSES.items() if clause in self.licence.split("-")]
        return f"{self.licence}: {', '.join(clauses)}"

    @property
    def is_non_commercial(self) -> bool:
        return bool(re.search(r"non-?commercial|\bby[- ]nc\b", self.licence, re.IGNORECASE))


COHORTS = {
    "CT-RATE": Source(DATA, "CT-RATE", "cc-by-nc-sa-4.0", "ibrahimhamamci/CT-RATE"),
    "INSPECT": Source(DATA, "INSPECT", "non-commercial, under its data use agreement"),
    "Merlin": Source(DATA, "Merlin", "non-commercial, under its data use agreement"),
    "RAD-ChestCT": Source(DATA, "RAD-ChestCT"),
    "BIMCV-R": Source(DATA, "BIMCV-R"),
    "CC-CCII": Source(DATA, "CC-CCII"),
    "phantoms": Source(DATA, PHANTOMS, NONE),
}
"""By the `cohort` that each importer writes into the sidecar."""


def data_sources(manifests: Sequence[StrPath]) -> list[Source]:
    """Each manifest's dataset. A private cohort is named only if its sidecar states a licence."""
    known = {name.casefold(): source for name, source in COHORTS.items()}
    sources = []
    for origin in origins(manifests):
        cohort = origin.get("cohort", "")
        source = known.get(cohort.casefold(), Source(DATA, UNNAMED_DATA))
        if stated := origin.get("licence"):
            source = Source(DATA, cohort or UNNAMED_DATA, _tidy(stated), source.repo_id)
        sources.append(source)
    return sources


def base_models(recipe: Mapping[str, Any]) -> dict[str, str]:
    """The models that a resolved recipe reads, by role: its towers, and `processor.X_model` unless `use_X` is off."""
    helpers = {name[: -len("_model")]: value for name, value in recipe["processor"].items() if name.endswith("_model")}
    used = {role: name for role, name in helpers.items() if recipe["model"].get(f"use_{role}", True)}
    return {role: name for role, name in (recipe["towers"] | used).items() if name and isinstance(name, str)}


def base_sources(recipe: Mapping[str, Any], start: StrPath | None, copies: Mapping[str, str]) -> list[Source]:
    """The model that a run began from, and its `base_models`. `copies` are the folders that its towers came from."""
    sources = [] if start is None else model_sources("earlier model", start)
    towers = {role: name or copies.get(role) for role, name in recipe["towers"].items()}  # a job may blank a folder
    for role, name in base_models({**recipe, "towers": towers}).items():
        sources += model_sources(f"{role} model", name, copies.get(role))
    return sources


def model_sources(role: str, name: StrPath, copy: StrPath | None = None) -> list[Source]:
    """A model with the licence on its card, after whatever that card inherited. `copy` is where it was read from."""
    try:
        metadata = Card.read(path).metadata if (path := find_card(copy or name)) else {}
        listed = metadata.get(METADATA_KEY, {}).get("sources", [])
        inherited = [Source(**{key: str(value) for key, value in entry.items()}) for entry in listed]
    except (ModelError, TypeError, AttributeError) as error:  # a run must not be lost over another model's card
        warn(f"has an unreadable card, so its licence terms count as unknown: {error}", source=name)
        metadata, inherited = {}, []
    stated = metadata.get("license") or (NONE if inherited else UNKNOWN)
    if inherited and stated == licence_metadata(inherited).get("license"):
        stated = NONE
    licence = _tidy(metadata.get("license_name", "its own licence") if stated == "other" else stated)
    if is_on_hub(name):
        return [*inherited, Source(role, str(name), licence, str(name))]
    return inherited if inherited and licence == NONE else [*inherited, Source(role, "a local copy", licence)]


def licence_metadata(sources: Iterable[Source]) -> dict[str, str]:
    """The Hub's one `license`: the restrictive one if there is one, else unknown if any is. Several are "other"."""
    licences = {source.licence for source in sources} - {NONE}
    binding = licences - _PERMISSIVE - {"public-domain", UNKNOWN} or licences & {UNKNOWN} or licences
    if not binding:
        return {}
    if len(binding) == 1 and binding <= _HUB_IDS:
        return {"license": binding.pop()}
    return {"license": "other", "license_name": "terms-of-its-sources"}


def _tidy(licence: object) -> str:
    """The Hub's id where "CC BY 4.0" or the like spells one, and otherwise the words as they are."""
    words = " ".join(", ".join(map(str, licence)).split() if isinstance(licence, list) else str(licence).split())
    as_id = words.lower().replace(" ", "-")
    return as_id if as_id in _HUB_IDS else words
