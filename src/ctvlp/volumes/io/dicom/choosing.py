"""Choosing the series to read from a folder, a zip file or a DICOMDIR."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctvlp.errors import Doubt, VolumeError
from ctvlp.volumes.io.dicom.files import Entry, is_zip
from ctvlp.volumes.io.dicom.series import RULE, Export, Series, preference, sort_export
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import too_many

USUAL_REGIONS = ("chest", "abdomen")  # preferred in this order where no region is asked for
_PACKED = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar", ".iso")


def choose(file: ScanFile, regions: Sequence[str] = ()) -> tuple[Series, str, bool, list[Doubt]]:
    """Of the series that `file.series` allows, the best by `RULE` that shows one of `regions`, or else the best.

    Returns:
        The series, its name for the `series` option, whether its body region decided, and the doubts about it.
    """
    export = sort_export(file.path)
    contents = export.contents
    if not contents.series:
        raise next(iter(contents.damaged.values()), None) or _no_images(file.path, export.files)
    candidates = _volumes(_named(contents.series, file) if file.series else contents.series, file)
    candidates.sort(key=preference)
    if len(patients := {series.labels.patient for series in candidates}) > 1:
        remedy = "Give one patient's folder, list them all with `ctvlp import folder`, or set series to one of"
        listing = _listing(candidates, contents.series)
        raise VolumeError(f"holds scans of {len(patients)} patients", f"{remedy}: {listing}", source=file.path)
    chosen = candidates[0]
    if by_region := not all(_same_view(chosen, series) for series in candidates[1:]):
        preferred = [set(regions)] if regions else [{region} for region in USUAL_REGIONS]
        in_hu = [series for series in candidates if not series.other_units]
        showing = (series for wanted in preferred for series in in_hu if wanted.intersection(series.regions))
        chosen = next(showing, chosen)
    doubts = _lost_files(chosen, export)
    if chosen.rejoined:
        doubts.append(Doubt(f"Each of its {chosen.slices} slices has its own series UID; they are read as one."))
    if others := [series for series in candidates if series is not chosen]:
        studies = len({(one.labels.study_uid or one.labels.accession, one.labels.date) for one in candidates})
        message = (
            f"It holds {len(candidates)} series{f' from {studies} studies' if studies > 1 else ''}; reading {chosen}, "
            f"by the rule: {'the body region, then ' * by_region}{RULE}. For another, set series to its number, its "
            f"description or the id here: {_listing(others, contents.series)}"
        )
        doubts.append(Doubt(message, "error" if studies > 1 else "note"))
    if chosen.other_units and not file.intensity:
        remedy = 'Choose the CT series itself, or declare intensity "hu" if they are HU after all.'
        doubts.append(Doubt(f"The values of {chosen} may not be HU: {chosen.other_units}. {remedy}", "error"))
    return chosen, chosen.name_among(contents.series), by_region, doubts


def view_of(series: Series) -> np.ndarray:
    """The positions of its first and last slice, and the sides of a slice, in mm."""
    first, ends = series.frames[0], (series.heights.argmin(), series.heights.argmax())
    sides = np.multiply(first.pixel_spacing or (0, 0), (first.pixels.rows, first.pixels.columns))
    return np.array([*series.frames[ends[0]].position, *series.frames[ends[1]].position, *sides])


def _same_view(a: Series, b: Series) -> bool:
    """Whether two series cover the same box, as two kernels or thicknesses of one acquisition do."""
    is_one_frame = a.frames[0].frame_of_reference == b.frames[0].frame_of_reference
    return is_one_frame and np.allclose(view_of(a), view_of(b), atol=5)


def _no_images(path: Path, files: Sequence[Entry]) -> VolumeError:
    remedy = "Give a scan's file, or the folder of its slices."
    if is_zip(path):
        remedy = "Only DICOM is read from a zip file. Unpack it, and give the scan inside."
    elif zipped := [entry.path.name for entry in files if is_zip(entry.path)]:
        remedy = f"If the scan is in {zipped[0]}, give that file."
    elif packed := [entry.path.name for entry in files if entry.path.suffix.lower() in _PACKED]:
        remedy = f"If the scan is in {packed[0]}, unpack it first."
    return VolumeError("holds no DICOM images", remedy, source=path)


def _lost_files(series: Series, export: Export) -> list[Doubt]:
    """Slices that are lost from either end of a series leave no gap, so the files are counted too."""
    contents, paths, doubts = export.contents, {frame.pixels.path for frame in series.frames}, []

    def report(lost: int, message: str) -> None:
        doubts.append(Doubt(message, "error" if too_many(lost, series.slices + lost) else "note"))

    def pattern(file: Path) -> tuple[Path, str]:
        return file.parent, re.sub(r"\d+", "0", file.name)

    folders = {file.parent for file in paths}
    patterns = set(map(pattern, paths)) if contents.others else set()
    wiped = [file for file in contents.others if pattern(file) in patterns]  # named like a slice, but no longer DICOM
    if count := len(contents.damaged) + len(wiped):
        first = next(iter(contents.damaged.values()), None) or f"{wiped[0]}."
        lost = len(wiped) + sum(file.parent in folders for file in contents.damaged)
        report(lost, f"Reading left out {count} damaged DICOM file(s), the first being {first}")
    missing, listed = max(export.missing.get(file, (0, 0)) for file in paths)
    if missing:
        report(missing, f"{missing} of the {listed} files that its DICOMDIR lists are missing. Copy them again.")
    return doubts


def _named(found: list[Series], file: ScanFile) -> list[Series]:
    wanted = str(file.series)
    words = " ".join(wanted.casefold().split())
    described = [(series, " ".join(series.labels.description.casefold().split())) for series in found]
    matches = (
        [series for series in found if wanted in (series.labels.series_uid, series.key)]
        or [series for series in found if wanted == series.labels.study_uid]
        # A manifest may name one acquisition of a scan that has several.
        or [part for series in found if "#" in wanted for part in series.acquisitions() if part.key == wanted]
        or [series for series in found if series.labels.number.lstrip("0") == wanted.lstrip("0") != ""]
        or [series for series, description in described if description == words]
        # A number that matches no series must not match the "3" of "Chest 3.0".
        or [series for series, description in described if words in description and not wanted.isdecimal()]
    )
    if not matches:
        raise VolumeError(f"has no series {wanted!r}", f"It holds: {_listing(found, found)}", source=file.path)
    return matches


def _volumes(found: list[Series], file: ScanFile) -> list[Series]:
    volumes = [series for series in found if not series.flaw]
    if not volumes:
        flaws = ", ".join(sorted({str(series.flaw) for series in found}))
        remedy = "Give the folder that holds all the slices of a CT series."
        raise VolumeError(f"holds no stack of slices, only {flaws}", remedy, source=file.path)
    if scans := [series for series in volumes if series.may_be_ct]:
        return scans
    if file.intensity is None:
        modalities = " and ".join(sorted({series.labels.modality for series in volumes}))
        remedy = "Give a CT scan, or declare the intensity to read it all the same."
        raise VolumeError(f"is {modalities}, not CT, so its values are not HU", remedy, source=file.path)
    return volumes


def _listing(shown: Sequence[Series], among: Sequence[Series], limit: int = 8) -> str:
    more = f"; and {len(shown) - limit} more" if len(shown) > limit else ""
    return "; ".join(f"{series} {series.name_among(among)}" for series in shown[:limit]) + more
