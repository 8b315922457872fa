"""The loss that prefers a report's own scan."""

import torch
from torch import Tensor
from torch.nn import functional as F


def own_scan_loss(excess: Tensor, is_target: Tensor, patients: Tensor | None) -> Tensor:
    """The mean of −log [p(report | own scan) / (p(report | own scan) + p(report | the previous row's scan))].

    Args:
        excess: Each target token's loss given its own scan, less that given the other, (targets,).
        is_target: Where those tokens lie, (batch, tokens).
        patients: (batch,). A row whose other scan is the same patient's adds nothing.
    """
    by_report = excess.new_zeros(is_target.shape).masked_scatter(is_target, excess).sum(1)
    patients = torch.arange(len(by_report), device=excess.device) if patients is None else patients
    return (F.softplus(by_report) * (patients != patients.roll(1))).mean()
