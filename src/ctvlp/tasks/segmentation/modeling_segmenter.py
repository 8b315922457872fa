"""A class for every voxel, from a method's vision tower and a new decoder."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init
from transformers.utils import can_return_tuple

from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError
from ctvlp.models.backbones.base import FeatureInfo, VisionBackbone, fixed_statistics
from ctvlp.models.backbones.layers import channels_last, replace_layers
from ctvlp.models.base.modeling_base import USE_THE_COLLATOR
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.head import HeadModel, HeadOutput, pretrained_model
from ctvlp.models.initialization import marked, standard_init
from ctvlp.tasks.segmentation.configuration_segmenter import CTSegmenterConfig

UNETR_LEVELS = 4
LOGIT_GAIN = 4.0
"""Soft Dice stays poor until the background's logits are large, which a few normalised channels reach slowly."""


class Level(NamedTuple):
    """A resolution below the input's, `factors` coarser than the last. `projection` brings a tower's stage to it."""

    stage: int
    channels: int
    factors: tuple[int, ...]
    projection: nn.Module


class Decoder(nn.Module):
    """Upsamples from the coarsest level, with a skip connection from each finer one and from the input."""

    def __init__(self, tower: VisionBackbone, width: int, classes: int) -> None:
        super().__init__()
        stages = tower.feature_info
        levels = _unetr_levels(stages, width) if stages[0].stride == stages[-1].stride else _unet_levels(stages)
        self.stages = [level.stage for level in levels]
        self.entry = _block(tower.config.num_channels, width)
        self.projections = nn.ModuleList(level.projection for level in levels)
        widths = [width * 2**index for index in range(len(levels))] + [levels[-1].channels]
        skips = [width] + [level.channels for level in levels]
        self.ups = nn.ModuleList(
            _upsampling(widths[index + 1], widths[index], level.factors) for index, level in enumerate(levels)
        )
        self.joins = nn.ModuleList(_block(widths[index] + skips[index], widths[index]) for index in range(len(levels)))
        self.output = nn.Conv3d(width, classes, 1)
        replace_layers(self)

    def forward(self, volumes: Tensor, stages: dict[int, Tensor]) -> Tensor:
        """Logits for normalised volumes of any size, from the tower's stages by their index."""
        skips = [self.entry(channels_last(volumes))]
        skips += [project(stages[stage]) for stage, project in zip(self.stages, self.projections, strict=True)]
        features = skips.pop()
        for up, join in zip(reversed(self.ups), reversed(self.joins), strict=True):
            depth, height, width = skips[-1].shape[2:]  # towers round sizes up, at the far end
            features = torch.cat([up(features)[..., :depth, :height, :width], skips.pop()], dim=1)
            features = join(features)
        return self.output(LOGIT_GAIN * features)


def _unet_levels(stages: Sequence[FeatureInfo]) -> list[Level]:
    """For a tower that grows coarser: the last stage at each of its resolutions."""
    lasts = {tuple(stage.stride): index for index, stage in enumerate(stages)}
    return [
        Level(index, stages[index].channels, tuple(map(operator.floordiv, stride, finer)), nn.Identity())
        for finer, (stride, index) in zip([(1, 1, 1), *lasts], lasts.items(), strict=False)
    ]


def _unetr_levels(stages: Sequence[FeatureInfo], width: int) -> list[Level]:
    """For a tower of one resolution: the stage at each quarter. The earlier it is, the further it is upsampled."""
    factors = list(zip(*map(_doublings, stages[-1].stride), strict=True))
    levels = []
    for index in range(UNETR_LEVELS):
        stage = math.ceil(len(stages) * (index + 1) / UNETR_LEVELS) - 1
        channels, layers = stages[stage].channels, nn.Sequential()
        for step in reversed(factors[index + 1 :]):
            outputs = width * 2 ** (index + 1)
            layers.extend([_upsampling(channels, outputs, step), *([_block(outputs, outputs)] if layers else [])])
            channels = outputs
        levels.append(Level(stage, channels, factors[index], layers))
    return levels


def _doublings(patch: int) -> list[int]:
    """A patch's side as one factor for each level, finest first: 16 is 2, 2, 2, 2, and 14 is 2, 7, 1, 1."""
    factors = []
    for _ in range(UNETR_LEVELS - 1):
        factors.append(2 if patch % 2 == 0 else patch)
        patch //= factors[-1]
    return [*factors, patch]


def _upsampling(inputs: int, outputs: int, factors: Any) -> nn.Module:
    return nn.ConvTranspose3d(inputs, outputs, kernel_size=factors, stride=factors, bias=False)


def _block(inputs: int, outputs: int) -> nn.Module:
    """With BatchNorm, as in the ResNet: per-window statistics would turn plain air into noise."""
    from monai.networks.blocks.dynunet_block import UnetBasicBlock  # takes seconds to import

    return UnetBasicBlock(3, inputs, outputs, kernel_size=3, stride=1, norm_name="batch")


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
