"""Label maps and named segments, each on the grid that its file gives, and how they land on another grid."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from ctvlp.errors import VolumeError
from ctvlp.volumes.io.reading import MAX_LABEL, gather_labels
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import reading_as
from ctvlp.volumes.spatial.geometry import checked_affine, compose_affine
from ctvlp.volumes.spatial.grid import Geometry

# In voxels. A point on the border between two goes the same way whatever the rounding in the headers.
TIE_BREAK = 1e-3

_INITIALS = {"l": "left", "lt": "left", "r": "right", "rt": "right"}
_SAME_WORD = {"superior": "upper", "inferior": "lower", "lungs": "lung", "kidneys": "kidney", "adrenals": "adrenal"}
_SAME_WORD |= {"intestine": "bowel", "intestines": "bowel", "lobes": "lobe", "spinalcord": "cord spinal"}
_SAME_WORD |= {"oesophagus": "esophagus"}
_IGNORED_WORDS = {"of", "the", "both", "total", "whole", "gland"}


class LabelMap:
    """A mask's labels, turned to their `Geometry`. Booleans become the label 1."""

    def __init__(self, source: Path, labels: np.ndarray, affine: np.ndarray) -> None:
        self.source, self.frame = source, Geometry.of(labels.shape, checked_affine(affine, source))
        self.labels = self.frame.turn(labels.view(np.uint8) if labels.dtype == bool else labels)
        self.voxel_ml = abs(np.linalg.det(affine)) / 1000

    def nearest(self, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The label at the centre of each voxel of another grid."""
        to_mask = np.linalg.inv(self.frame.affine) @ affine
        shifted = compose_affine(np.eye(3), np.ones(3), to_mask[:3, 3].round())
        if (np.abs(to_mask - shifted) @ [*shape, 1]).max() < 0.4:  # the same grid, but for a crop and rounding
            if shape == self.labels.shape and not shifted[:3, 3].any():
                return self.labels
            to_mask = shifted
        to_mask[:3, 3] += TIE_BREAK
        if np.abs(to_mask[:3, :3][~np.eye(3, dtype=bool)]).max() >= 1e-13:
            return ndimage.affine_transform(self.labels, to_mask, output_shape=shape, order=0, mode="grid-constant")
        labels = self.labels.T  # on parallel grids, an axis at a time is faster
        for axis, (side, step, start) in enumerate(zip(shape, to_mask.diagonal(), to_mask[:, 3], strict=False)):
            at = np.floor(step * np.arange(side) + start + 0.5).astype(int)
            labels = labels.take(at, 2 - axis, mode="clip")
            labels.T.swapaxes(0, axis)[(at < 0) | (at >= self.labels.shape[axis])] = 0
        return labels.T

    def mark(self, found: np.ndarray, affine: np.ndarray, ids: Sequence[Sequence[int] | slice]) -> None:
        """Set the voxels whose centre lies in an organ, and those that hold the centre of one of the organ's voxels.

        `found` is (organs, depth, height, width), on the grid of `affine`. `ids` are each organ's labels.
        """
        shape, members = found.shape[:0:-1], np.zeros((len(ids), MAX_LABEL + 1), bool)
        centres = self.nearest(affine, shape).T
        for target, member, organ_ids in zip(found, members, ids, strict=True):
            member[organ_ids] = True
            target |= member[centres]
        to_grid, wanted = (np.linalg.inv(affine) @ self.frame.affine)[:3], members.sum(axis=0) > 0
        for k, plane in enumerate(self.labels.T):
            if not plane.any():
                continue
            j, i = np.nonzero(wanted[plane])
            at = [np.floor(x * i + y * j + (z * k + start + 0.5 + TIE_BREAK)).astype(int) for x, y, z, start in to_grid]
            inside = np.ones(len(i), bool)
            for index, side in zip(at, shape, strict=True):
                inside &= (index >= 0) & (index < side)
            flat, labels = (at[2] * shape[1] + at[1]) * shape[0] + at[0], plane[j, i]
            for target, member in zip(found, members, strict=True):
                target.reshape(-1)[flat[inside & member[labels]]] = True


@dataclass(frozen=True, eq=False)
class Segments:
    """`names` lists every segment by id. `regions` holds those that have any voxels, each cropped to them."""

    source: Path
    names: dict[int, str]
    regions: dict[int, LabelMap]

    @property
    def is_unnamed(self) -> bool:
        """Slicer calls the labels of a label map that it imports Segment_1 and so on."""
        return all(re.fullmatch(rf"(?i)(segment|label)[ _]?{label}", name) for label, name in self.names.items())


def name_words(name: str) -> list[str]:
    """The lower-case words of a structure's name, with its side spelt out: "Lung_L" gives "lung" and "left"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return [_INITIALS.get(word, word) for word in re.findall(r"[^\W_]+", spaced)]


def name_key(name: str) -> str:
    """What "Lung_L", "leftLung" and "the left lung" share."""
    words = name_words(re.sub(r"(?i)gall[\W_]*bladder", " gallbladder", re.sub(r"(?<=[a-z])(?=\d)", " ", name)))
    return " ".join(sorted(_SAME_WORD.get(word, word) for word in words if word not in _IGNORED_WORDS))


def read_slicer(file: ScanFile) -> Segments | None:
    """3D Slicer's .seg.nrrd: a label map for each layer, and the segments' names in the header. None for other NRRD.

    Ids are the label values or, if layers share some, count from 1.
    """
    from ctvlp.volumes.io import itk  # SimpleITK is slow to import

    with reading_as("NRRD", file.path):
        described: defaultdict[int, dict[str, str]] = defaultdict(dict)
        for line in itk.read_header(file.path).lines:
            if field := re.match(r"Segment(\d+)_(Name|Layer|LabelValue):=(.*)", line.decode(errors="replace")):
                described[int(field[1])][field[2]] = field[3].strip()
        numbers = sorted(described)
        # Before Slicer 4.11, each segment had a layer to itself.
        places = [(int(described[n].get("Layer", n)), int(described[n].get("LabelValue", 1))) for n in numbers]
    if not described:
        return None
    streams = itk.open_layers(file)
    if streams[0].doubts:  # a guessed orientation may swap left and right
        raise VolumeError(streams[0].doubts[0].message, source=file.path)
    if any(not 0 <= layer < len(streams) or not 0 < value <= MAX_LABEL for layer, value in places):
        raise VolumeError("describes a layer or a label that it cannot hold", "Save it again.", source=file.path)
    values = [value for _, value in places]
    ids = values if len(set(values)) == len(values) else list(range(1, len(values) + 1))
    names = {label: described[n].get("Name") or f"Segment_{label}" for label, n in zip(ids, numbers, strict=True)}
    regions = {}
    for layer, stream in enumerate(streams):
        labels = gather_labels(stream)
        id_of = {value: label for label, (place, value) in zip(ids, places, strict=True) if place == layer}
        if any("LabelValue" not in described[n] for n in numbers):
            labels = (labels > 0).view(np.uint8)
        boxes = {value: box for value, box in enumerate(ndimage.find_objects(labels), 1) if box}
        for value, box in boxes.items():
            if value not in id_of:
                raise VolumeError(f"holds the label {value}, which no segment has", "Save it again.", source=file.path)
            affine = stream.affine @ compose_affine(np.eye(3), np.ones(3), [side.start for side in box])
            regions[id_of[value]] = LabelMap(file.path, labels[box] == value, affine)
    return Segments(file.path, names, regions)
