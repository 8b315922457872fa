import torch
from torch import Tensor
from torch.nn import functional as F

from ctvlp.models.losses.contrastive import twins


def sigmoid_loss(logits: Tensor, study_ids: Tensor) -> Tensor:
    """SigLIP: every volume and report is a yes-or-no question, summed and divided by the batch size."""
    signs = 2 * torch.eye(len(logits), device=logits.device) - 1
    return -F.logsigmoid(signs * logits).masked_fill(twins(study_ids), 0).sum() / len(logits)
