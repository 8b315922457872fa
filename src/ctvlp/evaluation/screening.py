"""Choosing the scans that every model is measured on, and counting those that are left out."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset

from ctvlp.core.progress import Stages
from ctvlp.data.cache.preparation import without_failures
from ctvlp.data.cache.workers import Failure
from ctvlp.errors import ManifestError, warn
from ctvlp.evaluation.cohort import EVERY_SPLIT, FEWEST_PATIENTS, Cohort
from ctvlp.evaluation.entrants import Entrant
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.seen_patients import Record
from ctvlp.inference.engine import as_sentences

_LEFT_OUT = {
    "trained_on_scans": "are of patients that a model was trained on",
    "skipped_scans": "could not be read",
    "unfit_scans": "are unfit for a model",
}
"""Each key under `data` in metrics.json, with the words of its note."""


def screen(cohort: Cohort, models: Sequence[Entrant], stages: Stages, unfinished: Path | None) -> Cohort:
    """The cohort without the rows that any of the models may not be measured on.

    Those are the patients that it was trained on, unless the split asks for them; the scans that are unfit for it,
    unless they are forced; and the scans that cannot be read, which are an error unless they are to be skipped.
    """
    rows, count, options = cohort.with_validation, len(cohort.rows), cohort.options
    table = pd.DataFrame({"left_out": "", "error": "", "is_forced": False}, index=range(len(rows)))
    notes: list[list[str]] = [[] for _ in range(len(rows))]
    for model in models if cohort.split not in ("train", EVERY_SPLIT) else ():
        if model.record:
            patients = model.record.trained_patients(cohort.rows, cohort.all_rows)
            seen = np.flatnonzero(cohort.table["patient"].isin(patients))
            table.loc[seen, ["left_out", "error"]] = "trained_on_scans", f"{model.name} was trained on this patient."
    for model in models:
        indices = np.intersect1d(model.rows_read(cohort), np.flatnonzero(table["left_out"] == "")).tolist()
        for index, result in zip(indices, model.judge(rows.select(indices), options, stages, unfinished), strict=True):
            prefix = f"{model.name}: " * (len(models) > 1)
            notes[index] += [prefix + note for note in result.notes]
            if result.error:
                kind = "unfit_scans" if result.is_unfit else "skipped_scans"
                table.loc[index, ["left_out", "error"]] = kind, prefix + result.error
            elif result.is_unfit:
                table.loc[index, "is_forced"] = True
    evaluated, (is_kept, is_fitted_on) = table[:count], np.split((table["left_out"] == "").to_numpy(), [count])
    if not options.skip_bad_scans and not options.force:
        unreadable = evaluated["error"][evaluated["left_out"] == "skipped_scans"]
        without_failures(cohort.rows, [Failure(row, "", text) for row, text in unreadable.items()], "--skip-bad-scans")

    counts = {kind: int((evaluated["left_out"] == kind).sum()) for kind in _LEFT_OUT}
    summary = [f"{n:,} of {count:,} scans {_LEFT_OUT[kind]}, and are left out." for kind, n in counts.items() if n]
    if not is_kept.any():
        remedy = "Give other scans, --split all to measure on training patients, or --force to score unfit scans."
        cause = f"no scan of the split {cohort.split!r} is left. {' '.join(summary)} The first: {table['error'][0]}"
        raise ManifestError(cause, remedy, source=cohort.source)
    for sentence in summary:
        warn(f"{sentence} left_out.csv gives the reasons." if options.show_patients else sentence)
    if lost := int((~is_fitted_on).sum()):
        summary.append(f"{lost:,} validation scans are unreadable or unfit, and no threshold is fitted on them.")
    notes = [notes[index] for index in np.flatnonzero(is_kept)]
    counts |= {"forced_scans": int(evaluated["is_forced"][is_kept].sum()), "scans_with_notes": sum(map(bool, notes))}
    return replace(
        cohort,
        rows=_kept(cohort.rows, is_kept),
        validation=_kept(cohort.validation, is_fitted_on) if is_fitted_on.any() else None,
        counts=counts,
        screening_notes=summary + _notes_on_doubts(notes, counts["forced_scans"], options.show_patients),
        scan_notes=list(map(as_sentences, notes)),
        left_out=cohort.ids.assign(error=evaluated["error"])[~is_kept],
    )


def _kept(rows: Dataset, is_kept: np.ndarray) -> Dataset:
    return rows if is_kept.all() else rows.select(np.flatnonzero(is_kept))


def note_overlap(predictions: Predictions, record: Record | None, cohort: Cohort) -> None:
    """Count the evaluated patients that a model was trained on, or say why they cannot be counted."""
    seen = len(record.trained_patients(cohort.rows, cohort.all_rows)) if record else 0
    predictions.facts["patients_seen_in_training"] = seen if seen or (record and cohort.names_patients) else None
    if seen:
        predictions.warn(
            f"{predictions.name} was trained on {seen:,} of these {cohort.table['patient'].nunique():,} patients. "
            "Its figures overstate how it does on new patients."
        )
    elif record and (alike := record.patients_among(cohort.rows)):
        predictions.notes.append(
            f"{alike:,} patients have the serial number of one that {predictions.name} was trained on. No scan or "
            "folder is shared with its training, so they count as another cohort's."
        )
    if not seen and not (record and record.is_complete):
        model = f"the model that {predictions.name} started from" if record else predictions.name
        predictions.notes.append(f"The training patients of {model} are not recorded, so an overlap goes unnoticed.")


def _notes_on_doubts(notes: list[list[str]], forced: int, show_patients: bool) -> list[str]:
    """A note that every scan has is about the model, and is given whole. The others may name files."""
    shared = [note for note in notes[0] if all(note in others for others in notes)]
    sentences = shared if len(notes) >= FEWEST_PATIENTS else []
    if forced:
        sentences = [f"{forced:,} scans are unfit for a model, and were scored by --force.", *sentences]
    if noted := sum(any(note not in sentences for note in one) for one in notes):
        sentences.append(f"{noted:,} scans have notes" + (", which predictions.csv gives." if show_patients else "."))
    return sentences
