"""`ctvlp calibrate`: thresholds fitted on some patients, measured on others, and saved with a copy of the model."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset, concatenate_datasets
from scipy.stats import binomtest

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.core.formatting import as_text, markdown_table
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import finding_names
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.manifest.columns import column_key
from ctvlp.errors import InputError, ManifestError, ModelError, warn_first
from ctvlp.evaluation.seen_patients import RECORD_FILE, read_record, record_patients
from ctvlp.hub.cards import UNPUBLISHED, card_to_publish
from ctvlp.hub.repos import CARD_FILE, Card
from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.inference.placement import Device, load_on_device
from ctvlp.inference.task import scoring_pipeline
from ctvlp.labellers import load_labeller
from ctvlp.models.losses.phrasings import templates_of
from ctvlp.tasks.pretraining.thresholds import column_truths, fit_threshold, report_truths

MAX_HELD_OUT = 300
"""Patients are added to the test split until a third of all are held out, or this many."""
TABLE_COLUMNS = ("Label", "Threshold", "Sensitivity", "Specificity", "Patients with / without", "Truth")
_RATES = {"sensitivity": ("positives", 1), "specificity": ("negatives", 0)}


@dataclass
class Calibration:
    """What `calibrate` measured. It names no patient and no file.

    Attributes:
        labels: For each label with a threshold: that `threshold`; its `sensitivity` and `specificity` on the held-out
            scans, each with a 95% interval under `NAME_ci`; how many held-out patients are `positives` and `negatives`;
            and whether the `truth` was a column or the reports.
        no_threshold: For each other label, the reason.
        counts: The patients that were fitted on and held out, and the scans that were left out, by cause.
        notes: The method, and its limits on these data, in sentences.
    """

    labels: dict[str, dict[str, Any]]
    no_threshold: dict[str, str]
    counts: dict[str, int]
    notes: list[str]

    def table(self) -> list[list[str]]:
        """`labels` as text, under `TABLE_COLUMNS`."""
        lines = []
        for label, entry in self.labels.items():
            rates = ["{:.2f} ({:.2f}–{:.2f})".format(entry[rate], *entry[f"{rate}_ci"]) for rate in _RATES]
            patients = f"{entry['positives']} / {entry['negatives']}"
            lines.append([label, f"{entry['threshold']:.4g}", *rates, patients, entry["truth"]])
        return lines

    def reasons(self) -> list[str]:
        """`no_threshold`, with a sentence for each distinct reason."""
        return [
            f"No threshold for {', '.join(name for name, why in self.no_threshold.items() if why == reason)}: {reason}."
            for reason in dict.fromkeys(self.no_threshold.values())
        ]


def calibrate(
    model: StrPath,
    data: Sequence[StrPath],
    out: StrPath,
    *,
    sensitivity: float | None = None,
    labels: Sequence[str] | None = None,
    force: bool = False,
    device: Device = None,
    batch_size: int | None = None,
    workers: int | None = None,
    stages: Stages = unwatched,
) -> Calibration:
    """Write a copy of a zero-shot model or a classifier to `out`, with new thresholds in place of any that it had.

    Args:
        model: A folder or a repo id.
        data: Manifests with patients, and with label columns or reports.
        out: A new folder. Nothing is written if no label gets a threshold.
        sensitivity: Choose the highest threshold that reaches this on the fitted scans. By default, the best F1.
        labels: By default the model's, and the finding columns that it learned.
        force: Also use unfit scans, and `labels` that the model did not learn.
        device, batch_size, workers, stages: As for `build_index`.
    """
    if sensitivity is not None and not 0 < sensitivity <= 1:
        raise InputError(f"cannot be {sensitivity}", "Give a fraction, such as 0.9.", source="--sensitivity")
    require_free(out)
    pipeline, source = scoring_pipeline(load_on_device(model, device)), ", ".join(map(str, data))
    if getattr(pipeline.model.config, "exclusive", False):
        raise ModelError("predicts the likeliest of its classes, and needs no thresholds", source=model)
    asked = pipeline.labels(labels or None)
    splits = gather_studies(list(data), findings=None, require=("volume",), called=asked).splits()
    rows = concatenate_datasets(list(splits.values()))
    known, unlearned = (asked, {}) if labels else _add_learned_columns(pipeline, asked, finding_names(rows))
    engine = pipeline.engine(batch_size, workers, candidate_labels=known, force=force)

    record, total = read_record(model), len(rows)
    trained = record.trained_patients(rows) if record else set()
    rows = rows.select([index for index, patient in enumerate(rows["patient"][:]) if patient not in trained])
    if not len(rows):
        raise ManifestError("has only patients that the model was trained on", "Give other scans.", source=source)
    columns = column_truths(rows, known)
    truths = pd.DataFrame(columns | _report_truths(pipeline, rows, [name for name in known if name not in columns]))
    if truths.empty:
        remedy = f"Add a `report` column, or columns of 1 and 0 with names such as {known[0]!r}."
        raise ManifestError("has neither reports nor a column for one of the model's labels", remedy, source=source)
    with stages("Scoring scans") as progress:
        results = engine.gather(rows, progress)
    errors = [result for result in results if result.error]
    counts = {"trained_on_scans": total - len(rows), "unfit_scans": sum(result.is_unfit for result in errors)}
    counts["unreadable_scans"] = len(errors) - counts["unfit_scans"]
    warn_first(f"Left out: {result.error}" for result in errors)
    scored = [index for index, result in enumerate(results) if not result.error]
    if not scored:
        raise ManifestError("has no scan that the model can score", f"The first: {errors[0].error}", source=source)
    scores = pd.DataFrame([{one["label"]: one["score"] for one in results[index].value} for index in scored])
    scores = scores.reindex(columns=known)  # a label of another body region than the scan's has no score
    rows, truths = rows.select(scored), truths.iloc[scored].reset_index(drop=True)
    truths = truths.where(scores.notna(), -1)

    patients, is_test = np.array(rows["patient"][:]), np.array(rows["split"][:]) == "test"
    held_out = held_out_rows(patients, is_test, truths)
    counts |= {"fitted_patients": len(set(patients[~held_out])), "held_out_patients": len(set(patients[held_out]))}
    found = Calibration({}, unlearned, counts, _notes(rows, counts, sensitivity, bool(record and record.is_complete)))
    for label in known:
        entry: dict[str, Any] | str = "the manifest has neither its column nor reports"
        if label in truths:
            entry = _fit_and_measure(scores[label].values, truths[label].values, patients, held_out, sensitivity)
        if isinstance(entry, str):
            found.no_threshold[label] = entry
        else:
            found.labels[label] = entry | {"truth": "column" if label in columns else "reports"}
    if not found.labels:
        remedy = " ".join([*found.reasons(), found.notes[1]])
        raise ManifestError("gives no label a threshold, so no model was written", remedy, source=source)
    _save(pipeline, model, out, found, rows.select(np.flatnonzero(is_test & ~held_out)))
    return found


def _add_learned_columns(
    pipeline: ScanPipeline, labels: list[str], columns: list[str]
) -> tuple[list[str], dict[str, str]]:
    """`labels` and the finding columns that the model learned; and the other columns, each with that reason."""
    labels, unlearned, keys = list(labels), {}, set(map(column_key, labels))
    for name in (name for name in columns if column_key(name) not in keys):
        try:
            pipeline.resolve_options({"candidate_labels": [name]}, force=False)
            labels.append(name)
        except InputError:
            unlearned[name] = "the model did not learn it"
    return labels, unlearned


def _report_truths(pipeline: ScanPipeline, rows: Dataset, labels: list[str]) -> dict[str, np.ndarray]:
    """The truth in the reports, if there are any. A classifier has no labeller, and uses the default one."""
    if not labels or not any(rows["report"][:]):
        return {}
    labeller, regions = getattr(pipeline.processor, "labeller", None), pipeline.model.regions
    labeller = labeller or (load_labeller().for_region(regions[0]) if len(regions) == 1 else load_labeller())
    return report_truths(rows, labels, labeller, getattr(pipeline.processor.settings, "unmentioned_is_absent", True))


def held_out_rows(patients: np.ndarray, is_test: np.ndarray, truths: pd.DataFrame) -> np.ndarray:
    """Whether each row is for measuring: the test split, and other patients up to a third of all.

    A manifest that is nothing but a test split is divided like one without splits.
    """
    has = (truths == 1).groupby(patients).any()
    chosen = set() if is_test.all() else set(patients[is_test])
    others = has.drop(index=list(chosen)).sample(frac=1, random_state=0)
    # Even steps through the patients, sorted by their rarest findings, give both parts a share of each finding.
    others = others.sort_values(list(has.sum().sort_values(kind="stable").index), ascending=False, kind="stable")
    count = max(min(len(has) // 3, MAX_HELD_OUT) - len(chosen), 0)
    chosen.update(others.index[(2 * np.arange(count) + 1) * len(others) // max(2 * count, 1)])
    return np.isin(patients, list(chosen))


def _fit_and_measure(
    scores: np.ndarray, truth: np.ndarray, patients: np.ndarray, held_out: np.ndarray, sensitivity: float | None
) -> dict[str, Any] | str:
    """One label's entry in `Calibration.labels`, or the reason why it has none."""
    threshold = fit_threshold(scores[~held_out], truth[~held_out], patients[~held_out], sensitivity)
    if isinstance(threshold, str):
        return threshold
    entry: dict[str, Any] = {"threshold": threshold}
    for rate, (cases, value) in _RATES.items():
        chosen = held_out & (truth == value)
        if not chosen.any():
            return "too few cases (no held-out patient has it, or none lacks it)"
        # One patient's scans are alike, so the interval is as wide as for one scan from each.
        share, count = float(((scores[chosen] >= threshold) == value).mean()), len(set(patients[chosen]))
        interval = binomtest(round(share * count), count).proportion_ci(method="wilson")
        entry |= {rate: share, f"{rate}_ci": [float(interval.low), float(interval.high)], cases: count}
    return entry


def _notes(rows: Dataset, counts: dict[str, int], sensitivity: float | None, has_record: bool) -> list[str]:
    aim = "the best F1" if sensitivity is None else f"a sensitivity of {sensitivity:g}"
    notes = [
        f"The thresholds were fitted for {aim} on {counts['fitted_patients']:,} patients. Sensitivity and specificity, "
        f"with 95% intervals, are from {counts['held_out_patients']:,} other patients.",
        f"Scans left out: {counts['unfit_scans']:,} unfit for the model, {counts['unreadable_scans']:,} unreadable, "
        f"and {counts['trained_on_scans']:,} of patients that it was trained on.",
    ]
    if not has_record:
        notes.append("The model has no full record of its training patients, so some may be among these.")
    if "source" in rows.column_names and "phantom" in rows["source"][:]:
        notes.append("The scans are synthetic phantoms. The figures say nothing of real patients.")
    return notes


def _save(pipeline: ScanPipeline, source: StrPath, out: StrPath, found: Calibration, fitted_test_rows: Dataset) -> None:
    config, processor = pipeline.model.config, pipeline.processor
    config.thresholds = {label: one["threshold"] for label, one in found.labels.items()}
    if hasattr(config, "threshold_prompts"):
        config.threshold_prompts = templates_of(processor.settings.prompts)
    card = card_to_publish(source, config, processor, UNPUBLISHED, [])
    table, reasons = markdown_table(TABLE_COLUMNS, found.table()), list(map(as_text, found.reasons()))
    section = "\n\n".join(["## Thresholds", "`ctvlp calibrate`: " + " ".join(found.notes), table, *reasons])
    text = re.sub(r"(?ms)^## Thresholds$.*?(?=^## |\Z)", "", card.text).rstrip()
    with atomic_path(out) as folder:
        pipeline.save_pretrained(folder)
        (folder / CARD_FILE).write_text(str(Card(card.metadata, f"{text}\n\n{section}")), encoding="utf-8")
        if len(fitted_test_rows):  # so that `evaluate` does not measure the thresholds on them
            record_patients(folder, fitted_test_rows, start=source)
        elif (Path(source) / RECORD_FILE).is_file():
            shutil.copy(Path(source) / RECORD_FILE, folder)
