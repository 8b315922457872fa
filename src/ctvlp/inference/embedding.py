"""Unit vectors for scans and text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.errors import InputError
from ctvlp.inference.engine import map_scans, pixel_values_of, require_finite
from ctvlp.inference.placement import DType, load_on_device
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.loading import load_config, load_processor
from ctvlp.volumes import Resampled

if TYPE_CHECKING:
    from datasets import Dataset


TEXT_BATCH_SIZE = 64


@dataclass
class Embedder:
    """Unit vectors of shape (count, projection_dim). They are float32 on the CPU, wherever the model is.

    A model without `has_shared_space` gives other shapes, which only its `similarity` and `ZeroShotScorer` take.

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
            features = self.model.get_image_features(pixel_values, return_dict=True).pooler_output
        return require_finite(self.model.as_embeds(features).cpu(), self.model)

    def rows(self, rows: Dataset, stages: Stages = unwatched) -> Tensor:
        """(rows, dim): each row's scan, through the cache."""
        return torch.stack(map_scans(self.scans, rows, self.model, self.processor, stages))

    def texts(self, texts: Sequence[str]) -> Tensor:
        """(texts, dim). Each distinct text is encoded once, among others of its length."""
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        vectors: dict[str, Tensor] = {}
        with self.model.evaluating():
            for start in range(0, len(distinct), TEXT_BATCH_SIZE):
                batch = distinct[start : start + TEXT_BATCH_SIZE]
                inputs = self.tokenize(batch).to(self.model.device)
                features = self.model.get_text_features(**inputs, return_dict=True).pooler_output
                vectors.update(zip(batch, self.model.as_embeds(features).cpu(), strict=True))
        return require_finite(torch.stack([vectors[text] for text in texts]), self.model)

    def tokenize(self, texts: Sequence[str]) -> Any:
        """The text side's inputs, as tensors."""
        return self.processor(text=list(map(require_text, texts)), return_tensors="pt")


def as_embedder(model: StrPath | Embedder, device: torch.device, dtype: DType = None) -> Embedder:
    """One whose vectors an index can hold. A folder or a repo id is loaded onto `device`."""
    config = model.model.config if isinstance(model, Embedder) else load_config(model, kind=ContrastiveModel)
    config.require_shared_space("make or search an index")
    if isinstance(model, Embedder):
        return model
    return Embedder(load_on_device(model, device, dtype), load_processor(model))


def require_text(text: str) -> str:
    """Refuse the stray bytes that a terminal in another encoding leaves in an argument. No tokenizer takes them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text[:80]!a} is not valid text", "Set the terminal or the file to UTF-8.") from None
    return text
