from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.dataset.rows import Row, scan_of
from ctvlp.inference.engine import grid_of, require_finite
from ctvlp.inference.pipeline import ScanPipeline, as_scan
from ctvlp.models.loading import require_kind
from ctvlp.tasks.segmentation.modeling_segmenter import CTSegmenterModel
from ctvlp.tasks.segmentation.processing_segmenter import CTSegmenterProcessor, checked_overlap
from ctvlp.tasks.segmentation.windows import on_grid, slide
from ctvlp.volumes import CTVolumeProcessor, Scan, Volume
from ctvlp.volumes.spatial.full_fov import FullFovScan, resample_full_fov

_HALF_TURNS = ((2, 3), (2, 4), (3, 4))


@dataclass
class Segmenter:
    model: CTSegmenterModel
    processor: CTSegmenterProcessor
    batch_size: int | None = None
    """The windows that go through the model at once. By default, as their size allows."""

    def __post_init__(self) -> None:
        require_kind(self.model.config, CTSegmenterModel)

    @property
    def labels(self) -> dict[int, str]:
        """The ids that a mask may hold beside the background's 0, with their names."""
        return dict(self.model.config.labels)

    def read(self, scan: Scan | FullFovScan, **reading: Any) -> FullFovScan:
        """The scan at the model's spacing. The keywords are those of `load_volume`."""
        if isinstance(scan, FullFovScan):
            return scan
        return resample_full_fov(scan, grid_of(self.model, self.processor), **reading)

    def segment(self, scan: Scan | FullFovScan, overlap: float | None = None, stages: Stages = unwatched) -> Volume:
        """The ids of `labels`, with the shape and affine that `load_volume` gives the scan."""
        overlap = checked_overlap(self.processor.settings.overlap if overlap is None else overlap)
        whole = self.read(scan)
        self.model.warn_if_only_phantoms()
        ids, size = [0, *self.labels], self.processor.feature_extractor.shape
        with self.model.evaluating(), stages("Segmenting") as progress:
            voxels = whole.voxels.to(self.model.device)
            found = slide(self._probabilities, voxels, size, overlap, len(ids), progress, self.batch_size)
        mask = on_grid(found, whole.affine, ids, whole.source_shape, whole.source_affine)
        return mask_on(whole, mask)

    def _probabilities(self, windows: Tensor) -> Tensor:
        pixel_values = self.processor.feature_extractor.scale(windows)
        logits = self.model(pixel_values).logits
        require_finite(logits.sum(dtype=torch.float32), self.model)
        if not self.processor.settings.average_turns:
            return _softmax(logits)
        turned = (self.model(pixel_values.flip(axes)).logits.flip(axes) for axes in _HALF_TURNS)
        return sum(map(_softmax, turned), _softmax(logits)) / (len(_HALF_TURNS) + 1)


def mask_on(scan: FullFovScan, ids: np.ndarray) -> Volume:
    """A label map on the grid that a scan came on, as that scan's: a DICOM mask of another patient is then refused."""
    return Volume(ids, scan.source_affine, frame_of_reference=scan.frame_of_reference, patient=scan.patient)


def _softmax(logits: Tensor) -> Tensor:
    return logits.permute(0, 2, 3, 4, 1).float().softmax(-1).permute(0, 4, 1, 2, 3)  # `slide` wants classes last


def millilitres(mask: Volume, ids: Iterable[int]) -> list[float]:
    """The volume of each id. A voxel's is the affine's determinant, which holds for a tilted gantry too."""
    voxel = abs(float(np.linalg.det(mask.affine[:3, :3]))) / 1000
    return [voxel * int(np.count_nonzero(mask.array == label)) for label in ids]


class CTSegmentationPipeline(ScanPipeline):
    """``{"mask": Volume, "labels": {id: name}, "volumes_ml": {name: mL}}`` for each scan, on the scan's original grid.

    Args:
        overlap: The share of a side that neighbouring windows have in common. By default, the saved one.
        stages: Opens a progress callback for each scan.

    Example:
        ```python
        pipeline("ct-segmentation", model="segmenter")("scan.nii.gz")["mask"].save("mask.nii.gz")
        ```
    """

    model_class = CTSegmenterModel
    options = ("overlap", "stages")
    default_batch_size = 1
    windows_at_once: int | None = None
    """How many of a scan's windows go through the model together. By default, as their size allows."""

    @property
    def segmenter(self) -> Segmenter:
        return Segmenter(self.model, self.processor, self.windows_at_once)

    def preprocess(self, item: Any, **reading: Any) -> FullFovScan:
        return self.segmenter.read(as_scan(item), **reading)

    def row_reader(self) -> Callable[[Row], FullFovScan]:
        return partial(read_full_fov, grid_of(self.model, self.processor))

    def _forward(
        self, scans: Sequence[FullFovScan], overlap: float | None = None, stages: Stages = unwatched
    ) -> list[dict[str, Any]]:
        results = []
        for scan in scans:
            mask, labels = self.segmenter.segment(scan, overlap, stages), self.segmenter.labels
            volumes = dict(zip(labels.values(), millilitres(mask, labels), strict=True))
            results.append({"mask": mask, "labels": labels, "volumes_ml": volumes})
        return results


def read_full_fov(grid: CTVolumeProcessor, row: Row) -> FullFovScan:
    return resample_full_fov(scan_of(row), grid)
