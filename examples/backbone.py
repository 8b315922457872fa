"""A vision tower from outside ctvlp. Import this file, then name the tower in a config or a recipe:

model.vision_config: {model_type: plain_convnet, widths: [16, 32, 64]}
"""

from collections.abc import Iterator
from dataclasses import field

from torch import Tensor, nn

from ctvlp.models.backbones import FeatureInfo, VisionBackbone, VisionConfig, register_backbone


class PlainConvNetConfig(VisionConfig):
    model_type = "plain_convnet"

    widths: list[int] = field(default_factory=lambda: [16, 32, 64])


@register_backbone
class PlainConvNet(VisionBackbone):
    """Each stage is one convolution that halves the resolution."""

    config_class = PlainConvNetConfig

    def __init__(self, config: PlainConvNetConfig) -> None:
        super().__init__(config)
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(1, outputs), nn.GELU())
            for inputs, outputs in zip([config.num_channels, *config.widths], config.widths, strict=False)
        )
        self.feature_info = [FeatureInfo(width, (2**stage,) * 3) for stage, width in enumerate(config.widths, 1)]

    def forward_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        for stage in self.stages:
            volumes = self.run(stage, volumes)  # `run` adds gradient checkpointing
            yield volumes
