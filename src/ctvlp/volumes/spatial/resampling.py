"""Linear resampling of a stream of slices, which never holds the whole scan.

Each axis is filtered with a triangle as wide as the coarser of the two spacings (without antialiasing, as the scan's),
cut off and renormalised at the scan's edge. Slices are blended as they arrive, which leaves fewer to filter in plane.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import ndimage, sparse
from scipy.linalg.blas import daxpy

from ctvlp.errors import VolumeError
from ctvlp.volumes.intensity import INT16_RANGE, IntensityMap
from ctvlp.volumes.io.hounsfield import hu_slices
from ctvlp.volumes.io.stream import SliceStream
from ctvlp.volumes.spatial.grid import EDGE_TOLERANCE, Geometry, Grid, GridSpec

MOST_VOXELS = 2**31
BODY_HU = -500  # anything denser counts as body
BODY_SAMPLES = 48  # along each axis, at least
# Sums are float64, whose error depends on the order of the axes but stays far below this. Rounding up from just under
# a half settles exact ties, which are common, the same way in every stored orientation.
TIE_BREAK = 1e-7 * np.pi
OBLIQUE_OVERSAMPLING = 1.5
# Work is cut into pieces that stay in the processor's cache, and that are too small for BLAS to start threads on.
BAND_VOXELS = 8192
BLOCK_OUTPUTS = 8
STRIP_WIDTH = 16

Triple = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Resampled:
    """A scan on a model's grid, as `CTVolumeProcessor.resample` returns it.

    Attributes:
        voxels: int16 HU, clipped to the window, of shape (depth, height, width).
        affine: From the index (width, height, depth) to RAS mm, of shape (4, 4).
        source_spacing, source_extent: Of the scan as stored, in mm, each as (depth, height, width).
        cropped: The share of the body (voxels above -500 HU) that lies outside the grid, from 0 to 1, by a sample.
        settings: The `grid_settings()` of the processor that made it, so that another can refuse it.
        frame_of_reference: As in `Volume`.
    """

    voxels: torch.Tensor
    affine: np.ndarray
    source_spacing: Triple
    source_extent: Triple
    _: KW_ONLY
    cropped: float = 0.0
    settings: dict[str, Any] | None = None
    frame_of_reference: str = ""


@dataclass
class _Values:
    """What happens to values on the way: the ranges that they are clipped to, and what lies outside the scan."""

    before: tuple[int, int] | None
    after: tuple[int, int] | None
    fill: int
    truncate: bool
    lowest: float = math.inf  # of those that have been rounded

    def rounded(self, values: np.ndarray) -> np.ndarray:
        """Whole HU, in place."""
        if self.after:
            values.clip(*self.after, out=values)
        if self.truncate:
            values *= 1 + 1e-11  # a whole number may have come out just short
            np.trunc(values, out=values)
        else:
            values += TIE_BREAK
            np.rint(values, out=values)
        if self.lowest > self.fill:
            self.lowest = values.min(initial=self.lowest)
        return values


def resample_stream(stream: SliceStream, spec: GridSpec, intensity: IntensityMap, *, whole: bool = False) -> Resampled:
    """The scan on the grid of `spec`; with `whole`, in as many voxels as hold all of it."""
    frame = Geometry.of(stream.shape, stream.affine)
    grid = spec.cover(frame) if whole else spec.place(frame)
    if math.prod(grid.shape.tolist()) > MOST_VOXELS:
        box, steps = (" × ".join(f"{mm:.4g}" for mm in values) for values in (frame.box, grid.spacing))
        cause = f"spans {box} mm, which is too many voxels at {steps} mm"
        raise VolumeError(cause, "If its spacing is wrong, declare it; or else crop it.", source=stream.file.path)
    is_integer = stream.dtype.kind != "f" and bool(np.all(stream.slope == 1) and np.all(stream.intercept == 0))
    before, after = (intensity.span, None) if intensity.clip == "before" else (None, intensity.span)
    values = _Values(before, after, intensity.fill, is_integer and intensity.rounding == "truncate")
    body = _BodySample(stream)
    may_crop = not whole and spec.spacing is not None
    slices = body.taken_from(hu_slices(stream)) if may_crop else hu_slices(stream)
    voxels = (_resample_parallel if grid.is_parallel else _resample_oblique)(stream, slices, frame, grid, spec, values)
    if intensity.pad_value == "minimum" and values.lowest > values.fill and (padding := voxels == values.fill).any():
        uncropped = resample_stream(stream, spec, intensity, whole=True) if may_crop else None
        voxels[padding] = min(values.lowest, uncropped.voxels.min().item() if uncropped else math.inf)
    affine = grid.affine(frame)
    return Resampled(
        voxels=torch.from_numpy(voxels),
        affine=affine,
        source_spacing=tuple(frame.spacing[::-1].tolist()),
        source_extent=tuple((frame.spacing * frame.shape)[::-1].tolist()),
        cropped=body.share_outside(affine, grid.shape) if may_crop else 0.0,
        frame_of_reference=stream.frame_of_reference,
    )


class _BodySample:
    """Where the body is, on a coarse lattice, noted as the slices go by."""

    def __init__(self, stream: SliceStream) -> None:
        self.to_patient = stream.affine[:, [*stream.axes, 3]]
        self.strides = np.maximum([stream.shape[axis] // BODY_SAMPLES for axis in stream.axes], 1)
        self.planes: list[np.ndarray] = []

    def taken_from(self, slices: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        across, down, along = self.strides.tolist()
        for index, values in enumerate(slices):
            if index % across == across // 2:
                self.planes.append(values[down // 2 :: down, along // 2 :: along] > BODY_HU)
            yield values

    def share_outside(self, affine: np.ndarray, shape: np.ndarray) -> float:
        to_grid = np.linalg.solve(affine, self.to_patient)
        i, j, k = (at * step + step // 2 for at, step in zip(np.nonzero(self.planes), self.strides, strict=True))
        outside = np.zeros(len(i), bool)
        for (x, y, z, start), side in zip(to_grid[:3], shape, strict=True):
            outside |= np.abs(x * i + y * j + z * k + (start - (side - 1) / 2)) > side / 2
        return float(outside.mean()) if len(i) else 0.0


def _resample_parallel(
    stream: SliceStream, slices: Iterable[np.ndarray], frame: Geometry, grid: Grid, spec: GridSpec, values: _Values
) -> np.ndarray:
    weights = []
    for axis, count in enumerate(frame.shape):
        offsets, step = grid.offsets(axis) / frame.spacing[axis], grid.spacing[axis] / frame.spacing[axis]
        inside = _is_inside(offsets, count, step) if spec.alignment == "center" else grid.unpadded(axis)
        if spec.alignment != "center" or not spec.antialias:
            offsets = offsets.clip(-(count - 1) / 2, (count - 1) / 2)
        weights.append(_triangle_weights(count, offsets, step if spec.antialias else 1, inside))
    return _filter(stream, slices, frame, weights, values)


def _is_inside(offsets: np.ndarray, count: int, step: float) -> np.ndarray:
    """Which offsets from the centre lie in the scan. One thinner than a step still fills the voxels nearest to it."""
    return np.abs(offsets) <= max(count, step) / 2 + EDGE_TOLERANCE


def _triangle_weights(count: int, offsets: np.ndarray, width: float, inside: np.ndarray) -> sparse.csr_array:
    """A row of weights over `count` voxels for each offset, in voxels, from their centre. Rows outside are empty."""
    distances = np.abs(offsets[:, None] - (np.arange(count) - (count - 1) / 2))
    weights = 1 - distances / max(width, 1)
    weights[(weights < 1e-6) | ~inside[:, None]] = 0
    totals = weights.sum(axis=1, keepdims=True)
    return sparse.csr_array(weights / np.where(totals > 0, totals, 1))


def _filter(
    stream: SliceStream, slices: Iterable[np.ndarray], frame: Geometry, weights: list[sparse.csr_array], values: _Values
) -> np.ndarray:
    """Apply one matrix along each axis of the frame. The result is indexed the other way round."""
    voxels = np.full([matrix.shape[0] for matrix in reversed(weights)], values.fill, np.int16)
    axes = [frame.axes.index(axis) for axis in stream.axes]
    filled, needed, matrices = [], [], []
    for axis in axes:
        matrix = weights[axis][:, ::-1] if frame.flipped[axis] else weights[axis]
        outputs, inputs = map(_span, matrix.nonzero())
        filled.append(outputs)
        needed.append(inputs)
        matrices.append(matrix[outputs])
    target = voxels.T.transpose(axes)[tuple(filled)]
    rows, columns = matrices[1][:, needed[1]], _dense_blocks(matrices[2][:, needed[2]])
    plane = np.empty(target.shape[1:])
    slices = (hu[needed[1], needed[2]] for hu in slices)
    # Planes that run across the output's rows would be written to it one scattered voxel at a time.
    planes = np.empty(target.shape, np.int16) if axes[0] == 0 or axes[2] != 0 else target
    for index, blended, factor in _blend(slices, matrices[0].tocsc(), values.before):
        fewer_rows = rows @ blended
        for outputs, inputs, block in columns:
            np.matmul(fewer_rows[:, inputs], block, out=plane[:, outputs])
        plane *= factor
        planes[index] = values.rounded(plane)
    if planes is not target:
        _copy_across(planes, target)
    return voxels


def _copy_across(source: np.ndarray, target: np.ndarray) -> None:
    """Copy between arrays laid out in different orders, in strips that stay in the cache."""
    order = np.argsort(target.strides)[::-1]
    source, target = source.transpose(order), target.transpose(order)
    for start in range(0, target.shape[2], STRIP_WIDTH):
        target[..., start : start + STRIP_WIDTH] = source[..., start : start + STRIP_WIDTH]


def _span(indices: np.ndarray) -> slice:
    return slice(indices.min(), indices.max() + 1)


def _dense_blocks(weights: sparse.csr_array) -> list[tuple[slice, slice, np.ndarray]]:
    """A banded matrix as (outputs, inputs, transposed block): a sparse product along rows would need a slow copy."""
    dense, blocks = weights.toarray(), []
    for start in range(0, len(dense), BLOCK_OUTPUTS):
        outputs = slice(start, start + BLOCK_OUTPUTS)
        inputs = _span(dense[outputs].nonzero()[1])
        blocks.append((outputs, inputs, dense[outputs, inputs].T.copy()))
    return blocks


def _blend(
    slices: Iterable[np.ndarray], weights: sparse.csc_array, window: tuple[int, int] | None
) -> Iterator[tuple[int, np.ndarray, float]]:
    """Clip the slices and blend them. As each output is finished, yield its index, a sum, and what to multiply that by.

    A sum starts as a plain copy of its first slice, and that slice's weight is the factor. It is valid only until the
    next is asked for.
    """
    waiting = np.bincount(weights.indices)
    sums: dict[int, np.ndarray] = {}
    factors: dict[int, float] = {}
    spare: list[np.ndarray] = []  # finished sums, which are still in the cache
    clipped, wide = np.empty(0), np.empty(BAND_VOXELS)
    for index, values in enumerate(slices):
        entries = slice(weights.indptr[index], weights.indptr[index + 1])
        shares = dict(zip(weights.indices[entries].tolist(), weights.data[entries].tolist(), strict=True))
        if not shares:
            continue
        if window:
            if (clipped.shape, clipped.dtype) != (values.shape, values.dtype):
                clipped = np.empty(values.shape, values.dtype)
            values = values.clip(*np.array(window, values.dtype), out=clipped)
        terms = [(sums[output], share / factors[output]) for output, share in shares.items() if output in sums]
        started = []
        for output in shares.keys() - sums.keys():
            sums[output], factors[output] = spare.pop() if spare else np.empty(values.size), shares[output]
            started.append(sums[output])
        flat = values.ravel()
        for start in range(0, flat.size, BAND_VOXELS):
            part = flat[start : start + BAND_VOXELS]
            band = started[0][start : start + BAND_VOXELS] if started else wide[: part.size]
            band[...] = part
            for total, share in terms:
                daxpy(band, total, band.size, share, 0, 1, start)  # total[start:] += share * band; keywords are slow
        for total in started[1:]:
            total[...] = started[0]
        for output in shares:
            waiting[output] -= 1
            if not waiting[output]:
                spare.append(sums.pop(output))
                yield output, spare[-1].reshape(values.shape), factors.pop(output)


def _resample_oblique(
    stream: SliceStream, slices: Iterable[np.ndarray], frame: Geometry, grid: Grid, spec: GridSpec, values: _Values
) -> np.ndarray:
    """Filter along the scan's own axes onto a grid somewhat finer than the target, then interpolate that."""
    to_voxels = np.linalg.inv(frame.affine[:3, :3]) @ grid.directions
    steps = np.linalg.norm(to_voxels * grid.spacing, axis=1)
    blur = steps if spec.antialias else np.ones(3)
    counts = np.minimum(frame.shape, np.ceil(frame.shape * OBLIQUE_OVERSAMPLING / blur - EDGE_TOLERANCE)).astype(int)
    counts = counts.clip(min=1)
    strides = frame.shape / counts
    widths = np.sqrt(np.maximum(blur**2 - strides**2, strides**2))  # the interpolation adds the rest of the blur
    weights = [
        _triangle_weights(side, (np.arange(count) - (count - 1) / 2) * stride, width, np.ones(count, bool))
        for side, count, stride, width in zip(frame.shape, counts, strides, widths, strict=True)
    ]
    unclipped = replace(values, after=values.after and INT16_RANGE, truncate=False)
    filtered = _filter(stream, slices, frame, weights, unclipped).T
    voxels = np.full(grid.shape[::-1], values.fill, np.int16)
    in_plane = np.tensordot(to_voxels[:, :2], np.meshgrid(grid.offsets(0), grid.offsets(1)), axes=1)
    for index in np.flatnonzero(grid.unpadded(2)):
        offsets = in_plane + to_voxels[:, 2, None, None] * grid.offsets(2)[index]
        inside = np.outer(grid.unpadded(1), grid.unpadded(0))
        if spec.alignment != "corner":  # which repeats the scan's edges instead
            inside &= np.all([_is_inside(offsets[axis], frame.shape[axis], steps[axis]) for axis in range(3)], axis=0)
        points = [offsets[axis][inside] / strides[axis] + (counts[axis] - 1) / 2 for axis in range(3)]
        found = ndimage.map_coordinates(filtered, points, np.float64, order=1, mode="nearest")
        voxels[index][inside] = values.rounded(found)
    return voxels
