"""A glance at a NIfTI header, for the datasets whose headers are known to be wrong."""

import zlib

import nibabel
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from ctvlp.volumes.spatial.geometry import voxel_spacing


def header_spacing(path: str) -> tuple[float, ...] | None:
    """The mm between voxels along the three stored axes, or None if the header cannot be read."""
    try:
        return tuple(voxel_spacing(nibabel.load(path).affine).tolist())
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError):
        return None
