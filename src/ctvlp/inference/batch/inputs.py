"""The scans in files, folders and manifests, as rows with their patient, accession number and date."""

import logging
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pandas as pd

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.cache.workers import file_rows
from ctvlp.data.dataset.rows import Row, mask_cells, reading_options
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.importers.context import SCAN_SUFFIX, ImportContext
from ctvlp.data.importers.dicom_export import Found, find_series
from ctvlp.data.importers.folder import NOT_DICOM, list_files
from ctvlp.data.importers.masks import separate_masks
from ctvlp.data.manifest.columns import ACCESSION_HEADINGS, DATE_HEADINGS, column_key, columns_headed
from ctvlp.data.manifest.parsing import read_cohort
from ctvlp.data.manifest.patients import plain_ids, without_placeholders
from ctvlp.data.manifest.sources import Source, open_source
from ctvlp.data.tables.dates import iso_dates
from ctvlp.errors import InputError, ManifestError, VolumeError, did_you_mean, recorded_warnings, warn
from ctvlp.inference.engine import REFUSAL
from ctvlp.volumes.io.dicom.files import Entry, export_files, is_dicomdir, is_zip, zip_state
from ctvlp.volumes.io.dicom.series import sort_export

logger = logging.getLogger(__name__)


CHOICES = "<choices>"
"""A DICOM study's row holds under this key the `volume`, the `series` and a title of each of its CT series."""

_SCAN_SUFFIX = rf"(?:{SCAN_SUFFIX}|\.hdr)"
_SCAN_FILE = re.compile(f".+{_SCAN_SUFFIX}", re.IGNORECASE | re.DOTALL)
_ARCHIVE = re.compile(r".+\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz|zst)|dcm\.gz|7z|rar|iso)", re.IGNORECASE | re.DOTALL)
_NOT_SCANS = ("SEG", "RTDOSE")
"""The modalities of DICOM objects that are stacks of slices, but were drawn or computed on a scan."""
_DAMAGED = "a damaged DICOM file"
_UNREACHABLE = ("a link that leads nowhere", "its name is not UTF-8; rename it")


def list_scans(
    paths: Sequence[StrPath],
    manifests: Sequence[StrPath] = (),
    *,
    reading: Row | None = None,
    keep: Sequence[str] = (),
    stages: Stages = unwatched,
) -> list[Row]:
    """A row for each scan: its `volume`, how to read it, and any `patient`, `accession` and `date`.

    No voxels are read. Whatever seems meant as a scan gets a row, even if it is damaged, packed or not CT, so that
    its error is not overlooked.

    Args:
        paths: Scans, and folders or zip files that hold any number of them. A folder's rows are by patient and date.
        manifests: Their rows follow in order, whatever their split.
        reading: Options of `load_volume` for every row. With a `spacing`, folders of pictures among other scans count.
        keep: Columns of the manifests to copy into their rows, under `KEPT`.
    """
    if not paths and not manifests:
        raise InputError("there is no scan to read", "Give a file, a folder, or --data MANIFEST.")
    details = details_of(manifests, keep=keep)
    kept = [name for name in keep if name in details and name not in STUDY_COLUMNS]
    declared = dict(reading or {})
    series = declared.pop("series", None)
    rows = [row for path in paths for row in _scans_at(os.fspath(path), series, "spacing" in declared, stages)]
    # Problems with a manifest's splits and findings do not matter here.
    tables = (gather_studies(manifest, findings=[], require=("volume",)).dataset() for manifest in manifests)
    for row, cells in zip(chain(*map(file_rows, tables)), details.to_dict("records"), strict=True):
        files = {"volume": row["volume"], **reading_options(row), **mask_cells(row)}
        study = {name: cells[name] for name in STUDY_COLUMNS} | {KEPT: {name: cells[name] for name in kept} or None}
        rows.append(files | study | ({"series": series} if series else {}))
    return [{name: cell for name, cell in row.items() if cell is not None} | declared for row in rows]


def _scans_at(path: str, series: str | None, with_pictures: bool, stages: Stages) -> list[Row]:
    root, itself = Path(path).absolute(), {"volume": path, "series": series}
    is_file = os.path.isfile(root)  # noqa: PTH113 (unlike Path's, these never raise)
    if is_file and is_dicomdir(root):
        root = root.parent
    elif not (is_file and is_zip(root)) and not os.path.isdir(path):  # noqa: PTH112
        return [itself]
    with stages("Looking for scans") as progress:
        rows = _scans_in(ImportContext(root, progress), series, with_pictures)
    is_one_study = len(rows) == 1 and "patient" in rows[0] and REFUSAL not in rows[0]
    if is_one_study and is_zip(Path(rows[0]["volume"])) == is_zip(root):  # a folder's reader does not open zip files
        return [{**rows[0], **itself}]
    return rows or [itself]  # if it is no scan, reading it will say why


def _scans_in(context: ImportContext, series: str | None, with_pictures: bool) -> list[Row]:
    files, stacks, others = list_files(context, _SCAN_SUFFIX)
    found, _ = find_series(context, others)
    scans, _, _ = separate_masks(files, context.root)
    skipped = {"masks": sorted(set(files) - set(scans))}
    if stacks and not found:  # beside DICOM, pictures are thumbnails and viewers' icons
        if with_pictures or not scans:
            scans = [*scans, *stacks]
        else:
            skipped["folders of pictures, which need --spacing"] = stacks
    rows = [*_dicom_rows(found, series), *({"volume": path, "series": series} for path in scans)]
    holding = {one.path for one in found}
    rows += [row for path in context.files(_ARCHIVE.pattern) for row in _archive_rows(context, path, path in holding)]
    rows += [{"volume": path} for path in _damaged_dicom(context, holding | set(scans))]
    for reason in _UNREACHABLE:
        names = [name for name in context.left_out.get(reason, ()) if not name.lower().endswith(NOT_DICOM)]
        rows += [{"volume": f"{context.root}/{name}", REFUSAL: f"cannot be read: {reason}."} for name in names]
    if len(rows) > 1:
        logger.info("%s: found %d scans.", context.root, len(rows))
    for reason, names in skipped.items():
        if names and rows:
            warn(f"left out {len(names):,} {reason}, such as {names[0]}", source=context.root)
    return sorted(rows, key=lambda row: (row.get("patient", ""), row.get("date", ""), Path(row["volume"]).parts))


def _dicom_rows(found: Sequence[Found], wanted: str | None) -> Iterator[Row]:
    """A row for each CT study, each series of another modality, and each study that has no stack of slices."""
    found = [one for one in found if one.labels.modality not in _NOT_SCANS]
    if wanted and (named := [one for one in found if wanted in (one.labels.series_uid, one.key)]):
        found = named
    uses, studies = Counter(one.labels.series_uid for one in found), defaultdict(list)
    for one in found:
        studies[one.study, one.path if is_zip(Path(one.path)) else ""].append(one)  # each zip file is read alone

    def name(one: Found) -> str:
        uid = one.labels.series_uid
        return uid if uid and uses[uid] == 1 else one.key

    def row(one: Found, scans: Sequence[Found] = (), **cells: object) -> Row:
        study = {"patient": one.labels.patient, "accession": one.labels.accession, "date": one.labels.date}
        choices = [(scan.path, name(scan), "series " + scan.title.partition(": series ")[2]) for scan in scans or [one]]
        return {"volume": one.path, "series": name(one), **study, CHOICES: choices, **cells}

    for members in studies.values():
        scans = sorted((one for one in members if not one.flaw), key=lambda one: one.rank)
        not_ct = [one for one in members if str(one.flaw).endswith("not CT")]
        yield from map(row, not_ct if not (wanted and scans) else ())
        if not scans and not not_ct:
            yield row(members[0])
        elif scans and wanted:
            matches = [one for one in scans if _is_named(one, wanted)]
            titles = "; ".join(one.title for one in scans)
            refusal = f"its study has no series {wanted!r}. It holds: {titles}"
            yield row(matches[0], scans) if matches else row(scans[0], scans, series=wanted, **{REFUSAL: refusal})
        elif len(scans) > 1 and scans[0].labels.study_uid:
            volume = os.path.commonpath([one.path for one in scans]).replace(os.sep, "/")
            yield row(scans[0], scans, volume=volume, series=scans[0].labels.study_uid)
        elif scans:
            yield row(scans[0], scans)


def _is_named(series: Found, wanted: str) -> bool:
    """By its UID, its number or words of its description, as the reader's `series` option takes them."""
    labels = series.labels
    if wanted.isdecimal():
        return labels.number.lstrip("0") == wanted.lstrip("0")
    words, description = (" ".join(text.casefold().split()) for text in (wanted, labels.description))
    return wanted in (labels.series_uid, series.key) or words in description


def _archive_rows(context: ImportContext, path: str, holds_dicom: bool) -> list[Row]:
    """Rows for an archive that cannot be read, and for the scans and archives inside a zip file."""
    if not is_zip(Path(path)):
        return [{"volume": path, REFUSAL: "is an archive of a kind that is not read. Unpack it first."}]
    try:
        members = [entry.path for entry in export_files(Path(path))]
    except VolumeError:
        return [{"volume": path}]
    packed = [member for member in members if _SCAN_FILE.fullmatch(member.name) or _ARCHIVE.fullmatch(member.name)]
    refusal = f"is inside a zip file, from which only DICOM is read. Unpack {Path(path).name} first."
    rows: list[Row] = [{"volume": member.as_posix(), REFUSAL: refusal} for member in packed]
    is_damaged = any(message.startswith(f"{path}/") for message in context.left_out.get(_DAMAGED, ()))
    return [*rows, {"volume": path}] if is_damaged and not holds_dicom else rows


def _damaged_dicom(context: ImportContext, found: set[str]) -> Iterator[str]:
    """Each folder whose DICOM files are all damaged; or one of its files, if a scan lies further down."""
    messages = context.left_out.get(_DAMAGED, ())
    for folder, names in context.folders() if messages else ():
        paths = [f"{folder}/{name}" for name in names]
        starts = tuple(f"{path}: " for path in paths)
        if found.isdisjoint([folder, *paths]) and (
            first := next((text for text in messages if text.startswith(starts)), "")
        ):
            holds_more = any(other.startswith(f"{folder}/") for other in found)
            yield next(path for path in paths if first.startswith(f"{path}: ")) if holds_more else folder


STUDY_COLUMNS = ("patient", "accession", "date")
DETAIL_COLUMNS = (*STUDY_COLUMNS, "report")
KEPT = "<kept>"
"""A row holds under this key the cells of the manifest's columns that --keep names."""
_TAGS = ("PatientID", "AccessionNumber", "StudyDate")


def details_of(sources: Sequence[Source], split: str | None = None, keep: Sequence[str] = ()) -> pd.DataFrame:
    """`DETAIL_COLUMNS` and `keep` for the rows of some manifests, in order, and blank where a table does not say.

    `load_studies` makes up an id for an unnamed patient, and prefixes ids where there are several manifests. Results
    outlive any one list of manifests, so they take the ids as they are written.
    """
    keep = [name for name in keep if column_key(name) not in ("volume", *STUDY_COLUMNS, "series")]
    parts, headings = [], []
    for number, source in enumerate(sources, 1):
        with recorded_warnings():  # they were given when the rows were loaded
            table = open_source(source, number)
            parsed = read_cohort(table, [], 0, ("volume",))
        frame = parsed.frame
        of_study = frame["study"].where(parsed.named & parsed.stated).dropna()
        columns = {
            "patient": frame["patient"].where(parsed.named | frame["study"].isin(of_study), ""),
            "accession": plain_ids(_column(frame, ACCESSION_HEADINGS)),
            "date": iso_dates(_column(frame, DATE_HEADINGS)),
            "report": frame["report"],
        }
        by_key = {column_key(heading): cells for heading, cells in reversed(list(table.frame.items()))}
        part = pd.DataFrame(columns | {name: table.frame.get(name, by_key.get(column_key(name), "")) for name in keep})
        parts.append(part if split is None else part[frame["split"] == split])
        headings += list(table.frame)
    if missing := [name for name in keep if column_key(name) not in map(column_key, headings)]:
        remedy = did_you_mean(missing[0], headings) or "Give --data a manifest that has it."
        raise ManifestError(f"no manifest has a column {missing[0]!r}", remedy, source="--keep")
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=list(DETAIL_COLUMNS), dtype=str)


def _column(frame: pd.DataFrame, headings: Sequence[str]) -> pd.Series:
    names = columns_headed(frame.columns, headings)
    return without_placeholders(frame[names[0]]) if names else pd.Series("", frame.index, dtype=str)


def dicom_details(volume: str, series: str) -> dict[str, str]:
    """`STUDY_COLUMNS` from the first header of the series that was read. Empty if there is none, as once prepared."""
    uid = series.partition("#")[0]
    # pydicom has no error class of its own for a damaged file, and the reader has reported those.
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        for entry in _first_files(Path(volume), uid):
            with suppress(Exception):
                header = entry.header("SeriesInstanceUID", *_TAGS)
                if header.get("SeriesInstanceUID") == uid:
                    patient, accession, date = (str(header.get(tag) or "").strip() for tag in _TAGS)
                    return {"patient": patient, "accession": accession, "date": iso_dates(pd.Series([date]))[0]}
    return {}


def _first_files(path: Path, uid: str) -> Iterator[Entry]:
    """Where to look for a series. A zip file may hold a cohort, which is not gone through again for each study."""
    files = export_files(path)
    if not zip_state(path):
        yield from files
        return
    yield from files[:1]
    yield from (one.frames[0].pixels.file for one in sort_export(path).contents.series if one.labels.series_uid == uid)
