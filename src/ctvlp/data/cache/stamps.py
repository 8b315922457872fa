"""Telling whether a source has changed: by its sizes and dates, and where those differ, by its content."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ctvlp.core.validation import require_format
from ctvlp.data.dataset.rows import PREPARE_AGAIN, Row
from ctvlp.data.manifest.columns import bytes_column, is_prepared
from ctvlp.errors import VolumeError
from ctvlp.volumes.io.dicom.files import is_dicomdir, walk_files

STUB_FORMAT_VERSION = 1
EMBEDDED = "embedded"
_LARGEST_HASHED = 2**31  # more is an archive of many scans, and reading it all for each would cost more than decoding
_SECOND = 1_000_000_000
_CLOCK_TICK = _SECOND // 50


class Source(NamedTuple):
    """A path with its present state. An embedded image has a digest for its name."""

    name: str
    state: str


def source_of(row: Row, column: str) -> Source | None:
    """Which source a path column means. None for an image in memory, or one that is missing."""
    if (content := row.get(bytes_column(column))) is not None:
        return Source(hashlib.sha256(content).hexdigest(), EMBEDDED)
    path = row.get(column)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        return None
    path = Path(path).absolute()
    try:
        return Source(str(path), read_stub(path)["content"] if is_prepared(path) else _state(path))
    except (OSError, ValueError):  # the reader will say what is wrong
        return None


def read_stub(path: Path) -> dict[str, Any]:
    """What a prepared folder records of a source: its `content`, as a digest, and the `state` that it was in."""
    try:
        stub = json.loads(path.read_bytes())
        require_format(stub["format_version"], STUB_FORMAT_VERSION, path, VolumeError)
        return {"content": str(stub["content"]), "state": stub["state"]}
    except VolumeError:
        raise
    except OSError as error:
        raise VolumeError(
            f"cannot be read ({error.strerror})", "Copy the whole prepared folder.", source=path
        ) from None
    except (ValueError, KeyError, TypeError):
        raise VolumeError("is damaged", PREPARE_AGAIN, source=path) from None


def content_of(source: Source) -> str | None:
    """A digest of the source's files, whatever its path. None if they are too large, or have changed since."""
    try:
        content = _content(source)
        return content if _state(Path(source.name)) == source.state else None
    except (OSError, ValueError):
        return None


@lru_cache(64)
def _content(source: Source) -> str | None:
    path, digest = Path(source.name), hashlib.sha256()
    files = list(source_files(path))
    if sum(file.stat().st_size for file in files) > _LARGEST_HASHED or not all(map(Path.is_file, files)):
        return None
    for file in files:  # names choose the reader, and order the pictures in a folder
        name = os.path.relpath(file, path) if file != path else path.with_suffix("").suffix + path.suffix
        with file.open("rb") as opened:
            digest.update(os.fsencode(f"{name}\0") + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:32]


def source_files(path: Path) -> Iterable[Path]:
    """Every file that reading `path` may open."""
    name = path.name.lower()
    if path.is_dir():
        return sorted(walk_files(path))
    if is_dicomdir(path):
        return sorted(walk_files(path.parent))
    if name.endswith((".mhd", ".mha", ".nhdr", ".nrrd")):
        from ctvlp.volumes.io.itk import data_files

        return [path, *data_files(path)]
    for suffix, other in ((".hdr", ".img"), (".img", ".hdr"), (".HDR", ".IMG"), (".IMG", ".HDR")):
        stem, found, rest = path.name.rpartition(suffix)
        if found and rest.lower() in ("", ".gz"):
            return [path, path.with_name(stem + other + rest)]
    return [path]


def _state(path: Path) -> str:
    """A digest of the files' sizes and dates. `cp -p` and rsync can set back the mtime, but not the ctime."""
    path.stat()
    digest, newest = hashlib.sha256(), 0
    for file in source_files(path):
        try:
            status = file.stat()
        except FileNotFoundError:  # a dead link among DICOM files
            continue
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0"))
        newest = max(newest, status.st_ctime_ns)
    _wait_for_clock(newest)
    return digest.hexdigest()[:32]


def _wait_for_clock(changed_ns: int) -> None:
    """Wait until the file system's clock has moved on, or a second write in the same tick would look like the first."""
    tick = 2 * _SECOND if changed_ns % _SECOND == 0 else _CLOCK_TICK
    if 0 <= (age := time.time_ns() - changed_ns) < tick:
        time.sleep((tick - age) / _SECOND)
