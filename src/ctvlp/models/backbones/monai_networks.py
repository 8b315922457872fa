"""The encoder of one of MONAI's networks, chosen by its name, as a vision tower."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctvlp.errors import ModelError, did_you_mean
from ctvlp.models.backbones.base import FeatureInfo, VisionBackbone, VisionConfig, pad_to_multiple
from ctvlp.models.backbones.checkpoints import Checkpoint
from ctvlp.models.backbones.layers import replace_layers

_OUR_AXES, _OPPOSITE = "SPL", "IAR"
_PROBE_SIZE = 384  # a multiple of every likely stride

Stages = list[list[Callable[[Tensor], Tensor]]]


@dataclass
class Family:
    """How to run the encoder of some networks.

    Args:
        names: The networks, as `monai.networks.nets` names them.
        stages: From a network, the blocks of each stage.
        head: The parts that are dropped, as the encoder does not run them.
        channels: The argument for the input's channels.
        defaults: Arguments that the network needs and the encoder does not; or whose default would download weights.
        output: What a stage's map goes through on its way out, but not on its way to the next stage.
    """

    names: Sequence[str]
    stages: Callable[[Any], Stages]
    head: Sequence[str]
    channels: str = "in_channels"
    defaults: dict[str, Any] = field(default_factory=dict)
    output: Callable[[Any, Tensor], Tensor] = lambda _network, features: features


def _densenet(network: Any) -> Stages:
    layers = [*network.features, F.relu]
    stages = [layers[:3], *(layers[start : start + 2] for start in range(3, len(layers) - 2, 2))]
    return [*stages[:-1], stages[-1] + layers[-2:]]


def _senet(network: Any) -> Stages:
    *stem, pool = network.layer0
    return [stem, [pool, *network.layer1], list(network.layer2), list(network.layer3), list(network.layer4)]


def _efficientnet(network: Any) -> Stages:
    stem = [network._conv_stem_padding, network._conv_stem, network._bn0, network._swish]
    last = [network._conv_head_padding, network._conv_head, network._bn1, network._swish]
    return [stem, *map(list, network._blocks), last]


def _resnet(network: Any) -> Stages:
    first = [*([] if network.no_max_pool else [network.maxpool]), *network.layer1]
    later = map(list, (network.layer2, network.layer3, network.layer4))
    return [[network.conv1, network.bn1, network.act], first, *later]


def _segresnet(network: Any) -> Stages:
    first, *rest = map(list, network.down_layers)
    return [[network.convInit, *([] if network.dropout_prob is None else [network.dropout]), *first], *rest]


def _swin(network: Any) -> Stages:
    swin = network.swinViT
    stages: Stages = [[swin.patch_embed, swin.pos_drop]]
    for number in range(1, 5):
        convolutions = getattr(swin, f"layers{number}c") if swin.use_v2 else ()
        stages.append([*convolutions, *getattr(swin, f"layers{number}")])
    return stages


_FAMILIES = (
    Family(
        ("DenseNet", *(f"DenseNet{depth}" for depth in (121, 169, 201, 264))),
        _densenet,
        head=("class_layers",),
        defaults={"out_channels": 1},
    ),
    Family(
        ("SENet", "SENet154", "SEResNet50", "SEResNet101", "SEResNet152", "SEResNext50", "SEResNext101"),
        _senet,
        head=("last_linear",),
    ),
    Family(("EfficientNetBN",), _efficientnet, head=("_fc",), defaults={"pretrained": False}),
    Family(
        ("ResNet", *(f"resnet{depth}" for depth in (10, 18, 34, 50, 101, 152, 200))),
        _resnet,
        head=("fc",),
        channels="n_input_channels",
    ),
    Family(("SegResNet",), _segresnet, head=("up_layers", "up_samples", "conv_final")),
    Family(
        ("SwinUNETR",),
        _swin,
        head=(*(f"encoder{n}" for n in (1, 2, 3, 4, 10)), *(f"decoder{n}" for n in range(1, 6)), "out"),
        defaults={"out_channels": 1},
        output=lambda network, features: network.swinViT.proj_out(features, network.normalize),
    ),
)
NETWORKS = {name: family for family in _FAMILIES for name in family.names}


class MonaiConfig(VisionConfig):
    """The encoder of a network in `monai.networks.nets`.

    Args:
        network: Its name there: a DenseNet, SENet, ResNet, `EfficientNetBN`, `SegResNet` or `SwinUNETR`.
        arguments: Its keywords. The dimensions and the input's channels are filled in.
        orientation: Where the network's three axes point, as in MONAI's `Orientation`. Set it to what pretrained
            weights learned on, such as "RAS". Feature maps come back along the axes of `pixel_values`, "SPL".

    Example:
        >>> config = T3DConfig(vision_config=MonaiConfig(network="SwinUNETR", arguments={"feature_size": 48}))
    """

    model_type = "ct_monai"

    network: str = "DenseNet121"
    arguments: dict[str, Any] = field(default_factory=dict)
    orientation: str = _OUR_AXES


class MonaiBackbone(VisionBackbone):
    """Takes any input size: it is padded at the far end to whole cells of the last stage, as some networks need."""

    config_class = MonaiConfig

    def __init__(self, config: MonaiConfig) -> None:
        from monai.networks import nets  # takes seconds to import

        super().__init__(config)
        if config.network not in NETWORKS:
            remedy = f"{did_you_mean(config.network, NETWORKS)} Use one of {', '.join(NETWORKS)}.".lstrip()
            raise ModelError(f"cannot be {config.network!r}", remedy, source="model.vision_config.network")
        self._order, self._mirrored = _axes(config.orientation)
        given, fixed = config.arguments, {"spatial_dims": 3, self.family.channels: config.num_channels}
        for name, value in (fixed | {"pretrained": False}).items():
            if given.get(name, value) != value:
                remedy = "Leave it out. Channels follow from processor.window, and weights come from towers.vision."
                raise ModelError(f"cannot be {given[name]!r}", remedy, source=f"model.vision_config.arguments.{name}")
        try:
            # Not on the meta device, where loading would put it: some constructors read the values of tensors.
            with torch.device("cpu"):
                self.network = getattr(nets, config.network)(**self.family.defaults | copy.deepcopy(given) | fixed)
                for name in self.family.head:
                    setattr(self.network, name, None)
                probe = torch.empty(1, config.num_channels, *[_PROBE_SIZE] * 3, device="meta")
                maps = list(self._run(copy.deepcopy(self.network).to("meta").eval(), probe))
        except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
            cause = f"do not make a 3D {config.network} ({str(error).strip().splitlines()[0]})"
            remedy = f"See MONAI's documentation of monai.networks.nets.{config.network}."
            raise ModelError(cause, remedy, source="model.vision_config.arguments") from error
        self.feature_info = [
            FeatureInfo(one.shape[1], tuple(round(_PROBE_SIZE / size) for size in one.shape[2:])) for one in maps
        ]
        replace_layers(self.network)

    @property
    def family(self) -> Family:
        return NETWORKS[self.config.network]

    def forward_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        sizes, volumes = volumes.shape[2:], pad_to_multiple(volumes, self.feature_info[-1].stride)
        for info, features in zip(self.feature_info, self._run(self.network, volumes), strict=True):
            depth, height, width = (-(-size // step) for size, step in zip(sizes, info.stride, strict=True))
            yield features[..., :depth, :height, :width]

    def _run(self, network: nn.Module, volumes: Tensor) -> Iterator[Tensor]:
        features, back = self._mirror(volumes).permute(self._order), [self._order.index(axis) for axis in range(5)]
        for index, stage in enumerate(self.family.stages(network)):
            # Only whole blocks are recomputed: a stem's lone activation may overwrite its input.
            for blocks in [[block] for block in stage] if index else [stage]:
                features = self.run(partial(_in_turn, blocks), features.contiguous())
            yield self._mirror(self.family.output(network, features).permute(back))

    def _mirror(self, features: Tensor) -> Tensor:
        return features.flip(self._mirrored) if self._mirrored else features

    def convert(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """From the network's `state_dict`, or a ctvlp model's."""
        weights = checkpoint.renamed([(r"^(module\.|vision_model\.network\.|vision_model\.)?", "network.")])
        head = re.compile(rf"network\.({'|'.join(self.family.head)})\.")
        weights = {name: tensor for name, tensor in weights.items() if not head.match(name)}
        checkpoint.refuse_spare(name.removeprefix("network.") for name in weights.keys() - self.state_dict().keys())
        return weights


def _in_turn(blocks: Sequence[Callable[[Tensor], Tensor]], features: Tensor) -> Tensor:
    for block in blocks:
        features = block(features)
    return features


def _axes(orientation: str) -> tuple[list[int], list[int]]:
    """The order in which the network takes the five axes of `pixel_values`, and those that it takes mirrored."""
    codes = orientation.upper()
    order = [2 + (_OUR_AXES + _OPPOSITE).index(code) % 3 for code in codes if code in _OUR_AXES + _OPPOSITE]
    if len(codes) != 3 or len(set(order)) != 3:
        remedy = "Give three letters, one each of R or L, A or P, and S or I."
        raise ModelError(f"cannot be {orientation!r}", remedy, source="model.vision_config.orientation")
    return [0, 1, *order], [axis for axis, code in zip(order, codes, strict=True) if code in _OPPOSITE]
