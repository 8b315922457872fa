"""DICOM's masks: a SEG holds frames of pixels, and an RTSTRUCT holds outlines. Both become stacks of planes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread

from ctvlp.errors import VolumeError, warn
from ctvlp.volumes.io.dicom.files import Entry, export_files
from ctvlp.volumes.io.dicom.frames import patient_of, read_frames
from ctvlp.volumes.io.dicom.phases import ROUNDING_MM, SAME_POSITION_MM, slice_gaps
from ctvlp.volumes.io.dicom.pixels import decode_frames, require_complete
from ctvlp.volumes.io.reading import MAX_LABEL
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import check_shape, reading_as
from ctvlp.volumes.mask_formats.segments import LabelMap, Segments
from ctvlp.volumes.spatial.geometry import LPS_TO_RAS, compose_affine
from ctvlp.volumes.spatial.grid import Geometry

LABEL_NOTE = "Label map value "
"""Segments must be numbered 1, 2, ...; a SegmentDescription that starts so keeps the id that the mask had."""
_ON_THE_LINE = 0.01  # in pixels. Some programs draw outlines through the centres of a region's outermost pixels.
_SERIES_TAGS = ("SeriesNumber", "SeriesDescription", "SeriesInstanceUID", "SOPInstanceUID")
WIDEST_SLICE_MM = 10.0

Patch = tuple[int, int, np.ndarray]
"""Part of a plane: its first column and row, and booleans indexed [row, column]."""


def read_dicom_mask(file: ScanFile, scan: Geometry, frame_of_reference: str, patient: str) -> Segments | None:
    """The one SEG or RTSTRUCT among the files, or the one that `series` names. Outlines are filled on `scan`'s voxels.

    A mask that names another `frame_of_reference` or `patient` than the scan's is refused.
    """
    found = {}
    for entry in export_files(file.path):
        with suppress(Exception):  # any other file is left to the readers of scans
            header = entry.header("Modality", "SegmentationType", *_SERIES_TAGS)
            if "SegmentationType" in header or header.Modality == "RTSTRUCT":
                found[entry] = [str(header.get(tag) or "") for tag in _SERIES_TAGS]
    if not found:
        return None
    wanted = [entry for entry in found if not file.series or file.series.casefold() in map(str.casefold, found[entry])]
    if len(wanted) != 1:
        listing = [f"{entry.path.name} (series {tags[0]} {tags[1]!r})" for entry, tags in found.items()]
        cause = f"holds {len(wanted)} DICOM masks" if wanted else f"has no mask in series {file.series!r}"
        raise VolumeError(cause, f"Give one file: {'; '.join(listing[:8])}.", source=file.path)
    entry = wanted[0]
    remedy = "Give the mask that was drawn on this scan. If only anonymisation changed the ids, convert it to NIfTI."
    with reading_as("a DICOM mask", entry.path, Exception):  # pydicom raises no specific error for a damaged file
        with entry.open() as data:
            dataset = dcmread(data, force=True)
        if frame_of_reference and (others := _frames_of_reference(dataset) - {frame_of_reference}):
            cause = f"its frame of reference ({', '.join(sorted(others))}) is not its scan's ({frame_of_reference})"
            raise VolumeError(cause, remedy, source=entry.path)
        if patient and patient_of(dataset) not in ("", patient):
            raise VolumeError("names another patient than its scan does", remedy, source=entry.path)
        is_outlines = dataset.get("Modality") == "RTSTRUCT"
        return _read_rtstruct(dataset, entry.path, scan) if is_outlines else _read_seg(dataset, entry)


def _frames_of_reference(dataset: Dataset) -> set[str]:
    """An RTSTRUCT names one for each ROI, and may list further scans that it has no outlines on."""
    of_rois = {roi.get("ReferencedFrameOfReferenceUID") for roi in dataset.get("StructureSetROISequence") or ()}
    parts = dataset, *(dataset.get("ReferencedFrameOfReferenceSequence") or ())
    uids = of_rois if any(of_rois) else {part.get("FrameOfReferenceUID") for part in parts}
    return set(map(str, filter(None, uids)))


def _read_seg(dataset: Dataset, entry: Entry) -> Segments:
    """A binary, fractional or label map SEG. Each frame has a position, and empty ones are usually left out.

    A fractional segment holds the voxels that reach half its maximum, or that are 1 if it has only 0 and 1.
    """
    groups, shared = dataset.PerFrameFunctionalGroupsSequence, dataset.get("SharedFunctionalGroupsSequence") or []

    def value(group: Dataset, sequence: str, keyword: str) -> Any:
        return next((part[sequence][0].get(keyword) for part in (group, *shared) if part.get(sequence)), None)

    check_shape((max(dataset.Columns, 2), max(dataset.Rows, 2), 2), entry.path)
    if (count := int(dataset.get("NumberOfFrames") or 1)) != len(groups):
        raise VolumeError(f"claims {count} frames and describes {len(groups)}", "Export it again.", source=entry.path)
    places = [value(group, "PlanePositionSequence", "ImagePositionPatient") for group in groups]
    turns = [value(group, "PlaneOrientationSequence", "ImageOrientationPatient") for group in groups]
    spacing = value(groups[0], "PixelMeasuresSequence", "PixelSpacing")
    if not (all(places) and all(turns) and spacing):
        raise VolumeError("does not say where its frames lie", "Give the SEG of a CT scan.", source=entry.path)
    positions, directions = np.array(places, float), np.array(turns, float)
    across, down = directions[0].reshape(2, 3)
    normal = np.cross(across, down) / np.linalg.norm(np.cross(across, down))
    heights = (positions - positions[0]) @ normal
    axes = np.eye(4)
    axes[:3] = np.column_stack([across * float(spacing[1]), down * float(spacing[0]), normal, positions[0]])
    travel = positions[heights.argmax()] - positions[heights.argmin()]
    if np.ptp(heights) > SAME_POSITION_MM and np.linalg.norm(np.cross(travel, normal)) > 1.5 * ROUNDING_MM:
        axes[:3, 2] = travel / np.ptp(heights)  # a tilted gantry
    stray = np.linalg.norm(positions - positions[0] - np.outer(heights, axes[:3, 2]), axis=1).max()
    if stray > max(map(float, spacing)) / 2 + ROUNDING_MM or np.ptp(directions, axis=0).max() > 2e-3:
        raise VolumeError("its frames do not form one stack", "Export it on the scan's slices.", source=entry.path)
    stated = [value(groups[0], "PixelMeasuresSequence", name) for name in ("SpacingBetweenSlices", "SliceThickness")]
    step = _seg_step(heights, *(abs(float(mm or 0)) for mm in stated))
    if not step:
        raise VolumeError("gives no slice thickness", "Export it again.", source=entry.path)

    kind = dataset.get("SegmentationType")
    is_graded = kind == "FRACTIONAL" and any(pixels.max() > 1 for pixels in _seg_frames(dataset, entry))
    threshold = dataset.MaximumFractionalValue / 2 if is_graded else 1
    patches: defaultdict[int, list[tuple[float, Patch]]] = defaultdict(list)
    for group, height, pixels in zip(groups, heights, _seg_frames(dataset, entry), strict=True):
        number = value(group, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        for segment in np.unique(pixels[pixels > 0]).tolist() if kind == "LABELMAP" else [int(number)]:
            if patch := _patch_of(pixels == segment if kind == "LABELMAP" else pixels >= threshold):
                patches[segment].append((height, patch))
    described = {item.SegmentNumber: item for item in dataset.SegmentSequence if item.SegmentNumber}
    notes = [re.fullmatch(rf"{LABEL_NOTE}(\d+)", item.get("SegmentDescription") or "") for item in described.values()]
    kept = [int(note[1]) for note in notes if note and 0 < int(note[1]) < 2**16]
    ids = dict(zip(described, kept if len(set(kept)) == len(described) else described, strict=True))
    if unknown := patches.keys() - ids.keys():
        raise VolumeError(f"does not describe its segment {min(unknown)}", "Export it again.", source=entry.path)
    regions = {ids[number]: _stack(planes, step, axes, entry.path) for number, planes in patches.items()}
    return Segments(entry.path, {ids[number]: _segment_name(item) for number, item in described.items()}, regions)


def _segment_name(segment: Dataset) -> str:
    """The label, unless it is a program's default and the coded type says more."""
    label = str(segment.get("SegmentLabel") or "").strip()
    meaning = next((code.get("CodeMeaning") for code in segment.get("SegmentedPropertyTypeCodeSequence", ())), None)
    if meaning and meaning != "Tissue" and re.fullmatch(r"(?i)(segment(ation)?[\s_]*\d*)?", label):
        return str(meaning)
    return label or f"Segment_{segment.SegmentNumber}"


def _seg_step(heights: np.ndarray, between: float, thickness: float) -> float:
    """The mm between the slices that were segmented. The smallest gap may only span frames that were left out."""
    gaps = slice_gaps(heights)
    smallest = float(gaps[gaps < gaps.min() + 2 * ROUNDING_MM].mean()) if len(gaps) else 0.0
    candidates = [between, smallest * (smallest <= (1.5 * thickness or WIDEST_SLICE_MM)), thickness, smallest]
    candidates = [step for step in candidates if step]
    return next((step for step in candidates if _fits(heights, step)), candidates[0] if candidates else 0.0)


def _seg_frames(dataset: Dataset, entry: Entry) -> Iterator[np.ndarray]:
    if dataset.BitsAllocated != 1:
        frames = read_frames(entry) or []
        require_complete(frames)
        yield from decode_frames(frames)
        return
    if dataset["PixelData"].is_undefined_length:
        raise VolumeError("holds compressed 1-bit frames", "Export it uncompressed.", source=entry.path)
    size, data = dataset.Rows * dataset.Columns, np.frombuffer(dataset.PixelData, np.uint8)
    if dataset["PixelData"].VR == "OW" and not dataset.original_encoding[1]:
        data = data.view(np.uint16).byteswap().view(np.uint8)
    count = int(dataset.get("NumberOfFrames") or 1)
    if 8 * len(data) < count * size:
        raise VolumeError("is cut short", "Copy or export it again.", source=entry.path)
    # A frame should start within the last one's byte, but some programs pad each. Only the length tells which.
    in_bytes = -(-size // 8) * 8
    lengths = {step: (count * step + 15) // 16 * 2 for step in (in_bytes, size)}  # padded to an even length
    step = in_bytes if lengths[size] < len(data) and lengths[in_bytes] - len(data) in (0, 1) else size
    for start in range(0, count * step, step):
        bits = np.unpackbits(data[start // 8 : (start + size) // 8 + 1], bitorder="little")
        yield bits[start % 8 :][:size].reshape(dataset.Rows, dataset.Columns)


def _read_rtstruct(dataset: Dataset, source: Path, scan: Geometry) -> Segments:
    """Ids are the ROI numbers, or count from 1 if a number is 0. An outline within another is a hole."""
    rois = {int(roi.ROINumber): str(roi.get("ROIName") or "").strip() for roi in dataset.StructureSetROISequence}
    keep = all(0 < number <= MAX_LABEL for number in rois)
    ids = {number: number if keep else place for place, number in enumerate(rois, 1)}
    names = {ids[number]: name or f"ROI {number}" for number, name in rois.items()}
    outlines, unfilled = defaultdict(list), set()
    for roi in dataset.ROIContourSequence:
        label = ids[int(roi.ReferencedROINumber)]
        for contour in roi.get("ContourSequence") or ():
            if contour.ContourGeometricType in ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR"):
                outlines[label].append(_points(contour))
            elif contour.ContourGeometricType != "POINT":
                unfilled.add(names[label])
    if unfilled:
        warn(f"the open outlines of {', '.join(sorted(unfilled))} enclose nothing, and are left out.", source=source)
    if not outlines:
        return Segments(source, names, {})
    axes, slice_mm = _outline_axes([points for roi in outlines.values() for points in roi], scan)
    inverse = np.linalg.inv(axes)
    planes = {
        label: _by_plane([points @ inverse[:3, :3].T + inverse[:3, 3] for points in roi], source)
        for label, roi in outlines.items()
    }
    step = _outline_step([np.array(list(roi)) for roi in planes.values()], slice_mm)
    regions = {}
    for label, roi in planes.items():
        if patches := [(height, patch) for height, polygons in roi.items() if (patch := _fill(polygons, source))]:
            regions[label] = _stack(patches, step, axes, source)
    return Segments(source, names, regions)


def _points(contour: Dataset) -> np.ndarray:
    """Parsed from the bytes, as pydicom would make an object of each of a million numbers."""
    data = contour.get_item("ContourData").value
    points = np.array(data.strip(b" \0").split(b"\\") if isinstance(data, bytes) else data, float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("an outline has a point that is no number")
    return points


def _outline_axes(outlines: list[np.ndarray], scan: Geometry) -> tuple[np.ndarray, float]:
    """The affine from (column, row, height in mm) to LPS, and the scan's spacing along that height.

    Its pixels are the scan's if the outlines lie in one of the scan's three planes.
    """
    areas = [np.cross(points - points[0], np.roll(points, 1, axis=0) - points[0]).sum(axis=0) for points in outlines]
    normal = max(areas, key=np.linalg.norm)
    normal = normal / np.linalg.norm(normal) if normal.any() else np.array([0.0, 0.0, 1.0])
    axes = LPS_TO_RAS @ scan.affine
    rises = normal @ axes[:3, :3]
    through = int(np.abs(rises / scan.spacing).argmax())
    within = [axis for axis in range(3) if axis != through]
    axes = axes[:, [*within, through, 3]]
    if all(np.ptp(points @ np.linalg.inv(axes)[2, :3]) * abs(rises[through]) < 2 * ROUNDING_MM for points in outlines):
        axes[:3, 2] /= rises[through]
    else:
        across = np.cross(axes[:3, 1], normal) / np.linalg.norm(np.cross(axes[:3, 1], normal))
        axes[:3, :3] = np.column_stack([across, np.cross(normal, across), normal]) * [*[scan.spacing.min() / 2] * 2, 1]
    return axes, abs(float(rises[through]))


def _by_plane(outlines: list[np.ndarray], source: Path) -> dict[float, list[np.ndarray]]:
    planes: dict[float, list[np.ndarray]] = {}
    height = -np.inf
    for points in sorted(outlines, key=lambda points: points[:, 2].mean()):
        if np.ptp(points[:, 2]) > 1:
            raise VolumeError("its outlines do not lie in parallel planes", "Export it as a SEG.", source=source)
        if points[:, 2].mean() - height > ROUNDING_MM:
            height = float(points[:, 2].mean())
        planes.setdefault(height, []).append(points[:, :2])
    return planes


def _outline_step(heights: list[np.ndarray], slice_mm: float) -> float:
    """The file gives no slice thickness. It is the smallest gap that an ROI keeps twice running, or else the scan's."""
    gaps = [np.diff(roi) for roi in heights]
    kept = np.concatenate([roi[1:][np.abs(np.diff(roi)) < 2 * ROUNDING_MM] for roi in gaps])
    if not len(kept) or kept.min() > WIDEST_SLICE_MM:
        return slice_mm
    step = float(kept[kept < kept.min() + 2 * ROUNDING_MM].mean())
    return slice_mm if abs(step - slice_mm) < ROUNDING_MM / 2 else step


def _fill(polygons: list[np.ndarray], source: Path) -> Patch | None:
    """The pixels whose centres are inside an odd number of the polygons, or on an edge."""
    starts, ends = np.concatenate(polygons), np.concatenate([np.roll(points, -1, axis=0) for points in polygons])
    corner = np.floor(starts.min(axis=0)).astype(int) - 1
    columns, rows, _ = check_shape((*(np.ceil(starts.max(axis=0)) - corner + 2), 2), source)
    inside = np.zeros((rows, columns), bool)
    for nudge in _ON_THE_LINE * np.array([(1, 0.4), (-0.4, 1), (-1, -0.4), (0.4, -1)]):
        (x0, y0), (x1, y1) = (starts - corner + nudge).T, (ends - corner + nudge).T
        first = np.ceil(np.minimum(y0, y1)).astype(int)
        counts = np.ceil(np.maximum(y0, y1)).astype(int) - first  # the rows that each edge crosses
        edge = np.repeat(np.arange(len(counts)), counts)
        row = first[edge] + np.arange(len(edge)) - (counts.cumsum() - counts)[edge]
        x = x0[edge] + (row - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
        crossings = np.zeros((rows, columns), bool)
        np.logical_xor.at(crossings, (row, np.ceil(x).astype(int)), True)
        inside |= np.logical_xor.accumulate(crossings, axis=1)
    return _patch_of(inside, *corner)


def _patch_of(plane: np.ndarray, left: int = 0, top: int = 0) -> Patch | None:
    """A plane's true pixels, cropped; None if it has none."""
    rows, columns = np.flatnonzero(plane.any(axis=1)), np.flatnonzero(plane.any(axis=0))
    if not len(rows):
        return None
    return left + columns[0], top + rows[0], plane[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()


def _fits(heights: np.ndarray, step: float) -> bool:
    """Whether these heights are whole steps apart, but for rounding."""
    steps = (heights - heights.min()) / step
    return bool(np.abs(steps - steps.round()).max() < 0.2)


def _stack(patches: list[tuple[float, Patch]], step: float, axes: np.ndarray, source: Path) -> LabelMap:
    """Planes at their heights as a volume. Planes that are absent are empty.

    Args:
        step: The mm between slices. Where the planes do not keep to it, each reaches halfway to its neighbours.
        axes: The affine from (column, row, height in mm) to LPS.
    """
    heights = np.array([height for height, _ in patches])
    if _fits(heights, step):
        first = last = ((heights - heights.min()) / step).round().astype(int)
        start = heights.min()
    else:
        levels, level = np.unique(heights.round(2), return_inverse=True)
        gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
        reach = np.where(gaps <= WIDEST_SLICE_MM, gaps, step) / 2
        step = max(reach.min() / 2, 0.1)
        start = levels[0] - reach[0] + step / 2
        first = np.ceil((levels - reach[:-1] - start) / step).astype(int)[level]
        last = np.ceil((levels + reach[1:] - start) / step).astype(int)[level] - 1
    corner = np.min([patch[:2] for _, patch in patches], axis=0)
    end = np.max([np.add(patch[:2], patch[2].shape[::-1]) for _, patch in patches], axis=0)
    shape = (*(end - corner), last.max() + 1)
    check_shape(np.maximum(shape, 2).tolist(), source)
    voxels = np.zeros(shape[::-1], bool)
    for low, high, (_, (left, top, pixels)) in zip(first, last, patches, strict=True):
        column, row = left - corner[0], top - corner[1]
        voxels[low : high + 1, row : row + pixels.shape[0], column : column + pixels.shape[1]] |= pixels
    return LabelMap(source, voxels.T, LPS_TO_RAS @ axes @ compose_affine(np.eye(3), [1, 1, step], [*corner, start]))
