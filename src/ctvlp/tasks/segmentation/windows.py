"""Sliding windows whose memory does not grow with the number of classes.

MONAI's inferer holds every class's score for the whole scan: 2.8 GB for 16 classes on a chest at 1 mm. Here scores are
held for one layer of windows only, and each finished voxel keeps just its two likeliest classes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from ctvlp.core.progress import Progress
from ctvlp.volumes.io.hounsfield import AIR
from ctvlp.volumes.spatial.grid import Geometry

VOXELS_PER_BATCH = 2**18
MOST_SCORES = 3 * 2**26
"""A layer of windows with more scores than this is done in strips. Windows on a strip's border then run twice."""

Predict = Callable[[Tensor], Tensor]
"""From HU (windows, 1, depth, height, width) to probabilities (windows, classes, depth, height, width)."""


class Likeliest(NamedTuple):
    """Each voxel's two likeliest classes and their probabilities: (2, depth, height, width), the best first."""

    classes: np.ndarray
    probabilities: np.ndarray


def slide(
    predict: Predict,
    voxels: Tensor,
    size: Sequence[int],
    overlap: float,
    classes: int,
    progress: Progress,
    batch_size: int | None = None,
) -> Likeliest:
    """Blend overlapping windows with Gaussian weights. A scan smaller than a window is centred in air."""
    batch_size = batch_size or max(VOXELS_PER_BATCH // math.prod(size), 1)
    missing = np.subtract(size, voxels.shape).clip(min=0).tolist()
    scan = (slice(None), *(slice(gap // 2, gap // 2 + side) for gap, side in zip(missing, voxels.shape, strict=True)))
    voxels = F.pad(voxels, [pad for gap in reversed(missing) for pad in (gap // 2, gap - gap // 2)], value=AIR)
    depth, height, width = voxels.shape
    shape = (2, depth, height, width)
    found = Likeliest(np.empty(shape, np.min_scalar_type(classes - 1)), np.empty(shape, np.float16))
    strips = min(math.ceil(size[0] * height * width * classes / MOST_SCORES), height)
    for strip in range(strips):
        rows = slice(height * strip // strips, height * (strip + 1) // strips)
        for z, scores in enumerate(_blended_planes(predict, voxels, size, overlap, classes, rows, batch_size)):
            best = scores.topk(2)
            found.classes[:, z, rows] = best.indices.permute(2, 0, 1).cpu().numpy()
            found.probabilities[:, z, rows] = (best.values.permute(2, 0, 1) / scores.sum(-1)).half().cpu().numpy()
            progress(strip * depth + z + 1, strips * depth)
    return Likeliest(found.classes[scan], found.probabilities[scan])


def _blended_planes(
    predict: Predict, voxels: Tensor, size: Sequence[int], overlap: float, classes: int, rows: slice, batch_size: int
) -> Iterator[Tensor]:
    """For each plane in turn, the weighted sums (rows, width, classes). The next plane overwrites them."""
    from monai.data.utils import compute_importance_map  # takes seconds to import

    depth, height, width = size
    weights = compute_importance_map(tuple(size), "gaussian", device=voxels.device)[..., None]
    zs, ys, xs = (
        [*range(0, length - side, max(int(side * (1 - overlap)), 1)), length - side]
        for length, side in zip(voxels.shape, size, strict=True)
    )
    corners = [(y, x) for y, x in product(ys, xs) if rows.start - height < y < rows.stop]
    sums = weights.new_zeros(depth, rows.stop - rows.start, voxels.shape[2], classes)
    for z, following in zip(zs, [*zs[1:], len(voxels)], strict=True):
        for start in range(0, len(corners), batch_size):
            batch = corners[start : start + batch_size]
            windows = torch.stack([voxels[None, z : z + depth, y : y + height, x : x + width] for y, x in batch])
            for (y, x), scores in zip(batch, predict(windows).permute(0, 2, 3, 4, 1), strict=True):
                top, bottom = max(y, rows.start), min(y + height, rows.stop)
                inside = slice(top - y, bottom - y)
                target = sums[:, top - rows.start : bottom - rows.start, x : x + width]
                target.addcmul_(scores[:, inside], weights[:, inside])
        finished = following - z
        yield from sums[:finished]
        for plane in range(depth):
            sums[plane] = sums[plane + finished] if plane + finished < depth else 0


def on_grid(
    found: Likeliest, found_affine: np.ndarray, ids: Sequence[int], shape: tuple[int, ...], affine: np.ndarray
) -> np.ndarray:
    """The id of the likeliest class at each voxel of another grid, from trilinearly interpolated probabilities."""
    frame, names = Geometry.of(shape, affine), np.array(ids, np.min_scalar_type(max(ids)))
    best, sides = np.ascontiguousarray(found.classes[0]), np.array(found.classes.shape[1:])
    # Where the eight voxels around a point agree, no interpolation could change the class.
    cell = {"size": 2, "origin": -1, "mode": "nearest"}
    is_border = ndimage.maximum_filter(best, **cell) != ndimage.minimum_filter(best, **cell)
    to_found = (np.linalg.inv(found_affine) @ frame.affine)[2::-1]
    in_plane = to_found[:, :2] @ np.indices(frame.shape[:2].tolist()).reshape(2, -1) + to_found[:, 3:]
    mask = np.empty(shape, names.dtype, order="F")
    for k, plane in enumerate(np.moveaxis(frame.turn(mask), 2, 0)):
        points = (in_plane + k * to_found[:, 2:3]).clip(0, sides[:, None] - 1)
        cells = np.ravel_multi_index(tuple(points.astype(np.intp)), best.shape)
        classes, border = best.take(cells), np.flatnonzero(is_border.take(cells))
        if border.size:
            classes[border] = _interpolated(found, points[:, border], len(ids))
        plane[...] = names[classes].reshape(plane.shape)
    return mask


def _interpolated(found: Likeliest, points: np.ndarray, classes: int) -> np.ndarray:
    """The likeliest class at each of (3, points)."""
    low, last = points.astype(np.intp), np.array(found.classes.shape[1:]) - 1
    shares = (points - low).astype(np.float32)
    axes = [((low[a], 1 - shares[a]), (np.minimum(low[a] + 1, last[a]), shares[a])) for a in range(3)]
    scores = np.zeros((points.shape[1], classes), np.float32)
    firsts = np.arange(0, scores.size, classes)
    for (z, along_z), (y, along_y), (x, along_x) in product(*axes):
        weights = along_z * along_y * along_x
        for ranked, probabilities in zip(*found, strict=True):
            scores.ravel()[firsts + ranked[z, y, x]] += weights * probabilities[z, y, x]
    return scores.argmax(axis=1)
