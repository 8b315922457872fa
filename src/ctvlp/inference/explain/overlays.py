"""Values on a model's grid, resampled onto the scan's grid one plane at a time, to bound memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import nibabel
import numpy as np
from nibabel.affines import apply_affine
from nibabel.openers import ImageOpener
from scipy import ndimage

from ctvlp.volumes import Volume
from ctvlp.volumes.spatial.geometry import is_sheared


@dataclass(eq=False)
class Overlay:
    """Interpolates linearly, and fades to 0 where the model's grid ends.

    Args:
        values: (depth, height, width), on the model's grid.
        model_affine: From that grid's index (width, height, depth) to RAS mm.
        shape, affine: Of the scan.
    """

    values: np.ndarray
    model_affine: np.ndarray
    shape: tuple[int, ...]
    affine: np.ndarray

    def __post_init__(self) -> None:
        self.values, self._to_model = self.values.T, np.linalg.inv(self.model_affine) @ self.affine

    def plane(self, k: int) -> np.ndarray:
        """(i, j) of float32, for the scan's plane k."""
        steps, start = self._to_model[:3, :3], apply_affine(self._to_model, (0, 0, k))
        shape = (*self.shape[:2], 1)
        return ndimage.affine_transform(self.values, steps, start, shape, np.float32, 1, "grid-constant")[..., 0]

    def planes(self) -> Iterator[np.ndarray]:
        return map(self.plane, range(self.shape[2]))

    def array(self) -> np.ndarray:
        """All of it, indexed (i, j, k)."""
        array = np.empty(self.shape, np.float32, order="F")
        for k, plane in enumerate(self.planes()):
            array[..., k] = plane
        return array


class HeatMap(Overlay):
    """An overlay of what is positive, scaled to 1 at its peak. `peak` is that voxel's (i, j, k), or None."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.height, self.peak = np.float32(0), None
        for k in self._planes_near_the_top():
            plane = self.plane(k)
            if (height := plane.max()) > 0 and height >= self.height:
                tied = [(i, j, k) for i, j in np.argwhere(plane == height).tolist()]
                tied += [self.peak] if self.peak and height == self.height else []
                # Of equal peaks, the same one must win whatever order the file is stored in.
                first = np.lexsort((self.affine[:3, :3] @ np.transpose(tied)).round(3))[0]
                self.height, self.peak = height, tied[first]

    def planes(self) -> Iterator[np.ndarray]:
        return (plane.clip(min=0) / (self.height or 1) for plane in super().planes())

    def volume(self) -> Volume:
        return Volume(self.array(), self.affine)

    def on_model_grid(self) -> Volume:
        return Volume(self.values.clip(min=0) / (self.height or np.inf), self.model_affine)

    def save(self, path: Path) -> None:
        """Write a NIfTI file, whose voxels lie plane after plane."""
        header = nibabel.Nifti1Header()
        header.set_data_shape(self.shape)
        header.set_data_dtype(np.float32)
        header.set_xyzt_units("mm")
        header.set_sform(self.affine, code="scanner")
        header.set_qform(self.affine, code="unknown" if is_sheared(self.affine) else "scanner")
        with ImageOpener(str(path), "wb") as file:
            header.write_to(file)
            for plane in self.planes():
                file.write(plane.astype(np.float32).tobytes(order="F"))

    def _planes_near_the_top(self) -> range:
        """The planes that may hold the peak. Interpolation never exceeds its inputs, which rules most planes out."""
        to_scan, last = np.linalg.inv(self._to_model), self.shape[2] - 1
        top = apply_affine(to_scan, np.unravel_index(self.values.argmax(), self.values.shape))[2]
        floor = max(self.plane(int(top.round().clip(0, last))).max(), 0) * (1 - 1e-5)
        boxes = ndimage.find_objects((self.values > floor).astype(np.uint8))
        if not boxes:
            return range(0)
        reach = apply_affine(to_scan, list(product(*((side.start - 1, side.stop) for side in boxes[0]))))[:, 2]
        return range(max(int(reach.min()), 0), min(int(reach.max()) + 1, last) + 1)
