"""How well each query does. No matrix of similarities is held whole, and a tie earns only what chance would."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import gammaln

from ctvlp.evaluation.metrics.bootstrap import Floats, Key, under

TIE = 1e-6
"""Similarities this close are tied: a matrix product does not round equal vectors equally."""
RECALL_KS = (1, 5, 10, 50, 100)
POOL_SIZES = (100, 500, 1000)
DIRECTIONS = ("text_to_volume", "volume_to_text")
_QUERIES_AT_ONCE = 512

Vectors = NDArray[np.floating]
Mask = NDArray[np.bool_]
Columns = dict[Key, Floats]
"""A value for each row, or NaN for a row that is no query."""


def products(queries: Vectors, gallery: Vectors) -> Iterator[Vectors]:
    """The rows of ``queries @ gallery.T``. Each is overwritten later."""
    buffer = np.empty((min(len(queries), _QUERIES_AT_ONCE), len(gallery)), np.result_type(queries, gallery))
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        block = queries[start : start + _QUERIES_AT_ONCE]
        yield from np.matmul(block, gallery.T, out=buffer[: len(block)])


def centred(gallery: Vectors) -> Vectors:
    """Every query ranks this as it does the gallery, and rounding cannot tell the vectors of a constant one apart."""
    return gallery - gallery.mean(0)


def hit_chances(ahead: Any, tied: Any, matches: Any, k: int) -> Floats:
    """The places that those `ahead` leave go to the `tied` items at random. A hit is drawing one of the `matches`."""
    draws, others = np.clip(k - ahead, 0, tied), tied - matches
    can_miss = draws <= others
    draws = np.where(can_miss, draws, 0)
    log_miss = (gammaln(others + 1) - gammaln(others - draws + 1)) - (gammaln(tied + 1) - gammaln(tied - draws + 1))
    return np.where(can_miss, 1 - np.exp(log_miss), 1.0)


def interchangeable(reports: Sequence[str], studies: Sequence[str]) -> NDArray[np.integer]:
    """A group number for each row, shared by rows of one study or with the same report."""
    by_text, _ = pd.factorize(pd.Series([" ".join(report.casefold().split()) for report in reports]))
    by_study, _ = pd.factorize(pd.Series(studies))
    count = len(reports)
    links = coo_array((np.ones(count), (by_text, count + by_study)), shape=(2 * count, 2 * count))
    return connected_components(links, directed=False)[1][by_text]


class _Direction:
    """Counts, for each query, the items ahead of its own partner and of its best match, and those that reach them.

    A similarity is ``query · item + lift[item]``. Strictly, only the `listed` items are in the gallery.
    """

    def __init__(self, queries: Vectors, items: Vectors, lift: Vectors, groups: Any, listed: Mask) -> None:
        self.lift, self.listed, self.groups = lift, listed, groups
        own, best = np.empty((2, len(groups)), queries.dtype)
        self.tied_matches = np.empty(len(groups), int)
        order = np.argsort(groups, kind="stable")
        for start in range(0, len(order), _QUERIES_AT_ONCE):
            rows = order[start : start + _QUERIES_AT_ONCE]
            columns = np.flatnonzero((groups >= groups[rows[0]]) & (groups <= groups[rows[-1]]))
            similarity = queries[rows] @ items[columns].T + lift[columns]
            own[rows] = similarity[rows[:, None] == columns]
            similarity[(groups[rows, None] != groups[columns]) | ~listed[columns]] = -np.inf
            best[rows] = similarity.max(1)
            self.tied_matches[rows] = (similarity > best[rows, None] - TIE).sum(1)
        self.bounds = np.stack([own + TIE, own - TIE, best + TIE, best - TIE])
        self.counts = np.zeros(self.bounds.shape, np.int32)

    def count_query(self, query: int, with_items: Vectors) -> None:
        """Every item must be listed."""
        similarity = with_items + self.lift
        self.counts[:, query] = [np.count_nonzero(similarity > bound) for bound in self.bounds[:, query]]

    def count_item(self, item: int, with_queries: Vectors) -> None:
        counted = slice(4 if self.listed[item] else 2)
        self.counts[counted] += with_queries + self.lift[item] > self.bounds[counted]

    def recalls(self, name: str, asks: Mask) -> Columns:
        ahead_of_own, reach_own, ahead, reach = self.counts.astype(int)
        size, every = int(self.listed.sum()), np.ones_like(asks)
        matches = np.bincount(self.groups, self.listed)[self.groups]
        return (
            under((name,), _recalls(ahead, reach, self.tied_matches, asks, size))
            | under(("chance", name), _recalls(0, size, matches, asks, size))
            | under(("papers", name), _recalls(ahead_of_own, reach_own, 1, every, len(every)))
        )


@dataclass
class Pairs:
    """Each row's scan and report as unit vectors.

    Rows of one group answer each other's queries. `distinct` is false where a study's report stands a second time.
    """

    volumes: Vectors
    texts: Vectors
    groups: NDArray[np.integer]
    distinct: Mask

    def recalls(self) -> Columns:
        """For each direction: strictly; under `papers`, where only the row's own partner is a hit; and by `chance`."""
        every, texts, volumes = np.ones_like(self.distinct), centred(self.texts), centred(self.volumes)
        # One product serves both directions. The lift gives back what centring the queries took from their ranking.
        to_volumes = _Direction(texts, volumes, volumes @ self.texts.mean(0), self.groups, every)
        to_texts = _Direction(volumes, texts, texts @ self.volumes.mean(0), self.groups, self.distinct)
        for row, product in enumerate(products(texts, volumes)):
            to_volumes.count_query(row, product)
            to_texts.count_item(row, product)
        return to_volumes.recalls(DIRECTIONS[0], self.distinct) | to_texts.recalls(DIRECTIONS[1], every)

    def pooled_recalls(self, candidates: NDArray[np.intp], size: int, seed: int) -> Columns:
        """The `candidates` are dealt into pools of `size`, and each is asked for once. The last pool is topped up."""
        dealt = np.random.default_rng([seed, size]).permutation(candidates)
        columns: Columns = {}
        for start in reversed(range(0, len(dealt), size)):  # so that a row keeps the result of its own pool
            pool = dealt[min(start, len(dealt) - size) :][:size]
            found = Pairs(self.volumes[pool], self.texts[pool], self.groups[pool], np.ones(size, bool)).recalls()
            for key, values in found.items():
                if key not in columns:
                    columns[key] = np.full(len(self.groups), np.nan)
                columns[key][pool] = values
        return columns


def _recalls(ahead: Any, reach: Any, matches: Any, asks: Mask, size: int) -> Columns:
    tied = np.maximum(reach - ahead, matches)
    hits = {k: np.where(asks, hit_chances(ahead, tied, matches, k), np.nan) for k in RECALL_KS}
    below = [values for k, values in hits.items() if k < size]
    total = np.sum(below, axis=0) if below else np.full(len(asks), np.nan)
    return {(f"recall_at_{k}",): values for k, values in hits.items()} | {("sum_r",): total}
