"""From a scan to a model's input."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from transformers.feature_extraction_utils import BatchFeature, FeatureExtractionMixin

from ctvlp.errors import ModelError, VolumeError
from ctvlp.volumes.grid import Frame, Grid
from ctvlp.volumes.reading import Scan, open_scan
from ctvlp.volumes.resampling import Resampled, resample_stream

AXES = ("depth", "height", "width")
DEFAULT_SIZE = {"depth": 128, "height": 256, "width": 256}
FORMAT_VERSION = 1
RESAMPLER_VERSION = 1  # raise it whenever the same scan and settings would give other voxels


class CTVolumeProcessor(FeatureExtractionMixin):
    """Resamples scans to one grid, running feet to head, front to back, and the patient's right to left.

    Args:
        size: Voxels along `depth`, `height` and `width`.
        spacing: The mm between them; the scan is centred, and cropped or padded with air. If None, the whole field of
            view is fitted to `size`.
        window: The HU that values are clipped to, before they are blended.
        output_range: What the ends of the window become.
    """

    model_input_names = ["pixel_values"]  # noqa: RUF012

    def __init__(
        self,
        size: Mapping[str, int] = DEFAULT_SIZE,
        spacing: Mapping[str, float] | None = None,
        window: Sequence[int] = (-1000, 1000),
        output_range: Sequence[float] = (0, 1),
        format_version: int = FORMAT_VERSION,
        **kwargs: Any,
    ) -> None:
        if format_version > FORMAT_VERSION:
            raise ModelError("This volume processor was saved by a newer ctvlp", "Upgrade ctvlp.")
        super().__init__(**kwargs)
        self.format_version = FORMAT_VERSION
        self.size = {axis: int(count) for axis, count in _per_axis("size", size, whole=True).items()}
        self.spacing = None if spacing is None else _per_axis("spacing", spacing, whole=False)
        low, high = _interval("window", window)
        if low % 1 or high % 1 or low < -32768 or high > 32767:
            raise ModelError(f"window is {window!r}", "Give whole HU from -32768 to 32767.")
        self.window = (int(low), int(high))
        self.output_range = _interval("output_range", output_range)

    def __call__(
        self, images: Scan | Sequence[Scan], return_tensors: str | None = None, **options: Any
    ) -> BatchFeature:
        """`pixel_values` of shape (batch, 1, depth, height, width). `options` are those of `load_volume`."""
        is_batch = isinstance(images, Sequence) and not isinstance(images, str | bytes)
        scans: Any = images if is_batch else [images]
        batch = torch.from_numpy(np.empty((len(scans), 1, *self.shape), np.float32))  # NumPy asks for huge pages
        for index, scan in enumerate(scans):
            batch[index, 0] = self.resample(scan, **options).voxels
        return BatchFeature({"pixel_values": self._scale_in_place(batch).numpy()}, tensor_type=return_tensors)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(depth, height, width)."""
        return self.size["depth"], self.size["height"], self.size["width"]

    def resample(self, scan: Scan | Resampled, **options: Any) -> Resampled:
        """The scan in HU on this grid. One that is already `Resampled` is returned as it is."""
        if isinstance(scan, Resampled):
            if (shape := tuple(scan.voxels.shape)) != self.shape:
                raise VolumeError(f"A scan was resampled to {shape}, not {self.shape}", "Give the original scan.")
            return scan
        stream = open_scan(scan, **options)
        frame = Frame.of(stream.shape, stream.affine)
        spacing = None if self.spacing is None else np.array([self.spacing[axis] for axis in reversed(AXES)])
        grid = Grid.around(frame, np.array(self.shape[::-1]), spacing)
        return Resampled(
            voxels=torch.from_numpy(resample_stream(stream, frame, grid, self.window)),
            affine=grid.affine(frame),
            source_spacing=tuple(frame.spacing[::-1].tolist()),
            source_extent=tuple((frame.spacing * frame.shape)[::-1].tolist()),
        )

    def scale(self, voxels: torch.Tensor) -> torch.Tensor:
        """HU of any shape as float32 in `output_range`."""
        return self._scale_in_place(torch.as_tensor(voxels).to(torch.float32, copy=True))

    def _scale_in_place(self, values: torch.Tensor) -> torch.Tensor:
        (low, high), (bottom, top) = self.window, self.output_range
        values.clamp_(low, high).sub_(low).div_(high - low)
        return values if (bottom, top) == (0, 1) else values.mul_(top - bottom).add_(bottom)

    def grid_settings(self) -> dict[str, Any]:
        """All that affects `resample`, as plain JSON."""
        spacing = None if self.spacing is None else dict(self.spacing)
        return {"size": dict(self.size), "spacing": spacing, "window": list(self.window), "version": RESAMPLER_VERSION}

    def to_dict(self) -> dict[str, Any]:
        # The base class drops any attribute named `window`, taking it for an audio filter.
        return {**super().to_dict(), "window": list(self.window), "output_range": list(self.output_range)}

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy this source file into every checkpoint."""


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _per_axis(name: str, values: Any, *, whole: bool) -> dict[str, float]:
    if not (
        isinstance(values, Mapping)
        and set(values) == set(AXES)
        and all(_is_number(value) and value > 0 and not (whole and value % 1) for value in values.values())
    ):
        number = "a positive whole number" if whole else "a positive number of mm"
        raise ModelError(f"{name} is {values!r}", f'Give a dict with {number} for "depth", "height" and "width".')
    return {axis: float(values[axis]) for axis in AXES}


def _interval(name: str, values: Any) -> tuple[float, float]:
    if not (np.shape(values) == (2,) and all(map(_is_number, values)) and values[0] < values[1]):
        raise ModelError(f"{name} is {values!r}", "Give two numbers, the lower first.")
    return float(values[0]), float(values[1])
