from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from ctvlp.inference import ZeroShotScorer
from ctvlp.inference.embedding import Embedder, require_text
from ctvlp.inference.pipeline import ScanPipeline, best_first
from ctvlp.inference.target import LogOdds, Target
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.losses.contrastive import unit
from ctvlp.volumes import Resampled


class CTZeroShotPipeline(ScanPipeline):
    """``[{"label": ..., "score": ...}]`` for each scan, best first.

    Args:
        candidate_labels: Findings in words. By default, the model's own.
        prompts: The "present" and the "absent" sentence, with {} for the label. By default, the model's own.
            A list of such pairs averages their log-odds, and "ensemble" stands for the statement loss's 24.
        exclusive: The labels are classes, and their scores sum to 1. Otherwise each is independent of the others.
        burden: Add ``"burden"``, which orders scans that have the finding by how much of it they have.

    Example:
        ```python
        classify = pipeline("ct-zero-shot", model="ctvlp-demo/model")
        classify("scan.nii.gz", candidate_labels=["Emphysema", "Lung nodule"])
        ```
    """

    options = ("candidate_labels", "prompts", "exclusive", "burden")

    def __call__(self, inputs: Any, candidate_labels: str | Sequence[str] | None = None, **kwargs: Any) -> Any:
        if candidate_labels is not None:
            kwargs["candidate_labels"] = self.scorer.labels(candidate_labels)
        return super().__call__(inputs, **kwargs)

    @property
    def scorer(self) -> ZeroShotScorer:
        self._scorer.embedder = self.embedder  # the model or the processor may have been replaced
        return self._scorer

    @cached_property
    def _scorer(self) -> ZeroShotScorer:
        return ZeroShotScorer(self.embedder)

    def _forward(
        self,
        scans: Sequence[Resampled],
        candidate_labels: Sequence[str] | None = None,
        prompts: Prompts | None = None,
        exclusive: bool = False,
        burden: bool = False,
    ) -> list[list[dict[str, Any]]]:
        labels, embeds = self.scorer.labels(candidate_labels), self.embedder.scans(scans)
        columns = {"score": self.scorer.scores(embeds, labels, prompts, exclusive)}
        if burden:
            columns["burden"] = self.scorer.burdens(embeds, labels)
        return best_first(labels, columns)


class ZeroShotTarget(Target):
    def label(self, label: str, prompts: Prompts | None) -> str:
        return require_text(label)

    def log_odds(self, label: str, prompts: Prompts | None) -> LogOdds:
        model = self.model
        with torch.inference_mode(False):
            scorer = ZeroShotScorer(Embedder(model, self.processor))
            scorer.check([label])
            direction = scorer.directions([label], prompts)[0]
            direction = model.scale.item() * direction.float().to(model.device)
        return lambda pixels: unit(model.get_image_features(pixels, return_dict=True).pooler_output) @ direction
