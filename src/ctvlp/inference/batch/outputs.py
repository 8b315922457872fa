"""Writing a batch's table and each scan's file, so that a killed run can resume."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from os.path import lexists
from pathlib import Path
from typing import cast

import pandas as pd

from ctvlp.core.files import PARTIAL_PREFIX, locked, make_private, require_free, require_writable, sweep, writing
from ctvlp.core.progress import Stages
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.dataset.rows import Row, reading_options, scan_of
from ctvlp.data.importers.context import SCAN_SUFFIX
from ctvlp.data.manifest.columns import column_key, printable
from ctvlp.data.tables.io import require_table_suffix, write_table
from ctvlp.errors import OutputError, VolumeError, warn_first
from ctvlp.inference.batch.jobs import public_name
from ctvlp.inference.batch.table import Job, Line, route, table_columns, table_line
from ctvlp.inference.engine import Result
from ctvlp.inference.identity import model_digest
from ctvlp.inference.journal import Journal, digest, discard
from ctvlp.inference.pipeline import all_notes
from ctvlp.volumes import ScanFile

logger = logging.getLogger(__name__)

_STEM = "<stem>"
"""A row holds the start of its output file's name under this key."""


@dataclass(frozen=True)
class Outputs:
    """Where results go: one scan's file, a table, or a folder with a file for each scan and the table.

    A path that is taken or cannot be written is refused. A folder must be new or empty, or hold an unfinished run.

    Attributes:
        path: What the user named.
        table: Has a row for each scan, and is written last. None if `path` is one scan's file.
        ending: Of each scan's file, if `path` is a folder.
    """

    path: Path
    overwrite: bool
    table: Path | None = None
    ending: str | None = None

    def __post_init__(self) -> None:
        if self.table is None:
            require_free(self.path, overwrite=self.overwrite)
            return
        is_file_name = re.search(r"\.(csv|tsv|xlsx|parquet|jsonl|dcm|nii|gz)$", self.path.name, re.IGNORECASE)
        if self.ending and (is_file_name or self.path.is_file()):
            raise OutputError("must be a folder, since each scan gets a file", "Name a folder.", source=self.path)
        require_table_suffix(self.table)
        require_writable(self.table)
        if self.table.is_dir() or (self.table.exists() and not self.overwrite):
            remedy = "Choose another path." if self.table.is_dir() else "Add --overwrite, or choose another path."
            raise OutputError("already exists", remedy, source=self.table)
        if self.ending and not self.overwrite and not self._unfinished.exists():
            require_free(self.path)

    @property
    def is_dicom(self) -> bool:
        return (self.ending or self.path.name).lower().endswith(".dcm")

    @property
    def _unfinished(self) -> Path:
        """The folder of journals, which stays until every scan has a result."""
        name = f"{PARTIAL_PREFIX}results"
        return self.path / name if self.ending else self.path.with_name(f"{name}-{digest(self.path.name)[:12]}")

    def rows_to_run(self, rows: Sequence[Row], inputs: Sequence[str | Path], for_seg: bool) -> list[Row]:
        """The rows, without earlier results that were found among the scans. No input may be overwritten."""
        out = Path(os.path.realpath(self.path))

        def is_inside(path: str | Path) -> bool:
            return Path(os.path.realpath(path)).is_relative_to(out)

        if self.ending:
            rows = [row for row in rows if not (row["volume"].endswith(self.ending) and is_inside(row["volume"]))]
        for path in (*inputs, *(row["volume"] for row in rows)):
            if is_inside(path):
                raise OutputError(f"is or holds the input {path}", "Choose another path.", source=self.path)
        if not rows:
            raise OutputError("holds the only scans that were found", "Give other scans.", source=self.path)
        if self.table is None and len(rows) > 1:
            remedy = "Give one scan, or a folder as --out (for an SR or a SEG, with --dicom)."
            raise OutputError(f"cannot hold the results of {len(rows)} scans", remedy, source=self.path)
        if self.is_dicom:
            _require_some_dicom(rows, for_seg)
        return list(rows)

    def run(self, jobs: Sequence[Job], rows: Sequence[Row], with_model: bool, stages: Stages) -> list[Line]:
        """Write the outputs, and return the table's lines. A scan without a result has an `error`, and no file.

        A row that an earlier run finished is kept, unless its files, the model or the options have changed since.
        `with_model` adds the column `model`, and each model's name to its files.
        """
        columns = table_columns(jobs, rows, with_model, with_file=bool(self.ending))
        rows = [{**row, _STEM: stem} for row, stem in zip(rows, _stems(rows), strict=True)]
        tags = _model_tags(jobs) if with_model else [""]
        lines, notes, saved = [], [], set()
        with locked(self.path, is_folder=bool(self.ending)), stages("Scans") as progress:
            jobs = [self._resumable(job, tag, rows) for job, tag in zip(jobs, tags, strict=True)]
            for row, job, result in route(jobs, rows, progress):
                if result.error:
                    logger.error("Error: %s", result.error)
                else:
                    saved.add(result.value["file"])
                lines.append(table_line(columns, row, job, result) | {"volume": _absolute(row["volume"])})
                notes += [f"{row['volume']}: {note}" for note in result.notes]
            for row, tag in product(rows, tags):
                # An earlier run's file would pass for this run's result. But a mistyped scan path must not delete it.
                file, may_delete = self._file(row, tag), self.ending or (self.overwrite and lexists(row["volume"]))
                if file and may_delete and str(file) not in saved:
                    with writing(file):
                        file.unlink(missing_ok=True)
            warn_first(notes)
            if self.table:
                frame = pd.DataFrame({name: pd.array([line[name] for line in lines]) for name in columns})  # 1, not 1.0
                is_private = any(job.private for job in jobs) or "report" in map(column_key, columns)
                write_table(frame, self.table, self.overwrite, private=is_private)
                if not any(line["error"] for line in lines):
                    discard(self._unfinished)
        return lines

    def _file(self, row: Row, tag: str) -> Path | None:
        if self.ending:
            return self.path / f"{row[_STEM]}{tag}{self.ending}"
        return None if self.table else self.path

    def _resumable(self, job: Job, tag: str, rows: Sequence[Row]) -> Job:
        """The job, changed to save each result's file, and to keep only its cells in a journal."""
        written = Journal(self._unfinished, "files")
        if self.ending:
            self._require_unedited(written, rows if not self.overwrite else (), tag)
            make_private(self._unfinished, is_folder=True)  # it marks the folder as a run's, before any file is there

        def finish(row: Row, result: Result) -> None:
            result.notes, cells, file = all_notes(result), job.cells(result.value), self._file(row, tag)
            if file and job.save:
                key = file.name if self.ending else None  # only a folder's files are journaled
                written.add(key, [_scan_id(row), None])
                job.save(result, row, file)
                written.add(key, [_scan_id(row), _state(file)])
                cells |= {"file": _absolute(file)} if self.ending else {}
            result.value = {"cells": cells, "file": file and str(file), "state": _state(file)}

        engine = replace(job.engine, finish=finish)
        if self.table:
            sweep(self._unfinished.parent)
            model, files = model_digest(engine.model, engine.processor), self.ending and (self.path, tag, self.ending)
            engine.journal = journal = Journal(self._unfinished, model, job.settings, job.columns, files)
            for key, saved in list(journal.found.items()):
                if _state(saved["value"]["file"]) != saved["value"]["state"]:
                    del journal.found[key]
        return replace(job, engine=engine, cells=lambda value: value["cells"])

    def _require_unedited(self, written: Journal, rows: Sequence[Row], tag: str) -> None:
        """Refuse to replace a file, unless the journal says that an earlier run wrote it so, for the same scan."""
        for row in rows:
            file = self._file(row, tag)
            # The state is None if a kill came while the file was being written.
            as_written = [_scan_id(row), _state(file)], [_scan_id(row), None]
            if file and file.exists() and written.found.get(file.name) not in as_written:
                cause = "already exists, and has been edited or is another scan's result"
                raise OutputError(cause, "Move it away, choose another --out, or add --overwrite.", source=file)


def _require_some_dicom(rows: Sequence[Row], for_seg: bool) -> None:
    """Raise the last row's error, if no row can have a DICOM result."""
    from ctvlp.volumes.io.dicom.writing import require_source  # highdicom is slow to import

    for number, row in enumerate(rows, 1):
        try:
            return require_source(cast(ScanFile, scan_of(row)), for_seg=for_seg)
        except VolumeError:
            if number == len(rows):
                raise


def _stems(rows: Sequence[Row]) -> list[str]:
    """Each scan's name without its suffix. Scans of one name are told apart by a hash of their path and options."""
    names = [Path(os.path.abspath(row["volume"] or ".")).name for row in rows]  # noqa: PTH100 (it drops "..")
    stems = [re.sub(rf"(?i)(?:{SCAN_SUFFIX}|\.zip|\.dcm)$", "", printable(name)).lstrip(".") for name in names]
    stems = [stem.encode()[:160].decode(errors="ignore") or "scan" for stem in stems]
    uses = Counter(stem.casefold() for stem in stems)
    hashes = [digest({"volume": row["volume"], **reading_options(row)})[:8] for row in rows]
    return [stem if uses[stem.casefold()] == 1 else f"{stem}-{tag}" for stem, tag in zip(stems, hashes, strict=True)]


def _model_tags(jobs: Sequence[Job]) -> list[str]:
    """What tells the models' files apart: their names, numbered if two are alike."""
    names = [Path(public_name(job.model)).name[:40] for job in jobs]
    is_unique = len({name.casefold() for name in names}) == len(names)
    return [f"_{name}" if is_unique else f"_{name}-{number}" for number, name in enumerate(names, 1)]


def _scan_id(row: Row) -> str:
    return f"{_absolute(row['volume'])}|{row.get('series', '')}"


def _state(file: Path | str | None) -> str | None:
    """Changes when a file is edited, replaced or removed."""
    source = source_of({"volume": file}, "volume")
    return source and source.state


def _absolute(path: Path | str) -> str:
    return printable(os.fspath(Path(path).absolute())) if path else ""
