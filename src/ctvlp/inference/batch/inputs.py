"""The scans that files, folders and manifests stand for, as rows of a manifest."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.cache.workers import file_rows
from ctvlp.data.dataset.rows import Row, mask_cells, reading_options
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.importers.context import SCAN_SUFFIX, ImportContext
from ctvlp.data.importers.dicom_export import Found, find_series
from ctvlp.data.importers.folder import NOT_DICOM, list_files
from ctvlp.data.importers.masks import separate_masks
from ctvlp.errors import InputError, VolumeError, warn
from ctvlp.inference.batch.details import KEPT, STUDY_COLUMNS, details_of
from ctvlp.inference.engine import REFUSAL
from ctvlp.volumes.io.dicom.files import export_files, is_dicomdir, is_zip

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
    series: str | None = None,
    with_pictures: bool = False,
    keep: Sequence[str] = (),
    stages: Stages = unwatched,
) -> list[Row]:
    """A row for each scan: its `volume`, how to read it, and any `patient`, `accession` and `date`.

    No voxels are read. Whatever seems meant as a scan gets a row, even if it is damaged, packed or not CT, so that
    its error is not overlooked.

    Args:
        paths: Scans, and folders or zip files that hold any number of them. A folder's rows are by patient and date.
        manifests: Their rows follow in order, whatever their split.
        series: The series to read in each DICOM study. By default the reader takes the one that fits the model.
        with_pictures: Count folders of pictures that lie among other scans. They cannot be read without a spacing.
        keep: Columns of the manifests to copy into their rows, under `KEPT`.
    """
    if not paths and not manifests:
        raise InputError("there is no scan to read", "Give a file, a folder, or --data MANIFEST.")
    details = details_of(manifests, keep=keep)
    kept = [name for name in keep if name in details and name not in STUDY_COLUMNS]
    rows = [row for path in paths for row in _scans_at(os.fspath(path), series, with_pictures, stages)]
    # Problems with a manifest's splits and findings do not matter here.
    tables = (gather_studies(manifest, findings=[], require=("volume",)).dataset() for manifest in manifests)
    for row, cells in zip(chain(*map(file_rows, tables)), details.to_dict("records"), strict=True):
        files = {"volume": row["volume"], **reading_options(row), **mask_cells(row)}
        study = {name: cells[name] for name in STUDY_COLUMNS} | {KEPT: {name: cells[name] for name in kept} or None}
        rows.append(files | study | ({"series": series} if series else {}))
    return [{name: cell for name, cell in row.items() if cell is not None} for row in rows]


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
