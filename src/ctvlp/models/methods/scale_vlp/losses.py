"""Soft-weighted contrastive alignment. Weights carry no gradient."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ctvlp.models.losses.contrastive import unit


def swca_loss(logits: Tensor, volume_weights: Tensor, text_weights: Tensor) -> Tensor:
    """Binary cross-entropy in both directions: a pair counts once, and its negatives by their weights."""
    pairs = torch.eye(len(logits), dtype=logits.dtype, device=logits.device)
    errors = F.binary_cross_entropy_with_logits(logits, pairs, reduction="none")
    return ((volume_weights + pairs) * errors + (text_weights + pairs) * errors.T).sum() / (2 * len(logits))


@torch.no_grad()
def soft_weights(vectors: Tensor, others: Tensor, beta: float, log_kernel: Tensor | float = 0.0) -> Tensor:
    """Rows of ``exp(β cos) · kernel`` over the studies that `others` marks, scaled to sum to 1.

    As a softmax this needs no ε, and a narrow kernel cannot underflow. A row with no other study is zero.
    """
    directions = unit(vectors)
    logits = (beta * directions @ directions.T + log_kernel).masked_fill(~others, -torch.inf)
    return logits.softmax(1).masked_fill(~others, 0)


@torch.no_grad()
def spatial_moments(saliency: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (batch, 3) and covariance (batch, 3, 3) of patch centres in the unit cube, weighted by saliency."""
    axes = [(torch.arange(n, device=saliency.device, dtype=saliency.dtype) + 0.5) / n for n in saliency.shape[1:]]
    centres = torch.cartesian_prod(*axes)
    shares = F.normalize(saliency.flatten(1), p=1)[..., None]
    mean = (shares * centres).sum(1)
    offsets = centres - mean[:, None]
    return mean, (shares[..., None] * offsets[..., None] * offsets[..., None, :]).sum(1)


@torch.no_grad()
def log_gaussian(points: Tensor, others: Tensor, kappa: float | None) -> Tensor:
    """``−‖a − b‖² / 2κ²`` for every two rows. Without κ, it is the median distance between different studies."""
    flat = points.flatten(1)
    distances = (flat[:, None] - flat[None]).norm(dim=-1)
    width = kappa or (float(distances[others].quantile(0.5)) if others.any() else 0.0)
    return -0.5 * (distances / width).square() if width > 1e-12 else torch.zeros_like(distances)
