"""Organ correspondence, and the four terms of burden-direction alignment."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from ctvlp.models.losses.contrastive import contrastive_loss, unit
from ctvlp.models.methods.spectrum.burden import BurdenHead
from ctvlp.models.methods.spectrum.relations import Relations

Lookup = Callable[[Tensor, Tensor], Tensor]
"""From studies and findings to their vectors at one scope."""


def organ_loss(images: Tensor, texts: Tensor, valid: Tensor, scale: Tensor, study_ids: Tensor) -> Tensor:
    """The mean contrastive loss of the organs valid in two studies or more. Vectors are (batch, organs, dim)."""
    losses = [
        contrastive_loss(images[rows, organ], texts[rows, organ], scale, study_ids[rows])
        for organ, rows in enumerate(valid.T)
        if len(study_ids[rows].unique()) >= 2
    ]
    # With no such organ the loss is a zero that still reaches every parameter, as DDP and ZeRO require.
    return torch.stack(losses).mean() if losses else 0 * scale * (images * texts).sum()


def burden_losses(
    head: BurdenHead,
    images: Lookup,
    texts: Lookup,
    pairs: Relations,
    triples: Relations,
    terms: Collection[str],
    margin: float,
) -> dict[str, Tensor]:
    """The unweighted terms at one scope. Without relations the layers run on no rows, and each term is zero."""

    def conditioned(studies: Tensor, findings: Tensor) -> Tensor:
        return head.condition(images(studies, findings), findings)

    low, high = conditioned(pairs.low, pairs.finding), conditioned(pairs.high, pairs.finding)
    each = {}
    if head.reads_text:
        said = head.text_direction(texts(pairs.low, pairs.finding), texts(pairs.high, pairs.finding), pairs.finding)
        forward = (head.image_direction(low, high) * said).sum(-1)
        if "delta" in terms:
            each["delta"] = 1 - forward
        if "direction" in terms:
            reverse = (head.image_direction(high, low) * said).sum(-1)
            each["direction"] = (margin - (forward - reverse)).clamp(min=0)
    if "endpoint" in terms:
        aligned = head.align(low, high)
        each["endpoint"] = _mse(head.endpoint(torch.cat([aligned, high - aligned], -1)), high)
    shares = pairs.weight / pairs.weight.sum()
    losses = {name: (shares * values).sum() for name, values in each.items()}
    if "composition" in terms:
        a, b, c = (conditioned(studies, triples.finding) for studies in (triples.low, triples.middle, triples.high))
        errors = _mse(head.image_direction(a, c), unit(head.image_direction(a, b) + head.image_direction(b, c)))
        losses["composition"] = errors.sum() / max(len(errors), 1)
    return losses


def _mse(predicted: Tensor, target: Tensor) -> Tensor:
    return (predicted - target).square().mean(-1)
