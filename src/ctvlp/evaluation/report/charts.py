"""The curves, similarity matrices and t-SNE maps of report.html. Points lie in the unit square."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ctvlp.evaluation.cohort import FEWEST_PATIENTS, Cohort
from ctvlp.evaluation.metrics.ranking import has_both_classes
from ctvlp.evaluation.predictions import Predictions

SEGMENTS = 120
SCANS_PER_BIN = 10
DIAGONAL = (0.0, 1.0)
PALETTE = ("#2f7fd1", "#e8710a", "#12a179", "#cc5fa5", "#d4b106", "#56b4e9", "#d43d51", "#8f6ed5", "#8c9199")
"""The last colour is for everything else."""
MAPPED_SCANS, MATRIX_SCANS, FEWEST_TO_MAP = 500, 200, 10
CLUSTERS = 6
_OTHER = len(PALETTE) - 1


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
    charts: dict[str, tuple[Chart, Chart, Chart]] = {}
    for colour, system in enumerate(systems):
        for title, truth, scores, ranked in _findings(system):
            if not show_patients and len(truth) < 2 * SCANS_PER_BIN:
                continue
            new = (
                Chart(title, ("False positive rate", "True positive rate"), guide=DIAGONAL),
                Chart(title, ("Recall", "Precision"), guide=(truth.mean(), truth.mean())),
                Chart(title, ("Score", "Share present"), guide=DIAGONAL),
            )
            roc, precision_recall, calibration = charts.setdefault(title, new)
            false_rate, true_rate, precision = _operating_points(truth, ranked, show_patients)
            roc.add(colour, false_rate, true_rate)
            # As average precision counts it: each gain in recall, at the precision that it ends with.
            precision_recall.add(colour, np.repeat(true_rate, 2)[1:-1], np.repeat(precision, 2))
            calibration.add(colour, *_calibration(truth, scores, 1 if show_patients else FEWEST_PATIENTS), dots=True)
    kinds = ("ROC curves", "Precision–recall curves", "Calibration")
    return {kind: [three[place] for three in charts.values()] for place, kind in enumerate(kinds) if charts}


def burden_charts(system: Predictions, _cohort: Cohort) -> list[Chart]:
    charts = []
    for name, frame in system.burdens.items():
        chart = Chart(name, ("Burden in the report", "Place in the order"))
        stated = (frame["report"] - frame["report"].min()) / (np.ptp(frame["report"]) or 1)
        bins = (4 * stated).round()
        for colour, values in enumerate((frame["order"], (frame["scan"].rank() - 1) / (len(frame) - 1))):
            chart.add(colour, stated, values, line=False, dots=True)
            chart.add(colour, stated.groupby(bins).mean(), values.groupby(bins).mean())
        charts.append(chart)
    return charts


def _findings(system: Predictions) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """The title of each finding or class that has a curve, and the truth, scores and ranking of its known rows."""
    for scored in system.scored.values():
        for name, *columns in zip(scored.names, scored.truth.T, scored.scores.T, scored.ranked.T, strict=True):
            truth, scores, ranked = (column[columns[0] >= 0] for column in columns)
            if has_both_classes(truth):
                yield f"Class {name}" if scored.exclusive else name, truth, scores, ranked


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


class Matrix(NamedTuple):
    title: str
    image: str
    low: float
    high: float


class Space(NamedTuple):
    scans: int
    legend: dict[int, str]
    matrices: list[Matrix]
    maps: list[Chart]


def space_of(system: Predictions, cohort: Cohort) -> Space | None:
    """The similarity matrix and the t-SNE maps of a seeded sample."""
    from sklearn.cluster import KMeans

    if system.volumes is None:
        return None
    seed = cohort.options.seed
    listed = np.arange(len(cohort.rows)) if system.texts is None else cohort.reported
    places = np.random.default_rng(seed).permutation(len(listed))[:MAPPED_SCANS]
    colours, legend = _colours(cohort, listed[places])
    vectors, matrices = {"Scans": system.volumes[listed[places]]}, []
    if system.texts is not None:
        vectors["Reports"] = system.texts[places]
        volumes, texts = (embeds[:MATRIX_SCANS] for embeds in vectors.values())
        clusters = KMeans(min(CLUSTERS, _distinct(volumes)), n_init=3, random_state=seed).fit_predict(volumes)
        matrices = [_matrix("Sorted by k-means cluster", volumes @ texts.T, clusters, shades=True)]
        if legend:
            matrices.append(_matrix("Sorted by finding", volumes @ texts.T, colours[:MATRIX_SCANS], shades=False))
    maps = [
        _map(title, embeds, colours, seed) for title, embeds in vectors.items() if _distinct(embeds) >= FEWEST_TO_MAP
    ]
    return Space(len(places), legend, matrices, maps) if matrices or maps else None


def _colours(cohort: Cohort, rows: np.ndarray) -> tuple[np.ndarray, dict[int, str]]:
    """Each scan's colour is that of its rarest finding among the commonest eight, or of its class."""
    names = cohort.findings or cohort.classes
    colours, legend = np.full(len(rows), _OTHER), {}
    if not names:
        return colours, {}
    present = (cohort.truth(names) if cohort.labels else cohort.class_truth(names))[rows] == 1
    for colour, column in enumerate(np.argsort(-present.sum(0), kind="stable")[:_OTHER]):
        colours[present[:, column]], legend[colour] = colour, names[column]
    legend[_OTHER] = "None of these"
    return colours, {colour: name for colour, name in legend.items() if colour in colours}


def _matrix(title: str, similarity: np.ndarray, groups: np.ndarray, shades: bool) -> Matrix:
    """Bands along the top and the left mark the groups, in their colours or in alternating `shades`."""
    from matplotlib import colormaps

    order, (low, high) = np.argsort(groups, kind="stable"), np.percentile(similarity, [1, 99])
    heat = colormaps["viridis"]((similarity[np.ix_(order, order)] - low) / max(high - low, 1e-3), bytes=True)
    choices = ("#5b616b", "#b9bec6") * CLUSTERS if shades else PALETTE
    bands = np.array([[*bytes.fromhex(choices[group][1:]), 255] for group in groups[order]], np.uint8)
    edge = max(len(order) // 25, 1)
    gap = edge + (edge + 2) // 4
    picture = np.zeros((gap + len(order), gap + len(order), 4), np.uint8)
    picture[gap:, gap:], picture[:edge, gap:], picture[gap:, :edge] = heat, bands, bands[:, None]
    return Matrix(title, data_uri(Image.fromarray(picture)), float(low), float(high))


def _map(title: str, vectors: np.ndarray, colours: np.ndarray, seed: int) -> Chart:
    from sklearn.manifold import TSNE

    places = TSNE(perplexity=min(30, len(vectors) / 4), max_iter=500, random_state=seed).fit_transform(vectors)
    places = 0.03 + 0.94 * (places - places.min(0)) / np.maximum(np.ptp(places, axis=0), 1e-9)
    chart = Chart(f"t-SNE of the {title.lower()}", None)
    for colour in np.unique(colours)[::-1]:
        x, y = places[colours == colour].T
        chart.add(int(colour), x, y, line=False, dots=True)
    return chart


def _distinct(vectors: np.ndarray) -> int:
    return len(np.unique(vectors.round(4), axis=0))


def data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
