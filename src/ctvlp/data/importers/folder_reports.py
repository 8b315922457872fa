"""A user's reports, from a table or from text files, and the scan that each belongs to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from ctvlp.data.importers.context import ImportContext, walk
from ctvlp.data.manifest.columns import column_key, plain_id, require_distinct
from ctvlp.data.manifest.io import folder_of, with_absolute_paths, with_known_names
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.data.tables.io import read_table
from ctvlp.errors import ManifestError

SCAN_SUFFIX = r"\.(?:nii(?:\.gz)?|nrrd|nhdr|mh[ad]|np[yz])"
ACCESSION_COLUMNS = ("accession", "accession number", "accession no", "accession num", "accession id", "acc")
_NAME_COLUMNS = ("volume", "volume name", "file", "file name", "path", "image", "scan", "scan id", "case", "id", "name")
_REPORT_COLUMNS = ("report", "report text", "text", "findings", "impression", "impressions")
_PATIENT_COLUMNS = ("patient", "patient id", "mrn")


def encode_text(folder: Path, context: ImportContext) -> pd.DataFrame:
    """A row for each .txt file. One called report.txt goes by its folder's name."""
    rows = []
    for parent, names in context.folders() if folder == context.root else walk(folder, context.leave_out):
        for path in (Path(parent, name) for name in names if name.lower().endswith(".txt")):
            name = path.relative_to(folder).with_suffix("")
            name = name.parent if name.name.lower() == "report" and name.parent.name else name
            rows.append((name.as_posix(), read_utf8(path).decode().strip()))
    return pd.DataFrame(rows, columns=["name", "report"], dtype=str)


def read_report_table(
    path: Path, id_column: str | None, report_columns: Sequence[str], patient_column: str | None, by_accession: bool
) -> pd.DataFrame:
    """The table with its ids as `name`, and its `report`, `patient` and `accession`; the rest rides along."""
    ids = (ACCESSION_COLUMNS + _NAME_COLUMNS) if by_accession else (_NAME_COLUMNS + ACCESSION_COLUMNS)
    given = [name for name in (id_column, patient_column, *report_columns) if name]
    table = read_table(path, expect=[*given, *ids, *_REPORT_COLUMNS])
    require_distinct(table.columns, path)
    spelled = {column_key(name): name for name in table.columns}
    header = f"Its header reads {', '.join(table.columns[:20])}."
    if absent := [name for name in given if column_key(name) not in spelled]:
        raise ManifestError(f"has no column {absent[0]!r}", header, source=path)

    def among(*names: str | None) -> list[str]:
        return [spelled[column_key(name)] for name in names if name and column_key(name) in spelled]

    if not (key := among(id_column, *ids)[:1]):
        raise ManifestError("does not say which scan a row is for", f"Pass --id-column. {header}", source=path)
    texts = among(*report_columns) or among(*_REPORT_COLUMNS[:3])[:1] or among(*_REPORT_COLUMNS[3:])
    patient = among(patient_column, *_PATIENT_COLUMNS)[:1]
    accession = among(*ACCESSION_COLUMNS)[:1]
    rest = table.drop(columns=[*key, *texts, *patient, *accession, *among("volume", "report", "patient", "name")])
    rest = with_absolute_paths(with_known_names(rest, str(path)), folder_of(path))
    rest["name"] = table[key[0]].str.strip()
    if patient:
        rest["patient"] = table[patient[0]].str.strip()
    if accession:
        rest["accession"] = table[accession[0]].str.strip()
    if texts:
        rest["report"] = ["\n".join(filter(None, map(str.strip, row))) for row in table[texts].to_numpy().tolist()]
    return rest.drop_duplicates(ignore_index=True)


def normal(name: str) -> str:
    """A name as it is compared: in lower case, with forward slashes, without a scan's suffix, and `12` for `12.0`."""
    name = unicodedata.normalize("NFC", name).strip().replace("\\", "/").lower()
    return "/".join(map(plain_id, re.sub(rf"^\./|(?:{SCAN_SUFFIX}|\.dcm|\.zip|/)$", "", name).split("/")))


def endings(name: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))] if name else []


def pair(
    scans: Sequence[Sequence[str]], owners: Sequence[str], reports: Iterable[str], *, loose: bool
) -> list[int | str]:
    """For each scan, the index of its report, or the reason why it has none.

    Args:
        scans: The paths that each scan goes by. One matches a report's if either ends in the other,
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

    def report_of(names: Sequence[str]) -> int | str:
        fitting, contested = set(), False
        for name in names:
            for ending in endings(name):
                if found := whole.get(ending) or (partial.get(ending) if loose or ending == name else None):
                    if len(claims[ending]) > 1:
                        contested = True
                    else:
                        fitting.update(found)
                    break
        if fitting:
            return fitting.pop() if len(fitting) == 1 else "has several different reports"
        if contested:
            return "its report's id fits several scans"
        if any(name.rpartition("/")[2].lstrip("0") in unpadded for name in names if name):
            return "has no report, but for one whose id differs in leading zeros"
        return "has no report"

    return list(map(report_of, scans))
