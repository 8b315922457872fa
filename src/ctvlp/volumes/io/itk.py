"""NRRD and MetaImage files, and SimpleITK images.

SimpleITK reads the geometry. The usual encodings are streamed here instead: it would allocate whatever a header claims,
and it returns a MetaImage whose compressed data is damaged without an error.
"""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import SimpleITK as sitk
from nibabel import aff2axcodes

from ctvlp.errors import VolumeError
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import SliceStream, check_shape, packed_slices, reading_as, require_room, stream_array
from ctvlp.volumes.spatial.geometry import LPS_TO_RAS, compose_affine, directions_of

_LONGEST_HEADER = 1 << 22
_MM_IN = {
    **dict.fromkeys(["", "mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["um", "µm", "μm", "micron", "micrometer", "micrometre"], 0.001),
    **dict.fromkeys(["in", "inch", "inche"], 25.4),
}
_ANATOMICAL_SPACE = re.compile(r"(ras|las|lps)t?|(left|right)\W?(anterior|posterior)\W?superior.*", re.IGNORECASE)


def open_itk(file: ScanFile) -> SliceStream:
    """Read a .nrrd, .nhdr, .mha or .mhd file."""
    layers = open_layers(file)
    _require_scalar(len(layers), file.path)
    return layers[0]


def open_layers(file: ScanFile) -> list[SliceStream]:
    """A stream for each of the values that a voxel has. The first carries the doubts about the header."""
    path, header = file.path, read_header(file.path)
    with reading_as(header.kind, path):
        if absent := [data for data in header.files if not data.is_file()]:
            raise VolumeError(f"its voxels are in {absent[0]}, which is missing", "Keep the two together.", source=path)
        reader = sitk.ImageFileReader()
        reader.SetImageIO(header.image_io)
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        shape, layers = check_shape(reader.GetSize(), path), reader.GetNumberOfComponents()
        dtype = sitk.GetArrayViewFromImage(sitk.Image([1, 1], reader.GetPixelID(), 1)).dtype
        held = sum(data.stat().st_size for data in header.files) - header.offset
    require_room(shape, layers * (1 if header.is_text else dtype.itemsize), held, path, deflated=header.is_compressed)
    if header.is_compressed and not header.is_plain:
        raise VolumeError("its compression is not supported", "Save it as one file, with gzip.", source=path)

    def read(layer: int) -> Iterator[np.ndarray]:
        with reading_as(header.kind, path), header.files[0].open("rb") as data:
            if not header.is_plain:
                yield from sitk.GetArrayFromImage(reader.Execute()).reshape(*shape[::-1], layers)[..., layer]
                return
            data.seek(header.offset)
            stored = dtype.newbyteorder(">" if header.is_big_endian else "<")
            for values in packed_slices(header.unpacked(data), (shape[2], shape[1], shape[0] * layers), stored):
                yield values[:, layer::layers]

    mm = [_MM_IN.get(unit.lower().removesuffix("s"), math.nan) for unit in header.units[:3] or [""]]
    if not file.spacing and (np.isnan(mm).any() or len(mm) == 2):
        cause = f"its units ({', '.join(header.units)}) are not known"
        raise VolumeError(cause, "Declare its spacing, in mm.", source=path)
    scale = np.resize(np.nan_to_num(mm, nan=1), 3)
    affine = _affine(reader)
    affine[:3] *= scale[:, None]
    if header.orientation:
        affine = compose_affine(directions_of(header.orientation), reader.GetSpacing()[:3], affine[:3, 3])
    spacing = (scale * reader.GetSpacing()[:3]).tolist() if header.has_spacing else None
    geometry: dict[str, Any] = {"affine": affine if header.has_affine else None, "spacing": spacing}
    streams = [SliceStream(file, shape, dtype, partial(read, layer), **geometry) for layer in range(layers)]
    if header.guessed and not file.orientation:
        guess = f"its orientation is taken to be {''.join(aff2axcodes(affine))}"
        streams[0].doubt(f"{header.guessed}, so {guess}. Check left and right, and declare it.", is_error=True)
    return streams


def from_sitk(image: sitk.Image, file: ScanFile) -> SliceStream:
    """Read an image in memory. `file` names it in messages and carries the user's declarations."""
    _require_scalar(image.GetNumberOfComponentsPerPixel(), file.path)
    check_shape(image.GetSize(), file.path)
    return stream_array(file, sitk.GetArrayFromImage(image).T, affine=_affine(image))


def data_files(path: Path) -> list[Path]:
    """The files that hold a header's voxels: itself, or those that a .nhdr or .mhd names."""
    return read_header(path).files


def read_header(path: Path) -> "_NrrdHeader | _MetaHeader":
    kind = _NrrdHeader if path.suffix.lower() in (".nrrd", ".nhdr") else _MetaHeader
    with reading_as(kind.kind, path):
        return kind(path)


def _require_scalar(components: int, source: Path) -> None:
    if components != 1:
        raise VolumeError(f"has {components} values a voxel, not one", "Save the one that you want.", source=source)


def _affine(image: Any) -> np.ndarray:
    directions = np.reshape(image.GetDirection(), (image.GetDimension(), -1))[:3, :3]
    return LPS_TO_RAS @ compose_affine(directions, image.GetSpacing()[:3], image.GetOrigin()[:3])


class _Header:
    """What SimpleITK does not tell of a header: where the voxels are stored, and how sure the geometry is.

    Attributes:
        lines, fields: As they are stored; and by name, in lower case and without spaces.
        files, offset: The files that hold the voxels, and where those start in the first.
        is_plain: Whether they are one run of binary values, perhaps compressed, and so can be streamed.
        units: Of each axis of its space, if the header names any.
        orientation: Where the axes run to, if the header says so only in a way that SimpleITK ignores.
        guessed: Why the orientation is a guess, if it is.
    """

    units: Sequence[str] = ()
    orientation = guessed = ""

    def __init__(self, path: Path, *, is_nrrd: bool) -> None:
        separator, data_field = (": ", "datafile") if is_nrrd else ("=", "elementdatafile")
        self.lines, self.fields = list[bytes](), dict[str, str]()
        with path.open("rb") as header:
            while header.tell() < _LONGEST_HEADER and (raw := header.readline(_LONGEST_HEADER)):
                self.lines.append(raw)
                line = raw.decode(errors="surrogateescape").strip()
                name, _, value = line.partition(separator)
                name = name.replace(" ", "").lower()
                self.fields[name] = value.strip()
                if (is_nrrd and not line) or (name == data_field and (not is_nrrd or value.startswith("LIST"))):
                    break
            offset, named = header.tell(), self.fields.get(data_field, "LOCAL")
            if named.upper() == "LOCAL":
                self.files = [path]
            elif named.startswith("LIST"):
                names = header.read(_LONGEST_HEADER).decode().splitlines()
                self.files = [path.parent / name for name in names if name.strip()]
            else:
                self.files = _numbered(path.parent, named)
        self.offset = offset if self.files == [path] else 0


class _NrrdHeader(_Header):
    kind, image_io = "NRRD", "NrrdImageIO"

    def __init__(self, path: Path) -> None:
        super().__init__(path, is_nrrd=True)
        fields, encoding = self.fields, self.fields.get("encoding", "").lower()
        lines, self.skipped_bytes = int(fields.get("lineskip", 0)), int(fields.get("byteskip", 0))
        kinds = fields.get("kinds", "").split()
        is_interleaved = "none" not in fields.get("spacedirections", "")[1:] and "list" not in kinds[1:]
        is_one_run = len(self.files) == 1 and (is_interleaved or fields.get("sizes", "").endswith(" 1"))
        self.is_plain = is_one_run and self.skipped_bytes >= 0 and encoding in ("raw", "gzip", "gz")
        if self.is_plain and lines and self.files[0].is_file():
            with self.files[0].open("rb") as data:
                data.seek(self.offset)
                self.offset += sum(map(len, islice(data, lines)))
        self.is_compressed = encoding in ("gzip", "gz", "bzip2", "bz2")
        self.is_text = encoding in ("ascii", "text", "txt")
        self.is_big_endian = fields.get("endian", "").lower() == "big"
        self.has_affine = "spacedirections" in fields
        self.has_spacing = self.has_affine or "spacings" in fields
        self.units = (fields.get("spaceunits") or fields.get("units", "")).replace('"', " ").split()
        if not _ANATOMICAL_SPACE.fullmatch(fields.get("space", "")):
            self.guessed = "Its header names no anatomical space"

    def unpacked(self, data: IO[bytes]) -> Any:
        """Lines are skipped before decompressing, and bytes after."""
        unpacked = gzip.GzipFile(fileobj=data) if self.is_compressed else data
        unpacked.seek(self.skipped_bytes, io.SEEK_CUR)
        return unpacked


class _MetaHeader(_Header):
    kind, image_io = "MetaImage", "MetaImageIO"

    def __init__(self, path: Path) -> None:
        super().__init__(path, is_nrrd=False)
        fields = self.fields
        true = {name for name, value in fields.items() if value[:1].lower() in ("t", "1")}
        self.is_compressed = "compresseddata" in true
        self.is_text = "binarydata" in fields and "binarydata" not in true
        self.is_plain = not self.is_text and len(self.files) == 1 and fields.get("headersize", "0") == "0"
        self.is_big_endian = "binarydatabyteordermsb" in true or "elementbyteordermsb" in true
        self.has_affine = self.has_spacing = "elementspacing" in fields or "elementsize" in fields
        # AnatomicalOrientation names where each axis runs from, so RAI is LPS. Not every program that writes it agrees.
        letters = fields.get("anatomicalorientation", "").upper()
        valid = len(letters) == 3 and all(len(set(letters) & set(pair)) == 1 for pair in ("LR", "AP", "SI"))
        if matrices := [fields[name] for name in ("transformmatrix", "rotation", "orientation") if name in fields]:
            if np.array_equal(np.array(matrices[0].split(), float), np.eye(3).ravel()) and valid and letters != "RAI":
                self.guessed = f"Its TransformMatrix contradicts its AnatomicalOrientation ({letters})"
        elif valid:
            self.orientation = letters.translate(str.maketrans("LRAPSI", "RLPAIS"))
            self.guessed = "" if letters == "RAI" else f"Its header gives only an AnatomicalOrientation ({letters})"
        else:
            self.guessed = "Its header gives no TransformMatrix"

    def unpacked(self, data: IO[bytes]) -> Any:
        return _Inflater(data) if self.is_compressed else data


def _numbered(folder: Path, named: str) -> list[Path]:
    """One name, or a pattern with its first, last and step, such as ``slice%03d.raw 1 40 1``."""
    pattern = re.fullmatch(r"(\S*%\d?\d?d[^\s%]*) +(\d{1,4}) +(\d{1,4}) +(-?[1-9]\d*)( \d)?", named)
    if not pattern:
        return [folder / named]
    first, last, step = map(int, pattern.group(2, 3, 4))
    return [folder / (pattern[1] % number) for number in range(first, last + int(math.copysign(1, step)), step)]


class _Inflater:
    """A zlib stream as a file; the standard library has this for gzip only."""

    def __init__(self, data: IO[bytes]) -> None:
        self.data, self.state = data, zlib.decompressobj(zlib.MAX_WBITS + 32)

    def read(self, size: int) -> bytearray:
        unpacked = bytearray()
        while len(unpacked) < size and not self.state.eof:
            packed = self.state.unconsumed_tail or self.data.read(1 << 16)
            unpacked += (chunk := self.state.decompress(packed, size - len(unpacked)))
            if not (packed or chunk):
                raise EOFError("its compressed data ends early")
        return unpacked
