"""Reading other people's vision checkpoints, and inflating 2D kernels to 3D."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import cached_file

from ctvlp.errors import ModelError
from ctvlp.models.pretrained import find_file, reading

IMAGENET_STATISTICS = {"input_mean": 0.449, "input_std": 0.226}

_TOWERS = ("vision_model.", "vision_encoder.", "vit.", "dinov2.", "resnet.")
"""Where a checkpoint has weights under one of these, those are the tower, and the rest are its model's other parts."""
_NOT_IN_A_TOWER = re.compile(
    r"(\w*(head|classifier|decoder)\w*|fc|pooler|pre_logits|conv3d_transpose\w*)\.|.*(mask_token|is_trained)$"
    r"|decoder_|.*cross_attn\."  # MONAI's blocks hold a cross-attention that its ViT never runs
)


@dataclass
class Checkpoint:
    source: str
    weights: dict[str, Tensor]
    config: dict[str, Any]

    @classmethod
    def read(cls, source: str) -> Self:
        """Read a repo id, a model folder or a .safetensors file."""
        remedy = "Give a repo id, a folder with model.safetensors, or a .safetensors file. Pickles are never loaded."
        with reading(source, remedy):
            if Path(source).is_file():
                return cls(source, load_file(source), {})
            weights = load_file(cached_file(source, "model.safetensors"))
        return cls(source, weights, _read_json(source, "preprocessor_config.json") | _read_json(source, "config.json"))

    def renamed(self, rules: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
        """The tower's weights, with each (pattern, replacement) applied in turn to their names."""
        renamed, tower = {}, {name: tensor for name, tensor in self.weights.items() if name.startswith(_TOWERS)}
        for name, tensor in (tower or self.weights).items():
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
        return renamed

    def ctvlp_settings(self, model_type: str) -> dict[str, Any] | None:
        """The tower's config, if this is a ctvlp checkpoint with that kind of tower."""
        settings = self.config.get("vision_config", {})
        return settings if settings.get("model_type") == model_type else None

    def image_statistics(self) -> dict[str, float]:
        """The normalisation that a 2D model was trained with, averaged over its colour channels."""
        timm = self.config.get("pretrained_cfg", {})
        mean, std = (self.config.get(f"image_{key}") or timm.get(key) for key in ("mean", "std"))
        return {"input_mean": fmean(mean), "input_std": fmean(std)} if mean and std else IMAGENET_STATISTICS

    def refuse_spare(self, unused: Iterable[str]) -> None:
        """Only a head may be left behind. Without any other weight, the tower would be another network."""
        if spare := sorted(name for name in unused if not _NOT_IN_A_TOWER.match(name)):
            raise self.misfit(f"the tower has no place for its {spare[0]}")

    def require_settings(self, **expected: Any) -> None:
        """Refuse a network that differs in a way that its weights do not show."""
        for name, value in expected.items():
            if self.config.get(name, value) != value:
                raise self.misfit(f"its {name} is {self.config[name]!r}, not {value!r}")

    def misfit(self, cause: str) -> ModelError:
        remedy = "Make model.vision_config describe the same architecture, or choose another checkpoint."
        return ModelError(f"does not fit the vision tower: {cause}", remedy, source=self.source)


def _read_json(source: str, name: str) -> dict[str, Any]:
    with reading(source, f"Copy {name} back from the original."):
        return json.loads(path.read_bytes()) if (path := find_file(source, name)) else {}


def inflate(kernel: Tensor, shape: Sequence[int]) -> Tensor:
    """Stretch a 2D kernel to `shape`, so that a stack of equal grey slices gives the 2D response."""
    _, in_channels, depth, height, width = shape
    if in_channels != kernel.shape[1]:
        kernel = kernel.sum(1, keepdim=True).expand(-1, in_channels, -1, -1) / in_channels
    if kernel.shape[2:] != (height, width):
        area = kernel.shape[2] * kernel.shape[3]
        kernel = F.interpolate(kernel.float(), (height, width), mode="area") * area / (height * width)
    return kernel.unsqueeze(2).repeat(1, 1, depth, 1, 1) / depth
