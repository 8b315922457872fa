"""The record of whom a model was trained on. It stays in the run's folder, and is never published."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from datasets import Dataset

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.core.validation import require_format
from ctvlp.data.manifest.columns import plain_id
from ctvlp.errors import ModelError

RECORD_FILE = "_patients.json"
"""`Trainer(push_to_hub=True)` leaves out names that start with an underscore."""
FORMAT_VERSION = 1


@dataclass
class Record:
    """Digests of ids and paths. They keep names out of sight, but a short id can be guessed from its digest."""

    patients: set[str]
    unprefixed: set[str]
    """The ids without the manifest's name, which leads them when several manifests are loaded together."""
    scans: set[str]
    is_complete: bool
    """False if training started from a model that has no record."""

    def patients_among(self, rows: Dataset) -> int:
        """How many patients of `rows` have the id, or a file, of one that was trained on."""
        return len(
            {
                patient
                for patient, scan in zip(rows["patient"][:], _digests(rows["volume"][:]), strict=True)
                if scan in self.scans
                or any(own in self.patients or own in self.unprefixed for own in _digests(_spellings(patient)))
                or not self.patients.isdisjoint(_digests(_spellings(_unprefixed(patient))))
            }
        )


def record_patients(folder: StrPath, train_rows: Dataset, start: StrPath | None = None) -> None:
    """Write the record of `train_rows` into `folder`, along with that of the model that the run started from."""
    record = (None if start is None else read_record(start)) or Record(set(), set(), set(), start is None)
    patients = [spelling for patient in set(train_rows["patient"][:]) for spelling in (patient, _plain(patient))]
    content = {
        "format_version": FORMAT_VERSION,
        "is_complete": record.is_complete,
        "patients": sorted(record.patients.union(_digests(patients))),
        "unprefixed": sorted(record.unprefixed.union(_digests(_unprefixed(id_) for id_ in patients if "/" in id_))),
        "scans": sorted(record.scans.union(_digests(train_rows["volume"][:]))),
    }
    with atomic_path(Path(folder) / RECORD_FILE, overwrite=True) as partial:
        partial.write_text(json.dumps(content), encoding="utf-8")


def read_record(source: StrPath) -> Record | None:
    """None for a model that has none, as any from the Hub."""
    path = Path(source) / RECORD_FILE
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        require_format(content["format_version"], FORMAT_VERSION, path, ModelError)
        patients, unprefixed, scans = (set(content[key]) for key in ("patients", "unprefixed", "scans"))
        return Record(patients, unprefixed, scans, content["is_complete"])
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        remedy = "Restore it, or remove it to go on without the check for patients seen in training."
        raise ModelError(f"is damaged ({error})", remedy, source=path) from error


def _plain(patient: str) -> str:
    """Without capitals, and with `12` for `12.0`."""
    return "/".join(map(plain_id, patient.casefold().split("/")))


def _spellings(patient: str) -> set[str]:
    """Digests cannot be respelled, and older records hold only each id as it was written."""
    return {patient, patient.upper(), _plain(patient), f"{_plain(patient)}.0"}


def _unprefixed(patient: str) -> str:
    return patient.partition("/")[2] or patient


def _digests(names: Iterable[str]) -> list[str]:
    return [hashlib.blake2b(name.encode(), digest_size=8).hexdigest() for name in names]
