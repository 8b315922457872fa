"""Organ correspondence, the relations between patients, the four burden terms, and the paper's burden order."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ctvlp.models.contrastive.layers import unit
from ctvlp.models.contrastive.modeling_contrastive import contrastive_loss
from ctvlp.models.methods.spectrum.burden import BurdenHead

_ROUNDING = 1e-5  # scores are sums of a few cues, so gaps fall exactly on a threshold


class Relations(NamedTuple):
    """Row `low` has less of `finding` than row `high`. In a triple, `middle` lies between them."""

    finding: Tensor
    low: Tensor
    middle: Tensor
    high: Tensor
    weight: Tensor

    def where(self, keep: Tensor) -> Self:
        return type(self)(*(column[keep] for column in self))

    def valid_in(self, valid: Tensor) -> Self:
        """Those whose studies are all true in `valid`, which is (batch, findings)."""
        return self.where(
            valid[self.low, self.finding] & valid[self.middle, self.finding] & valid[self.high, self.finding]
        )


def relation_weights(
    burden: Tensor, confidence: Tensor, patient_ids: Tensor, min_gap: float, min_burden: float, min_confidence: float
) -> Tensor:
    """(findings, low, high): the weight of each candidate relation, and 0 elsewhere. Scores are (batch, findings)."""
    burden, confidence = burden.T, confidence.T
    eligible = (burden >= min_burden - _ROUNDING) & (confidence >= min_confidence - _ROUNDING)
    gap = burden[:, None] - burden[:, :, None]
    is_candidate = eligible[:, None] & eligible[:, :, None] & (gap >= min_gap - _ROUNDING)
    is_candidate &= patient_ids[None] != patient_ids[:, None]
    return is_candidate * gap * torch.minimum(confidence[:, None], confidence[:, :, None])


def heaviest_pairs(weights: Tensor, count: int) -> Relations:
    (finding, low, high), weight = _heaviest(weights, count)
    return Relations(finding, low, low, high, weight)


def heaviest_triples(weights: Tensor, pairs: Relations, count: int) -> Relations:
    """Kept relations that a third patient splits into two candidates, ranked by the lighter of those."""
    legs = torch.minimum(weights[pairs.finding, pairs.low], weights[pairs.finding, :, pairs.high])
    (pair, middle), weight = _heaviest(legs, count)
    return Relations(pairs.finding[pair], pairs.low[pair], middle, pairs.high[pair], weight)


def _heaviest(weights: Tensor, count: int) -> tuple[tuple[Tensor, ...], Tensor]:
    places = (weights > 0).nonzero(as_tuple=True)
    # Stable, so that every process breaks ties alike.
    order = weights[places].argsort(descending=True, stable=True)[:count]
    return tuple(axis[order] for axis in places), weights[places][order]


class Scope(NamedTuple):
    """The vectors that a finding is compared by: the whole study's, or those of the finding's organ."""

    images: Tensor  # (batch, places, dim), where a place is the whole study or an organ
    texts: Tensor  # (batch, places, dim)
    place_of: Tensor  # (findings,)
    valid: Tensor  # (batch, findings), false where the organ has no mask

    def image(self, studies: Tensor, findings: Tensor) -> Tensor:
        return self.images.flatten(0, 1).index_select(0, studies * self.images.shape[1] + self.place_of[findings])

    def text(self, studies: Tensor, findings: Tensor) -> Tensor:
        return self.texts.flatten(0, 1).index_select(0, studies * self.texts.shape[1] + self.place_of[findings])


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
    head: BurdenHead, scope: Scope, pairs: Relations, triples: Relations, terms: Collection[str], margin: float
) -> dict[str, Tensor]:
    """The unweighted terms at one scope. Without relations the layers run on no rows, and each term is zero."""
    pairs, triples = pairs.valid_in(scope.valid), triples.valid_in(scope.valid)

    def u(studies: Tensor, findings: Tensor) -> Tensor:
        return head.condition(scope.image(studies, findings), findings)

    low, high = u(pairs.low, pairs.finding), u(pairs.high, pairs.finding)
    each = {}
    if head.reads_text:
        d_text = head.text_direction(
            scope.text(pairs.low, pairs.finding), scope.text(pairs.high, pairs.finding), pairs.finding
        )
        s_forward = (head.image_direction(low, high) * d_text).sum(-1)
        if "delta" in terms:
            each["delta"] = 1 - s_forward
        if "direction" in terms:
            s_reverse = (head.image_direction(high, low) * d_text).sum(-1)
            each["direction"] = (margin - (s_forward - s_reverse)).clamp(min=0)
    if "endpoint" in terms:
        aligned = head.align(low, high)
        each["endpoint"] = _mse(head.endpoint(torch.cat([aligned, high - aligned], -1)), high)
    shares = pairs.weight / pairs.weight.sum()
    losses = {name: (shares * values).sum() for name, values in each.items()}
    if "composition" in terms:
        a, b, c = (u(studies, triples.finding) for studies in (triples.low, triples.middle, triples.high))
        errors = _mse(head.image_direction(a, c), unit(head.image_direction(a, b) + head.image_direction(b, c)))
        losses["composition"] = errors.sum() / max(len(errors), 1)
    return losses


def _mse(predicted: Tensor, target: Tensor) -> Tensor:
    return (predicted - target).square().mean(-1)


def mean_gaps(head: BurdenHead, scopes: Sequence[Scope], pairs: Relations) -> Tensor:
    """Each pair's s_forward − s_reverse, averaged over the scopes at which both studies are valid. NaN if none."""
    low, high, gaps = (pairs.low, pairs.finding), (pairs.high, pairs.finding), []
    for scope in scopes:
        source, target = (head.condition(scope.image(*end), pairs.finding) for end in (low, high))
        gap = head.gap(source, target, head.text_direction(scope.text(*low), scope.text(*high), pairs.finding))
        gaps.append(gap.where(scope.valid[low] & scope.valid[high], torch.nan))
    return torch.stack(gaps).nanmean(0)


def fit_burden_order(low: ArrayLike, high: ArrayLike, gaps: ArrayLike, count: int) -> NDArray[np.float64]:
    """Coordinates in 0…1 whose differences ``x[high] − x[low]`` best match `gaps`. A study in no pair gets NaN."""
    low, high = np.asarray(low, dtype=int), np.asarray(high, dtype=int)
    coordinates = np.full(count, np.nan)
    if len(related := np.union1d(low, high)):
        design = (related == high[:, None]).astype(float) - (related == low[:, None])
        fitted = np.linalg.lstsq(design, np.asarray(gaps, dtype=float))[0]
        coordinates[related] = (fitted - fitted.min()) / (np.ptp(fitted) or 1)
    return coordinates
