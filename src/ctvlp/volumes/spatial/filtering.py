"""Applying a banded matrix of weights along each axis of a stream of slices, which never holds the whole scan.

Sums are exact or float64, so the order of the axes cannot change a rounded result, and is chosen for speed. Where an
axis shrinks by a whole factor, as from 512 to 256, its weights are small whole numbers (1, 3, 3, 1) over their total.
Such axes go first, in int16 or float32, which hold their sums exactly. That leaves few voxels for float64.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.linalg.blas import daxpy

EXACT_IN_INT16 = 2**15 - 1
EXACT_IN_FLOAT32 = 2**24
# Work is cut into pieces that stay in the CPU's cache, and that are too small for BLAS to start threads on.
BAND_VOXELS = 8192
BLOCK_OUTPUTS = 16

SLICES, ROWS, COLUMNS = range(3)
Planes = Iterable[np.ndarray]


def filter_slices(
    slices: Planes, weights: Sequence[np.ndarray], window: tuple[int, int] | None, *, whole: bool
) -> Iterator[np.ndarray]:
    """Yield each plane of the output, as a new float64 array.

    Args:
        slices: int16 or float32. They are read to the end, and not kept.
        weights: Across the slices, down their rows and along their columns. Each is (outputs, inputs), with both in
            the same order and no empty row.
        window: What values are clipped to first, if anything.
        whole: Whether every value is a whole number.
    """
    is_used = weights[SLICES].sum(axis=0) > 0
    matrices = [weights[SLICES][:, is_used], *weights[ROWS:]]
    planes: Planes = (values for values, used in zip(slices, is_used, strict=True) if used)
    if window:
        planes = (values.clip(*map(values.dtype.type, window)) for values in planes)
    largest = max(map(abs, window)) if whole and window else math.inf
    scales, remaining = [np.ones(1)] * 3, []
    for axis, matrix in enumerate(matrices):
        counts = _whole_numbers(matrix) if len(matrix) < matrix.shape[1] else None
        bound = math.inf if counts is None else largest * counts.sum(axis=1).max()
        if counts is None or bound > (EXACT_IN_INT16 if axis == SLICES else EXACT_IN_FLOAT32):
            remaining.append(axis)
            continue
        largest, scales[axis] = bound, 1 / counts.sum(axis=1)
        planes = _add_slices(planes, counts) if axis == SLICES else _FILTERS[axis](planes, counts.astype(np.float32))
    if SLICES in remaining:
        scales[SLICES] = np.array([row[row > 0][0] for row in matrices[SLICES]])
        matrices[SLICES] = matrices[SLICES] / scales[SLICES][:, None]
    adds_slices = len(matrices[SLICES]) > matrices[SLICES].shape[1]
    for axis in sorted(remaining, key=lambda axis: axis == SLICES and adds_slices):
        planes = _FILTERS[axis](planes, matrices[axis])
    in_plane = np.outer(scales[ROWS], scales[COLUMNS])
    for plane, scale in zip(planes, scales[SLICES], strict=True):
        yield plane * (scale * in_plane)


def span(values: np.ndarray) -> slice:
    """From the first that is not zero to the last."""
    indices = np.flatnonzero(values)
    return slice(int(indices[0]), int(indices[-1]) + 1)


def _whole_numbers(weights: np.ndarray) -> np.ndarray | None:
    """Each row over its smallest weight, if that makes them all whole."""
    ratios = weights / weights.min(axis=1, where=weights > 0, initial=1, keepdims=True)
    return np.rint(ratios).astype(int) if np.abs(ratios - np.rint(ratios)).max() < 1e-11 else None


def _shares(weights: np.ndarray) -> Iterator[tuple[dict[int, float], list[int]]]:
    """For each input, its weight in each output, and the outputs of which it is the last."""
    ends, shares = {}, [dict[int, float]() for _ in weights.T]
    for output, index in np.argwhere(weights).tolist():
        shares[index][output], ends[output] = weights.item(output, index), index
    for index, outputs in enumerate(shares):
        yield outputs, [output for output in outputs if ends[output] == index]


def _add_slices(planes: Planes, counts: np.ndarray) -> Iterator[np.ndarray]:
    """Sums in int16, in place, so that few planes pass through the cache."""
    sums: dict[int, np.ndarray] = {}
    for plane, (shares, finished) in zip(planes, _shares(counts), strict=True):
        plane = plane.astype(np.int16, copy=False)
        for output, count in shares.items():
            if output in sums:
                sums[output] += plane if count == 1 else plane * count
            else:
                sums[output] = plane * count
        yield from map(sums.pop, finished)


def _blend_slices(planes: Planes, weights: np.ndarray) -> Iterator[np.ndarray]:
    """Sums in float64, each valid until the next is asked for. Its first weight must be 1: it starts as a copy."""
    sums: dict[int, np.ndarray] = {}
    spare: list[np.ndarray] = []  # finished sums, which are still in the cache
    wide = np.empty(BAND_VOXELS)
    for plane, (shares, finished) in zip(planes, _shares(weights), strict=True):
        terms = [(sums[output], share) for output, share in shares.items() if output in sums]
        started = {output: spare.pop() if spare else np.empty(plane.size) for output in shares.keys() - sums.keys()}
        sums |= started
        flat, copies = plane.ravel(), list(started.values())
        for start in range(0, flat.size, BAND_VOXELS):
            part = flat[start : start + BAND_VOXELS]
            band = copies[0][start : start + BAND_VOXELS] if copies else wide[: part.size]
            band[...] = part
            for total, share in terms:
                daxpy(band, total, band.size, share, 0, 1, start)  # total[start:] += share * band; keywords are slow
        for total in copies[1:]:
            total[...] = copies[0]
        for output in finished:
            spare.append(sums.pop(output))
            yield spare[-1].reshape(plane.shape)


def _filter_rows(planes: Planes, weights: np.ndarray) -> Iterator[np.ndarray]:
    matrix = sparse.csr_array(weights)
    return (matrix @ plane.astype(weights.dtype, copy=False) for plane in planes)


def _filter_columns(planes: Planes, weights: np.ndarray) -> Iterator[np.ndarray]:
    """In dense blocks: a sparse product along rows would need a slow copy."""
    blocks = []
    for start in range(0, len(weights), BLOCK_OUTPUTS):
        outputs = slice(start, start + BLOCK_OUTPUTS)
        inputs = span(weights[outputs].sum(axis=0))
        blocks.append((outputs, inputs, weights[outputs, inputs].T.copy()))
    for plane in planes:
        plane = plane.astype(weights.dtype, copy=False)
        result = np.empty((len(plane), len(weights)), weights.dtype)
        for outputs, inputs, block in blocks:
            np.matmul(plane[:, inputs], block, out=result[:, outputs])
        yield result


_FILTERS = {SLICES: _blend_slices, ROWS: _filter_rows, COLUMNS: _filter_columns}
