"""Metrics on plain arrays. None means undefined, and a tie earns only what chance would."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy.stats import hypergeom
from sklearn.metrics import roc_auc_score

TIE = 1e-6
"""Similarities this close are tied: a matrix product does not round equal vectors equally."""
_QUERIES_AT_ONCE = 512


def auroc(truth: NDArray[np.integer], scores: NDArray[np.floating]) -> float | None:
    """Over the rows whose truth is 1 or 0."""
    known = truth >= 0
    return float(roc_auc_score(truth[known], scores[known])) if len(np.unique(truth[known])) == 2 else None


def macro(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def recall_at(
    queries: NDArray[np.floating],
    gallery: NDArray[np.floating],
    query_groups: NDArray[np.integer],
    gallery_groups: NDArray[np.integer],
    ks: Sequence[int],
) -> dict[int, float]:
    """The share of queries with an item of their own group among their K most similar."""
    hits = np.zeros(len(ks))
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        block = slice(start, start + _QUERIES_AT_ONCE)
        similarity = queries[block] @ gallery.T
        is_match = query_groups[block, None] == gallery_groups
        best = np.where(is_match, similarity, -np.inf).max(1, keepdims=True)
        is_tied = np.abs(similarity - best) <= TIE
        ahead, tied, tied_matches = (similarity - best > TIE).sum(1), is_tied.sum(1), (is_tied & is_match).sum(1)
        for index, k in enumerate(ks):
            # The places left after those ahead go to tied items at random: a hit is not drawing zero matches.
            hits[index] += (1 - hypergeom.pmf(0, tied, tied_matches, np.clip(k - ahead, 0, tied))).sum()
    return {k: float(count / len(queries)) for k, count in zip(ks, hits, strict=True)}
