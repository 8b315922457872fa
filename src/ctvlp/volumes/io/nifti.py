"""NIfTI-1 and NIfTI-2, from a file or a nibabel image. nibabel decodes the header; the voxels stream through ISA-L."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from ctvlp.errors import Doubt, VolumeError
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import SliceStream, check_shape, packed_slices, reading_as, require_room, stream_array
from ctvlp.volumes.regions import is_crop
from ctvlp.volumes.spatial.geometry import is_sheared, is_usable, voxel_spacing

MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI's code: metres, microns
LONGEST_HEADER = 1 << 20
IDENTITY_AFFINE = "Its affine is the identity, so the true one was probably lost. Declare its spacing and orientation."
PHANTOM_MARK = b"ctvlp phantom"  # in the header's `descrip`


def open_nifti(file: ScanFile) -> SliceStream:
    """A .nii or .nii.gz file."""
    header = _read_header(file.path)
    if np.isnan(header["scl_inter"]):
        header["scl_inter"] = 0
    try:
        voxels = ArrayProxy(str(file.path), header)
    except (KeyError, HeaderDataError, OverflowError, ValueError):
        raise VolumeError("has a damaged NIfTI header", "Copy or download it again.", source=file.path) from None
    stream = _stream(file, voxels, _geometry(header, file))
    stream.is_phantom = header["descrip"].item() == PHANTOM_MARK
    return stream


def open_nifti_pair(file: ScanFile) -> SliceStream:
    """Either half of a .hdr and .img pair."""
    try:
        image = nibabel.load(file.path)
    except (OSError, EOFError, ImageFileError, HeaderDataError) as error:
        raise VolumeError(f"cannot be read ({error})", "Keep .hdr and .img together.", source=file.path) from error
    return from_nibabel(image, file)


def from_nibabel(image: Any, file: ScanFile) -> SliceStream:
    """An image whose voxels are in memory, or still in its file."""
    header, data = image.header, image.dataobj
    if isinstance(header, nibabel.Nifti1Header):
        header = header.copy()
        if image.affine is not None and not np.allclose(image.affine, header.get_best_affine()):
            header.set_sform(image.affine, code="aligned")  # as saving it would
            header["qform_code"] = 0
        geometry = _geometry(header, file)
    elif isinstance(header, nibabel.AnalyzeHeader):  # which records no reliable orientation
        geometry = {"affine": None, "spacing": header.get_zooms()[:3]}
    else:
        geometry = {"affine": image.affine}
    if type(data) is ArrayProxy and data.order == "F":
        return _stream(file, data, geometry)
    check_shape(image.shape, file.path)
    return stream_array(file, np.asanyarray(data), **geometry)


def read_label_names(path: Path) -> dict[int, str]:
    """The label table that TotalSegmentator puts in a header extension; empty if there is none."""
    with _opened(path, path) as handle:
        head = handle.read(int(min(_read_header(path)["vox_offset"], LONGEST_HEADER)))
    entries = re.findall(rb'<Label Key="(\d{1,5})"[^<>]*>\s*(?:<!\[CDATA\[)?([^<>\]]+)', head)
    return {int(key): name.decode(errors="replace").strip() for key, name in entries}


def header_spacing(path: str) -> tuple[float, ...] | None:
    """The mm between voxels along the three stored axes, or None if the header cannot be read."""
    try:
        with reading_as("NIfTI", Path(path), ImageFileError, HeaderDataError):
            return tuple(voxel_spacing(nibabel.load(path).affine).tolist())
    except VolumeError:
        return None


def _is_gzip(path: Path) -> bool:
    """Content decides, since files are often misnamed."""
    with path.open("rb") as handle:
        return handle.read(2) == b"\x1f\x8b"


@contextmanager
def _opened(location: Any, source: Path) -> Iterator[Any]:
    """The decompressed bytes of a `Path`. Anything else, such as a file object, is left to nibabel."""
    with reading_as("NIfTI", source):
        opener: Any = ImageOpener
        if isinstance(location, Path):
            opener = igzip.open if _is_gzip(location) else open
        with opener(location, "rb") as handle:
            yield handle


def _read_header(path: Path) -> Any:
    with _opened(path, path) as handle:
        block = handle.read(nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        for endianness, byteorder in (("<", "little"), (">", "big")):
            if block[:4] == kind.sizeof_hdr.to_bytes(4, byteorder):
                if len(block) < kind.sizeof_hdr:
                    raise VolumeError("is cut short within its header", "Copy or download it again.", source=path)
                header = kind(block[: kind.sizeof_hdr], endianness, check=False)
                if header["magic"].item() == kind.single_magic:
                    header["vox_offset"] = max(header["vox_offset"], kind.single_vox_offset)
                    return header
    raise VolumeError("is not a NIfTI file", "Check that its name matches its format.", source=path)


def _stream(file: ScanFile, voxels: ArrayProxy, geometry: dict[str, Any]) -> SliceStream:
    """The voxels that nibabel would read at once, a slice at a time."""
    shape, dtype, location = check_shape(voxels.shape, file.path), voxels.dtype, voxels.file_like
    if isinstance(location, str) and not location.endswith((".bz2", ".zst")):
        location = Path(location)
        with reading_as("NIfTI", file.path):
            is_gzip, size = _is_gzip(location), location.stat().st_size
        require_room(shape, dtype.itemsize, size if is_gzip else size - voxels.offset, file.path, deflated=is_gzip)

    def read() -> Iterator[np.ndarray]:
        with _opened(location, file.path) as handle:
            handle.seek(voxels.offset)
            surplus = yield from packed_slices(handle, shape[::-1], dtype)
        message = f"It holds {surplus} bytes more than its header describes. Check its shape and data type."
        if surplus >= max(shape[0] * shape[1] * dtype.itemsize, 4096) and Doubt(message, "error") not in doubts:
            doubts.append(Doubt(message, "error"))

    doubts = geometry.setdefault("doubts", [])
    return SliceStream(file, shape, dtype, read, slope=voxels.slope, intercept=voxels.inter, **geometry)


def _geometry(header: Any, file: ScanFile) -> dict[str, Any]:
    """The affine and spacing in mm. The sform wins, as in nibabel."""
    to_mm = MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    sform = header.get_sform() if header["sform_code"] > 0 else None
    qform = _qform(header) if header["qform_code"] > 0 else None
    affine = sform if sform is not None and is_usable(sform) else qform
    in_mm = np.diag([to_mm, to_mm, to_mm, 1])
    doubts = []
    if affine is not None and not (file.spacing and file.orientation):
        if np.array_equal(affine, np.eye(4)) and not is_crop(sorted(header["dim"][1:4])):
            doubts.append(Doubt(IDENTITY_AFFINE, "error"))
        if sform is not None and affine is qform:
            doubts.append(Doubt("Its sform is invalid, so its qform is used."))
        elif sform is not None and qform is not None:
            doubts += _conflict(in_mm @ sform, in_mm @ qform, file)
    return {
        "affine": None if affine is None else in_mm @ affine,
        "spacing": [abs(float(step)) * to_mm for step in header["pixdim"][1:4]],
        "doubts": doubts,
    }


def _qform(header: Any) -> np.ndarray | None:
    header = header.copy()
    header["pixdim"][:4] = [-1 if header["pixdim"][0] < 0 else 1, *np.abs(header["pixdim"][1:4])]
    try:
        with np.errstate(invalid="ignore"):
            qform = header.get_qform()
    except (HeaderDataError, ValueError):
        return None
    return qform if is_usable(qform) else None


def _conflict(sform: np.ndarray, qform: np.ndarray, file: ScanFile) -> list[Doubt]:
    """The doubt about two forms that disagree, unless a declaration settles it."""
    spacing, is_turned = voxel_spacing(sform), nibabel.aff2axcodes(sform) != nibabel.aff2axcodes(qform)
    differs = (np.abs(sform - qform)[:3] > [*(0.01 * spacing), 0.5 * spacing.min()]).any()
    if not (is_turned if is_sheared(sform) else differs):  # a qform can only approximate a shear
        return []
    message = (
        f"Its sform ({_describe(sform)}) and qform ({_describe(qform)}) disagree. "
        "The sform is used. Fix the header, or declare spacing and orientation."
    )
    is_scaled = not np.allclose(spacing, voxel_spacing(qform), rtol=0.1)
    if (is_turned and not file.orientation) or (is_scaled and not file.spacing):
        return [Doubt(message, "error")]
    return [] if is_turned or is_scaled else [Doubt(message)]  # another origin changes nothing that a model sees


def _describe(affine: np.ndarray) -> str:
    spacing = " × ".join(f"{step:.3g}" for step in voxel_spacing(affine))
    origin = ", ".join(f"{position:.1f}" for position in affine[:3, 3])
    return f"{''.join(nibabel.aff2axcodes(affine))}, {spacing} mm, from {origin}"
