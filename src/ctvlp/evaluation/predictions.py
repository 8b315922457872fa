"""What a model or a file of predictions says about a cohort, ready to be measured."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from ctvlp.core.files import StrPath
from ctvlp.data.manifest.columns import class_key, column_key
from ctvlp.errors import ManifestError, warn
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.metrics.bootstrap import Key
from ctvlp.evaluation.metrics.classification import DEFAULT_THRESHOLD, Scored
from ctvlp.evaluation.metrics.ranking import best_f1_threshold
from ctvlp.evaluation.metrics.retrieval import Vectors
from ctvlp.evaluation.text import TextScores
from ctvlp.volumes import CTVolumeProcessor

CLASSES_SUFFIX = "_classes"
OTHER_LABELS = "other_labels"
"""The task of the columns of 1s and 0s that are not findings."""

Sources = dict[str, list[str]]
"""For each finding, the labels whose highest score stands for it."""
Thresholds = Mapping[str, float]
Spelling = Callable[[str], str]


@dataclass
class Predictions:
    """One model's predictions on a cohort, or those that a file holds. An `Evaluator` fills in the fields that apply.

    Attributes:
        name: The model's, as the tables show it.
        kind: Its task's recipe, or "zero-shot".
        per_scan: By name, a value for each of the cohort's rows, or NaN. Their means go under `means` in metrics.json.
        scored: Scores of findings or classes, keyed as in metrics.json. `add_findings` and `add_classes` fill it.
        volumes: Unit vectors (rows, dimensions) of the scans, for retrieval; `texts` are those of the reports.
        reports: Generated reports.
        templated: Drafts of the same findings from a template, which are the reports' baseline.
        masks: Dice and volumes, a line for each row and label.
        sides, erasures: From `side_table` and `erasure_table`.
        facts: What metrics.json shows beside the metrics.
    """

    name: str
    kind: str
    grid: CTVolumeProcessor | None = None
    scored: dict[str, Scored] = field(default_factory=dict)
    published: dict[str, Scored] = field(default_factory=dict)
    """The same tasks under CT-CLIP's protocol."""
    volumes: Vectors | None = None
    texts: Vectors | None = None
    """For the cohort's `reported` rows, as `reports` is."""
    encoded_reports: list[str] | None = None
    """What `texts` are the vectors of, if that is not the whole reports."""
    reports: list[str] | None = None
    target_text: Callable[[str], str] | None = None
    references: list[str] = field(default_factory=list)
    report_scores: dict[Key, TextScores] = field(default_factory=dict)
    """Of `reports` against `references`, by their path under `generation` in metrics.json."""
    masks: pd.DataFrame | None = None
    burdens: dict[str, pd.DataFrame] = field(default_factory=dict)
    per_scan: dict[str, np.ndarray] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    templated: list[str] | None = None
    support: dict[str, str] = field(default_factory=dict)
    """For a zero-shot model, how training covered each finding: one of `SUPPORTS`."""
    sides: pd.DataFrame | None = None
    erasures: pd.DataFrame | None = None
    vectors: Vectors | None = None
    """Of `cohort.with_validation`, for the readouts that are fitted on `training_vectors`. NaN where there is none."""
    training_vectors: Vectors | None = None
    readout: str = ""
    lineage: tuple[str, Any] | None = None
    """A digest of its training run's recipe, data and start; and that run's seed."""

    def warn(self, message: str) -> None:
        self.notes.append(message)
        warn(message)

    def add_findings(
        self, task: str, cohort: Cohort, values: pd.DataFrame, are_logits: bool, saved: Thresholds | None = None
    ) -> None:
        """`values` has a column for each of the system's labels, and rows as `cohort.with_validation`.

        The validation rows may be missing or NaN. `saved` are thresholds that came with the system.
        Labels that are not findings go under `OTHER_LABELS`, unless the system scores nothing else.
        """
        sources = sources_of(cohort, values.columns)
        if lacking := [name for name in cohort.findings if name not in sources]:
            self.notes.append(f"{self.name} has no score for {', '.join(lacking)}, so its means leave them out.")
        others = {name: sources.pop(name) for name in cohort.other_labels if name in sources}
        tasks = {task: sources, OTHER_LABELS: others} if sources and others else {task: sources | others}
        for key, part in tasks.items():
            self._add_labels(key, cohort, part, values, are_logits, saved or {})

    def _add_labels(
        self, task: str, cohort: Cohort, sources: Sources, values: pd.DataFrame, are_logits: bool, saved: Thresholds
    ) -> None:
        count = len(cohort.rows)
        order = highest(values, sources)
        scores = expit(order) if are_logits else order
        thresholds, origins = {}, {}
        for (name, parts), validation in zip(sources.items(), scores[count:].T, strict=True):
            truth = np.where(np.isfinite(validation), cohort.validation_truth(name)[: len(validation)], -1)
            choices = {
                "model": saved.get(parts[0]) if len(parts) == 1 else None,
                "validation": best_f1_threshold(truth, validation),
                "default": DEFAULT_THRESHOLD,
            }
            origins[name], thresholds[name] = next((how, cut) for how, cut in choices.items() if cut is not None)
        if unfitted := [name for name, origin in origins.items() if origin == "default"]:
            which = "every finding" if len(unfitted) == len(cohort.labels) else ", ".join(unfitted)
            self.notes.append(
                f"{self.name} answers at a threshold of {DEFAULT_THRESHOLD} for {which}: "
                "there were no separate validation scans of both classes to fit one on."
            )
        scored = Scored(list(sources), cohort.truth(list(sources)), scores[:count], order[:count], False, thresholds)
        self.scored[task], self.published[task] = scored, replace(scored, as_published=True)
        self.facts[task] = {"findings": {name: {"threshold_from": origin} for name, origin in origins.items()}}

    def add_vectors(self, vectors: Vectors, cohort: Cohort) -> None:
        self.vectors, self.volumes = vectors, vectors[: len(cohort.rows)]

    def add_classes(self, task: str, cohort: Cohort, values: pd.DataFrame, are_logits: bool) -> None:
        """`values` has a column for each of the system's classes. Beside findings, the task takes a suffix."""
        given = values.to_numpy(np.float64)[: len(cohort.rows)]
        spelled = {class_key(name): name for name in cohort.classes if name not in values}  # as in the manifest
        columns = [spelled.get(class_key(name), name) for name in values]
        scores = pd.DataFrame(softmax(given, axis=1) if are_logits else given, columns=columns)
        if lacking := [name for name in cohort.classes if name not in scores and (cohort.table["class"] == name).any()]:
            self.warn(f"{self.name} never answers {', '.join(lacking)}, so those scans count as errors.")
        names = [*scores.columns, *lacking]
        filled = scores.reindex(columns=names, fill_value=0.0).to_numpy(np.float64)
        key = task + CLASSES_SUFFIX if task in self.scored else task
        self.scored[key] = Scored(names, cohort.class_truth(names), filled, exclusive=True)


def find_column(columns: Iterable[str], name: str, source: StrPath | None, key: Spelling = column_key) -> str | None:
    """The column that is spelled like `name`, if any. Two of them are refused."""
    found = [column for column in columns if key(column) == key(name)]
    if len(found) > 1:
        cause = f"has both {found[0]!r} and {found[1]!r}, which are one name"
        raise ManifestError(cause, "Remove or rename one of them.", source=source)
    return found[0] if found else None


def sources_of(cohort: Cohort, labels: Iterable[str], source: StrPath | None = None) -> Sources:
    """For each of the cohort's findings that a system can score: those of its `labels` that stand for it."""
    labels, sources = list(labels), {}
    for name, parts in cohort.labels.items():
        for wanted in (parts, [name]):
            if len(found := [one for label in wanted if (one := find_column(labels, label, source))]) == len(wanted):
                sources[name] = found
                break
    return sources


def highest(values: pd.DataFrame, sources: Sources) -> np.ndarray:
    columns = dict(zip(values.columns, values.to_numpy(np.float64).T, strict=True))
    return np.stack([np.max([columns[label] for label in parts], axis=0) for parts in sources.values()], axis=1)
