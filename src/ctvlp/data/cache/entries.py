"""The cache's files: a checksum, a JSON header and raw bytes. Each appears whole, and only its owner can read it."""

import json
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from isal.isal_zlib import crc32

from ctvlp.core.files import atomic_path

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
