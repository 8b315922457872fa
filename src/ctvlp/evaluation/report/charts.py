"""The curves and maps of report.html, as points in the unit square. The template draws them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ctvlp.evaluation.cohort import FEWEST_PATIENTS
from ctvlp.evaluation.metrics.ranking import has_both_classes
from ctvlp.evaluation.predictions import Predictions

SEGMENTS = 120
SCANS_PER_BIN = 10
DIAGONAL = (0.0, 1.0)


class Series(NamedTuple):
    colour: int
    points: list[list[float]]
    line: bool = True
    dots: bool = False


@dataclass
class Chart:
    """`guide` is a dashed line's height at the left and at the right. Without `axes` there are no ticks."""

    title: str
    axes: tuple[str, str] | None
    series: list[Series] = field(default_factory=list)
    guide: tuple[float, float] | None = None

    def add(self, colour: int, x: ArrayLike, y: ArrayLike, line: bool = True, dots: bool = False) -> None:
        self.series.append(Series(colour, np.column_stack([x, y]).tolist(), line, dots))


def curves(systems: Sequence[Predictions], show_patients: bool) -> dict[str, list[Chart]]:
    """For each kind of curve, a chart a finding, with a line a system in the colour of its place."""
    charts: dict[tuple[str, bool], tuple[Chart, Chart, Chart]] = {}
    for colour, system in enumerate(systems):
        for name, exclusive, truth, scores, ranked in _findings(system):
            if not show_patients and len(truth) < 2 * SCANS_PER_BIN:
                continue
            title = f"Class {name}" if exclusive else name
            new = (
                Chart(title, ("False positive rate", "True positive rate"), guide=DIAGONAL),
                Chart(title, ("Recall", "Precision"), guide=(truth.mean(), truth.mean())),
                Chart(title, ("Score", "Share present"), guide=DIAGONAL),
            )
            roc, precision_recall, calibration = charts.setdefault((name, exclusive), new)
            false_rate, true_rate, precision = _operating_points(truth, ranked, show_patients)
            roc.add(colour, false_rate, true_rate)
            # As average precision counts it: each gain in recall, at the precision that it ends with.
            precision_recall.add(colour, np.repeat(true_rate, 2)[1:-1], np.repeat(precision, 2))
            calibration.add(colour, *_calibration(truth, scores, 1 if show_patients else FEWEST_PATIENTS), dots=True)
    kinds = ("ROC curves", "Precision–recall curves", "Calibration")
    return {kind: [three[place] for three in charts.values()] for place, kind in enumerate(kinds) if charts}


def burden_charts(system: Predictions) -> list[Chart]:
    charts = []
    for name, frame in system.burdens.items():
        chart = Chart(name, ("Burden in the report", "Place in the order"))
        stated = (frame["report"] - frame["report"].min()) / (np.ptp(frame["report"]) or 1)
        for colour, values in enumerate((frame["order"], (frame["scan"].rank() - 1) / (len(frame) - 1))):
            means = values.groupby((4 * stated).round()).mean()
            chart.add(colour, stated, values, line=False, dots=True)
            chart.add(colour, stated.groupby((4 * stated).round()).mean(), means)
        charts.append(chart)
    return charts


def _findings(system: Predictions) -> Iterator[tuple[str, bool, np.ndarray, np.ndarray, np.ndarray]]:
    for scored in system.scored.values():
        for name, truth, scores, ranked in zip(
            scored.names, scored.truth.T, scored.scores.T, scored.ranked.T, strict=True
        ):
            if has_both_classes(truth):
                known = truth >= 0
                yield name, scored.exclusive, truth[known], scores[known], ranked[known]


def _operating_points(truth: np.ndarray, ranked: np.ndarray, show_patients: bool) -> tuple[np.ndarray, ...]:
    """Rates from the origin on, and the precision after it. Without patients, a step spans about ten scans."""
    from sklearn.metrics import roc_curve

    false_rate, true_rate, _ = roc_curve(truth, ranked, drop_intermediate=False)
    hits = true_rate * truth.sum()
    answered = hits + false_rate * (1 - truth).sum()
    progress = false_rate + true_rate if show_patients else answered
    segments = SEGMENTS if show_patients else min(SEGMENTS, len(truth) // SCANS_PER_BIN)
    kept = np.unique(np.searchsorted(progress, np.linspace(0, progress[-1], segments + 1)))
    return false_rate[kept], true_rate[kept], hits[kept[1:]] / answered[kept[1:]]


def _calibration(truth: np.ndarray, scores: np.ndarray, fewest: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean score and the share present, in up to ten bins of equal count."""
    edges = np.quantile(scores, np.linspace(0, 1, min(max(len(truth) // SCANS_PER_BIN, 1), 10) + 1)[1:-1])
    bins = np.searchsorted(edges, scores)
    counts = np.bincount(bins)
    kept = counts >= fewest
    return np.bincount(bins, scores)[kept] / counts[kept], np.bincount(bins, truth)[kept] / counts[kept]
