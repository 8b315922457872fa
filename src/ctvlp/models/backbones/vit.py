"""A 3D vision transformer, from MONAI's blocks, as a vision tower."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctvlp.models.backbones.base import (
    FeatureInfo,
    VisionBackbone,
    VisionConfig,
    VisionFeatures,
    VisionStates,
    pad_to_multiple,
)
from ctvlp.models.backbones.checkpoints import Checkpoint, inflate
from ctvlp.models.backbones.layers import Conv3d
from ctvlp.models.initialization import standard_init

# From the names of transformers' ViT and DINOv2, timm's ViT and MONAI's ViT, to ours.
_RENAMES = [
    (r"^(module\.|vit\.|dinov2\.|vision_model\.|vision_encoder\.)?(embeddings\.)?", ""),
    (r"^(patch_embeddings\.projection|patch_embed\.proj|patch_embedding\.patch_embeddings(\.1)?)\.", "patches."),
    (r"^(patch_embedding\.position_embeddings|position_embeddings|pos_embed)$", "positions"),
    (r"^layernorm\.", "norm."),
    (r"^encoder\.layer\.", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"(attention\.output\.dense|attn\.proj)\.", "attn.out_proj."),
    (r"(intermediate\.dense|mlp\.fc1)\.", "mlp.linear1."),
    (r"(output\.dense|mlp\.fc2)\.", "mlp.linear2."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"(?:layer_scale|ls)(\d)\.(?:lambda1|gamma)", r"scale\1"),
]


class ViT3DConfig(VisionConfig):
    """A ViT, by default ViT-B. Sizes are (depth, height, width).

    Position embeddings are learned for `volume_size` and interpolated for any other input, such as a crop.

    Args:
        volume_size, patch_size: In voxels.
        hidden_size, intermediate_size: The width of the tokens, and inside each block's MLP.
        num_hidden_layers, num_attention_heads, layer_norm_eps: As in transformers' `ViTConfig`.

    Example:
        >>> config = T3DConfig(vision_config=ViT3DConfig(volume_size=[64, 96, 96], patch_size=[8, 8, 8]))
    """

    model_type = "ct_vit"

    volume_size: list[int] = field(default_factory=lambda: [32, 256, 256])
    patch_size: list[int] = field(default_factory=lambda: [4, 16, 16])
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-5


class ViT3D(VisionBackbone):
    config_class = ViT3DConfig

    def __init__(self, config: ViT3DConfig) -> None:
        from monai.networks.blocks import TransformerBlock  # takes seconds to import

        super().__init__(config)
        width = config.hidden_size
        self.feature_info = [FeatureInfo(width, tuple(config.patch_size))] * config.num_hidden_layers
        self.grid = [math.ceil(size / patch) for size, patch in zip(config.volume_size, config.patch_size, strict=True)]
        slices, rows, columns = config.patch_size
        self.patches = Conv3d(config.num_channels, width, (slices, rows, columns), stride=(slices, rows, columns))
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, math.prod(self.grid), width))
        self.blocks = nn.ModuleList()
        for _ in range(config.num_hidden_layers):
            block = TransformerBlock(
                width, config.intermediate_size, config.num_attention_heads, qkv_bias=True, use_flash_attention=True
            )
            block.norm_cross_attn = nn.Identity()  # never called, and a parameter without a gradient breaks DDP
            block.norm1.eps = block.norm2.eps = config.layer_norm_eps
            self.blocks.append(block)
        self.norm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        standard_init(self)

    @classmethod
    def for_grid(cls, shape: Sequence[int], num_channels: int = 1) -> dict[str, Any]:
        return super().for_grid(shape, num_channels) | {"volume_size": list(shape)}

    def forward_features(self, volumes: Tensor) -> VisionFeatures:
        tokens, grid = self._embed(volumes)
        for block in self.blocks:
            tokens = self.run(block, tokens)
        tokens = self.norm(tokens)
        return VisionFeatures(_as_map(tokens, grid), tokens[:, 0])

    def forward_stages(self, volumes: Tensor) -> Iterator[Tensor]:
        tokens, grid = self._embed(volumes)
        for block in self.blocks:
            tokens = self.run(block, tokens)
            yield _as_map(self.norm(tokens) if block is self.blocks[-1] else tokens, grid)

    def forward_states(self, volumes: Tensor, output_attentions: bool = False) -> VisionStates:
        """The patches' states before and after each block. In the attentions, the class token comes first."""
        tokens, grid = self._embed(volumes)
        states, attentions = [tokens[:, 1:]], []
        for block in self.blocks:
            if output_attentions:  # the block's fused attention never forms them
                attention: Any = block.attn
                query, key, _ = attention.input_rearrange(attention.qkv(block.get_submodule("norm1")(tokens)))
                attentions.append((query @ key.mT * attention.scale).softmax(-1))
            tokens = self.run(block, tokens)
            tokens = self.norm(tokens) if block is self.blocks[-1] else tokens
            states.append(tokens[:, 1:])
        return VisionStates(VisionFeatures(_as_map(tokens, grid), tokens[:, 0]), tuple(states), tuple(attentions))

    def _embed(self, volumes: Tensor) -> tuple[Tensor, Sequence[int]]:
        patches = self.patches(pad_to_multiple(volumes, self.config.patch_size))
        grid = patches.shape[2:]
        tokens = patches.flatten(2).transpose(1, 2) + _regrid(self.positions, self.grid, grid)
        return torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], dim=1), grid

    @classmethod
    def settings_from(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        if saved := checkpoint.ctvlp_settings(ViT3DConfig.model_type):
            return saved
        weights = checkpoint.renamed(_RENAMES)
        if not {"patches.weight", "positions", "blocks.0.mlp.linear1.weight"} <= weights.keys():
            raise checkpoint.misfit("it is not a ViT in the layout of transformers, timm or MONAI")
        if any("register_tokens" in name or name == "reg_token" for name in weights):
            raise checkpoint.misfit("it has register tokens")
        intermediate, width = weights["blocks.0.mlp.linear1.weight"].shape
        is_2d = weights["patches.weight"].ndim == 4
        return {
            "hidden_size": width,
            "intermediate_size": intermediate,
            "num_hidden_layers": sum(bool(re.fullmatch(r"blocks\.\d+\.norm1\.weight", name)) for name in weights),
            # timm saves no count. Its heads have 64 channels, and from ViT-L upwards there are 16.
            "num_attention_heads": checkpoint.config.get("num_attention_heads", min(max(width // 64, 1), 16)),
            "layer_norm_eps": checkpoint.config.get("layer_norm_eps", 1e-6 if is_2d else 1e-5),
            **(checkpoint.image_statistics() if is_2d else {}),
        }

    def convert(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        weights = checkpoint.renamed(_RENAMES)
        kernel, positions, shape = weights["patches.weight"], weights["positions"], self.patches.weight.shape
        weights.setdefault("cls_token", torch.zeros(1, 1, positions.shape[-1]))
        if kernel.ndim == 4:
            side = math.isqrt(positions.shape[1])
            if side**2 < positions.shape[1]:  # the first position is the class token's
                weights["cls_token"] = weights["cls_token"] + positions[:, :1]
            weights["patches.weight"] = inflate(kernel, shape)
            weights["positions"] = _regrid(positions[:, -(side**2) :], [1, side, side], self.grid)
        elif kernel.shape == (shape[0], math.prod(shape[1:])):  # MONAI's "perceptron" patches
            weights["patches.weight"] = kernel.view(shape)
        elif saved := checkpoint.ctvlp_settings(ViT3DConfig.model_type):
            sizes = zip(saved["volume_size"], saved["patch_size"], strict=True)
            weights["positions"] = _regrid(positions, [math.ceil(size / patch) for size, patch in sizes], self.grid)
        for index in range(len(self.blocks)):
            _convert_block(weights, f"blocks.{index}.", positions.shape[-1])
        dropped = [
            name for name in weights if (at := re.match(r"blocks\.(\d+)", name)) and int(at[1]) >= len(self.blocks)
        ]
        checkpoint.refuse_spare(weights.keys() - self.state_dict().keys() - set(dropped))
        checkpoint.require_settings(hidden_act="gelu")
        return weights


def _as_map(tokens: Tensor, grid: Sequence[int]) -> Tensor:
    return tokens[:, 1:].transpose(1, 2).unflatten(2, grid)


def _convert_block(weights: dict[str, Tensor], block: str, width: int) -> None:
    """Join separate query, key and value maps, and fold LayerScale into the maps in front of it."""
    for kind in ("weight", "bias"):
        if f"{block}attn.query.{kind}" in weights:
            parts = [weights.pop(f"{block}attn.{part}.{kind}") for part in ("query", "key", "value")]
            weights[f"{block}attn.qkv.{kind}"] = torch.cat(parts)
    weights.setdefault(f"{block}attn.qkv.bias", torch.zeros(3 * width))
    for name, layer in (("scale1", "attn.out_proj"), ("scale2", "mlp.linear2")):
        if (scale := weights.pop(block + name, None)) is not None:
            weights[f"{block}{layer}.weight"] = weights[f"{block}{layer}.weight"] * scale[:, None]
            weights[f"{block}{layer}.bias"] = weights[f"{block}{layer}.bias"] * scale


def _regrid(positions: Tensor, source: Sequence[int], target: Sequence[int]) -> Tensor:
    """Interpolate position embeddings (1, positions, channels) from one grid of patches to another."""
    if list(source) == list(target):
        return positions
    volume = positions.transpose(1, 2).unflatten(2, list(source))
    resized = F.interpolate(volume.float(), tuple(target), mode="trilinear").to(positions.dtype)
    return resized.flatten(2).transpose(1, 2)
