"""What a vision tower offers, whatever its architecture."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed
from transformers import PreTrainedConfig

from ctvlp.models.backbones.checkpoints import Checkpoint


@contextmanager
def fixed_statistics(module: nn.Module) -> Iterator[None]:
    """Let BatchNorm normalise as usual, without moving its running statistics."""
    norms = [norm for norm in module.modules() if isinstance(norm, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum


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
    gradient_checkpointing = False  # `gradient_checkpointing_enable` finds it by this name
    recomputes_in_eval = False

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        # Stored with the weights, not the config: a config can be reused to build a random tower.
        self.register_buffer("is_trained", torch.tensor(False))

    def forward(self, pixel_values: Tensor) -> VisionFeatures:
        return self.forward_features(self.normalised(pixel_values))

    def normalised(self, pixel_values: Tensor) -> Tensor:
        return ((pixel_values - self.config.input_mean) / self.config.input_std).to(next(self.parameters()).dtype)

    def forward_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        """The feature map after each stage, for a decoder: a ResNet's stem and four layers, or a ViT's blocks."""
        raise NotImplementedError

    def run(self, block: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        """With gradient checkpointing, a block's activations are computed again in the backward pass."""
        recomputes = self.gradient_checkpointing if self.training else self.recomputes_in_eval
        if not (recomputes and torch.is_grad_enabled()):
            return block(features)
        return recomputed(
            block, features, use_reentrant=False, context_fn=lambda: (nullcontext(), fixed_statistics(self))
        )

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
