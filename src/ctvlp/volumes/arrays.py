"""NumPy files and stacks of pictures. Neither says where its voxels lie, so the user must."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image, ImageSequence

from ctvlp.errors import InputWarning, VolumeError
from ctvlp.volumes.dicom_frames import is_dicom, walk_files
from ctvlp.volumes.packed import packed_slices, reading_as, require_room
from ctvlp.volumes.scan_file import ScanFile
from ctvlp.volumes.stream import SliceStream, check_shape, make_stream

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_PICTURE_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_USUAL_KEYS = ("ct", "volume", "image")


def open_array_file(file: ScanFile) -> SliceStream:
    """Read a .npy file, or one array of a .npz: the one that `series` names, or the only 3D one."""
    path = file.path
    with reading_as("a NumPy file", path):
        member = _choose_member(file) if path.suffix.lower() == ".npz" else None
        with _open_array(path, member) as (data, claimed, fortran, dtype):
            size = path.stat().st_size
            held = (size if member is None else member.file_size) - data.tell()
    shape = check_shape(_without_channels(claimed), path)
    if dtype.hasobject:
        raise VolumeError("holds pickled objects, which are never loaded", "Save a plain array.", source=path)
    require_room(shape, dtype.itemsize, held, path)
    if member is not None and member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        require_room(shape, dtype.itemsize, size, path, deflated=member.compress_type == zipfile.ZIP_DEFLATED)

    def read() -> Iterator[np.ndarray]:
        with reading_as("a NumPy file", path), _open_array(path, member) as (data, *_):
            yield from packed_slices(data, shape[::-1] if fortran else shape, dtype)

    native = dtype.newbyteorder("=")
    return make_stream(file, shape=shape, affine=None, dtype=native, read=read, order="F" if fortran else "C")


def is_image_stack(path: Path) -> bool:
    """Whether this is a TIFF file, or a folder of pictures with no DICOM among them."""
    if not path.is_dir():
        return path.suffix.lower() in (".tif", ".tiff")
    return len(_pictures(path)) > 1 and not any(map(is_dicom, walk_files(path)))


def open_image_stack(file: ScanFile) -> SliceStream:
    """Read a folder of pictures in the order of their numbers, or a TIFF's pages. The index is (column, row, slice)."""
    paths = _pictures(file.path) if file.path.is_dir() else [file.path]
    if not paths:
        raise VolumeError("holds no pictures", "Give the folder of a scan's slices.", source=file.path)
    pages = []
    for path in paths:
        with _open_picture(path) as picture:
            pages.append(getattr(picture, "n_frames", 1))
            size = picture.size
    if len(paths) > 1 and max(pages) > 1:
        raise VolumeError("holds several multi-page files", "Give one of them.", source=file.path)
    shape = check_shape((*size, sum(pages)), file.path)
    with _open_picture(paths[0]) as picture:
        first = _grey(picture, paths[0], size)
    _report_numbering(paths, file.path)

    def read() -> Iterator[np.ndarray]:
        for path in paths:
            with _open_picture(path) as picture:
                for page in ImageSequence.Iterator(picture):
                    if (values := _grey(page, path, size)).dtype != first.dtype:
                        cause = f"holds {values.dtype} pixels, and the first slice {first.dtype}"
                        raise VolumeError(cause, "Keep one scan's slices in a folder.", source=path)
                    yield values

    return make_stream(file, shape=shape, affine=None, dtype=first.dtype, read=read)


@contextmanager
def _open_array(path: Path, member: zipfile.ZipInfo | None) -> Iterator[tuple[IO[bytes], tuple, bool, np.dtype]]:
    """The file, placed at its first value, with the shape, order and type from its header."""
    with path.open("rb") as outer, outer if member is None else zipfile.ZipFile(outer).open(member) as data:
        read_header = npy.read_array_header_1_0 if npy.read_magic(data) == (1, 0) else npy.read_array_header_2_0
        try:
            header = read_header(data)
        except TokenError as error:
            raise ValueError("its header is damaged") from error
        yield data, *header


def _without_channels(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) <= 3 else tuple(side for side in shape if side != 1)


def _choose_member(file: ScanFile) -> zipfile.ZipInfo:
    with zipfile.ZipFile(file.path) as archive:
        members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
    if file.series:
        keys = [key for key in members if key == file.series]
    elif len(members) == 1:
        keys = list(members)
    else:
        keys = [key for key in members if key.lower() in _USUAL_KEYS] or [
            key for key, member in members.items() if _is_3d(file.path, member)
        ]
    if len(keys) != 1:
        cause = f"has no array {file.series!r}" if file.series else "does not say which of its arrays is the scan"
        raise VolumeError(cause, f"Set series to one of: {', '.join(members) or '(it is empty)'}.", source=file.path)
    return members[keys[0]]


def _is_3d(path: Path, member: zipfile.ZipInfo) -> bool:
    with _open_array(path, member) as (_, shape, *_):
        return len(_without_channels(shape)) == 3


def _pictures(folder: Path) -> list[Path]:
    """In natural order, so that 2.png comes before 10.png."""
    paths = [path for path in folder.iterdir() if path.suffix.lower() in PICTURE_SUFFIXES and path.name[0] != "."]
    return sorted(paths, key=lambda path: (_words_and_numbers(path), path.name))


def _words_and_numbers(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"(\d+)", path.stem))]


def _report_numbering(paths: list[Path], source: Path) -> None:
    names = [_words_and_numbers(path) for path in paths]
    if len({tuple(name[::2]) for name in names}) > 1:
        problem = f"its pictures are not named alike ({paths[0].name} … {paths[-1].name}), so some may not be slices"
    elif len(paths) > 2 and len(names[0]) > 1:
        counter = max(np.array([name[1::2] for name in names], dtype=float).T, key=lambda column: len(set(column)))
        steps = np.diff(counter)
        if not len(odd := np.flatnonzero(steps != np.sort(steps)[(len(steps) - 1) // 2])):
            return
        problem = f"a slice seems to be missing or doubled between {paths[odd[0]].name} and {paths[odd[0] + 1].name}"
    else:
        return
    warnings.warn(f"{source}: {problem}", InputWarning, stacklevel=3)


@contextmanager
def _open_picture(path: Path) -> Iterator[Image.Image]:
    with reading_as("a picture", path):
        try:
            picture = Image.open(path, formats=_PICTURE_FORMATS)
        except Image.DecompressionBombError as error:
            raise VolumeError("claims a size over the limit", "Export it again.", source=path) from error
        with picture:
            yield picture


def _grey(picture: Image.Image, path: Path, size: tuple[int, int]) -> np.ndarray:
    if picture.size != size:
        cause = f"is {picture.width} × {picture.height}, and the last slice {size[0]} × {size[1]}"
        raise VolumeError(cause, "Keep one scan's slices in a folder, and nothing else.", source=path)
    if picture.mode in ("P", "LA", "RGB", "RGBA"):
        colours = np.asarray(picture.convert("RGB"))
        if np.ptp(colours, axis=2).mean() > 2:  # a little is JPEG's rounding
            raise VolumeError("is in colour, so it is no CT slice", "Export the slices in grey.", source=path)
        picture = picture.convert("L")
    values = np.asarray(picture)
    return values.astype(values.dtype.newbyteorder("="), copy=False)
