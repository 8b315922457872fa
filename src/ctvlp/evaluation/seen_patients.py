"""The record of the patients that a model was trained on. It stays in the run's folder, unpublished."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from datasets import Dataset

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.core.validation import read_yaml, require_format
from ctvlp.data import finding_names
from ctvlp.data.manifest.columns import plain_id
from ctvlp.errors import ModelError
from ctvlp.volumes.io.dicom.files import walk_files

RECORD_FILE = "_patients.json"
"""`Trainer(push_to_hub=True)` leaves out names that start with an underscore."""
FORMAT_VERSION = 1
_SAMPLES, _SAMPLE_BYTES = 7, 4096
_DIGEST_SETS = ("patients", "unprefixed", "scans", "contents", "folders")


@dataclass
class Record:
    """Digests of ids and paths. They hide names, but a short id can be guessed from its digest."""

    patients: set[str]
    unprefixed: set[str]
    """The ids without the manifest's name, which leads them when several manifests are loaded together."""
    scans: set[str]
    is_complete: bool
    """False if training started from a model that has no record."""
    contents: set[str] = field(default_factory=set)
    """They recognise a scan that has been moved or copied."""
    folders: set[str] = field(default_factory=set)
    origin: str = ""
    """A digest of the training reports and labels, and of how the model that it started from was made."""

    def patients_among(self, rows: Dataset) -> int:
        """How many patients of `rows` have the id, or a file, of one that was trained on."""
        return len(
            {patient for patient, volume, _ in _scans(rows) if self._has_id(patient) or _digest(volume) in self.scans}
        )

    def trained_patients(self, rows: Dataset, all_rows: Dataset | None = None) -> set[str]:
        """The patients of `rows` that were trained on: by one of their scans, or by their id.

        Two cohorts may both have a patient 7. So a serial number counts only if its cohort is shown to be the training
        one: some patient of `all_rows` has a trained id, and also a trained scan or a scan in the same folder as one.
        """
        by_scan = {patient for patient, volume, series in _scans(rows) if self._has_scan(patient, volume, series)}
        by_id = {patient for patient in set(rows["patient"][:]) - by_scan if self._has_id(patient)}
        unproven = {_cohort(patient) for patient in by_id if _is_serial_number(patient)}
        for patient, volume, series in _scans(rows if all_rows is None else all_rows) if unproven else ():
            if _cohort(patient) not in unproven or not self._has_id(patient):
                continue
            if _digest(os.path.dirname(volume)) in self.folders or self._has_scan(patient, volume, series):  # noqa: PTH120
                unproven.remove(_cohort(patient))
        return by_scan | {one for one in by_id if not _is_serial_number(one) or _cohort(one) not in unproven}

    def _has_id(self, patient: str) -> bool:
        known = any(one in self.patients or one in self.unprefixed for one in _digests(_spellings(patient)))
        return known or not self.patients.isdisjoint(_digests(_spellings(_unprefixed(patient))))

    def _has_scan(self, patient: str, volume: str, series: str) -> bool:
        # One folder or zip file may hold many patients, each under a series.
        if _digest(volume) in self.scans and (not series or self._has_id(patient)):
            return True
        return bool(self.contents) and _content(volume, series) in self.contents


def record_patients(folder: StrPath, train_rows: Dataset, start: StrPath | None = None) -> None:
    """Write the record of `train_rows` into `folder`, along with that of the model that the run started from."""
    record = (None if start is None else read_record(start)) or Record(set(), set(), set(), start is None)
    patients = [spelling for patient in set(train_rows["patient"][:]) for spelling in (patient, _plain(patient))]
    record.patients.update(_digests(patients))
    record.unprefixed.update(_digests(_unprefixed(patient) for patient in patients if "/" in patient))
    record.scans.update(_digests(train_rows["volume"][:]))
    record.folders.update(_digests(set(map(os.path.dirname, train_rows["volume"][:]))))
    record.contents.update(filter(None, (_content(volume, series) for _, volume, series in _scans(train_rows))))
    content = {
        "format_version": FORMAT_VERSION,
        "is_complete": record.is_complete,
        "origin": _origin(train_rows, start),
    }
    with atomic_path(Path(folder) / RECORD_FILE, overwrite=True, private=True) as partial:
        digests = {name: sorted(getattr(record, name)) for name in _DIGEST_SETS}
        partial.write_text(json.dumps(content | digests), encoding="utf-8")


def read_record(source: StrPath) -> Record | None:
    """None for a model that has none, as any from the Hub."""
    path = Path(source) / RECORD_FILE
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        require_format(content["format_version"], FORMAT_VERSION, path, ModelError)
        content = {"contents": (), "folders": ()} | content  # earlier releases did not record these
        digests = {name: set(content[name]) for name in _DIGEST_SETS}
        return Record(is_complete=content["is_complete"], origin=content.get("origin", ""), **digests)
    except ModelError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        remedy = "Restore it, or remove it to go on without the check for patients seen in training."
        raise ModelError(f"is damaged ({error})", remedy, source=path) from error


def lineage_of(source: StrPath) -> tuple[str, object] | None:
    """A digest of a run's recipe, data and start, without the seed; and the seed. None if they were not recorded."""
    if not (record := read_record(source)) or not record.origin or not (path := Path(source) / "recipe.yaml").is_file():
        return None
    recipe = read_yaml(path, ModelError)
    seeds = [recipe.get("training", {}).pop(name, "default") for name in ("seed", "data_seed")]
    return _digest(json.dumps([recipe, record.origin, sorted(record.scans)], sort_keys=True)), tuple(seeds)


def _origin(rows: Dataset, start: StrPath | None) -> str:
    columns = [name for name in ("patient", "report", "class", *finding_names(rows)) if name in rows.column_names]
    cells = pd.util.hash_pandas_object(rows.select_columns(columns).with_format("pandas")[:], index=False)
    lineage = None if start is None else lineage_of(start)
    return _digest(f"{cells.sum()} {lineage[0] if lineage else start and os.path.realpath(start)}")


def _scans(rows: Dataset) -> Iterator[tuple[str, str, str]]:
    """Each row's patient, path and series."""
    series = rows["series"][:] if "series" in rows.column_names else [""] * len(rows)
    return zip(rows["patient"][:], rows["volume"][:], (str(name or "") for name in series), strict=True)


def _content(volume: str, series: str) -> str | None:
    """A digest of a scan's DICOM UID, or else of a few samples of its largest file. None if it cannot be read."""
    if re.fullmatch(r"\d+(\.\d+){4,}(#\w+)?", series):
        return _digest(series)
    try:
        path = Path(volume)
        with (max(walk_files(path), key=os.path.getsize) if path.is_dir() else path).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            samples = hashlib.blake2b(f"{size} {series}".encode(), digest_size=8)
            for number in range(_SAMPLES):
                file.seek(size * number // _SAMPLES)
                samples.update(file.read(_SAMPLE_BYTES))
    except (OSError, ValueError):
        return None
    return samples.hexdigest()


def _is_serial_number(patient: str) -> bool:
    """Like `7`, `P007` or `case_12_a`, which any cohort may have; not like a record number, a hash or a name."""
    numbers = re.findall(r"\d+", _plain(patient).rpartition("/")[2])
    return 0 < len(numbers) <= 3 and all(len(number.lstrip("0")) <= 4 for number in numbers)


def _cohort(patient: str) -> str:
    return patient.rpartition("/")[0]


def _plain(patient: str) -> str:
    """Without capitals, and with `12` for `12.0`."""
    return "/".join(map(plain_id, patient.casefold().split("/")))


def _spellings(patient: str) -> set[str]:
    """Digests cannot be respelled, and older records hold only each id as it was written."""
    return {patient, patient.upper(), _plain(patient), f"{_plain(patient)}.0"}


def _unprefixed(patient: str) -> str:
    return patient.partition("/")[2] or patient


def _digest(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=8).hexdigest()


def _digests(names: Iterable[str]) -> list[str]:
    return list(map(_digest, names))
