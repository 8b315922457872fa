"""Feeding scans to any model: one batch, or all the rows of a dataset."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ctvlp.core.distributed import all_gather_object, barrier
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import VolumeCache, fill_cache, scan_of
from ctvlp.data.cache.filling import CacheReport
from ctvlp.data.cache.preparation import without_failures
from ctvlp.data.cache.store import stored_remarks
from ctvlp.data.cache.workers import Failure, default_workers
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import InputWarning, ModelError
from ctvlp.inference.journal import Journal, row_key
from ctvlp.inference.sharding import map_sharded, own_indices
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.models.base.training_stats import unfamiliar, unsuited
from ctvlp.volumes import Resampled, Scan
from ctvlp.volumes.spatial.geometry import voxel_spacing

if TYPE_CHECKING:
    from datasets import Dataset


VOXELS_PER_BATCH = 2**23
MOST_CROPPED = 0.25

Result = TypeVar("Result")


def pixel_values_of(scans: Sequence[Resampled], model: ScanModel, processor: ScanProcessor) -> Tensor:
    """The voxels travel as 16-bit HU, and are scaled on the model's device."""
    grid = processor.feature_extractor
    voxels = torch.stack([torch.as_tensor(grid.resample(scan).voxels) for scan in scans])  # refuses a foreign one
    return grid.scale(voxels.to(model.device)[:, None])


def read_row(cache: VolumeCache, row: Row) -> Resampled:
    """A row's scan on the cache's grid. The cache is read but not written, since the scan is needed only once."""
    slot, grid = cache.scan_slot(row), cache.volume_processor
    if scan := cache.stored_scan(slot):
        stored_remarks(cache.header(slot)).tell()
        return replace(scan, settings=grid.grid_settings())
    return grid.resample(scan_of(row))


def strangeness(model: ScanModel, scan: Resampled) -> str | None:
    """How a scan lies far outside what the model was trained on, if it does: blank, or of another size."""
    record = model.trained_on
    if how := _blankness(scan) or unfamiliar(record, scan.source_spacing, scan.source_extent):
        return how
    # A model that was trained on scans as large as this one is used to the crop.
    is_larger = np.any(np.divide(scan.source_extent, 1.1) > record.get("field_of_view", {}).get("max", 0))
    if scan.cropped > MOST_CROPPED and is_larger:
        return f"{scan.cropped:.0%} of the body lies outside the model's grid, and is not seen"
    if "spacing" in record or (scan.settings and not scan.settings["spacing"]):
        return None
    steps = voxel_spacing(scan.affine)[::-1]
    return unsuited(steps.tolist(), (steps * scan.voxels.shape).tolist(), scan.source_spacing, scan.source_extent)


def _blankness(scan: Resampled) -> str | None:
    """The air that pads a small scan to the grid does not count."""
    voxels = np.asarray(scan.voxels)
    sides = np.array(voxels.shape)
    padding = (sides - np.divide(scan.source_extent, voxel_spacing(scan.affine)[::-1])) / 2
    margins = np.where(padding > 0.01, np.minimum(np.ceil(padding + 0.5), (sides - 1) // 2), 0).astype(int)
    own = voxels[tuple(slice(margin, side - margin) for margin, side in zip(margins, sides, strict=True))]
    if own.size > 1 and own.min() == own.max():
        return f"it is blank, since every voxel that the model sees is {own.min()} HU"
    return None


def require_finite(outputs: Tensor, model: ScanModel) -> Tensor:
    """Give `outputs` back, unless they hold a NaN or an infinity, which no later step would notice."""
    if not outputs.isfinite().all():
        remedy = "Its training may have diverged. Check its weights, and load it in float32."
        raise ModelError("the model's outputs are not finite", remedy, source=model.name_or_path or None)
    return outputs


def warn_if_strange(model: ScanModel, scan: Resampled, source: Scan) -> None:
    """`source` is the scan as it was given, which names it if it is a file."""
    if how := strangeness(model, scan):
        path = getattr(source, "path", source)
        name = path if isinstance(path, str | os.PathLike) else "A scan"
        message = f"{name} is far outside what this model was trained on: {how}. Do not rely on the result."
        warnings.warn(message, InputWarning, stacklevel=2)


def batch_size_for(processor: ScanProcessor) -> int:
    """How many scans a model takes at once, unless the user says otherwise."""
    grid = processor.feature_extractor
    return min(max(VOXELS_PER_BATCH // (grid.num_channels * torch.Size(grid.shape).numel()), 1), 32)


def failures_among(rows: Dataset, fill: Callable[..., CacheReport], stages: Stages) -> list[Failure]:
    """Each process reads its share of the rows with `fill_cache` or its like, and all learn which ones failed."""
    own = own_indices(len(rows))
    workers = max(default_workers() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
    with stages("Reading scans") as progress, barrier():
        report = fill(rows.select(list(own)), workers=workers, progress=progress)
    shares = all_gather_object([one._replace(row=own[one.row]) for one in report.failures])
    return sorted(one for share in shares for one in share)


def map_scans(
    run: Callable[[Sequence[Resampled]], Iterable[Result]],
    rows: Dataset,
    model: ScanModel,
    processor: ScanProcessor,
    stages: Stages = unwatched,
    batch_size: int | None = None,
    journal: Journal | None = None,
    skip_option: str = "",
) -> list[Result]:
    """One result for each row, in order, from batches of cached scans. Several processes share the rows out.

    With a `journal`, the results of an earlier run are reused, and new ones are added to it. The error for
    scans that cannot be read names `skip_option`.
    """
    cache = VolumeCache(processor.feature_extractor)
    without_failures(rows, failures_among(rows, partial(fill_cache, cache=cache), stages), skip_option)

    def run_rows(indices: Sequence[int]) -> list[list[Any]]:
        scans = [cache.load(rows[index]) for index in indices]
        return [[result, strangeness(model, scan)] for result, scan in zip(run(scans), scans, strict=True)]

    with stages("Encoding scans") as progress:
        resumed = journal.resumed(run_rows, lambda index: row_key(rows[index])) if journal else run_rows
        results = map_sharded(resumed, len(rows), batch_size or batch_size_for(processor), progress)
    if strange := [(index, how) for index, (_, how) in enumerate(results) if how]:
        index, how = strange[0]
        message = f"{len(strange)} of {len(rows)} scans are far outside what the model was trained on."
        warnings.warn(f"{message} The first is {rows[index]['volume']}: {how}.", InputWarning, stacklevel=2)
    return [result for result, _ in results]
