"""The files of an export: a folder, a DICOMDIR, or a zip file, which is read in place and never unpacked."""

import os
import re
import struct
import zipfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import IO, Any, NamedTuple

import pydicom
from isal import isal_zlib

from ctvlp.core.files import StrPath
from ctvlp.errors import VolumeError
from ctvlp.volumes.io.stream import reading_as

MAX_ZIP_FILES = 100_000
MAX_ZIP_BYTES = 32 << 30
MAX_MEMBER_BYTES = 2 << 30
ZIPS_REMEMBERED = 4  # one may hold a cohort, and is then asked for each of its studies
_DICOMDIR_LEVELS = 5  # a disc keeps it above PATIENT/STUDY/SERIES, often with a DICOM folder between
_UNPACK = "Unpack it yourself, and give the folder."


class Entry(NamedTuple):
    """A file on disk or in a zip file. A member's `path` is the archive's followed by its name there."""

    path: Path
    archive: Path | None = None
    member: zipfile.ZipInfo | None = None

    def open(self) -> IO[bytes]:
        """A member is opened without a `ZipFile`, which would list the archive again, or be shared by processes."""
        file: Any = self.on_disk.open("rb")
        if self.member:
            file.seek(self.member.header_offset + 26)  # to the lengths of the name and the extra field before the data
            file.seek(sum(struct.unpack("<2H", file.read(4))), os.SEEK_CUR)
            file = zipfile.ZipExtFile(file, "r", self.member, close_fileobj=True)
            if self.member.compress_type == zipfile.ZIP_DEFLATED:
                file._decompressor = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)  # in under half of zlib's time
        return file

    def header(self, *keywords: str) -> pydicom.Dataset:
        """All that precedes the pixels, or only the named attributes."""
        with self.open() as file:
            return pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=list(keywords) or None)

    @property
    def size(self) -> int:
        return self.member.file_size if self.member else self.path.stat().st_size

    @property
    def on_disk(self) -> Path:
        return self.archive or self.path


def export_files(path: Path) -> Sequence[Entry]:
    """The files that a path stands for."""
    if path.is_dir():
        return [Entry(file) for file in walk_files(path)]
    if is_dicomdir(path):
        return [Entry(file) for file in _listed(path)]
    return _members(path, zip_state(path)) if is_zip(path) else [Entry(path)]


def zip_state(path: Path) -> tuple[int, ...] | None:
    """What changes when a zip file is rewritten or replaced. None for anything else."""
    if not (is_zip(path) and path.is_file()):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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


def missing_from_dicomdir(path: Path, files: Sequence[Entry]) -> dict[Path, tuple[int, int]]:
    """For each file in a DICOMDIR among them or above `path`: how many of its series are missing, of how many."""
    dicomdirs, counts = [entry for entry in files if is_dicomdir(entry.path)], dict[Path, tuple[int, int]]()
    above = [] if is_zip(path) else [folder / "DICOMDIR" for folder in path.absolute().parents[:_DICOMDIR_LEVELS]]
    for dicomdir in dicomdirs or [Entry(file) for file in above if os.path.isfile(file)]:  # noqa: PTH113 (it never raises)
        present = {_name_on_disc(entry.path, dicomdir.path.parent): entry.path for entry in files}
        for listed in _listed_series(dicomdir, dicomdir.on_disk.stat().st_ctime_ns):
            found = [present[name] for name in listed if name in present]
            for file in found:
                counts.setdefault(file, (len(listed) - len(found), len(listed)))
    return counts


def _name_on_disc(file: Path, root: Path) -> str:
    return _disc_name(os.path.relpath(file, root).replace(os.sep, "/"))


@lru_cache(1)  # one DICOMDIR may list all the scans of a cohort
def _listed_series(dicomdir: Entry, changed_ns: int) -> list[set[str]]:
    """The names of the files of each series. Empty if the DICOMDIR is damaged."""
    series: list[set[str]] = [set()]
    try:
        for record in dicomdir.header().DirectoryRecordSequence:
            if record.get("DirectoryRecordType") == "SERIES":
                series.append(set())
            elif "ReferencedFileID" in record:  # as bytes, since pydicom warns of names that break its rules
                name = record.get_item("ReferencedFileID").value.decode().strip(" \0")
                series[-1].add(_disc_name(name.replace("\\", "/")))
    except Exception:  # pydicom raises no specific error for a damaged file
        return []
    return series


def _listed(dicomdir: Path) -> list[Path]:
    """The files that a DICOMDIR lists. If it is damaged or they were all renamed, every file beside it."""
    beside = list(walk_files(dicomdir.parent))
    listed = set[str]().union(*_listed_series(Entry(dicomdir), dicomdir.stat().st_ctime_ns))
    found = [file for file in beside if _name_on_disc(file, dicomdir.parent) in listed]
    return [dicomdir, *found] if found else beside


@lru_cache(ZIPS_REMEMBERED)
def _members(path: Path, state: tuple[int, ...] | None) -> tuple[Entry, ...]:
    with reading_as("a zip file", path), zipfile.ZipFile(path) as archive:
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
            entries.append(Entry(path.joinpath(*name.parts), path, member))
    return tuple(sorted(entries, key=lambda entry: entry.path))
