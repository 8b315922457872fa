"""A DICOM series as a volume: ordered by position, and put on an even grid if its gaps are uneven."""

import os
from collections.abc import Iterator, Sequence
from copy import copy
from itertools import starmap
from statistics import median_low

import numpy as np

from ctvlp.errors import Doubt, VolumeError
from ctvlp.volumes.io.dicom.choosing import choose
from ctvlp.volumes.io.dicom.frames import DicomFrame
from ctvlp.volumes.io.dicom.phases import ROUNDING_MM, between_earlier_slices, by_position, is_even, numbered_in_passes
from ctvlp.volumes.io.dicom.pixels import decode_frames, require_complete, stored_dtype
from ctvlp.volumes.io.dicom.series import Series
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import SliceStream, check_shape, rescale, too_many
from ctvlp.volumes.spatial.geometry import LPS_TO_RAS

_LARGEST_HOLE_MM = 20.0
_HARMLESS_HOLE_MM = 10.0


def open_dicom(file: ScanFile, regions: Sequence[str] = ()) -> SliceStream:
    """Read a folder of DICOM files, a zip file, a DICOMDIR or a multi-frame file. The index is (column, row, slice)."""
    series, name, by_region, doubts = choose(file, regions)
    stream = stack_series(series, file)[0]
    stream.doubts[:0] = doubts
    stream.series, stream.chosen_by_region, stream.stated_regions = name, by_region, series.stated_regions
    return stream


def stack_series(series: Series, file: ScanFile) -> tuple[SliceStream, list[DicomFrame]]:
    """The series as a volume, and the frames that went into it, in order."""
    first = series.frames[0].pixels
    check_shape((first.columns, first.rows, series.slices), file.path)
    require_complete(series.frames)
    frames, heights, doubts = _in_order(series, file)
    dtype = np.result_type(*{stored_dtype(frame.pixels) for frame in frames})
    stream = SliceStream(
        file,
        (first.columns, first.rows, len(frames)),
        dtype,
        lambda: (values.astype(dtype, copy=False) for values in decode_frames(frames)),
        affine=_affine(frames, heights, file),
        slope=[frame.slope for frame in frames],
        intercept=[frame.intercept for frame in frames],
        doubts=doubts + _gap_doubts(frames, heights, file),
    )
    uids = {frame.frame_of_reference for frame in frames}  # some anonymisers give each slice a different one
    stream.patient, stream.frame_of_reference = series.labels.patient, uids.pop() if len(uids) == 1 else ""
    # A declared spacing says that the positions are not to be trusted.
    return stream if file.spacing or is_even(heights) else _on_even_grid(stream, heights), frames


def _in_order(series: Series, file: ScanFile) -> tuple[list[DicomFrame], np.ndarray, list[Doubt]]:
    """One frame for each position, in order along the normal."""
    order, doubts = np.argsort(series.heights, kind="stable"), []
    if (between := between_earlier_slices(series.frames, series.heights)).any():
        order = order[~between[order]]
        doubts.append(Doubt(f"Its acquisitions overlap; {between.sum()} slice(s) of the later are left out."))
    places = by_position(order, series.heights)
    kept = [min(place, key=lambda index: series.frames[index].instance) for place in places]
    if doubled := [[series.frames[index] for index in place] for place in places if len(place) > 1]:
        differing = sum(len({values.tobytes() for values in decode_frames(frames)}) > 1 for frames in doubled)
        example = " and ".join(os.path.relpath(frame.pixels.path, file.path) for frame in doubled[0][:2])
        if differing > max(1, len(places) // 4):
            cause = f"{series} has different images doubled at {differing} positions (such as {example})"
            cause += ", so it mixes scans that its headers do not tell apart"
            raise VolumeError(cause, "Put each scan in a separate folder.", source=file.path)
        outcome = f"{differing} differ, and the lower instance number is kept" if differing else "they are identical"
        message = f"{len(doubled)} slice(s) are doubled, with duplicates such as {example}; {outcome}."
        doubts.append(Doubt(message, "error" if too_many(differing, len(places)) else "note"))
    frames, heights = [series.frames[index] for index in kept], series.heights[kept]
    if numbered_in_passes(frames, heights):
        message = (
            "Its instance numbers pass over the same anatomy twice, so its slices may alternate between two scans. "
            "If they do, put each scan in a separate folder."
        )
        doubts.append(Doubt(message, "error" if _alternates(frames) else "note"))
    return frames, heights, doubts


def _alternates(frames: list[DicomFrame]) -> bool:
    """Whether the middle slices differ from their neighbours more than from the next but one."""
    planes = np.array(list(decode_frames(frames[max(len(frames) // 2 - 3, 0) :][:6])), np.float32)
    return bool(np.abs(planes[1:] - planes[:-1]).mean() > np.abs(planes[2:] - planes[:-2]).mean())


def _gap_doubts(frames: list[DicomFrame], heights: np.ndarray, file: ScanFile) -> list[Doubt]:
    """A gap is a hole if it is well above those around it, or above the smallest where instance numbers skip."""
    gaps = np.diff(heights)
    if file.spacing or gaps.max() < 1.5 * gaps.min():
        return []
    usual = np.array([median_low(gaps[max(0, index - 3) : index + 4]) for index in range(len(gaps))])
    skips = np.abs(np.diff([frame.instance for frame in frames]))
    if (skips == 1).any():
        usual = np.where(skips > 1, np.minimum(usual, np.median(gaps[skips == 1])), usual)
    holes = np.flatnonzero(gaps > 1.5 * usual)
    if not len(holes):
        return []
    missing = np.maximum(1, np.round(gaps / usual) - 1).astype(int)
    worst = holes[gaps[holes].argmax()]
    where = (
        f"{missing[holes].sum()} slice(s) seem to be missing: there is a gap of {gaps[worst]:.3g} mm, not "
        f"{usual[worst]:.3g}, between {frames[worst].pixels.path.name} and {frames[worst + 1].pixels.path.name}"
    )
    if missing[worst] > 3 and gaps[worst] > _LARGEST_HOLE_MM:
        remedy = "That is too much to fill in. Export the series again, or keep only the files on one side of the gap."
        raise VolumeError(where, remedy, source=file.path)
    lost = missing[holes].sum()
    if too_many(lost, len(frames) + lost) or (missing[worst] > 2 and gaps[worst] > _HARMLESS_HOLE_MM):
        return [Doubt(f"{where}. They are interpolated, and may hide a finding. Export the series again.", "error")]
    return [Doubt(f"{where}. They are interpolated from their neighbours.")]


def _affine(frames: list[DicomFrame], heights: np.ndarray, file: ScanFile) -> np.ndarray:
    """The slice axis follows the positions, not the normal, so a tilted gantry gives a sheared affine."""
    first = frames[0]
    spacing = first.pixel_spacing[::-1]  # DICOM gives the distance between rows first
    if not (spacing and min(spacing) > 0):
        if file.spacing is None:
            raise VolumeError("gives no valid PixelSpacing", "Declare the scan's spacing.", source=file.path)
        spacing = file.spacing[:2]
    in_plane = np.reshape(first.directions, (2, 3)).T
    in_plane = in_plane / np.linalg.norm(in_plane, axis=0)
    offsets = np.array([frame.position for frame in frames]) - first.position
    travel = offsets[-1]
    if np.linalg.norm(drift := in_plane @ (travel @ in_plane)) < 1.5 * ROUNDING_MM:
        travel = travel - drift
    expected = np.outer((heights - heights[0]) / np.ptp(heights), travel)
    if (stray := np.linalg.norm(offsets - expected, axis=1).max()) > max(0.5, *spacing) and file.spacing is None:
        cause = f"its slices do not lie along one line: some are {stray:.3g} mm to the side"
        raise VolumeError(cause, "Export one reconstruction, with one centre.", source=file.path)
    affine = np.eye(4)
    affine[:3] = np.column_stack([in_plane * spacing, travel / (len(frames) - 1), first.position])
    return LPS_TO_RAS @ affine


def _even_count(heights: np.ndarray) -> int:
    """A grid about as fine as the smallest gap (a quarter of the usual one at most) that lands nearest the slices."""
    gaps, span = np.diff(heights), np.ptp(heights)
    step = max(gaps[gaps < gaps.min() + 2 * ROUNDING_MM].mean(), median_low(gaps) / 4)
    fewest = max(1, round(span / step))

    def miss(steps: int) -> float:
        places = (heights - heights[0]) * steps / span
        return max(np.abs(places - places.round()).max() * span / steps, ROUNDING_MM)

    return 1 + min(range(fewest, fewest + fewest // 4 + 1), key=miss)


def _on_even_grid(stream: SliceStream, heights: np.ndarray) -> SliceStream:
    count = _even_count(heights)
    places = np.interp(np.linspace(heights[0], heights[-1], count), heights, np.arange(len(heights)))

    def read() -> Iterator[np.ndarray]:
        slices = starmap(rescale, stream.stored_slices())
        below, above, index = next(slices), next(slices), 0
        for place in places.tolist():
            while place > index + 1:
                below, above, index = above, next(slices), index + 1
            yield below + (above - below) * (place - index)

    even = copy(stream)  # a new `SliceStream` would apply the declarations a second time
    even.shape = check_shape((*stream.shape[:2], count), stream.file.path)
    even.affine = stream.affine * [1, 1, (len(heights) - 1) / (count - 1), 1]
    even.read, even.dtype, even.slope, even.intercept = read, np.dtype(np.float32), np.ones(()), np.zeros(())
    return even
