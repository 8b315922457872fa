"""Sorting a folder's images into series."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from ctvlp.errors import VolumeError
from ctvlp.volumes.io.dicom.files import ZIPS_REMEMBERED, Entry, export_files, missing_from_dicomdir, zip_state
from ctvlp.volumes.io.dicom.frames import DicomFrame, Labels, read_frames
from ctvlp.volumes.io.dicom.phases import ROUNDING_MM, group_indices, slice_gaps, split_phases
from ctvlp.volumes.io.dicom.pixels import decode_frames, require_complete
from ctvlp.volumes.io.dicom.rules import stated_regions
from ctvlp.volumes.io.stream import rescale
from ctvlp.volumes.regions import BETWEEN_SLICES_MM, IN_PLANE_MM, REGIONS, find_regions
from ctvlp.volumes.spatial.geometry import LPS_TO_RAS, compose_affine

RULE = "CT in HU, then at least 10 slices, then axial, then original, then most slices, then lowest series number"
SINGLE_SLICE = "a single slice"
_UNSTATED_MODALITIES = ("", "OT")
_MAPS = {  # the ImageType values of derived images that hold another quantity
    *("PERFUSION", "RCBF", "RCBV", "CBF", "CBV", "MTT", "TTP", "TMAX", "SUBTRACTION"),
    *("EFF_ATOMIC_NUM", "ZEFF", "Z_EFF", "ELECTRON_DENSITY", "MAT_SPECIFIC", "MAT_FRACTIONAL", "VALUE_BASED"),
}


@dataclass(frozen=True, eq=False)
class Series:
    """Images of one series that share a size, a direction and an acquisition, and so can be stacked.

    Attributes:
        variant: What tells it from the other scans of its acquisition, if there are any.
        rejoined: Whether each of its slices had a different series UID.
    """

    frames: list[DicomFrame]
    variant: tuple = ()
    rejoined: bool = False

    @property
    def labels(self) -> Labels:
        return self.frames[0].labels

    @cached_property
    def normal(self) -> np.ndarray:
        directions = self.frames[0].directions
        normal = np.cross(directions[:3], directions[3:])
        return normal / np.linalg.norm(normal)

    @cached_property
    def heights(self) -> np.ndarray:
        """Each frame's position along the normal, in mm."""
        return np.array([frame.position for frame in self.frames]) @ self.normal

    @cached_property
    def slices(self) -> int:
        """How many different positions there are."""
        return len(self.frames) if _flaw(self.frames[0]) else 1 + len(slice_gaps(self.heights))

    @cached_property
    def flaw(self) -> str | None:
        """Why these images are no volume, if they are not."""
        return _flaw(self.frames[0]) or (SINGLE_SLICE if self.slices < 2 else None)

    @property
    def may_be_ct(self) -> bool:
        return self.labels.modality in ("CT", *_UNSTATED_MODALITIES)

    @property
    def other_units(self) -> str | None:
        """What the header says, if it says that the values are not HU."""
        units, kinds = self.frames[0].rescale_type, self.frames[0].image_type.split("\\")
        derived = kinds[0] == "DERIVED"
        if derived and _MAPS.intersection(kinds):
            return f"its ImageType is {self.frames[0].image_type}"
        if units == "US" and not (derived and len(kinds) > 2):  # "unspecified", which GDCM writes on any CT
            return None
        return f"its RescaleType is {units}" if units and not units.startswith(("HU", "HOUNSFIELD")) else None

    @property
    def stated_regions(self) -> frozenset[str]:
        return stated_regions(f"{self.labels.body_part} {self.labels.description}")

    @cached_property
    def regions(self) -> tuple[str, ...]:
        """The body regions that its pixels show. Only a slice every 10 mm is decoded."""
        first = self.frames[0]
        if self.flaw or not first.pixel_spacing or min(first.pixel_spacing) <= 0:
            return ()
        length = np.ptp(self.heights)
        count = min(self.slices, 2 + int(length / BETWEEN_SLICES_MM))
        heights, step = np.linspace(self.heights.min(), self.heights.max(), count, retstep=True)
        frames = [self.frames[np.abs(self.heights - height).argmin()] for height in heights]
        down, across = (max(round(IN_PLANE_MM / mm), 1) for mm in first.pixel_spacing)
        try:
            require_complete(frames)
            planes = [
                rescale(values[down // 2 :: down, across // 2 :: across], frame.slope, frame.intercept)
                for values, frame in zip(decode_frames(frames), frames, strict=True)
            ]
        except VolumeError:  # reading the series will report it
            return tuple(self.stated_regions.intersection(REGIONS))
        directions = np.column_stack([self.normal, first.directions[3:], first.directions[:3]])
        spacing = [step, first.pixel_spacing[0] * down, first.pixel_spacing[1] * across]
        affine = LPS_TO_RAS @ compose_affine(directions, spacing)
        return tuple(find_regions(np.stack(planes), affine, self.stated_regions))

    def acquisitions(self) -> list["Series"]:
        groups = group_indices((frame.acquisition, frame.labels) for frame in self.frames)
        return [Series([self.frames[index] for index in group]) for group in groups]

    @cached_property
    def key(self) -> str:
        """Names this stack even where its UID is blank or shared. Manifests store it, so it must not change."""
        first = min(self.frames, key=lambda frame: (frame.position, frame.pixels.path))
        labels = first.labels
        names = labels.patient, labels.study_uid, labels.accession, labels.number, labels.description, labels.kernel
        facts = *names, *first.acquisition, *first.position, *first.directions, *first.pixel_spacing, first.pixels.rows
        folder = "" if self.labels.series_uid else first.pixels.path.resolve().parent.name
        recipe = *facts, labels.modality, labels.body_part, folder, *self.variant
        digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
        return f"{self.labels.series_uid or 'series'}#{digest[:8]}"

    def name_among(self, others: Sequence["Series"]) -> str:
        """The UID if that tells it from the other volumes, else the key."""
        uid = self.labels.series_uid
        shared = any(other is not self and not other.flaw and other.labels.series_uid == uid for other in others)
        return self.key if shared or not uid else uid

    def __str__(self) -> str:
        labels = self.labels
        description = f' "{labels.description}"' if labels.description else ""
        return f"series {labels.number or '?'}{description} ({labels.modality or 'no modality'}, {self.slices} slices)"


@dataclass
class Contents:
    """What some files turned out to be. `others` are not DICOM."""

    series: list[Series] = field(default_factory=list)
    damaged: dict[Path, VolumeError] = field(default_factory=dict)
    others: list[Path] = field(default_factory=list)


def sort_files(paths: Iterable[Path | Entry]) -> Contents:
    contents = Contents()
    stacks: defaultdict[tuple, list[list[DicomFrame]]] = defaultdict(list)
    for file in paths:
        path = file.path if isinstance(file, Entry) else file
        try:
            frames = read_frames(file)
        except VolumeError as error:
            contents.damaged[path] = error
            continue
        if frames is None:
            contents.others.append(path)
        for frame in frames or ():
            candidates = stacks[_identity(frame)]
            if stack := next((stack for stack in candidates if _parallel(stack[0], frame)), None):
                stack.append(frame)
            else:
                candidates.append([frame])
    found = _rejoin([Series(stack) for group in stacks.values() for stack in group])
    contents.series = [part for series in found for part in _phases(series)]
    return contents


@dataclass(frozen=True)
class Export:
    """A folder, a zip file or a DICOMDIR with its files sorted into series. `missing` is by `missing_from_dicomdir`."""

    files: Sequence[Entry]
    contents: Contents
    missing: dict[Path, tuple[int, int]]


def sort_export(path: Path) -> Export:
    """A zip file is sorted once for all its studies, so the result must not be changed."""
    state = zip_state(path)
    return (_sorted_export if state else _sorted_export.__wrapped__)(path, state)


@lru_cache(ZIPS_REMEMBERED)
def _sorted_export(path: Path, state: tuple[int, ...] | None) -> Export:
    files = export_files(path)
    return Export(files, sort_files(files), missing_from_dicomdir(path, files))


def preference(series: Series) -> tuple:
    """Sorts series by `RULE`, the best first."""
    labels = series.labels
    return (
        labels.modality != "CT",
        series.other_units is not None,
        series.slices < 10,
        abs(series.normal[2]) < 0.8,
        series.frames[0].image_type.startswith("DERIVED"),
        -series.slices,
        int(labels.number) if labels.number.isdecimal() else float("inf"),
        series.frames[0].acquisition,
        min((frame.time, frame.instance) for frame in series.frames) if series.variant else (),
        series.key,
    )


def _flaw(frame: DicomFrame) -> str | None:
    if "LOCALIZER" in frame.image_type:
        return "a scout"
    if frame.pixels.samples != 1:
        return "a colour picture"
    d = frame.directions
    if not (frame.position and d):
        return "a picture with no position, such as a dose report"
    lengths, overlap = sum(x * x for x in d), d[0] * d[3] + d[1] * d[4] + d[2] * d[5]
    if abs(lengths - 2) > 0.1 or abs(overlap) > 0.05 or not any(d[:3]) or not any(d[3:]):
        return "a picture with an invalid ImageOrientationPatient"
    return None


def _identity(frame: DicomFrame) -> tuple:
    labels, pixels = frame.labels, frame.pixels
    # Some anonymisers blank the UID, and then the folder and the description must tell series apart.
    series = labels.series_uid or (pixels.path.parent, labels.study_uid, labels.description)
    return labels.patient, series, labels.number, labels.modality, pixels.rows, pixels.columns, _flaw(frame)


def _parallel(a: DicomFrame, b: DicomFrame) -> bool:
    first, second = a.directions + a.pixel_spacing, b.directions + b.pixel_spacing
    return first == second or (
        len(first) == len(second) and all(abs(x - y) < 2e-3 for x, y in zip(first, second, strict=True))
    )


def _phases(series: Series) -> list[Series]:
    parts = [] if series.flaw else split_phases(series.frames, series.heights)
    if len(parts) < 2:
        return [series]
    acquisitions = group_indices((frame.acquisition, frame.labels) for frame in series.frames)
    scans = []
    for part in parts:
        frames = [series.frames[index] for index in part]
        first = min(frames, key=lambda frame: (frame.position, frame.instance))
        variant = first.phase, first.image_type, first.time, first.instance, first.index
        scans.append(replace(series, frames=frames, variant=() if part in acquisitions else variant))
    return scans


def _rejoin(found: list[Series]) -> list[Series]:
    """Stack lone slices that lie evenly: some anonymisers give each a new series UID, number or even study UID."""
    for blanked in (["series_uid"], ["series_uid", "number"], ["series_uid", "number", "study_uid"]):
        lone = [series for series in found if len(series.frames) == 1 and series.flaw == SINGLE_SLICE]
        frames, kinds = [copy(one.frames[0]) for one in lone], []
        for frame in frames:
            frame.labels = replace(frame.labels, **dict.fromkeys(blanked, ""))
            folder = frame.pixels.path.parent if "study_uid" in blanked else None
            plane = tuple(round(value, 3) for value in frame.directions + frame.pixel_spacing)
            kinds.append((frame.labels, folder, frame.pixels.rows, frame.pixels.columns, plane))
        for group in group_indices(kinds):
            joined = Series([frames[index] for index in group], rejoined=True)
            gaps = np.sort(slice_gaps(joined.heights))
            if len(gaps) > 1 and np.mean(np.abs(gaps - gaps[len(gaps) // 2]) <= ROUNDING_MM) > 0.5:
                used = {lone[index] for index in group}
                found = [*(series for series in found if series not in used), joined]
    return found
