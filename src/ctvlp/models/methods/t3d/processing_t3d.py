"""T3D's inputs: those of every method, and where each scan is cropped."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctvlp.data.dataset.collator import Study
from ctvlp.models.contrastive.processing_contrastive import ContrastiveProcessor
from ctvlp.models.methods.t3d.modeling_t3d import MAX_CROPS, T3DConfig


class T3DProcessor(ContrastiveProcessor):
    """Turns scans and text into T3D's inputs.

    Args:
        feature_extractor: The grid and the HU window.
        tokenizer: The text encoder's.
        settings: The fields of `ProcessorSettings`.

    Example:
        >>> processor = T3DProcessor(CTVolumeProcessor(), tokenizer, findings=["Emphysema"])
        >>> processor("scan.nii.gz", "No emphysema.", return_tensors="pt")
    """

    def unused_inputs(self, config: T3DConfig) -> list[str]:
        return [] if config.multi_view_weight else ["crop_positions"]

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        # Positions are fractions of the room a crop has, so the model's config alone sets their size and number.
        # They are always drawn, so that an ablation has the same other draws.
        positions = torch.from_numpy(rng.random((len(studies), MAX_CROPS, 3), np.float32))
        inputs = super().loss_inputs(studies, rng)
        return inputs if "crop_positions" in self.settings.unused_inputs else inputs | {"crop_positions": positions}
