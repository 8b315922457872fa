"""A prepared folder: entries and a manifest that need neither the source scans nor the cache.

manifest.csv, manifest.json       every row that could be read, with its split; paths are relative
studies/3f/NAME-ID.ctvlp          a stub for the scan: the format version, and a digest of its content
studies/3f/NAME-ID.COLUMN.ctvlp   the same for each of its masks
studies/3f/NAME-ID.KEY.scan       its entries, for each grid; likewise .organs and .labelled
studies/3f/NAME-ID.refused        why it could not be read, if it could not
"""

import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from datasets import Dataset

from ctvlp.core.files import (
    PARTIAL_PREFIX,
    StrPath,
    atomic_path,
    contents,
    make_private,
    require_writable,
    sweep,
    temporary_name,
    writing,
)
from ctvlp.core.progress import Progress
from ctvlp.data.cache.downloads import HubPath
from ctvlp.data.cache.entries import digest, read_entry, reader_mark
from ctvlp.data.cache.filling import CacheReport
from ctvlp.data.cache.stamps import STUB_FORMAT_VERSION, Source, content_of, read_stub, source_of
from ctvlp.data.cache.store import prepared_entries, unpacked_scan
from ctvlp.data.cache.workers import file_rows, run_all
from ctvlp.data.dataset.rows import FETCH, Row, reading_options, scan_of
from ctvlp.data.manifest.columns import PATH_COLUMNS, PREPARED_SUFFIX, is_on_hub, is_prepared
from ctvlp.data.manifest.io import real_path, write_manifest
from ctvlp.data.tables.io import read_table, text_frame
from ctvlp.errors import InputError, ManifestError, OutputError, VolumeError, recorded_warnings, warn, warn_first
from ctvlp.volumes import CTVolumeProcessor, Resampled

Fill = Callable[..., CacheReport]
"""Takes rows and the options of `fill_cache`, and makes the entries that one model reads."""

_ABSENT = "absent"


@dataclass
class PreparedFolder:
    """Any number of processes and machines may fill one folder at once, and folders may be copied over each other."""

    path: Path
    studies: Path
    manifest: Path
    fills: Sequence[Fill]

    @classmethod
    def open(cls, path: StrPath, fills: Sequence[Fill]) -> "PreparedFolder":
        root = real_path(path)
        require_writable(path)
        if root.is_file() or (contents(root) and not (root / "studies").is_dir()):
            raise OutputError("already exists, and is no prepared folder", "Choose another path.", source=path)
        return cls(root, make_private(root / "studies", is_folder=True), root / "manifest.csv", fills)

    def fill(self, rows: Dataset, workers: int | None, progress: Progress | None) -> CacheReport:
        """Each worker holds one row's downloads at a time. Only an `OutputError` stops the run."""
        if stub := next(filter(is_prepared, rows["volume"][:]), None):
            raise ManifestError("is prepared already", "Give the original manifest, or copy the folder.", source=stub)
        for folder in (self.path, *self.studies.iterdir()):
            sweep(folder)
        self._remove_downloads(rows)
        report, outcomes = CacheReport(), run_all(self._fill_row, rows, workers, progress)
        for row, outcome in zip(file_rows(rows), outcomes, strict=True):
            if outcome.failure:
                report.failures.append(outcome.failure)
                _write(self._refusal(row), outcome.failure.message)
            else:
                report.written += outcome.value
                report.reused += not outcome.value
                self._refusal(row).unlink(missing_ok=True)
        warn_first(message for outcome in outcomes for message in outcome.warnings)
        return report

    def finish(self, rows: Dataset, sidecar: dict[str, Any], *, overwrite: bool) -> int:
        """Write the manifest, if each row has been prepared or refused. Returns how many have not."""
        kept, pending = {}, 0
        for index, row in enumerate(file_rows(rows)):
            with suppress(VolumeError):  # a stub is missing or damaged
                if self._is_complete({**row, **(paths := _paths(self._stubs(row)))}):
                    kept[index] = paths
            pending += index not in kept and not self._refusal(row).exists()
        if pending or not kept:
            return pending
        frame = rows.with_format("pandas")[:].iloc[list(kept)].reset_index(drop=True)
        for column in frame.columns.intersection(PATH_COLUMNS):
            frame[column] = [paths.get(column, "").removeprefix(f"{self.path.as_posix()}/") for paths in kept.values()]
        if self.manifest.exists() and not overwrite and not _contains(text_frame(frame), read_table(self.manifest)):
            cause = "has rows or changes that a new manifest would lose, so it is left as it was"
            raise OutputError(cause, "Add --overwrite to replace it. The scans are prepared.", source=self.manifest)
        if refused := Counter(split for index, split in enumerate(rows["split"][:]) if index not in kept):
            sidecar = sidecar | {"refused_scans": dict(refused)}
        write_manifest(frame, self.manifest, sidecar=sidecar, overwrite=True)
        if left_out := len(rows) - len(kept):
            warn(f"{left_out} of {len(rows)} scans are left out. studies/*/*.refused says why.", source=self.manifest)
        return 0

    def _is_complete(self, row: Row) -> bool:
        with recorded_warnings():
            return all(fill([row], workers=1, keep_doubtful=True).reused for fill in self.fills)

    def _fill_row(self, row: Row) -> bool:
        """Whether anything had to be written."""
        stubs = self._stubs(row)
        for column, stub in stubs.items():
            _update_stub(stub, row[column], is_optional=column == "organ_mask")
        if self._is_complete(prepared := {**row, **_paths(stubs)}):
            return False
        prefix = temporary_name(self._download_name(row))
        with writing(self.path), tempfile.TemporaryDirectory(prefix=prefix, dir=self.path) as scratch:

            @cache
            def fetch(column: str) -> StrPath | None:
                return HubPath.parse(row[column]).download(Path(scratch)) if is_on_hub(row[column]) else row[column]

            for fill in self.fills:
                report = fill([prepared | {FETCH: fetch}], workers=1, must_store=True, keep_doubtful=True)
                if report.failures:
                    raise VolumeError(re.sub(rf"{re.escape(scratch)}.", "", report.failures[0].message))
        return True

    def _stubs(self, row: Row) -> dict[str, Path]:
        """Named for the sources and how they are read, but not for a commit, which changes with any file."""
        sources = {column: row[column] for column in PATH_COLUMNS if row.get(column)}
        places = [re.sub("@[^/]*", "", path, count=1) if is_on_hub(path) else path for path in sources.values()]
        name = digest([places, reading_options(row)])
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", Path(row["volume"]).name.partition(".")[0])[:60]
        base = self.studies / name[:2] / f"{stem}-{name[2:18]}"
        return {key: base.with_suffix(f".{key}" * (key != "volume") + PREPARED_SUFFIX) for key in sources}

    def _download_name(self, row: Row) -> str:
        return f"{self._refusal(row).stem[-16:]}.download."

    def _remove_downloads(self, rows: Dataset) -> None:
        """Remove the source scans that a killed run left for these rows. Other shards may be downloading theirs."""
        if left := list(self.path.glob(f"{PARTIAL_PREFIX}*.download.*")):
            names = {self._download_name(row) for row in file_rows(rows)}
            for folder in left:
                if any(name in folder.name for name in names):
                    shutil.rmtree(folder, ignore_errors=True)

    def _refusal(self, row: Row) -> Path:
        return self._stubs(row)["volume"].with_suffix(".refused")


def resampled(row: Row, processor: CTVolumeProcessor) -> Resampled:
    """A row's scan to look at: on the processor's grid, or as it was prepared."""
    if is_prepared(row["volume"]):
        entries = [read_entry(file, None) for file in prepared_entries(Path(row["volume"]))]
        if entries and entries[0] and all(entries):
            return unpacked_scan(*entries[0])
    return processor.read(scan_of(row))


def _update_stub(stub: Path, source: str, *, is_optional: bool) -> None:
    """Record a digest of the source, so that entries go stale when it changes. A deleted source is unchanged."""
    recorded: dict[str, Any] = {}
    with suppress(InputError):
        recorded = read_stub(stub)
    mark = reader_mark(Source(source, ""))
    if is_on_hub(source):
        address, state = HubPath.parse(source), digest(source) + mark
        if address.is_pinned and recorded.get("state") == state:
            return
        content = address.etag(missing_ok=is_optional)
        if content is None:
            warn("is not on the Hub, so its scan is prepared without an organ mask.", source=source)
    elif found := source_of({"path": source}, "path"):
        if recorded.get("state") == (state := found.state + mark):
            return
        content = content_of(found) or found.state
    elif recorded:
        return
    else:
        raise VolumeError("does not exist, or cannot be read", "Check the path.", source=source)
    if (content := content + mark if content else _ABSENT) != recorded.get("content"):
        _write(stub, json.dumps({"format_version": STUB_FORMAT_VERSION, "content": content, "state": state}))


def _paths(stubs: dict[str, Path]) -> dict[str, str]:
    return {key: "" if read_stub(stub)["content"] == _ABSENT else stub.as_posix() for key, stub in stubs.items()}


def _contains(new: pd.DataFrame, old: pd.DataFrame) -> bool:
    return set(old) <= set(new) and set(old.itertuples(False, None)) <= set(new[list(old)].itertuples(False, None))


def _write(path: Path, text: str) -> None:
    with atomic_path(path, overwrite=True) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
