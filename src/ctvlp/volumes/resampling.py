"""Antialiased resampling of a stream of slices, which never holds the whole scan.

Each axis is filtered with a triangle as wide as the coarser of the two spacings, cut off and renormalised at the scan's
edge. Slices are blended as they arrive, which leaves fewer to filter in plane.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage, sparse
from scipy.linalg.blas import daxpy

from ctvlp.volumes.grid import LPS, Frame, Grid
from ctvlp.volumes.hounsfield import AIR, hu_slices
from ctvlp.volumes.stream import SliceStream

if TYPE_CHECKING:
    import torch

# Sums are float64, whose error depends on the order of the axes but stays far below this. Rounding up from just under
# a half settles exact ties, which are common, the same way in every stored orientation.
TIE_BREAK = 1e-7 * np.pi
EDGE_TOLERANCE = 1e-3
OBLIQUE_OVERSAMPLING = 1.5
# Work is cut into pieces that stay in the processor's cache, and that are too small for BLAS to start threads on.
BAND_VOXELS = 8192
BLOCK_OUTPUTS = 8
STRIP_WIDTH = 16

Triple = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Resampled:
    """A scan on a model's grid.

    Attributes:
        voxels: int16 HU, clipped to the window, indexed (depth, height, width).
        affine: From the index (width, height, depth) to RAS mm.
        source_spacing, source_extent: Of the scan as stored, in mm, each as (depth, height, width).
    """

    voxels: "torch.Tensor"
    affine: np.ndarray
    source_spacing: Triple
    source_extent: Triple


def resample_stream(stream: SliceStream, frame: Frame, grid: Grid, window: tuple[int, int]) -> np.ndarray:
    """The scan as int16 HU on `grid`, indexed (depth, height, width)."""
    if not frame.is_aligned:
        return _resample_oblique(stream, frame, grid, window)
    steps = grid.spacing / frame.spacing
    weights = [
        _triangle_weights(frame.shape[axis], grid.offsets(axis) / frame.spacing[axis], steps[axis]) for axis in range(3)
    ]
    return _filter(stream, frame, weights, window)


def _is_inside(offsets: np.ndarray, count: int, step: float) -> np.ndarray:
    """Which offsets from the centre lie in the scan. One thinner than a step still fills the voxels nearest to it."""
    return np.abs(offsets) <= max(count, step) / 2 + EDGE_TOLERANCE


def _triangle_weights(count: int, offsets: np.ndarray, width: float) -> sparse.csr_array:
    """A row of weights over `count` voxels for each offset, in voxels, from their centre. Rows outside are empty."""
    distances = np.abs(offsets[:, None] - (np.arange(count) - (count - 1) / 2))
    weights = 1 - distances / max(width, 1)
    weights[(weights < 1e-6) | ~_is_inside(offsets, count, width)[:, None]] = 0
    totals = weights.sum(axis=1, keepdims=True)
    return sparse.csr_array(weights / np.where(totals > 0, totals, 1))


def _filter(stream: SliceStream, frame: Frame, weights: list[sparse.csr_array], window: tuple[int, int]) -> np.ndarray:
    """Apply one matrix along each axis of the frame. The result is indexed the other way round, and is air outside."""
    voxels = np.full([matrix.shape[0] for matrix in reversed(weights)], np.clip(AIR, *window), np.int16)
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
    slices = (values[needed[1], needed[2]] for values in hu_slices(stream))
    # Planes that run across the output's rows would be written to it one scattered voxel at a time.
    planes = np.empty(target.shape, np.int16) if axes[0] == 0 or axes[2] != 0 else target
    for index, blended, factor in _blend(slices, matrices[0].tocsc(), window):
        fewer_rows = rows @ blended
        for outputs, inputs, block in columns:
            np.matmul(fewer_rows[:, inputs], block, out=plane[:, outputs])
        plane *= factor
        plane += TIE_BREAK
        planes[index] = np.rint(plane, out=plane)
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
    slices: Iterable[np.ndarray], weights: sparse.csc_array, window: tuple[int, int]
) -> Iterator[tuple[int, np.ndarray, float]]:
    """Clip the slices and blend them. As each output is finished, yield its index, a sum, and what to multiply that by.

    A sum starts as a plain copy of its first slice, and that slice's weight is the factor.
    """
    waiting = np.bincount(weights.indices)
    sums: dict[int, np.ndarray] = {}
    factors: dict[int, float] = {}
    for index, values in enumerate(slices):
        entries = slice(weights.indptr[index], weights.indptr[index + 1])
        shares = dict(zip(weights.indices[entries].tolist(), weights.data[entries].tolist(), strict=True))
        if not shares:
            continue
        clipped = values.clip(*np.array(window, values.dtype)).ravel()
        terms = [(sums[output], share / factors[output]) for output, share in shares.items() if output in sums]
        copy = None
        for output in shares.keys() - sums.keys():
            copy = sums[output] = clipped.astype(np.float64)
            factors[output] = shares[output]
        for start in range(0, values.size, BAND_VOXELS):
            band = (clipped if copy is None else copy)[start : start + BAND_VOXELS].astype(np.float64, copy=False)
            for total, share in terms:
                daxpy(band, total, band.size, share, 0, 1, start)  # total[start:] += share * band; keywords are slow
        for output in shares:
            waiting[output] -= 1
            if not waiting[output]:
                yield output, sums.pop(output).reshape(values.shape), factors.pop(output)


def _resample_oblique(stream: SliceStream, frame: Frame, grid: Grid, window: tuple[int, int]) -> np.ndarray:
    """Filter along the scan's own axes onto a grid somewhat finer than the target, then interpolate that."""
    to_voxels = np.linalg.inv(frame.affine[:3, :3]) @ LPS
    steps = np.linalg.norm(to_voxels * grid.spacing, axis=1)
    counts = np.minimum(frame.shape, np.ceil(frame.shape * OBLIQUE_OVERSAMPLING / steps - EDGE_TOLERANCE)).astype(int)
    counts = counts.clip(min=1)
    strides = frame.shape / counts
    widths = np.sqrt(np.maximum(steps**2 - strides**2, strides**2))  # the interpolation adds the rest of the blur
    weights = [
        _triangle_weights(frame.shape[axis], (np.arange(count) - (count - 1) / 2) * strides[axis], widths[axis])
        for axis, count in enumerate(counts)
    ]
    filtered = _filter(stream, frame, weights, window).T
    voxels = np.full(grid.shape[::-1], np.clip(AIR, *window), np.int16)
    in_plane = np.tensordot(to_voxels[:, :2], np.meshgrid(grid.offsets(0), grid.offsets(1)), axes=1)
    for plane, depth in zip(voxels, grid.offsets(2), strict=True):
        offsets = in_plane + to_voxels[:, 2, None, None] * depth
        inside = np.all([_is_inside(offsets[axis], frame.shape[axis], steps[axis]) for axis in range(3)], axis=0)
        points = [offsets[axis][inside] / strides[axis] + (counts[axis] - 1) / 2 for axis in range(3)]
        values = ndimage.map_coordinates(filtered, points, np.float64, order=1, mode="nearest")
        plane[inside] = np.rint(values + TIE_BREAK)
    return voxels
