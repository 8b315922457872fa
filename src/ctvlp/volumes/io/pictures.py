"""Stacks of pictures. They do not say where their voxels lie, so the user must."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from ctvlp.errors import Doubt, VolumeError
from ctvlp.volumes.io.dicom.files import walk_files
from ctvlp.volumes.io.dicom.frames import is_dicom
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import SliceStream, check_shape, reading_as, too_many

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")


def is_image_stack(path: Path) -> bool:
    """Whether this is a TIFF file, or a folder of pictures with no DICOM among them."""
    if not path.is_dir():
        return path.suffix.lower() in (".tif", ".tiff")
    return len(_pictures(path)) > 1 and not any(map(is_dicom, walk_files(path)))


def open_image_stack(file: ScanFile) -> SliceStream:
    """Read a folder of pictures in the order of their numbers, or a TIFF's pages. The index is (column, row, slice)."""
    paths = _pictures(file.path) if file.path.is_dir() else [file.path]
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

    def read() -> Iterator[np.ndarray]:
        for path in paths:
            with _open_picture(path) as picture:
                for page in ImageSequence.Iterator(picture):
                    if (values := _grey(page, path, size)).dtype != first.dtype:
                        cause = f"holds {values.dtype} pixels, and the first slice {first.dtype}"
                        raise VolumeError(cause, "Keep one scan's slices in a folder.", source=path)
                    yield values

    return SliceStream(file, shape, first.dtype, read, doubts=_numbering_doubts(paths))


def _pictures(folder: Path) -> list[Path]:
    """In natural order, so that 2.png comes before 10.png."""
    paths = [path for path in folder.iterdir() if path.suffix.lower() in PICTURE_SUFFIXES and path.name[0] != "."]
    return sorted(paths, key=lambda path: (_words_and_numbers(path), path.name))


def _words_and_numbers(path: Path) -> list[str | int]:
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"(\d+)", path.stem))]


def _numbering_doubts(paths: list[Path]) -> list[Doubt]:
    names = [_words_and_numbers(path) for path in paths]
    if len({tuple(name[::2]) for name in names}) > 1:
        cause = f"Its pictures are not named alike ({paths[0].name} … {paths[-1].name}), so some may not be slices."
        return [Doubt(f"{cause} Keep one scan's slices in a folder, and nothing else.", "error")]
    if len(paths) < 3 or len(names[0]) < 2:
        return []
    counter = max(np.array([name[1::2] for name in names], dtype=float).T, key=lambda column: len(set(column)))
    steps = np.diff(counter)
    usual = np.sort(steps)[(len(steps) - 1) // 2]
    if not len(odd := np.flatnonzero(steps != usual)):
        return []
    lost = round(np.abs(steps / (usual or 1) - 1).sum())
    message = f"A slice seems to be missing or doubled between {paths[odd[0]].name} and {paths[odd[0] + 1].name}."
    return [Doubt(message, "error" if too_many(lost, len(paths)) else "note")]


@contextmanager
def _open_picture(path: Path) -> Iterator[Image.Image]:
    with reading_as("a picture", path, Image.DecompressionBombError), Image.open(path, formats=_FORMATS) as picture:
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
