"""Masks among a folder's scans, such as TotalSegmentator's output, and the scan that each belongs to."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import nibabel
import numpy as np

from ctvlp.data.importers.context import SCAN_SUFFIX
from ctvlp.errors import VolumeError
from ctvlp.volumes.io.nifti import read_label_names
from ctvlp.volumes.mask_formats.totalsegmentator import LABEL_NAMES

_STRUCTURES = {name.lower() for names in LABEL_NAMES.values() for name in names.values()}
_ORGAN_WORDS = {"total", "totalseg", "totalsegmentator", "organ", "organs"}
_LABEL_WORDS = {"seg", "segs", "segmentation", "mask", "masks", "label", "labels", "labelstr", "labelsts"}
_MASK_WORDS = {*_ORGAN_WORDS, *_LABEL_WORDS, "segmentations", "roi", "lesions"}
_SCAN_WORDS = {"ct", "image", "images", "img", "imaging", "scan", "scans", "volume", "volumes", "dicom", "nifti"}
_LARGEST_LABEL = 255
_FEWEST_STRUCTURES = 3


def separate_masks(files: Sequence[str], root: Path) -> tuple[list[str], list[str], list[str]]:
    """Sort the image files under `root`. A mask is named as one or has a label table, and holds no HU.

    Returns:
        The scans; the organ masks, each a label map or a folder with a file for each structure; and other masks.
    """
    folders = defaultdict(list)
    for file in files:
        folders[file.rpartition("/")[0]].append(file)
    scans, organs, others = list[str](), list[str](), list[str]()
    for folder, members in folders.items():
        structures = [file for file in members if _stem(file) in _STRUCTURES]
        if len(structures) < _FEWEST_STRUCTURES:
            structures = list(filter(_may_hold_labels, structures))
        organs += [folder] * bool(structures)
        for file in (file for file in members if file not in structures):
            words = set(_words(file.removeprefix(root.as_posix())))
            labels = _label_table(file)
            is_named = words & _MASK_WORDS or (structures and _SCAN_WORDS.isdisjoint(_words(_stem(file))))
            if not labels and not (is_named and _may_hold_labels(file)):
                scans.append(file)
            elif not structures:  # otherwise it is a further structure, of another of TotalSegmentator's tasks
                is_organ_mask = labels & _STRUCTURES if labels else words & _ORGAN_WORDS
                (organs if is_organ_mask else others).append(file)
    return scans, organs, others


def match_masks(scans: Sequence[str], masks: Sequence[str], root: Path) -> list[str]:
    """For each scan its mask, or "" unless exactly one fits it and no other scan.

    A mask fits if the paths agree but for words such as `ct` and `masks`: `masks/s1.nii.gz` fits `images/s1.nii.gz`.
    Failing that, it fits the only scan in the folder that holds the mask, as `s1/segmentations` fits `s1/chest.nii.gz`.
    """
    generic = _SCAN_WORDS | _MASK_WORDS

    def key(path: str) -> tuple[str, ...]:
        return tuple(word for word in _words(path.removeprefix(root.as_posix())) if word not in generic)

    by_key, by_folder, fitting = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, scan in enumerate(scans):
        by_key[key(scan)].append(index)
        for folder in (PurePosixPath(scan), *PurePosixPath(scan).parents):
            by_folder[folder].append(index)
    for mask in masks:
        parent = PurePosixPath(mask).parent
        # Beside a scan with another number, as `masks_s2` is beside `s1.nii.gz`, a mask's scan is missing.
        is_numbered = any(map(str.isdigit, PurePosixPath(mask).name))
        owners = by_key.get(key(mask)) or ([] if is_numbered else by_folder[parent])
        if len(owners) == 1:
            fitting[owners[0]].append(mask)
    return [fitting[index][0] if len(fitting[index]) == 1 else "" for index in range(len(scans))]


def _stem(path: str) -> str:
    return PurePosixPath(path).name.partition(".")[0].lower()


def _words(path: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(f"{SCAN_SUFFIX}$", "", path.lower()))


def _label_table(file: str) -> set[str]:
    """The names in the header of a label map that TotalSegmentator wrote with --ml."""
    try:
        return {name.lower() for name in read_label_names(Path(file)).values()} if ".nii" in file.lower() else set()
    except VolumeError:
        return set()


def _may_hold_labels(file: str) -> bool:
    """False if the file shows that it is a scan: a CT slice has air or fat, which are below 0 HU, or larger values."""
    try:
        if ".nii" in file.lower():
            voxels = nibabel.load(file).dataobj
            values = np.asarray(voxels[:, :, voxels.shape[2] // 2])
        else:
            from ctvlp.volumes import load_volume

            values = load_volume(file, intensity="hu").array
    except Exception:  # nibabel passes on whatever gzip and NumPy raise. The name then decides.
        return True
    return bool(values.min() >= 0 and values.max() <= _LARGEST_LABEL and len(np.unique(values)) < _LARGEST_LABEL // 2)
