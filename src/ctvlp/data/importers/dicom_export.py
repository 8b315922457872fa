"""The CT series of an archive's export, however its folders are arranged."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ctvlp.data.importers.job import Job
from ctvlp.errors import VolumeError
from ctvlp.volumes.dicom_frames import Labels
from ctvlp.volumes.dicom_io.files import export_files, is_zip
from ctvlp.volumes.dicom_io.rules import Facts, SeriesRules
from ctvlp.volumes.dicom_series import RULE, SINGLE_SLICE, Contents, Series, preference, sort_files

FACT_COLUMNS = ("scanner", "kernel", "thickness", "phase", "sex", "age")


@dataclass(frozen=True)
class Found:
    """What is kept of a series once its folder has been read: an export's headers would not fit in memory."""

    labels: Labels
    path: str
    key: str
    title: str
    flaw: str | None
    other_units: str | None
    rank: tuple
    facts: Facts | None

    @property
    def study(self) -> tuple[str, str]:
        return self.labels.patient, self.labels.study_uid or self.labels.accession or self.path


Piece = tuple[Found, list[str]]
"""What one folder holds of a series, and its files."""


def find_series(job: Job, folders: Sequence[tuple[str, list[str]]]) -> tuple[list[Found], set[str]]:
    """Every series among these files and in the zip files among them, and the folders that hold DICOM."""
    pieces: defaultdict[tuple[str, ...], list[Piece]] = defaultdict(list)
    found, holding = [], set()
    for folder, names in job.counting(folders):
        paths = [Path(folder, name) for name in names]
        for archive in filter(is_zip, paths):
            found += _zipped(job, archive)
        for series in _sound(job, sort_files(paths)):
            holding.add(folder)
            labels = series.labels
            pieces[labels.patient, labels.study_uid, labels.series_uid or folder].append(_piece(job, series))
    lone: defaultdict[tuple[str, ...], list[Piece]] = defaultdict(list)  # each may have its own UID and folder
    for (patient, study, _), parts in pieces.items():
        for piece in _across_folders(job, parts):
            if piece[0].flaw == SINGLE_SLICE:
                lone[patient, study].append(piece)
            else:
                found.append(piece[0])
    return found + [series for parts in lone.values() for series, _ in _across_folders(job, parts)], holding


def choose(job: Job, found: list[Found], rules: SeriesRules, all_series: bool) -> list[dict[str, str]]:
    """A row for the best series of each study, or for each that meets the rules."""
    studies = defaultdict(list)
    for series in found:
        verdict = rules.judge(series.facts) if series.facts else str(series.flaw)
        if isinstance(verdict, str):
            job.leave_out(verdict, [series.title])
        else:
            studies[series.study].append(replace(series, rank=(verdict, series.rank)))
    if lost := {series.study for series in found if series.facts} - studies.keys():
        job.notes.append(
            f"{len(lost):,} of {len(lost) + len(studies):,} CT studies have no series that meets the rules."
        )
    used = [series.facts for candidates in studies.values() for series in candidates]
    columns = [name for name in FACT_COLUMNS if any(getattr(facts, name) for facts in used)]
    uses = Counter(series.labels.series_uid for series in found if series.facts)
    rows = []
    for (patient, study), candidates in studies.items():
        if in_hu := [series for series in candidates if not series.other_units]:
            job.leave_out("its values are not HU", [series.title for series in candidates if series.other_units])
            candidates = in_hu
        candidates.sort(key=lambda series: series.rank)
        if not all_series:
            job.leave_out("another series of its study is preferred", [series.title for series in candidates[1:]])
        for series in candidates if all_series else candidates[:1]:
            uid = series.labels.series_uid
            rows.append(
                {
                    "volume": series.path,
                    "series": uid if uid and uses[uid] == 1 else series.key,
                    "patient": patient,
                    "study": study if series.labels.study_uid else f"{patient}/{study.removeprefix(f'{job.root}/')}",
                    "accession": series.labels.accession,
                    "series_description": series.labels.description,
                    "body_part": series.labels.body_part,
                    **{name: getattr(series.facts, name) for name in columns},
                }
            )
    if any(len(candidates) > 1 for candidates in studies.values()):
        job.notes.append(f"Series are ranked by your rules, then by: {RULE}. The choice is in the series column.")
    if len({row["volume"] for row in rows}) < len(studies):
        job.notes.append("Some folders hold several studies; each scan is read sooner from a folder of its own.")
    return rows


def _sound(job: Job, contents: Contents) -> Iterable[Series]:
    job.leave_out("a damaged DICOM file", map(str, contents.damaged))
    return contents.series


def _zipped(job: Job, archive: Path) -> list[Found]:
    try:
        found = [_piece(job, series)[0] for series in _sound(job, sort_files(export_files(archive)))]
    except VolumeError as error:
        job.leave_out("a zip file that cannot be read", [str(error)])
        return []
    if not found:
        job.leave_out("a zip file with no DICOM images", [os.path.relpath(archive, job.root)])
    return found


def _across_folders(job: Job, parts: list[Piece]) -> list[Piece]:
    """Pieces from several folders are sorted again, together."""
    if len({Path(files[0]).parent for _, files in parts}) == 1:
        return parts
    paths = sorted({Path(file) for _, files in parts for file in files})
    return [_piece(job, series) for series in sort_files(paths).series]


def _piece(job: Job, series: Series) -> Piece:
    files = sorted({str(frame.pixels.file.on_disk) for frame in series.frames})
    path = os.path.commonpath(files).replace(os.sep, "/")
    flaw = series.flaw or (None if series.may_be_ct else f"{series.labels.modality}, not CT")
    title = f"{os.path.relpath(path, job.root)}: {series}"
    if flaw:
        return Found(series.labels, path, series.key, title, flaw, None, (), None), files
    frame = series.frames[len(series.frames) // 2]
    with warnings.catch_warnings(action="ignore"):  # pydicom's remarks on conformance
        facts = Facts.of(frame.pixels.file.header(), frame.index)
    return Found(series.labels, path, series.key, title, None, series.other_units, preference(series), facts), files
