"""Resampled scans and organ masks, kept on disk."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ctvlp.core.files import StrPath, cache_directory
from ctvlp.data.cache.diagnostics import Diagnostics
from ctvlp.data.cache.entries import FORMAT_VERSION, Header, read_entry, read_header, write_entry
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.dataset.rows import Row, has_organ_mask, labels_of, organs_of, reading_options, scan_of
from ctvlp.errors import OutputError, warn
from ctvlp.volumes import CTVolumeProcessor, Resampled, ScanFile

_RELEASE = version("ctvlp")  # in every key, since a release may mend a reader


class Slot(NamedTuple):
    """Where an entry belongs, and the state that its sources must have had.

    The state is not in the name, so the entry of a changed scan replaces the old one.
    """

    path: Path
    state: str


def packed_scan(scan: Resampled) -> tuple[Header, np.ndarray]:
    voxels = np.ascontiguousarray(scan.voxels.numpy(), "<i2")
    geometry = {"affine": scan.affine.tolist(), "spacing": scan.source_spacing, "extent": scan.source_extent}
    return {"shape": voxels.shape, **geometry, "cropped": scan.cropped}, voxels


def unpacked_scan(header: Header, payload: np.ndarray) -> Resampled:
    return Resampled(
        voxels=torch.from_numpy(payload.view("<i2").reshape(header["shape"])),
        affine=np.array(header["affine"]),
        source_spacing=tuple(header["spacing"]),
        source_extent=tuple(header["extent"]),
        cropped=header.get("cropped", 0.0),
    )


def packed_organs(masks: np.ndarray) -> tuple[Header, np.ndarray]:
    return {"shape": masks.shape}, np.packbits(masks)


def stored_remarks(header: Header | None) -> Diagnostics:
    """What the readers said when an entry was made."""
    return Diagnostics(**(header or {}).get("remarks", {}))


class VolumeCache:
    """Gives each row's scan on a processor's grid, and decodes it only the first time.

    An entry is served only while its source files, reading options and grid are as they were. A damaged entry is made
    again. If entries cannot be written, there is one warning and scans are decoded each time.

    Args:
        volume_processor: Defines the grid.
        directory: By default $CTVLP_CACHE, or else ~/.cache/ctvlp. Any number of runs and grids may share it.

    Example:
        >>> cache = VolumeCache(processor.feature_extractor)
        >>> cache.load(data["train"][0]).voxels  # int16 HU, (depth, height, width)
    """

    def __init__(self, volume_processor: CTVolumeProcessor, directory: StrPath | None = None) -> None:
        self.volume_processor = volume_processor
        self.directory = cache_directory() if directory is None else Path(directory).expanduser().absolute()
        self.staging = self.directory / "volumes"
        self._has_warned = False

    def load(self, row: Row) -> Resampled:
        """The scan of a row of `load_studies`, on the grid."""
        slot = self.scan_slot(row)
        if scan := self.stored_scan(slot):
            return dataclasses.replace(scan, settings=self.volume_processor.grid_settings())
        scan = self.volume_processor.resample(scan_of(row))
        self.warn_once(self.store_scan(slot, scan))
        return scan

    def load_organs(self, row: Row, organs: Sequence[str]) -> np.ndarray | None:
        """Booleans (organs, depth, height, width) on the scan's grid, or None if the row has no `organ_mask`."""
        if not has_organ_mask(row):
            return None
        slot = self.organ_slot(row, organs, self.scan_slot(row))
        if slot and (entry := read_entry(*slot)):
            shape = entry[0]["shape"]
            return np.unpackbits(entry[1], count=int(np.prod(shape))).view(bool).reshape(shape)
        masks = organs_of(row, organs, self.load(row))
        self.warn_once(self.store_organs(slot, masks))
        return masks

    # A slot must be taken before its source is read: then a source that changes meanwhile leaves a stale entry.

    def scan_slot(self, row: Row) -> Slot | None:
        """None for what cannot be cached: an image in memory, or a file that is not there."""
        if not (source := source_of(row, "volume")):
            return None
        declared = ScanFile(source[0], **options) if (options := reading_options(row)) else None
        reading = declared and dataclasses.astuple(declared)[1:]
        return self.slot("scan", [source[0], reading, self.volume_processor.grid_settings()], source[1])

    def organ_slot(self, row: Row, organs: Sequence[str], scan: Slot | None) -> Slot | None:
        if not scan or not (source := source_of(row, "organ_mask")):
            return None
        key = [scan.path.name, source[0], list(organs), labels_of(row, "organ_labels")]
        return self.slot("organs", key, scan.state + source[1])

    def slot(self, kind: str, key: list[Any], state: str) -> Slot:
        name = hashlib.sha256(json.dumps([FORMAT_VERSION, _RELEASE, key], sort_keys=True).encode()).hexdigest()[:32]
        return Slot(self.staging / f"{name[:2]}/{name[2:]}.{kind}", state)

    @staticmethod
    def header(slot: Slot | None) -> Header | None:
        return read_header(*slot) if slot else None

    @staticmethod
    def stored_scan(slot: Slot | None) -> Resampled | None:
        if not slot or not (entry := read_entry(*slot)):
            return None
        return unpacked_scan(*entry)

    def store_scan(self, slot: Slot | None, scan: Resampled, remarks: Diagnostics | None = None) -> str | None:
        """Returns the reason, if the entry could not be written."""
        return self.store(slot, *packed_scan(scan), remarks)

    def store_organs(self, slot: Slot | None, masks: np.ndarray, remarks: Diagnostics | None = None) -> str | None:
        return self.store(slot, *packed_organs(masks), remarks)

    def store(
        self, slot: Slot | None, header: Header, payload: np.ndarray, remarks: Diagnostics | None = None
    ) -> str | None:
        if not slot:
            return None
        if remarks and (remarks.warnings or remarks.notes):
            header["remarks"] = dataclasses.asdict(remarks)
        try:
            write_entry(slot.path, {"state": slot.state, **header}, payload, self.staging)
        except OutputError as error:
            return getattr(error.__cause__, "strerror", None) or str(error)
        return None

    def warn_once(self, write_error: str | None) -> None:
        if write_error and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.directory}: the cache cannot be written ({write_error}), so scans will be decoded each time "
                "they are used. Free some space, or set CTVLP_CACHE to another folder."
            )
