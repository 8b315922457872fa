"""Which patients of a batch can be put in order by their burden of a finding."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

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
