"""A scan being drawn: shapes in millimetres, painted with partial volume at their edges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Box = tuple[slice, ...]
Point = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Shape:
    """How much of each voxel in `box` a shape fills, from 0 to 1."""

    box: Box
    cover: np.ndarray

    def within(self, allowed: np.ndarray) -> "Shape":
        """The part that lies in `allowed`, a mask of the whole canvas."""
        return Shape(self.box, self.cover * allowed[self.box])


class Canvas:
    """HU and two label maps on one grid, whose axes run to the patient's right, front and head from its centre."""

    def __init__(self, shape: Sequence[int], extent: Point) -> None:
        self.spacing = np.asarray(extent, dtype=float) / shape
        self.affine = np.diag([*self.spacing, 1.0])
        self.affine[:3, 3] = -self.spacing * (np.asarray(shape) - 1) / 2
        self.hu = np.full(shape, -1000, np.float32)
        self.organs = np.zeros(shape, np.uint8)
        self.lesions = np.zeros(shape, np.uint8)
        self._axes = [(np.arange(n) * self.spacing[a] + self.affine[a, 3]).astype("f4") for a, n in enumerate(shape)]
        self._edge = float(self.spacing[:2].mean())

    def coordinates(self, box: Box = (slice(None),) * 3) -> tuple[np.ndarray, ...]:
        """x, y and z in mm, shaped to broadcast over `box`."""
        x, y, z = (axis[part] for axis, part in zip(self._axes, box, strict=True))
        return x[:, None, None], y[None, :, None], z[None, None, :]

    def box(self, centre: Point, radii: Point) -> Box:
        """The voxels within `radii` of `centre`, and one more for the soft edge."""
        return tuple(
            slice(*axis.searchsorted([middle - radius - step, middle + radius + step]))
            for axis, middle, radius, step in zip(self._axes, centre, radii, self.spacing, strict=True)
        )

    def cover(self, depth: np.ndarray) -> np.ndarray:
        """Partial volume, from how many mm inside a surface each voxel's centre lies."""
        return (depth / self._edge + 0.5).clip(0, 1)

    def ellipsoid(self, centre: Point, radii: Point) -> Shape:
        box = self.box(centre, radii)
        x, y, z = ((a - float(c)) / float(r) for a, c, r in zip(self.coordinates(box), centre, radii, strict=True))
        return Shape(box, self.cover((1 - np.sqrt(x * x + y * y + z * z)) * float(min(radii))))

    def rod(self, start: Point, end: Point, radius: float) -> Shape:
        """A straight tube with rounded ends."""
        along = np.subtract(end, start, dtype=np.float32)
        box = self.box(np.add(start, end) / 2, np.abs(along) / 2 + radius)
        offsets = [axis - float(origin) for axis, origin in zip(self.coordinates(box), start, strict=True)]
        position = np.clip(sum(o * a for o, a in zip(offsets, along, strict=True)) / (along @ along), 0, 1)
        squared = sum((o - position * a) ** 2 for o, a in zip(offsets, along, strict=True))
        return Shape(box, self.cover(float(radius) - np.sqrt(squared)))

    def paint(
        self, shape: Shape, hu: float | np.ndarray, *, organ: int | None = None, lesion: int | None = None
    ) -> None:
        """Blend `hu` in, and label the voxels that the shape mostly fills. `None` leaves a label map as it is."""
        values = self.hu[shape.box]
        values += shape.cover * (hu - values)
        for labels, label in (self.organs, organ), (self.lesions, lesion):
            if label is not None:
                labels[shape.box][shape.cover >= 0.5] = label
