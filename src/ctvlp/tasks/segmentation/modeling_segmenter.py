"""A class for every voxel, from a method's vision tower and a new decoder."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.utils import can_return_tuple

from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError
from ctvlp.models.backbones.base import fixed_statistics
from ctvlp.models.base.modeling_base import USE_THE_COLLATOR
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.head import HeadModel, HeadOutput, pretrained_model
from ctvlp.models.initialization import marked, standard_init
from ctvlp.tasks.segmentation.configuration_segmenter import CTSegmenterConfig
from ctvlp.tasks.segmentation.decoder import LOGIT_GAIN, Decoder

BACKGROUND_ODDS = 19
"""The odds of the background against all labels together, in an untrained model."""


class CTSegmenterModel(HeadModel):
    """Segments patches of any size. The `ct-segmentation` pipeline slides it over a whole scan.

    Args:
        config: A `CTSegmenterConfig`. `from_encoder` starts from a trained tower.

    Example:
        >>> model = CTSegmenterModel.from_pretrained("runs/segmenter")
        >>> model(**processor("crop.nii.gz", return_tensors="pt")).logits.argmax(1)
    """

    config_class = CTSegmenterConfig
    required_parts = ("encoder", "decoder")

    def __init__(self, config: CTSegmenterConfig) -> None:
        super().__init__(config)
        self.decoder = standard_init(Decoder(self.encoder.vision_model, config.decoder_width, len(config.labels) + 1))
        self.post_init()
        self._freeze()

    @classmethod
    def from_encoder(cls, source: StrPath | ContrastiveModel, labels: dict[int, str], **settings: Any) -> Any:
        """A new segmenter on a pretrained vision tower.

        Args:
            source: Any method's model, or its folder or repo id.
            labels: The masks' ids, with their names.
            settings: Fields of `CTSegmenterConfig`.

        Returns:
            The model, in training mode.

        Example:
            >>> model = CTSegmenterModel.from_encoder("runs/t3d", {1: "liver", 2: "spleen"})
        """
        return cls.on_encoder(pretrained_model(source), labels=labels, **settings)

    @can_return_tuple
    def forward(self, pixel_values: Tensor | None = None, labels: Tensor | None = None, **inputs: Any) -> HeadOutput:
        """Score every voxel.

        Args:
            pixel_values: (batch, channels, depth, height, width).
            labels: The masks' ids, (batch, depth, height, width). Any that the config lacks is background.
            inputs: Also `output_hidden_states`, `output_attentions` and `return_dict`.

        Returns:
            A `HeadOutput`, with `logits` (batch, classes, depth, height, width). Class 0 is the background.

        Example:
            >>> model(**processor("crop.nii.gz", return_tensors="pt")).logits.argmax(1)
        """
        layers: dict[str, Any] = {}
        if pixel_values is None:
            remedy = f"Pass pixel_values from the processor. {USE_THE_COLLATOR}"
            raise ModelError("the segmenter was given no scan", remedy)
        if flags := self._output_flags(inputs):
            with fixed_statistics(self):
                _, layers = self.encoder.trace_volumes(pixel_values, flags)
        tower = self.encoder.vision_model
        volumes = tower.normalised(pixel_values)
        stages = {i: stage for i, stage in enumerate(tower.forward_stages(volumes)) if i in self.decoder.stages}
        logits = self.decoder(volumes, stages)
        if labels is None:
            return HeadOutput(logits=logits, **layers)
        if labels.shape != (expected := pixel_values[:, 0].shape) or labels.is_floating_point():
            cause = f"labels is {tuple(labels.shape)} of {labels.dtype}"
            raise ModelError(cause, f"It must be whole ids of shape {tuple(expected)}.")
        self.update_training_stats(inputs)
        classes = self._classes_of(labels.long())
        losses = self._losses(logits.float(), classes)
        statistics = {"foreground": (classes > 0).float().mean()}
        return HeadOutput(torch.stack(list(losses.values())).sum(), logits, losses, statistics, **layers)

    def _classes_of(self, labels: Tensor) -> Tensor:
        ids = labels.new_tensor([0, *self.config.labels])
        classes = torch.bucketize(labels.contiguous(), ids).clamp(max=len(ids) - 1)
        return classes * (ids[classes] == labels)

    def _losses(self, logits: Tensor, classes: Tensor) -> dict[str, Tensor]:
        from monai.losses import DiceLoss  # takes seconds to import

        dice = DiceLoss(include_background=False, to_onehot_y=True, softmax=True, batch=self.config.batch_dice)
        return {
            "dice": self.config.dice_weight * dice(logits, classes[:, None]),
            "cross_entropy": self.config.cross_entropy_weight * F.cross_entropy(logits, classes),
        }

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.ConvTranspose3d) and marked(module):  # each output voxel depends on one input voxel
            init.normal_(module.weight, std=module.in_channels**-0.5)
        elif module is self.decoder.output:
            init.normal_(module.weight, std=self.config.decoder_width**-0.5 / LOGIT_GAIN)
            labels = len(self.config.labels)
            init.copy_(module.bias, torch.tensor([math.log(BACKGROUND_ODDS * labels), *[0.0] * labels]))
        else:
            super()._init_weights(module)
