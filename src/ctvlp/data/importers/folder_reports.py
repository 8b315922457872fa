"""A user's reports, from a table or from text files, and the scan that each belongs to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from ctvlp.data.importers.context import SCAN_SUFFIX, ImportContext
from ctvlp.data.importers.report_columns import ReportColumns, Stage
from ctvlp.data.importers.report_versions import SEVERAL_REPORTS, NoReport, ReportAssembler
from ctvlp.data.manifest.columns import (
    ACCESSION_HEADINGS,
    DATE_HEADINGS,
    PATIENT_HEADINGS,
    columns_headed,
    plain_id,
    require_distinct,
)
from ctvlp.data.manifest.io import folder_of, with_absolute_paths, with_known_names
from ctvlp.data.manifest.patients import disagreeing, patient_column, plain_ids, without_placeholders
from ctvlp.data.tables.dates import iso_dates
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.data.tables.io import read_table
from ctvlp.errors import ManifestError
from ctvlp.reports import plain_text

ScanIds = dict[str, list[list[str]]]
"""For each way of pairing, the ids that each scan may have in a table, as `normal` writes them."""
PROBLEM = "\0problem"
"""The column that says why an id has no report. No table can have this heading."""
_NAME_HEADINGS = (
    *("volume", "volume name", "file", "file name", "path", "image"),
    *("scan", "scan id", "case", "id", "name"),
)
_STUDY_HEADINGS = ("study instance uid", "study uid", "study id", "exam id", "exam number", "case id", "image id")
_TEXT_HEADINGS = ("report", "report text", "text", "note text", "findings", "narrative", "impression", "impressions")


def read_report_files(folder: Path, context: ImportContext) -> pd.DataFrame:
    """A row for each .txt file. One called report.txt takes its folder's name."""
    rows, listing = [], context if folder == context.root else ImportContext(folder, left_out=context.left_out)
    for path in map(Path, listing.files(r".*\.txt")):
        name = path.relative_to(folder).with_suffix("")
        name = name.parent if name.name.lower() == "report" and name.parent.name else name
        rows.append((name.as_posix(), plain_text(read_utf8(path).decode()).strip(), ""))
    return pd.DataFrame(rows, columns=["name", "report", PROBLEM], dtype=str)


def read_report_table(
    path: Path, context: ImportContext, scan_ids: ScanIds, texts: Sequence[str], named: Mapping[str, str]
) -> pd.DataFrame:
    """A row for each id: its `name`, `report`, `patient`, `accession`, `date` and `PROBLEM`, and the other columns.

    Args:
        path: A table of reports, or a radiology system's export.
        context: Receives a note of which columns were used.
        scan_ids: The id column is the first that holds one of them. If scans have accession numbers, those come first.
        texts: The columns of text that the user named.
        named: The user's column for any of "id", "patient", "line" and "status".
    """
    by_accession = any(map(any, scan_ids.get("accession", ())))
    ids = (*ACCESSION_HEADINGS, *_NAME_HEADINGS) if by_accession else (*_NAME_HEADINGS, *ACCESSION_HEADINGS)
    expect = [*named.values(), *texts, *ids, *_STUDY_HEADINGS, *_TEXT_HEADINGS, *PATIENT_HEADINGS]
    table = read_table(path, expect=expect, join_sheets=True)
    require_distinct(table.columns, path)
    header = f"Its header reads {', '.join(table.columns[:20])}."

    def spelled(name: str) -> str:
        if not (found := [name] if name in table else columns_headed(table.columns, [name])):
            raise ManifestError(f"has no column {name!r}", header, source=path)
        return found[0]

    named, texts = {role: spelled(name) for role, name in named.items()}, list(map(spelled, texts))
    if not (keys := [named["id"]] if "id" in named else columns_headed(table.columns, (*ids, *_STUDY_HEADINGS))):
        raise ManifestError("does not say which scan a row is for", f"Pass --id-column. {header}", source=path)
    known = {name.rpartition("/")[2] for way in scan_ids.values() for names in way for name in names} - {""}
    key = next((name for name in keys if _names_a_scan(table[name], known)), keys[0])
    accession = next(iter(columns_headed(table.columns, ACCESSION_HEADINGS)), None)
    patient = named.get("patient") or _patient_column(table)
    date = next(iter(columns_headed(table.columns, DATE_HEADINGS)), None)
    columns = ReportColumns(table.drop(columns=key), path, texts, named)
    if columns.lines and _fill_down(table, key, next(iter(columns.lines.values())), columns.texts):
        columns = ReportColumns(table.drop(columns=key), path, texts, named)
    if not (accession or columns.statuses):
        columns.time = None  # rows of one id with two dates may then be two studies
    roles: dict[str, Collection[str | None]] = {"id": [key], "patient": [patient], "date": [date]}
    roles |= {"text": columns.texts, "line number": dict.fromkeys(columns.lines.values())}
    roles |= {"status": columns.statuses, "order of versions": [columns.version, columns.time]}
    used = [f"{role}: {' + '.join(filter(None, names))}" for role, names in roles.items() if any(names)]
    context.notes.append(f"Columns of {path.name}: {'; '.join(used)}.")
    if not columns.texts:
        context.notes.append(f"{path.name} has no column of reports; pass --report-column if one is.")
    if columns.unused:
        context.notes.append(f"Not in the report: {', '.join(columns.unused)}. --report-column chooses the columns.")

    assembler = ReportAssembler(table, columns) if columns.texts else None
    reserved = columns_headed(table.columns, ["volume", "report", "patient", "name"])
    consumed = [key, patient, accession, *columns.texts, *columns.lines.values(), *reserved]
    rest = with_known_names(table.drop(columns=list(filter(None, consumed))), str(path))
    rest = with_absolute_paths(rest, folder_of(path))
    for name, column in (("patient", patient), ("accession", accession)):
        if column:
            rest[name] = without_placeholders(table[column]).str.replace(r"^([0-9]+)\.0+$", r"\1", regex=True)
    if "study" in rest and patient and disagreeing(rest["study"], rest["patient"]).any():  # such as "CT CHEST"
        rest = rest.rename(columns={"study": "study (as written)"})
    if date:
        rest = _with_iso_dates(rest, date, context)
    return _by_id(rest, table[key], assembler, context, are_accessions=key == accession)


def _names_a_scan(cells: pd.Series, known: Collection[str]) -> bool:
    return any(normal(cell).rpartition("/")[2] in known for cell in cells.unique())


def _patient_column(table: pd.DataFrame) -> str | None:
    """In an export, a column `Patient` beside a record number usually holds the name."""
    first = patient_column(table)
    if first and table[first][table[first] != ""].str.contains(r"[^\W\d][ ,^]+[^\W\d]").mean() > 0.5:
        return patient_column(table.drop(columns=first)) or first
    return first


def _fill_down(table: pd.DataFrame, key: str, line: str, texts: Collection[str]) -> bool:
    """Where only a report's first line has its id and other facts, copy them down in place. False if there is none."""
    continues = (table[key].str.strip() == "") & (pd.to_numeric(table[line], errors="coerce").diff() == 1)
    if not continues.any():
        return False
    for name in table.columns.difference(list(texts)):
        table[name] = table[name].mask(continues & (table[name] == "")).ffill()
    return True


def _with_iso_dates(table: pd.DataFrame, column: str, context: ImportContext) -> pd.DataFrame:
    written, dates = without_placeholders(table[column]), iso_dates(table[column])
    if len(unread := written[(dates == "") & (written != "")]):
        context.notes.append(
            f"{len(unread):,} cells under {column} give no `date`: {unread.iloc[0][:40]!r} is none, or can be read "
            "with the day or the month first. Export dates as YYYY-MM-DD. DICOM's StudyDate is used where there is one."
        )
        table = table.rename(columns={column: f"{column} (as written)"})
    return table.drop(columns=columns_headed(table.columns, ["date"])).assign(date=dates)


def _rows_by_id(ids: pd.Series, are_accessions: bool, context: ImportContext) -> dict[str, list[int]]:
    """Each id, as it is first written, with its rows. One report may list the accession numbers of several exams."""
    spellings: dict[str, str] = {}
    rows = defaultdict(list)
    for row, cell in enumerate(without_placeholders(ids).tolist()):
        names = re.split(r"\s*(?:[;|]|,(?=\s|\w{4}))\s*", cell) if are_accessions else [cell]
        for name in filter(None, names):
            rows[spellings.setdefault(normal(name), name)].append(row)
        if not cell:
            context.leave_out("a row of the table with no id", [f"row {row + 1}"])
    return rows


def _by_id(
    table: pd.DataFrame, ids: pd.Series, assembler: ReportAssembler | None, context: ImportContext, are_accessions: bool
) -> pd.DataFrame:
    """Each id's report. Its other cells are the first that are filled, starting with the chosen version's."""
    cells = table.to_dict("list")
    compared = table.columns.intersection(["patient"] if are_accessions else ["patient", "accession"])
    must_agree = {name: plain_ids(table[name]).tolist() for name in (compared if assembler else table.columns)}
    records, preliminary = [], 0
    for name, rows in _rows_by_id(ids, are_accessions, context).items():
        record = {"name": name, PROBLEM: ""} | ({"accession": plain_id(name)} if are_accessions else {})
        differing = [column for column, values in must_agree.items() if len({values[row] for row in rows} - {""}) > 1]
        if differing:
            hint = "" if assembler else ", and no column of reports was found (--report-column)"
            record[PROBLEM] = f"has rows in the table that differ in {differing[0]}{hint}"
        elif assembler:
            try:
                report = assembler.assemble(rows)
                record["report"], rows = report.text, report.rows
                preliminary += report.stage == Stage.PRELIMINARY
            except NoReport as reason:
                record[PROBLEM] = str(reason)
        filled = {column: next(filter(None, (values[row] for row in rows)), "") for column, values in cells.items()}
        records.append(filled | record)
    if preliminary:
        context.notes.append(f"Reports that have only a preliminary version, which is used: {preliminary:,}.")
    if any(record[PROBLEM] == SEVERAL_REPORTS for record in records):
        context.notes.append(
            "Some ids have several texts, and no column says which is the last version. If a row is one line of a "
            "report, pass --line-column. If a column tells preliminary from final, pass --status-column."
        )
    return pd.DataFrame(records, columns=[*cells, "name", PROBLEM, *["report"] * bool(assembler)], dtype=str).fillna("")


def normal(name: str) -> str:
    """A name as it is compared: in lower case, with forward slashes, without a scan's suffix, and `12` for `12.0`."""
    name = unicodedata.normalize("NFKC", name).strip().replace("\\", "/").lower()
    if re.fullmatch(r"[1-9][0-9]{0,2}(?:[, '][0-9]{3})+", name):  # a spreadsheet's thousands separators
        name = re.sub("[, ']", "", name)
    return "/".join(map(plain_id, re.sub(rf"^\./|(?:{SCAN_SUFFIX}|\.dcm|\.zip|/)$", "", name).split("/")))


def endings(name: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))] if name else []


def pair(
    scans: Sequence[Sequence[str]], owners: Sequence[str], reports: Iterable[str], *, loose: bool
) -> tuple[list[int | str], set[int]]:
    """For each scan, the index of its report or the reason why it has none; and the reports that fit some scan.

    Args:
        scans: The paths that may name each scan. One matches a report's if either ends in the other,
            or with `loose`, if both end alike.
        owners: Scans of one owner may share a report. A name that fits two owners, or two reports, pairs nothing.
    """
    claims = defaultdict(set)
    for names, owner in zip(scans, owners, strict=True):
        for ending in (ending for name in names for ending in endings(name)):
            claims[ending].add(owner)
    whole: defaultdict[str, list[int]] = defaultdict(list)
    partial: defaultdict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(reports):
        for position, ending in enumerate(endings(name)):
            (partial if position else whole)[ending].append(index)
    unpadded = {name.lstrip("0") for name in whole if name.isdecimal()}
    with_scan: set[int] = set()

    def report_of(names: Sequence[str]) -> int | str:
        fitting, contested = set(), False
        for name in names:
            for ending in endings(name):
                if found := whole.get(ending) or (partial.get(ending) if loose or ending == name else None):
                    with_scan.update(found)
                    if len(claims[ending]) > 1:
                        contested = True
                    else:
                        fitting.update(found)
                    break
        if fitting:
            return fitting.pop() if len(fitting) == 1 else SEVERAL_REPORTS
        if contested:
            return "its report's id fits several scans"
        if any(name.rpartition("/")[2].lstrip("0") in unpadded for name in names if name):
            return "has no report, but for one whose id differs in leading zeros"
        return "has no report"

    return list(map(report_of, scans)), with_scan
