"""Getting studies ready for training, so that bad scans show before the first step."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.cache.filling import fill_cache, remembered
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.cache.workers import Failure, file_rows
from ctvlp.data.dataset.collator import StudyProcessor
from ctvlp.data.dataset.rows import scan_of
from ctvlp.data.manifest.columns import bytes_column, is_on_hub, is_prepared
from ctvlp.errors import VolumeError, warn
from ctvlp.volumes.io.reading import probe_scan

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


logger = logging.getLogger(__name__)

DECODE_ALL_UP_TO = 2000
"""More scans than this are not decoded before training starts: the cache fills as it goes."""
PROBE_SECONDS = 5.0
_LISTED = 5
_SAMPLED = 200
_CORRECT_PATH = "Correct the manifest's path."

Studies = TypeVar("Studies", "Dataset", "DatasetDict")


def prepare(
    data: Studies,
    processor: StudyProcessor,
    *,
    cache_dir: StrPath | None = None,
    workers: int | None = None,
    skip_bad_scans: bool = False,
) -> Studies:
    """Fill the cache of resampled scans, and add the columns that the processor's method computes once.

    Args:
        data: What `load_studies` returned, or one of its splits.
        processor: The model's processor.
        cache_dir: By default $CTVLP_CACHE, or else ~/.cache/ctvlp.
        workers: Processes; by default one a core.
        skip_bad_scans: Drop scans that cannot be read, with a warning. Otherwise one error lists them.

    Returns:
        The same splits, ready for `StudyCollator`.

    Example:
        >>> data = prepare(load_studies("manifest.csv"), processor)
    """
    cache = VolumeCache(processor.feature_extractor, cache_dir)

    def prepare_split(rows: Dataset) -> Dataset:
        failures = processor.fill_cache(rows, cache, workers=workers).failures
        return processor.prepare(without_failures(rows, failures, None if skip_bad_scans else "skip_bad_scans=True"))

    from datasets import DatasetDict  # slow to import, and this module is loaded at start-up

    if isinstance(data, DatasetDict):
        return DatasetDict({split: prepare_split(rows) for split, rows in data.items()})
    return prepare_split(data)


def find_bad_scans(
    rows: Dataset, cache: VolumeCache, organs: Sequence[str], progress: Progress | None, probe: bool = True
) -> list[Failure]:
    """Read every scan of a small cohort. Of a large one, look for every file, and probe as many as time allows.

    Which scans that is varies, so a run that would drop them must not `probe`: it could not be repeated or resumed.
    """
    if len(rows) <= DECODE_ALL_UP_TO or bytes_column("volume") in rows.column_names:
        return fill_cache(rows, cache, organs=organs, progress=progress).failures
    paths = rows["volume"][:]
    missing = {index for index, path in enumerate(paths) if not os.path.exists(path)}  # noqa: PTH110 (it is faster)
    if on_hub := [index for index in missing if is_on_hub(paths[index])]:
        scan_of({"volume": paths[on_hub[0]]})  # raises, with the remedy
    messages = {index: str(VolumeError("does not exist", _CORRECT_PATH, source=paths[index])) for index in missing}

    def decode(chosen: list[int], **options: Any) -> dict[int, str]:
        found = fill_cache(rows.select(chosen), cache, organs=organs, **options).failures if chosen else []
        return {chosen[failure.row]: failure.message for failure in found}

    deadline, probed = time.monotonic() + PROBE_SECONDS, 0
    if prepared := [index for index, path in enumerate(paths) if is_prepared(path) and index not in missing]:
        # One folder serves the same models throughout, so a sample shows whether this is one of them.
        sample = prepared[:: max(1, len(prepared) // _SAMPLED)]
        found = decode(sample, workers=1)
        if len(found) > len(sample) // 2:
            raise VolumeError(found[min(found)])
        if found:  # as when preparing it for this model was cut short
            messages |= decode(prepared, workers=1)
    for index, row in enumerate(file_rows(rows) if probe else ()):
        if time.monotonic() > deadline:
            break
        probed += 1
        try:
            if index not in missing and not is_prepared(row["volume"]):
                probe_scan(scan_of(row))
        except VolumeError as error:
            messages[index] = str(error)
    logger.info("Looked at the headers of %d of %d scans. `ctvlp prepare` reads them all.", probed, len(rows))
    if probe:
        messages |= decode(_likely_to_fail(rows, cache, organs))
    return [Failure(index, paths[index], message) for index, message in sorted(messages.items())]


def _likely_to_fail(rows: Dataset, cache: VolumeCache, organs: Sequence[str]) -> list[int]:
    """The rows that failed before, and those whose organ mask is missing."""
    was_refused = remembered(cache)
    return [
        index
        for index, row in enumerate(file_rows(rows))
        if was_refused(row["volume"]) or (organs and row.get("organ_mask") and not os.path.exists(row["organ_mask"]))  # noqa: PTH110
    ]


def without_failures(rows: Dataset, failures: Sequence[Failure], skip_option: str | None) -> Dataset:
    """The good rows. With a `skip_option`, which names how the user may ask for that, failures are an error."""
    if not failures:
        return rows
    listed = "".join(f"\n  {failure.message}" for failure in failures[:_LISTED])
    summary = f"{len(failures)} of {len(rows)} scans cannot be read"
    if skip_option is None and len(failures) < len(rows):
        warn(f"{summary}, and are skipped:{listed}")
        bad = {failure.row for failure in failures}
        return rows.select([index for index in range(len(rows)) if index not in bad])
    skip = f", or skip them with {skip_option}" if skip_option else ""
    raise VolumeError(f"{summary}:{listed}\nFix or remove those rows (`ctvlp check` lists them all){skip}.")
