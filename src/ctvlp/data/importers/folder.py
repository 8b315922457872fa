"""A folder of scans in any format, paired with a table or with text files of reports."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from ctvlp.core.files import StrPath
from ctvlp.data.importers import dicom_export
from ctvlp.data.importers.context import ImportContext
from ctvlp.data.importers.folder_reports import SCAN_SUFFIX, encode_text, normal, pair, read_report_table
from ctvlp.data.manifest.columns import column_key, expanded, printable
from ctvlp.data.tables.io import TABLE_SUFFIXES
from ctvlp.errors import ManifestError
from ctvlp.volumes.io.dicom.rules import SeriesRules
from ctvlp.volumes.io.pictures import PICTURE_SUFFIXES

_SCAN = re.compile(rf".+{SCAN_SUFFIX}", re.IGNORECASE | re.DOTALL)
_COLUMNS = ("volume", "series", "patient", "study")


def read(
    context: ImportContext,
    *,
    reports: StrPath | None = None,
    match: str | None = None,
    id_column: str | None = None,
    report_column: Sequence[str] = (),
    patient_column: str | None = None,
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
    source = expanded(reports) if reports else _own_reports(context)
    if (id_column or report_column or patient_column) and (source is None or source.is_dir()):
        raise ManifestError("columns are named, but no table is", "Pass the table as --reports.")
    scans = find_scans(context, rules, all_series)
    if source is None:
        context.notes.append("There are no reports; pass --reports to pair the scans with some.")
    if source is None or scans.empty:
        return scans
    if source.is_dir():
        table = encode_text(source, context)
    else:
        by_accession = match != "name" and "accession" in scans and (scans["accession"] != "").any()
        table = read_report_table(source, id_column, report_column, patient_column, by_accession)
        if "report" not in table:
            context.notes.append(f"{source.name} has no column of reports; pass --report-column if one is.")
    found, way = _pairs(context, scans, table, match, loose=source.is_dir())
    by = "file name" if way == "name" else "accession number"
    context.notes.append(printable(f"Scans are paired with {source} by {by}."))
    context.sidecar["matched_by"] = way
    return _joined(context, scans, table, found, own_patients=patient_column is None)


def _own_reports(context: ImportContext) -> Path | None:
    """The root's one table, or else its text files. A manifest from an earlier import has a sidecar, and is not it."""
    tables = [context.root / name for name in context.folders()[0][1] if name.lower().endswith(TABLE_SUFFIXES)]
    tables = [path for path in tables if not path.with_suffix(".json").exists()]
    if len(tables) > 1:
        names = ", ".join(path.name for path in tables[:5])
        raise ManifestError(f"holds several tables ({names})", "Pass one as --reports.", source=context.root)
    return tables[0] if tables else context.root if context.files(r"(?!readme|licen[cs]e).*\.txt") else None


def find_scans(context: ImportContext, rules: SeriesRules, all_series: bool) -> pd.DataFrame:
    """A row for each scan under the root, in any format."""
    files, others, stacks = [], [], []
    for folder, names in context.folders():
        files += [f"{folder}/{name}" for name in names if _SCAN.fullmatch(name)]
        if sum(name.lower().endswith(PICTURE_SUFFIXES) for name in names) > 1:
            stacks.append(folder)
        skipped = (*PICTURE_SUFFIXES, *TABLE_SUFFIXES, ".txt", ".json")
        if rest := [name for name in names if not _SCAN.fullmatch(name) and not name.lower().endswith(skipped)]:
            others.append((folder, rest))
    series, holding = dicom_export.find_series(context, others)
    if series:  # pictures in an archive's export are thumbnails and viewers' icons
        context.leave_out("pictures beside DICOM", [folder for folder in stacks if folder not in holding])
    else:
        files += stacks
    if not files and not series:
        remedy = "Give a folder with DICOM, NIfTI, NRRD, MetaImage or NumPy files in it, at any depth."
        raise context.refusal("holds no scans", remedy)
    if rules.body_parts:
        context.leave_out("not DICOM, so its body part is not stated", files)
    rows = dicom_export.choose(context, series, rules, all_series)
    rows += [{"volume": path} for path in ([] if rules.body_parts else files)]
    scans = pd.DataFrame(rows, columns=list(dict.fromkeys([*_COLUMNS, *(rows[0] if rows else ())])), dtype=str)
    return scans.fillna("").assign(name=scans["volume"].str.slice(len(context.root.as_posix()) + 1))


def _pairs(
    context: ImportContext, scans: pd.DataFrame, table: pd.DataFrame, match: str | None, loose: bool
) -> tuple[list[int | str], str]:
    ids = list(map(normal, table["name"].tolist()))
    studies = scans["study"].where(scans["study"] != "", scans["volume"])
    ways = {}
    if match != "name" and "accession" in scans:
        numbers = [[normal(number)] for number in scans["accession"].tolist()]
        owners = scans["patient"].where(scans["patient"] != "", studies)
        ways["accession"] = pair(numbers, owners.tolist(), ids, loose=loose)
    if match != "accession":
        names = [_names(name or context.root.name) for name in scans["name"].tolist()]
        ways["name"] = pair(names, studies.tolist(), ids, loose=loose)
    if not ways:
        raise ManifestError("holds no DICOM, so no accession numbers", "Match by name.", source=context.root)
    way = max(ways, key=lambda way: sum(isinstance(found, int) for found in ways[way]))
    return ways[way], way


def _names(relative: str) -> list[str]:
    """A scan goes by its own path, and failing that by a folder's above it."""
    path = PurePosixPath(normal(relative))
    return [str(name) for name in (path, *path.parents) if name.name]


def _joined(
    context: ImportContext, scans: pd.DataFrame, table: pd.DataFrame, found: list[int | str], own_patients: bool
) -> pd.DataFrame:
    stated = set(map(column_key, table.columns))  # the user's table outranks the headers
    scans = scans.drop(columns=[name for name in dicom_export.FACT_COLUMNS if name in scans and name in stated])
    for name, reason in zip(scans["name"].tolist(), found, strict=True):
        if isinstance(reason, str):
            context.leave_out(reason, [name or "."])
    used = [index for index in found if isinstance(index, int)]
    context.leave_out("a report with no scan", table["name"].drop(index=used).tolist())
    rows = scans[[isinstance(index, int) for index in found]].reset_index(drop=True)
    extra = table.iloc[used].drop(columns="name").reset_index(drop=True)
    for column in extra.columns.intersection(rows.columns):
        ours, theirs = rows[column], extra.pop(column)
        first, second = (theirs, ours) if column == "patient" and not own_patients else (ours, theirs)
        rows[column] = first.where(first != "", second)
    rows = pd.concat([rows, extra], axis=1)
    return context.drop(rows, rows["report"] == "", "its report is empty") if "report" in rows else rows
