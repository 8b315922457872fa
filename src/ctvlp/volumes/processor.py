"""From a scan to a model's input."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from numbers import Real
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from transformers.feature_extraction_utils import BatchFeature, FeatureExtractionMixin

from ctvlp.core.validation import must_be, record, require_format, unknown_names, validate
from ctvlp.errors import ModelError, VolumeError, did_you_mean, warn
from ctvlp.volumes.centring import resample_centred
from ctvlp.volumes.intensity import INT16_RANGE, Clip, IntensityMap, Rounding
from ctvlp.volumes.io.hounsfield import AIR
from ctvlp.volumes.io.reading import Scan, open_scan, scan_name
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import warn_of
from ctvlp.volumes.regions import REGIONS
from ctvlp.volumes.spatial.grid import Alignment, Axes, GridSpec
from ctvlp.volumes.spatial.resampling import Resampled, resample_stream

AXES = ("depth", "height", "width")
DEFAULT_SIZE = {"depth": 128, "height": 256, "width": 256}
FORMAT_VERSION = 2
RESAMPLER_VERSION = 1  # raise it whenever the same scan and settings would give other voxels
SLAB_VOXELS = 2**17  # so many are scaled at a time, to stay in the CPU's cache


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_hu(value: Any) -> bool:
    return _is_number(value) and not value % 1 and INT16_RANGE[0] <= value <= INT16_RANGE[1]


def _is_interval(values: Any) -> bool:
    return np.array(values, object).shape == (2,) and all(map(_is_number, values)) and values[0] < values[1]


def _is_windows(values: Any) -> bool:
    windows = np.array(values, object, ndmin=2)
    return windows.size > 0 and all(_is_interval(window) and all(map(_is_hu, window)) for window in windows)


def _per_axis(*, whole: bool) -> Any:
    def holds(values: Any) -> bool:
        has_axes = isinstance(values, Mapping) and set(values) == set(AXES)
        return has_axes and all(_is_number(step) and step > 0 and not (whole and step % 1) for step in values.values())

    number = "a positive whole number" if whole else "a positive number of mm"
    return Annotated[Any, must_be(f'a dict with {number} for "depth", "height" and "width"', holds)]


_ENDS = ["".join(ends) for ends in product("LR", "PA", "SI")]
_RESAMPLING: dict[str, tuple[Any, Any]] = {
    "axes": (Axes, "patient"),
    "alignment": (Alignment, "center"),
    "odd_voxel": (Annotated[str, must_be(f"one of {', '.join(_ENDS)}", _ENDS.__contains__)], "LPS"),
    "antialias": (bool, True),
    "clip": (Clip, "before"),
    "pad_value": (Annotated[int, must_be("whole HU", _is_hu)] | Literal["minimum"], AIR),
    "rounding": (Rounding, "nearest"),
}
"""The type and default of each setting that format 1 lacks. Defaults are left out of a cache's key."""
_RESAMPLING_DEFAULTS = {name: default for name, (_, default) in _RESAMPLING.items()}
SETTING_TYPES: dict[str, Any] = {
    "size": dict[str, int],
    "spacing": dict[str, float] | None,
    "window": list[float] | list[list[float]],
    "output_range": list[float],
    **{name: kind for name, (kind, _) in _RESAMPLING.items()},
}
"""Every setting, with its type in a recipe."""
_ARGUMENT_TYPES = SETTING_TYPES | {
    "size": _per_axis(whole=True),
    "spacing": _per_axis(whole=False) | None,
    "window": Annotated[Any, must_be("two whole HU, the lower first, or a list of such pairs", _is_windows)],
    "output_range": Annotated[Any, must_be("two numbers, the lower first", _is_interval)],
}
_METADATA = ("feature_extractor_type", "processor_class", "auto_map")
_READING_OPTIONS = [field.name for field in dataclasses.fields(ScanFile)][1:]
_MASK_OPTIONS = ("organ_mask", "organ_labels")


class CTVolumeProcessor(FeatureExtractionMixin):
    """Resamples scans to one grid, running feet to head, front to back, and the patient's right to left.

    `geometry` holds the settings that place the grid, and `intensity_map` those that turn HU into channels. The
    keyword-only settings serve to reproduce the preprocessing that a model was trained with elsewhere.

    Args:
        size: Voxels along `depth`, `height` and `width`.
        spacing: The mm between them; the scan is centred, and cropped or padded. If None, the whole field of view is
            fitted to `size`.
        window: The HU that values are clipped to, as (low, high); or a list of such windows, one for each channel.
        output_range: What the ends of each window become.
        axes: What the grid runs along: the `"patient"`'s axes, which straightens an oblique scan; the `"scan"`'s axes;
            or the scan's axes made `"orthogonal"`, which undoes a gantry tilt only.
        alignment: Where voxels lie at a fixed `spacing`. `"center"`: about the scan's centre. The others resample the
            whole scan, then crop or pad by whole voxels. `"inside"`: as many as fit in the scan, about its centre, as
            in TorchIO's `Resample`. `"corner"`: from its left, posterior, inferior voxel, as in MONAI's `Spacing`.
            `"organs"`: at 1 mm, then about the chest's or the abdomen's organs, as for ORGANIC-3D. Their place is
            estimated, unless a scan is read with an `organ_mask`, and any `organ_labels`, as in a manifest.
            Only these voxels are float32, and not int16.
        odd_voxel: The end of each axis that gains or loses a voxel more, when an odd number is padded or cropped.
        antialias: Whether to blur when downsampling. If False, it is plain trilinear interpolation.
        clip: Whether values are clipped `"before"` or `"after"` resampling.
        pad_value: The HU outside the scan, or `"minimum"` for the lowest of the resampled scan.
        rounding: To whole HU: `"nearest"`; or `"truncate"` towards 0, as ITK does, for a scan stored as integer HU.
        regions: The model's body regions, of "head", "chest" and "abdomen". They choose among a study's series, and a
            grid with a `spacing` is centred on them if the scan shows others too. They are not saved: a model's
            processor takes them from the model's config.
        format_version: That of saved settings. A newer one than this ctvlp knows is refused.

    Example:
        ```python
        processor = CTVolumeProcessor(
            size={"depth": 96, "height": 160, "width": 160},
            spacing={"depth": 3, "height": 2, "width": 2},
            window=[(-1350, 150), (-160, 240)],  # lung, soft tissue
        )
        processor("scan.nii.gz", return_tensors="pt").pixel_values  # (1, 2, 96, 160, 160)
        ```
    """

    model_input_names = ["pixel_values"]  # noqa: RUF012
    keep_doubtful = False
    """Whether training takes a scan that has an error among its `doubts`, as a run begun by an earlier release did."""

    def __init__(
        self,
        size: Mapping[str, int] = DEFAULT_SIZE,
        spacing: Mapping[str, float] | None = None,
        window: Sequence[int] | Sequence[Sequence[int]] = (-1000, 1000),
        output_range: Sequence[float] = (0, 1),
        format_version: int = FORMAT_VERSION,
        *,
        axes: Axes = "patient",
        alignment: Alignment = "center",
        odd_voxel: str = "LPS",
        antialias: bool = True,
        clip: Clip = "before",
        pad_value: int | Literal["minimum"] = AIR,
        rounding: Rounding = "nearest",
        regions: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        require_format(format_version, FORMAT_VERSION, "This volume processor", ModelError)
        _warn_unknown(name for name in kwargs if name not in _METADATA)
        super().__init__(**kwargs)
        self.axes, self.alignment, self.odd_voxel, self.antialias = axes, alignment, odd_voxel, antialias
        self.clip, self.pad_value, self.rounding = clip, pad_value, rounding
        given = {"size": size, "spacing": spacing, "window": window, "output_range": output_range}
        validate(given | {name: getattr(self, name) for name in _RESAMPLING}, record(_ARGUMENT_TYPES), error=ModelError)
        if spacing is None and alignment != "center":
            raise ModelError(f"alignment {alignment!r} needs a spacing", 'Give one, or set alignment to "center".')
        if set(regions) - set(REGIONS):
            raise ModelError(f"regions cannot be {regions!r}", f"Give a list of some of: {', '.join(REGIONS)}.")
        self.regions = tuple(name for name in REGIONS if name in regions)
        self.size = {axis: int(size[axis]) for axis in AXES}
        self.spacing = None if spacing is None else {axis: float(spacing[axis]) for axis in AXES}
        self.window = window
        self.output_range = float(output_range[0]), float(output_range[1])

    @property
    def geometry(self) -> GridSpec:
        """The settings that place the grid."""
        spacing = None if self.spacing is None else tuple(self.spacing[axis] for axis in AXES)
        return GridSpec(self.shape, spacing, self.axes, self.alignment, self.odd_voxel, self.antialias)

    @property
    def takes_organ_mask(self) -> bool:
        """Whether a scan's organ mask places the grid."""
        return self.alignment == "organs"

    @property
    def intensity_map(self) -> IntensityMap:
        """The settings that turn HU into channels."""
        return IntensityMap(self.windows, self.output_range, self.clip, self.pad_value, self.rounding)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(depth, height, width)."""
        return self.size["depth"], self.size["height"], self.size["width"]

    @property
    def num_channels(self) -> int:
        """One for each window."""
        return len(self.windows)

    @property
    def window(self) -> tuple[int, int]:
        """The range of resampled voxels, in HU. With several `windows`, it holds them all."""
        return self.intensity_map.span

    @window.setter
    def window(self, window: Sequence[int] | Sequence[Sequence[int]]) -> None:
        self.windows = tuple((int(low), int(high)) for low, high in np.reshape(window, (-1, 2)))

    def __call__(
        self, images: Scan | Sequence[Scan], return_tensors: str | None = None, **options: Any
    ) -> BatchFeature:
        """Read, resample and scale scans.

        Args:
            images: A scan or a list of them: anything that `load_volume` takes, or a result of `resample`.
            return_tensors: `"pt"` for torch. By default, NumPy.
            **options: How to read them, as for `load_volume`.

        Returns:
            `pixel_values`: float32 of shape (batch, channels, depth, height, width).
        """
        is_batch = isinstance(images, Sequence) and not isinstance(images, str | bytes)
        scans: Any = images if is_batch else [images]
        batch = np.empty((len(scans), self.num_channels, *self.shape), np.float32)  # NumPy asks for huge pages
        step = max(SLAB_VOXELS // math.prod(self.shape[1:]), 1)
        for scan, channels in zip(scans, torch.from_numpy(batch), strict=True):
            voxels = torch.as_tensor(self.resample(scan, **options).voxels)
            for slab, target in zip(voxels.split(step), channels.split(step, dim=1), strict=True):
                target.copy_(self.scale(slab))
        return BatchFeature({"pixel_values": batch}, tensor_type=return_tensors)

    def resample(self, scan: Scan | Resampled, **options: Any) -> Resampled:
        """Put a scan on this grid, and leave it in HU.

        Args:
            scan: Anything that `load_volume` takes. A `Resampled` is returned as it is, if it has this processor's
                settings, and refused if not.
            **options: How to read it, as for `load_volume`.

        Returns:
            Its `voxels`, int16 of shape (depth, height, width), with their `affine`. Each of its `doubts` is also
            emitted as an `InputWarning`.

        Example:
            ```python
            scan = processor.resample("scan.nii.gz")
            pixel_values = processor.scale(scan.voxels[None, None])
            ```
        """
        found = self.read(scan, **options)
        if found is not scan:
            warn_of(found.doubts, scan_name(scan))
        return found

    def read(self, scan: Scan | Resampled, **options: Any) -> Resampled:
        """`resample` without the warnings, for a caller that reports the `doubts` itself. It is thread-safe.

        Args:
            scan, options: As for `resample`.

        Example:
            >>> [doubt.message for doubt in processor.read("study/").doubts]
        """
        given = [name for name, value in options.items() if value is not None]
        if isinstance(scan, Resampled):
            self._require_same_grid(scan)
            if given:
                warn(f"{', '.join(given)} cannot apply to a scan that is already resampled. Give the original scan.")
            return scan
        mask = {name: options.pop(name, None) for name in _MASK_OPTIONS if self.takes_organ_mask}
        for name, remedy in unknown_names(given, [*_READING_OPTIONS, *mask]).items():
            if name in SETTING_TYPES:
                raise ModelError(f"{name} cannot be set for one call", f"Use processor.replace({name}=...).")
            raise ModelError(f"{name!r} is not a reading option", remedy)
        stream = open_scan(scan, self.regions, **options)
        resample: Any = resample_centred if self.takes_organ_mask else resample_stream
        found = resample(stream, self.geometry, self.intensity_map, self.regions, **mask)
        return dataclasses.replace(found, settings=self.grid_settings())

    def _require_same_grid(self, scan: Resampled) -> None:
        if (shape := tuple(scan.voxels.shape)) != self.shape:
            raise VolumeError(f"A scan was resampled to {shape}, not {self.shape}", "Give the original scan.")
        if scan.settings is not None:
            used = _RESAMPLING_DEFAULTS | scan.settings
            for name, value in (_RESAMPLING_DEFAULTS | self.grid_settings()).items():
                if used.get(name) != value:
                    cause = f"A scan was resampled by another processor, with {name} {used.get(name)}, not {value}"
                    raise VolumeError(cause, "Give the original scan.")

    def scale(self, voxels: torch.Tensor) -> torch.Tensor:
        """Map HU to `output_range`, on the device that holds the voxels.

        Args:
            voxels: HU of shape (batch, 1, depth, height, width). With one window, any shape will do.

        Returns:
            float32 of shape (batch, channels, depth, height, width).
        """
        return self.intensity_map(torch.as_tensor(voxels))

    def settings(self) -> dict[str, Any]:
        """Every saved setting, as plain JSON that the constructor takes."""
        windows = [list(window) for window in self.windows]
        return {name: getattr(self, name) for name in SETTING_TYPES} | {
            "size": dict(self.size),
            "spacing": None if self.spacing is None else dict(self.spacing),
            "window": windows if len(windows) > 1 else windows[0],
            "output_range": list(self.output_range),
        }

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed, as in `processor.replace(window=(-160, 240))`."""
        changes.setdefault("regions", self.regions)
        changed = type(self)(**self.settings() | changes)
        changed.keep_doubtful = self.keep_doubtful
        return changed

    def grid_settings(self) -> dict[str, Any]:
        """All that affects `resample`, as plain JSON."""
        settings = self.settings()
        grid = {"size": settings["size"], "spacing": settings["spacing"], "window": list(self.window)}
        changed = {name: settings[name] for name, usual in _RESAMPLING_DEFAULTS.items() if settings[name] != usual}
        return grid | {"version": RESAMPLER_VERSION} | changed

    def to_dict(self) -> dict[str, Any]:
        saved = super().to_dict() | self.settings() | {"format_version": FORMAT_VERSION}
        return {name: value for name, value in saved.items() if name not in ("windows", "regions", "keep_doubtful")}

    @classmethod
    def from_dict(cls, feature_extractor_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Keywords that name a setting replace the saved one."""
        given = {name: kwargs.pop(name) for name in SETTING_TYPES if name in kwargs}
        if not kwargs.get("return_unused_kwargs"):  # a model's processor hands all of its keywords to each part
            _warn_unknown(name for name in kwargs if did_you_mean(name, SETTING_TYPES, cutoff=0.75))
        return super().from_dict(feature_extractor_dict | given, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load from a folder or a repo id. Keywords that name a setting replace the saved one."""
        wants_unused = kwargs.pop("return_unused_kwargs", False)
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, *args, return_unused_kwargs=True, **kwargs)
        if wants_unused:
            return loaded
        _warn_unknown(name for name in loaded[1] if name != "trust_remote_code" and not name.startswith("_"))
        return loaded[0]

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: registering would copy this source file into every checkpoint."""


def _warn_unknown(names: Iterable[str]) -> None:
    for name, remedy in unknown_names(names, SETTING_TYPES).items():
        warn(f"CTVolumeProcessor has no setting {name!r}, so it has no effect. {remedy}")
