"""Results as DICOM objects in the scan's study, marked as machine-made: masks as SEG, findings and drafts as SR."""

import hashlib
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid
from pydicom.valuerep import format_number_as_ds

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.errors import InputError, OutputError, VolumeError
from ctvlp.volumes.io.dicom.choosing import choose
from ctvlp.volumes.io.dicom.frames import DicomFrame
from ctvlp.volumes.io.dicom.phases import is_even
from ctvlp.volumes.io.dicom.reading import stack_series
from ctvlp.volumes.io.dicom.series import Series
from ctvlp.volumes.io.scan_file import ScanFile
from ctvlp.volumes.io.stream import SliceStream
from ctvlp.volumes.mask_formats.dicom import LABEL_NOTE
from ctvlp.volumes.masks import load_mask
from ctvlp.volumes.spatial.geometry import LPS_TO_RAS
from ctvlp.volumes.volume import Volume

NOTICE = "Machine-made. Not reviewed by a radiologist. Not for diagnosis."
_SCHEME = "99CTVLP"  # DICOM keeps 99... for private codes
_SEG_SERIES, _SR_SERIES = 9001, 9002
_LONGEST_COMMENT = 10240
_INTERPRETATION = Code("363713009", "SCT", "Has interpretation")
_PRESENCE = {True: Code("52101004", "SCT", "Present"), False: Code("2667000", "SCT", "Absent")}
_TISSUE = Code("85756007", "SCT", "Tissue")
_MAY_BE_BLANK = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"),
    *("StudyTime", "ReferringPhysicianName"),
)


def write_dicom_seg(
    mask: Volume,
    scan: StrPath | ScanFile,
    path: StrPath,
    *,
    model: str,
    names: Mapping[int, str] | None = None,
    notes: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Write a label map as a binary DICOM SEG on the slices of its scan. `load_mask` gives the same voxels back.

    Args:
        mask: Whole numbers, 0 for the background. On another grid than the scan's, the nearest label is taken.
        scan: The DICOM that the mask is of. A `ScanFile` names one of several series.
        path: The file to write.
        model: The name of what made the mask. It is stored, so give no local path.
        names: A name for each id. By default, `mask.names`.
        notes: Doubts about the mask. They go into ImageComments.

    Example:
        >>> write_dicom_seg(mask, "study/", "lungs.dcm", model="lung-segmenter", names={1: "lung"})
    """
    hd = _highdicom()
    require_free(path, overwrite=overwrite)
    series, stream, frames, images = _source(scan, for_seg=True)
    labels = load_mask(mask, like=Volume(np.broadcast_to(np.uint8(0), stream.shape), stream.affine)).array.T
    named = {int(label): name for label, name in (mask.names if names is None else names).items() if int(label)}
    present = set(np.concatenate([np.flatnonzero(np.bincount(plane.ravel())) for plane in labels]).tolist()) - {0}
    if not named or present - named.keys():
        cause = f"the mask's label {min(present - named.keys(), default=1)} has no name"
        raise OutputError(cause, 'Pass a name for each id, as in names={1: "lung"}.', source=path)
    ids = sorted(named)
    numbers = np.zeros(ids[-1] + 1, np.min_scalar_type(len(ids)))
    numbers[ids] = range(1, len(ids) + 1)

    source_positions = np.array([frame.position for frame in frames])
    heights, positions = source_positions @ series.normal, None
    if not is_even(heights) or len(images) == 1:  # its frames are then not the source files, one for one
        grid = (LPS_TO_RAS @ stream.affine)[:3]
        places = source_positions if is_even(heights) else grid[:, 3] + np.outer(range(len(labels)), grid[:, 2])
        positions = [hd.PlanePositionSequence("PATIENT", list(map(float, place))) for place in places]
    step = float(np.ptp(heights)) / (len(labels) - 1)
    with _building(stream.file.path):
        for image in images if "ImageOrientationPatient" in images[0] else ():
            image.ImageOrientationPatient = images[0].ImageOrientationPatient  # they may differ by rounding
            image.SliceThickness = image.get("SliceThickness") or format_number_as_ds(step)
        family = Code("123110", "DCM", "Artificial Intelligence")
        algorithm = hd.AlgorithmIdentificationSequence(_line(model), family, version("ctvlp"), source="ctvlp")
        segments = [
            hd.seg.SegmentDescription(number, _line(named[label]), _TISSUE, _TISSUE, "AUTOMATIC", algorithm)
            for number, label in enumerate(ids, 1)
        ]
        for segment, label in zip(segments, ids, strict=True):
            segment.SegmentDescription = f"{LABEL_NOTE}{label}"
        seg = hd.seg.Segmentation(
            images,
            numbers[labels],
            "BINARY",
            segments,
            plane_positions=positions,
            omit_empty_frames=bool(present),
            content_label="MACHINE_MADE",
            content_description=NOTICE,
            **_new_series(_SEG_SERIES, "segmentation, with notes" if notes else "segmentation", model),
        )
        measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        measures.SpacingBetweenSlices = format_number_as_ds(step)
        if notes:
            seg.ImageComments = _text("\n".join(notes))[:_LONGEST_COMMENT]
    with atomic_path(path, overwrite=overwrite) as partial:
        seg.save_as(partial)


def write_dicom_sr(
    scan: StrPath | ScanFile,
    path: StrPath,
    *,
    model: str,
    findings: Mapping[str, float] | None = None,
    present: Mapping[str, bool] | None = None,
    draft: str | None = None,
    withheld: str | None = None,
    notes: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Write findings, a draft report or both as a DICOM SR that is partial, preliminary and unverified.

    Args:
        scan: The DICOM that they are about. A `ScanFile` names one of several series.
        path: The file to write.
        model: The name of what made them. It is stored, so give no local path.
        findings: Each finding's score. With these, the document is a measurement report (TID 1500).
        present: Whether each finding that has a threshold reaches it. The others have only their scores.
        draft: The text of a report.
        withheld: In place of findings or a draft, the reason why there is no result.
        notes: Doubts about the result. Each becomes a comment.

    Example:
        >>> write_dicom_sr("study/", "findings.dcm", model="colipri", findings={"Emphysema": 0.83})
    """
    hd = _highdicom()
    sr, draft = hd.sr, _text(draft or "")
    if withheld and (findings or draft):
        raise OutputError("a withheld result has no findings or draft", "Pass one or the other.", source=path)
    if not (findings or draft or withheld):
        raise OutputError("there is nothing to report", "Pass findings, or a draft that is not empty.", source=path)
    if odd := [name for name, score in (findings or {}).items() if not math.isfinite(score) or not name.strip()]:
        raise OutputError(f"the finding {odd[0]!r} lacks a name or a finite score", "Leave it out.", source=path)
    require_free(path, overwrite=overwrite)
    _, stream, _, images = _source(scan)
    with _building(stream.file.path):
        device = sr.DeviceObserverIdentifyingAttributes(
            generate_uid(entropy_srcs=["ctvlp", model]), name=_line(model), manufacturer_name="ctvlp"
        )
        observer = sr.ObserverContext(Code("121007", "DCM", "Device"), device)
        context = sr.ObservationContext(observer_device_context=observer)
        reason = [f"No result: {_text(withheld)}"] if withheld else []
        comments = [NOTICE, *reason, *(f"Note: {_text(note)}" for note in notes)]
        texts = [sr.TextContentItem(Code("121106", "DCM", "Comment"), text, "CONTAINS") for text in comments]
        if draft:
            texts.append(sr.TextContentItem(Code("121071", "DCM", "Finding"), draft, "CONTAINS"))
        if findings:
            calls = present or {}
            groups = [_finding(sr, name, float(score), calls.get(name), model) for name, score in findings.items()]
            root = sr.MeasurementReport(context, Code("25045-6", "LN", "CT unspecified body region"), groups)[0]
            heading = Code("C0034375", "UMLS", "Qualitative Evaluations")
        else:
            root = sr.ContainerContentItem(Code("18748-4", "LN", "Diagnostic Imaging Report"), False)
            root.ContentSequence = sr.ContentSequence(context)
            heading = Code("55112-7", "LN", "Summary") if withheld else Code("59776-5", "LN", "Findings")
        section = sr.ContainerContentItem(heading, False, relationship_type="CONTAINS")
        section.ContentSequence = sr.ContentSequence(texts)
        root.ContentSequence.append(section)
        kind = "findings" if findings else "draft" if draft else "notice, no result"
        document = sr.EnhancedSR(images, root, **_new_series(_SR_SERIES, kind, model))
    with atomic_path(path, overwrite=overwrite, private=bool(draft)) as partial:
        document.save_as(partial)


def _finding(sr: Any, name: str, score: float, present: bool | None, model: str) -> Any:
    code = hashlib.sha256(name.casefold().encode()).hexdigest()[:16]
    measurement = sr.Measurement(Code("score", _SCHEME, "Model score"), round(score, 6), Code("1", "UCUM", "no units"))
    calls = None if present is None else [sr.QualitativeEvaluation(_INTERPRETATION, _PRESENCE[present])]
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(generate_uid(), " ".join(name.split())),
        finding_type=Code(code, _SCHEME, _line(name)),
        algorithm_id=sr.AlgorithmIdentification(_line(model), version("ctvlp")),
        measurements=[measurement],
        qualitative_evaluations=calls,
    )


def require_source(scan: StrPath | ScanFile, *, for_seg: bool = False) -> None:
    """Refuse, from its headers alone, a scan that no SR could refer to; or with `for_seg`, no SEG."""
    _highdicom()
    _source(scan, for_seg)


def _source(
    scan: StrPath | ScanFile, for_seg: bool = False
) -> tuple[Series, SliceStream, list[DicomFrame], list[Dataset]]:
    """The series, its grid, its slices in order, and the header of each of their files."""
    file = scan if isinstance(scan, ScanFile) else ScanFile(scan)
    if file.spacing or file.orientation:
        cause = "a DICOM result lies where the scan's header says, not at a declared spacing or orientation"
        raise VolumeError(cause, "Fix the header, or save the result in another format.", source=file.path)
    try:
        series = choose(file)[0]
    except VolumeError as error:
        raise VolumeError(f"A DICOM result needs the DICOM scan that it is of, but {error}") from error
    if for_seg and series.rejoined:
        cause = "each slice has its own series UID, and a SEG belongs to one series"
        raise VolumeError(cause, "Export the series again, or save the mask as NIfTI.", source=file.path)
    needed = ["FrameOfReferenceUID"] if for_seg else []
    stream, frames = stack_series(series, file)
    with _building(stream.file.path):
        images = [entry.header() for entry in dict.fromkeys(frame.pixels.file for frame in frames)]
        for image in images:
            for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID", *needed):
                if not image.get(keyword):
                    cause = f"has no {keyword}, so no result can refer to it"
                    raise VolumeError(cause, "Export it again with its UIDs kept or replaced.", source=file.path)
            for keyword in _MAY_BE_BLANK:
                image.setdefault(keyword, None)
            if image.PatientSex not in ("M", "F", "O"):
                image.PatientSex = None
        if images[0].get("PatientIdentityRemoved") == "YES" and not images[0].get("DeidentificationMethod"):
            images[0].DeidentificationMethod = "Not stated"  # anonymisers blank it, which the standard forbids
        images[0].decode()  # its patient and study are copied into a file in UTF-8
    return series, stream, frames, images


def _new_series(number: int, kind: str, model: str) -> dict[str, Any]:
    return {
        "series_instance_uid": generate_uid(),
        "series_number": number,
        "series_description": _line(f"Machine-made {kind}: {model}"),
        "sop_instance_uid": generate_uid(),
        "instance_number": 1,
        "manufacturer": "ctvlp",
        "manufacturer_model_name": _line(model),
        "software_versions": version("ctvlp"),
        "device_serial_number": "none",
        "specific_character_set": "ISO_IR 192",
    }


def _text(text: str) -> str:
    """As DICOM text: with its line endings, and no other control character."""
    return "\r\n".join(re.sub(r"[\0-\t\v\x0e-\x1f]", " ", text).strip().splitlines())


def _line(text: str) -> str:
    """As a DICOM long string: at most 64 bytes, on one line, with no backslash."""
    line = re.sub(r"[\s\0-\x1f]+", " ", text.replace("\\", "/")).strip()
    return line.encode()[:64].decode(errors="ignore") or "unnamed"


@contextmanager
def _building(source: StrPath) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # remarks on the source's conformance
            yield
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        cause = f"its header does not allow a valid DICOM result ({error})"
        raise VolumeError(cause, "Export it again, or save the result in another format.", source=source) from error


def _highdicom() -> Any:
    try:
        import highdicom
    except ImportError as error:
        raise OutputError("Writing DICOM needs highdicom", 'Install it with: pip install "ctvlp[dicom]"') from error
    return highdicom
