"""From Hounsfield units to a model's input channels."""

from dataclasses import dataclass
from typing import Literal

import torch

from ctvlp.errors import ModelError
from ctvlp.volumes.io.hounsfield import AIR

INT16_RANGE = (-32768, 32767)

Clip = Literal["before", "after"]
Rounding = Literal["nearest", "truncate"]


@dataclass(frozen=True)
class IntensityMap:
    """The intensity settings of a `CTVolumeProcessor`, which describes them. Each of `windows` makes a channel."""

    windows: tuple[tuple[int, int], ...] = ((-1000, 1000),)
    output_range: tuple[float, float] = (0, 1)
    clip: Clip = "before"
    pad_value: int | Literal["minimum"] = AIR
    rounding: Rounding = "nearest"

    @property
    def span(self) -> tuple[int, int]:
        """The range of HU that holds every window, and so the range of resampled voxels."""
        return min(low for low, _ in self.windows), max(high for _, high in self.windows)

    @property
    def fill(self) -> int:
        """The HU of padding; for "minimum", the lowest that it can be."""
        low, high = self.span
        return low if self.pad_value == "minimum" else min(max(self.pad_value, low), high)

    def __call__(self, voxels: torch.Tensor) -> torch.Tensor:
        """HU of shape (..., 1, depth, height, width) as float32 (..., channels, depth, height, width)."""
        if len(self.windows) == 1:
            return self._scaled(voxels, *self.windows[0])
        voxels = voxels[None] if voxels.ndim == 3 else voxels
        if voxels.ndim < 4 or voxels.shape[-4] != 1:
            cause = f"Voxels of shape {tuple(voxels.shape)} have no axis for {len(self.windows)} windows"
            raise ModelError(cause, "Give (batch, 1, depth, height, width), or one scan's (depth, height, width).")
        return torch.cat([self._scaled(voxels, *window) for window in self.windows], dim=-4)

    def _scaled(self, voxels: torch.Tensor, low: int, high: int) -> torch.Tensor:
        bottom, top = self.output_range
        values = voxels.to(torch.float32, copy=True).clamp_(low, high).sub_(low).div_(high - low)
        return values if (bottom, top) == (0, 1) else values.mul_(top - bottom).add_(bottom)
