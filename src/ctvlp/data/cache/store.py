"""Resampled scans and organ masks, kept on disk."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctvlp.core.files import StrPath, atomic_path, cache_directory
from ctvlp.data.cache.diagnostics import Diagnostics
from ctvlp.data.cache.entries import Entry, Header, read_entry, read_header, write_entry
from ctvlp.data.cache.reuse import earlier_entry, pointer_to
from ctvlp.data.cache.slots import Slot, crash_note, entry_path, slot_for
from ctvlp.data.cache.stamps import read_stub, source_of
from ctvlp.data.dataset.rows import (
    FETCH,
    PREPARE_AGAIN,
    Row,
    has_organ_mask,
    labels_of,
    organs_of,
    reading_options,
    scan_of,
)
from ctvlp.data.manifest.columns import is_prepared
from ctvlp.errors import OutputError, VolumeError, warn
from ctvlp.volumes import CTVolumeProcessor, Resampled, ScanFile


def packed_scan(scan: Resampled) -> tuple[Header, np.ndarray]:
    voxels = np.ascontiguousarray(scan.voxels.numpy(), "<i2")
    geometry = {"affine": scan.affine.tolist(), "spacing": scan.source_spacing, "extent": scan.source_extent}
    return {"shape": voxels.shape, **geometry, "cropped": scan.cropped, "frame": scan.frame_of_reference}, voxels


def unpacked_scan(header: Header, payload: np.ndarray) -> Resampled:
    return Resampled(
        voxels=torch.from_numpy(payload.view("<i2").reshape(header["shape"])),
        affine=np.array(header["affine"]),
        source_spacing=tuple(header["spacing"]),
        source_extent=tuple(header["extent"]),
        cropped=header.get("cropped", 0.0),
        frame_of_reference=header.get("frame", ""),
    )


def packed_organs(masks: np.ndarray) -> tuple[Header, np.ndarray]:
    return {"shape": masks.shape}, np.packbits(masks)


def prepared_entries(stub: Path) -> dict[Path, Header]:
    """The sound scan entries beside a prepared scan's stub: one for each grid."""
    read_stub(stub)  # says so, if it is the stub that is at fault
    files = sorted(stub.parent.glob(f"{stub.stem}.*.scan"))
    return {file: header for file in files if (header := read_header(file, None))}


def stored_remarks(header: Header | None) -> Diagnostics:
    """What the readers said when an entry was made."""
    return Diagnostics(**(header or {}).get("remarks", {}))


class VolumeCache:
    """Gives each row's scan on a processor's grid, and decodes it only the first time.

    An entry is served only while its source files, reading options and grid are as they were. A damaged entry is made
    again. If entries cannot be written, there is one warning and scans are decoded each time. The rows of a prepared
    folder are served from that folder, and refused if it was prepared for another grid.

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
        entry = self.entry(self.scan_slot(row), lambda: packed_scan(self.decode(row)))
        return dataclasses.replace(unpacked_scan(*entry), settings=self.volume_processor.grid_settings())

    def load_organs(self, row: Row, organs: Sequence[str]) -> np.ndarray | None:
        """Booleans (organs, depth, height, width) on the scan's grid, or None if the row has no `organ_mask`."""
        if not has_organ_mask(row):
            return None
        slot = self.organ_slot(row, organs, self.scan_slot(row))
        header, bits = self.entry(slot, lambda: packed_organs(organs_of(row, organs, self.load(row))))
        return np.unpackbits(bits, count=int(np.prod(header["shape"]))).view(bool).reshape(header["shape"])

    def decode(self, row: Row) -> Resampled:
        """The row's scan from its source, past the cache."""
        if is_prepared(row.get("volume")) and FETCH not in row:
            stub, own = Path(row["volume"]), self.volume_processor.grid_settings()
            grids = [header["grid"] for header in prepared_entries(stub).values()]
            if (slot := self.scan_slot(row)) and self.header(slot):
                raise VolumeError("is damaged", f"Copy it again, or remove it. {PREPARE_AGAIN}", source=slot.path)
            if grids and own not in grids:
                names = [name for name in own | grids[0] if own.get(name) != grids[0].get(name)]
                how = "; ".join(f"{name} {grids[0].get(name)}, not {own.get(name)}" for name in names)
                raise VolumeError(
                    f"was prepared for another grid than this model's ({how})", PREPARE_AGAIN, source=stub
                )
        return self.volume_processor.resample(scan_of(row))

    def entry(self, slot: Slot | None, make: Callable[[], Entry]) -> Entry:
        """The slot's entry, or else a new one. A source that crashed its reader before is not tried here."""
        if entry := self.find(slot):
            return entry
        if (
            slot
            and slot.sources
            and (note := read_header(crash_note(self.staging, slot.sources[0]), slot.sources[0].state))
        ):
            raise VolumeError(note["message"])
        header, payload = make()
        self.warn_once(self.store(slot, header, payload))
        return header, payload

    def find(self, slot: Slot | None) -> Entry | None:
        """The slot's entry if it is sound; or one made earlier from the same content, which is moved there."""
        if not slot:
            return None
        if entry := read_entry(slot.path, slot.state):
            return entry
        if slot.is_prepared or not (earlier := earlier_entry(slot, self.staging)):
            return None
        entry, obsolete = earlier
        if not self.store(slot, *entry) and obsolete:
            with suppress(OSError):
                obsolete.unlink()
        return entry

    # A slot must be taken before its source is read: then a source that changes meanwhile leaves a stale entry.

    def scan_slot(self, row: Row) -> Slot | None:
        """None for what cannot be cached: an image in memory, or a file that is not there."""
        if not (source := source_of(row, "volume")):
            return None
        declared = ScanFile(source.name, **options) if (options := reading_options(row)) else None
        reading = declared and dataclasses.astuple(declared)[1:]
        return slot_for(self.staging, "scan", source, [reading, self.volume_processor.grid_settings()])

    def organ_slot(self, row: Row, organs: Sequence[str], scan: Slot | None) -> Slot | None:
        if not scan or not (source := source_of(row, "organ_mask")):
            return None
        return slot_for(self.staging, "organs", source, [list(organs), labels_of(row, "organ_labels")], scan)

    def slot(self, kind: str, key: list[Any], state: str) -> Slot:
        """The slot of any other kind of entry, whose sources the caller watches."""
        return Slot(entry_path(self.staging, kind, key), state, (), [])

    @staticmethod
    def header(slot: Slot | None) -> Header | None:
        return read_header(slot.path, slot.state) if slot else None

    @staticmethod
    def stored_scan(slot: Slot | None) -> Resampled | None:
        if not slot or not (entry := read_entry(slot.path, slot.state)):
            return None
        return unpacked_scan(*entry)

    def store_scan(self, slot: Slot | None, scan: Resampled, remarks: Diagnostics | None = None) -> str | None:
        return self.store(slot, *packed_scan(scan), remarks)

    def store_organs(self, slot: Slot | None, masks: np.ndarray, remarks: Diagnostics | None = None) -> str | None:
        return self.store(slot, *packed_organs(masks), remarks)

    def store(
        self, slot: Slot | None, header: Header, payload: np.ndarray, remarks: Diagnostics | None = None
    ) -> str | None:
        """Returns the reason, if the entry could not be written."""
        if not slot:
            return None
        if remarks and (remarks.warnings or remarks.notes):
            header["remarks"] = dataclasses.asdict(remarks)
        pointer = None if slot.is_prepared else pointer_to(slot, self.staging)
        origin: dict[str, Any] = {"sources": slot.paths, "content": pointer and pointer.name}
        if slot.is_prepared:
            origin = {"grid": self.volume_processor.grid_settings()}
        staging = slot.path.parent if slot.is_prepared else self.staging
        try:
            write_entry(slot.path, header | origin | {"state": slot.state}, payload, staging)
            if pointer:
                with atomic_path(pointer, overwrite=True, staging=staging) as partial:
                    partial.write_text(slot.path.relative_to(staging).as_posix())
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
