"""The CT series of an archive's export, however its folders are arranged."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctvlp.data.importers.job import Job
from ctvlp.volumes.dicom_frames import Labels
from ctvlp.volumes.dicom_series import RULE, Series, preference, sort_files

_CHEST = ("CHEST", "THORAX", "LUNG")


@dataclass(frozen=True)
class Found:
    """What is kept of a series once its folder has been read: an export's headers would not fit in memory."""

    labels: Labels
    path: str
    key: str
    title: str
    flaw: str | None
    rank: tuple

    @property
    def study(self) -> tuple[str, str]:
        return self.labels.patient, self.labels.study_uid or self.labels.accession or self.path


def find_series(job: Job, folders: Sequence[tuple[str, list[str]]]) -> tuple[list[Found], set[str]]:
    """Every series among these files, and the folders that hold DICOM."""
    pieces: defaultdict[tuple[str, ...], list[tuple[str, Found, set[str]]]] = defaultdict(list)
    holding = set()
    for folder, names in job.counting(folders):
        contents = sort_files(Path(folder, name) for name in names)
        job.leave_out("a damaged DICOM file", map(str, contents.damaged))
        for series in contents.series:
            holding.add(folder)
            labels = series.labels
            files = {frame.pixels.path.name for frame in series.frames}
            whole = labels.patient, labels.study_uid, labels.series_uid or folder
            pieces[whole].append((folder, _found(job, series), files))
    found = []
    for parts in pieces.values():
        if len({folder for folder, *_ in parts}) == 1:
            found += [part for _, part, _ in parts]
        else:  # a series that is spread over folders
            paths = sorted({Path(folder, name) for folder, _, names in parts for name in names})
            found += [_found(job, series) for series in sort_files(paths).series]
    return found, holding


def choose(job: Job, found: list[Found], body_parts: Sequence[str], all_series: bool) -> list[dict[str, str]]:
    """A row for the best series of each study, or for each usable one."""
    wanted = [part.strip().upper() for parts in body_parts for part in parts.split(",") if part.strip()]
    wanted += _CHEST if set(wanted) & set(_CHEST) else ()
    studies = defaultdict(list)
    for series in found:
        if reason := series.flaw or _other_part(series.labels, wanted):
            job.leave_out(reason, [series.title])
        else:
            studies[series.study].append(series)
    uses = Counter(series.labels.series_uid for series in found if not series.flaw)
    rows = []
    for (patient, study), candidates in studies.items():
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
                }
            )
    if any(len(candidates) > 1 for candidates in studies.values()):
        job.notes.append(f"Series are ranked by: {RULE}. The choice is in the series column.")
    if len({row["volume"] for row in rows}) < len(studies):
        job.notes.append("Some folders hold several studies; each scan is read sooner from a folder of its own.")
    return rows


def _found(job: Job, series: Series) -> Found:
    path = os.path.commonpath({frame.pixels.path for frame in series.frames}).replace(os.sep, "/")
    flaw = series.flaw or (None if series.may_be_ct else f"{series.labels.modality}, not CT")
    title = f"{os.path.relpath(path, job.root)}: {series}"
    return Found(series.labels, path, series.key, title, flaw, () if flaw else preference(series))


def _other_part(labels: Labels, wanted: Sequence[str]) -> str | None:
    """Where BodyPartExamined is blank, the series description speaks for it."""
    if not wanted or any(part in (labels.body_part or labels.description).upper() for part in wanted):
        return None
    return f"its body part is {labels.body_part or 'not stated'}"
