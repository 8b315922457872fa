"""Finding columns for a manifest, read from its reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

import numpy as np
import pandas as pd

from ctvlp.core.files import StrPath, require_free
from ctvlp.core.progress import Progress
from ctvlp.core.validation import validate
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, printable, spelled_as, tidy_name
from ctvlp.data.manifest.findings import label_words
from ctvlp.data.manifest.io import read_manifest, read_sidecar, real_path, require_columns, sidecar_path, write_manifest
from ctvlp.data.tables.io import require_free_table
from ctvlp.errors import ManifestError, OutputError, ReportError, did_you_mean, warn
from ctvlp.labellers import Assertion, Labeller, LabellerSource, RuleLabeller, load_labeller, names_a_finding
from ctvlp.reports import MAX_REPORT_LENGTH, Vocabulary, plain_text

STATUS_COLUMN = "report_status"
_RECOGNISED = "recognised"
_FLAGS = ("empty", "too long", "unrecognised")


@dataclass(frozen=True)
class LabelSummary:
    """What `label_manifest` wrote. Rows count from 1, beneath the header."""

    out: str
    rows: int
    findings: dict[str, dict[str, int]]
    flagged: dict[str, list[int]]
    labeller: str


def label_manifest(
    manifest: StrPath,
    out: StrPath,
    *,
    findings: Sequence[str] | None = None,
    vocabulary: Vocabulary | StrPath | None = None,
    labeller: LabellerSource = None,
    region: str | None = None,
    existing: str = "refuse",
    unmentioned: str = "absent",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> LabelSummary:
    """Write `manifest` to `out` with a column per finding: 1, 0, -1 for a hedge, and blank for an unread report.

    Args:
        manifest: A table with a `report` column.
        out: The table to write. Its sidecar records how each column was made.
        findings: By default the labeller's `default_findings`: CT-RATE's 18 for the rules.
        vocabulary: The words for the rules: a `Vocabulary` or its YAML file.
        labeller: What reads the reports, as for `load_labeller`. By default the rules.
        region: "chest", "abdomen" or "head". It chooses the default findings, and the words for the rules.
        existing: What becomes of labels that are there already: "refuse", "keep" (fill only blank cells) or "replace".
        unmentioned: What a finding is that a report does not mention: "absent" or "unknown".
        overwrite: Replace `out` if it exists.
        progress: Called with (done, total), in reports.

    Returns:
        The counts for each finding, and the rows that could not be labelled.

    Example:
        >>> label_manifest("manifest.csv", "labelled.csv", findings=["Emphysema"]).findings
        {'Emphysema': {'present': 12, 'absent': 85, 'uncertain': 3, 'blank': 0}}
    """
    validate(existing, Literal["refuse", "keep", "replace"], name="existing", error=ManifestError)
    validate(unmentioned, Literal["absent", "unknown"], name="unmentioned", error=ManifestError)
    if vocabulary is not None and labeller not in (None, "rules"):
        raise ReportError("a vocabulary is for the rules alone", "Leave out --vocabulary or --with.")
    require_free_table(out, overwrite)
    frame, sidecar = read_manifest(manifest), read_sidecar(manifest)
    if real_path(out) != real_path(manifest) and real_path(sidecar_path(out)) == real_path(sidecar_path(manifest)):
        raise OutputError(f"would share {sidecar_path(out)} with {manifest}", "Give it another name.", source=out)
    require_free(sidecar_path(out), overwrite=overwrite)
    require_columns(frame, ["report"], manifest)
    reader = load_labeller(labeller) if vocabulary is None else RuleLabeller(vocabulary)
    if region:
        reader = reader.for_region(region)
    names = _column_names(frame, findings or reader.default_findings)
    unknown = [name for name in names if not reader.knows(name)]
    taken = [name for name in names if name in frame.columns and (frame[name].str.strip() != "").any()]
    if taken and existing == "refuse":
        remedy = "Pass --existing keep to fill only their blank cells, or --existing replace."
        raise ManifestError(f"already has labels for {', '.join(taken)}", remedy, source=manifest)

    reader.check(names)
    labels, statuses = _read_reports(frame["report"], names, reader, unmentioned, progress)
    if not (statuses == _RECOGNISED).any():
        remedy = "Check the `report` column and --region. Other languages need another vocabulary or labeller."
        who = reader.description if labeller else "the vocabulary"
        raise ManifestError(f"has no report that {who} recognises", remedy, source=manifest)
    _require_mentioned(unknown, frame["report"], reader, manifest)

    if not isinstance(sidecar.get("labeller"), dict):
        sidecar["labeller"] = {}
    made = {"by": f"ctvlp label {version('ctvlp')}", **reader.provenance, "unmentioned": unmentioned}
    columns, counts = {}, {}
    for name, cells in labels.items():
        if is_kept := existing == "keep" and name in taken:
            cells = cells.where(frame[name].str.strip() == "", frame[name])
        columns[name] = cells if is_kept else pd.to_numeric(cells).astype("Int8")
        words = label_words(cells)
        counts[name] = {word: int((words == word).sum()) for word in ("present", "absent", "uncertain", "blank")}
        sidecar["labeller"][name] = made | {"cells": "those that were blank" if is_kept else "all"}
        if "findings" in sidecar and not spelled_as(name, sidecar["findings"]):
            sidecar["findings"].append(name)
    status_column = _status_column(frame)
    write_manifest(frame.assign(**columns, **{status_column: statuses}), out, sidecar=sidecar, overwrite=overwrite)

    flagged = {flag: (np.flatnonzero(statuses == flag) + 1).tolist() for flag in _FLAGS if flag in statuses}
    for flag, rows in flagged.items():
        first = ", ".join(map(str, rows[:5])) + (", ..." if len(rows) > 5 else "")
        message = f"{len(rows)} of {len(frame)} reports are {flag} and were not labelled (row {first})"
        warn(f"{message}. The column {status_column} marks them.", source=manifest)
    return LabelSummary(str(out), len(frame), counts, flagged, reader.description)


def _column_names(frame: pd.DataFrame, findings: Sequence[str]) -> list[str]:
    """The findings, each spelled as its column is if it has one."""
    names: list[str] = []
    for name in [findings] if isinstance(findings, str) else findings:
        if not isinstance(name, str) or not any(map(str.isalnum, name)) or printable(name) != name:
            raise ReportError(f"{name!r} cannot name a finding", "Give each name in words.")
        if spelled_as(name, (*KNOWN_COLUMNS, STATUS_COLUMN)):
            raise ManifestError(f"{name!r} is a reserved column of a manifest", "Give the finding another name.")
        if not spelled_as(name, names):
            names.append(spelled_as(name, frame.columns) or tidy_name(name))
    if not names:
        raise ReportError("the vocabulary has no findings", "Add some to it, or name them with --finding.")
    return names


def _status_column(frame: pd.DataFrame) -> str:
    """An export's `Report Status` column is kept. One from an earlier labelling is replaced."""
    if not (name := spelled_as(STATUS_COLUMN, frame.columns)):
        return STATUS_COLUMN
    return name if frame[name].isin([_RECOGNISED, *_FLAGS]).all() else f"ctvlp_{STATUS_COLUMN}"


def _require_mentioned(unknown: list[str], reports: pd.Series, labeller: Labeller, manifest: StrPath) -> None:
    """A name that the labeller does not know is matched literally, so a misspelt one would be 0 everywhere."""
    for name in unknown:
        known = [finding for region in ("chest", "abdomen", "head") for finding in Vocabulary.default(region).findings]
        cause = f"{name!r} is not in the vocabulary"
        if not did_you_mean(name.capitalize(), known, 0.92):
            texts = reports[reports.str.len() <= MAX_REPORT_LENGTH].tolist()
            if names_a_finding(labeller.read(texts, [name])).any():
                continue
            cause += ", and no report mentions it in those words"
        hint = did_you_mean(name.capitalize(), known, 0.55) or "Check its spelling."
        raise ManifestError(cause, f"{hint} To add a finding and its terms, pass --vocabulary.", source=manifest)


def _read_reports(
    reports: pd.Series, names: list[str], labeller: Labeller, unmentioned: str, progress: Progress | None
) -> tuple[dict[str, pd.Series], np.ndarray]:
    """Each finding's cells, and each report's status."""
    reports = reports.map(plain_text)
    too_long = reports.str.len() > MAX_REPORT_LENGTH
    assertions = labeller.read(reports.mask(too_long, "").tolist(), names, progress)
    cells = {one: str(one.value) for one in Assertion} | {Assertion.UNREAD: ""}
    cells[Assertion.UNMENTIONED] = "0" if unmentioned == "absent" else ""
    labels = {name: pd.Series(column).map(cells) for name, column in zip(names, assertions.T, strict=True)}
    unread = assertions == Assertion.UNREAD
    if partly := int((unread.any(axis=1) & ~unread.all(axis=1)).sum()):
        warn(f"{partly} of {len(reports)} reports have blanks for findings that they do not cover or assess.")
    return labels, np.select([reports.str.strip() == "", too_long, unread.all(axis=1)], _FLAGS, _RECOGNISED)
