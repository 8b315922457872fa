"""Unit vectors for scans and text."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ctvlp.core.progress import Stages, unwatched
from ctvlp.errors import InputError
from ctvlp.inference.scans import map_scans, pixel_values_of, require_finite
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.losses.contrastive import unit
from ctvlp.volumes import Resampled

if TYPE_CHECKING:
    from datasets import Dataset


TEXT_BATCH_SIZE = 64
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")
"""What peft changes in a layer without touching a weight."""


@dataclass
class Embedder:
    """Unit vectors of shape (count, projection_dim). They are float32 on the CPU, wherever the model is.

    Args:
        model: A contrastive model.
        processor: Its processor.

    Example:
        ```python
        embedder = Embedder(model, processor)
        cosines = embedder.rows(studies["test"]) @ embedder.texts(["No emphysema."]).T
        ```
    """

    model: ContrastiveModel
    processor: ContrastiveProcessor

    def scans(self, scans: Sequence[Resampled]) -> Tensor:
        """(scans, dim), for one batch from the volume processor's `resample`."""
        with self.model.evaluating():
            pixel_values = pixel_values_of(scans, self.model, self.processor)
            return unit(self.model.get_image_features(pixel_values, return_dict=True).pooler_output).cpu()

    def rows(self, rows: Dataset, stages: Stages = unwatched) -> Tensor:
        """(rows, dim): each row's scan, through the cache."""
        return require_finite(torch.stack(map_scans(self.scans, rows, self.model, self.processor, stages)), self.model)

    def texts(self, texts: Sequence[str]) -> Tensor:
        """(texts, dim). Each distinct text is encoded once, among others of its length."""
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        vectors: dict[str, Tensor] = {}
        with self.model.evaluating():
            for start in range(0, len(distinct), TEXT_BATCH_SIZE):
                batch = distinct[start : start + TEXT_BATCH_SIZE]
                inputs = self.tokenize(batch).to(self.model.device)
                features = self.model.get_text_features(**inputs, return_dict=True).pooler_output
                vectors.update(zip(batch, unit(features).cpu(), strict=True))
        return require_finite(torch.stack([vectors[text] for text in texts]), self.model)

    def tokenize(self, texts: Sequence[str]) -> Any:
        """The text side's inputs, as tensors."""
        return self.processor(text=list(map(require_text, texts)), return_tensors="pt")

    def fingerprint(self, *, text_only: bool = False) -> Hashable:
        """A value that changes with the weights, the config and the active adapters. It costs one read of the weights.

        Version counters would be cheaper, but they miss writes through `.data`, which is how adapters are merged.
        """
        parts: list[Hashable] = [self.model.config.to_json_string(use_diff=False)]
        for name, module in self.model.named_modules():
            if text_only and "vision_model" in name.split("."):
                continue
            parts += [name, repr([vars(module).get(switch) for switch in _ADAPTER_SWITCHES])]
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                rows = torch.atleast_2d(tensor.detach()).flatten(1).float()
                with torch.autocast(rows.device.type, enabled=False):
                    sums = rows @ torch.linspace(1, 2, rows.shape[1], device=rows.device)
                parts.append(hash(sums.numpy(force=True).tobytes()))
        return tuple(parts)


def require_text(text: str) -> str:
    """Refuse the stray bytes that a terminal in another encoding leaves in an argument. No tokenizer takes them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text[:80]!a} is not valid text", "Set the terminal or the file to UTF-8.") from None
    return text
