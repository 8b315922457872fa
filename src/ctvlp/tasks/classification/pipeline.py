from collections.abc import Mapping, Sequence
from typing import Any

from ctvlp.core.arguments import checked_threshold
from ctvlp.errors import InputError
from ctvlp.inference.pipeline import Labels, ScanPipeline, as_list, best_first
from ctvlp.tasks.classification.modeling_classifier import CTClassifierModel
from ctvlp.tasks.classification.predictor import USE_ZERO_SHOT, Classifier, find_label
from ctvlp.volumes import Resampled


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
