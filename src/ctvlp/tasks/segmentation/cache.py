"""Whole scans at a fixed spacing with their label maps, cached so that a patch is read without the rest."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ctvlp.core.files import StrPath
from ctvlp.data.cache.entries import Header, Slot, slot_for
from ctvlp.data.cache.filling import CacheReport, Filled, fill_entry, fill_rows
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.cache.store import VolumeCache, packed_scan, unpacked_scan
from ctvlp.data.dataset.rows import Row, labels_of, name_of, scan_of, segmentation_of
from ctvlp.data.manifest.segmentation_labels import has_segmentation
from ctvlp.errors import InputError, ManifestError
from ctvlp.volumes import CTVolumeProcessor, Resampled
from ctvlp.volumes.io.reading import NIFTI_SUFFIXES
from ctvlp.volumes.processor import AXES
from ctvlp.volumes.spatial.full_fov import resample_full_fov

if TYPE_CHECKING:
    from datasets import Dataset


POINTS_PER_LABEL = 1000


@dataclass(frozen=True)
class LabelledScan:
    """`labels` holds the mask's ids on the scan's grid, and `points` a sample of each id's voxels, as flat indices."""

    scan: Resampled
    labels: np.ndarray
    points: dict[int, np.ndarray]


class FullFovCache:
    """Gives each row's whole scan and `segmentation`, decoded once and then mapped from disk.

    Entries go stale as `VolumeCache`'s do. `fill` verifies their checksums; `load` cannot, as it reads only a part.
    """

    def __init__(self, grid: CTVolumeProcessor, directory: StrPath | None = None) -> None:
        any_size = dict.fromkeys(AXES, 1)  # so that patches of every size share the entries
        self.grid = grid.replace(size=any_size)
        self.entries = VolumeCache(self.grid, directory)

    def load(self, row: Row) -> LabelledScan:
        slot = self._slot(row)
        if slot and (header := self.entries.header(slot)):
            offset = slot.path.stat().st_size - sum(header["lengths"])
            return _unpacked(header, np.asarray(np.memmap(slot.path, np.uint8, "c", offset)))
        return _unpacked(*self.entries.entry(slot, lambda: self._read(row)))

    def fill(self, rows: Dataset | Sequence[Row], *, verify: bool = True, **options: Any) -> CacheReport:
        """As `fill_cache`, with its options. Unless `verify`, only the headers of existing entries are read."""
        return fill_rows(rows, self.entries, self._fill, lambda row: None if verify else self._look_up(row), **options)

    def _look_up(self, row: Row) -> Filled | None:
        with suppress(InputError):  # `_fill` raises it again, and it is reported then
            if header := self.entries.header(self._slot(row)):
                return Filled.reused(header)
        return None

    def _fill(self, row: Row) -> Filled:
        return fill_entry(self.entries, self._slot(row), lambda: self._read(row))[1]

    def _slot(self, row: Row) -> Slot | None:
        scan, mask = self.entries.scan_slot(row), source_of(row, "segmentation")
        if not (scan and mask):
            return None
        # Outside NIfTI, segments may be numbered by the sidecar's names.
        names = "" if mask[0].lower().endswith(NIFTI_SUFFIXES) else str(labels_of(row, "segmentation_labels") or "")
        return slot_for(self.entries.staging, "labelled", mask, [], scan, names)

    def _read(self, row: Row) -> tuple[Header, np.ndarray]:
        if not has_segmentation(row):
            remedy = "Give every row the path of its label map in the `segmentation` column, or drop those without."
            raise ManifestError("has no segmentation to train on", remedy, source=name_of(row))
        scan = resample_full_fov(scan_of(row), self.grid)
        labels = segmentation_of(row, scan)
        assert labels is not None
        labels = np.ascontiguousarray(labels, "u1" if labels.max() < 256 else "<u2")
        points = _points_in(labels)
        header, voxels = packed_scan(scan)
        parts = [np.concatenate([np.empty(0, "<i8"), *points.values()]), voxels, labels]
        header |= {
            "ids": list(points),
            "points": [len(indices) for indices in points.values()],
            "label_type": labels.dtype.str,
            "lengths": [part.nbytes for part in parts],
        }
        return header, np.concatenate([part.ravel().view(np.uint8) for part in parts])


def _points_in(labels: np.ndarray) -> dict[int, np.ndarray]:
    """A random sample of each id's voxels, found once so that no patch has to search the mask."""
    marked = np.flatnonzero(labels)
    ids, rng = labels.ravel()[marked], np.random.default_rng(0)
    return {
        label: rng.choice(marked[ids == label], min(count, POINTS_PER_LABEL), replace=False).astype("<i8")
        for label, count in enumerate(np.bincount(ids).tolist())
        if count
    }


def _unpacked(header: Header, payload: np.ndarray) -> LabelledScan:
    points, voxels, labels = np.split(payload, np.cumsum(header["lengths"][:-1]))
    samples = np.split(points.view("<i8"), np.cumsum(header["points"], dtype=int))[:-1]
    labels = labels.view(header["label_type"]).reshape(header["shape"])
    return LabelledScan(unpacked_scan(header, voxels), labels, dict(zip(header["ids"], samples, strict=True)))
