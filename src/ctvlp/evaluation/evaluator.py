"""Running a model over a cohort. Every process of a launch does this, and each scan is encoded once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from datasets import Dataset
from scipy.special import expit, logit
from torch import Tensor

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages
from ctvlp.data import VolumeCache
from ctvlp.data.dataset.rows import Row
from ctvlp.evaluation.cohort import EVERY_SPLIT, Cohort
from ctvlp.evaluation.evidence import erasure_table, side_table
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions, Thresholds, highest, sources_of
from ctvlp.inference.engine import Engine, Result, batch_size_for, map_scans
from ctvlp.inference.identity import model_digest
from ctvlp.inference.journal import Journal
from ctvlp.volumes import Resampled

PUBLISHED_PROMPTS = ("{} is present.", "{} is not present.")
HELD_OUT_PROMPTS = (
    ("The scan demonstrates {}.", "The scan is free of {}."),
    ("Evidence of {}.", "No evidence of {}."),
    ("Positive for {}.", "Negative for {}."),
    ("{} is confirmed.", "{} has been ruled out."),
)
"""Wordings that the statement loss never trains on."""
_ROUNDING = 1e-5
Embed = Callable[[list[Resampled]], Tensor]


@dataclass
class Evaluator:
    """A task's part in `evaluate`: it runs `model` on `cohort.rows`, and puts the results into `predictions`.

    Args:
        predictions: Where the results go.
        model, processor: What is evaluated.
        cohort: The studies and their truth.
        options: The keywords of `evaluate`.
        stages: Opens a progress callback for each stage.
        unfinished: The folder for results so far, from which a run that was killed goes on.
        cache: Reads the scans for erasure. By default, on the processor's grid.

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
    unfinished: Path | None = None
    cache: Any = None

    default_batch_size: ClassVar[int | None] = None
    """If None, it follows from the size of the grid."""
    _passes = 0

    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        """The ground truth that the cohort lacks for this model, such as "no masks", and the remedy. Or None."""
        return None

    @classmethod
    def rows_read(cls, cohort: Cohort) -> Sequence[int]:
        """The rows of `cohort.with_validation` whose scans `predict` needs. Those that are unfit are left out first."""
        return range(len(cohort.rows))

    @classmethod
    def reader(cls, processor: Any) -> Callable[[Row], Resampled]:
        """A picklable function that reads every file of a row that `predict` needs, and returns the scan."""
        return partial(VolumeCache(processor.feature_extractor).read, store=True)

    def predict(self) -> None:
        """Fill in `predictions`. Every process of a launch calls this."""
        raise NotImplementedError

    def map_scans(self, run: Callable[[Sequence[Resampled]], Iterable[Any]], rows: Dataset | None = None) -> list[Any]:
        """What `run` gives for each row, from batches of scans. By default the rows are the cohort's.

        Results made of tensors and JSON's types are kept until the evaluation ends, so that it can resume.
        """
        rows, size = self.cohort.rows if rows is None else rows, self.options.batch_size or self.default_batch_size
        return map_scans(run, rows, self.model, self.processor, self.stages, size, self.journal())

    def erase(self, labels: Sequence[str], log_odds: Callable[[list[Resampled]], Any]) -> None:
        """Measure erasure, if the rows have masks. `log_odds` gives (scans, labels) for a batch of scans."""
        cohort, options = self.cohort, self.options
        sources = {name: parts for name, parts in sources_of(cohort, labels).items() if name in cohort.findings}

        def score(scans: list[Resampled]) -> np.ndarray:
            return highest(pd.DataFrame(np.asarray(log_odds(scans)), columns=list(labels)), sources)

        cache = self.cache or VolumeCache(self.processor.feature_extractor)
        settings: dict[str, Any] = {"limit": options.erase, "seed": options.seed, "stages": self.stages}
        settings |= {"batch_size": options.batch_size or batch_size_for(self.processor), "journal": self.journal()}
        table = erasure_table(score, cohort.rows, list(sources), cache, **settings)
        self.predictions.erasures = table if len(table) else None
        self.predictions.notes += table.attrs.values()

    def add_zero_shot(
        self, embeds: Tensor, embed: Embed, logits: Callable[..., Tensor], saved: Thresholds | None = None
    ) -> None:
        """Score the findings and classes by prompts, and measure erasure and side accuracy.

        `embeds` are of `cohort.with_validation`, `logits` is as `ZeroShotScorer`'s, and `saved` are the thresholds.
        """
        predictions, cohort, prompts = self.predictions, self.cohort, self.options.prompts
        if labels := cohort.scored_labels:
            values = score_table(logits(embeds, labels, prompts), labels)
            predictions.add_findings("zero_shot", cohort, values, are_logits=True, saved=saved)
            published = score_table(logits(embeds, labels, PUBLISHED_PROMPTS), labels)[: len(cohort.rows)]
            for task, scored in predictions.published.items():  # CT-CLIP's protocol fixes the prompts
                order = highest(published, {name: cohort.labels[name] for name in scored.names})
                predictions.published[task] = replace(scored, scores=expit(order), order=order)
            self.erase(labels, lambda scans: logits(embed(scans), labels, prompts))
        if names := cohort.classes:
            predictions.add_classes("zero_shot", cohort, score_table(logits(embeds, names, prompts), names), True)
        predictions.sides = side_table(logits, embeds, cohort, self.stages)

    def add_vectors(self, embeds: Tensor, embed: Embed) -> None:
        """If readouts are asked for, keep the `embeds` of `cohort.with_validation`, and `embed` the training scans."""

        def pooled(embeds: Tensor) -> Tensor:  # a scan of several vectors is read out from their mean
            return embeds.reshape(len(embeds), -1, embeds.shape[-1]).mean(1)

        if self.options.readouts:
            rows, options = self.cohort.require_training(self.predictions.name), self.options
            parts = self.model, self.processor, self.reader(self.processor), lambda scans: pooled(embed(scans))
            engine = Engine(*parts, options.force, options.batch_size, journal=self.journal())
            with self.stages("Encoding training scans") as progress:
                results = engine.gather(rows, progress)
            self.predictions.vectors = pooled(embeds).numpy()
            self.predictions.training_vectors = training_vectors(results, embeds.shape[-1])

    def note_saved_thresholds(self) -> None:
        """Say so if the scans that the model's thresholds were fitted on may be among the evaluated ones."""
        if self.cohort.split in ("validation", EVERY_SPLIT):
            note = f"The thresholds of {self.predictions.name} were fitted on its validation scans, which may be these."
            self.predictions.notes.append(note)

    def journal(self) -> Journal | None:
        """The journal of the next pass over the scans, or None if the run cannot resume."""
        if self.unfinished is None:
            return None
        self._passes += 1
        settings = self.cohort.labels, self.options.prompts, self.options.seed, self._passes
        return Journal(self.unfinished, model_digest(self.model, self.processor), settings)


def training_vectors(results: Sequence[Result], size: int) -> np.ndarray:
    """(rows, size), with NaN for a scan that has no result."""
    return np.stack([np.full(size, np.nan, np.float32) if one.error else one.value.numpy() for one in results])


def score_table(scores: Tensor, labels: Sequence[str], are_logits: bool = True) -> pd.DataFrame:
    """A column for each label. One that differs between scans only by rounding is constant, and must not rank them."""
    values = scores.numpy()
    with np.errstate(invalid="ignore"):
        is_constant = np.ptp(values if are_logits else logit(values), axis=0) <= _ROUNDING
    return pd.DataFrame(np.where(is_constant, values[0], values), columns=list(labels))
