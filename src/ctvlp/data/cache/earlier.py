"""Scan entries of earlier releases, which hold neither doubts nor regions. They hold the reader's warnings, if any."""

import re

import numpy as np

from ctvlp.data.cache.entries import Entry, Header, Slot
from ctvlp.errors import Doubt, InputError
from ctvlp.volumes import ScanFile
from ctvlp.volumes.io.reading import open_scan
from ctvlp.volumes.io.stream import too_many
from ctvlp.volumes.regions import IN_PLANE_MM, find_regions, is_crop
from ctvlp.volumes.spatial.geometry import voxel_spacing
from ctvlp.volumes.spatial.grid import Geometry
from ctvlp.volumes.spatial.resampling import unpadded

_ERRORS = re.compile(
    r"are all alike|narrow window|flat background|may not be HU: its|not plausible|bytes more than|is taken to be"
    r"|not named alike|from \d+ studies|frame of reference|field of view is shared"
    r"|its sform \((\w+, [^,]+),.* qform \((?!\1)"
)
_LOST_SLICES = re.compile(r"(?<=left out )\d+(?= damaged)|\d+(?= slice\(s\) seem| of the \d+ files| differ)")
_NOT_FINITE = re.compile(r"\d+(?= voxels are NaN)")
_COARSE_MM = 8


def is_earlier(header: Header) -> bool:
    return "affine" in header and "doubts" not in header


def doubts_from_warnings(header: Header) -> list[Doubt]:
    """The stored warnings, each with the severity that the readers give it today."""
    sides, doubts = np.divide(header["extent"], header["spacing"]), []
    for warning in header.get("remarks", {}).get("warnings", ()):
        message = warning.partition(": ")[2] or warning
        is_error = (
            bool(_ERRORS.search(message))
            or any(too_many(int(count), sides[0]) for count in _LOST_SLICES.findall(message))
            or any(int(count) > 0.3 * sides.prod() for count in _NOT_FINITE.findall(message))
        )
        doubts.append(Doubt(message[:1].upper() + message[1:], "error" if is_error else "note"))
    return doubts


def regions_from_voxels(header: Header, voxels: np.ndarray) -> tuple[str, ...] | None:
    """The regions on the model's grid. None if it shows none, and its voxels are too coarse or its window hides air."""
    if is_crop(header["extent"]):
        return ()
    affine = np.array(header["affine"])
    spacing = voxel_spacing(affine)
    x, y, z = np.rint(IN_PLANE_MM / spacing).clip(min=1).astype(int)
    sample = unpadded(voxels, affine, header["extent"])[::z, ::y, ::x].T
    regions = tuple(find_regions(sample, affine @ np.diag([x, y, z, 1])))
    return regions if regions or (spacing[:2].max() < _COARSE_MM and sample.min() < -900) else None


def upgraded(slot: Slot, entry: Entry) -> Entry | None:
    """A cache's entry with today's header, if neither the scan's header nor the voxels give a reason to decode it."""
    header, payload = entry
    try:
        stream = open_scan(ScanFile(slot.sources[0].name, *(slot.settings[1] or ())))
    except InputError:
        return None
    frame, affine = Geometry.of(stream.shape, stream.affine), np.array(header["affine"])
    centre = affine[:3] @ [*(np.array(header["shape"][::-1]) - 1) / 2, 1]
    is_in_place = np.allclose(centre, frame.centre, 0, voxel_spacing(affine).max())
    then, now = [header["spacing"][::-1], header["extent"][::-1]], [frame.spacing, frame.spacing * frame.shape]
    may_hold_nan, was_doubted = stream.dtype.kind == "f", header.get("remarks", {}).get("warnings")
    if stream.doubts or was_doubted or may_hold_nan or not (is_in_place and np.allclose(then, now, 0, 1e-6)):
        return None
    part = np.split(payload, np.cumsum(header["lengths"]))[1] if "lengths" in header else payload
    voxels = part.view("<i2").reshape(header["shape"])
    regions, inside = regions_from_voxels(header, voxels), unpadded(voxels, affine, header["extent"])
    # Padding and signs that those releases misread came out as metal.
    is_plain = np.mean(inside == inside.max()) < 0.03 and (is_crop(header["extent"]) or inside.min() < -800)
    if not is_plain or len(regions or ()) > 1 or (header.get("cropped", 0) > 0.25 and regions != ()):
        return None
    origin = {"series": stream.series, "patient": stream.patient, "is_phantom": stream.is_phantom}
    return header | origin | {"doubts": [], "regions": regions, "is_upgraded": True}, payload
