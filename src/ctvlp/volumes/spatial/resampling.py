"""Linear resampling of a stream of slices, which never holds the whole scan.

Each axis is filtered with a triangle as wide as the coarser of the two spacings (without antialiasing, as the scan's),
cut off and renormalised at the scan's edge.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from ctvlp.errors import Doubt, VolumeError
from ctvlp.volumes.intensity import INT16_RANGE, IntensityMap
from ctvlp.volumes.io.hounsfield import holds_whole_hu, hu_slices
from ctvlp.volumes.io.stream import SliceStream
from ctvlp.volumes.regions import BodySample
from ctvlp.volumes.spatial.filtering import filter_slices, span
from ctvlp.volumes.spatial.geometry import voxel_spacing
from ctvlp.volumes.spatial.grid import EDGE_TOLERANCE, Geometry, Grid, GridSpec

MOST_VOXELS = 2**31
LONGEST_BODY_MM = 2500
# Sums are float64, whose error depends on the order of the axes but stays far below this. Rounding up from just under
# a half settles exact ties, which are common, the same way in every stored orientation.
TIE_BREAK = 1e-7 * np.pi
OBLIQUE_OVERSAMPLING = 1.5

Triple = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Resampled:
    """A scan on a model's grid, as `CTVolumeProcessor.resample` returns it.

    Attributes:
        voxels: int16 HU, clipped to the window, of shape (depth, height, width).
        affine: From the index (width, height, depth) to RAS mm, of shape (4, 4).
        source_spacing, source_extent: Of the scan as stored, in mm, each as (depth, height, width).
        cropped: The share of the body (voxels above -500 HU) that lies outside the grid, from 0 to 1, by a sample.
            On a grid that is centred on a region, it is the share of that region.
        settings: The `grid_settings()` of the processor that made it, so that another can refuse it.
        frame_of_reference, patient: As in `Volume`.
        doubts: The reader's notes and errors about the file.
        regions: Those of "head", "chest" and "abdomen" that the pixels show. None if an earlier release prepared it,
            on a grid that cannot show them.
        series: The DICOM series that was read, spelt as the `series` option takes it.
        shift: The mm by which the grid was moved towards the head, from the scan's centre to a region's.
        chosen_for: The regions that were asked for, or None if any would have given the same series and grid.
        is_phantom: Whether the demo drew it.
    """

    voxels: torch.Tensor
    affine: np.ndarray
    source_spacing: Triple
    source_extent: Triple
    _: KW_ONLY
    cropped: float = 0.0
    settings: dict[str, Any] | None = None
    frame_of_reference: str = ""
    doubts: tuple[Doubt, ...] = ()
    regions: tuple[str, ...] | None = ()
    series: str = ""
    patient: str = ""
    shift: float = 0.0
    chosen_for: tuple[str, ...] | None = None
    is_phantom: bool = False


def unpadded(voxels: np.ndarray, affine: np.ndarray, source_extent: Sequence[float]) -> np.ndarray:
    """A `Resampled`'s voxels without the air that pads a small scan to the grid."""
    sides = np.array(voxels.shape)
    padding = (sides - np.divide(source_extent, voxel_spacing(affine)[::-1])) / 2
    margins = np.where(padding > 0.01, np.minimum(np.ceil(padding + 0.5), (sides - 1) // 2), 0).astype(int)
    return voxels[tuple(slice(margin, side - margin) for margin, side in zip(margins, sides, strict=True))]


def resample_stream(
    stream: SliceStream, spec: GridSpec, intensity: IntensityMap, regions: Sequence[str] = (), *, whole: bool = False
) -> Resampled:
    """The scan on the grid of `spec`; with `whole`, in as many voxels as hold all of it.

    If the scan shows some of `regions` and others too, a grid of fixed spacing is centred on the former.
    """
    frame = Geometry.of(stream.shape, stream.affine)
    grid = spec.cover(frame) if whole else spec.place(frame)
    if math.prod(grid.shape.tolist()) > MOST_VOXELS:
        box, steps = (" × ".join(f"{mm:.4g}" for mm in values) for values in (frame.box, grid.spacing))
        cause = f"spans {box} mm, which is too many voxels at {steps} mm"
        raise VolumeError(cause, "If its spacing is wrong, declare it; or else crop it.", source=stream.file.path)
    may_crop = not whole and spec.spacing is not None
    # The regions are known only after the last slice. So the whole length is resampled, and the grid is cut from it.
    depth, step, margin = int(grid.shape[2]), float(grid.spacing[2]), 0
    if may_crop and regions and frame.box[2] < LONGEST_BODY_MM:
        margin = max(math.ceil((frame.box[2] / step - depth) / 2), 0)
    longer = replace(grid, shape=grid.shape + np.array([0, 0, 2 * margin]))
    resampler = _Resampler(stream, frame, spec, intensity)
    voxels = resampler.parallel(longer) if grid.is_parallel else resampler.oblique(longer)

    shown, fill = resampler.body.regions(), intensity.fill
    heights = [height for name in shown.keys() & set(regions) for height in shown[name]]
    focus = (min(heights), max(heights)) if may_crop and heights and shown.keys() - set(regions) else None
    moved = round((np.mean(focus) - frame.centre[2]) / (step * grid.directions[2, 2])) if focus else 0
    if margin or moved:
        voxels = _slab(voxels, margin + moved, depth, fill)
    if intensity.pad_value == "minimum" and resampler.lowest > fill and (padding := voxels == fill).any():
        uncropped = resample_stream(stream, spec, intensity, whole=True) if may_crop else None
        voxels[padding] = min(resampler.lowest, uncropped.voxels.min().item() if uncropped else math.inf)
    affine = replace(grid, shift=grid.shift + np.array([0, 0, moved * step])).affine(frame)
    return Resampled(
        voxels=torch.from_numpy(voxels),
        affine=affine,
        source_spacing=tuple(frame.spacing[::-1].tolist()),
        source_extent=tuple((frame.spacing * frame.shape)[::-1].tolist()),
        cropped=resampler.body.share_outside(affine, grid.shape, focus) if may_crop else 0.0,
        frame_of_reference=stream.frame_of_reference,
        doubts=tuple(stream.doubts),
        regions=tuple(shown),
        series=stream.series,
        patient=stream.patient,
        shift=moved * step,
        chosen_for=tuple(regions) if stream.chosen_by_region or (may_crop and len(shown) > 1) else None,
        is_phantom=stream.is_phantom,
    )


def _slab(voxels: np.ndarray, start: int, depth: int, fill: int) -> np.ndarray:
    """`voxels[start : start + depth]`, with `fill` beyond either end."""
    slab = np.full((depth, *voxels.shape[1:]), fill, voxels.dtype)
    inside = voxels[max(start, 0) : max(start + depth, 0)]
    slab[max(-start, 0) :][: len(inside)] = inside
    return slab


class _Resampler:
    """One pass over a scan's slices. It leaves a sample of the `body`, and the `lowest` value inside the scan."""

    def __init__(self, stream: SliceStream, frame: Geometry, spec: GridSpec, intensity: IntensityMap) -> None:
        self.stream, self.frame, self.spec, self.intensity = stream, frame, spec, intensity
        self.body, self.lowest = BodySample(stream), math.inf
        self.truncates = intensity.rounding == "truncate" and stream.dtype.kind != "f" and not stream.is_rescaled

    def parallel(self, grid: Grid) -> np.ndarray:
        """The voxels of a grid whose axes are the scan's."""
        frame, spec, weights = self.frame, self.spec, []
        for axis, count in enumerate(frame.shape):
            offsets, step = grid.offsets(axis) / frame.spacing[axis], grid.spacing[axis] / frame.spacing[axis]
            inside = _is_inside(offsets, count, step) if spec.alignment == "center" else grid.unpadded(axis)
            if spec.alignment != "center" or not spec.antialias:
                offsets = offsets.clip(-(count - 1) / 2, (count - 1) / 2)
            weights.append(_triangle_weights(count, offsets, step if spec.antialias else 1, inside))
        return self._filter(weights, self._rounded)

    def oblique(self, grid: Grid) -> np.ndarray:
        """Filter along the scan's axes onto a grid somewhat finer than the target, then interpolate that."""
        frame, spec = self.frame, self.spec
        to_voxels = np.linalg.inv(frame.affine[:3, :3]) @ grid.directions
        steps = np.linalg.norm(to_voxels * grid.spacing, axis=1)
        blur = steps if spec.antialias else np.ones(3)
        counts = np.ceil(frame.shape * OBLIQUE_OVERSAMPLING / blur - EDGE_TOLERANCE).clip(1, frame.shape).astype(int)
        strides = frame.shape / counts
        widths = np.sqrt(np.maximum(blur**2 - strides**2, strides**2))  # the interpolation adds the rest of the blur
        weights = [
            _triangle_weights(side, (np.arange(count) - (count - 1) / 2) * stride, width, np.ones(count, bool))
            for side, count, stride, width in zip(frame.shape, counts, strides, widths, strict=True)
        ]
        filtered = self._filter(weights, lambda values: _to_nearest(values.clip(*INT16_RANGE, out=values))).T
        voxels = np.full(grid.shape[::-1], self.intensity.fill, np.int16)
        in_plane = np.tensordot(to_voxels[:, :2], np.meshgrid(grid.offsets(0), grid.offsets(1)), axes=1)
        for index in np.flatnonzero(grid.unpadded(2)):
            offsets = in_plane + to_voxels[:, 2, None, None] * grid.offsets(2)[index]
            inside = np.outer(grid.unpadded(1), grid.unpadded(0))
            if spec.alignment != "corner":  # which repeats the scan's edges instead
                for axis in range(3):
                    inside &= _is_inside(offsets[axis], frame.shape[axis], steps[axis])
            points = [offsets[axis][inside] / strides[axis] + (counts[axis] - 1) / 2 for axis in range(3)]
            found = ndimage.map_coordinates(filtered, points, np.float64, order=1, mode="nearest")
            voxels[index][inside] = self._rounded(found)
        return voxels

    def _filter(self, weights: list[np.ndarray], rounded: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Apply one matrix along each axis of the frame. The result is indexed the other way round."""
        stream, frame, intensity = self.stream, self.frame, self.intensity
        voxels = np.full([len(matrix) for matrix in reversed(weights)], intensity.fill, np.int16)
        axes = [frame.axes.index(axis) for axis in stream.axes]
        flips = [slice(None, None, -1 if frame.flipped[axis] else 1) for axis in axes]
        matrices = [weights[axis][flip, flip] for axis, flip in zip(axes, flips, strict=True)]
        filled = [span(matrix.sum(axis=1)) for matrix in matrices]
        needed = [slice(None), *(span(matrix.sum(axis=0)) for matrix in matrices[1:])]
        matrices = [matrix[out, used].copy() for matrix, out, used in zip(matrices, filled, needed, strict=True)]
        target = voxels.T.transpose(axes)[tuple(flips)][tuple(filled)]
        slices = (hu[needed[1], needed[2]] for hu in self.body.taken_from(hu_slices(stream)))
        window = intensity.span if intensity.clip == "before" else None
        _write_planes(map(rounded, filter_slices(slices, matrices, window, whole=holds_whole_hu(stream))), target)
        return voxels

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        """Whole HU in the window, in place."""
        if self.intensity.clip == "after":
            values.clip(*self.intensity.span, out=values)
        if self.truncates:
            values *= 1 + 1e-11  # a whole number may have come out just short
            np.trunc(values, out=values)
        else:
            _to_nearest(values)
        if self.lowest > self.intensity.fill:
            self.lowest = values.min(initial=self.lowest)
        return values


def _to_nearest(values: np.ndarray) -> np.ndarray:
    values += TIE_BREAK
    return np.rint(values, out=values)


def _is_inside(offsets: np.ndarray, count: int, step: float) -> np.ndarray:
    """Which offsets from the centre lie in the scan. One thinner than a step still fills the voxels nearest to it."""
    return np.abs(offsets) <= max(count, step) / 2 + EDGE_TOLERANCE


def _triangle_weights(count: int, offsets: np.ndarray, width: float, inside: np.ndarray) -> np.ndarray:
    """A row of weights over `count` voxels for each offset, in voxels, from their centre. Rows outside are empty."""
    distances = np.abs(offsets[:, None] - (np.arange(count) - (count - 1) / 2))
    weights = 1 - distances / max(width, 1)
    weights[(weights < 1e-6) | ~inside[:, None]] = 0
    totals = weights.sum(axis=1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)


def _write_planes(planes: Iterable[np.ndarray], target: np.ndarray) -> None:
    """Planes that run across the target's rows are gathered first, or each voxel would be a miss in the cache."""
    if np.abs(target.strides).argmin() > 0:
        for index, plane in enumerate(planes):
            target[index] = plane
        return
    # Planes a power of two apart would compete for the same few lines of the cache.
    gathered = np.empty((len(target), target[0].size + 32), np.int16)[:, :-32].reshape(target.shape)
    for index, plane in enumerate(planes):
        gathered[index] = plane
    for row in range(target.shape[1]):
        target[:, row] = gathered[:, row]
