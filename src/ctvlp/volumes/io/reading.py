"""Opening a scan of any kind."""

import dataclasses
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
from nibabel.spatialimages import SpatialImage

from ctvlp.core.files import StrPath
from ctvlp.errors import VolumeError
from ctvlp.volumes.io import nifti
from ctvlp.volumes.io.hounsfield import hu_slices
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import SliceStream, rescale, stream_array, warn_of
from ctvlp.volumes.spatial.geometry import LPS_TO_RAS, voxel_spacing
from ctvlp.volumes.volume import Volume

if TYPE_CHECKING:
    import SimpleITK

Scan: TypeAlias = Union[StrPath, ScanFile, Volume, SpatialImage, "SimpleITK.Image", np.ndarray]

NIFTI_SUFFIXES = (".nii", ".nii.gz")
ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
PLAUSIBLE_SPACING_MM = (0.01, 40)
MAX_LABEL = 65535


def load_volume(scan: Scan, **options: Any) -> Volume:
    """Read a scan as float32 HU on the grid that it is stored on.

    Args:
        scan: A path (NIfTI, NRRD, MetaImage, DICOM, a zip file of DICOM, npz, npy, a folder of images), a `ScanFile`,
            a `Volume`, a nibabel, SimpleITK or TorchIO image, a MONAI `MetaTensor`, or a bare array with `spacing`
            and `orientation`.
        **options: `series`, `slope`, `intercept`, `spacing`, `orientation` and `intensity`, as in `ScanFile`.

    Returns:
        A `Volume`, whose array has the shape (i, j, k) in which the scan is stored. Each of its `doubts` is also
        emitted as an `InputWarning`.

    Example:
        >>> scan = load_volume("study/", series=3)
        >>> scan.array.shape, scan.spacing, scan.orientation
    """
    volume = read_volume(scan, **options)
    warn_of(volume.doubts, scan_name(scan))
    return volume


def read_volume(scan: Scan, regions: Sequence[str] = (), **options: Any) -> Volume:
    """`load_volume` without its warnings. `regions` choose among DICOM series, as for `open_scan`."""
    stream = open_scan(scan, regions, **options)
    hu = gather(stream, hu_slices(stream), np.float32)
    ids: dict[str, Any] = {"frame_of_reference": stream.frame_of_reference, "patient": stream.patient}
    return Volume(hu, stream.affine, trusted=True, doubts=tuple(stream.doubts), **ids)


def scan_name(scan: Scan) -> str:
    """What messages call a scan: its path, or its type if it is in memory."""
    path = scan.path if isinstance(scan, ScanFile) else scan.get_filename() if isinstance(scan, SpatialImage) else scan
    return os.fspath(path) if isinstance(path, str | os.PathLike) else f"<{type(scan).__name__}>"


def gather(stream: SliceStream, slices: Iterable[np.ndarray], dtype: type[np.generic]) -> np.ndarray:
    """Stack a stream's slices into an array indexed (i, j, k). Memory grows with what arrives, not what was claimed."""
    data = bytearray()
    for values in slices:
        data += np.ascontiguousarray(values, dtype).data
    return np.frombuffer(data, dtype).reshape(stream.shape, order=stream.order)


def gather_labels(stream: SliceStream) -> np.ndarray:
    """A label map's ids, indexed (i, j, k)."""
    in_bytes = stream.dtype.itemsize == 1 and not stream.is_rescaled
    return gather(stream, _label_slices(stream), np.uint8 if in_bytes else np.uint16)


def _label_slices(stream: SliceStream) -> Iterator[np.ndarray]:
    levels: set[float] = set()
    for labels, slope, intercept in stream.stored_slices():
        whole = True
        if labels.dtype.kind == "f" or slope != 1 or intercept != 0:
            values = np.nan_to_num(rescale(labels, slope, intercept), copy=False)
            labels = values.round()
            # nibabel spreads floats over an integer type's range, which moves each id by up to half a step.
            error = abs(slope) / 2 if stream.dtype.kind != "f" and abs(slope) < 0.95 else 0
            whole = np.abs(values - labels).max() < 0.01 + error
            levels.update(np.unique(values).tolist() if error else ())
            whole &= len(levels) == len(set(map(round, levels)))  # probabilities have many levels for each id
        if not whole or labels.min() < 0 or int(labels.max()) > MAX_LABEL:
            cause = f"is not a label map: its values are not all whole numbers from 0 to {MAX_LABEL}"
            remedy = "Give the mask, not a scan or probabilities, and resample masks by nearest neighbour only."
            raise VolumeError(cause, remedy, source=stream.file.path)
        yield labels


def open_scan(scan: Scan, regions: Sequence[str] = (), **options: Any) -> SliceStream:
    """Read a scan's header, leaving its voxels for later where the format allows. It emits no warnings.

    Of several DICOM series, one that shows one of `regions` is preferred.
    """
    stream = _open(scan, regions, {name: value for name, value in options.items() if value is not None})
    if stream.file.series and not stream.series and stream.file.path.suffix.lower() != ".npz":
        stream.doubt("The option series applies only to DICOM and npz files, so it is ignored.")
    spacing = voxel_spacing(stream.affine)
    is_plausible = PLAUSIBLE_SPACING_MM[0] <= spacing.min() and spacing.max() <= PLAUSIBLE_SPACING_MM[1]
    if not is_plausible and not stream.file.spacing:
        cause = f"A spacing of {' × '.join(f'{step:.3g}' for step in spacing)} mm is not plausible for CT."
        stream.doubt(f"{cause} If the header is wrong, declare the spacing.", is_error=True)
    return stream


def probe_scan(scan: Scan) -> None:
    """Raise `VolumeError` for a file that is missing, is no 3D scan, or is cut short. Values are not checked."""
    stream = open_scan(scan)
    if not stream.file.path.name.lower().endswith(".nii.gz") or not stream.file.path.is_file():
        return
    with stream.file.path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        length = int.from_bytes(file.read(), "little")  # a whole gzip file ends with its content's length, mod 2**32
    if (length - math.prod(stream.shape) * stream.dtype.itemsize) % 2**32 > nifti.LONGEST_HEADER:
        for _ in stream.read():
            pass


def _open(scan: Any, regions: Sequence[str], options: dict[str, Any]) -> SliceStream:
    if isinstance(scan, ScanFile):
        return _open_file(dataclasses.replace(scan, **options), regions)
    if isinstance(scan, str | os.PathLike):
        if not os.fspath(scan).strip():  # which Path would take for the working folder
            raise VolumeError("A scan's path is empty", "Give a file or a DICOM folder.")
        return _open_file(ScanFile(scan, **options), regions)
    if isinstance(scan, Volume):
        trust: dict[str, Any] = {"intensity": "hu"} if scan.trusted and not options else {}
        stream = stream_array(ScanFile("<Volume>", **options, **trust), scan.array, affine=scan.affine)
        stream.frame_of_reference, stream.patient, stream.doubts = scan.frame_of_reference, scan.patient, [*scan.doubts]
        return stream
    if isinstance(scan, SpatialImage):
        return nifti.from_nibabel(scan, ScanFile(scan.get_filename() or "<nibabel image>", **options))
    if _is_a(scan, "SimpleITK", "Image"):
        from ctvlp.volumes.io import itk

        return itk.from_sitk(scan, ScanFile("<SimpleITK image>", **options))
    if _is_a(scan, "monai.data.meta_tensor", "MetaTensor"):
        if scan.pending_operations:
            raise VolumeError("A MetaTensor has lazy transforms pending", "Apply them first, with ApplyPending.")
        file = ScanFile("<MetaTensor>", **options)
        return _open_tensor(scan.as_tensor(), scan.affine.numpy(force=True), file, lps=scan.meta.get("space") == "LPS")
    if is_torchio_image(scan):
        return _open_tensor(scan.data, np.asarray(scan.affine), ScanFile("<TorchIO image>", **options))
    if _is_a(scan, "torch", "Tensor"):
        scan = _numpy(scan)
    if isinstance(scan, np.ndarray):
        return stream_array(ScanFile("<array>", **options), scan)
    images = "a nibabel, SimpleITK or TorchIO image, a MetaTensor"
    remedy = f"Give a path, a Volume, {images}, or an array with its spacing and orientation."
    raise VolumeError(f"A {type(scan).__name__} is not a scan", remedy)


def is_torchio_image(scan: Any) -> bool:
    """Such an image is a `dict`, and must not be taken for a manifest's row."""
    return _is_a(scan, "torchio", "Image")


def _is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing the library: its objects exist only once it is imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _numpy(tensor: Any) -> np.ndarray:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def _open_tensor(tensor: Any, affine: np.ndarray, file: ScanFile, *, lps: bool = False) -> SliceStream:
    """MONAI and TorchIO put channels, and a batch, before (i, j, k)."""
    while tensor.ndim > 3 and tensor.shape[0] == 1:
        tensor = tensor[0]
    affine = affine[0] if affine.shape == (1, 4, 4) else affine
    in_ras = LPS_TO_RAS @ affine if lps and affine.shape == (4, 4) else affine
    stream = stream_array(file, _numpy(tensor), affine=in_ras)
    if np.array_equal(affine, np.eye(4)) and not (file.spacing and file.orientation):
        stream.doubt(nifti.IDENTITY_AFFINE, is_error=True)
    return stream


def _open_file(file: ScanFile, regions: Sequence[str]) -> SliceStream:
    """The other readers are imported on demand, as their libraries are slow to load."""
    _require_content(file.path)
    name = "" if file.path.is_dir() else file.path.name.lower()
    if name.endswith(NIFTI_SUFFIXES):
        return nifti.open_nifti(file)
    if name.endswith((".hdr", ".img", ".hdr.gz", ".img.gz")) and _has_pair(file.path):
        return nifti.open_nifti_pair(file)
    if name.endswith(ITK_SUFFIXES):
        from ctvlp.volumes.io import itk

        return itk.open_itk(file)
    from ctvlp.volumes.io import arrays, pictures

    if name.endswith((".npz", ".npy")):
        return arrays.open_array_file(file)
    if pictures.is_image_stack(file.path):
        return pictures.open_image_stack(file)
    from ctvlp.volumes.io.dicom import reading as dicom

    return dicom.open_dicom(file, regions)


def _has_pair(path: Path) -> bool:
    """Some archives name their DICOM files .img."""
    stem, _, suffix = path.name.rpartition(".img")
    return not stem or path.with_name(f"{stem}.hdr{suffix}").exists()


def _require_content(path: Path) -> None:
    try:
        if path.is_dir():
            return
        with path.open("rb") as handle:
            start = handle.read(32)
    except (FileNotFoundError, NotADirectoryError):
        cause = "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        raise VolumeError(cause, "Check the path.", source=path) from None
    except (OSError, ValueError) as error:
        raise VolumeError(f"cannot be read ({error})", "Check the path and your permissions.", source=path) from error
    if not start:
        raise VolumeError("is empty", "Copy or download it again.", source=path)
    if start.startswith(b"version https://git-lfs"):
        raise VolumeError("is a Git LFS pointer, not the scan", "Fetch it with `git lfs pull`.", source=path)
