"""Resampled scans and organ masks, kept on disk."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from ctvlp.core.files import StrPath, atomic_path, cache_directory, make_private
from ctvlp.data.cache.earlier import doubts_from_warnings, is_earlier, regions_from_voxels, upgraded
from ctvlp.data.cache.entries import (
    Entry,
    Header,
    Slot,
    entry_path,
    pointer_to,
    read_entry,
    read_header,
    slot_for,
    write_entry,
)
from ctvlp.data.cache.stamps import read_stub, source_of
from ctvlp.data.dataset.rows import (
    FETCH,
    PREPARE_AGAIN,
    Row,
    has_organ_mask,
    labels_of,
    mask_options,
    organs_of,
    reading_options,
    scan_of,
)
from ctvlp.data.manifest.columns import is_prepared
from ctvlp.errors import Doubt, OutputError, VolumeError, warn
from ctvlp.volumes import CTVolumeProcessor, Resampled, ScanFile

_PLAIN_FIELDS = ("cropped", "series", "patient", "shift", "is_phantom")


def packed_scan(scan: Resampled) -> Entry:
    dtype = "<f4" if scan.voxels.is_floating_point() else "<i2"
    voxels = np.ascontiguousarray(scan.voxels.numpy(), dtype)
    geometry = {"affine": scan.affine.tolist(), "spacing": scan.source_spacing, "extent": scan.source_extent}
    fields = {name: getattr(scan, name) for name in (*_PLAIN_FIELDS, "doubts", "regions", "chosen_for")}
    return {"shape": voxels.shape, "dtype": dtype, **geometry, "frame": scan.frame_of_reference, **fields}, voxels


def unpacked_scan(header: Header, payload: np.ndarray) -> Resampled:
    voxels = payload.view(header.get("dtype", "<i2")).reshape(header["shape"])
    regions = regions_from_voxels(header, voxels) if is_earlier(header) else header["regions"]
    chosen_for = header.get("chosen_for")
    return Resampled(
        voxels=torch.from_numpy(voxels),
        affine=np.array(header["affine"]),
        source_spacing=tuple(header["spacing"]),
        source_extent=tuple(header["extent"]),
        frame_of_reference=header.get("frame", ""),
        doubts=tuple(stored_doubts(header)),
        regions=None if regions is None else tuple(regions),
        chosen_for=None if chosen_for is None else tuple(chosen_for),
        **{name: header[name] for name in _PLAIN_FIELDS if name in header},
    )


def stored_doubts(header: Header) -> list[Doubt]:
    return doubts_from_warnings(header) if is_earlier(header) else [Doubt(*pair) for pair in header.get("doubts", ())]


def packed_organs(masks: np.ndarray) -> tuple[Header, np.ndarray]:
    return {"shape": masks.shape}, np.packbits(masks)


def prepared_entries(stub: Path) -> dict[Path, Header]:
    """The undamaged scan entries beside a prepared scan's stub: one for each grid."""
    read_stub(stub)  # raises if the stub is damaged
    files = sorted(stub.parent.glob(f"{stub.stem}.*.scan"))
    return {file: header for file in files if (header := read_header(file, None))}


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
        """The scan of a row of `load_studies`, on the grid. It is decoded and stored if the cache lacks it."""
        entry = self.entry(self.scan_slot(row), lambda: packed_scan(self.decode(row)))
        return dataclasses.replace(unpacked_scan(*entry), settings=self.volume_processor.grid_settings())

    def read(self, row: Row, *, store: bool = False) -> Resampled:
        """A row's scan for inference. Like `load`, it warns of no doubt, and is thread-safe.

        An entry that an earlier release made is not used, since it may lack a doubt.

        Args:
            row: A row of `load_studies`.
            store: Add the scan to the cache if it has to be decoded.

        Example:
            >>> cache.read({"volume": "scan.nii.gz"}).doubts
        """
        slot = self.scan_slot(row)
        entry = slot and read_entry(slot.path, slot.state)
        if slot and entry and self._is_usable(slot, entry[0]) and not entry[0].get("is_upgraded"):
            return dataclasses.replace(unpacked_scan(*entry), settings=self.volume_processor.grid_settings())
        if store:
            self._require_no_crash(slot)
        scan = self.decode(row)
        if store:
            self.warn_once(self.store(slot, *packed_scan(scan)))
        return scan

    def load_organs(self, row: Row, organs: Sequence[str]) -> np.ndarray | None:
        """Booleans (organs, depth, height, width) on the scan's grid, or None if the row has no `organ_mask`."""
        if not has_organ_mask(row):
            return None
        header, bits = self.organ_entry(row, organs, self.load(row))
        return np.unpackbits(bits, count=int(np.prod(header["shape"]))).view(bool).reshape(header["shape"])

    def organ_entry(self, row: Row, organs: Sequence[str], scan: Resampled) -> Entry:
        """The same masks at one bit a voxel, with their `shape` in the header."""
        slot = self.organ_slot(row, organs, self.scan_slot(row))
        return self.entry(slot, lambda: packed_organs(organs_of(row, organs, scan)))

    def decode(self, row: Row) -> Resampled:
        """The row's scan from its source, without the cache."""
        if is_prepared(row.get("volume")) and FETCH not in row:
            stub, wanted = Path(row["volume"]), self.volume_processor.grid_settings()
            grids = [header["grid"] for header in prepared_entries(stub).values()]
            if (slot := self.scan_slot(row)) and self.header(slot):
                raise VolumeError("is damaged", f"Copy it again, or remove it. {PREPARE_AGAIN}", source=slot.path)
            if grids and wanted not in grids:
                names = [name for name in wanted | grids[0] if wanted.get(name) != grids[0].get(name)]
                how = "; ".join(f"{name} {grids[0].get(name)}, not {wanted.get(name)}" for name in names)
                cause = f"was prepared for another grid than this model's ({how})"
                raise VolumeError(cause, PREPARE_AGAIN, source=stub)
        return self.volume_processor.read(scan_of(row), **mask_options(row, self.volume_processor))

    def entry(self, slot: Slot | None, make: Callable[[], Entry]) -> Entry:
        """The slot's entry, or else a new one. A source that crashed its reader before is not tried here."""
        if entry := self.find(slot):
            return entry
        self._require_no_crash(slot)
        header, payload = make()
        self.warn_once(self.store(slot, header, payload))
        return header, payload

    def note_crash(self, row: Row, message: str | None) -> None:
        """Have `load` raise a `VolumeError`, which can be skipped, until the scan changes. None removes the note."""
        if source := source_of(row, "volume"):
            note = entry_path(self.staging, "crash", [source.name])
            text = f"{message} `ctvlp prepare` tries it again."
            header = {"state": source.state, "sources": [source.name], "message": text}
            with suppress(OSError, OutputError):
                write_entry(note, header, np.zeros(1, np.uint8), self.staging) if message else note.unlink()

    def _require_no_crash(self, slot: Slot | None) -> None:
        for source in slot.sources[:1] if slot else ():
            if note := read_header(entry_path(self.staging, "crash", [source.name]), source.state):
                raise VolumeError(note["message"])

    def _is_usable(self, slot: Slot, header: Header) -> bool:
        """Whether an entry has its doubts, and was not chosen or centred for other regions than this processor's."""
        chosen_for = header.get("chosen_for")
        is_for_these_regions = chosen_for is None or tuple(chosen_for) == self.volume_processor.regions
        return slot.is_prepared or (is_for_these_regions and not is_earlier(header))

    def find(self, slot: Slot | None) -> Entry | None:
        """The slot's entry if it is valid; or one made earlier from the same content, which is moved there."""
        if not slot:
            return None
        if (entry := read_entry(slot.path, slot.state)) and self._is_usable(slot, entry[0]):
            return entry
        if slot.is_prepared or not (found := self._same_content(slot)):
            return None
        path, entry = found
        entry = upgraded(slot, entry) if is_earlier(entry[0]) else entry
        if not entry or not self._is_usable(slot, header := entry[0]):
            return None
        sources = header.get("sources") or slot.paths
        for before, now in zip(sources, slot.paths, strict=True):
            for messages in header.get("remarks", {}).values():
                messages[:] = [message.replace(before, now) for message in messages]
        if not self.store(slot, *entry) and path != slot.path and not all(map(os.path.exists, sources)):
            with suppress(OSError):
                path.unlink()
        return entry

    def _same_content(self, slot: Slot) -> tuple[Path, Entry] | None:
        """An entry of an earlier release for these sources, or one made before they were moved, copied or touched."""
        if (entry := read_entry(slot.path, None)) and is_earlier(entry[0]):
            state = slot.sources[0].state  # format 2 appended its reader's version
            if entry[0]["state"] in ((slot.state,) if len(slot.sources) > 1 else (state, f"{state} reader 2 ")):
                return slot.path, entry
        if pointer := pointer_to(slot, self.staging):
            with suppress(OSError, ValueError):
                path = self.staging / pointer.read_text()
                if (entry := read_entry(path, None)) and entry[0].get("content") == pointer.name:
                    return path, entry
        return None

    # A slot must be taken before its source is read: then a source that changes meanwhile leaves a stale entry.

    def scan_slot(self, row: Row) -> Slot | None:
        """None for what cannot be cached: an image in memory, or a file that is not there."""
        if not (source := source_of(row, "volume")):
            return None
        declared = ScanFile(source.name, **options) if (options := reading_options(row)) else None
        reading = declared and dataclasses.astuple(declared)[1:]
        slot = slot_for(self.staging, "scan", source, [reading, self.volume_processor.grid_settings()])
        if not (self.volume_processor.takes_organ_mask and has_organ_mask(row)):
            return slot
        mask = source_of(row, "organ_mask")
        return mask and slot_for(self.staging, "scan", mask, [labels_of(row, "organ_labels")], slot)

    def organ_slot(self, row: Row, organs: Sequence[str], scan: Slot | None) -> Slot | None:
        if not scan or not (source := source_of(row, "organ_mask")):
            return None
        settings = [list(organs), labels_of(row, "organ_labels")]
        if not scan.is_prepared and (self.header(scan) or {}).get("chosen_for") is not None:
            settings.append(self.volume_processor.regions)  # they place the grid
        return slot_for(self.staging, "organs", source, settings, scan)

    def header(self, slot: Slot | None) -> Header | None:
        header = slot and read_header(slot.path, slot.state)
        return header if slot and header and self._is_usable(slot, header) else None

    def store(self, slot: Slot | None, header: Header, payload: np.ndarray) -> str | None:
        """Write an entry. Returns the reason if it could not be written."""
        if not slot:
            return None
        if slot.is_prepared:
            staging, pointer = slot.path.parent, None
            origin: Header = {"grid": self.volume_processor.grid_settings()}
        else:
            staging, pointer = self.staging, pointer_to(slot, self.staging)
            origin = {"sources": slot.paths, "content": pointer and pointer.name}
        try:
            make_private(staging, is_folder=True)  # which also hides what an earlier release left readable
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
