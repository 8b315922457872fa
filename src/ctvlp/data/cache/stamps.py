"""Telling whether a source has changed, without reading it."""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ctvlp.data.dataset.rows import Row
from ctvlp.data.manifest.columns import bytes_column
from ctvlp.errors import VolumeError
from ctvlp.volumes.io.dicom.files import is_dicomdir, walk_files

_SECOND = 1_000_000_000
_CLOCK_TICK = _SECOND // 50


def source_of(row: Row, column: str) -> tuple[str, str] | None:
    """Which source a path column means, and its present state. None for an image in memory, or one that is missing."""
    if (content := row.get(bytes_column(column))) is not None:
        return hashlib.sha256(content).hexdigest(), "embedded"
    path = row.get(column)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        return None
    path = Path(path).absolute()
    try:
        return str(path), _state(path)
    except (OSError, ValueError, VolumeError):  # the reader will say what is wrong
        return None


def _files(path: Path) -> Iterable[Path]:
    """Every file that reading `path` may open."""
    name = path.name.lower()
    if path.is_dir():
        return sorted(walk_files(path))
    if is_dicomdir(path):
        return sorted(walk_files(path.parent))
    if name.endswith((".mhd", ".mha", ".nhdr", ".nrrd")):
        from ctvlp.volumes.io.itk import data_files

        return [path, *data_files(path)]
    for own, other in ((".hdr", ".img"), (".img", ".hdr"), (".HDR", ".IMG"), (".IMG", ".HDR")):
        stem, found, rest = path.name.rpartition(own)
        if found and rest.lower() in ("", ".gz"):
            return [path, path.with_name(stem + other + rest)]
    return [path]


def _state(path: Path) -> str:
    """The change time is there because it cannot be set back, as the modification time is by `cp -p` and rsync."""
    path.stat()
    digest, newest = hashlib.sha256(), 0
    for file in _files(path):
        try:
            status = file.stat()
        except FileNotFoundError:  # a dead link among DICOM files
            continue
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0"))
        newest = max(newest, status.st_ctime_ns)
    _outlast(newest)
    return digest.hexdigest()[:32]


def _outlast(changed_ns: int) -> None:
    """Wait until the file system's clock has moved on, or a second write in the same tick would look like the first."""
    tick = 2 * _SECOND if changed_ns % _SECOND == 0 else _CLOCK_TICK
    if 0 <= (age := time.time_ns() - changed_ns) < tick:
        time.sleep((tick - age) / _SECOND)
