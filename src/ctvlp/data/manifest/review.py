"""A sample of labelled reports for a person to check, and the precision and recall that follow from their answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.core.validation import require_format
from ctvlp.data.checks.problems import Problems, raise_or_warn
from ctvlp.data.manifest.columns import column_key, require_distinct, spelled_as
from ctvlp.data.manifest.findings import STRAY, finding_values, is_finding, label_words, read_labels
from ctvlp.data.manifest.io import read_manifest, read_sidecar, real_path, require_columns
from ctvlp.data.tables.io import read_table, require_free_table, write_table
from ctvlp.errors import ManifestError, OutputError, did_you_mean, warn
from ctvlp.labellers import LabellerSource, load_labeller
from ctvlp.reports import MAX_REPORT_LENGTH, plain_text

FORMAT_VERSION = 1
LABELS = ("present", "uncertain", "absent", "blank")
_NEEDED = ("finding", "label", "truth", "drawn from")
_DRAWN_FROM = rf"^(\d{{1,9}}) of (\d{{1,9}}) reports labelled ({'|'.join(LABELS)})$"
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_LONGEST_CELL = 32_000
_DRAWS = 20_000


class Stratum(NamedTuple):
    """The reports with one label for one finding: how many there are, were reviewed, and of those have the finding."""

    size: int
    reviewed: int
    present: int


@dataclass(frozen=True)
class Estimate:
    """A share over all the reports, with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ReviewScore:
    """How good one finding's labels are. An estimate is `None` where the reviewed rows cannot give it."""

    reviewed: int
    precision: Estimate | None
    recall: Estimate | None


def write_review_sheet(
    manifest: StrPath,
    out: StrPath,
    *,
    findings: Sequence[str] | None = None,
    per_label: int = 20,
    labeller: LabellerSource = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> pd.DataFrame:
    """Write a random sample of each finding's reports, with an empty column `truth` for a person to fill.

    Args:
        manifest: A table with a `report` column and finding columns, as `label_manifest` writes it.
        out: The sheet: .xlsx, or any other format of a manifest.
        findings: By default those that a labeller wrote, or else all.
        per_label: How many reports to draw for each finding from those labelled present, uncertain, absent and blank.
        labeller: What finds the sentence behind a label, as for `load_labeller`. By default the rules.
        seed: Decides the sample.
        overwrite: Replace `out` if it exists.
        progress: Called with (done, total), in rows.

    Returns:
        The sheet. A report that several rows of the manifest share counts once.

    Example:
        >>> sheet = write_review_sheet("labelled.csv", "review.xlsx", findings=["Emphysema"])
    """
    if per_label < 1 or seed < 0:
        raise ManifestError(f"cannot draw {per_label} reports with the seed {seed}", "Give numbers above 0.")
    if real_path(out) == real_path(manifest):
        raise OutputError("is the manifest itself", "Give the sheet another name.", source=out)
    require_free_table(out, overwrite)
    frame, sidecar = read_manifest(manifest), read_sidecar(manifest)
    require_columns(frame, ["report"], manifest)
    made = sidecar["labeller"] if isinstance(sidecar.get("labeller"), dict) else {}
    findings = findings or [name for name in made if name in frame] or sidecar.get("findings", [])
    names = _finding_columns(frame, [findings] if isinstance(findings, str) else findings, manifest)
    reader = load_labeller(labeller)
    others = {how.get("with") for name, how in made.items() if name in names and isinstance(how, dict)}
    if others := others - {None, reader.description}:
        message = f"was labelled by {others.pop()}, but the sheet's sentences come from {reader.description}."
        warn(f"{message} Name the same labeller with --with.", source=manifest)

    drawn = []
    for name in names:
        reports = pd.DataFrame({"report": frame["report"], "label": label_words(frame[name])}).drop_duplicates()
        reports = reports[reports["report"].str.strip() != ""]
        rng = np.random.default_rng([seed, *name.encode()])
        for word in LABELS:
            stratum = reports.index[reports["label"] == word]
            origin = f"{len(stratum)} of {len(reports)} reports labelled {word}"
            drawn += [(name, word, origin, row) for row in rng.permutation(stratum)[:per_label]]
    rows = []
    for name, word, origin, row in drawn:
        report = frame["report"][row]
        sentence = reader.evidence(report, name) if len(report) <= MAX_REPORT_LENGTH else ""
        rows.append([name, word, "", _cell(sentence), _cell(plain_text(report)), row + 1, origin, FORMAT_VERSION])
        if progress:
            progress(len(rows), len(drawn))
    columns = ["finding", "label", "truth", "sentence", "report", "row", "drawn from", "format"]
    write_table(sheet := pd.DataFrame(rows, columns=columns), out, overwrite)
    return sheet


def score_review_sheet(sheet: StrPath) -> dict[str, ReviewScore]:
    """The precision and recall of the label "present", over all the reports that a sheet was drawn from.

    Args:
        sheet: One from `write_review_sheet`, with `present` or `absent` in its column `truth`. Rows without an
            answer are left out. It may be sorted, and saved in another format.

    Returns:
        A score for each finding.

    Example:
        >>> score_review_sheet("review.xlsx")["Emphysema"].precision
        Estimate(value=0.95, low=0.8, high=0.99)
    """
    rows, scores = _read_sheet(sheet), {}
    if not rows["reviewed"].any():
        remedy = "Write present or absent there, in the rows whose label is right too."
        raise ManifestError("has no answer in its column `truth`", remedy, source=sheet)
    if skipped := int((~rows["reviewed"]).sum()):
        message = f"{skipped} of {len(rows)} rows have no truth and are left out."
        warn(f"{message} Answer where the label is right too, or the scores are too low.", source=sheet)
    for name, sample in rows.groupby("finding", sort=False):
        counts = sample.groupby(["label", "size", "total"], as_index=False)[["reviewed", "present"]].sum()
        deleted = counts["total"].iloc[0] - counts["size"].sum()  # the reports of labels that have no row left
        is_mixed = counts["total"].nunique() > 1 or not counts["label"].is_unique
        if is_mixed or deleted < 0 or (counts["reviewed"] > counts["size"]).any():
            remedy = "Score each sheet by itself, and leave the column `drawn from` as it was written."
            raise ManifestError(f"has rows for {name!r} that are not from one sample", remedy, source=sheet)
        strata = {row.label: Stratum(row.size, row.reviewed, row.present) for row in counts.itertuples()}
        if deleted:
            strata["deleted"] = Stratum(deleted, 0, 0)
        scores[str(name)] = estimate(strata)
        if scores[str(name)].reviewed and not all(stratum.reviewed for stratum in strata.values()):
            warn(f"The recall of {name!r} needs an answer in some rows of each label.", source=sheet)
    return scores


def estimate(strata: Mapping[str, Stratum]) -> ReviewScore:
    """Weight each label's sample by the number of reports that it stands for.

    The intervals are quantiles over draws of how many unreviewed reports have the finding: beta-binomial in each
    stratum, under Jeffreys' prior. They close as the review becomes complete.
    """
    rng, counts = np.random.default_rng(0), {}
    for label, (size, reviewed, present) in sorted(strata.items()):
        if reviewed:
            draws = present + rng.binomial(size - reviewed, rng.beta(present + 0.5, reviewed - present + 0.5, _DRAWS))
            counts[label] = np.array([size * present / reviewed, *draws])  # the estimate itself comes first
    found, everyone = counts.get("present", np.zeros(_DRAWS + 1)), sum(counts.values(), np.zeros(_DRAWS + 1))
    precision = _summary(found / strata["present"].size) if "present" in counts else None
    has_recall = len(counts) == len(strata) and everyone[0]
    recall = _summary((found / everyone.clip(1))[everyone > 0]) if has_recall else None
    return ReviewScore(sum(stratum.reviewed for stratum in strata.values()), precision, recall)


def _summary(shares: np.ndarray) -> Estimate:
    value, (low, high) = shares[0], np.quantile(shares[1:], [0.025, 0.975])
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))


def _finding_columns(frame: pd.DataFrame, names: Sequence[str], source: StrPath) -> list[str]:
    """The columns of these findings; with no `names`, of all that the table has."""
    if lacking := [name for name in names if not spelled_as(name, frame.columns)]:
        remedy = did_you_mean(lacking[0], frame.columns) or "Run `ctvlp label` first."
        raise ManifestError(f"has no column {lacking[0]!r}", remedy, source=source)
    declared, problems = [str(spelled_as(name, frame.columns)) for name in names], Problems(str(source))
    columns = [name for name in read_labels(frame, declared or None, problems) if declared or is_finding(name)]
    raise_or_warn(problems)
    if not columns:
        raise ManifestError("has no finding columns", "Run `ctvlp label` first, or pass --finding.", source=source)
    return columns


def _cell(text: str) -> str:
    """As much of a text as a workbook's cell can hold."""
    text = _CONTROLS.sub(" ", text)
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]} [The rest is in the manifest.]"


def _read_sheet(path: StrPath) -> pd.DataFrame:
    """The columns `finding`, `label`, `reviewed`, `present`, and the `size` of the label's stratum among a `total`."""
    table = read_table(path, expect=_NEEDED)
    require_distinct(table.columns, path)
    cells = {column_key(name): table[name].str.split().str.join(" ") for name in table.columns}
    if lacking := [name for name in _NEEDED if column_key(name) not in cells]:
        remedy = "To write a sheet from a labelled manifest, add --out review.xlsx."
        raise ManifestError(f"is no review sheet: it has no column {lacking[0]!r}", remedy, source=path)
    is_answer = (cells["label"] != "") | (cells["drawnfrom"] != "")  # the rest are the reviewer's notes and sums
    cells = {name: column[is_answer].str.rstrip(".") for name, column in cells.items()}
    if not is_answer.any():
        raise ManifestError("has no rows", "Write the sheet again.", source=path)
    if "format" in cells:
        newest = int(pd.to_numeric(cells["format"], errors="coerce").fillna(1).max())
        require_format(newest, FORMAT_VERSION, path, ManifestError)
    origin = cells["drawnfrom"].str.lower().str.extract(_DRAWN_FROM)
    edited = cells["label"].str.lower() != origin[2]
    truth = finding_values(cells["truth"].replace("(?i)^blank$", "", regex=True))
    finding = cells["finding"].groupby(cells["finding"].map(column_key)).transform("first")
    repeated = pd.DataFrame({"finding": finding, "row": cells.get("row", finding.index)}).duplicated()
    faults = [
        ("drawn from", origin[2].isna(), "Leave that column as it was written."),
        ("finding", finding == "", "Leave that column as it was written."),
        ("label", edited, "Leave the label as it was, and answer under `truth` in each row that you have read."),
        ("truth", truth == STRAY, "Write present or absent, or leave it empty."),
        ("finding", repeated, "The same report is there twice for it. Keep one answer."),
    ]
    for column, wrong, remedy in faults:
        if wrong.any():
            row = finding.index[np.argmax(wrong)]
            cause = f"row {row + 1} beneath the header has {cells[column_key(column)][row][:40]!r} under `{column}`"
            raise ManifestError(cause, remedy, source=path)
    sizes = {"size": origin[0].astype(int), "total": origin[1].astype(int)}
    return pd.DataFrame(
        {"finding": finding, "label": origin[2], **sizes, "reviewed": truth >= 0, "present": truth == 1}
    )
