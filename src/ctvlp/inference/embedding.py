"""Unit vectors for scans and text."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ctvlp.errors import InputWarning
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.contrastive.experience import unfamiliar
from ctvlp.models.contrastive.losses import unit
from ctvlp.volumes import Resampled

TEXT_BATCH_SIZE = 64


@dataclass
class Embedder:
    """Results are float32 on the CPU, wherever the model is."""

    model: ContrastiveModel
    processor: ContrastiveProcessor

    def scans(self, scans: Sequence[Resampled]) -> Tensor:
        voxels = torch.stack([torch.as_tensor(scan.voxels) for scan in scans]).to(self.model.device)
        with self.model.evaluating():
            pixel_values = self.processor.feature_extractor.scale(voxels[:, None])
            return unit(self.model.get_image_features(pixel_values, return_dict=True).pooler_output).cpu()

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

    def strangeness(self, scan: Resampled) -> str | None:
        """How a scan lies far outside the spacing and field of view that the model was trained on, if it does."""
        return unfamiliar(self.model.config.trained_on, scan.source_spacing, scan.source_extent)

    def warn_if_strange(self, scan: Resampled, name: str) -> None:
        if how := self.strangeness(scan):
            message = f"{name} is far outside what this model was trained on: {how}. Do not rely on the result."
            warnings.warn(message, InputWarning, stacklevel=2)
