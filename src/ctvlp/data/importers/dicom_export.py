"""The CT series of an archive's export, however its folders are arranged."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ctvlp.data.importers.context import ImportContext
from ctvlp.errors import VolumeError
from ctvlp.reports import MAX_REPORT_LENGTH, Vocabulary
from ctvlp.reports.words import longest, split_words
from ctvlp.volumes.io.dicom.choosing import USUAL_REGIONS, view_of
from ctvlp.volumes.io.dicom.files import is_zip
from ctvlp.volumes.io.dicom.frames import Labels
from ctvlp.volumes.io.dicom.rules import Facts, SeriesRules
from ctvlp.volumes.io.dicom.series import RULE, SINGLE_SLICE, Contents, Series, preference, sort_export, sort_files
from ctvlp.volumes.io.hounsfield import hu_slices
from ctvlp.volumes.io.reading import open_scan
from ctvlp.volumes.regions import REGIONS, BodySample

FACT_COLUMNS = ("scanner", "kernel", "thickness", "phase", "sex", "age")


@dataclass(frozen=True)
class Found:
    """What is kept of a series once its folder has been read: an export's headers would not fit in memory."""

    labels: Labels
    path: str
    key: str
    title: str
    flaw: str | None
    other_units: str | None = None
    rank: tuple = ()
    facts: Facts | None = None
    view: tuple[Any, ...] = ()  # the same for two kernels of one acquisition

    @property
    def study(self) -> tuple[str, str]:
        return self.labels.patient, self.labels.study_uid or self.labels.accession or self.path


Piece = tuple[Found, list[str]]
"""What one folder holds of a series, and its files."""


def find_series(context: ImportContext, folders: Sequence[tuple[str, list[str]]]) -> tuple[list[Found], set[str]]:
    """Every series among these files and in the zip files among them, and the folders that hold DICOM."""
    pieces: defaultdict[tuple[str, ...], list[Piece]] = defaultdict(list)
    found, holding = [], set()
    for folder, names in context.counting(folders):
        paths = [Path(folder, name) for name in names]
        for archive in filter(is_zip, paths):
            found += _zipped(context, archive)
        for series in _readable(context, sort_files(paths)):
            holding.add(folder)
            labels = series.labels
            pieces[labels.patient, labels.study_uid, labels.series_uid or folder].append(_piece(context, series))
    lone: defaultdict[tuple[str, ...], list[Piece]] = defaultdict(list)  # single slices may differ in UID and folder
    for (patient, study, _), parts in pieces.items():
        for piece in _across_folders(context, parts):
            if piece[0].flaw == SINGLE_SLICE:
                lone[patient, study].append(piece)
            else:
                found.append(piece[0])
    return found + [series for parts in lone.values() for series, _ in _across_folders(context, parts)], holding


def choose(context: ImportContext, found: list[Found], rules: SeriesRules, all_series: bool) -> list[dict[str, str]]:
    """A row for the best series of each study, or for each that meets the rules.

    A study whose series show different body regions has a row for each, for `one_per_study`.
    """
    studies, series_in = defaultdict(list), lru_cache(1)(_series_in)

    def regions_of(one: Found) -> tuple[str, ...]:
        series = series_in(one.path).get(one.key)
        return series.regions if series else ()

    for series in context.counting(found) if rules.body_parts else found:
        shown = regions_of(series) if series.facts and rules.body_parts else ()
        verdict = rules.judge(series.facts, shown) if series.facts else str(series.flaw)
        if isinstance(verdict, str):
            context.leave_out(verdict, [series.title])
        else:
            studies[series.study].append(replace(series, rank=(verdict, series.rank)))
    if lost := {series.study for series in found if series.facts} - studies.keys():
        context.notes.append(f"No series meets the rules in {len(lost):,} of {len(lost) + len(studies):,} CT studies.")
    used = [series.facts for candidates in studies.values() for series in candidates]
    columns = [name for name in FACT_COLUMNS if any(getattr(facts, name) for facts in used)]
    uses = Counter(series.labels.series_uid for series in found if series.facts)
    rows = []
    for (patient, study), candidates in studies.items():
        if in_hu := [series for series in candidates if not series.other_units]:
            context.leave_out("its values are not HU", [series.title for series in candidates if series.other_units])
            candidates = in_hu
        candidates.sort(key=lambda series: series.rank)
        kept: list[tuple[str, Found]] = [("", series) for series in (candidates if all_series else candidates[:1])]
        if not (all_series or rules.body_parts) and len({series.view for series in candidates}) > 1:
            kept = _best_of_each_region([(regions_of(one), one) for one in candidates]) or kept
        others = [one.title for one in candidates if all(one is not series for _, series in kept)]
        context.leave_out("another series of its study is preferred", others)
        stand_in = f"{patient}/{study.removeprefix(f'{context.root}/')}"
        for region, series in kept:
            labels = series.labels
            row = {
                "volume": series.path,
                "series": labels.series_uid if labels.series_uid and uses[labels.series_uid] == 1 else series.key,
                "patient": patient,
                "study": study if labels.study_uid else stand_in,
                "accession": labels.accession,
                "date": labels.date,
                "series_description": labels.description,
                "body_part": labels.body_part,
                "region": region,
            }
            rows.append(row | {name: getattr(series.facts, name) for name in columns})
    if any(len(candidates) > 1 for candidates in studies.values()):
        context.notes.append(f"Series are ranked by your rules, then by: {RULE}. The choice is in the series column.")
    if len({row["volume"] for row in rows}) < len(studies):
        context.notes.append("Some folders hold several studies; a separate folder for each scan is faster to read.")
    return rows


def one_per_study(context: ImportContext, rows: pd.DataFrame) -> pd.DataFrame:
    """Of a study's rows for different regions, keep the one that its report describes; with no reports, the first."""
    if "region" not in rows:
        return rows
    unwanted, unsure = [], []
    for _, study in rows[rows["region"] != ""].groupby(list(rows.columns.intersection(["patient", "study", "report"]))):
        if "report" in rows and study["series"].nunique() > 1:
            counts = study["region"].map(_region_words(study["report"].iloc[0]))
            if not counts.max():
                unsure += list(study.index)
                continue
            study = study.loc[counts.sort_values(ascending=False, kind="stable").index]
        unwanted += list(study.index[1:])
    rows = context.drop(rows, rows.index.isin(unwanted), "it shows another body region than its study's chosen series")
    reason = "its study has several body regions, and its report names none; choose with --body-part"
    return context.drop(rows, rows.index.isin(unsure), reason).drop(columns="region").reset_index(drop=True)


def showing(context: ImportContext, files: Sequence[str], rules: SeriesRules) -> list[str]:
    """Those of these scans, which are not DICOM, whose pixels show one of the rules' body parts."""
    kept = []
    for path in context.counting(files):
        try:
            sample = BodySample(stream := open_scan(path))
            deque(sample.taken_from(hu_slices(stream)), maxlen=0)
        except VolumeError as error:
            context.leave_out("it cannot be read, so its body part is not known", [str(error)])
            continue
        if (shown := sample.regions()).keys() & set(rules.body_parts):
            kept.append(path)
        else:
            context.leave_out(f"its body part is {' and '.join(shown) or 'not known'}", [path])
    return kept


def _region_words(report: str) -> Counter[str]:
    """How many of a report's words name anatomy or findings of each body region."""
    hits = Vocabulary.default().index.find(split_words(report[:MAX_REPORT_LENGTH]))["region"]
    return Counter(region for _, _, (region, _) in longest(hits))


def _series_in(path: str) -> dict[str, Series]:
    return {series.key: series for series in sort_export(Path(path)).contents.series}


def _best_of_each_region(candidates: list[tuple[tuple[str, ...], Found]]) -> list[tuple[str, Found]]:
    """Each region, the usual ones first, with the first series that shows it."""
    best: dict[str, Found] = {}
    for name in (*USUAL_REGIONS, *REGIONS):
        for shown, series in candidates:
            if name in shown:
                best.setdefault(name, series)
    if list(best) == ["head"]:  # the report may be of a neck or a limb
        best |= [("other", series) for shown, series in candidates if not shown][:1]
    return list(best.items())


def _readable(context: ImportContext, contents: Contents) -> list[Series]:
    context.leave_out("a damaged DICOM file", map(str, contents.damaged.values()))
    return contents.series


def _zipped(context: ImportContext, archive: Path) -> list[Found]:
    try:
        found = [_piece(context, series)[0] for series in _readable(context, sort_export(archive).contents)]
    except VolumeError as error:
        context.leave_out("a zip file that cannot be read", [str(error)])
        return []
    if not found:
        context.leave_out("a zip file with no DICOM images", [os.path.relpath(archive, context.root)])
    return found


def _across_folders(context: ImportContext, parts: list[Piece]) -> list[Piece]:
    """Pieces from several folders are sorted again, together."""
    if len({Path(files[0]).parent for _, files in parts}) == 1:
        return parts
    paths = sorted({Path(file) for _, files in parts for file in files})
    return [_piece(context, series) for series in sort_files(paths).series]


def _piece(context: ImportContext, series: Series) -> Piece:
    files = sorted({str(frame.pixels.file.on_disk) for frame in series.frames})
    path = os.path.commonpath(files).replace(os.sep, "/")
    flaw = series.flaw or (None if series.may_be_ct else f"{series.labels.modality}, not CT")
    title = f"{os.path.relpath(path, context.root)}: {series}"
    found = Found(series.labels, path, series.key, title, flaw)
    if flaw:
        return found, files
    frame = series.frames[len(series.frames) // 2]
    facts = Facts.of(frame.pixels.file.header(), frame.index)
    view = frame.frame_of_reference, *np.round(view_of(series) / 10).tolist()
    return replace(found, other_units=series.other_units, rank=preference(series), facts=facts, view=view), files
