"""Sparing a decode when a source has only been moved, copied or touched, or when ctvlp has been upgraded."""

import os
from pathlib import Path

import numpy as np

from ctvlp.data.cache.diagnostics import capture_warnings
from ctvlp.data.cache.entries import Entry, Header, read_entry
from ctvlp.data.cache.slots import Slot, digest, reader_mark
from ctvlp.data.cache.stamps import content_of
from ctvlp.errors import InputError
from ctvlp.volumes import ScanFile
from ctvlp.volumes.io.reading import open_scan
from ctvlp.volumes.spatial.grid import Geometry

POINTERS = "by-content"


def pointer_to(slot: Slot, staging: Path) -> Path | None:
    """The file that names the newest entry made from the same content and settings, wherever the sources lay."""
    if not 0 < len(slot.paths) == len(slot.sources) or not all(contents := list(map(content_of, slot.sources))):
        return None
    name = digest([contents, list(map(reader_mark, slot.sources)), slot.settings])
    return staging / POINTERS / name[:2] / name


def earlier_entry(slot: Slot, staging: Path) -> tuple[Entry, Path | None] | None:
    """An entry that holds what belongs in `slot`, and its file if the scan that it was made from is gone."""
    if len(slot.sources) == 1 and reader_mark(slot.sources[0]) == " reader 2 ":
        entry = read_entry(slot.path, slot.sources[0].state)
        if entry and _reads_as_before(slot, entry[0]):
            return entry, None
    if not (pointer := pointer_to(slot, staging)):
        return None
    try:
        path = staging / pointer.read_text()
    except (OSError, ValueError):
        return None
    if not (entry := read_entry(path, None)) or entry[0].get("content") != pointer.name:
        return None
    header = entry[0]
    for old, new in zip(header["sources"], slot.paths, strict=True):
        for messages in header.get("remarks", {}).values():
            messages[:] = [message.replace(old, new) for message in messages]
    return entry, None if all(map(os.path.exists, header["sources"])) else path


def _reads_as_before(slot: Slot, header: Header) -> bool:
    """Whether version 1's entry stands. The corrections since either move or resize a scan, or come with a warning."""
    with capture_warnings() as remarks:
        try:
            stream = open_scan(ScanFile(slot.sources[0].name, *(slot.settings[1] or ())))
        except InputError:
            return False
    frame = Geometry.of(stream.shape, stream.affine)
    centre = np.array(header["affine"])[:3] @ [*(np.array(header["shape"][::-1]) - 1) / 2, 1]
    then = [header["spacing"][::-1], header["extent"][::-1], centre]
    now = [frame.spacing, frame.spacing * frame.shape, frame.centre]
    return not (remarks.warnings or header.get("remarks", {}).get("warnings")) and np.allclose(then, now, 0, 1e-6)
