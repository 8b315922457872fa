"""The files of an export: a folder, a DICOMDIR, or a zip file, which is read in place and never unpacked."""

import os
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

import pydicom

from ctvlp.core.files import StrPath
from ctvlp.errors import VolumeError, warn

MAX_ZIP_FILES = 100_000
MAX_ZIP_BYTES = 32 << 30
MAX_MEMBER_BYTES = 2 << 30
_UNPACK = "Unpack it yourself, and give the folder."


class Entry(NamedTuple):
    """A file on disk or in a zip file. A member's `path` is the archive's followed by its name there."""

    path: Path
    archive: zipfile.ZipFile | None = None
    member: zipfile.ZipInfo | None = None

    def open(self) -> IO[bytes]:
        return self.archive.open(self.member) if self.archive and self.member else self.path.open("rb")

    def header(self, *keywords: str) -> pydicom.Dataset:
        """All that precedes the pixels, or only the named attributes."""
        with self.open() as file:
            return pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=list(keywords) or None)

    @property
    def size(self) -> int:
        return self.member.file_size if self.member else self.path.stat().st_size

    @property
    def on_disk(self) -> Path:
        return Path(str(self.archive.filename)) if self.archive else self.path


def export_files(path: Path) -> list[Entry]:
    """The files that a path stands for."""
    if path.is_dir():
        return [Entry(file) for file in walk_files(path)]
    if is_dicomdir(path):
        return [Entry(file) for file in _listed(path)]
    return _members(path) if is_zip(path) else [Entry(path)]


def walk_files(folder: StrPath) -> Iterator[Path]:
    """The files at any depth, in a fixed order, without hidden ones. Links are followed, each folder once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        base = Path(parent)
        yield from (base / name for name in sorted(names) if not name.startswith("."))


def is_dicomdir(path: Path) -> bool:
    return _disc_name(path.name) == "DICOMDIR"


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _disc_name(name: str) -> str:
    """Copies from a CD differ in case, and may keep its version suffix."""
    return re.sub(r"\.?(;1)?$", "", name).upper()


def _listed(dicomdir: Path) -> list[Path]:
    """The files that a DICOMDIR lists. If it is damaged or they were all renamed, every file beside it."""
    beside = list(walk_files(dicomdir.parent))
    try:
        with warnings.catch_warnings(action="ignore"):
            records = pydicom.dcmread(dicomdir).DirectoryRecordSequence
            ids = [record.ReferencedFileID for record in records if record.get("ReferencedFileID")]
    except Exception:  # pydicom has no error class of its own for a damaged file
        return beside
    listed = {_disc_name(parts if isinstance(parts, str) else "/".join(parts)) for parts in ids}
    found = [file for file in beside if _disc_name(file.relative_to(dicomdir.parent).as_posix()) in listed]
    if 0 < len(found) < len(listed):
        warn(f"{len(listed) - len(found)} of the {len(listed)} files that it lists are missing.", source=dicomdir)
    return found or beside


def _members(path: Path) -> list[Entry]:
    try:
        archive = zipfile.ZipFile(path)  # it closes when its last entry is dropped
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise VolumeError(f"cannot be read as a zip file ({error})", "Copy it again.", source=path) from error
    members = [member for member in archive.infolist() if not member.is_dir()]
    sizes = [member.file_size for member in members]
    if len(members) > MAX_ZIP_FILES:
        raise VolumeError(f"holds {len(members):,} files, over the limit of {MAX_ZIP_FILES:,}", _UNPACK, source=path)
    if sum(sizes) > MAX_ZIP_BYTES or max(sizes, default=0) > MAX_MEMBER_BYTES:
        limit = f"{MAX_ZIP_BYTES >> 30} GiB in all and {MAX_MEMBER_BYTES >> 30} GiB a file"
        raise VolumeError(f"unpacks to {sum(sizes):,} bytes, over the limit of {limit}", _UNPACK, source=path)
    entries = []
    for member in members:
        name = PureWindowsPath(member.filename)  # which takes either slash
        if name.anchor or ".." in name.parts:
            cause = f"holds a path that leaves the archive ({member.filename!r})"
            raise VolumeError(cause, "Export it again.", source=path)
        if member.flag_bits & 1:
            raise VolumeError("is a zip file with a password", _UNPACK, source=path)
        if not any(map(_is_hidden, name.parts)):
            entries.append(Entry(path.joinpath(*name.parts), archive, member))
    return sorted(entries, key=lambda entry: entry.path)
