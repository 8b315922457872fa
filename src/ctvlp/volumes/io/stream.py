"""What every reader returns: a header, and slices that are decoded only when asked for.

A reader is ``open_xxx(file: ScanFile) -> SliceStream``. One that must decode everything at once calls `check_shape`
first. Readers do not judge values, since masks go through them too. They do not warn either: they record `doubts`.
"""

import gzip
import math
import sys
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from isal import isal_zlib
from numpy.typing import DTypeLike

from ctvlp.core.files import StrPath
from ctvlp.core.threads import read_ahead
from ctvlp.errors import Doubt, InputError, VolumeError, warn
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.spatial.geometry import checked_affine, compose_affine, directions_of, is_usable, voxel_spacing

MAX_VOXELS = 1024 * 1024 * 2048
MAX_SIDE = 8192
MAX_DEFLATE_RATIO = 1032
BLOCK_BYTES = 1 << 21

_CORRUPT: Any = (zlib.error, isal_zlib.error, gzip.BadGzipFile)
READ_ERRORS = (OSError, ValueError, EOFError, RuntimeError, OverflowError, SyntaxError, zipfile.BadZipFile, *_CORRUPT)

Shape = tuple[int, int, int]
PerSlice = float | Sequence[float] | np.ndarray


class SliceStream:
    """A scan about to be read. Making one checks its size, and puts the user's declarations in place of the header's.

    Args:
        shape, affine: Of the index (i, j, k), to RAS mm. A file that gives no `affine` may still give its `spacing`.
        dtype: Of the stored values.
        read: Yields the stored slices in order, afresh on each call, and raises `VolumeError` if it cannot. They are
            never written to. Each is valid only until the next is asked for, so a reader may reuse a buffer.
        order: "F": a slice for each k, indexed [j, i], as in NIfTI and DICOM. "C": one for each i, indexed [j, k].
        slope, intercept: HU = stored × slope + intercept; one number, or one for each slice.
        doubts: What is doubtful about the file. Those about its values are added when the last slice has been read.
    """

    patient = frame_of_reference = ""  # DICOM's PatientID and FrameOfReferenceUID
    series = ""  # the DICOM series, spelt as the `series` option takes it
    chosen_by_region = False  # whether the body region decided among several series
    stated_regions = frozenset[str]()  # the body regions that DICOM's tags name
    is_phantom = False  # whether the header says that the demo drew it

    def __init__(
        self,
        file: ScanFile,
        shape: Sequence[int],
        dtype: DTypeLike,
        read: Callable[[], Iterable[np.ndarray]],
        *,
        affine: np.ndarray | None = None,
        spacing: Sequence[float] | None = None,
        order: Literal["F", "C"] = "F",
        slope: PerSlice = 1.0,
        intercept: PerSlice = 0.0,
        doubts: list[Doubt] | None = None,
    ) -> None:
        self.file, self.read, self.order, self.doubts = file, read, order, [] if doubts is None else doubts
        self.shape, self.dtype = check_shape(shape, file.path), np.dtype(dtype)
        if self.dtype.kind not in "biuf":
            raise VolumeError(f"holds {dtype} voxels, not plain numbers", "Give the CT scan itself.", source=file.path)
        self.slope, self.intercept = _declared_rescale(file, self.dtype, slope, intercept)
        self.affine = _declared_affine(file, affine, spacing)

    def doubt(self, message: str, *, is_error: bool = False) -> None:
        """Record a doubt once, however often the slices are read."""
        if (doubt := Doubt(message, "error" if is_error else "note")) not in self.doubts:
            self.doubts.append(doubt)

    @property
    def axes(self) -> Shape:
        """Which of i, j and k counts the slices, the rows and the columns."""
        return (2, 1, 0) if self.order == "F" else (0, 1, 2)

    @property
    def is_rescaled(self) -> bool:
        return bool(np.any(self.slope != 1) or np.any(self.intercept))

    def stored_slices(self) -> Iterator[tuple[np.ndarray, float, float]]:
        """Each stored slice with its slope and intercept."""
        count = self.shape[self.axes[0]]
        slopes, intercepts = (np.broadcast_to(value, count).tolist() for value in (self.slope, self.intercept))
        return zip(self.read(), slopes, intercepts, strict=True)


def warn_of(doubts: Iterable[Doubt], source: StrPath) -> None:
    """Emit an `InputWarning` for each doubt."""
    for doubt in doubts:
        warn(doubt.message, source=source)


def too_many(lost: int, total: int) -> bool:
    """Whether so many of a scan's slices are missing or suspect that a result must be withheld."""
    return lost > max(2, 0.05 * total)


def rescale(stored: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        values = stored.astype(np.float32, order="C")
        if slope != 1:
            values *= slope
        if intercept != 0:
            values += intercept
    return values


def check_shape(shape: Sequence[int], source: StrPath) -> Shape:
    """Refuse a shape that is not 3D or is over the size limit. Axes of length 1 after the third are dropped."""
    sides = [int(side) for side in shape]
    text = " × ".join(map(str, sides))
    while len(sides) > 3 and sides[-1] == 1:
        sides.pop()
    if min(sides, default=0) < 1:
        raise VolumeError(f"holds no voxels (its shape is {text or 'empty'})", "Export the scan again.", source=source)
    if math.prod(sides) > MAX_VOXELS or max(sides) > MAX_SIDE:
        cause = f"claims {text} voxels, over the limit of 1024 × 1024 × 2048 in all and {MAX_SIDE} a side"
        raise VolumeError(cause, "If the header is not damaged, crop or downsample the scan first.", source=source)
    if sum(side > 1 for side in sides) < 3:
        raise VolumeError(f"is a 2D image ({text}), not a 3D scan", "Give the whole volume.", source=source)
    if len(sides) > 3:
        remedy = "Save one phase or channel as a separate file."
        raise VolumeError(f"is {len(sides)}D ({text}), not a 3D scan", remedy, source=source)
    return sides[0], sides[1], sides[2]


def stream_array(file: ScanFile, array: np.ndarray, **header: Any) -> SliceStream:
    """A stream of stored values that are in memory or memory-mapped, indexed (i, j, k)."""
    array = array.reshape(check_shape(array.shape, file.path))
    slices, header["order"] = (array, "C") if abs(array.strides[0]) > abs(array.strides[2]) else (array.T, "F")
    return SliceStream(file, array.shape, array.dtype, lambda: slices, **header)


def require_room(shape: Sequence[int], itemsize: int, held: int, source: Path, *, deflated: bool = False) -> None:
    """Refuse a claim that `held` bytes cannot meet, before anything is allocated for it."""
    claimed = math.prod(shape) * itemsize
    if claimed > held * (MAX_DEFLATE_RATIO if deflated else 1):
        cause = f"is cut short: its header claims {claimed:,} bytes of voxels and it holds {max(held, 0):,}"
        raise VolumeError(cause, "Copy or download it again.", source=source)


@contextmanager
def reading_as(kind: str, source: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn what parsers and decompressors raise, and errors of the types `also`, into one that names the file."""
    try:
        yield
    except InputError:
        raise
    except (*READ_ERRORS, *also) as error:
        detail = getattr(error, "strerror", None) or str(error).strip().rpartition("\n")[2] or type(error).__name__
        cause = "is corrupt" if isinstance(error, _CORRUPT) else f"cannot be read as {kind}"
        cause = "is cut short" if isinstance(error, EOFError) else cause
        raise VolumeError(f"{cause} ({detail})", "Copy or export it again.", source=source) from error


def packed_slices(data: Any, shape: Sequence[int], dtype: np.dtype) -> Generator[np.ndarray, None, int]:
    """Yield the slices of a C-ordered array that a file holds end to end, and return how many bytes follow them."""
    count, rows, columns = shape
    size = rows * columns * dtype.itemsize
    # Workers set torch to one thread. Reading a file does not itself import torch.
    is_threaded = "torch" in sys.modules and sys.modules["torch"].get_num_threads() > 1
    step = max(BLOCK_BYTES // size, 1) if is_threaded else 1
    sizes = [size * min(step, count - start) for start in range(0, count, step)]
    workers = int(is_threaded and len(sizes) > 1)  # one decompresses the next blocks while this one is resampled
    with closing(read_ahead(data.read, sizes, workers)) as blocks:
        for block, expected in zip(blocks, sizes, strict=True):
            if len(block) < expected:
                raise EOFError(f"it holds fewer than the {count} slices in its header")
            yield from np.frombuffer(block, dtype).reshape(-1, rows, columns)
    # Only at its end does a decompressor verify its checksum.
    return sum(map(len, iter(lambda: data.read(BLOCK_BYTES), b"")))


def _declared_rescale(
    file: ScanFile, dtype: np.dtype, slope: PerSlice, intercept: PerSlice
) -> tuple[np.ndarray, np.ndarray]:
    """The slope and intercept that give HU: the declared ones or the header's, then any declared intensity."""
    slope = np.asarray(slope if file.slope is None else file.slope, dtype=np.float64)
    intercept = np.asarray(intercept if file.intercept is None else file.intercept, dtype=np.float64)
    if not (np.isfinite(slope).all() and slope.all() and np.isfinite(intercept).all()):
        raise VolumeError("its rescale slope or intercept is invalid", "Declare slope and intercept.", source=file.path)
    if not (scale := file.scale):
        return slope, intercept
    byte_range = (-128, 127) if dtype == np.int8 else (0, 255)
    low, high = scale.stored or ((0, 1) if dtype.kind == "f" or (slope != 1).any() else byte_range)
    gain = (scale.hu[1] - scale.hu[0]) / (high - low)
    return slope * gain, (intercept - low) * gain + scale.hu[0]


def _declared_affine(file: ScanFile, affine: np.ndarray | None, spacing: Sequence[float] | None) -> np.ndarray:
    """The file's affine with the declared spacing and orientation in place of the header's."""
    directions, origin = None, np.zeros(3)
    if affine is not None and is_usable(affine := np.asarray(affine, dtype=np.float64)):
        if file.spacing is None and file.orientation is None:
            return affine
        spacing = voxel_spacing(affine).tolist()
        directions, origin = affine[:3, :3] / voxel_spacing(affine), affine[:3, 3]
    if file.orientation:
        directions = directions_of(file.orientation)
    if file.spacing or spacing is None or not all(0 < step < math.inf for step in spacing):
        spacing = file.spacing
    if spacing is None or directions is None:
        examples = {"spacing": '"0.7 0.7 1.5", in mm', "orientation": '"LPS", where each axis runs to'}
        missing = [name for name, value in zip(examples, (spacing, directions), strict=True) if value is None]
        raise VolumeError(
            f"gives no valid {' or '.join(missing)}",
            f"Declare {' and '.join(f'{name} (such as {examples[name]})' for name in missing)}, in the stored array's "
            "axis order: in the manifest's columns, or to load_volume or ScanFile.",
            source=file.path,
        )
    return checked_affine(compose_affine(directions, spacing, origin), file.path)
