"""A scan's patient, accession number, date and report, from a manifest or from DICOM."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from ctvlp.core.warnings import recorded_warnings
from ctvlp.data.manifest.columns import ACCESSION_HEADINGS, DATE_HEADINGS, column_key, columns_headed
from ctvlp.data.manifest.identity import plain_ids, without_placeholders
from ctvlp.data.manifest.parsing import read_cohort
from ctvlp.data.manifest.sources import Source, open_source
from ctvlp.data.tables.dates import iso_dates
from ctvlp.errors import ManifestError, did_you_mean
from ctvlp.volumes.io.dicom.files import Entry, export_files, zip_state
from ctvlp.volumes.io.dicom.series import sort_export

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
