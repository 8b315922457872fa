"""Notes on scans that could not be read, so that a later run does not meet them midway."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from ctvlp.data.cache.entries import write_entry
from ctvlp.data.cache.slots import crash_note
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import OutputError

FOLDER = "unreadable"


def remember(paths: Iterable[str], cache: VolumeCache) -> None:
    """Leave an empty file in the cache for each scan. It is only a hint to try it early, so it cannot go stale."""
    with suppress(OSError):
        for path in paths:
            (cache.directory / FOLDER).mkdir(parents=True, exist_ok=True)
            (cache.directory / FOLDER / _name(path)).touch()


def remembered(cache: VolumeCache) -> Callable[[str], bool]:
    names = {path.name for path in cache.directory.glob(f"{FOLDER}/*")}
    return lambda path: bool(names) and _name(path) in names


def note_crash(row: Row, message: str | None, cache: VolumeCache) -> None:
    """Have `cache.load` raise a `VolumeError`, which can be skipped, until the scan changes. None takes that back."""
    if not (source := source_of(row, "volume")):
        return
    note = crash_note(cache.staging, source)
    header = {"state": source.state, "sources": [source.name], "message": f"{message} `ctvlp prepare` tries it again."}
    with suppress(OSError, OutputError):
        write_entry(note, header, np.zeros(1, np.uint8), cache.staging) if message else note.unlink()


def _name(path: str) -> str:
    return hashlib.blake2b(ascii(path).encode(), digest_size=8).hexdigest()
