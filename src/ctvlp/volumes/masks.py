"""Label maps and TotalSegmentator folders, brought to a scan's grid through the affines."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from ctvlp.errors import InputWarning, VolumeError
from ctvlp.volumes.grid import Frame
from ctvlp.volumes.nifti import read_label_names
from ctvlp.volumes.reading import ITK_SUFFIXES, NIFTI_SUFFIXES, Scan, gather, open_scan
from ctvlp.volumes.resampling import Resampled
from ctvlp.volumes.scan_file import ScanFile
from ctvlp.volumes.stream import SliceStream, rescale
from ctvlp.volumes.totalsegmentator import HEART_V1, LABEL_NAMES, LOBES, evident_version, structures_of
from ctvlp.volumes.volume import Volume

logger = logging.getLogger(__name__)

MAX_LABEL = 65535
# In voxels. A point on the border between two goes the same way whatever the rounding in the headers.
TIE_BREAK = 1e-3

Labels = Mapping[str, Sequence[int]] | str | None


@dataclass(frozen=True, eq=False)
class LabelMap:
    """A mask's labels, turned to their `Frame`."""

    source: Path
    labels: np.ndarray
    frame: Frame


def load_mask(path: Scan, like: Volume) -> Volume:
    """A mask's labels on the grid of `like`, by nearest neighbour, and 0 where the mask does not reach.

    A label map keeps its ids. A TotalSegmentator folder, of either version, gets those of version 2.
    """
    frame = Frame.of(like.array.shape, like.affine)
    if (files := _structure_files(path)) is None:
        mask = _read(path, frame.centre, frame.box)
        labels = np.zeros_like(like.array, mask.labels.dtype)
        frame.turn(labels)[...] = _nearest(mask, frame.affine, frame.shape)
        if not labels.any() and mask.labels.any():
            _warn(mask.source, "none of its labelled voxels lies on the scan's grid. Check that it is this scan's.")
        return Volume(labels, like.affine)
    ids = {name: label for label, name in LABEL_NAMES["v2"].items()}
    ids |= dict.fromkeys(HEART_V1, ids["heart"])
    if not files.keys() & ids.keys():
        raise VolumeError("holds none of TotalSegmentator's structures", "Give one label map.", source=str(path))
    if unknown := sorted(files.keys() - ids.keys()):
        logger.info("%s: left out %s, which TotalSegmentator v2 has no label for.", path, ", ".join(unknown))
    labels = np.zeros_like(like.array, np.uint8)
    for name in sorted(files.keys() & ids.keys(), key=ids.__getitem__):
        mask = _read(files[name], frame.centre, frame.box)
        frame.turn(labels)[_nearest(mask, frame.affine, frame.shape) > 0] = ids[name]
    return Volume(labels, like.affine)


def organ_masks(mask: Scan, organs: Sequence[str], grid: Resampled, labels: Labels = None) -> np.ndarray:
    """Which voxels of `grid` each organ reaches, as booleans (organs, depth, height, width). Thin organs survive.

    Args:
        mask: A label map, or a folder with a binary file for each structure.
        organs: "lung", "heart", or any TotalSegmentator structure. One that the scan does not show is all False.
        labels: The ids of each organ in a label map, or TotalSegmentator's "v1" or "v2". By default they come from the
            table in the file's header; without one they are v2's, unless the anatomy shows v1.
    """
    shape = tuple(grid.voxels.shape)
    found = np.zeros((len(organs), *shape), bool)
    scan_box = Frame.of(shape[::-1], grid.affine).centre, np.array(grid.source_extent[::-1])
    if (files := _structure_files(mask)) is not None:
        for target, organ in zip(found, organs, strict=True):
            for file in _files_of(organ, files, str(mask), organs):
                _mark(target[None], _read(file, *scan_box), np.arange(MAX_LABEL + 1)[None] > 0, grid.affine)
        return found
    label_map = _read(mask, *scan_box)
    members = np.zeros((len(organs), MAX_LABEL + 1), bool)
    for row, ids in zip(members, _organ_ids(label_map, organs, labels), strict=True):
        row[ids] = True
    _mark(found, label_map, members, grid.affine)
    if organs and not found.any():
        _warn(label_map.source, f"shows none of {', '.join(organs)}. If it uses other label ids, declare them.")
    return found


def _warn(source: Path | str, message: str) -> None:
    warnings.warn(f"{source}: {message}", InputWarning, stacklevel=3)


def _structure_files(mask: Scan) -> dict[str, Path] | None:
    """A folder's masks by name, or None if this is no folder of masks."""
    path = mask.path if isinstance(mask, ScanFile) else mask
    if not isinstance(path, str | os.PathLike) or not os.path.isdir(path):  # noqa: PTH112 (it never raises)
        return None
    files = [file for file in sorted(Path(path).glob("[!.]*")) if file.name.endswith(NIFTI_SUFFIXES + ITK_SUFFIXES)]
    return {file.name.partition(".")[0]: file for file in files} or None


def _files_of(organ: str, files: dict[str, Path], folder: str, organs: Sequence[str]) -> list[Path]:
    if not any(structures_of(name) & files.keys() for name in organs):
        remedy = "Give TotalSegmentator's output folder for this scan, or one label map."
        raise VolumeError(f"holds no mask of {', '.join(organs)}", remedy, source=folder)
    names = structures_of(organ) & files.keys()
    lacking = [part for parts in (LOBES, HEART_V1) if names & set(parts) for part in parts if part not in names]
    if lacking or not names:
        _warn(folder, f"has no file for {', '.join(lacking or [organ])}, so that is left out of the mask.")
    return [files[name] for name in sorted(names)]


def _organ_ids(mask: LabelMap, organs: Sequence[str], labels: Labels) -> list[list[int]]:
    if isinstance(labels, Mapping):
        ids = {organ: np.ravel(labels.get(organ, [])).tolist() for organ in organs}
    else:
        names = _label_names(mask, labels)
        ids = {organ: [label for label, name in names.items() if name in structures_of(organ)] for organ in organs}
    for organ, values in ids.items():
        if not values or not all(isinstance(value, int) and 0 < value <= MAX_LABEL for value in values):
            remedy = f'Declare each organ\'s ids, from 1 to {MAX_LABEL}, as in {{"{organ}": [1, 2]}}.'
            raise VolumeError(f"no valid label ids are known for {organ}", remedy, source=mask.source)
    return [ids[organ] for organ in organs]


def _label_names(mask: LabelMap, version: str | None) -> dict[int, str]:
    if version not in (None, *LABEL_NAMES):
        raise VolumeError(f"labels is {version!r}", 'Give "v1", "v2", or the ids of each organ.', source=mask.source)
    in_nifti = mask.source.name.lower().endswith(NIFTI_SUFFIXES) and mask.source.is_file()
    table = read_label_names(mask.source) if in_nifti else {}
    if version and any(table.get(label, name) != name for label, name in LABEL_NAMES[version].items() if name in LOBES):
        remedy = "Leave the version undeclared, or declare the ids of each organ."
        raise VolumeError(f"its own label table is not TotalSegmentator {version}'s", remedy, source=mask.source)
    if table:
        return table
    evident = evident_version(mask.labels, abs(np.linalg.det(mask.frame.affine)) / 1000)
    chosen = version or evident or "v2"
    if evident and evident != (version or "v2"):
        remedy = "Declare the right version, or the ids of each organ."
        _warn(mask.source, f"looks like a TotalSegmentator {evident} label map, and is read as {chosen}. {remedy}")
    return LABEL_NAMES[chosen]


def _read(mask: Scan, scan_centre: np.ndarray, scan_box: np.ndarray) -> LabelMap:
    stream = open_scan(mask)
    source, frame = stream.file.path, Frame.of(stream.shape, stream.affine)
    smaller = np.minimum(frame.box, scan_box)
    shared = np.minimum((frame.box + scan_box) / 2 - np.abs(frame.centre - scan_centre), smaller) / smaller
    remedy = "Check that it is this scan's, and that it was saved with the scan's affine."
    if shared.min() < 1e-3:
        distance = np.linalg.norm(frame.centre - scan_centre)
        raise VolumeError(
            f"does not overlap its scan (their centres are {distance:.0f} mm apart)", remedy, source=source
        )
    if shared.prod() < 0.5:
        _warn(source, f"only {shared.prod():.0%} of its field of view is shared with its scan. {remedy}")
    dtype = (
        np.uint8
        if stream.dtype.itemsize == 1 and np.all(stream.slope == 1) and not np.any(stream.intercept)
        else np.uint16
    )
    return LabelMap(source, frame.turn(gather(stream, _label_slices(stream), dtype)), frame)


def _label_slices(stream: SliceStream) -> Iterator[np.ndarray]:
    for labels, slope, intercept in stream.stored_slices():
        whole = True
        if labels.dtype.kind == "f" or slope != 1 or intercept != 0:
            values = np.nan_to_num(rescale(labels, slope, intercept), copy=False)
            labels = values.round()
            whole = np.abs(values - labels).max() < 0.01
        if not whole or labels.min() < 0 or int(labels.max()) > MAX_LABEL:
            raise VolumeError(
                f"is not a label map: its values are not all whole numbers from 0 to {MAX_LABEL}",
                "Give the mask, not a scan or probabilities, and resample masks by nearest neighbour only.",
                source=stream.file.path,
            )
        yield labels


def _nearest(mask: LabelMap, affine: np.ndarray, shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """The label at the centre of each voxel of another grid."""
    to_mask = np.linalg.inv(mask.frame.affine) @ affine
    if tuple(shape) == mask.labels.shape and np.allclose(to_mask, np.eye(4), atol=1e-4):
        return mask.labels
    to_mask[:3, 3] += TIE_BREAK
    return ndimage.affine_transform(mask.labels, to_mask, output_shape=tuple(shape), order=0, mode="grid-constant")


def _mark(found: np.ndarray, mask: LabelMap, members: np.ndarray, affine: np.ndarray) -> None:
    """Set the voxels whose centre lies in an organ, and those that hold the centre of one of the organ's own voxels.

    `members` says, for each organ and label, whether the label is part of the organ.
    """
    shape = np.array(found.shape[:0:-1])
    centres = _nearest(mask, affine, shape).T
    for target, member in zip(found, members, strict=True):
        target |= member[centres]
    to_grid = np.linalg.inv(affine) @ mask.frame.affine
    wanted = members.sum(axis=0) > 0
    for k, plane in enumerate(mask.labels.T):
        if not plane.any():
            continue
        j, i = np.nonzero(wanted[plane])
        points = [
            np.floor(x * i + y * j + (z * k + start + 0.5 + TIE_BREAK)).astype(int) for x, y, z, start in to_grid[:3]
        ]
        inside = np.ones(len(i), bool)
        for index, side in zip(points, shape, strict=True):
            inside &= (index >= 0) & (index < side)
        flat = (points[2] * shape[1] + points[1]) * shape[0] + points[0]
        labels = plane[j, i]
        for target, member in zip(found, members, strict=True):
            target.reshape(-1)[flat[inside & member[labels]]] = True
