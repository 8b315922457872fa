"""Finding indexed scans by words, or by a similar scan."""

import os
import re
import warnings
from collections.abc import Hashable, Iterable
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from ctvlp.core.files import StrPath
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.manifest.patients import loose_ids
from ctvlp.errors import InputError, ModelError, warn
from ctvlp.inference.embedding import Embedder, as_embedder
from ctvlp.inference.engine import grid_of, judge_scan
from ctvlp.inference.identity import embedding_identity, fingerprint
from ctvlp.inference.index.folder import TEXT_COLUMNS, IndexFolder
from ctvlp.inference.pipeline import as_list, with_notes
from ctvlp.inference.placement import Device, join_processes
from ctvlp.volumes import Scan, ScanFile
from ctvlp.volumes.io.reading import open_scan

Hit = dict[str, Any]
Patients = str | int | Iterable[str | int] | None

CHANGED = "The file has changed since it was indexed, so it may now hold another scan. Run `ctvlp embed` again."
_GIVE_MODEL = "Give the model that made the index with --model (in Python, model=...)."


class ScanIndex:
    """An index from `build_index`, held in memory or mapped into it. Search is exact, and scores are cosines.

    Args:
        path: The folder that `build_index` wrote.
        model: A folder, a repo id or an `Embedder`. By default it is looked for where `build_index` last found it.
            Any other model than the one that made the index is refused.
        device: Where a folder or a repo id runs. By default, on a GPU if there is one.

    Example:
        ```python
        index = ScanIndex("index")
        index.search("A large pleural effusion.", top=5)
        index.search(scan="scan.nii.gz")
        ```
    """

    def __init__(self, path: StrPath, model: StrPath | Embedder | None = None, *, device: Device = None) -> None:
        self._device = device
        self.folder = IndexFolder(path)
        self._locations = self.folder.read_record()["locations"]
        remedy = "Let `ctvlp embed` finish; if it was stopped, run it again."
        if not self.folder.table_path.exists():
            raise InputError("holds no scans yet", remedy, source=path)
        if self.folder.parts():
            warn(f"the scans of an unfinished run cannot be found yet. {remedy}", source=path)
        self._given = model if isinstance(model, Embedder) else None
        if model is not None:
            self.embedder = self._checked(model)
        self._text, self.vectors = self.folder.load()

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def scans(self) -> pd.DataFrame:
        """A row for each of `vectors`: its `volume`, `series`, `patient`, `accession`, `date`, `report` and `notes`.

        Any columns that `keep` added come before `notes`.
        """
        return self._text.select(["volume", "series", *self.details, "notes"]).to_pandas()

    @property
    def details(self) -> list[str]:
        """The columns that say whose scan a row is: `patient`, `accession`, `date`, `report` and any kept ones."""
        return [name for name in self._text.column_names if name not in TEXT_COLUMNS]

    @cached_property
    def embedder(self) -> Embedder:
        """The model that made the index."""
        errors = []
        for location in self._locations:
            is_folder = location.startswith(".") or Path(location).is_absolute()
            source = os.path.normpath(self.folder.path.resolve() / location) if is_folder else location
            if not is_folder or Path(source).is_dir():
                try:
                    return self._checked(source)
                except ModelError as error:
                    errors.append(error)
        where = f"is no longer at {self._locations[0]}" if self._locations else "had never been saved"
        raise errors[0] if errors else ModelError(f"its model {where}", _GIVE_MODEL, source=self.folder.path)

    def search(
        self,
        text: str | None = None,
        *,
        scan: Scan | None = None,
        top: int = 10,
        other_patients: bool = False,
        exclude_patient: Patients = (),
        force: bool = False,
        **reading: Any,
    ) -> list[Hit]:
        """The `top` best matches of a text or of a scan.

        Args:
            text: Words that describe a scan.
            scan: In place of `text`, anything that `load_volume` takes.
            top: How many to list.
            other_patients: Leave out the patient of `scan`, as `patients_of` finds them.
            exclude_patient: An id, or several, to leave out. Case, punctuation and zeros in front do not count.
            force: Search by a scan that is unfit for the model, with the reason in each hit's `notes`.
            **reading: The keywords of `load_volume`.

        Returns:
            `{"volume": ..., "score": ...}` for each, best first, with the `series`, `patient`, `accession`, `date` and
            `report` of a scan that has them, any reading options that its row declared, and any `notes` on it or on the
            query.

        Example:
            ```python
            index.search(scan="export/study", other_patients=True)[0]["report"]
            ```
        """
        if (text is None) == (scan is None):
            raise InputError("a search needs one query", "Give either --text or --scan (in Python, text or scan).")
        _require_top(top)
        if self._given and fingerprint(self._given.model) != self._fingerprint:  # the caller may have trained it since
            self._checked(self._given)
        patients = as_list(exclude_patient)
        if scan is None:
            if not (isinstance(text, str) and text.strip()):
                raise InputError(f"cannot be {text!r}", "Describe the scans in words.", source="text")
            if given := [name for name, value in reading.items() if value is not None]:
                raise InputError(f"{given[0]} is no option of a search by text", "Leave it out.")
            if other_patients:
                raise InputError("a text has no patient to leave out", "Give an id with --exclude-patient.")
            self.embedder.model.warn_if_only_phantoms()
            return self.nearest(self.embedder.texts([text])[0].numpy(), top, patients)
        resampled = grid_of(self.embedder.model, self.embedder.processor).read(scan, **reading)
        query = judge_scan(self.embedder.model, self.embedder.processor, resampled, scan, force)
        query.warn_or_raise(scan)
        reading |= {"series": resampled.series} if resampled.series else {}
        if other_patients:
            self._require_patients()
            patients += self.patients_of(scan, **reading)
            if not patients:
                cause = "the query's patient is not known: the index names none for this scan, and no DICOM header does"
                raise InputError(cause, "Give the id with --exclude-patient (in Python, exclude_patient).")
        hits = self.nearest(self.embedder.scans([resampled])[0].numpy(), top, patients)
        return with_notes(hits, [f"The query: {note}" for note in query.notes])

    def nearest(self, vector: np.ndarray, top: int = 10, exclude_patient: Patients = ()) -> list[Hit]:
        """The hits of `search`, for a unit vector from `embedder`. Ties keep their order."""
        _require_top(top)
        vector = np.asarray(vector, np.float32)
        if vector.shape != self.vectors.shape[1:] or not np.isfinite(vector).all():
            cause = f"the query is not a vector of {self.vectors.shape[1]} finite numbers"
            raise ModelError(cause, "Embed it with the model that made the index.", source=self.folder.path)
        scores = self.vectors @ vector
        if patients := [str(one).strip() for one in as_list(exclude_patient)]:
            scores[self._rows_of(patients)] = -np.inf
        rows = np.flatnonzero(scores >= np.partition(scores, -top)[-top]) if top < len(self) else np.arange(len(self))
        rows = rows[np.isfinite(scores[rows])]
        best = rows[np.argsort(-scores[rows], kind="stable")[:top]].tolist()
        return [self._hit(row, float(scores[row].clip(-1, 1))) for row in best]

    def _hit(self, row: int, score: float) -> Hit:
        line = self._text.slice(row, 1).to_pylist()[0]
        cells = {name: line[name] for name in ("series", *self.details)}
        cells |= dict(re.findall(r" (\w+)=(.*?)(?= \w+=|$)", line["state"]))  # how it was read
        cells["notes"] = line["notes"].splitlines()
        if (source := source_of(line, "volume")) and source.state != line["state"].partition(" ")[0]:
            cells["notes"].append(CHANGED)
        return {"volume": line["volume"], "score": score} | {name: cell for name, cell in cells.items() if cell}

    def still_holds(self, scan: ScanFile) -> bool:
        """Whether an indexed file is as it was, or at least still gives its stored vector."""
        path = os.fspath(scan.path)
        is_scan = pc.and_(pc.equal(self._text["volume"], path), pc.equal(self._text["series"], str(scan.series or "")))
        rows = np.flatnonzero(is_scan.to_numpy())
        if not len(rows) or CHANGED not in self._hit(int(rows[0]), 0).get("notes", ()):
            return bool(len(rows))
        vector = self.embedder.scans([grid_of(self.embedder.model, self.embedder.processor).read(scan)])[0].numpy()
        close = self.vectors[self.vectors @ vector > 0.999]
        distance = np.abs(self.vectors[rows[0]] - vector).max()
        return bool(distance < 1e-4 and distance <= np.abs(close - vector).max(1).min())

    def patients_of(self, scan: Scan, **reading: Any) -> list[str]:
        """The ids of a scan's patient: the index's if it holds that file, and a DICOM header's. There may be none."""
        with warnings.catch_warnings(action="ignore"):  # they are shown when its voxels are read
            header = open_scan(scan, **reading)
        ids = [header.patient]
        if isinstance(scan, str | os.PathLike | ScanFile):
            path = header.file.path
            spellings = {str(form) for form in (path.absolute(), os.path.abspath(path), path.resolve())}  # noqa: PTH100
            rows = self._text.select(["volume", "series", "patient"]).filter(pc.field("volume").isin(spellings))
            for row in rows.to_pylist():  # one folder may hold several patients, each under a series
                if len(set(rows["patient"].to_pylist())) == 1 or row["series"] == (header.file.series or ""):
                    ids.append(row["patient"])
        return list(dict.fromkeys(filter(None, ids)))

    @cached_property
    def _patient_keys(self) -> pd.Series:
        return loose_ids(self._text["patient"].to_pandas())

    def _require_patients(self) -> None:
        if (self._patient_keys == "").all():
            remedy = "Run `ctvlp embed` again with a manifest that has a patient column. No scan is encoded again."
            raise InputError("holds no patient ids, so none can be left out", remedy, source=self.folder.path)

    def _rows_of(self, patients: list[str]) -> np.ndarray:
        self._require_patients()
        unnamed = (self._patient_keys == "").to_numpy()
        rows = self._patient_keys.isin(loose_ids(pd.Series(patients, dtype=str))).to_numpy() & ~unnamed
        if not rows.any():
            warn(f"holds no scan of the patient {' or '.join(patients)}, so none is left out.", source=self.folder.path)
        if unnamed.any():
            warn(f"{unnamed.sum():,} of its scans name no patient, and are never left out.", source=self.folder.path)
        return rows

    def _checked(self, model: StrPath | Embedder) -> Embedder:
        embedder = as_embedder(model, join_processes(self._device))
        identity = embedding_identity(embedder.model, embedder.processor)
        self.folder.require_model(identity, embedder.model.name_or_path, _GIVE_MODEL)
        self._fingerprint: Hashable = self._given and fingerprint(self._given.model)
        return embedder


def _require_top(top: int) -> None:
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"cannot be {top!r}", "Ask for 1 or more results.", source="top")
