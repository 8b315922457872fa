"""Dice and volumes for each scan and class, on the scan's original grid."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.cache.workers import file_rows
from ctvlp.data.dataset.rows import Row, image_of, name_of
from ctvlp.data.manifest.segmentation_labels import HOW_TO_NAME, has_segmentation, labels_in, placeholder, words_of
from ctvlp.errors import ManifestError, warn
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.evaluator import Evaluator
from ctvlp.evaluation.metrics.functional import dice
from ctvlp.inference.engine import Engine, Result
from ctvlp.inference.journal import Journal
from ctvlp.tasks.segmentation.pipeline import Segmenter, mask_on, millilitres, read_full_fov
from ctvlp.volumes import CTVolumeProcessor, Volume, load_mask
from ctvlp.volumes.spatial.full_fov import FullFovScan

COLUMNS = ["row", "label", "dice", "true_ml", "predicted_ml"]


class SegmenterEvaluator(Evaluator):
    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        if "segmentation" in cohort.rows.column_names and any(cohort.rows["segmentation"][:]):
            return None
        return "no masks", "Add a `segmentation` column with the path of each scan's label map."

    @classmethod
    def rows_read(cls, cohort: Cohort) -> Sequence[int]:
        return [index for index, row in enumerate(file_rows(cohort.rows)) if has_segmentation(row)]

    @classmethod
    def reader(cls, processor: Any) -> Callable[[Row], FullFovScan]:
        return partial(_read_with_mask, processor.feature_extractor)

    def predict(self) -> None:
        segmenter = Segmenter(self.model, self.processor, self.options.batch_size)
        self.predictions.masks = segmentation_table(segmenter, self.cohort.rows, self.stages, self.journal())
        self.predictions.grid = None  # its grid is one window, not the scan


def _read_with_mask(grid: CTVolumeProcessor, row: Row) -> FullFovScan:
    """Nothing is kept, since masks are compared on the scan's original grid, which no cache holds."""
    scan = read_full_fov(grid, row)
    _true_mask(row, mask_on(scan, np.broadcast_to(np.uint8(0), scan.source_shape)), labels_in(row) or None)
    return scan


def _true_mask(row: Row, like: Volume, names: Mapping[int, str] | None) -> Volume:
    mask = image_of(row, "segmentation")
    assert mask is not None
    return load_mask(mask, like, names=names)


def segmentation_table(
    segmenter: Segmenter, rows: Dataset, stages: Stages = unwatched, journal: Journal | None = None
) -> pd.DataFrame:
    """A line for each row that has a `segmentation` and each class, by name. Several processes share the rows out.

    Every row is measured, as with `evaluate --force`. Plain `evaluate` first leaves out the scans that are unfit.
    """
    labels = segmenter.labels
    matches = {i: _true_ids(labels, row) for i, row in enumerate(file_rows(rows)) if has_segmentation(row)}
    if not matches:
        remedy = "Add a `segmentation` column with the path of each scan's label map, or choose another --split."
        raise ManifestError("no row has a mask to score a segmenter against", remedy)
    if len(matches) < len(rows):
        warn(f"{len(rows) - len(matches)} of {len(rows)} rows have no segmentation, and are not scored.")
    if lacking := [name for label, name in labels.items() if not all(label in ids for ids in matches.values())]:
        warn(f"Not scored on rows whose segmentation_labels do not name them: {', '.join(lacking)}.")

    def compare(row: Row, result: Result) -> None:
        predicted, result.value = result.value, []
        truth = _true_mask(row, predicted, labels_in(row) or labels)
        for label, true_id in _true_ids(labels, row).items():
            volumes = *millilitres(truth, [true_id]), *millilitres(predicted, [label])
            result.value.append([labels[label], dice(truth.array == true_id, predicted.array == label), *volumes])

    def run(scans: Sequence[FullFovScan]) -> list[Volume]:
        return list(map(segmenter.segment, scans))

    model, processor = segmenter.model, segmenter.processor
    read = partial(read_full_fov, processor.feature_extractor)
    with stages("Segmenting scans") as progress:
        engine = Engine(model, processor, read, run, force=True, batch_size=1, finish=compare, journal=journal)
        results = engine.gather(rows.select(list(matches)), progress)
    lines = []
    for index, result in zip(matches, results, strict=True):
        if result.error or result.is_unfit:
            result.warn_or_raise(rows[index])
        lines += [[index, *line] for line in result.value]
    return pd.DataFrame(lines, columns=COLUMNS)


def _true_ids(labels: Mapping[int, str], row: Row) -> dict[int, int]:
    """For each of the model's labels, its id in the row's mask. Where both have names, those decide."""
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
