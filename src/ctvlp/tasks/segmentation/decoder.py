"""From a vision tower's stages back to full resolution, with MONAI's U-Net blocks."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ctvlp.models.backbones.base import FeatureInfo, VisionBackbone
from ctvlp.models.backbones.layers import channels_last, replace_layers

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
