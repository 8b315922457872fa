"""Scans that could not be read before. A large cohort is not read ahead of training, but these rows are."""

import os
from collections.abc import Iterable
from contextlib import suppress

from datasets import Dataset

from ctvlp.data import VolumeCache, fill_cache
from ctvlp.data.cache.workers import Failure, file_rows
from ctvlp.data.dataset.collator import stable_id

_FOLDER = "unreadable"


def remember(paths: Iterable[str], cache: VolumeCache) -> None:
    """Leave an empty file in the cache for each scan. It is only a hint, so it cannot go stale."""
    with suppress(OSError):
        for path in paths:
            (cache.directory / _FOLDER).mkdir(parents=True, exist_ok=True)
            (cache.directory / _FOLDER / _name(path)).touch()


def still_failing(rows: Dataset, cache: VolumeCache, organs: list[str]) -> list[Failure]:
    """Read the rows that were remembered, and those whose organ mask is needed but does not exist."""
    remembered = {path.name for path in cache.directory.glob(f"{_FOLDER}/*")}
    chosen = {
        index: row
        for index, row in enumerate(file_rows(rows))
        if _name(row["volume"]) in remembered
        or (organs and row.get("organ_mask") and not os.path.exists(row["organ_mask"]))  # noqa: PTH110
    }
    indices = list(chosen)
    failures = fill_cache(list(chosen.values()), cache, organs=organs).failures
    return [failure._replace(row=indices[failure.row]) for failure in failures]


def _name(path: str) -> str:
    return f"{stable_id(ascii(path)) % 2**64:016x}"
