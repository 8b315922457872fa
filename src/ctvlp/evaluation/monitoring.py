"""Metrics during training, as `Trainer`'s `compute_metrics`."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.special import expit, softmax

from ctvlp.data import finding_names
from ctvlp.data.dataset.collator import stable_id
from ctvlp.errors import ManifestError, ModelError
from ctvlp.evaluation.metrics.classification import METRICS
from ctvlp.evaluation.metrics.functional import auroc, classification_metrics, macro
from ctvlp.evaluation.metrics.ranking import has_both_classes
from ctvlp.inference import Embedder, ZeroShotScorer
from ctvlp.inference.support import label_support
from ctvlp.labellers import as_labels
from ctvlp.models import ContrastiveModel, ContrastiveProcessor

logger = logging.getLogger(__name__)

ZERO_SHOT_AUROC = "zero_shot_auroc"


class ZeroShotMetrics:
    """`compute_metrics` for any method: macro zero-shot AUROC on `rows`, from the embeddings that evaluation makes.

    The trainer's `label_names` must be ``["study_ids"]``, which `watch_zero_shot` sets. The truth is the rows'
    finding columns, or without any, what their reports say of the model's findings. `named_auroc`, `described_auroc`
    and `unseen_auroc` split the figure by what training said of each finding.

    Args:
        model: The model that is being trained.
        processor: Its processor.
        rows: The rows that the trainer evaluates.

    Example:
        ```python
        trainer.compute_metrics = ZeroShotMetrics(model, processor, studies["validation"])
        trainer.label_names = ["study_ids"]
        ```
    """

    def __init__(self, model: ContrastiveModel, processor: ContrastiveProcessor, rows: Dataset) -> None:
        self.embedder = Embedder(model, processor)
        self.studies = [stable_id(study) for study in rows["study"][:]]
        truth = {name: np.array(rows[name][:]) for name in finding_names(rows)}
        if not truth and processor.settings.findings:
            logger.info("The validation rows have no finding columns, so zero-shot AUROC is against their reports.")
            labels = as_labels(processor.assertions(rows["report"][:]), processor.settings.unmentioned_is_absent)
            truth = dict(zip(processor.settings.findings, np.array(labels).T, strict=True))
        self.truth = {name: values for name, values in truth.items() if has_both_classes(values)}

    def __call__(self, prediction: Any) -> dict[str, float]:
        waiting: dict[int, deque[int]] = defaultdict(deque)
        for row, study in enumerate(self.studies):
            waiting[study].append(row)
        try:  # by id, since a scan may have been skipped, or have stood in for a skipped one
            queues = map(waiting.__getitem__, prediction.label_ids.tolist())
            given = [queue.popleft() if len(queue) > 1 else queue[0] for queue in queues]
        except (IndexError, TypeError, AttributeError):
            remedy = 'Build ZeroShotMetrics from the rows that are evaluated, and set label_names=["study_ids"].'
            raise ModelError("the predictions are not those of its rows", remedy) from None
        rows, firsts = np.unique(given, return_index=True)
        image_embeds = prediction.predictions[-1][firsts]
        scores = image_embeds @ ZeroShotScorer(self.embedder).directions(list(self.truth)).numpy().T
        each = {name: auroc(truth[rows], scores[:, column]) for column, (name, truth) in enumerate(self.truth.items())}
        support = label_support(self.embedder.model.config, self.embedder.processor, list(each))
        figures = {ZERO_SHOT_AUROC: macro(each.values())}
        for kind in [kind for kind in dict.fromkeys(support.values()) if kind != "unknown"]:
            figures[f"{kind}_auroc"] = macro(each[name] for name in each if support[name] == kind)
        return {name: value for name, value in figures.items() if value is not None}


def watch_zero_shot(trainer: Any) -> None:
    """Make a `Trainer` log `eval_zero_shot_auroc` whenever it evaluates, if its `eval_dataset` allows that.

    With ``metric_for_best_model="zero_shot_auroc"`` and ``load_best_model_at_end``, it then keeps the best checkpoint.

    Args:
        trainer: Any `Trainer` of a contrastive model, with its processor as `processing_class`.

    Example:
        ```python
        watch_zero_shot(trainer)
        trainer.evaluate()["eval_zero_shot_auroc"]
        ```
    """
    rows = trainer.eval_dataset
    metrics = ZeroShotMetrics(trainer.model, trainer.processing_class, rows) if rows else None
    if metrics and metrics.truth:
        # Trainer computes metrics only for batches with labels, so the ids stand in for them.
        trainer.compute_metrics, trainer.label_names = metrics, ["study_ids"]
    elif (trainer.args.metric_for_best_model or "").endswith(ZERO_SHOT_AUROC):
        remedy = "Add validation rows with and without a finding, or set metric_for_best_model to `loss`."
        raise ManifestError("zero-shot AUROC is undefined on the validation split", remedy)


@dataclass
class ClassificationMetrics:
    """`compute_metrics` for a model whose logits stand for `names`: each macro metric, at a threshold of 0.5.

    Args:
        names: One for each column of the (scans, labels) logits.
        exclusive: The labels are classes.

    Example:
        ```python
        Trainer(model, args, collator, compute_metrics=ClassificationMetrics(model.config.labels))
        ```
    """

    names: Sequence[str]
    exclusive: bool = False

    def __call__(self, prediction: Any) -> dict[str, float]:
        given = prediction.predictions
        logits = np.asarray(given[0] if isinstance(given, tuple) else given, dtype=np.float64)
        scores = softmax(logits, axis=1) if self.exclusive else expit(logits)
        found = classification_metrics(prediction.label_ids, scores, self.names, exclusive=self.exclusive)["macro"]
        return {name: found[name] for name in METRICS if found[name] is not None}
