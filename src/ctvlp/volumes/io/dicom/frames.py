"""DICOM headers: one `DicomFrame` for each image, whether it has a file to itself or shares one."""

import hashlib
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from pydicom.datadict import keyword_dict
from pydicom.dataset import Dataset
from pydicom.filereader import read_dataset, read_partial
from pydicom.tag import BaseTag
from pydicom.uid import AllTransferSyntaxes, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian

from ctvlp.errors import VolumeError
from ctvlp.volumes.io.dicom.files import Entry

# pydicom warns of every header that breaks the standard. `catch_warnings` around each read would not be thread-safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"pydicom\.")

GE_BIG_ENDIAN_PIXELS = "1.2.840.113619.5.2"  # a private transfer syntax, whose header is little endian
UNDEFINED_LENGTH = 0xFFFFFFFF
_PIXEL_DATA = 0x7FE00010
_USUAL_HEADER_BYTES = 1 << 15
_USUAL_SYNTAXES = frozenset(map(str, AllTransferSyntaxes)) - {DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian}
_CT_IMAGE = "1.2.840.10008.5.1.4.1.1.2"
_PADDING_TAGS = ("PixelPaddingValue", "PixelPaddingRangeLimit")
_FRAME_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CTImageFrameTypeSequence",
    "CardiacSynchronizationSequence",
    "RespiratorySynchronizationSequence",
    "CTReconstructionSequence",
    "CTXRayDetailsSequence",
)
_PHASE_TAGS = [  # what may differ between the scans of one series
    keyword_dict[keyword]
    for keyword in (
        *("NominalPercentageOfCardiacPhase", "NominalPercentageOfRespiratoryPhase", "NominalCardiacTriggerDelayTime"),
        *("ConvolutionKernel", "KVP", "ContrastBolusAgent", "StackID", "ScanOptions", "ImageComments", "TriggerTime"),
        *("SliceThickness", "MonoenergeticEnergyEquivalent", "PatientPosition", "FrameOfReferenceUID"),
        *("IrradiationEventUID", "AcquisitionDateTime"),
    )
]


class Pixels:
    """Where a file's pixel data lies and how it is encoded. `offset` is None if the whole file is deflated."""

    def __init__(self, file: Entry, fields: "_Fields", syntax: str, offset: int, length: int) -> None:
        self.file, self.path, self.syntax, self.length = file, file.path, syntax, length
        self.offset = None if syntax == DeflatedExplicitVRLittleEndian else offset
        self.frames = max(1, int(fields.number("NumberOfFrames", 1)))
        self.rows, self.columns = fields.integer("Rows"), fields.integer("Columns")
        self.samples = fields.integer("SamplesPerPixel", 1)
        self.bits_allocated = fields.integer("BitsAllocated")
        self.bits_stored = min(fields.integer("BitsStored") or self.bits_allocated, self.bits_allocated)
        self.signed = fields.integer("PixelRepresentation") == 1
        self.big_endian = not fields.dataset.original_encoding[1] or syntax == GE_BIG_ENDIAN_PIXELS
        self.padding = [fields.integer(name) for name in _PADDING_TAGS if fields.raw(name)]


@dataclass(frozen=True, slots=True)
class Labels:
    """The tags that identify an image's patient, study and series."""

    patient: str
    study_uid: str
    accession: str
    series_uid: str
    number: str
    description: str
    kernel: str
    modality: str
    body_part: str
    date: str  # the study's, as YYYY-MM-DD


class DicomFrame:
    """One image. Positions and directions are in DICOM's LPS mm, and empty if the file gives none.

    `index` is its place in an enhanced multi-frame file. For any other file it is not given, and becomes 0.
    """

    def __init__(self, pixels: Pixels, labels: Labels, fields: "_Fields", index: int | None = None) -> None:
        self.pixels, self.labels, self.index = pixels, labels, index or 0
        self.instance = fields.number("InstanceNumber", 0)
        self.acquisition = (
            fields.number("AcquisitionNumber", 0),
            fields.number("TemporalPositionIdentifier", 0),
            fields.integer("FrameAcquisitionNumber"),
            fields.integer("TemporalPositionIndex"),
        )
        self.time = fields.text("AcquisitionTime" if index is None else "FrameAcquisitionDateTime")
        self.phase = fields.undecoded(_PHASE_TAGS)
        self.image_type = (fields.text("FrameType") or fields.text("ImageType")).upper()
        is_placed = index is not None or pixels.frames == 1  # otherwise one position would stand for many frames
        self.position = fields.numbers("ImagePositionPatient", 3) if is_placed else ()
        self.directions = fields.numbers("ImageOrientationPatient", 6)
        self.pixel_spacing = fields.numbers("PixelSpacing", 2)
        self.slope = fields.number("RescaleSlope", 1, invalid=math.nan)
        self.intercept = fields.number("RescaleIntercept", 0, invalid=math.nan)
        self.rescale_type = fields.text("RescaleType").upper()
        self.frame_of_reference = fields.text("FrameOfReferenceUID")


def is_dicom(path: Path) -> bool:
    """Whether a file starts as DICOM does, whatever its name."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _starts_as_dicom(file.read(132))
    return False


def read_frames(source: Path | Entry) -> list[DicomFrame] | None:
    """A file's images: none for a report or a directory record, and None for a file that is not DICOM."""
    entry, start = source if isinstance(source, Entry) else Entry(source), b""
    path = entry.path
    try:
        if not (entry.member or path.is_file()):
            return None
        with entry.open() as file:
            if not _starts_as_dicom(start := file.read(_USUAL_HEADER_BYTES)):
                return None
            with suppress(Exception):  # parsing from memory is quicker; a longer header is parsed again below
                if frames := _parse(entry, BytesIO(start)):
                    return frames
            file.seek(0)
            return _parse(entry, file)
    except Exception as error:  # pydicom raises no specific error for a damaged file
        if start and start[128:132] != b"DICM":
            return None
        cause = getattr(error, "strerror", None) or error
        raise VolumeError(f"cannot be read as DICOM ({cause})", "Copy or export it again.", source=path) from error


def _starts_as_dicom(start: bytes) -> bool:
    """Old files lack the preamble and open with a tag of group 2 or 8."""
    return start[128:132] == b"DICM" or (len(start) >= 132 and start[:2] in (b"\x02\x00", b"\x08\x00"))


class _Fields:
    """A dataset's values, parsed from their bytes: pydicom's conversion would double the time of a read."""

    def __init__(self, *datasets: Dataset) -> None:
        self.dataset = datasets[0]
        self.elements: dict[int, Any] = {}
        for dataset in datasets:
            self.elements.update(zip(map(int, dataset.keys()), dataset.values(), strict=True))

    def with_groups(self, *groups: Dataset) -> "_Fields":
        """These values, overridden by those in a multi-frame file's functional groups."""
        items = [item for group in groups for name in _FRAME_GROUPS for item in group.get(name) or ()]
        return _Fields(self.dataset, *items)

    def raw(self, keyword: str) -> object:
        element = self.elements.get(keyword_dict[keyword])
        return None if element is None else element.value

    def undecoded(self, tags: list[int]) -> tuple[object, ...]:
        """Values that are only ever compared, and so are not decoded."""
        values = [None if element is None else element.value for element in map(self.elements.get, tags)]
        return tuple([value if value is None or type(value) is bytes else str(value) for value in values])

    def text(self, keyword: str) -> str:
        value = self.raw(keyword)
        if isinstance(value, bytes):
            if value.isascii() and b"\x1b" not in value:
                return value.decode().strip(" \0")
            value = self.dataset.get(keyword)  # in the file's character set
        return "" if value is None else str(value).strip()

    def numbers(self, keyword: str, count: int) -> tuple[float, ...]:
        try:
            values = tuple(map(float, self.text(keyword).replace(",", ".").split("\\")))
        except ValueError:
            return ()
        return values if len(values) == count and all(map(math.isfinite, values)) else ()

    def number(self, keyword: str, default: float, invalid: float | None = None) -> float:
        if values := self.numbers(keyword, 1):
            return values[0]
        return invalid if invalid is not None and self.text(keyword) else default

    def integer(self, keyword: str, default: int = 0) -> int:
        value = self.raw(keyword)
        if isinstance(value, bytes) and value:
            return int.from_bytes(value, "little" if self.dataset.original_encoding[1] else "big")
        return value if isinstance(value, int) else default

    def patient(self) -> str:
        """A hash tells apart patients who have no id, without putting their names in a manifest."""
        if patient := self.text("PatientID"):
            return patient
        name = self.text("PatientName")
        return name and f"name-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def _read_header(file: BinaryIO, stop_when: Callable[..., bool]) -> tuple[Dataset, _Fields]:
    """The dataset and the file's meta information. Only unusual files need `read_partial`, which is slow to start."""
    if file.read(132)[128:] == b"DICM":
        meta = _Fields(read_dataset(file, False, True, stop_when=lambda tag, *_: tag >> 16 != 2))
        start, syntax = file.tell(), meta.text("TransferSyntaxUID")
        if syntax in _USUAL_SYNTAXES and any(file.read(2)):  # group 0 is a network command, in its own encoding
            file.seek(start)
            return read_dataset(file, syntax == ImplicitVRLittleEndian, True, stop_when=stop_when), meta
    file.seek(0)
    dataset = read_partial(file, stop_when=stop_when, force=True)
    return dataset, _Fields(dataset.file_meta)


def _parse(entry: Entry, file: IO[bytes]) -> list[DicomFrame]:
    found: list[tuple[str | None, int]] = []

    def at_pixels(tag: BaseTag, vr: str | None, length: int) -> bool:
        if int(tag) == _PIXEL_DATA:
            found.append((vr, length))
            return True
        return False

    dataset, meta = _read_header(cast(BinaryIO, file), at_pixels)
    fields = _Fields(dataset)
    if not found:
        if not fields.elements or meta.text("MediaStorageSOPClassUID").startswith(_CT_IMAGE):
            raise EOFError("it ends before its pixel data")
        return []
    vr, length = found[-1]
    offset = file.tell() + (8 if vr is None else 12)  # the tag and the length, with or without a VR between them
    pixels = Pixels(entry, fields, meta.text("TransferSyntaxUID"), offset, length)
    day = re.match(r"(\d{4})\D?(\d\d)\D?(\d\d)", fields.text("StudyDate"))
    labels = Labels(
        patient=fields.patient(),
        study_uid=fields.text("StudyInstanceUID"),
        accession=fields.text("AccessionNumber"),
        series_uid=fields.text("SeriesInstanceUID"),
        number=fields.text("SeriesNumber"),
        description=fields.text("SeriesDescription"),
        kernel=fields.text("ConvolutionKernel"),
        modality=fields.text("Modality").upper(),
        body_part=fields.text("BodyPartExamined"),
        date="-".join(day.groups()) if day else "",
    )
    if not fields.raw("PerFrameFunctionalGroupsSequence"):
        return [DicomFrame(pixels, labels, fields)]
    groups = dataset.PerFrameFunctionalGroupsSequence
    if len(groups) != pixels.frames:
        raise EOFError(f"it claims {pixels.frames} frames and describes {len(groups)}")
    shared = dataset.get("SharedFunctionalGroupsSequence") or ()
    return [DicomFrame(pixels, labels, fields.with_groups(*shared, group), at) for at, group in enumerate(groups)]


def patient_of(dataset: Dataset) -> str:
    """The patient as `Labels` names them."""
    return _Fields(dataset).patient()
