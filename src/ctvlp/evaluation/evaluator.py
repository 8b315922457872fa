"""Running a model over a cohort. Every process of a launch does this, and each scan is encoded once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages
from ctvlp.errors import ManifestError
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.seen_patients import read_record
from ctvlp.inference import load_model, load_processor
from ctvlp.inference.scans import map_scans
from ctvlp.inference.task import task_of
from ctvlp.volumes import Resampled

HELD_OUT_PROMPTS = (
    ("The scan demonstrates {}.", "The scan is free of {}."),
    ("Evidence of {}.", "No evidence of {}."),
    ("Positive for {}.", "Negative for {}."),
    ("{} is confirmed.", "{} has been ruled out."),
)
"""Wordings that the statement loss never trains on."""
_ROUNDING = 1e-5


@dataclass
class Evaluator:
    """A task's part in `evaluate`: it runs `model` on `cohort.rows`, and puts the results into `predictions`.

    Example:
        >>> class AgeEvaluator(Evaluator):
        ...     def predict(self):
        ...         errors = abs(np.array(self.map_scans(estimate)) - np.array(self.cohort.rows["age"][:]))
        ...         self.predictions.per_scan["Absolute error"] = errors
    """

    predictions: Predictions
    model: Any
    processor: Any
    cohort: Cohort
    options: Options
    stages: Stages

    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        """What the cohort lacks to measure such a model against ("no masks") and the remedy, or None."""
        return None

    def predict(self) -> None:
        """Fill in `predictions`. Every process of a launch calls this."""
        raise NotImplementedError

    def map_scans(self, run: Callable[[Sequence[Resampled]], Iterable[Any]], rows: Dataset | None = None) -> list[Any]:
        """What `run` gives for each row, from batches of scans. By default the rows are the cohort's."""
        return map_scans(run, self.cohort.rows if rows is None else rows, self.model, self.processor, self.stages)


def require_truth(source: StrPath, config: Any, cohort: Cohort) -> None:
    """Refuse a cohort that lacks what this kind of model is measured against, before any scan is read."""
    if missing := task_of(config).load("evaluator").missing_truth(config, cohort, source):
        cause = f"the split {cohort.split!r} has {missing[0]} to measure {source} against"
        raise ManifestError(cause, missing[1], source=cohort.source)


def run_model(name: str, source: StrPath, cohort: Cohort, options: Options, device: Any, stages: Stages) -> Predictions:
    model, processor = load_model(source).to(device), load_processor(source)
    predictions = Predictions(name, model.config.recipe or "zero-shot", processor.feature_extractor)
    _check_overlap(predictions, source, cohort)
    task_of(model.config).load("evaluator")(predictions, model, processor, cohort, options, stages).predict()
    return predictions


def _check_overlap(predictions: Predictions, source: StrPath, cohort: Cohort) -> None:
    record = read_record(source)
    seen = predictions.facts["patients_seen_in_training"] = record and record.patients_among(cohort.rows)
    if seen:
        predictions.warn(
            f"{predictions.name} was trained on {seen:,} of these {cohort.table['patient'].nunique():,} patients, "
            "going by their ids and files. Its figures overstate how it does on new patients."
        )
    elif not record or not record.is_complete:
        whom = f"the model that {predictions.name} started from" if record else predictions.name
        predictions.notes.append(
            f"There is no record of the training patients of {whom}, so an overlap goes unnoticed."
        )


def steady(values: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """A column that differs between scans only by rounding is constant, and must not rank them."""
    with np.errstate(invalid="ignore"):
        return np.where(np.ptp(log_odds, axis=0) <= _ROUNDING, values[0], values)
