"""Voxels packed end to end after a header, as NRRD, MetaImage and NumPy files hold them."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from ctvlp.errors import InputError, VolumeError

MAX_DEFLATE_RATIO = 1032


def require_room(shape: Sequence[int], itemsize: int, held: int, source: Path, *, deflated: bool = False) -> None:
    """Refuse a claim that `held` bytes cannot meet, before anything is allocated for it."""
    claimed = math.prod(shape) * itemsize
    if claimed > held * (MAX_DEFLATE_RATIO if deflated else 1):
        cause = f"is cut short: its header claims {claimed:,} bytes of voxels and it holds {max(held, 0):,}"
        raise VolumeError(cause, "Copy or download it again.", source=source)


@contextmanager
def reading_as(kind: str, source: Path) -> Iterator[None]:
    """Turn what parsers and decompressors raise into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, SyntaxError, zlib.error, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise VolumeError(f"cannot be read as {kind} ({cause})", "Copy or export it again.", source=source) from error


def packed_slices(data: IO[bytes], shape: Sequence[int], dtype: np.dtype) -> Iterator[np.ndarray]:
    """The slices of a C-ordered array of this shape."""
    count, rows, columns = shape
    size = rows * columns * dtype.itemsize
    for index in range(count):
        chunk = data.read(size)
        if len(chunk) < size:
            raise EOFError(f"it is cut short, after {index} of {count} slices")
        if index == count - 1:
            data.read(1)  # a decompressor verifies its checksum on reaching the end
        yield np.frombuffer(chunk, dtype).reshape(rows, columns).astype(dtype.newbyteorder("="), copy=False)
