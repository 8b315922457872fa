"""One source's rows made complete: paths, patients, studies, splits and findings."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ctvlp.data.checks.problems import Problem, Problems, quoted_cells
from ctvlp.data.manifest.columns import (
    KNOWN_COLUMNS,
    LABEL_COLUMNS,
    PATIENT_HEADINGS,
    READING_COLUMNS,
    UNSPLIT,
    column_key,
)
from ctvlp.data.manifest.findings import FINDING_CLASSES, is_finding, read_labels
from ctvlp.data.manifest.io import require_columns, splits_as_read, with_absolute_paths
from ctvlp.data.manifest.patients import (
    drawn_splits,
    identities,
    in_one_spelling,
    lacks_patient,
    patient_column,
    patients_of,
    row_numbers,
    seeded_splits,
    stated_splits,
    without_placeholders,
)
from ctvlp.data.manifest.sources import SourceTable
from ctvlp.reports import Vocabulary

logger = logging.getLogger(__name__)

_GROUPED = r"-?[1-9][0-9]?[.,][0-9]{3}"  # such as 1,024, whose separator may mark thousands or decimals
_ROUNDED = r"[0-9][.,][0-9]+[eE]\+[0-9]+"


@dataclass
class ParsedManifest:
    source: SourceTable
    frame: pd.DataFrame
    """Every column that holds no labels, as text."""
    labels: dict[str, np.ndarray]
    findings: list[str]
    """The labels that are findings."""
    named: np.ndarray
    """Whether the table itself names each row's patient."""
    stated: np.ndarray
    """Whether the table itself names each row's study."""
    drawn_as: pd.Series
    """The id that each row's split was drawn from, or "" where the table states the splits."""
    problems: list[Problem]


def read_cohort(
    source: SourceTable,
    findings: Sequence[str] | None,
    seed: int,
    require: Sequence[str],
    *,
    called: Sequence[str] = (),
    vocabulary: Vocabulary | None = None,
    stored_run: bool = False,
) -> ParsedManifest:
    """One source's part of `gather_studies`, which describes the arguments."""
    frame, name, problems = source.frame.copy(deep=False), source.name, Problems(source.name)
    require_columns(frame, require, name)
    headings: Sequence[str] = PATIENT_HEADINGS
    if stored_run:
        headings = ("patient",) if "patient" in frame else ("patient id",)
    if (heading := patient_column(frame, headings)) not in (None, "patient"):
        logger.info("%s: the column %r is taken as the patient", name, heading)

    frame, labels, listed = _label_columns(frame, source, findings, heading, problems)
    called = [*called, *listed, *_called_findings(source)]
    found = [column for column in labels if stored_run or is_finding(column, called, vocabulary)]
    labels = {column: cells for column, cells in labels.items() if column in found or (cells >= 0).any()}
    frame = frame.drop(columns=list(labels))

    ids = identities(frame, headings)
    for column in ("volume", "report", "split"):
        if column not in frame:
            frame[column] = ""
        elif not (stripped := frame[column].str.strip()).equals(frame[column]):  # or reports would be held twice
            frame[column] = stripped
    for column in frame.columns.intersection(["class", *READING_COLUMNS]):
        frame[column] = without_placeholders(frame[column])
    _fix_numbers(frame, problems)
    for column in LABEL_COLUMNS:
        if column in source.sidecar:
            frame[column] = json.dumps(source.sidecar[column], ensure_ascii=False)
    frame = with_absolute_paths(frame, source.folder)
    if "volume" in require:
        blank = row_numbers(frame["volume"] == "")
        problems.error("no-volume", "some rows have no volume", "Fill or remove them.", blank)

    named, stated = ((ids[column] != "").to_numpy(dtype=bool) for column in ("patient", "study"))
    one_scan_per_patient = stored_run or source.sidecar.get("one_scan_per_patient", False)
    written = frame["split"].replace(UNSPLIT, "") if one_scan_per_patient else frame["split"]
    if (written != "").any():
        frame["split"], drawn_as = stated_splits(written), pd.Series("", index=frame.index, dtype=str)
        remedy = "Write train, validation or test in every row, or remove the column for a seeded split."
        problems.error("unknown-split", "some rows name no split", remedy, quoted_cells(written[frame["split"] == ""]))
    else:
        split_seed = source.sidecar.get("split_seed", seed)
        if seed not in (0, split_seed):
            cause = f"the sidecar's split_seed, {split_seed}, decides the split, not the seed {seed}"
            problems.warning("split-seed", cause, "Change it there.")
        logger.info("%s has no split column: patients are split 80/10/10 by seed %d", name, split_seed)
        drawn_as = patients_of(ids)
        splits = seeded_splits(drawn_as, split_seed) if stored_run else splits_as_read(source.frame, seed)
        frame["split"] = drawn_splits(ids, split_seed, one_scan_per_patient) if splits is None else splits
    rounded = ids["patient"][ids["patient"].str.fullmatch(_ROUNDED)].unique()
    cause = "a spreadsheet seems to have rounded patient ids, which can merge patients"
    problems.warning("rounded-id", cause, "Export the column as text.", rounded)
    if not one_scan_per_patient:
        _check_patients(lacks_patient(ids), frame["split"] == UNSPLIT, source, problems, has_scans="volume" in require)
    ids = ids.assign(patient=in_one_spelling(ids["patient"]), study=in_one_spelling(ids["study"]))
    frame["patient"], frame["study"] = patients_of(ids), ids["study"]
    frame["study"] = _studies(frame, ids["scan"])
    return ParsedManifest(source, frame, labels, found, named, stated, drawn_as, problems)


def _label_columns(
    frame: pd.DataFrame, source: SourceTable, findings: Sequence[str] | None, patient: str | None, problems: Problems
) -> tuple[pd.DataFrame, dict[str, np.ndarray], list[str]]:
    """The frame with labels spelled as the user or the sidecar lists them, their values, and the listed findings."""
    if findings is None and "findings" not in source.sidecar:
        return frame, read_labels(frame.drop(columns=patient or []), None, problems), []
    others = source.sidecar.get("other_labels", ()) if findings is None else ()
    listed = [*source.sidecar["findings"], *others] if findings is None else findings
    keyed = {column_key(name): name for name in frame.columns.difference(KNOWN_COLUMNS)[::-1]}
    columns = {name: keyed.get(column_key(name)) for name in listed}
    if findings is None:
        absent = [repr(name) for name in listed if not columns[name]]
        cause = "the sidecar lists findings that have no column"
        problems.error("unknown-finding", cause, "Add or unlist them.", absent)
    renamed = {column: name for name, column in columns.items() if column}
    frame = frame.rename(columns=renamed)
    labels = read_labels(frame, list(renamed.values()), problems)
    return frame, labels, [name for name in labels if name not in others]


def _called_findings(source: SourceTable) -> list[str]:
    """The columns that `ctvlp label` wrote, and those of a dataset that `load_studies` typed as findings."""
    written = source.sidecar.get("labeller")
    typed = [name for name, (_, kind) in source.typed.items() if getattr(kind, "names", None) == FINDING_CLASSES]
    return [*(written if isinstance(written, dict) else ()), *typed]


def _fix_numbers(frame: pd.DataFrame, problems: Problems) -> None:
    """Undo what spreadsheets do to numbers, where only one reading is possible."""
    if "series" in frame:
        frame["series"] = frame["series"].str.replace(r"^([0-9]+)\.0$", r"\1", regex=True)
    for column in frame.columns.intersection(["slope", "intercept"]):
        values = frame[column].str.replace("−", "-", regex=False)
        grouped = values.str.fullmatch(_GROUPED)
        frame[column] = values.where(grouped, values.str.replace(r"^(-?[0-9]+),([0-9]+)$", r"\1.\2", regex=True))
        if column == "intercept":
            cause = "an intercept can be read in two ways"
            remedy = "Write it without a thousands separator, as -1024; or with a fourth decimal, if it is a fraction."
            problems.error("ambiguous-number", cause, remedy, quoted_cells(values[grouped]))
    if "spacing" in frame:
        is_three = frame["spacing"].str.fullmatch("[ ;x×]+".join(["[0-9]+(?:,[0-9]+)?"] * 3))
        frame["spacing"] = frame["spacing"].mask(is_three, frame["spacing"].str.replace(",", ".", regex=False))


def _check_patients(
    unnamed: pd.Series, unsplit: pd.Series, source: SourceTable, problems: Problems, has_scans: bool
) -> None:
    """Without patients no split is drawn, and a stated one cannot be checked."""
    rows = unsplit if unsplit.any() else unnamed
    cause, cases = ("no patients are named", None) if rows.all() else ("some rows name no patient", row_numbers(rows))
    if unsplit.any():
        cause += ", so no split is drawn: one person's scans could fall in both train and test"
        header = ", ".join(repr(name[:40]) for name in source.frame.columns[:20])
        remedy = (
            f"Give each row an id in a column `patient` (the header reads {header})"
            + (", and remove the column `split`" if "split" in source.frame else "")
            + '. If every scan is of another patient, write {"one_scan_per_patient": true} in the sidecar, '
            "the .json file of the manifest's name. To evaluate every row, pass --split all."
        )
        problems.warning(UNSPLIT, cause, remedy, cases)
    elif has_scans:
        remedy = "The stated splits cannot be checked for a person who is in two. Fill in a column `patient`."
        problems.warning("no-patient", cause, remedy, cases)


def _studies(frame: pd.DataFrame, scans: pd.Series) -> pd.Series:
    """Rows of one patient with one report are a study. A row without a report is one by itself."""
    studies = frame["study"]
    if not (blank := studies == "").any():
        return studies
    content = np.where(frame["report"] == "", -1 - pd.factorize(scans)[0], pd.factorize(frame["report"])[0])
    keys = pd.DataFrame({"patient": pd.factorize(frame["patient"])[0], "content": content})
    group = keys.groupby(["patient", "content"], sort=False).ngroup()
    number = group.groupby(keys["patient"]).rank(method="dense").astype(int)
    derived = frame["patient"] + "#" + number.astype(str)
    if not blank.all():  # join a stated study that has the same patient and report
        derived = studies.mask(blank).groupby(group).transform("first").fillna(derived)
    return studies.mask(blank, derived)
