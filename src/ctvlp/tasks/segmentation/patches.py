"""Training patches: where one is cut from a labelled scan, and how it is augmented."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ctvlp.errors import ModelError
from ctvlp.tasks.segmentation.cache import LabelledScan
from ctvlp.volumes import CTVolumeProcessor
from ctvlp.volumes.io.hounsfield import AIR

INTENSITY_CHANGE = 0.1
"""The largest change of scale, and the largest shift as a share of the window."""


@dataclass(frozen=True)
class Patches:
    """Each field but `degrees` is a probability. The augmentation's defaults are T3D's.

    Args:
        foreground: of a patch around a labelled voxel. Each of a scan's labels is as likely as the others.
        flip: of a mirror image, left to right. Left and right labels are swapped.
        rotate, degrees: of a rotation about the head-to-feet axis, and its largest angle.
        turn_over: of a half turn about the left-to-right axis. Only for lesion crops, as it swaps head and feet.
        scale_intensity, shift_intensity: of each of those changes.
    """

    foreground: float = 0.5
    flip: float = 0.5
    rotate: float = 0.3
    degrees: float = 30.0
    turn_over: float = 0.0
    scale_intensity: float = 0.1
    shift_intensity: float = 0.1

    def __post_init__(self) -> None:
        for name in (item.name for item in fields(self)):
            value, most = getattr(self, name), 180 if name == "degrees" else 1
            if type(value) not in (int, float) or not 0 <= value <= most:
                raise ModelError(f"cannot be {value!r}", f"Give 0 to {most}.", source=f"processor.patches.{name}")

    def corner(
        self, labelled: LabelledScan, size: Sequence[int], wanted: Sequence[int], rng: np.random.Generator
    ) -> np.ndarray:
        """Where a patch starts. It lies within the scan, or holds all of it along an axis that is too short."""
        sides, spare = np.array(size), np.subtract(labelled.labels.shape, size)
        first, last = spare.clip(max=0), spare.clip(min=0)
        present = [label for label in labelled.points if label in wanted]
        if not present or rng.random() >= self.foreground:
            return rng.integers(first, last, endpoint=True)
        point = np.unravel_index(rng.choice(labelled.points[rng.choice(present)]), labelled.labels.shape)
        place = rng.integers(sides // 4, sides - sides // 4)  # off centre, as in a sliding window
        return (np.array(point) - place).clip(first, last)

    def augmented(
        self,
        labelled: LabelledScan,
        corner: np.ndarray,
        grid: CTVolumeProcessor,
        mirror: Mapping[int, int] | None,
        rng: np.random.Generator,
    ) -> tuple[Tensor, Tensor]:
        """As `cut`, changed at random. `mirror` gives each id's mirror image; without it no patch is flipped."""
        if rng.random() < self.rotate:
            voxels, labels = _rotated(labelled, corner, grid, math.radians(rng.uniform(-self.degrees, self.degrees)))
        else:
            voxels, labels = cut(labelled, corner, grid.shape)
        if rng.random() < self.turn_over:
            voxels, labels = voxels.flip(0, 1), labels.flip(0, 1)
        if rng.random() < self.flip and mirror is not None:
            images = torch.arange(max(int(labels.max()), *mirror) + 1)
            images[list(mirror)] = torch.tensor(list(mirror.values()))
            voxels, labels = voxels.flip(2), images[labels.flip(2)]
        low, high = grid.window
        if rng.random() < self.scale_intensity:
            voxels = low + (voxels - low) * (1 + rng.uniform(-INTENSITY_CHANGE, INTENSITY_CHANGE))
        if rng.random() < self.shift_intensity:
            voxels = voxels + (high - low) * rng.uniform(-INTENSITY_CHANGE, INTENSITY_CHANGE)
        return voxels, labels


def cut(labelled: LabelledScan, corner: np.ndarray, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A patch's HU as floats, and its ids. Voxels outside the scan are air, with the id 0."""
    start, stop = corner.clip(min=0), np.minimum(corner + size, labelled.labels.shape)
    source, target = tuple(map(slice, start, stop)), tuple(map(slice, start - corner, stop - corner))
    voxels, labels = np.full(size, AIR, np.float32), np.zeros(size, np.int64)
    voxels[target], labels[target] = labelled.scan.voxels.numpy()[source], labelled.labels[source]
    return torch.from_numpy(voxels), torch.from_numpy(labels)


def _rotated(
    labelled: LabelledScan, corner: np.ndarray, grid: CTVolumeProcessor, angle: float
) -> tuple[Tensor, Tensor]:
    """Rotate a wider patch, so that the corners hold anatomy. The rotation is rigid in mm, at any spacing."""
    assert grid.spacing is not None
    spacing, sides = np.array([grid.spacing["width"], grid.spacing["height"]]), np.array(grid.shape[:0:-1])
    margins = np.ceil((np.hypot(*sides * spacing) / spacing - sides) / 2).astype(int)
    wider = np.array([0, *margins[::-1]])
    voxels, labels = cut(labelled, corner - wider, (grid.shape + 2 * wider).tolist())
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    matrix = turn * (sides * spacing) / ((sides + 2 * margins) * spacing)[:, None]
    points = F.affine_grid(F.pad(torch.from_numpy(matrix).float(), (0, 1))[None], [1, *grid.shape], False)
    voxels = F.grid_sample(voxels[None], points, "bilinear", "border", False)[0]
    return voxels, F.grid_sample(labels[None].float(), points, "nearest", "border", False)[0].long()
