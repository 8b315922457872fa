"""Filling the cache ahead of training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from datasets import Dataset

from ctvlp.data.cache import VolumeCache
from ctvlp.data.entries import sweep
from ctvlp.data.remarks import Remarks, held_back
from ctvlp.data.rows import Row, has_organ_mask, organs_of, scan_of
from ctvlp.data.workers import Failure, Task, file_rows, run_each
from ctvlp.errors import InputError, OutputError
from ctvlp.progress import Progress


@dataclass
class CacheReport:
    """What `fill_cache` did.

    Attributes:
        failures: The rows whose scan or mask could not be read, in order.
        spacings, extents: Of each other row's scan as stored, in mm: (rows, 3), as (depth, height, width).
        written, reused, unstored: How many rows were added, were there already, and were read but not kept.
        warnings: Every doubt that the readers raised.
    """

    failures: list[Failure]
    spacings: np.ndarray
    extents: np.ndarray
    written: int
    reused: int
    unstored: int
    warnings: list[str]


@dataclass
class _Filled:
    geometry: tuple[Sequence[float], Sequence[float]]
    remarks: Remarks = field(default_factory=Remarks)
    status: str = "reused"
    write_error: str | None = None


def fill_cache(
    rows: Dataset | Sequence[Row],
    cache: VolumeCache,
    *,
    organs: Sequence[str] = (),
    workers: int | None = None,
    progress: Progress | None = None,
    must_store: bool = False,
) -> CacheReport:
    """Decode every row that the cache lacks, in parallel. Bad scans are listed in the report, not raised.

    Args:
        organs: Also keep these organs' masks, for the rows that have an `organ_mask`.
        workers: Processes; by default one a core. 1 works in this process.
        must_store: Stop with an `OutputError` if the cache cannot be written. Otherwise that is one warning, and the
            remaining scans are still read and checked.
    """
    geometry = np.full((len(rows), 2, 3), np.nan)
    counts = dict.fromkeys(["written", "reused", "unstored", "failed"], 0)
    failures, remarks = [], Remarks()

    def record(index: int, filled: _Filled | None) -> None:
        counts[filled.status if filled else "failed"] += 1
        if filled:
            geometry[index] = filled.geometry
            remarks.add(filled.remarks)
            if must_store and filled.write_error:
                raise OutputError(
                    f"the cache cannot be written ({filled.write_error})",
                    "Free some space, or set CTVLP_CACHE to another folder. Finished entries are kept.",
                    source=cache.directory,
                )
            cache.warn_once(filled.write_error)
        if progress:
            progress(sum(counts.values()), len(rows))

    def lacking() -> Iterator[Task]:
        for index, row in enumerate(file_rows(rows)):
            if filled := _look_up(cache, organs, row):
                record(index, filled)
            else:
                yield index, row

    sweep(cache.staging)
    if progress:
        progress(0, len(rows))
    for outcome in run_each(partial(_fill, cache, organs), lacking(), workers):
        if outcome.failure:
            failures.append(outcome.failure)
        record(outcome.index, outcome.value)
    sweep(cache.staging)
    remarks.tell()
    good = geometry[~np.isnan(geometry[:, 0, 0])]
    del counts["failed"]
    return CacheReport(sorted(failures), good[:, 0], good[:, 1], warnings=remarks.warnings, **counts)


def _look_up(cache: VolumeCache, organs: Sequence[str], row: Row) -> _Filled | None:
    """What the row's entries say, if it has them all. Only their headers are read."""
    try:
        slot = cache.scan_slot(row)
        slots = [slot, cache.organ_slot(row, organs, slot)] if organs and has_organ_mask(row) else [slot]
    except InputError:  # `_fill` meets it again, where it is reported
        return None
    headers = [header for header in map(cache.header, slots) if header]
    if len(headers) < len(slots):
        return None
    filled = _Filled((headers[0]["spacing"], headers[0]["extent"]))
    for header in headers:
        filled.remarks.add(Remarks(**header.get("remarks", {})))
    return filled


def _fill(cache: VolumeCache, organs: Sequence[str], row: Row) -> _Filled:
    if filled := _look_up(cache, organs, row):  # another run may have been here meanwhile
        return filled
    slot, error = cache.scan_slot(row), None
    if scan := cache.stored_scan(slot):
        remarks = Remarks(**(cache.header(slot) or {}).get("remarks", {}))
    else:
        with held_back() as remarks:
            scan = cache.volume_processor.resample(scan_of(row))
        error = cache.store_scan(slot, scan, remarks)
    if organs and has_organ_mask(row):
        organ_slot = cache.organ_slot(row, organs, slot)
        with held_back() as about_mask:
            masks = organs_of(row, organs, scan)
        error = cache.store_organs(organ_slot, masks, about_mask) or error
        remarks.add(about_mask)
    status = "unstored" if error or not slot else "written"
    return _Filled((scan.source_spacing, scan.source_extent), remarks, status, error)
