"""Finding columns for a manifest, read from its reports."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

import pandas as pd

from ctvlp.data.columns import KNOWN_COLUMNS, column_key, tidy_name
from ctvlp.data.findings import UNKNOWN, read_findings
from ctvlp.data.manifest import read_manifest, real_path, write_manifest
from ctvlp.data.sidecar import read_sidecar, sidecar_path
from ctvlp.data.tables import require_table_suffix
from ctvlp.errors import InputWarning, ManifestError, OutputError, ReportError
from ctvlp.files import StrPath, require_free
from ctvlp.progress import Progress
from ctvlp.reports import CT_RATE_FINDINGS, Finding, Vocabulary, parse_report

STATUS_COLUMN = "report_status"
_RECOGNISED = "recognised"
_EXISTING = ("refuse", "keep", "replace")
_UNMENTIONED = {"absent": "0", "unknown": ""}


@dataclass(frozen=True)
class LabelSummary:
    """What `label_manifest` wrote. Rows count from 1, beneath the header."""

    out: str
    rows: int
    findings: dict[str, dict[str, int]]
    flagged: dict[str, list[int]]


def label_manifest(
    manifest: StrPath,
    out: StrPath,
    *,
    findings: Sequence[str] | None = None,
    vocabulary: Vocabulary | StrPath | None = None,
    existing: str = "refuse",
    unmentioned: str = "absent",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> LabelSummary:
    """Write `manifest` to `out` with a column per finding: 1, 0, -1 for a hedge, and blank for an unread report.

    `existing` says what becomes of labels that are there already: ``refuse``, ``keep`` (fill only the blank cells) or
    ``replace``. `unmentioned` is ``absent`` or ``unknown``.
    """
    for name, value, choices in (("existing", existing, _EXISTING), ("unmentioned", unmentioned, _UNMENTIONED)):
        if value not in choices:
            raise ManifestError(f"{name} cannot be {value!r}", f"Use {' or '.join(choices)}.")
    require_table_suffix(out)
    require_free(out, overwrite=overwrite)
    if not isinstance(vocabulary, Vocabulary):
        vocabulary = Vocabulary.default() if vocabulary is None else Vocabulary.load(vocabulary)
    frame, sidecar = read_manifest(manifest), read_sidecar(manifest)
    _require_own_sidecar(manifest, out, overwrite)
    if "report" not in frame.columns:
        remedy = f"Name the column that holds the text `report`. Its columns are: {', '.join(frame.columns)}."
        raise ManifestError("has no column `report`", remedy, source=manifest)
    names = _column_names(frame, findings or _default_findings(vocabulary), vocabulary)
    taken = [name for name in names if name in frame.columns and (frame[name].str.strip() != "").any()]
    if taken and existing == "refuse":
        remedy = "Pass --existing keep to fill only their blank cells, or --existing replace."
        raise ManifestError(f"already has labels for {', '.join(taken)}", remedy, source=manifest)

    labels = _read_reports(frame["report"].tolist(), names, vocabulary, _UNMENTIONED[unmentioned], progress)
    statuses = labels[STATUS_COLUMN]
    if not (statuses == _RECOGNISED).any():
        remedy = "Check the `report` column. Reports that are not in English need a vocabulary of their own."
        raise ManifestError("has no report that the vocabulary recognises", remedy, source=manifest)
    kept = taken if existing == "keep" else []
    for name in kept:
        labels[name] = labels[name].where(frame[name].str.strip().to_numpy() == "", frame[name].to_numpy())
    frame = frame.assign(**{name: labels[name].to_numpy() for name in labels.columns})

    sidecar["labeller"] = _provenance(sidecar, names, kept, vocabulary, unmentioned)
    if "findings" in sidecar:
        listed = set(map(column_key, sidecar["findings"]))
        sidecar["findings"] = [*sidecar["findings"], *(name for name in names if column_key(name) not in listed)]
    write_manifest(frame, out, sidecar=sidecar, overwrite=overwrite)
    summary = _summarise(labels, names, out)
    _warn(summary, vocabulary, manifest)
    return summary


def _require_own_sidecar(manifest: StrPath, out: StrPath, overwrite: bool) -> None:
    same_table = real_path(out) == real_path(manifest)
    if not same_table and real_path(sidecar_path(out)) == real_path(sidecar_path(manifest)):
        raise OutputError(f"would share {sidecar_path(out)} with {manifest}", "Give it another name.", source=out)
    require_free(sidecar_path(out), overwrite=overwrite)


def _default_findings(vocabulary: Vocabulary) -> list[str]:
    """CT-RATE's findings, and whichever the user's vocabulary adds."""
    if not all(map(vocabulary.knows, CT_RATE_FINDINGS)):
        return list(vocabulary.findings)
    return [*CT_RATE_FINDINGS, *(name for name in vocabulary.findings if not Vocabulary.default().knows(name))]


def _column_names(frame: pd.DataFrame, findings: Sequence[str], vocabulary: Vocabulary) -> list[str]:
    """The findings, each spelled as its column is if it has one."""
    spelled = {column_key(name): name for name in frame.columns}
    reserved = set(map(column_key, (*KNOWN_COLUMNS, STATUS_COLUMN)))
    names = []
    for name in [findings] if isinstance(findings, str) else findings:
        if column_key(name) in reserved:
            raise ManifestError(f"{name!r} has its own meaning in a manifest", "Give the finding another name.")
        names.append(spelled.setdefault(column_key(name), tidy_name(name)))
    if not names:
        raise ReportError("the vocabulary has no findings", "Add some to it, or name them with --finding.")
    parse_report("", names, vocabulary)  # refuses a bad name now, so that later refusals can only be of a report
    return list(dict.fromkeys(names))


def _read_reports(
    reports: list[str], names: list[str], vocabulary: Vocabulary, unmentioned: str, progress: Progress | None
) -> pd.DataFrame:
    blank = ("",) * len(names)

    @cache  # the reconstructions of a scan share its report
    def row(text: str) -> tuple[str, ...]:
        if not text.strip():
            return *blank, "empty"
        try:
            report = parse_report(text, names, vocabulary, organs=())
        except ReportError:
            return *blank, "too long"
        if not report.recognised:
            return *blank, "unrecognised"
        return *(_cell(report.findings[name], unmentioned) for name in names), _RECOGNISED

    rows = []
    for done, text in enumerate(reports, 1):
        rows.append(row(text))
        if progress:
            progress(done, len(reports))
    return pd.DataFrame(rows, columns=[*names, STATUS_COLUMN], dtype=str)


def _cell(finding: Finding, unmentioned: str) -> str:
    if finding.uncertain:
        return str(UNKNOWN)
    return str(int(finding.present)) if finding.mentioned else unmentioned


def _provenance(
    sidecar: dict[str, Any], names: list[str], kept: list[str], vocabulary: Vocabulary, unmentioned: str
) -> dict[str, Any]:
    """For each column that the parser wrote, now or earlier: how."""
    earlier = sidecar.get("labeller")
    made = {"by": f"ctvlp label {version('ctvlp')}", "vocabulary": vocabulary.fingerprint, "unmentioned": unmentioned}
    return (earlier if isinstance(earlier, dict) else {}) | {
        name: made | {"cells": "those that were blank" if name in kept else "all"} for name in names
    }


def _summarise(labels: pd.DataFrame, names: list[str], out: StrPath) -> LabelSummary:
    counts = {}
    values, _ = read_findings(labels, names, str(out))
    for name in names:
        blank = int((labels[name].str.strip() == "").sum())
        present, absent = int((values[name] == 1).sum()), int((values[name] == 0).sum())
        uncertain = len(labels) - present - absent - blank
        counts[name] = {"present": present, "absent": absent, "uncertain": uncertain, "blank": blank}
    flagged: dict[str, list[int]] = {}
    for row, status in enumerate(labels[STATUS_COLUMN], 1):
        if status != _RECOGNISED:
            flagged.setdefault(status, []).append(row)
    return LabelSummary(str(out), len(labels), counts, flagged)


def _warn(summary: LabelSummary, vocabulary: Vocabulary, manifest: StrPath) -> None:
    for status, rows in summary.flagged.items():
        listed = ", ".join(map(str, rows[:5])) + (", ..." if len(rows) > 5 else "")
        message = f"{len(rows)} of {summary.rows} reports are {status} and were not labelled (row {listed})"
        warnings.warn(f"{manifest}: {message}. The column {STATUS_COLUMN} marks them.", InputWarning, stacklevel=3)
    for name, counts in summary.findings.items():
        if not vocabulary.knows(name) and not counts["present"] + counts["uncertain"]:
            message = f"{name!r} is not in the vocabulary, and no report affirms it in those words"
            warnings.warn(
                f"{message}. Check its spelling, or add its terms to a vocabulary.", InputWarning, stacklevel=3
            )
