"""NumPy files. They do not say where their voxels lie, so the user must."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ctvlp.errors import VolumeError
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import SliceStream, check_shape, packed_slices, reading_as, require_room

_USUAL_KEYS = ("ct", "volume", "image")


def open_array_file(file: ScanFile) -> SliceStream:
    """Read a .npy file, or one array of a .npz: the one that `series` names, or the only 3D one."""
    path = file.path
    member = _choose_member(file) if path.suffix.lower() == ".npz" else None
    with _open_array(path, member) as (data, claimed, fortran, dtype):
        size = path.stat().st_size
        held = (size if member is None else member.file_size) - data.tell()
    shape = check_shape(claimed, path)
    if dtype.hasobject:
        raise VolumeError("holds pickled objects, which are never loaded", "Save a plain array.", source=path)
    require_room(shape, dtype.itemsize, held, path)
    if member is not None and member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        require_room(shape, dtype.itemsize, size, path, deflated=member.compress_type == zipfile.ZIP_DEFLATED)

    def read() -> Iterator[np.ndarray]:
        with _open_array(path, member) as (data, *_):
            yield from packed_slices(data, shape[::-1] if fortran else shape, dtype)

    return SliceStream(file, shape, dtype, read, order="F" if fortran else "C")


@contextmanager
def _open_array(path: Path, member: zipfile.ZipInfo | None) -> Iterator[tuple[IO[bytes], tuple, bool, np.dtype]]:
    """The file, placed at its first value, with its header's shape (without a channel axis), order and type."""
    with reading_as("a NumPy file", path, TokenError), path.open("rb") as file:
        data = zipfile.ZipFile(file).open(member) if member else file  # noqa: SIM115 (closed with `file`)
        read_header = npy.read_array_header_1_0 if npy.read_magic(data) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(data)
        yield data, shape if len(shape) <= 3 else tuple(side for side in shape if side != 1), fortran, dtype


def _choose_member(file: ScanFile) -> zipfile.ZipInfo:
    with reading_as("a NumPy file", file.path), zipfile.ZipFile(file.path) as archive:
        members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
    if file.series:
        keys = [key for key in members if key == file.series]
    elif len(members) == 1:
        keys = list(members)
    else:
        usual = [key for key in members if key.lower() in _USUAL_KEYS]
        keys = usual or [key for key, member in members.items() if _is_3d(file.path, member)]
    if len(keys) != 1:
        cause = f"has no array {file.series!r}" if file.series else "does not say which of its arrays is the scan"
        raise VolumeError(cause, f"Set series to one of: {', '.join(members) or '(it is empty)'}.", source=file.path)
    return members[keys[0]]


def _is_3d(path: Path, member: zipfile.ZipInfo) -> bool:
    with _open_array(path, member) as (_, shape, *_):
        return len(shape) == 3
