"""A folder of scans in any format, paired with a table or with text files of reports."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from ctvlp.core.files import StrPath
from ctvlp.data.importers import dicom_export
from ctvlp.data.importers.context import SCAN_SUFFIX, ImportContext
from ctvlp.data.importers.folder_reports import PROBLEM, ScanIds, normal, pair, read_report_files, read_report_table
from ctvlp.data.importers.masks import match_masks, separate_masks
from ctvlp.data.manifest.columns import column_key, expanded, printable
from ctvlp.data.manifest.patients import disagreeing, known_patients, loose_ids
from ctvlp.data.tables.io import TABLE_SUFFIXES
from ctvlp.errors import ManifestError
from ctvlp.volumes.io.dicom.rules import SeriesRules
from ctvlp.volumes.io.pictures import PICTURE_SUFFIXES

NOT_DICOM = (*PICTURE_SUFFIXES, *TABLE_SUFFIXES, ".txt", ".json")
_COLUMNS = ("volume", "series", "patient", "study")
_WAYS = {"name": "file name", "accession": "accession number", "study": "StudyInstanceUID"}
_TABLE_PATIENT = "\0patient"
_BIDS_SUBJECT = r"(?:^|/)(sub-[A-Za-z0-9]+)"


def read(
    context: ImportContext,
    *,
    reports: StrPath | None = None,
    match: str | None = None,
    id_column: str | None = None,
    report_column: Sequence[str] = (),
    patient_column: str | None = None,
    line_column: str | None = None,
    status_column: str | None = None,
    one_scan_per_patient: bool = False,
    body_part: Sequence[str] = (),
    description: Sequence[str] = (),
    exclude_description: Sequence[str] = (),
    thickness: Sequence[str] = (),
    kernel: Sequence[str] = (),
    phase: Sequence[str] = (),
    all_series: bool = False,
) -> pd.DataFrame:
    """`reports` is a table or a folder of .txt files. `match` is "name" or "accession"; by default, what pairs more."""
    if match not in (None, "name", "accession"):
        raise ManifestError(f"scans cannot be matched by {match!r}", "Choose name or accession.")
    report_column = [report_column] if isinstance(report_column, str) else report_column
    rules = SeriesRules(body_part, description, exclude_description, thickness, kernel, phase)
    source = expanded(reports) if reports else _reports_in_root(context)
    roles = {"id": id_column, "patient": patient_column, "line": line_column, "status": status_column}
    named = {role: column for role, column in roles.items() if column}
    if (named or report_column) and (source is None or source.is_dir()):
        raise ManifestError("columns are named, but no table is", "Pass the table as --reports.")
    scans = find_scans(context, rules, all_series)
    if source is None:
        context.notes.append("There are no reports; pass --reports to pair the scans with some.")
    elif not scans.empty:
        ids = _scan_ids(context, scans, match)
        if source.is_dir():
            table = read_report_files(source, context)
        else:
            table = read_report_table(source, context, ids, report_column, named)
        scans = _paired(context, scans, ids, table, source)
        scans = _with_patients(context, scans, table_first=patient_column is not None)
    scans = dicom_export.one_per_study(context, scans)
    subjects = scans["name"].str.extract(_BIDS_SUBJECT)[0].fillna("")
    scans["patient"] = scans["patient"].where(known_patients(scans["patient"]) != "", subjects)
    if one_scan_per_patient:
        context.sidecar["one_scan_per_patient"] = True
    elif unnamed := int((scans["patient"] == "").sum()):
        context.notes.append(
            f"{unnamed:,} scans have no patient id, and no split is drawn without. To train, pass --patient-column, "
            "or --one-scan-per-patient if every scan is of another patient."
        )
    return scans


def _reports_in_root(context: ImportContext) -> Path | None:
    """The root's one table, or else its text files. A table with a sidecar is an earlier import's manifest."""
    tables = [context.root / name for name in context.folders()[0][1] if name.lower().endswith(TABLE_SUFFIXES)]
    tables = [path for path in tables if not path.with_suffix(".json").exists()]
    if len(tables) > 1:
        names = ", ".join(path.name for path in tables[:5])
        raise ManifestError(f"holds several tables ({names})", "Pass one as --reports.", source=context.root)
    return tables[0] if tables else context.root if context.files(r"(?!readme|licen[cs]e).*\.txt") else None


def list_files(
    context: ImportContext, suffix: str = SCAN_SUFFIX
) -> tuple[list[str], list[str], list[tuple[str, list[str]]]]:
    """The files with this suffix, the folders of pictures, and each folder with its files that may be DICOM."""
    is_scan = re.compile(f".+{suffix}", re.IGNORECASE | re.DOTALL).fullmatch
    files, stacks, others = [], [], []
    for folder, names in context.folders():
        files += [f"{folder}/{name}" for name in names if is_scan(name)]
        if sum(name.lower().endswith(PICTURE_SUFFIXES) for name in names) > 1:
            stacks.append(folder)
        if rest := [name for name in names if not is_scan(name) and not name.lower().endswith(NOT_DICOM)]:
            others.append((folder, rest))
    return files, stacks, others


def find_scans(context: ImportContext, rules: SeriesRules, all_series: bool) -> pd.DataFrame:
    """A row for each scan under the root, in any format, and for each body region of a DICOM study."""
    files, stacks, others = list_files(context)
    files, organ_masks, other_masks = separate_masks(files, context.root)
    series, holding = dicom_export.find_series(context, others)
    if series:  # pictures in an archive's export are thumbnails and viewers' icons
        context.leave_out("pictures beside DICOM", [folder for folder in stacks if folder not in holding])
    else:
        files += stacks
    if not files and not series:
        context.leave_out("a mask, not a scan", [*organ_masks, *other_masks])
        remedy = "Give a folder with DICOM, NIfTI, NRRD, MetaImage or NumPy files in it, at any depth."
        raise context.refusal("holds no scans", remedy)
    rows = dicom_export.choose(context, series, rules, all_series)
    rows += [{"volume": path} for path in (dicom_export.showing(context, files, rules) if rules.body_parts else files)]
    scans = pd.DataFrame(rows, columns=list(dict.fromkeys([*_COLUMNS, *(rows[0] if rows else ())])), dtype=str)
    start = len(context.root.as_posix()) + 1
    if any(attached := match_masks(scans["volume"].tolist(), organ_masks, context.root)):
        scans["organ_mask"] = attached
        context.notes.append(f"Organ masks were found for {sum(map(bool, attached)):,} of {len(scans):,} scans.")
    unattached = sorted(set(organ_masks).difference(attached))
    context.leave_out("an organ mask that does not fit exactly one scan", [mask[start:] or "." for mask in unattached])
    context.leave_out("a mask, not a scan", [mask[start:] for mask in other_masks])
    return scans.fillna("").assign(name=scans["volume"].str.slice(start))


def _scan_ids(context: ImportContext, scans: pd.DataFrame, match: str | None) -> ScanIds:
    """By name, a scan's ids are its path, and then each folder above it."""
    ids = {}
    if match != "name" and "accession" in scans:
        ids["accession"] = [[normal(number)] for number in scans["accession"].tolist()]
    if match != "accession":
        paths = (PurePosixPath(normal(name or context.root.name)) for name in scans["name"].tolist())
        ids["name"] = [[str(name) for name in (path, *path.parents) if name.name] for path in paths]
    if match is None and "accession" in scans:
        ids["study"] = [[normal(uid) if "/" not in uid else ""] for uid in scans["study"].tolist()]
    if not ids:
        raise ManifestError("holds no DICOM, so no accession numbers", "Match by name.", source=context.root)
    return ids


def _paired(
    context: ImportContext, scans: pd.DataFrame, ids: ScanIds, table: pd.DataFrame, source: Path
) -> pd.DataFrame:
    """The scans that have a report, with the table's columns. Its patient is under `_TABLE_PATIENT`."""
    names = list(map(normal, table["name"].tolist()))
    studies = scans["study"].where(scans["study"] != "", scans["volume"])
    patients = scans["patient"].where(scans["patient"] != "", studies)
    pairings = {
        way: pair(scan_ids, (patients if way == "accession" else studies).tolist(), names, loose=source.is_dir())
        for way, scan_ids in ids.items()
    }
    way = max(pairings, key=lambda way: sum(isinstance(found, int) for found in pairings[way][0]))
    context.notes.append(printable(f"Scans are paired with {source} by {_WAYS[way]}."))
    context.sidecar["matched_by"] = way

    found, with_scan = pairings[way]
    problems = table.pop(PROBLEM).tolist()
    found = [problems[index] or index if isinstance(index, int) else index for index in found]
    for name, reason in zip(scans["name"].tolist(), found, strict=True):
        if isinstance(reason, str):
            context.leave_out(reason, [name or "."])
    context.leave_out("a report with no scan", table["name"].drop(index=list(with_scan)).tolist())
    stated = set(map(column_key, table.columns)) - {"date"}  # the user's table outranks the headers
    rows = scans.drop(columns=[name for name in dicom_export.FACT_COLUMNS if name in scans and name in stated])
    rows = rows[[isinstance(index, int) for index in found]].reset_index(drop=True)
    extra = table.iloc[[index for index in found if isinstance(index, int)]].reset_index(drop=True)
    extra = extra.drop(columns="name").rename(columns={"patient": _TABLE_PATIENT, "region": "region (as written)"})
    for column in extra.columns.intersection(rows.columns):
        header, listed = rows[column], extra.pop(column)
        first, second = (listed, header) if column == "organ_mask" else (header, listed)
        rows[column] = first.where(first != "", second)
    rows = pd.concat([rows, extra], axis=1)
    return context.drop(rows, rows["report"] == "", "its report is empty") if "report" in rows else rows


def _with_patients(context: ImportContext, rows: pd.DataFrame, *, table_first: bool) -> pd.DataFrame:
    """Choose between DICOM's PatientID and the table's patient, so that one person has one id."""
    if _TABLE_PATIENT not in rows:
        return rows
    dicom, table = known_patients(rows["patient"]), known_patients(rows.pop(_TABLE_PATIENT))
    both = (dicom != "") & (table != "")
    differ = both & (loose_ids(dicom) != loose_ids(table))
    if not table_first and 0 < differ.sum() < both.sum() / 2:
        reason = "its report is of another patient id than its PatientID (--patient-column takes the report's)"
        rows = context.drop(rows, differ, reason)
        dicom, table = dicom[~differ], table[~differ]
    # A de-identifier may give each study a different PatientID, or give all of them the same one.
    regrouped = disagreeing(table, dicom).any() or disagreeing(dicom, table).any()
    if not table_first and (regrouped or ((dicom == "") & (table != "")).any()) and (dicom != "").any():
        context.notes.append("DICOM's PatientID is missing or groups the scans differently, so the table's is used.")
        table_first = True
    first, second = (table, dicom) if table_first else (dicom, table)
    return rows.assign(patient=first.where(first != "", second))
