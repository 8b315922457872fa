"""Running a trained classifier: its scores, its pipeline, and the features that a probe trains on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import StackDataset

from ctvlp.core.arguments import checked_threshold
from ctvlp.core.progress import Progress, Stages, unwatched
from ctvlp.data.dataset.collator import StudyCollator
from ctvlp.data.manifest.columns import class_key
from ctvlp.errors import InputError, ModelError
from ctvlp.inference.engine import batch_size_for, map_scans, pixel_values_of, require_finite
from ctvlp.inference.pipeline import Labels, ScanPipeline, as_list, best_first
from ctvlp.inference.placement import map_sharded
from ctvlp.inference.task import LogOdds, Target
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.loading import require_kind
from ctvlp.tasks.classification.calibration import calibrate, calibrated_scores
from ctvlp.tasks.classification.modeling_classifier import CTClassifierModel
from ctvlp.tasks.classification.processing_classifier import CTClassifierProcessor
from ctvlp.volumes import Resampled

if TYPE_CHECKING:
    from datasets import Dataset


USE_ZERO_SHOT = "For zero-shot scores, use the model that it was built on: ctvlp classify PRETRAINED_MODEL SCAN"


@dataclass
class Classifier:
    """Scores scans with a trained classifier, and calibrates it.

    Results have the shape (scans, labels), and are on the CPU wherever the model is.

    Args:
        model: The classifier.
        processor: Its processor.

    Example:
        >>> classifier = Classifier(model, processor)
        >>> classifier.calibrate(studies["validation"])
        >>> classifier.scores([processor.feature_extractor.resample("scan.nii.gz")])
    """

    model: CTClassifierModel
    processor: CTClassifierProcessor

    def __post_init__(self) -> None:
        require_kind(self.model.config, CTClassifierModel)

    @property
    def labels(self) -> list[str]:
        return list(self.model.config.labels)

    @property
    def exclusive(self) -> bool:
        return bool(self.model.config.exclusive)

    @property
    def thresholds(self) -> dict[str, float]:
        """The score from which a finding counts as present, for those that have a fitted one."""
        self.model.update_config()
        return dict(self.model.config.thresholds)

    def logits(self, scans: Sequence[Resampled]) -> Tensor:
        with self.model.evaluating():
            logits = self.model(pixel_values_of(scans, self.model, self.processor), return_dict=True).logits
        return require_finite(logits.cpu(), self.model)

    def scores(self, scans: Sequence[Resampled]) -> Tensor:
        """Calibrated probabilities, in float64 so that sure scores do not tie."""
        return calibrated_scores(self.model.config, self.logits(scans))

    def decisions(self, scores: Tensor, default: float | None = None) -> Tensor:
        """Whether each class is its scan's likeliest, or each finding reaches its threshold, or else `default`."""
        if self.exclusive:
            return scores.argmax(1, keepdim=True) == torch.arange(len(self.labels))
        thresholds = [self.thresholds.get(name, default) for name in self.labels]
        if None in thresholds:
            cause = f"no threshold was fitted for {self.labels[thresholds.index(None)]!r}"
            raise ModelError(cause, "Call `calibrate` on scans with and without it, or pass default=0.5.")
        return scores >= scores.new_tensor(thresholds)

    def calibrate(self, rows: Dataset, stages: Stages = unwatched) -> None:
        """Fit calibration and thresholds on rows that the model was not trained on. They go into its config."""
        reader = CTClassifierProcessor(self.processor.feature_extractor, labels=self.labels, exclusive=self.exclusive)
        targets = reader.targets(rows)
        logits = torch.stack(map_scans(self.logits, rows, self.model, self.processor, stages))
        self.model.update_config()
        calibrate(self.model.config, logits.numpy(), targets.numpy())

    def features(self, rows: Dataset, progress: Progress = lambda _done, _total: None) -> StackDataset[Any]:
        """Each row's image vector, without augmentation, and its labels: what a probe trains on, with no collator."""
        collator = StudyCollator(self.processor)

        def encode(indices: Sequence[int]) -> list[dict[str, Tensor]]:
            batch = collator([{**rows[index], "split": "validation"} for index in indices])
            with self.model.evaluating():
                batch["image_embeds"] = self.model.embed(batch.pop("pixel_values").to(self.model.device)).cpu()
            columns = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
            return [{name: value[row].clone() for name, value in columns.items()} for row in range(len(indices))]

        encoded = map_sharded(encode, len(rows), batch_size_for(self.processor), progress)
        stacked: dict[str, Any] = {name: torch.stack([row[name] for row in encoded]) for name in encoded[0]}
        return StackDataset(**stacked)


def find_label(label: str, known: Sequence[str]) -> str:
    """The classifier's spelling of a label. One that it lacks is refused."""
    found = label if label in known else {class_key(name): name for name in known}.get(class_key(label))
    if found is None:
        raise ModelError(f"the classifier has no label {label!r}", f"It has {', '.join(known)}. {USE_ZERO_SHOT}")
    return found


class ClassifierTarget(Target):
    def label(self, label: str, prompts: Prompts | None) -> str:
        if prompts is not None:
            raise InputError("a trained classifier uses no prompts", "Leave them out.")
        return find_label(label, self.model.config.labels)

    def log_odds(self, label: str, prompts: Prompts | None) -> LogOdds:
        config = self.model.config
        index = config.labels.index(label)
        others = [column for column in range(len(config.labels)) if column != index]

        def of_pixels(pixel_values: Tensor) -> Tensor:
            logits = self.model(pixel_values, return_dict=True).logits
            return logits[:, index] - (logits[:, others].logsumexp(1) if config.exclusive else 0)

        return of_pixels

    def score(self, label: str, log_odds: LogOdds, pixel_values: Tensor) -> float:
        config, logits = self.model.config, self.model(pixel_values, return_dict=True).logits.cpu()
        return calibrated_scores(config, logits)[0, config.labels.index(label)].item()


class CTClassificationPipeline(ScanPipeline):
    """``[{"label": ..., "score": ...}]`` for each scan, best first, from a trained classifier. Scores are calibrated.

    Args:
        candidate_labels: Show only these of the model's labels. Their scores stay as they are.
        decisions: Add ``"present"``: whether a class is the likeliest, or a finding reaches its saved threshold, if it
            has one.
        threshold: Add ``"present"`` to every label: whether its score reaches this.

    Example:
        ```python
        pipeline("ct-classification", model="classifier")("scan.nii.gz", decisions=True)
        ```
    """

    model_class = CTClassifierModel
    options = ("candidate_labels", "decisions", "threshold")

    @property
    def classifier(self) -> Classifier:
        return Classifier(self.model, self.processor)

    def resolve_options(self, options: dict[str, Any], force: bool) -> dict[str, Any]:
        labels, thresholds, likeliest = self.labels(options.get("candidate_labels")), {}, False
        if options.get("threshold") is not None:
            thresholds = dict.fromkeys(labels, checked_threshold(options["threshold"]))
        elif options.get("decisions") and self.classifier.exclusive:
            likeliest = True
        elif options.get("decisions"):
            thresholds = self.classifier.thresholds
        return {"candidate_labels": labels, "thresholds": thresholds, "likeliest": likeliest}

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if unused := kwargs.keys() & {"prompts", "exclusive", "burden"}:
            raise InputError("does not apply to a trained classifier", USE_ZERO_SHOT, source=min(unused))
        return super()._sanitize_parameters(**kwargs)

    def labels(self, given: Labels = None) -> list[str]:
        """The model's spelling of each label that was asked for. By default, all of its labels."""
        known = self.classifier.labels
        return list(dict.fromkeys(find_label(label, known) for label in as_list(given) or known))

    def _forward(
        self,
        scans: Sequence[Resampled],
        candidate_labels: Sequence[str],
        thresholds: Mapping[str, float],
        likeliest: bool,
    ) -> list[list[dict[str, Any]]]:
        columns = {"score": self.classifier.scores(scans)}
        if likeliest:
            columns["present"] = self.classifier.decisions(columns["score"])
        results = best_first(self.classifier.labels, columns, thresholds)
        return [[entry for entry in entries if entry["label"] in candidate_labels] for entries in results]
