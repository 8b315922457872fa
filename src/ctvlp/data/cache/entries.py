"""Where the cache's entries belong, and their files: a checksum, a JSON header and raw bytes.

Each file appears whole, and only its owner can read it.
"""

import hashlib
import json
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from ctvlp.core.files import atomic_path
from ctvlp.data.cache.stamps import EMBEDDED, Source, content_of
from ctvlp.data.manifest.columns import is_prepared

FORMAT_VERSION = 1
_MAGIC = b"CTVL"
_PREFIX = struct.Struct("<4sIIIQI")  # magic, version, then the length and CRC of the header, and of the payload
_LONGEST_HEADER = 1 << 20

Header = dict[str, Any]
Entry = tuple[Header, np.ndarray]


def write_entry(path: Path, header: Header, payload: np.ndarray, staging: Path) -> None:
    text, data = json.dumps(header, separators=(",", ":")).encode(), np.ascontiguousarray(payload).data.cast("B")
    prefix = _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(text), crc32(text), len(data), crc32(data))
    with atomic_path(path, overwrite=True, staging=staging, private=True) as partial, partial.open("wb") as file:
        file.writelines([prefix, text, data])


def read_entry(path: Path, state: str | None, *, with_payload: bool = True) -> Entry | None:
    """An entry's header and bytes. None if it is missing or damaged, or if a `state` is given and differs."""
    with suppress(OSError, ValueError, struct.error), path.open("rb") as file:
        magic, version, header_length, header_checksum, length, checksum = _PREFIX.unpack(file.read(_PREFIX.size))
        is_whole = os.fstat(file.fileno()).st_size == _PREFIX.size + header_length + length
        if (magic, version) != (_MAGIC, FORMAT_VERSION) or header_length > _LONGEST_HEADER or not is_whole:
            return None
        text = file.read(header_length)
        header = json.loads(text) if crc32(text) == header_checksum else None
        if not header or state not in (None, header["state"]):
            return None
        payload = np.empty(length if with_payload else 0, np.uint8)
        if not with_payload or (file.readinto(payload.data) == length and crc32(payload.data) == checksum):
            return header, payload
    return None


def read_header(path: Path, state: str | None) -> Header | None:
    entry = read_entry(path, state, with_payload=False)
    return entry[0] if entry else None


def format_of(path: Path) -> int | None:
    """The format that a file says it is an entry in, even a damaged one; None for any other file."""
    with path.open("rb") as file:
        start = file.read(8)
    return int.from_bytes(start[4:], "little") if start.startswith(_MAGIC) else None


# Raise one whenever the same file would be read as other voxels. `RESAMPLER_VERSION` is among the grid's settings.
NIFTI_READER_VERSION = 1  # NumPy files too
OTHER_READER_VERSION = 3
_KEY_PREFIX = [1, "0.1.0"]  # changing it would lose every entry


class Slot(NamedTuple):
    """An entry's file, and what is to be in it.

    Attributes:
        path: The state is not in the name, so the entry of a changed scan replaces the old one.
        state: Of the sources, with their readers' versions.
        sources: The scan, and for a mask's entry then the mask.
        settings: All else that decides the entry's content, as JSON.
    """

    path: Path
    state: str
    sources: tuple[Source, ...]
    settings: list[Any]

    @property
    def is_prepared(self) -> bool:
        return all(is_prepared(source.name) for source in self.sources)

    @property
    def paths(self) -> list[str]:
        return [source.name for source in self.sources if source.state != EMBEDDED]


def slot_for(
    staging: Path, kind: str, source: Source, settings: list[Any], scan: Slot | None = None, names: str = ""
) -> Slot:
    """The slot of a scan, or of a mask on the grid of `scan`: in the cache, or beside the stub of a prepared scan."""
    sources = (*(scan.sources if scan else ()), source)
    state = (scan.state if scan else "") + source.state + reader_mark(source) + names
    all_settings = [kind, *(scan.settings[1:] if scan else ()), *settings, names]
    key = [*([scan.path.name] if scan else []), source.name, *settings]
    slot = Slot(entry_path(staging, kind, key), state, sources, all_settings)
    if slot.is_prepared:
        return slot._replace(path=Path(sources[0].name).with_suffix(f".{digest(all_settings)[:12]}.{kind}"))
    return slot


def pointer_to(slot: Slot, staging: Path) -> Path | None:
    """The file that names the newest entry made from the same content and settings, wherever the sources were."""
    if not 0 < len(slot.paths) == len(slot.sources) or not all(contents := list(map(content_of, slot.sources))):
        return None
    name = digest([contents, list(map(reader_mark, slot.sources)), slot.settings])
    return staging / "by-content" / name[:2] / name


def entry_path(staging: Path, kind: str, key: list[Any]) -> Path:
    name = digest([*_KEY_PREFIX, key])
    return staging / f"{name[:2]}/{name[2:]}.{kind}"


def reader_mark(source: Source) -> str:
    """Blank for version 1, and in a prepared folder, whose entries cannot be made again after an upgrade."""
    is_nifti = source.state == EMBEDDED or source.name.lower().endswith((".nii", ".nii.gz", ".npy", ".npz"))
    version = NIFTI_READER_VERSION if is_nifti else OTHER_READER_VERSION
    return "" if version == 1 or is_prepared(source.name) else f" reader {version} "


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
