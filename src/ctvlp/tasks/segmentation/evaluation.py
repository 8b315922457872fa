"""Dice and volumes for each scan and class, on the scan's own grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from datasets import Dataset

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import VolumeCache
from ctvlp.data.cache.diagnostics import Diagnostics
from ctvlp.data.cache.filling import CacheReport, Filled, fill_rows
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.cache.workers import file_rows
from ctvlp.data.dataset.rows import Row, image_of, name_of, scan_of
from ctvlp.data.manifest.segmentation_labels import HOW_TO_NAME, has_segmentation, labels_in, placeholder, words_of
from ctvlp.errors import ManifestError, warn
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.evaluator import Evaluator
from ctvlp.evaluation.metrics.functional import dice
from ctvlp.inference.journal import Journal, row_key
from ctvlp.inference.sharding import map_sharded
from ctvlp.tasks.segmentation.predictor import Segmenter, millilitres
from ctvlp.volumes import Volume, load_mask, load_volume

COLUMNS = ["row", "label", "dice", "true_ml", "predicted_ml"]


class SegmenterEvaluator(Evaluator):
    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        if "segmentation" in cohort.rows.column_names and any(cohort.rows["segmentation"][:]):
            return None
        return "no masks", "Add a `segmentation` column with the path of each scan's label map."

    @classmethod
    def read_ahead(cls, processor: Any, rows: Dataset, **options: Any) -> CacheReport:
        return fill_rows(rows, VolumeCache(processor.feature_extractor), _read_pair, **options)

    def predict(self) -> None:
        segmenter = Segmenter(self.model, self.processor, self.options.batch_size)
        self.predictions.masks = segmentation_table(segmenter, self.cohort.rows, self.stages, self.journal())
        self.predictions.grid = None  # its grid is one window, not the scan


def _read_pair(row: Row) -> Filled:
    """Nothing is kept, since masks are compared on the scan's own grid, which no cache holds."""
    if (mask := image_of(row, "segmentation")) is not None:
        load_mask(mask, load_volume(scan_of(row)), names=labels_in(row) or None)
    return Filled(Diagnostics())


def segmentation_table(
    segmenter: Segmenter, rows: Dataset, stages: Stages = unwatched, journal: Journal | None = None
) -> pd.DataFrame:
    """A line for each row that has a `segmentation` and each class, by name. Several processes share the rows out."""
    labels = segmenter.labels
    matches = {i: _true_ids(labels, row) for i, row in enumerate(file_rows(rows)) if has_segmentation(row)}
    if not matches:
        remedy = "Add a `segmentation` column with the path of each scan's label map, or choose another --split."
        raise ManifestError("no row has a mask to score a segmenter against", remedy)
    if len(matches) < len(rows):
        warn(f"{len(rows) - len(matches)} of {len(rows)} rows have no segmentation, and are not scored.")
    if lacking := [name for label, name in labels.items() if not all(label in ids for ids in matches.values())]:
        warn(f"Not scored on rows whose segmentation_labels do not name them: {', '.join(lacking)}.")
    indices = list(matches)

    def score(index: int) -> list[list[Any]]:
        row, ids = rows[index], matches[index]
        predicted, mask = segmenter.segment(scan_of(row)), image_of(row, "segmentation")
        assert mask is not None
        truth = load_mask(mask, predicted, names=labels_in(row) or labels)
        return [[labels[own], *_compared(truth, true, predicted, own)] for own, true in ids.items()]

    def run(places: Sequence[int]) -> list[Any]:
        return [score(indices[place]) for place in places]

    def key_of(place: int) -> str | None:
        row = rows[indices[place]]
        mask = source_of(row, "segmentation")
        return mask and row_key(row, mask, row.get("segmentation_labels"))

    with stages("Segmenting scans") as progress:
        scored = map_sharded(journal.resumed(run, key_of) if journal else run, len(indices), 1, progress)
    lines = [[index, *line] for index, own in zip(indices, scored, strict=True) for line in own]
    return pd.DataFrame(lines, columns=COLUMNS)


def _compared(truth: Volume, true_id: int, predicted: Volume, own_id: int) -> Sequence[float]:
    overlap = dice(truth.array == true_id, predicted.array == own_id)
    return overlap, *millilitres(truth, [true_id]), *millilitres(predicted, [own_id])


def _true_ids(labels: Mapping[int, str], row: Row) -> dict[int, int]:
    """The id that each of the model's has in the row's mask. Where both have names, those decide."""
    if not (named := labels_in(row)):
        return {label: label for label in labels}
    by_name = {words_of(name): label for label, name in named.items()}
    ids = {}
    for label, name in labels.items():
        if name == placeholder(label) or (label in named and words_of(named[label]) == words_of(name)):
            ids[label] = label
        elif words_of(name) in by_name:
            ids[label] = by_name[words_of(name)]
    if not ids:
        cause = f"its mask holds {', '.join(named.values())}, and the model segments {', '.join(labels.values())}"
        raise ManifestError(cause, f"Use the model's names for the same structures. {HOW_TO_NAME}", source=name_of(row))
    return ids
