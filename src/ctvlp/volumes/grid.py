"""Where a model's voxels lie. Grids run along the patient's axes: index (width, height, depth) goes to L, P and S."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from ctvlp.volumes.geometry import compose_affine, directions_of, voxel_spacing
from ctvlp.volumes.stream import Shape

LPS = directions_of("LPS")
ALIGNED_WITHIN_VOXELS = 0.1


@dataclass(frozen=True, eq=False)
class Frame:
    """A stored grid with its axes swapped and flipped to run as nearly as they can to L, P and S.

    Everything is worked out from this, so that the stored orientation cannot matter.

    Attributes:
        axes, flipped: For each of the three, the stored axis, and whether that runs the other way.
        shape, affine: After the swaps and flips.
    """

    axes: Shape
    flipped: tuple[bool, ...]
    shape: np.ndarray
    affine: np.ndarray

    @classmethod
    def of(cls, shape: tuple[int, ...], affine: np.ndarray) -> "Frame":
        cosines = LPS @ affine[:3, :3] / voxel_spacing(affine)
        x, y, z = max(permutations(range(3)), key=lambda axes: np.abs(cosines[range(3), axes]).prod())
        flipped = cosines[range(3), (x, y, z)] < 0
        sides = np.array(shape)[[x, y, z]]
        steps = affine[:3, [x, y, z]]
        turned = compose_affine(steps, np.where(flipped, -1, 1), affine[:3, 3] + steps @ (flipped * (sides - 1)))
        return cls((x, y, z), tuple(flipped.tolist()), sides, turned)

    def turn(self, array: np.ndarray) -> np.ndarray:
        """A view of the stored array on this frame."""
        return np.flip(array.transpose(self.axes), tuple(np.flatnonzero(self.flipped).tolist()))

    @property
    def spacing(self) -> np.ndarray:
        return voxel_spacing(self.affine)

    @property
    def centre(self) -> np.ndarray:
        return self.affine[:3, :3] @ ((self.shape - 1) / 2) + self.affine[:3, 3]

    @property
    def is_aligned(self) -> bool:
        """Whether ignoring its tilt would move no voxel noticeably."""
        drift = np.abs(self.affine[:3, :3] - LPS * self.spacing) @ (self.shape / 2)
        return bool((drift < ALIGNED_WITHIN_VOXELS * self.spacing).all())

    @property
    def box(self) -> np.ndarray:
        """The mm along each patient axis of the smallest box that holds it."""
        return self.spacing * self.shape if self.is_aligned else np.abs(self.affine[:3, :3]) @ self.shape


@dataclass(frozen=True, eq=False)
class Grid:
    """A model's grid, relative to a scan. Each attribute is in the order (width, height, depth).

    Attributes:
        shift: The mm from the scan's centre to the grid's.
    """

    shape: np.ndarray
    spacing: np.ndarray
    shift: np.ndarray

    @classmethod
    def around(cls, frame: Frame, shape: np.ndarray, spacing: np.ndarray | None) -> "Grid":
        """Centred on the scan, at `spacing`, or else at the spacing that fits the whole scan."""
        if spacing is None:
            return cls(shape, frame.box / shape, np.zeros(3))
        # An axis that is only cropped or padded keeps its voxels unblurred; the odd one goes at the far end.
        unchanged = frame.is_aligned & np.isclose(spacing, frame.spacing, rtol=1e-5)
        excess = shape - frame.shape
        return cls(shape, spacing, unchanged * np.sign(excess) * (excess % 2) * spacing / 2)

    def offsets(self, axis: int) -> np.ndarray:
        """The mm from the scan's centre to each voxel along one axis."""
        return (np.arange(self.shape[axis]) - (self.shape[axis] - 1) / 2) * self.spacing[axis] + self.shift[axis]

    def affine(self, frame: Frame) -> np.ndarray:
        return compose_affine(LPS, self.spacing, frame.centre + LPS @ [self.offsets(axis)[0] for axis in range(3)])
