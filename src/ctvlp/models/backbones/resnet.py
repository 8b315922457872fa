"""Two ResNets as vision towers: a 3D one, and the inflated one (I3D) of Merlin."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import field
from typing import Any

from torch import Tensor, nn

from ctvlp.errors import ModelError
from ctvlp.models.backbones.base import (
    FeatureInfo,
    VisionBackbone,
    VisionConfig,
    VisionFeatures,
    VisionStates,
    as_tokens,
)
from ctvlp.models.backbones.checkpoints import Checkpoint, inflate
from ctvlp.models.backbones.layers import BatchNorm3d, Conv3d, channels_last
from ctvlp.models.initialization import initialize, standard_init

EXPANSION = 4
_IN_PLANE = (3, 4)
_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}

# timm, torchvision and MONAI share one naming. These rules bring transformers' and our own to it.
_RENAMES = [
    (r"^(module\.|resnet\.|vision_model\.network\.)", ""),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    *((rf"^encoder\.stages\.{i}\.layers", f"layer{i + 1}") for i in range(4)),
    *((rf"\.layer\.{i}\.convolution", f".conv{i + 1}") for i in range(3)),
    *((rf"\.layer\.{i}\.normalization", f".bn{i + 1}") for i in range(3)),
]


class ResNet3DConfig(VisionConfig):
    """A ResNet of `depth` 18, 34 or 50, with `width` times the usual channels.

    The feature map is 8 times coarser than the input, times `stem_stride`, times 2 with `max_pool`.

    Args:
        depth: 18, 34 or 50 layers.
        width: A multiple of the usual number of channels.
        stem_kernel, stem_stride: The first convolution's size and stride, along each axis.
        max_pool: Halve the resolution after it.

    Example:
        >>> config = T3DConfig(vision_config=ResNet3DConfig(depth=18, width=0.5))
    """

    model_type = "ct_resnet"

    depth: int = 50
    width: float = 1.0
    stem_kernel: int = 7
    stem_stride: int = 2
    max_pool: bool = True


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(nn.Conv3d(inputs, outputs, 1, stride, bias=False), BatchNorm3d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = Conv3d(inputs, outputs, 3, stride, padding=1, bias=False), BatchNorm3d(outputs)
        self.conv2, self.bn2 = Conv3d(outputs, outputs, 3, padding=1, bias=False), BatchNorm3d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, features: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(features)).relu_()
        return self.bn2(self.conv2(branch)).add_(self.downsample(features)).relu_()


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // EXPANSION
        self.conv1, self.bn1 = nn.Conv3d(inputs, width, 1, bias=False), BatchNorm3d(width)
        self.conv2, self.bn2 = Conv3d(width, width, 3, stride, padding=1, bias=False), BatchNorm3d(width)
        self.conv3, self.bn3 = nn.Conv3d(width, outputs, 1, bias=False), BatchNorm3d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, features: Tensor) -> Tensor:
        branch = self.bn1(self.conv1(features)).relu_()
        branch = self.bn2(self.conv2(branch)).relu_()
        return self.bn3(self.conv3(branch)).add_(self.downsample(features)).relu_()


def _stage(block: type[nn.Module], inputs: int, outputs: int, count: int, stride: int) -> nn.Sequential:
    return nn.Sequential(block(inputs, outputs, stride), *(block(outputs, outputs, 1) for _ in range(count - 1)))


def _run_stages(
    tower: VisionBackbone, stem: Callable[[Tensor], Tensor], pool: nn.Module, stages: Iterable[Any], volumes: Tensor
) -> Iterator[Tensor]:
    """The map of the stem, and of each group of blocks."""
    features = tower.run(stem, volumes)
    yield features
    features = pool(features)
    for stage in stages:
        for block in stage:
            features = tower.run(block, features)
        yield features


class ResNet3D(VisionBackbone):
    """Its weights' names, shapes and seeded starting values are those of MONAI's ResNet."""

    config_class = ResNet3DConfig

    def __init__(self, config: ResNet3DConfig) -> None:
        super().__init__(config)
        if config.depth not in _BLOCKS:
            raise ModelError(f"there is no ResNet of depth {config.depth}", "Use 18, 34 or 50.", source="vision_config")
        block, expansion = (Bottleneck, EXPANSION) if config.depth == 50 else (BasicBlock, 1)
        width, kernel, stride = int(64 * config.width), config.stem_kernel, config.stem_stride
        self.network: Any = nn.Module()
        self.network.conv1 = Conv3d(config.num_channels, width, kernel, stride, kernel // 2, bias=False)
        self.network.bn1 = BatchNorm3d(width)
        self.network.maxpool = nn.MaxPool3d(3, stride=2, padding=1) if config.max_pool else nn.Identity()
        infos = [FeatureInfo(width, (stride,) * 3)]
        for index, count in enumerate(_BLOCKS[config.depth]):
            outputs = expansion * int(64 * 2**index * config.width)
            stage = _stage(block, infos[-1].channels, outputs, count, stride=2 if index else 1)
            self.network.add_module(f"layer{index + 1}", stage)
            infos.append(FeatureInfo(outputs, (stride * 2 ** (index + config.max_pool),) * 3))
        self.feature_info = infos
        for layer in standard_init(self).network.modules():
            initialize(layer)

    def forward_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        stages = (self.network.layer1, self.network.layer2, self.network.layer3, self.network.layer4)
        return _run_stages(self, self._stem, self.network.maxpool, stages, volumes)

    def _stem(self, volumes: Tensor) -> Tensor:
        return self.network.bn1(channels_last(self.network.conv1(channels_last(volumes)))).relu_()

    @classmethod
    def settings_from(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        if saved := checkpoint.ctvlp_settings(ResNet3DConfig.model_type):
            return saved
        weights = checkpoint.renamed(_RENAMES)
        if "conv1.weight" not in weights:
            raise checkpoint.misfit("it is not a ResNet")
        stem = weights["conv1.weight"]
        depth = 50 if "layer1.0.conv3.weight" in weights else 34 if "layer1.2.conv1.weight" in weights else 18
        statistics = checkpoint.image_statistics() if stem.ndim == 4 else {}
        return {"depth": depth, "width": len(stem) / 64, "stem_kernel": stem.shape[-1], **statistics}

    def convert(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        expected = self.network.state_dict()
        weights = checkpoint.renamed(_RENAMES)
        for name in [name for name in weights if name.endswith("downsample.0.bias")]:
            # A bias in front of a BatchNorm is a shift of its running mean.
            mean = name.replace("0.bias", "1.running_mean")
            weights[mean] = weights[mean] - weights.pop(name)
        checkpoint.refuse_spare(weights.keys() - expected.keys())
        checkpoint.require_settings(hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False)
        return {
            f"network.{name}": inflate(tensor, expected[name].shape) if tensor.ndim == 4 else tensor
            for name, tensor in weights.items()
            if name in expected
        }


class I3DConfig(VisionConfig):
    """An inflated bottleneck ResNet, by default Merlin's ResNet-152. Its stem does not stride across slices.

    Args:
        depths: The blocks of each stage.
        embedding_size: The stem's channels. The first stage has four times as many, and each later one doubles them.

    Example:
        >>> config = T3DConfig(vision_config=I3DConfig(depths=[3, 4, 6, 3]))
    """

    model_type = "ct_i3d"

    depths: list[int] = field(default_factory=lambda: [3, 8, 36, 3])
    embedding_size: int = 64


class I3D(VisionBackbone):
    """The stages are the stem and each group of blocks.

    Inside, rows run to the patient's front and columns to their right, as Merlin was trained. Mirroring the kernels
    would not do, since a stride would then pick the other half of the voxels. The maps are mirrored back.
    """

    config_class = I3DConfig

    def __init__(self, config: I3DConfig) -> None:
        super().__init__(config)
        width = config.embedding_size
        self.conv1 = Conv3d(config.num_channels, width, (3, 7, 7), (1, 2, 2), padding=(1, 3, 3), bias=False)
        self.bn1 = BatchNorm3d(width)
        self.pool = nn.MaxPool3d(3, stride=2, padding=1)
        self.stages = nn.ModuleList()
        infos = [FeatureInfo(width, (1, 2, 2))]
        for index, depth in enumerate(config.depths):
            outputs = EXPANSION * width * 2**index
            self.stages.append(_stage(Bottleneck, infos[-1].channels, outputs, depth, stride=2 if index else 1))
            infos.append(FeatureInfo(outputs, tuple(2 * step for step in infos[-1].stride)))
        self.feature_info = infos

    def forward_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        return (features.flip(_IN_PLANE) for features in self._mirrored_stages(volumes))

    def forward_features(self, volumes: Tensor) -> VisionFeatures:
        """Only the last map is mirrored back. Copying the early ones would cost most of a GB a scan."""
        features = deque(self._mirrored_stages(volumes), maxlen=1).pop().flip(_IN_PLANE)
        return VisionFeatures(features, features.mean((2, 3, 4)))

    def forward_states(self, volumes: Tensor, output_attentions: bool = False) -> VisionStates:
        stages = tuple(self.forward_stages(volumes))
        return VisionStates(VisionFeatures(stages[-1], stages[-1].mean((2, 3, 4))), tuple(map(as_tokens, stages)))

    def _mirrored_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        return _run_stages(self, self._stem, self.pool, self.stages, volumes.flip(_IN_PLANE))

    def _stem(self, volumes: Tensor) -> Tensor:
        return self.bn1(channels_last(self.conv1(channels_last(volumes)))).relu_()
