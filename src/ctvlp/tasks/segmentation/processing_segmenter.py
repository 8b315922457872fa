"""Whole scans at a fixed spacing for inference, and patches of them for training."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature

from ctvlp.core.files import StrPath
from ctvlp.data.cache.filling import CacheReport
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.dataset.collator import Study, is_training
from ctvlp.data.dataset.packed import Packed
from ctvlp.data.dataset.rows import Row
from ctvlp.data.manifest.segmentation_labels import checked_labels, mirror_images
from ctvlp.errors import ModelError
from ctvlp.models.base.processing_base import ScanProcessor, ScanSettings
from ctvlp.models.head import pretrained_processor
from ctvlp.tasks.segmentation.cache import FullFovCache
from ctvlp.tasks.segmentation.patches import Patches, cut
from ctvlp.volumes import CTVolumeProcessor, Scan
from ctvlp.volumes.io.hounsfield import AIR
from ctvlp.volumes.io.reading import scan_name
from ctvlp.volumes.io.stream import warn_of
from ctvlp.volumes.processor import AXES
from ctvlp.volumes.spatial.full_fov import FullFovScan, resample_full_fov

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass
class SegmenterSettings(ScanSettings):
    """What a segmenter's processor saves.

    Args:
        labels: as in the config. Their names decide which ids are swapped when a patch is mirrored.
        patches: the fields of `Patches`.
        overlap: the share of a side that neighbouring windows have in common.
        average_turns: also segment each window after a half turn about each axis, and average. For lesion crops.
    """

    labels: dict[Any, Any] = field(default_factory=dict)
    patches: dict[str, float] = field(default_factory=dict)
    overlap: float = 0.25
    average_turns: bool = False


@dataclass
class PatchStudy(Study):
    labels: Tensor  # the mask's ids, (depth, height, width)


def checked_overlap(overlap: Any) -> float:
    if type(overlap) not in (int, float) or not 0 <= overlap < 1:
        raise ModelError(f"cannot be {overlap!r}", "Give at least 0 and less than 1.", source="overlap")
    return float(overlap)


class CTSegmenterProcessor(ScanProcessor):
    """The grid's `spacing` holds for the whole scan. Its `size` is that of a training patch and of a sliding window.

    Args:
        feature_extractor: The grid, which must have a `spacing`, and the HU window.
        settings: The fields of `SegmenterSettings`.

    Example:
        >>> CTSegmenterProcessor.from_pretrained("runs/segmenter")("scan.nii.gz", return_tensors="pt")
    """

    settings_class = SegmenterSettings
    shared_with_config = ("labels",)

    def __init__(self, feature_extractor: CTVolumeProcessor, **settings: Any) -> None:
        super().__init__(feature_extractor, **settings)
        if feature_extractor.spacing is None:
            remedy = "Give the mm between voxels, as in {depth: 1, height: 1, width: 1}."
            raise ModelError("a segmenter needs a fixed spacing", remedy, source="processor.spacing")
        known = asdict(Patches())
        remedy = f"A segmenter's augmentation is set in processor.patches: {', '.join(known)}."
        if any(self.settings.augmentation.values()):
            raise ModelError("is for scans with reports", remedy, source="processor.augmentation")
        if unknown := [name for name in self.settings.patches if name not in known]:
            raise ModelError("is an unknown setting", remedy, source=f"processor.patches.{unknown[0]}")
        self.settings.patches = asdict(Patches(**self.settings.patches))
        self.settings.labels = checked_labels(self.settings.labels)
        self.settings.overlap = checked_overlap(self.settings.overlap)
        labels = self.settings.labels
        if self.settings.average_turns and labels and mirror_images(labels) != {label: label for label in labels}:
            cause = "would mix up left and right, which these labels may tell apart"
            raise ModelError(cause, "Set it to false, or name labels without a side.", source="processor.average_turns")

    @classmethod
    def from_encoder(
        cls,
        source: StrPath | ScanProcessor,
        labels: dict[int, str],
        size: dict[str, int] | None = None,
        spacing: dict[str, float] | None = None,
        **settings: Any,
    ) -> Any:
        """A processor with the HU window of a method's processor, folder or repo id.

        `size` and `spacing` default to the source's if it has a fixed spacing, and else to 96 voxels of 1 mm.

        Args:
            labels: The masks' ids, with their names.
            size, spacing: Voxels and mm, each by `depth`, `height` and `width`.
            settings: The fields of `SegmenterSettings`.

        Example:
            >>> processor = CTSegmenterProcessor.from_encoder("runs/t3d", {1: "liver", 2: "spleen"})
        """
        old = pretrained_processor(source).feature_extractor
        size = size or (old.size if old.spacing else dict.fromkeys(AXES, 96))
        grid = old.replace(size=size, spacing=spacing or old.spacing or dict.fromkeys(AXES, 1.0))
        return cls(grid, labels=labels, **settings)

    def __call__(self, images: Scan | Sequence[Scan], return_tensors: str | None = None, **reading: Any) -> Any:
        """`pixel_values` of whole scans. In a batch, air at the far ends brings each to the size of the largest.

        Args:
            images: A scan or a list of them.
            return_tensors: "pt" for torch. By default NumPy.
            reading: How to read them, as for `load_volume`.

        Returns:
            `pixel_values` (scans, channels, depth, height, width), at the grid's spacing.
        """
        is_batch = isinstance(images, Sequence) and not isinstance(images, str | bytes)
        sources: Any = images if is_batch else [images]
        reading = self._reading_options(reading)
        scans = [self.resample(scan, **reading).voxels for scan in sources]
        shape = np.max([(0, 0, 0), *(scan.shape for scan in scans)], axis=0).tolist()
        batch = torch.full((len(scans), 1, *shape), AIR, dtype=torch.int16)
        for target, scan in zip(batch[:, 0], scans, strict=True):
            target[tuple(map(slice, scan.shape))] = scan
        return BatchFeature({"pixel_values": self.feature_extractor.scale(batch).numpy()}, tensor_type=return_tensors)

    def resample(self, scan: Scan, **reading: Any) -> FullFovScan:
        """The whole scan at the grid's spacing, in HU. Each of its `doubts` is also an `InputWarning`."""
        found = resample_full_fov(scan, self.feature_extractor, **reading)
        warn_of(found.doubts, scan_name(scan))
        return found

    def fill_cache(self, rows: "Dataset", cache: VolumeCache, **options: Any) -> CacheReport:
        """Decode each row's whole scan and its mask into the folder of `cache`."""
        return FullFovCache(self.feature_extractor, cache.directory).fill(rows, **options)

    def load_study(self, row: Row, cache: VolumeCache, rng: np.random.Generator) -> PatchStudy:
        """One patch of the row's scan, augmented if the row is for training."""
        grid, labels, patches = self.feature_extractor, self.settings.labels, Patches(**self.settings.patches)
        labelled = FullFovCache(grid, cache.directory).load(row)
        corner = patches.corner(labelled, grid.shape, list(labels or labelled.points), rng)
        if is_training(row):
            voxels, ids = patches.augmented(labelled, corner, grid, mirror_images(labels), rng)
        else:
            voxels, ids = cut(labelled, corner, grid.shape)
        return PatchStudy(row, labelled.scan, Packed(voxels[None]), None, "", is_training(row), ids)

    def loss_inputs(self, studies: Sequence[Any], rng: np.random.Generator) -> dict[str, Tensor]:
        return {"labels": torch.stack([study.labels for study in studies])}
