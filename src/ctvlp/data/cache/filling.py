"""Filling the cache ahead of training, and recording the scans that fail."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from ctvlp.core.files import sweep
from ctvlp.core.progress import Progress
from ctvlp.data.cache.earlier import is_earlier
from ctvlp.data.cache.entries import Entry, Header, Slot
from ctvlp.data.cache.store import VolumeCache, packed_organs, packed_scan, stored_doubts, unpacked_scan
from ctvlp.data.cache.workers import Failure, Task, file_rows, run_each
from ctvlp.data.dataset.rows import Row, has_organ_mask, name_of, organs_of, require_trainable
from ctvlp.errors import InputError, OutputError, VolumeError, recorded_warnings, warn_first

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass
class CacheReport:
    """What filling a cache did.

    Attributes:
        failures: The rows whose scan or mask could not be read, or whose scan has an error among its doubts, in order.
        written, reused: How many rows were added, and how many were there already.
        label_ids: The ids in the rows' segmentations, where the cache holds those.
    """

    failures: list[Failure] = field(default_factory=list)
    written: int = 0
    reused: int = 0
    label_ids: set[int] = field(default_factory=set)


@dataclass
class Filled:
    """One row's entries, the scan's first. A row that could not be stored is neither reused nor written."""

    headers: list[Header]
    is_reused: bool = False
    is_written: bool = False
    write_error: str | None = None

    @classmethod
    def reused(cls, *headers: Header) -> Filled:
        return cls(list(headers), is_reused=True)


def fill_cache(
    rows: Dataset | Sequence[Row],
    cache: VolumeCache,
    *,
    organs: Sequence[str] = (),
    workers: int | None = None,
    progress: Progress | None = None,
    must_store: bool = False,
    keep_doubtful: bool = False,
) -> CacheReport:
    """Decode every row that the cache lacks, in parallel. Bad scans are listed in the report, not raised.

    Args:
        rows: Rows of `load_studies`.
        cache: Its processor gives the grid.
        organs: Also keep these organs' masks, for the rows that have an `organ_mask`.
        workers: Processes; by default one a core. 1 works in this process.
        progress: Called with (done, total), in rows.
        must_store: Stop with an `OutputError` if the cache cannot be written. Otherwise that is one warning, and the
            remaining scans are still read and checked.
        keep_doubtful: Warn of a scan that has an error among its doubts, and do not count it as a failure.

    Returns:
        How many rows were written and reused, and those that failed.

    Example:
        >>> fill_cache(data["train"], VolumeCache(processor.feature_extractor)).failures
        []
    """
    run = partial(fill_rows, rows, cache, partial(_fill, cache, organs), partial(_look_up, cache, organs))
    return run(workers=workers, progress=progress, must_store=must_store, keep_doubtful=keep_doubtful)


def fill_rows(
    rows: Dataset | Sequence[Row],
    cache: VolumeCache,
    fill: Callable[[Row], Filled],
    look_up: Callable[[Row], Filled | None] = lambda _row: None,
    *,
    workers: int | None = None,
    progress: Progress | None = None,
    must_store: bool = False,
    keep_doubtful: bool = False,
) -> CacheReport:
    """`fill_cache` for any kind of entry. Workers `fill` the rows that this process cannot `look_up`."""
    report, messages, done, waiting = CacheReport(), list[str](), count(1), dict[int, Row]()
    keep_doubtful = keep_doubtful or cache.volume_processor.keep_doubtful

    def record(index: int, row: Row, filled: Filled, failure: Failure | None = None) -> None:
        doubts = [doubt for header in filled.headers for doubt in stored_doubts(header)]
        try:
            require_trainable(row, () if keep_doubtful else doubts)
        except VolumeError as error:
            failure = Failure(index, name_of(row), str(error))
        if failure:
            report.failures.append(failure)
            if must_store:  # at once, as the run may be cut short
                remember([failure.path], cache)
        else:
            report.written += filled.is_written
            report.reused += filled.is_reused
            messages.extend(f"{name_of(row)}: {doubt.message}" for doubt in doubts)
            for header in filled.headers:
                report.label_ids.update(header.get("ids", ()))
                if not is_earlier(header):  # an earlier release's warnings are among the doubts; today's are on masks
                    messages.extend(header.get("remarks", {}).get("warnings", ()))
        if must_store and filled.write_error:
            raise OutputError(
                f"the cache cannot be written ({filled.write_error})",
                "Free some space, or set CTVLP_CACHE to another folder. Finished entries are kept.",
                source=cache.directory,
            )
        cache.warn_once(filled.write_error)
        if progress:
            progress(next(done), len(rows))

    def lacking() -> Iterator[Task]:
        for index, row in enumerate(file_rows(rows)):
            if filled := look_up(row):
                record(index, row, filled)
            else:
                waiting[index] = row
                yield index, row

    sweep(cache.staging)
    if progress:
        progress(0, len(rows))
    for outcome in run_each(fill, lacking(), workers):
        row, failure = waiting.pop(outcome.index), outcome.failure
        cache.note_crash(row, failure.message if failure and outcome.is_crash else None)
        record(outcome.index, row, outcome.value or Filled([]), failure)
    warn_first(messages)
    report.failures.sort()
    return report


def _look_up(cache: VolumeCache, organs: Sequence[str], row: Row) -> Filled | None:
    """The row's entries, if it has them all. Only their headers are read."""
    try:
        slot = cache.scan_slot(row)
        slots = [slot, cache.organ_slot(row, organs, slot)] if organs and has_organ_mask(row) else [slot]
    except InputError:  # `_fill` meets it again, where it is reported
        return None
    headers = [header for header in map(cache.header, slots) if header]
    return Filled.reused(*headers) if len(headers) == len(slots) else None


def _fill(cache: VolumeCache, organs: Sequence[str], row: Row) -> Filled:
    slot = cache.scan_slot(row)
    entry, scan = fill_entry(cache, slot, lambda: packed_scan(cache.decode(row)))
    if not (organs and has_organ_mask(row)):
        return scan
    slot = cache.organ_slot(row, organs, slot)
    _, masks = fill_entry(cache, slot, lambda: packed_organs(organs_of(row, organs, unpacked_scan(*entry))))
    error = scan.write_error or masks.write_error
    is_written = (scan.is_written or masks.is_written) and not error
    return Filled(scan.headers + masks.headers, scan.is_reused and masks.is_reused, is_written, error)


def fill_entry(cache: VolumeCache, slot: Slot | None, make: Callable[[], Entry]) -> tuple[Entry, Filled]:
    """The slot's entry if it is valid, or else a new one, which is stored with any warnings about its mask."""
    if entry := cache.find(slot):
        return entry, Filled.reused(entry[0])
    with recorded_warnings() as messages:
        header, payload = make()
    if messages:
        header["remarks"] = {"warnings": messages}
    error = cache.store(slot, header, payload)
    return (header, payload), Filled([header], is_written=bool(slot) and not error, write_error=error)


FOLDER = "unreadable"


def remember(paths: Iterable[str], cache: VolumeCache) -> None:
    """Leave an empty file in the cache for each scan. It is only a hint to try it early, so it cannot go stale."""
    with suppress(OSError):
        for path in paths:
            (cache.directory / FOLDER).mkdir(parents=True, exist_ok=True)
            (cache.directory / FOLDER / _name(path)).touch()


def remembered(cache: VolumeCache) -> Callable[[str], bool]:
    names = {path.name for path in cache.directory.glob(f"{FOLDER}/*")}
    return lambda path: bool(names) and _name(path) in names


def _name(path: str) -> str:
    return hashlib.blake2b(ascii(path).encode(), digest_size=8).hexdigest()
