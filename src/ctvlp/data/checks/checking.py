"""Every problem of a dataset, in one pass, and a contact sheet of what the model will see."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from datasets import Dataset
from PIL import Image, ImageDraw, ImageFont

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.core.progress import Progress
from ctvlp.data.cache.folder import resampled
from ctvlp.data.cache.workers import run_all
from ctvlp.data.checks.problems import Problem, Problems, Severity
from ctvlp.data.dataset.rows import Row, has_organ_mask, name_of, organs_in, organs_of, segmentation_of
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.manifest.columns import MISSING, SPLITS, UNSPLIT, is_prepared, printable
from ctvlp.data.manifest.patients import conflicts, disagreeing, spelled_twice
from ctvlp.data.manifest.sources import Source
from ctvlp.errors import Doubt, InputError, ManifestError, OutputError, recorded_warnings
from ctvlp.volumes import CTVolumeProcessor, Resampled
from ctvlp.volumes.views import central_views

_NO_REPORT = [*MISSING, "none", "not given", "not available", "no report", "something wrong with the data"]
_ONE_CLASS = {1: "always present", 0: "never present", None: "unknown"}  # by prevalence
_SHEET_SCANS, _SHEET_COLUMNS = 24, 3
TILE, CAPTION, GAP = 176, 32, 12


@dataclass
class CheckReport:
    """What `check_studies` found.

    Attributes:
        problems: Each with its `severity`, `kind`, `message` and `items`.
        findings: The finding columns.
        splits: For each split, its counts of rows, studies, patients and classes, and each finding's.
        sheet: The contact sheet's path, if one was written.
    """

    problems: list[Problem]
    findings: list[str] = field(default_factory=list)
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    sheet: str | None = None

    @property
    def errors(self) -> int:
        return sum(found.severity == "error" for found in self.problems)

    def to_dict(self) -> dict[str, Any]:
        counts = {"errors": self.errors, "warnings": len(self.problems) - self.errors}
        return {"format_version": 1, "ok": not self.errors, **counts, **asdict(self)}


class _ScanSummary(NamedTuple):
    spacing: Sequence[float]
    extent: Sequence[float]
    digest: str
    """Of the resampled voxels; "" if they are all one value."""
    doubts: Sequence[Doubt]
    mask_errors: list[str]


def check_studies(
    source: Source | Sequence[Source],
    volume_processor: CTVolumeProcessor | None = None,
    *,
    findings: Sequence[str] | None = None,
    seed: int = 0,
    sheet: StrPath | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> CheckReport:
    """Read the tables and every scan and mask in them, and list what is wrong. The cache is neither read nor filled.

    Args:
        source: As for `load_studies`.
        volume_processor: Gives the grid on which scans are compared and shown.
        findings: As for `load_studies`.
        seed: As for `load_studies`. Training and evaluation take 0, or the sidecar's `split_seed`.
        sheet: A PNG to write, showing some of the scans on that grid, the doubtful ones first.
        overwrite: Replace the sheet if it exists.
        workers: Processes; by default one a core.
        progress: Called with (done, total), in scans.

    Returns:
        The problems, errors first, and each split's counts.

    Example:
        >>> [found.message for found in check_studies("manifest.csv").problems]
        []
    """
    processor = volume_processor or CTVolumeProcessor()
    if sheet is not None:
        if not str(sheet).lower().endswith(".png"):
            raise OutputError("is not a contact sheet's name", "End it in .png.", source=sheet)
        require_free(sheet, overwrite=overwrite)
    try:
        with recorded_warnings() as messages:
            studies = gather_studies(source, findings=findings, seed=seed, require=("volume",), thorough=True)
    except ManifestError as error:
        return CheckReport([Problem("error", "unreadable-table", printable(str(error)))])
    names = [name for name in ("volume", "report", "patient", "study", "split", "class") if name in studies.features]
    frame, rows = studies.table.select(names + studies.findings).to_pandas(), studies.dataset()
    parts = {split: frame[frame["split"] == split] for split in (*SPLITS, UNSPLIT)}
    splits = {split: _counts(part, studies.findings) for split, part in parts.items() if len(part)}
    in_table, in_files = Problems(studies.name), Problems(studies.name)
    in_table += [Problem("warning", "table", printable(message)) for message in messages] + studies.problems
    _check_reports(frame, in_table)
    _check_labels(frame, studies.findings, splits, in_table)

    if scans := _read_files(rows, processor, workers, progress, in_files):
        _check_scans(frame.loc[list(scans)], list(scans.values()), studies.repeated, in_files)
    report = CheckReport(sorted(in_table + in_files, key=lambda found: found.severity), studies.findings, splits)
    if sheet is not None and scans:
        chosen = _for_sheet(frame.loc[list(scans), "volume"], in_files)
        with atomic_path(sheet, overwrite=overwrite) as partial_path:
            _contact_sheet(rows.select(chosen), processor, workers).save(partial_path, "PNG")
        report.sheet = str(sheet)
    return report


def _counts(part: pd.DataFrame, findings: list[str]) -> dict[str, Any]:
    labels = {}
    for name in findings:
        unknown, absent, present = np.bincount(part[name] + 1, minlength=3).tolist()
        prevalence = present / (present + absent) if present + absent else None
        labels[name] = {"present": present, "absent": absent, "unknown": unknown, "prevalence": prevalence}
    classes = part["class"][part["class"] != ""].value_counts().sort_index().to_dict() if "class" in part else {}
    sizes = {"rows": len(part), "studies": part["study"].nunique(), "patients": part["patient"].nunique()}
    return {**sizes, "findings": labels, "classes": classes}


def _check_reports(frame: pd.DataFrame, problems: Problems) -> None:
    start = frame["report"].str.slice(0, 60).str.lower().str.strip(" .-_?")
    empty = start.isin(_NO_REPORT) & (frame["report"].str.len() <= 60)
    if empty.all():
        remedy = "Training a vision-language model needs a 'report' column; scoring findings does not."
        problems.warning("empty-report", "there are no reports", remedy)
    else:
        remedy = "They cannot train a vision-language model: fill them in, or remove the rows."
        problems.warning("empty-report", "some reports are empty or a placeholder", remedy, frame["volume"][empty])
    mixed = frame["study"][disagreeing(frame["study"], frame["report"])].unique()
    remedy = "Rows of one study are never each other's negatives: give different scans different ids."
    problems.warning("study-reports", "a study has several reports", remedy, mixed)


def _check_labels(frame: pd.DataFrame, findings: list[str], splits: dict[str, Any], problems: Problems) -> None:
    twice = [f"{first!r} and {second!r}" for first, second in spelled_twice(frame.get("class", ()))]
    problems.error("class-spelling", "a class is spelled in two ways", "Choose one.", twice)
    one_class, contradicted = [], []
    for name in findings:
        prevalence = {split: counts["findings"][name]["prevalence"] for split, counts in splits.items()}
        if states := [f"{_ONE_CLASS[share]} in {split}" for split, share in prevalence.items() if share in _ONE_CLASS]:
            one_class.append(f"{name} ({', '.join(states)})")
        labels = frame[name].astype(str).mask(frame[name] < 0, "")
        contradicted += [f"{name} in {study}" for study in frame["study"][disagreeing(frame["study"], labels)].unique()]
    remedy = "A finding has no AUROC in such a split. Add cases, or leave the finding out."
    problems.warning("one-class", "some findings lack a class", remedy, one_class)
    remedy = "Correct the labels or the study ids."
    problems.warning("study-labels", "rows of one study disagree on a finding", remedy, contradicted)


def _read_files(
    rows: Dataset, processor: CTVolumeProcessor, workers: int | None, progress: Progress | None, problems: Problems
) -> dict[int, _ScanSummary]:
    """The scans that can be read, by row."""
    scans, found, volumes = {}, [], rows.data["volume"].to_pylist()
    listed = [index for index, volume in enumerate(volumes) if volume]
    outcomes = run_all(partial(_inspect, processor), rows.select(listed), workers, progress)
    for index, outcome in zip(listed, outcomes, strict=True):
        items = (volumes[index],)
        found += [Problem("warning", "doubtful-file", message, items) for message in outcome.warnings]
        if outcome.failure:
            found.append(Problem("error", "bad-scan", outcome.failure.message, items))
            continue
        scans[index] = outcome.value
        found += [Problem("error", "bad-mask", message, items) for message in scans[index].mask_errors]
        for message, severity in scans[index].doubts:
            level: Severity = "error" if severity == "error" else "warning"
            found.append(Problem(level, "doubtful-file", f"{volumes[index]}: {message}", items))
    problems.extend(dict.fromkeys(found))
    return scans


def _inspect(processor: CTVolumeProcessor, row: Row) -> _ScanSummary:
    scan = resampled(row, processor)
    voxels = np.ascontiguousarray(scan.voxels.numpy())
    digest = hashlib.sha256(voxels.data).hexdigest() if voxels.min() < voxels.max() else ""
    mask_errors = [] if is_prepared(row["volume"]) else _read_masks(row, scan)[1]
    return _ScanSummary(scan.source_spacing, scan.source_extent, digest, scan.doubts, mask_errors)


def _read_masks(row: Row, scan: Resampled) -> tuple[list[np.ndarray], list[str]]:
    """The row's segmentation and organs as booleans on the scan's grid, and the error of each that cannot be read."""
    masks, errors = [np.zeros(scan.voxels.shape, bool)], []
    try:
        masks += list(organs_of(row, organs_in(row), scan)) if has_organ_mask(row) else []
    except InputError as error:
        errors.append(str(error))
    try:
        if (labels := segmentation_of(row, scan)) is not None:
            masks[0] = labels > 0
    except InputError as error:
        errors.append(str(error))
    return masks, errors


def _check_scans(frame: pd.DataFrame, scans: list[_ScanSummary], repeated: np.ndarray, problems: Problems) -> None:
    volumes, digests = frame["volume"], pd.Series([scan.digest for scan in scans], index=frame.index, dtype=str)
    remedy = "Check the scan's values, its spacing and the grid."
    problems.error("blank-scan", "the model would see one value throughout", remedy, volumes[digests == ""])

    digests = digests.mask(repeated[frame.index], "")  # a file listed twice has been reported as that
    copies = conflicts(digests, frame["split"], names=volumes)
    problems.error("duplicate-leak", "files in two splits hold the same scan", "Keep one of each.", copies)
    within = digests.mask(disagreeing(digests, frame["split"]), "")
    twins = volumes[within.duplicated(keep=False) & (within != "")].groupby(within, sort=False).agg(" = ".join)
    problems.warning("duplicate", "some files hold the same scan", "Keep one of each.", twins)

    spacing, extent = np.array([scan.spacing for scan in scans]), np.array([scan.extent for scan in scans])
    odd = _odd_spacing(spacing, extent)
    cases = [f"{volume} ({_sizes(steps, '×')} mm)" for volume, steps in zip(volumes[odd], spacing[odd], strict=True)]
    remedy = "If a header is wrong, fill the 'spacing' column."
    problems.warning("odd-spacing", "some spacings are odd for CT, or far from the others", remedy, cases)


def _sizes(millimetres: Sequence[float], times: str = "x") -> str:
    """(depth, height, width) as people write it, with the depth last."""
    return f" {times} ".join(f"{size:.3g}" for size in millimetres[::-1])


def _odd_spacing(spacing: np.ndarray, extent: np.ndarray) -> np.ndarray:
    finest = spacing.min(axis=1)
    unset = np.isclose(spacing, 1).all(axis=1)  # what a converter writes when it does not know
    return (
        (finest < 0.1)
        | (spacing.max(axis=1) > 10.01)
        | (np.abs(np.log(finest / np.median(finest))) > np.log(3))
        | (extent[:, 1:].max(axis=1) > 1000)
        | (extent[:, 0] > 2200)
        | (unset & (unset.mean() < 0.1))
    )


def _for_sheet(volumes: pd.Series, problems: list[Problem]) -> list[int]:
    """Up to half the sheet for doubtful scans; the rest spread evenly over the table."""
    doubtful = {name for found in problems for item in found.items for name in (item, item.rpartition(" (")[0])}
    flagged = volumes.isin(list(doubtful))
    first = volumes.index[flagged][: _SHEET_SCANS // 2].tolist()
    rest = volumes.index.difference(first)
    spread = np.linspace(0, len(rest) - 1, min(len(rest), _SHEET_SCANS - len(first))).round().astype(int)
    return first + rest[spread].tolist()


def _contact_sheet(rows: Dataset, processor: CTVolumeProcessor, workers: int | None) -> Image.Image:
    """Axial, coronal and sagittal views of each row on the processor's grid, in its window, with the masks outlined."""
    panels = [outcome.value for outcome in run_all(partial(_panel, processor), rows, workers) if not outcome.failure]
    width, height = 3 * TILE + GAP, TILE + CAPTION + GAP
    columns = max(1, min(_SHEET_COLUMNS, len(panels)))
    sheet = Image.new("RGB", (columns * width + GAP, -(-len(panels) // columns) * height + GAP), (48, 48, 48))
    for number, panel in enumerate(panels):
        sheet.paste(panel, (GAP + number % columns * width, GAP + number // columns * height))
    return sheet


def _panel(processor: CTVolumeProcessor, row: Row) -> Image.Image:
    scan = resampled(row, processor)
    panel = Image.new("RGB", (3 * TILE, TILE + CAPTION), (24, 24, 24))
    panel.paste(central_views(scan, processor.window, TILE, _read_masks(row, scan)[0]))
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(12)
    name = name_of(row) if len(name_of(row)) <= 72 else f"...{name_of(row)[-69:]}"
    sizes = f"stored at {_sizes(scan.source_spacing)} mm, covering {_sizes(scan.source_extent)} mm"
    draw.text((4, TILE + 1), name, "white", font)
    draw.text((4, TILE + 16), sizes, "silver", font)
    return panel
