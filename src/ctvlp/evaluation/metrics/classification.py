"""Scores for findings or classes: their figures under either protocol, among matched pairs, by group and by organ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ctvlp.evaluation.metrics.bootstrap import Floats, Metrics, Sample, mean_of_defined, ratio
from ctvlp.evaluation.metrics.ranking import Ranking, corner_threshold
from ctvlp.inference.task import DEFAULT_THRESHOLD
from ctvlp.reports import Vocabulary

METRICS = ("auroc", "auprc", "accuracy", "f1", "precision", "recall")
BASELINES = ("prevalence", "majority_accuracy")
RATES = ("sensitivity", "specificity")
"""Each needs only one class, so a finding may have one where the rest are undefined. Means still need both."""

GROUPS = {
    "airway": ("Peribronchial thickening", "Bronchiectasis"),
    "alveolar": ("Lung opacity", "Consolidation", "Mosaic attenuation pattern"),
    "interstitial": ("Pulmonary fibrotic sequela",),
    "pleural": ("Pericardial effusion", "Hiatal hernia"),
    "nodular": ("Lung nodule", "Lymphadenopathy"),
    "vascular": ("Arterial wall calcification", "Coronary artery wall calcification", "Cardiomegaly"),
}
"""SCALE-VLP's, as they reproduce its table. They are not anatomy: its "pleural" holds no pleural finding."""
ALL_GROUPS = "all six"
NO_ORGAN = "unmapped"
TOLERANCE = 0.25
"""Two numbers match if the larger is at most this much above the smaller."""


@dataclass
class Scored:
    """Arrays are (scans, names). `truth` is 1, 0 or -1 for unknown, and `scores` lie in 0…1.

    Args:
        order: What the curves rank by, where that is finer than `scores`: log-odds do not saturate.
        exclusive: The names are classes, and the highest score is the answer.
        thresholds: A score at or above its threshold answers "present".
        as_published: CT-CLIP's protocol: thresholds fitted on these very rows, and F1 weighted over both classes.
    """

    names: list[str]
    truth: NDArray[np.integer]
    scores: Floats
    order: Floats | None = None
    exclusive: bool = False
    thresholds: dict[str, float] = field(default_factory=dict)
    as_published: bool = False

    def __post_init__(self) -> None:
        if self.as_published:
            fitted = map(corner_threshold, self.truth.T, self.scores.T)
            self.thresholds = {name: cut for name, cut in zip(self.names, fitted, strict=True) if cut is not None}

    @property
    def ranked(self) -> Floats:
        return self.scores if self.order is None else self.order

    def answers(self) -> Floats:
        """1 where a name is answered. Classes that tie for the highest score share it."""
        if self.exclusive:
            is_top = self.scores == self.scores.max(1, keepdims=True)
            return is_top / is_top.sum(1, keepdims=True)
        cuts = np.array([self.thresholds.get(name, DEFAULT_THRESHOLD) for name in self.names])
        return (self.scores > cuts if self.as_published else self.scores >= cuts).astype(np.float64)

    def metrics(self, sample: Sample) -> Metrics:
        """Under `findings.NAME` and `macro`."""
        rankings = list(map(Ranking, self.truth[sample.rows].T, self.ranked[sample.rows].T))
        tallies = np.concatenate(self._tallies(sample), axis=1).T

        def statistic(weights: Floats) -> Metrics:
            present, absent, hits, alarms = np.split(tallies @ weights, 4)
            values = _from_counts(present, absent, hits, alarms, self.as_published)
            values["auroc"], values["auprc"] = np.stack([ranking.areas(weights) for ranking in rankings], axis=1)
            is_defined = (present > 0) & (absent > 0)
            metrics: Metrics = {}
            for metric in METRICS + RATES + BASELINES:
                defined = np.where(is_defined, values[metric], np.nan)
                metrics["macro", metric] = mean_of_defined(defined)
                shown = defined if metric in METRICS else values[metric]
                metrics |= {("findings", name, metric): draws for name, draws in zip(self.names, shown, strict=True)}
            if self.exclusive:
                metrics["macro", "accuracy"] = ratio(hits.sum(0), present.sum(0))
                metrics["macro", "majority_accuracy"] = ratio(present.max(0), present.sum(0))
            return metrics

        return sample.metrics(statistic)

    def at_half(self, sample: Sample) -> dict[str, float | None]:
        """The macro F1 and the CRG at a threshold of 0.5, as the VLM3D challenge and Merlin answer."""
        present, absent, hits, alarms = np.sum(replace(self, thresholds={})._tallies(sample), axis=1)
        f1 = _from_counts(present, absent, hits, alarms, False)["f1"][(present > 0) & (absent > 0)]
        score = crg(hits.sum(), alarms.sum(), (present - hits).sum(), absent.sum())
        return {"f1": float(f1.mean()) if len(f1) else None, "crg": score}

    def counts(self, sample: Sample) -> dict[str, Any]:
        findings: dict[str, Any] = {}
        totals = np.sum(self._tallies(sample), axis=1).astype(int).T.tolist()
        for name, (present, absent, hits, alarms) in zip(self.names, totals, strict=True):
            findings[name] = {"present": present, "absent": absent}
            if not self.exclusive:
                threshold = self.thresholds.get(name, DEFAULT_THRESHOLD)
                findings[name] |= {"threshold": threshold, "missed": present - hits, "false_alarms": alarms}
        return {"findings": findings}

    def _tallies(self, sample: Sample) -> list[Floats]:
        """Four arrays (rows, names): present, absent, true positive and false positive."""
        truth, answers = self.truth[sample.rows], self.answers()[sample.rows]
        return [truth == 1, truth == 0, (truth == 1) * answers, (truth == 0) * answers]


class MatchedPairs:
    """One finding's pairs of a positive and a negative row that are otherwise alike, counted without listing them.

    Args:
        truth, scores: (rows,). A row whose truth is -1 is in no pair.
        categories: Columns (rows,) in which a pair is equal.
        numbers: Columns (rows,) in which a pair is within `TOLERANCE`. NaN matches nothing.
    """

    def __init__(
        self, truth: NDArray[np.integer], scores: Floats, categories: Sequence[np.ndarray], numbers: Sequence[Floats]
    ) -> None:
        strata, self._positives = _codes(categories, len(truth)), np.flatnonzero(truth == 1)
        # Positives that are alike share their partners, which are listed once for each such kind.
        kinds = _codes([strata, *numbers], len(truth))
        firsts = self._positives[np.unique(kinds[self._positives], return_index=True)[1]]
        ones, others = (
            pd.DataFrame({"stratum": strata[rows], name: rows})
            for name, rows in (("first", firsts), ("partner", np.flatnonzero(truth == 0)))
        )
        first, partner = ones.merge(others)[["first", "partner"]].to_numpy().T
        for values in numbers:
            a, b = values[first], values[partner]
            is_near = np.abs(a - b) <= (TOLERANCE + 1e-9) * np.minimum(np.abs(a), np.abs(b))
            first, partner = first[is_near], partner[is_near]
        # In order of kind and then score, a positive's partners are three runs: below it, tied with it and above it.
        starts, ranks = kinds * len(truth), np.unique(scores, return_inverse=True)[1]
        bounds = np.stack([starts, starts + ranks, starts + ranks + 1, starts + len(truth)])[:, self._positives]
        edges = np.unique(bounds)
        self._bounds = np.searchsorted(edges, bounds)
        bins = np.searchsorted(edges, starts[first] + ranks[partner], "right")
        self._bins = csr_array((np.ones(len(bins)), (bins, partner)), shape=(len(edges) + 1, len(truth)))

    def measure(self, weights: Floats) -> tuple[Floats, Floats]:
        """The AUROC and the number of pairs, for each column of `weights` (rows, draws). A tie counts half."""
        start, below, tied, end = (self._bins @ weights).cumsum(0)[self._bounds] * weights[self._positives]
        pairs = (end - start).sum(0)
        return ratio(((below + tied) / 2 - start).sum(0), pairs), pairs


def _codes(columns: Sequence[np.ndarray], count: int) -> NDArray[np.int64]:
    """A number for each row, shared by rows that are equal in every column."""
    codes = np.zeros(count, np.int64)
    for column in columns:
        codes = pd.factorize(codes * count + pd.factorize(column, use_na_sentinel=False)[0])[0]
    return codes


def crg(found: float, invented: float, missed: float, absent: float) -> float | None:
    """The CRG score (arXiv 2505.17167), from counts over all pairs and findings. `absent` counts the references'."""
    if not (present := found + missed) or not absent:
        return None
    reward, best = absent / (2 * present), absent / 2
    return float(best / (2 * best - (reward * (found - missed) - invented)))


def averaged(metrics: Metrics, names: Sequence[str], keys: Sequence[str] = METRICS + RATES + BASELINES) -> Metrics:
    """Each metric's mean over those of the findings that have both classes."""
    defined = {name: np.isfinite(metrics["findings", name, "auroc"]) for name in names}
    return {
        (metric,): mean_of_defined(np.where(defined[name], metrics["findings", name, metric], np.nan) for name in names)
        for metric in keys
    }


def _from_counts(present: Floats, absent: Floats, hits: Floats, alarms: Floats, weigh_f1: bool) -> dict[str, Floats]:
    total, cleared = present + absent, absent - alarms
    errors = total - hits - cleared
    f1 = ratio(2 * hits, 2 * hits + errors, 0)
    if weigh_f1:
        f1 = ratio(present * f1 + absent * ratio(2 * cleared, 2 * cleared + errors, 0), total)
    return {
        "accuracy": ratio(hits + cleared, total),
        "f1": f1,
        "precision": ratio(hits, hits + alarms, 0),  # never answering is 0: to leave it out would raise the mean
        "recall": ratio(hits, present),
        "sensitivity": ratio(hits, present),
        "specificity": ratio(cleared, absent),
        "prevalence": ratio(present, total),
        "majority_accuracy": ratio(np.maximum(present, absent), total),
    }


def finding_sets(labels: Mapping[str, Sequence[str]]) -> dict[str, dict[str, list[str]]]:
    """`groups` and `organs`, each with its findings. One that stands for several labels belongs where they all do."""
    vocabulary = Vocabulary.default()
    known = {name: {vocabulary.canonical(label) for label in parts} for name, parts in labels.items()}
    listed = GROUPS | {ALL_GROUPS: tuple(name for members in GROUPS.values() for name in members)}
    groups = {group: [name for name in labels if known[name] <= set(members)] for group, members in listed.items()}
    organs: dict[str, list[str]] = {organ: [] for organ in (*vocabulary.organs, NO_ORGAN)}
    for name, parts in labels.items():
        found = {vocabulary.organ_of(label) for label in parts}
        organs.setdefault((found.pop() if len(found) == 1 else None) or NO_ORGAN, []).append(name)
    if len(organs[NO_ORGAN]) == len(labels):
        organs = {}
    kinds = {"groups": groups, "organs": organs}
    return {kind: {group: names for group, names in sets.items() if names} for kind, sets in kinds.items()}
