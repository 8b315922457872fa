"""Scans that could not be read before. A large cohort is not read ahead of training, but these rows are."""

import os

from datasets import Dataset

from ctvlp.data import VolumeCache, fill_cache
from ctvlp.data.cache.refusals import remembered
from ctvlp.data.cache.workers import Failure, file_rows


def still_failing(rows: Dataset, cache: VolumeCache, organs: list[str]) -> list[Failure]:
    """Read the rows that were remembered, and those whose organ mask is needed but does not exist."""
    was_refused = remembered(cache)
    chosen = {
        index: row
        for index, row in enumerate(file_rows(rows))
        if was_refused(row["volume"]) or (organs and row.get("organ_mask") and not os.path.exists(row["organ_mask"]))  # noqa: PTH110
    }
    indices = list(chosen)
    failures = fill_cache(list(chosen.values()), cache, organs=organs).failures
    return [failure._replace(row=indices[failure.row]) for failure in failures]
