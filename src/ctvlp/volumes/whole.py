"""A scan at a fixed spacing, in as many voxels as it takes to hold all of it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ctvlp.errors import VolumeError
from ctvlp.volumes.grid import Frame, Grid
from ctvlp.volumes.processor import AXES, CTVolumeProcessor
from ctvlp.volumes.reading import Scan, open_scan
from ctvlp.volumes.resampling import EDGE_TOLERANCE, Resampled, resample_stream

MOST_VOXELS = 2**31


@dataclass(frozen=True, eq=False)
class WholeScan(Resampled):
    """A scan on a grid that covers all of it. `source_shape` and `source_affine` are the grid that it came on."""

    source_shape: tuple[int, ...]
    source_affine: np.ndarray


def resample_whole(scan: Scan, grid: CTVolumeProcessor, **reading: Any) -> WholeScan:
    """The scan at the spacing and in the window of `grid`, in as many voxels as that takes."""
    assert grid.spacing is not None
    stream = open_scan(scan, **reading)
    frame = Frame.of(stream.shape, stream.affine)
    spacing = np.array([grid.spacing[axis] for axis in reversed(AXES)])
    shape = np.ceil(frame.box / spacing - EDGE_TOLERANCE).clip(min=1).astype(int)
    if math.prod(shape.tolist()) > MOST_VOXELS:
        box, steps = (" × ".join(f"{mm:.4g}" for mm in values) for values in (frame.box, spacing))
        cause = f"spans {box} mm, which is too many voxels at {steps} mm"
        raise VolumeError(cause, "If its spacing is wrong, declare it; or else crop it.", source=stream.file.path)
    covering = Grid.around(frame, shape, spacing)
    return WholeScan(
        voxels=torch.from_numpy(resample_stream(stream, frame, covering, grid.window)),
        affine=covering.affine(frame),
        source_spacing=tuple(frame.spacing[::-1].tolist()),
        source_extent=tuple((frame.spacing * frame.shape)[::-1].tolist()),
        source_shape=tuple(stream.shape),
        source_affine=stream.affine,
    )
