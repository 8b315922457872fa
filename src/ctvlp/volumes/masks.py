"""Masks of every format, brought to a scan's grid through the affines."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from ctvlp.errors import VolumeError, warn
from ctvlp.volumes.io.nifti import read_label_names
from ctvlp.volumes.io.reading import ITK_SUFFIXES, MAX_LABEL, NIFTI_SUFFIXES, Scan, gather_labels, open_scan
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import warn_of
from ctvlp.volumes.mask_formats.segments import LabelMap, Segments, name_key, read_slicer
from ctvlp.volumes.mask_formats.totalsegmentator import HEART_V1, LABEL_NAMES, LOBES, evident_version, structures_of
from ctvlp.volumes.spatial.grid import Geometry
from ctvlp.volumes.spatial.resampling import Resampled
from ctvlp.volumes.volume import Volume

_OFF_GRID = "none of its labelled voxels lies on the scan's grid. Check that it belongs to this scan."

Labels = Mapping[str, Sequence[int]] | str | None
Names = Mapping[int, str] | None


@dataclass(frozen=True, eq=False)
class _ScanBox:
    """What a mask is checked against: the whole stored scan, in mm along the patient's axes, and its DICOM ids."""

    centre: np.ndarray
    sides: np.ndarray
    spacing: np.ndarray
    frame_of_reference: str
    patient: str

    @classmethod
    def of(cls, grid: Resampled) -> "_ScanBox":
        frame = Geometry.of(tuple(grid.voxels.shape)[::-1], grid.affine)
        centre = frame.centre - grid.shift * frame.affine[:3, 2] / frame.spacing[2]
        sides, spacing = np.array(grid.source_extent[::-1]), np.array(grid.source_spacing[::-1])
        return cls(centre, sides, spacing, grid.frame_of_reference, grid.patient)

    def shared(self, frame: Geometry) -> np.ndarray:
        """Along each axis, the share of the smaller field of view that lies in the other."""
        smaller = np.minimum(frame.box, self.sides)
        return np.minimum((frame.box + self.sides) / 2 - np.abs(frame.centre - self.centre), smaller) / smaller


def load_mask(path: Scan, like: Volume, *, names: Mapping[int, str] | None = None) -> Volume:
    """A mask's labels on the grid of `like`, by nearest neighbour, and 0 where the mask does not reach.

    Args:
        path: A label map, which keeps its ids. A TotalSegmentator folder, of either version, which gets those of
            version 2. Or a DICOM SEG, an RTSTRUCT or a .seg.nrrd; where their segments overlap, the smaller is kept.
        like: The scan.
        names: For those last three, whose numbering differs from file to file: the segments to take, by the id to
            give each. By default, all of them under their numbers in the file.

    Returns:
        A `Volume` of the scan's shape. Its `names` are those that the file holds, by id.

    Example:
        >>> mask = load_mask("rtstruct.dcm", like=load_volume("study/"), names={1: "left lung", 2: "right lung"})
    """
    frame = Geometry.of(like.array.shape, like.affine)
    scan = _ScanBox(frame.centre, frame.box, frame.spacing, like.frame_of_reference, like.patient)
    return _load(path, like, scan, names)


def mask_on_grid(path: Scan, grid: Resampled, names: Names = None) -> np.ndarray:
    """As `load_mask`: the labels at the centres of a model's voxels, of shape (depth, height, width)."""
    return _load(path, Volume(grid.voxels.numpy().T, grid.affine), _ScanBox.of(grid), names).array.T


def _load(path: Scan, like: Volume, scan: _ScanBox, names: Names) -> Volume:
    frame = Geometry.of(like.array.shape, like.affine)
    if files := _structure_files(path):
        return _from_folder(files, str(path), like, frame, scan)
    if segments := _read_segments(path, frame, scan, names):
        return _from_segments(segments, like, frame)
    mask = _read_label_map(path, scan)
    labels = np.zeros_like(like.array, mask.labels.dtype)
    frame.turn(labels)[...] = mask.nearest(frame.affine, tuple(frame.shape))
    if not labels.any() and mask.labels.any():
        warn(_OFF_GRID, source=mask.source)
    return Volume(labels, like.affine, names=_header_names(mask.source))


def _from_folder(files: dict[str, Path], folder: str, like: Volume, frame: Geometry, scan: _ScanBox) -> Volume:
    ids = {name: label for label, name in LABEL_NAMES["v2"].items()}
    ids |= dict.fromkeys(HEART_V1, ids["heart"])
    if not (known := sorted(files.keys() & ids.keys(), key=ids.__getitem__)):
        raise VolumeError("holds none of TotalSegmentator's structures", "Give one label map.", source=folder)
    if unknown := sorted(files.keys() - ids.keys()):
        warn(f"left out {', '.join(unknown)}, which TotalSegmentator v2 has no label for.", source=folder)
    labels = np.zeros_like(like.array, np.uint8)
    for name in known:
        mask = _read_label_map(files[name], scan)
        frame.turn(labels)[mask.nearest(frame.affine, tuple(frame.shape)) > 0] = ids[name]
    return Volume(labels, like.affine, names={ids[name]: LABEL_NAMES["v2"][ids[name]] for name in known})


def _from_segments(segments: Segments, like: Volume, frame: Geometry) -> Volume:
    labels = np.zeros_like(like.array, np.min_scalar_type(max(segments.names, default=0)))
    sizes = {label: np.count_nonzero(part.labels) * part.voxel_ml for label, part in segments.regions.items()}
    covered: set[int] = set()
    for label in sorted(sizes, key=sizes.__getitem__, reverse=True):
        region = segments.regions[label]
        corners = np.array(list(product(*[(-0.5, side - 0.5) for side in region.frame.shape], [1]))).T
        corners = (np.linalg.inv(frame.affine) @ region.frame.affine @ corners)[:3]
        low = np.floor(corners.min(axis=1)).clip(0, frame.shape).astype(int)
        high = (np.ceil(corners.max(axis=1)) + 1).clip(0, frame.shape).astype(int)
        box, affine = frame.turn(labels)[tuple(map(slice, low, high))], frame.affine.copy()
        affine[:3, 3] += affine[:3, :3] @ low
        if box.size:
            inside = region.nearest(affine, box.shape) > 0
            covered.update(np.unique(box[inside & (box > 0)]).tolist())
            np.copyto(box, label, casting="unsafe", where=inside)
    if sizes and not labels.any():
        warn(_OFF_GRID, source=segments.source)
    if cut := [segments.names[label] for label in sorted(covered)]:
        remedy = "Choose segments with `names`, or read each in full with `organ_masks`."
        warn(f"its segments overlap, and smaller ones hide part of {', '.join(cut)}. {remedy}", source=segments.source)
    return Volume(labels, like.affine, names=segments.names)


def organ_masks(mask: Scan, organs: Sequence[str], grid: Resampled, labels: Labels = None) -> np.ndarray:
    """Which voxels of `grid` each organ reaches, as booleans (organs, depth, height, width). Thin organs survive.

    Args:
        mask: Any mask that `load_mask` reads. Segments that overlap each count in full.
        organs: "lung", "heart", any TotalSegmentator structure, or a segment's name. One that the scan does not show
            is all False.
        grid: The scan, from `CTVolumeProcessor.resample`.
        labels: The ids of each organ in a label map, or TotalSegmentator's "v1" or "v2". By default they come from the
            table in the file's header; without one they are v2's, unless the anatomy shows v1.

    Example:
        >>> lung, heart = organ_masks("organs.nii.gz", ["lung", "heart"], processor.resample("scan.nii.gz"))
    """
    found, scan = np.zeros((len(organs), *grid.voxels.shape), bool), _ScanBox.of(grid)
    if files := _structure_files(mask):
        if organs and not any(structures_of(organ) & files.keys() for organ in organs):
            remedy = "Give TotalSegmentator's output folder for this scan, or one label map."
            raise VolumeError(f"holds no mask of {', '.join(organs)}", remedy, source=str(mask))
        for target, organ in zip(found, organs, strict=True):
            names = structures_of(organ) & files.keys()
            lacking = [part for parts in (LOBES, HEART_V1) if names & set(parts) for part in parts if part not in names]
            if lacking or not names:
                missing = ", ".join(lacking or [organ])
                warn(f"has no file for {missing}, so that is left out of the mask.", source=str(mask))
            for name in sorted(names):
                _read_label_map(files[name], scan).mark(target[None], grid.affine, [slice(1, None)])
        return found
    frame = Geometry.of(found.shape[:0:-1], grid.affine)
    at_scan_spacing = replace(frame, affine=frame.affine @ np.diag([*(scan.spacing / frame.spacing), 1]))
    if segments := _read_segments(mask, at_scan_spacing, scan):
        for target, ids in zip(found, _organ_ids(segments, organs, labels), strict=True):
            for label in segments.regions.keys() & ids:
                segments.regions[label].mark(target[None], grid.affine, [[1]])
        return found
    label_map = _read_label_map(mask, scan)
    label_map.mark(found, grid.affine, _organ_ids(label_map, organs, labels))
    if organs and not found.any():
        warn(f"shows none of {', '.join(organs)}. If it uses other label ids, declare them.", source=label_map.source)
    return found


def _read_segments(mask: Scan, frame: Geometry, scan: _ScanBox, names: Names = None) -> Segments | None:
    """A DICOM SEG, an RTSTRUCT or a .seg.nrrd, or None for any other mask. Outlines are filled on `frame`'s voxels."""
    if not (file := _as_file(mask)) or not os.path.exists(file.path):  # noqa: PTH110 (it never raises)
        return None
    name = file.path.name.lower() if file.path.is_file() else ""
    if name.endswith(NIFTI_SUFFIXES + ITK_SUFFIXES):
        segments = read_slicer(file) if name.endswith((".nrrd", ".nhdr")) else None
    else:
        from ctvlp.volumes.mask_formats.dicom import read_dicom_mask  # pydicom is slow to import

        segments = read_dicom_mask(file, frame, scan.frame_of_reference, scan.patient)
    if not segments:
        return None
    if names and not segments.is_unnamed:
        segments = _renumbered(segments, names)
    if not segments.regions:
        warn("all its segments are empty.", source=segments.source)
    elif max(scan.shared(region.frame).min() for region in segments.regions.values()) < 1e-3:
        raise VolumeError("does not overlap its scan", "Check that it belongs to this scan.", source=segments.source)
    return segments


def _as_file(mask: Scan) -> ScanFile | None:
    if isinstance(mask, str | os.PathLike) and str(mask).strip():
        return ScanFile(mask)
    return mask if isinstance(mask, ScanFile) else None


def _renumbered(segments: Segments, names: Mapping[int, str]) -> Segments:
    wanted = {int(label): name for label, name in names.items() if int(label)}
    by_key = {name_key(name): label for label, name in wanted.items()}
    ids = {number: by_key[name_key(name)] for number, name in segments.names.items() if name_key(name) in by_key}
    if not ids or len(set(ids.values())) < len(ids):
        cause = "has several segments of one name" if ids else f"has no segment named {' or '.join(wanted.values())}"
        raise VolumeError(cause, f"Its segments are: {', '.join(segments.names.values())}.", source=segments.source)
    if lacking := [name for label, name in wanted.items() if label not in ids.values()]:
        warn(f"has no segment named {', '.join(lacking)}.", source=segments.source)
    regions = {ids[number]: region for number, region in segments.regions.items() if number in ids}
    return Segments(segments.source, {label: wanted[label] for label in ids.values()}, regions)


def _segment_ids(segments: Segments, organs: Sequence[str], version: str | None) -> list[list[int]]:
    names = LABEL_NAMES[version] if version in LABEL_NAMES and segments.is_unnamed else segments.names
    ids = [ids_named(organ, names) for organ in organs]
    if lacking := [organ for organ, found in zip(organs, ids, strict=True) if not found]:
        cause = f"has no segment named {', '.join(lacking)}"
        remedy = f"Rename its segments, or declare each organ's ids. It has: {segments.names}."
        if not any(ids):
            raise VolumeError(cause, remedy, source=segments.source)
        warn(f"{cause}, so that is left out of the mask. {remedy}", source=segments.source)
    return ids


def ids_named(organ: str, names: Mapping[int, str]) -> list[int]:
    """The ids of the structures that make up an organ."""
    keys = set(map(name_key, structures_of(organ)))
    return [label for label, name in names.items() if name_key(name) in keys]


def _structure_files(mask: Scan) -> dict[str, Path]:
    """A folder's masks by name. Empty if this is no folder of masks."""
    if not (file := _as_file(mask)) or not os.path.isdir(file.path):  # noqa: PTH112 (it never raises)
        return {}
    paths = [path for path in sorted(file.path.glob("[!.]*")) if path.name.endswith(NIFTI_SUFFIXES + ITK_SUFFIXES)]
    return {path.name.partition(".")[0]: path for path in paths}


def _organ_ids(mask: LabelMap | Segments, organs: Sequence[str], labels: Labels) -> list[list[int]]:
    if isinstance(labels, Mapping):
        ids = [np.ravel(labels.get(organ, [])).tolist() for organ in organs]
    elif isinstance(mask, Segments):
        return _segment_ids(mask, organs, labels)
    else:
        names = _label_names(mask, labels)
        ids = [ids_named(organ, names) for organ in organs]
    for organ, values in zip(organs, ids, strict=True):
        if not values or not all(isinstance(value, int) and 0 < value <= MAX_LABEL for value in values):
            remedy = f'Declare each organ\'s ids, from 1 to {MAX_LABEL}, as in {{"{organ}": [1, 2]}}.'
            raise VolumeError(f"no valid label ids are known for {organ}", remedy, source=mask.source)
    return ids


def _header_names(source: Path) -> dict[int, str]:
    return read_label_names(source) if source.name.lower().endswith(NIFTI_SUFFIXES) and source.is_file() else {}


def _label_names(mask: LabelMap, version: str | None) -> dict[int, str]:
    if version not in (None, *LABEL_NAMES):
        raise VolumeError(f"labels is {version!r}", 'Give "v1", "v2", or the ids of each organ.', source=mask.source)
    table = _header_names(mask.source)
    if version and any(table.get(label, name) != name for label, name in LABEL_NAMES[version].items() if name in LOBES):
        remedy = "Leave the version undeclared, or declare the ids of each organ."
        raise VolumeError(f"its label table is not TotalSegmentator {version}'s", remedy, source=mask.source)
    if table:
        return table
    evident = evident_version(mask.labels, mask.voxel_ml)
    chosen = version or evident or "v2"
    if evident and evident != (version or "v2"):
        cause = f"looks like a TotalSegmentator {evident} label map, and is read as {chosen}"
        warn(f"{cause}. Declare the right version, or the ids of each organ.", source=mask.source)
    return LABEL_NAMES[chosen]


def _read_label_map(mask: Scan, scan: _ScanBox) -> LabelMap:
    # Labels may come as DICOM images of any modality, and are not meant to be HU.
    stream = open_scan(mask, intensity=(file.intensity or "hu") if (file := _as_file(mask)) else None)
    source, frame = stream.file.path, Geometry.of(stream.shape, stream.affine)
    shared = scan.shared(frame)
    remedy = "Check that it belongs to this scan, and that it was saved with the scan's affine."
    if shared.min() < 1e-3:
        distance = np.linalg.norm(frame.centre - scan.centre)
        cause = f"does not overlap its scan (their centres are {distance:.0f} mm apart)"
        raise VolumeError(cause, remedy, source=source)
    if shared.prod() < 0.5:
        cause = f"only {shared.prod():.0%} of its field of view is shared with its scan"
        raise VolumeError(cause, remedy, source=source)
    has_scans_shape = sorted(frame.shape) == sorted(np.rint(scan.sides / scan.spacing))
    if has_scans_shape and np.allclose(frame.spacing, 1) and not np.allclose(scan.spacing, 1, rtol=0.01):
        raise VolumeError("has its scan's shape, but voxels of 1 mm, as if it lost its affine", remedy, source=source)
    labels = gather_labels(stream)
    # A header that puts the mask exactly on its scan is right, whatever else it says.
    is_on_scan = has_scans_shape and np.allclose(frame.centre, scan.centre, atol=scan.spacing.max() + 2)
    if not is_on_scan and (errors := [doubt.message for doubt in stream.doubts if doubt.severity == "error"]):
        raise VolumeError(" ".join(errors), source=source)
    warn_of(stream.doubts, source)
    return LabelMap(source, labels, stream.affine)
