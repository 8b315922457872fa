"""Scores for findings named in words."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ctvlp.errors import InputError
from ctvlp.inference.embedding import Embedder
from ctvlp.models.contrastive.statements import fill, prompt_pair

BURDEN_PROMPTS = (("Severe {}.", "Mild {}."), ("Large {}.", "Small {}."), ("Extensive {}.", "Minimal {}."))
_REMEMBERED = 64


class ZeroShotScorer:
    """Compares scans with a "present" and an "absent" sentence for each label, encoding those only once."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._directions: dict[tuple[object, ...], Tensor] = {}

    def labels(self, given: str | Sequence[str] | None) -> list[str]:
        """The labels to score: those given, or else the model's own findings."""
        labels = (
            [given] if isinstance(given, str) else self.embedder.processor.settings.findings if given is None else given
        )
        labels = list(dict.fromkeys(labels))
        if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
            raise InputError(f"cannot be {labels!r}", "Name one or more findings in words.", source="candidate_labels")
        return labels

    def logits(self, image_embeds: Tensor, labels: Sequence[str], prompts: Sequence[str] | None = None) -> Tensor:
        """(scans, labels): the log-odds of "present" against "absent", in float64 so that sure scores do not tie."""
        pair = prompt_pair(self.embedder.processor.settings.prompts if prompts is None else prompts)
        return self.embedder.model.scale.item() * image_embeds.double() @ self._direction(labels, pair).T

    def scores(
        self, image_embeds: Tensor, labels: Sequence[str], prompts: Sequence[str] | None = None, exclusive: bool = False
    ) -> Tensor:
        logits = self.logits(image_embeds, labels, prompts)
        return logits.softmax(-1) if exclusive else logits.sigmoid()

    def burdens(self, image_embeds: Tensor, labels: Sequence[str]) -> Tensor:
        """(scans, labels) in 0…1: how much of each finding a scan has, if it has any. Only the order has meaning."""
        model, burdens = self.embedder.model, self.prompted_burdens(image_embeds, labels)
        with model.evaluating():
            for column, label in enumerate(labels):
                if (graded := model.grade(image_embeds.to(model.device), label)) is not None:
                    burdens[:, column] = graded.cpu()
        return burdens

    def prompted_burdens(self, image_embeds: Tensor, labels: Sequence[str]) -> Tensor:
        return torch.stack([self.logits(image_embeds, labels, pair) for pair in BURDEN_PROMPTS]).mean(0).sigmoid()

    def _direction(self, labels: Sequence[str], pair: tuple[str, str]) -> Tensor:
        # The text projection moves whenever the model trains, so its sum tells when remembered prompts are stale.
        key = (*labels, pair, self.embedder.model.text_projection.weight.sum(dtype=torch.float32).item())
        if key not in self._directions:
            if len(self._directions) == _REMEMBERED:
                self._directions.clear()
            sentences = [fill(template, label) for template in pair for label in labels]
            present, absent = self.embedder.texts(sentences).double().chunk(2)
            self._directions[key] = present - absent
        return self._directions[key]
