"""Reading other people's vision checkpoints, and inflating 2D kernels to 3D."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import cached_file

from ctvlp.errors import ModelError

IMAGENET_STATISTICS = {"input_mean": 0.449, "input_std": 0.226}


@dataclass
class Checkpoint:
    source: str
    weights: dict[str, Tensor]
    config: dict[str, Any]

    @classmethod
    def read(cls, source: str) -> Self:
        """Read a repo id, a model folder or a .safetensors file."""
        try:
            if Path(source).is_file():
                return cls(source, load_file(source), {})
            weights = load_file(cached_file(source, "model.safetensors"))
        except (OSError, TypeError, ValueError, SafetensorError) as error:
            raise ModelError(
                f"no safetensors weights could be read for the vision tower ({str(error).splitlines()[0]})",
                "Give a repo id, a folder with model.safetensors, or a .safetensors file. Pickles are never loaded.",
                source=source,
            ) from error
        return cls(source, weights, _read_json(source, "preprocessor_config.json") | _read_json(source, "config.json"))

    def renamed(self, rules: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
        """The weights, with each (pattern, replacement) applied in turn to their names."""
        renamed = {}
        for name, tensor in self.weights.items():
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
        return renamed

    def own_settings(self, model_type: str) -> dict[str, Any] | None:
        """The tower's config, if this is a ctvlp checkpoint with that kind of tower."""
        settings = self.config.get("vision_config", {})
        return settings if settings.get("model_type") == model_type else None

    def image_statistics(self) -> dict[str, float]:
        """The normalisation that a 2D model was trained with, averaged over its colour channels."""
        timm = self.config.get("pretrained_cfg", {})
        mean, std = (self.config.get(f"image_{key}") or timm.get(key) for key in ("mean", "std"))
        return {"input_mean": fmean(mean), "input_std": fmean(std)} if mean and std else IMAGENET_STATISTICS

    def misfit(self, cause: str) -> ModelError:
        remedy = "Make model.vision_config describe the same architecture, or choose another checkpoint."
        return ModelError(f"does not fit the vision tower: {cause}", remedy, source=self.source)


def _read_json(source: str, name: str) -> dict[str, Any]:
    try:
        path = cached_file(source, name)
    except OSError:
        return {}
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}


def inflate(kernel: Tensor, shape: Sequence[int]) -> Tensor:
    """Stretch a 2D kernel to `shape`, so that a stack of equal grey slices gives the 2D response."""
    _, in_channels, depth, height, width = shape
    if in_channels != kernel.shape[1]:
        kernel = kernel.sum(1, keepdim=True).expand(-1, in_channels, -1, -1) / in_channels
    if kernel.shape[2:] != (height, width):
        area = kernel.shape[2] * kernel.shape[3]
        kernel = F.interpolate(kernel.float(), (height, width), mode="area") * area / (height * width)
    return kernel.unsqueeze(2).repeat(1, 1, depth, 1, 1) / depth
