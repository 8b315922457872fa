"""What a vision tower offers, whatever its architecture."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ctvlp.models.backbones.checkpoints import Checkpoint


class VisionConfig(PreTrainedConfig):
    """The tower sees ``(pixel_values - input_mean) / input_std``. Inflating a 2D checkpoint sets both."""

    input_mean: float = 0.0
    input_std: float = 1.0


class VisionFeatures(NamedTuple):
    feature_map: Tensor  # (batch, channels, depth, height, width)
    pooled: Tensor  # (batch, channels): a ResNet's spatial mean, a ViT's class token

    @property
    def tokens(self) -> Tensor:
        """The feature map as (batch, positions, channels)."""
        return self.feature_map.flatten(2).transpose(1, 2)


class VisionBackbone(nn.Module):
    config_class: ClassVar[type[VisionConfig]]
    channels: int
    is_trained: Tensor

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        # Stored with the weights, not the config: a config can be reused to build a random tower.
        self.register_buffer("is_trained", torch.tensor(False))

    def forward(self, pixel_values: Tensor) -> VisionFeatures:
        dtype = next(self.parameters()).dtype
        return self.forward_features(((pixel_values - self.config.input_mean) / self.config.input_std).to(dtype))

    def forward_features(self, volumes: Tensor) -> VisionFeatures:
        """Features of normalised volumes (batch, 1, depth, height, width), of any size."""
        raise NotImplementedError

    @classmethod
    def settings_from(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """The config fields that a checkpoint dictates."""
        raise NotImplementedError

    def convert(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """A checkpoint's weights, under this tower's names and in its shapes."""
        raise NotImplementedError

    def load_pretrained(self, checkpoint: Checkpoint) -> None:
        """Fill every weight from a 2D or 3D checkpoint. One that is missing or misshapen is an error."""
        weights = self.convert(checkpoint) | {"is_trained": torch.tensor(True)}
        own = self.state_dict()
        for name, tensor in own.items():
            if name not in weights and not name.endswith("num_batches_tracked"):
                raise checkpoint.misfit(f"it has no weight for {name}")
            if weights.setdefault(name, tensor).shape != tensor.shape:
                raise checkpoint.misfit(f"its {name} is {tuple(weights[name].shape)}, not {tuple(tensor.shape)}")
        self.load_state_dict({name: weights[name] for name in own})
