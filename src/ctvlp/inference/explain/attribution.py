"""Integrated gradients: each voxel's share of a score. They ask nothing of a model but its gradient at the input."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from ctvlp.core.progress import Progress
from ctvlp.inference.target import LogOdds
from ctvlp.models.backbones.base import VisionBackbone

VOXELS_AT_ONCE = 2**20
"""Smaller scans share a pass. For a larger one, the backward pass computes each block's activations again."""


def integrated_gradients(
    log_odds: LogOdds, pixels: Tensor, baseline: Tensor, steps: int, progress: Progress, batch_size: int | None = None
) -> Tensor:
    """(scan − baseline) × the mean gradient at `steps` points on the line between the two.

    All tensors are (depth, height, width), with channels first if there are several. With enough steps, the result
    sums to the rise in `log_odds`.
    """
    size, total = batch_size or max(VOXELS_AT_ONCE // pixels.numel(), 1), torch.zeros_like(pixels)
    for start in range(0, steps, size):
        progress(start, steps)
        points = [baseline.lerp(pixels, (step + 0.5) / steps) for step in range(steps)[start : start + size]]
        with torch.enable_grad():
            inputs = torch.stack(points).requires_grad_()
            total += torch.autograd.grad(log_odds(inputs.view(len(inputs), -1, *pixels.shape[-3:])).sum(), inputs)[
                0
            ].sum(0)
    progress(steps, steps)
    return total * (pixels - baseline) / steps


def blurred(values: Tensor, spacing: np.ndarray, share: float, mode: str) -> Tensor:
    """A Gaussian blur, equal in mm along each axis. Its sigma is `share` of the side of a cube as large as the grid."""
    sigmas = share * np.cbrt(np.prod(spacing * values.shape[-3:])) / spacing
    blur = ndimage.gaussian_filter(values.numpy(force=True), [0] * (values.ndim - 3) + list(sigmas), mode=mode)
    return torch.from_numpy(blur).to(values.device)


@contextmanager
def sparing_memory(model: nn.Module, voxels: int) -> Iterator[None]:
    """Checkpoint the vision tower's blocks for a large input."""
    towers = [module for module in model.modules() if isinstance(module, VisionBackbone) and voxels > VOXELS_AT_ONCE]
    for tower in towers:
        tower.recomputes_in_eval = True
    try:
        yield
    finally:
        for tower in towers:
            tower.recomputes_in_eval = False
