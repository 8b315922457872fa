"""A mask for a whole scan, on the grid that the scan came on."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctvlp.core.files import StrPath, require_free, require_writable
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.dataset.rows import Row, scan_of
from ctvlp.errors import OutputError
from ctvlp.inference.scans import require_finite, warn_if_strange
from ctvlp.models.loading import require_kind
from ctvlp.tasks.segmentation.modeling_segmenter import CTSegmenterModel
from ctvlp.tasks.segmentation.processing_segmenter import CTSegmenterProcessor, checked_overlap
from ctvlp.tasks.segmentation.windows import on_grid, slide
from ctvlp.volumes import Scan, Volume
from ctvlp.volumes.io.reading import NIFTI_SUFFIXES
from ctvlp.volumes.spatial.full_fov import FullFovScan

MASK_SUFFIXES = (*NIFTI_SUFFIXES, ".dcm")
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

    def read(self, scan: Scan, **reading: Any) -> FullFovScan:
        """The scan at the model's spacing. The keywords are those of `load_volume`."""
        whole = self.processor.resample(scan, **reading)
        warn_if_strange(self.model, whole, scan)
        return whole

    def segment(self, scan: Scan | FullFovScan, overlap: float | None = None, stages: Stages = unwatched) -> Volume:
        """The ids of `labels`, with the shape and affine that `load_volume` gives the scan."""
        overlap = checked_overlap(self.processor.settings.overlap if overlap is None else overlap)
        whole = scan if isinstance(scan, FullFovScan) else self.read(scan)
        self.model.warn_if_only_phantoms()
        ids, size = [0, *self.labels], self.processor.feature_extractor.shape
        with self.model.evaluating(), stages("Segmenting") as progress:
            voxels = whole.voxels.to(self.model.device)
            found = slide(self._probabilities, voxels, size, overlap, len(ids), progress, self.batch_size)
        mask = on_grid(found, whole.affine, ids, whole.source_shape, whole.source_affine)
        return Volume(mask, whole.source_affine, frame_of_reference=whole.frame_of_reference)

    def _probabilities(self, windows: Tensor) -> Tensor:
        pixel_values = self.processor.feature_extractor.scale(windows)
        logits = self.model(pixel_values).logits
        require_finite(logits.sum(dtype=torch.float32), self.model)
        if not self.processor.settings.average_turns:
            return _softmax(logits)
        turned = (self.model(pixel_values.flip(axes)).logits.flip(axes) for axes in _HALF_TURNS)
        return sum(map(_softmax, turned), _softmax(logits)) / (len(_HALF_TURNS) + 1)


def _softmax(logits: Tensor) -> Tensor:
    return logits.permute(0, 2, 3, 4, 1).float().softmax(-1).permute(0, 4, 1, 2, 3)  # `slide` wants classes last


def millilitres(mask: Volume, ids: Iterable[int]) -> list[float]:
    """The volume of each id. A voxel's is the affine's determinant, which holds for a tilted gantry too."""
    voxel = abs(float(np.linalg.det(mask.affine[:3, :3]))) / 1000
    return [voxel * int(np.count_nonzero(mask.array == label)) for label in ids]


def save_mask(mask: Volume, labels: dict[int, str], row: Row, path: Path, *, model: str) -> None:
    """As NIfTI, or for `.dcm` as a DICOM SEG of the row's scan. The caller has checked that `path` may be replaced."""
    if path.suffix.lower() == ".dcm":
        from ctvlp.volumes.io.dicom.writing import write_dicom_seg  # pydicom is slow to import

        scan: Any = scan_of(row)
        write_dicom_seg(mask, scan, path, model=model, names=labels, overwrite=True)
    else:
        mask.save(path, overwrite=True)


def require_mask_path(path: StrPath, scan: StrPath, *, overwrite: bool = False) -> None:
    """Refuse, before the work is done, a path that the scan's mask could not be saved to."""
    path = Path(path)
    require_writable(path)
    if not path.name.lower().endswith(MASK_SUFFIXES) or path.is_dir():
        remedy = "Give a name that ends in .nii.gz, .nii or .dcm."
        raise OutputError("a mask is saved as one NIfTI or DICOM SEG file", remedy, source=path)
    if path.exists() and os.path.exists(scan) and path.samefile(scan):  # noqa: PTH110 (it never raises)
        raise OutputError("is the scan itself", "Choose another path for the mask.", source=path)
    require_free(path, overwrite=overwrite)
