"""Feeding scans to any model: one batch, or all the rows of a dataset."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from datasets import Dataset
from torch import Tensor

from ctvlp.core.distributed import barrier
from ctvlp.data import VolumeCache, fill_cache
from ctvlp.data.preparation import without_failures
from ctvlp.errors import InputWarning
from ctvlp.inference.sharding import map_sharded, own_indices
from ctvlp.models.base.experience import unfamiliar
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.progress import Stages, unwatched
from ctvlp.volumes import Resampled, Scan

VOXELS_PER_BATCH = 2**23

Result = TypeVar("Result")


def pixel_values_of(scans: Sequence[Resampled], model: ScanModel, processor: ScanProcessor) -> Tensor:
    """The voxels travel as 16-bit HU, and are scaled on the model's device."""
    voxels = torch.stack([torch.as_tensor(scan.voxels) for scan in scans]).to(model.device)
    return processor.feature_extractor.scale(voxels[:, None])


def strangeness(model: ScanModel, scan: Resampled) -> str | None:
    """How a scan lies far outside the spacing and field of view that the model was trained on, if it does."""
    return unfamiliar(model.config.trained_on, scan.source_spacing, scan.source_extent)


def warn_if_strange(model: ScanModel, scan: Resampled, source: Scan) -> None:
    """`source` is the scan as it was given, which names it if it is a file."""
    if how := strangeness(model, scan):
        path = getattr(source, "path", source)
        name = path if isinstance(path, str | os.PathLike) else "A scan"
        message = f"{name} is far outside what this model was trained on: {how}. Do not rely on the result."
        warnings.warn(message, InputWarning, stacklevel=2)


def batch_size_for(processor: ScanProcessor) -> int:
    return min(max(VOXELS_PER_BATCH // torch.Size(processor.feature_extractor.shape).numel(), 1), 32)


def map_scans(
    run: Callable[[Sequence[Resampled]], Iterable[Result]],
    rows: Dataset,
    model: ScanModel,
    processor: ScanProcessor,
    stages: Stages = unwatched,
) -> list[Result]:
    """One result for each row, in order, from batches of cached scans. Several processes share the rows out."""
    cache = VolumeCache(processor.feature_extractor)
    own = rows.select(list(own_indices(len(rows))))
    with stages("Reading scans") as progress, barrier():
        without_failures(own, fill_cache(own, cache, progress=progress).failures, skip_option="")

    def run_rows(indices: Sequence[int]) -> list[tuple[Result, str | None]]:
        scans = [cache.load(rows[index]) for index in indices]
        return [(result, strangeness(model, scan)) for result, scan in zip(run(scans), scans, strict=True)]

    with stages("Encoding scans") as progress:
        results = map_sharded(run_rows, len(rows), batch_size_for(processor), progress)
    if strange := [(index, how) for index, (_, how) in enumerate(results) if how]:
        index, how = strange[0]
        message = f"{len(strange)} of {len(rows)} scans are far outside what the model was trained on."
        warnings.warn(f"{message} The first is {rows[index]['volume']}: {how}.", InputWarning, stacklevel=2)
    return [result for result, _ in results]
