"""AUROC and average precision for many weightings of one ranking at once, and the searches for a threshold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ctvlp.evaluation.metrics.bootstrap import Floats, ratio

PAPER_THRESHOLDS = np.linspace(0, 1, 100)


class Ranking:
    """One finding's rows, sorted once. The areas equal scikit-learn's with `sample_weight`, but are faster."""

    def __init__(self, truth: NDArray[np.integer], scores: NDArray[np.floating]) -> None:
        known = np.flatnonzero(truth >= 0)
        is_positive, falling = truth[known] == 1, -scores[known]
        levels = np.unique(falling[is_positive])
        # Only the scores of positives bend the curves. Each such level has three bins: its positives, the negatives
        # tied with them, and the negatives between it and the level above. A last level takes what lies below all.
        level = np.searchsorted(levels, falling)
        is_tied = np.searchsorted(levels, falling, "right") > level
        self._levels = len(levels) + 1
        bins = np.select([is_positive, is_tied], [0, 1], 2) * self._levels + level
        self._bins = csr_array((np.ones(len(known)), (bins, known)), shape=(3 * self._levels, len(truth)))

    def areas(self, weights: Floats) -> tuple[Floats, Floats]:
        """AUROC and average precision for each column of `weights`. NaN where it leaves one class."""
        positives, tied, above = (self._bins @ weights).reshape(3, self._levels, -1)
        true, false = positives.cumsum(0), (above + tied).cumsum(0)
        auroc = 1 - ratio(np.einsum("ld,ld->d", positives, false - tied / 2), true[-1] * false[-1])
        precision = ratio(true, true + false, 0)
        return auroc, ratio(np.einsum("ld,ld->d", positives, precision), true[-1] * (false[-1] > 0))


def has_both_classes(truth: NDArray[np.integer]) -> bool:
    return bool((truth == 1).any() and (truth == 0).any())


def best_cut(
    scores: NDArray[np.floating], present: NDArray[np.bool_], metric: str, *, allow_all_present: bool = False
) -> float:
    """The best threshold, midway between two scores. Of equally good ones, the most sensitive.

    Args:
        scores, present: (scans,). A scan is called present if its score is at least the threshold.
        metric: What to maximise: "f1", or "youden" (sensitivity + specificity).
        allow_all_present: Also try the lowest score, which calls every scan present. Otherwise scores must differ.
    """
    levels = np.unique(scores)
    cuts = np.concatenate([levels[: int(allow_all_present)], (levels[:-1] + levels[1:]) / 2])
    hits, alarms = (len(part) - np.searchsorted(np.sort(part), cuts) for part in (scores[present], scores[~present]))
    if metric == "f1":
        return float(cuts[np.argmax(2 * hits / (hits + alarms + present.sum()))])
    return float(cuts[np.argmax(hits * (~present).sum() - alarms * present.sum())])  # Youden's J, in whole numbers


def best_f1_threshold(truth: NDArray[np.integer], scores: NDArray[np.floating]) -> float | None:
    """The cut with the highest F1 of the positive class, halfway to the next lower score. None for one class."""
    if not has_both_classes(truth):
        return None
    return best_cut(scores[truth >= 0], truth[truth >= 0] == 1, "f1", allow_all_present=True)


def corner_threshold(truth: NDArray[np.integer], scores: NDArray[np.floating]) -> float | None:
    """CT-CLIP's: of 100 even steps, the last that lies nearest the ROC's corner. A score must exceed it."""
    if not has_both_classes(truth):
        return None

    def share_called_absent(values: NDArray[Any]) -> Floats:
        return np.searchsorted(np.sort(values), PAPER_THRESHOLDS, "right") / len(values)

    distance = np.hypot(share_called_absent(scores[truth == 1]), 1 - share_called_absent(scores[truth == 0]))
    return float(PAPER_THRESHOLDS[np.flatnonzero(distance <= distance.min() + 1e-12)[-1]])
