"""Scores for findings named in words."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import product

import torch
from torch import Tensor

from ctvlp.errors import InputError
from ctvlp.inference.embedding import Embedder
from ctvlp.inference.engine import require_finite
from ctvlp.models.losses.phrasings import PHRASINGS, fill, prompt_pair

BURDEN_PROMPTS = (("Severe {}.", "Mild {}."), ("Large {}.", "Small {}."), ("Extensive {}.", "Minimal {}."))
ENSEMBLE = "ensemble"
_MAX_CACHED_PAIRS = 256
_SCANS_AT_ONCE = 64

Prompts = str | Sequence[str] | Sequence[Sequence[str]] | Mapping[str, Sequence[str]]
"""A "present" and an "absent" sentence; a list of such pairs; a list of sentences under each of those two keys; or
"ensemble" for all the statement loss's wordings."""


def prompt_pairs(prompts: Prompts) -> tuple[tuple[str, str], ...]:
    if prompts == ENSEMBLE:
        return PHRASINGS
    if isinstance(prompts, Mapping) and prompts.keys() == {"present", "absent"}:
        prompts = list(product(prompts["present"], prompts["absent"]))
    is_list = isinstance(prompts, list | tuple) and prompts and all(isinstance(pair, list | tuple) for pair in prompts)
    return tuple(map(prompt_pair, prompts if is_list else [prompts]))  # type: ignore[arg-type]


def written_prompts(texts: Sequence[str]) -> Prompts:
    """From a command line: each text is "PRESENT|ABSENT", or "ensemble"."""
    if stray := [text for text in texts if text != ENSEMBLE and text.count("|") != 1]:
        remedy = f'Give both sentences with a bar between, as in "There is {{}}.|There is no {{}}.", or "{ENSEMBLE}".'
        raise InputError(f"cannot be {stray[0]!r}", remedy, source="--prompts")
    given = (text if text == ENSEMBLE else [part.strip() for part in text.split("|")] for text in texts)
    return [pair for prompts in given for pair in prompt_pairs(prompts)]


class ZeroShotScorer:
    """Compares scans with a "present" and an "absent" sentence for each label.

    Each sentence is encoded once, so make a new scorer after the model's weights have changed.

    Args:
        embedder: The model and processor that encode the sentences.

    Example:
        ```python
        ZeroShotScorer(embedder).scores(embedder.rows(studies["test"]), ["Emphysema"])  # (scans, 1)
        ```
    """

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self._pairs: dict[Hashable, Tensor] = {}

    @torch.no_grad()
    def logits(self, image_embeds: Tensor, labels: Sequence[str], prompts: Prompts | None = None) -> Tensor:
        """(scans, labels): the log-odds of "present" against "absent", in float64 so that sure scores do not tie."""
        log_odds = self.log_odds(labels, prompts)
        logits = torch.cat([log_odds(some.double()) for some in image_embeds.split(_SCANS_AT_ONCE)])
        return require_finite(logits, self.embedder.model)

    def log_odds(self, labels: Sequence[str], prompts: Prompts | None = None) -> Callable[[Tensor], Tensor]:
        """`logits` as a function that gradients flow through. The log-odds of several pairs are averaged."""
        model, texts = self.embedder.model, self._sentences(labels, prompts)
        scale = model.scale.item()

        def of_scans(image_embeds: Tensor) -> Tensor:
            with torch.autocast(model.device.type, enabled=False):
                cosines = model.similarity(image_embeds, texts.flatten(0, 2).to(image_embeds))
            present, absent = cosines.unflatten(1, texts.shape[:3]).mean(1).unbind(1)
            return scale * (present - absent)

        return of_scans

    def directions(self, labels: Sequence[str], prompts: Prompts | None = None) -> Tensor:
        """(labels, dim): "present" minus "absent", averaged over the pairs. A score is linear in a scan along these."""
        self.embedder.model.config.require_shared_space("give a label one direction")
        present, absent = self._sentences(labels, prompts).double().mean(0)
        return present - absent

    def scores(
        self, image_embeds: Tensor, labels: Sequence[str], prompts: Prompts | None = None, exclusive: bool = False
    ) -> Tensor:
        logits = self.logits(image_embeds, labels, prompts)
        return logits.softmax(-1) if exclusive else logits.sigmoid()

    def burdens(self, image_embeds: Tensor, labels: Sequence[str]) -> Tensor:
        """(scans, labels) in 0…1: how much of each finding a scan has, if it has any. Only the order has meaning."""
        model, burdens = self.embedder.model, self.scores(image_embeds, labels, BURDEN_PROMPTS)
        with model.evaluating():
            for column, label in enumerate(labels):
                if (graded := model.grade(image_embeds.to(model.device), label)) is not None:
                    burdens[:, column] = graded.cpu()
        return burdens

    def _sentences(self, labels: Sequence[str], prompts: Prompts | None) -> Tensor:
        """The text embeddings (pairs, 2, labels, dim): "present", then "absent"."""
        pairs = prompt_pairs(self.embedder.processor.settings.prompts if prompts is None else prompts)
        return torch.stack([self._pair(labels, pair) for pair in pairs])

    def _pair(self, labels: Sequence[str], pair: tuple[str, str]) -> Tensor:
        sentences = [fill(template, label) for template in pair for label in labels]
        # By tokens and not by words, since the tokenizer may have changed too.
        key = tuple((ids.shape, ids.numpy().tobytes()) for ids in self.embedder.tokenize(sentences).values())
        if key not in self._pairs:
            if len(self._pairs) == _MAX_CACHED_PAIRS:
                self._pairs.clear()
            self._pairs[key] = self.embedder.texts(sentences).unflatten(0, (2, -1))
        return self._pairs[key]
