"""The classifier's losses. A target below 0 is unknown, and adds neither to the sum nor to the count."""

import torch
from torch import Tensor
from torch.nn import functional as F


def findings_loss(logits: Tensor, targets: Tensor, positive_weights: Tensor) -> Tensor:
    """Binary cross-entropy, averaged over the known entries of (batch, findings). NaN is unknown too."""
    known = targets >= 0
    truth = torch.where(known, targets, 0).to(logits.dtype)
    each = F.binary_cross_entropy_with_logits(logits, truth, pos_weight=positive_weights, reduction="none")
    return (each * known).sum() / known.sum().clamp(min=1)


def class_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Cross-entropy of class indices (batch,), averaged over the known scans.

    Dividing by the batch's weights, as torch does, would cancel them in a small batch.
    """
    known = targets >= 0
    each = F.cross_entropy(logits, targets.long().clamp(min=0), weights, reduction="none")
    return (each * known).sum() / known.sum().clamp(min=1)
