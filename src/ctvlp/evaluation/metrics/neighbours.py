"""Volume-to-volume retrieval: how far a scan's nearest neighbours share its findings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctvlp.evaluation.metrics.bootstrap import Floats, ratio
from ctvlp.evaluation.metrics.retrieval import TIE, Columns, Vectors, centred, products

OVERLAP_KS = (1, 5, 10, 50)
_PROBED = 4096


def overlaps(volumes: Vectors, truth: NDArray[np.integer], patients: NDArray[np.integer]) -> Columns:
    """The literature's volume→volume "mAP@K": the mean Jaccard overlap of the top K's findings with the query's.

    Strictly, the query's patient is out of the gallery, and two scans without findings agree. Under `papers`, the
    query stays in, scans without findings are out, and each K's value is averaged with those of the smaller Ks.
    """
    present, known = (truth == 1).astype(np.float32), (truth >= 0).astype(np.float32)
    is_labelled, is_abnormal = known.sum(1) > 0, present.sum(1) > 0
    strict, papers = np.full((2, len(truth), len(OVERLAP_KS)), np.nan)
    chance, depth = np.full(len(truth), np.nan), OVERLAP_KS[-1]
    # The union, among the findings known for both: those that the query has, and those that only the other has.
    asked, offered = np.hstack([present, known - present]), np.hstack([known, present])

    def overlap(row: int, others: Vectors) -> Vectors:
        return others[:, truth.shape[1] :] @ present[row] / np.maximum(others @ asked[row], 1)

    # A sample of the gallery gives chance, and a floor that the top of either protocol's gallery lies above.
    probes = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(is_labelled))[:_PROBED])
    probed, whose, probe_is_abnormal = offered[probes], patients[probes], is_abnormal[probes]
    for row, similarity in enumerate(products(volumes, centred(volumes))):
        if not is_labelled[row]:
            continue
        is_other = whose != patients[row]
        agreement = overlap(row, probed) if is_abnormal[row] else ~probe_is_abnormal
        chance[row] = ratio(np.sum(agreement * is_other), np.count_nonzero(is_other))
        in_both = similarity[probes.compress(is_other & probe_is_abnormal)]
        floor = np.partition(in_both, -depth)[-depth] if len(in_both) >= depth else -np.inf
        near = np.flatnonzero(similarity >= floor - TIE)
        closeness, values, abnormal = similarity[near], overlap(row, offered[near]), is_abnormal[near]
        papers[row] = _mean_of_top(closeness[abnormal], values[abnormal])
        listed = is_labelled[near] & (patients[near] != patients[row])
        strict[row] = _mean_of_top(closeness[listed], (values if is_abnormal[row] else ~abnormal)[listed])
    papers = papers.cumsum(1) / np.arange(1, len(OVERLAP_KS) + 1)
    return {
        (*protocol, "volume_to_volume", f"map_at_{k}"): values[:, index]
        for protocol, values in (((), strict), (("papers",), papers))
        for index, k in enumerate(OVERLAP_KS)
    } | {("chance", "volume_to_volume", f"map_at_{k}"): chance for k in OVERLAP_KS}


def _mean_of_top(similarity: Vectors, values: NDArray[Any]) -> Floats:
    """For each K, the mean value of the K most similar. Those tied for the last places share them."""
    if not len(similarity):
        return np.full(len(OVERLAP_KS), np.nan)
    own, ks = values.astype(np.float64), np.minimum(OVERLAP_KS, len(similarity))
    last = np.sort(similarity)[-ks, None]
    is_ahead = similarity > last + TIE
    is_tied = ~is_ahead & (similarity >= last - TIE)
    return (is_ahead @ own + (ks - is_ahead.sum(1)) * (is_tied @ own) / is_tied.sum(1)) / ks
