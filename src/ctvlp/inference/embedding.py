"""Unit vectors for scans and text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from datasets import Dataset
from torch import Tensor

from ctvlp.inference.scans import map_scans, pixel_values_of
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.contrastive.losses import unit
from ctvlp.progress import Stages, unwatched
from ctvlp.volumes import Resampled

TEXT_BATCH_SIZE = 64


@dataclass
class Embedder:
    """Results are float32 on the CPU, wherever the model is."""

    model: ContrastiveModel
    processor: ContrastiveProcessor

    def scans(self, scans: Sequence[Resampled]) -> Tensor:
        with self.model.evaluating():
            pixel_values = pixel_values_of(scans, self.model, self.processor)
            return unit(self.model.get_image_features(pixel_values, return_dict=True).pooler_output).cpu()

    def rows(self, rows: Dataset, stages: Stages = unwatched) -> Tensor:
        """Each row's scan, through the cache."""
        return torch.stack(map_scans(self.scans, rows, self.model, self.processor, stages))

    def texts(self, texts: Sequence[str]) -> Tensor:
        """Each distinct text is encoded once, among others of its length."""
        distinct = sorted(set(texts), key=lambda text: (len(text), text))
        vectors: dict[str, Tensor] = {}
        with self.model.evaluating():
            for start in range(0, len(distinct), TEXT_BATCH_SIZE):
                batch = distinct[start : start + TEXT_BATCH_SIZE]
                inputs = self.processor(text=batch, return_tensors="pt").to(self.model.device)
                features = self.model.get_text_features(**inputs, return_dict=True).pooler_output
                vectors.update(zip(batch, unit(features).cpu(), strict=True))
        return torch.stack([vectors[text] for text in texts])
