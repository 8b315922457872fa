"""What a vision tower offers, whatever its architecture."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint as recomputed

from ctvlp.errors import ModelError
from ctvlp.models.backbones.checkpoints import Checkpoint
from ctvlp.models.keywords import CheckedConfig

MOST_COMPILED_BLOCKS = 128
"""Each shape of block is compiled for whole scans and for crops, in training and in evaluation."""

in_bf16 = ContextVar("in_bf16", default=False)
"""While this is set, a tower's `forward` without gradients runs under bf16 autocast, and gives float32 features."""


def _call(block: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    return block(features)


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


class VisionConfig(CheckedConfig):
    """The settings that every vision tower has.

    Args:
        num_channels: The input's channels: one for each of the processor's windows.
        input_mean, input_std: The tower sees `(pixel_values - input_mean) / input_std`. Inflating a 2D checkpoint
            sets both.

    Example:
        >>> class PlainConvNetConfig(VisionConfig):
        ...     model_type = "plain_convnet"
        ...     width: int = 16
    """

    num_channels: int = 1
    input_mean: float = 0.0
    input_std: float = 1.0


class FeatureInfo(NamedTuple):
    """The shape of one stage's feature map.

    Attributes:
        channels: The feature map's channels.
        stride: Input voxels to a cell, along (depth, height, width).
    """

    channels: int
    stride: tuple[int, ...]


class VisionFeatures(NamedTuple):
    """A vision tower's output.

    Attributes:
        feature_map: (batch, channels, depth, height, width).
        pooled: (batch, channels): a ResNet's spatial mean, a ViT's class token.
    """

    feature_map: Tensor
    pooled: Tensor

    @property
    def tokens(self) -> Tensor:
        """The feature map as (batch, positions, channels)."""
        return as_tokens(self.feature_map)


class VisionStates(NamedTuple):
    """A tower's features, with what `output_hidden_states` and `output_attentions` return."""

    features: VisionFeatures
    hidden_states: tuple[Tensor, ...]  # each (batch, positions, channels)
    attentions: tuple[Tensor, ...] = ()  # each (batch, heads, queries, keys)


def as_tokens(feature_map: Tensor) -> Tensor:
    return feature_map.flatten(2).transpose(1, 2)


def pad_to_multiple(volumes: Tensor, multiples: Sequence[int]) -> Tensor:
    """Repeat the far edges of (batch, channels, depth, height, width), so that each side is a multiple."""
    depth, height, width = (-size % step for size, step in zip(volumes.shape[2:], multiples, strict=True))
    return F.pad(volumes, (0, width, 0, height, 0, depth), mode="replicate") if depth or height or width else volumes


class VisionBackbone(nn.Module):
    """A vision tower. A new one sets `config_class` and `feature_info`, and writes `forward_stages`.

    It also overrides `forward_features` if it pools differently, `for_grid` if its weights depend on the input's
    size, and `settings_from` and `convert` if it can start from other people's checkpoints.

    Args:
        config: An instance of `config_class`.

    Attributes:
        feature_info: The channels and stride of each map that `forward_stages` yields, in order.

    Example:
        >>> tower = ResNet3D(ResNet3DConfig(depth=18))
        >>> tower.feature_info[-1]
        FeatureInfo(channels=512, stride=(32, 32, 32))
        >>> tower(torch.zeros(2, 1, 64, 64, 64)).feature_map.shape
        torch.Size([2, 512, 2, 2, 2])
    """

    config_class: ClassVar[type[VisionConfig]]
    feature_info: Sequence[FeatureInfo]
    is_trained: Tensor
    gradient_checkpointing = False  # `gradient_checkpointing_enable` finds it by this name
    recomputes_in_eval = False

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self._call_block: Callable[..., Tensor] = _call
        # Stored with the weights, not the config: a config can be reused to build a random tower.
        self.register_buffer("is_trained", torch.tensor(False))

    @property
    def channels(self) -> int:
        """The channels of the last feature map, and of the pooled vector."""
        return self.feature_info[-1].channels

    @classmethod
    def for_grid(cls, shape: Sequence[int], num_channels: int = 1) -> dict[str, Any]:
        """The config fields that follow from the processor's output.

        Args:
            shape: Its (depth, height, width).
            num_channels: Its channels.

        Returns:
            Keywords for `config_class`. A user's settings take precedence.
        """
        return {"num_channels": num_channels}

    def forward(self, pixel_values: Tensor) -> VisionFeatures:
        """Features of the processor's `pixel_values`, (batch, num_channels, depth, height, width)."""
        volumes = self.normalised(pixel_values)
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not in_bf16.get():
            return self.forward_features(volumes)
        with torch.autocast(volumes.device.type, torch.bfloat16):
            return VisionFeatures(*(part.float() for part in self.forward_features(volumes)))

    def normalised(self, pixel_values: Tensor) -> Tensor:
        """The processor's `pixel_values` as `forward_features` and `forward_stages` take them."""
        channels = self.config.num_channels
        if pixel_values.ndim != 5 or pixel_values.shape[1] != channels or not pixel_values.is_floating_point():
            remedy = f"It must be floats of shape (batch, {channels}, depth, height, width): use the processor, "
            remedy += "with as many windows in processor.window as model.vision_config.num_channels."
            raise ModelError(f"pixel_values is {tuple(pixel_values.shape)} of {pixel_values.dtype}", remedy)
        return ((pixel_values - self.config.input_mean) / self.config.input_std).to(next(self.parameters()).dtype)

    def forward_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        """The map (batch, channels, depth, height, width) of each stage in `feature_info`, for normalised volumes."""
        raise NotImplementedError

    def run(self, block: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
        """With gradient checkpointing, a block's activations are computed again in the backward pass."""
        recomputes = self.gradient_checkpointing if self.training else self.recomputes_in_eval
        if not (recomputes and torch.is_grad_enabled()):
            return self._call_block(block, features)
        return recomputed(
            self._call_block,
            block,
            features,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), fixed_statistics(self)),
        )

    def compile(self, **options: Any) -> None:
        """Compile each block that goes through `run`. Blocks of one shape share their code, so this starts quickly.

        Args:
            options: Those of `torch.compile`.

        Example:
            >>> model.vision_model.compile()
        """
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_COMPILED_BLOCKS)
        options.setdefault("dynamic", False)
        self._call_block = torch.compile(_call, **options)

    def forward_features(self, volumes: Tensor) -> VisionFeatures:
        """The last stage's map and its spatial mean, for normalised volumes of any size."""
        features = deque(self.forward_stages(volumes), maxlen=1).pop()
        return VisionFeatures(features, features.mean((2, 3, 4)))

    def forward_states(self, volumes: Tensor, output_attentions: bool = False) -> VisionStates:
        """`forward_features`, and each stage's map as tokens. A tower with attention overrides this."""
        stages = tuple(self.forward_stages(volumes))
        if type(self).forward_features is VisionBackbone.forward_features:
            features = VisionFeatures(stages[-1], stages[-1].mean((2, 3, 4)))
        else:
            with fixed_statistics(self):
                features = self.forward_features(volumes)
        return VisionStates(features, tuple(map(as_tokens, stages)))

    @classmethod
    def settings_from(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """The config fields that a checkpoint dictates."""
        return checkpoint.ctvlp_settings(cls.config_class.model_type) or {}

    def convert(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """A checkpoint's weights, under this tower's names and in its shapes. By default, a ctvlp model's."""
        weights = checkpoint.renamed([(r"^vision_model\.", "")])
        checkpoint.refuse_spare(weights.keys() - self.state_dict().keys())
        return weights

    def load_pretrained(self, checkpoint: Checkpoint) -> None:
        """Fill every weight from a 2D or 3D checkpoint. One that is missing or misshapen is an error.

        A first convolution of one channel is shared out between several windows.
        """
        weights = self.convert(checkpoint) | {"is_trained": torch.tensor(True)}
        expected, channels = self.state_dict(), self.config.num_channels
        stem = next((name for name, tensor in expected.items() if tensor.ndim == 5), None)
        if stem in weights and weights[stem].ndim == 5 and weights[stem].shape[1] == 1:
            weights[stem] = weights[stem].expand(-1, channels, -1, -1, -1) / channels  # it sees the windows' mean
        for name, tensor in expected.items():
            if name not in weights and not name.endswith("num_batches_tracked"):
                raise checkpoint.misfit(f"it has no weight for {name}")
            if weights.setdefault(name, tensor).shape != tensor.shape:
                raise checkpoint.misfit(f"its {name} is {tuple(weights[name].shape)}, not {tuple(tensor.shape)}")
        self.load_state_dict({name: weights[name] for name in expected})
