"""The rows that are evaluated, with their truth and their subgroups."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from datasets import Dataset, concatenate_datasets
from numpy.typing import NDArray

from ctvlp.core.files import StrPath
from ctvlp.data import finding_names, other_label_names
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.manifest.columns import (
    ACCESSION_HEADINGS,
    PATH_COLUMNS,
    PATIENT_HEADINGS,
    UNSPLIT,
    class_key,
    column_key,
    require_one_spelling,
    spelled_as,
)
from ctvlp.data.manifest.io import read_sidecar
from ctvlp.data.manifest.patients import without_placeholders
from ctvlp.errors import ManifestError, did_you_mean
from ctvlp.evaluation.metrics.classification import TOLERANCE
from ctvlp.evaluation.metrics.functional import one_hot
from ctvlp.evaluation.options import Options
from ctvlp.reports import descriptive_text

EVERY_SPLIT = "all"
FEWEST_PATIENTS = 5
"""With `show_patients=False`, no group of fewer patients is shown."""
MAX_SUBGROUPS = 50
MAX_BANDS = 8
BLANK, OTHER = "(blank)", "(other)"
_NUMBER = r"(?i)^(?:[<>]=?|[≤≥])? ?(-?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?) ?(?:\+|y|yrs?|years?|mm)?$"  # 1,25 mm; 045Y; 90+
_MEASURES = re.compile(r"(?<![a-z])(age|thickness|weight|height|bmi|size|diameter|mm|ml)(?![a-z])")
_INDIVIDUAL = ("report", "study", *map(column_key, (*PATH_COLUMNS, *PATIENT_HEADINGS, *ACCESSION_HEADINGS)))


@dataclass
class Cohort:
    """`labels` gives for each finding the labels whose highest score stands for it. Usually that is just its name."""

    manifests: Sequence[StrPath]
    sidecars: list[dict[str, Any]]
    options: Options
    labels: dict[str, list[str]]
    other_labels: list[str]
    """Columns of 1s and 0s that are not findings. They are measured separately."""
    classes: list[str]
    by: list[str]
    match: list[str]
    """The columns that a matched pair agrees on, beside the other findings."""
    names_patients: bool
    rows: Dataset
    all_rows: Dataset
    """The rows of every split."""
    validation: Dataset | None
    """The validation split, for fitting thresholds."""
    training: Dataset | None
    """The train split, for fitting readouts, unless it is being evaluated."""

    # `screen` fills in the rest.
    counts: dict[str, int] = field(default_factory=dict)
    """The numbers of scans that were left out or doubted, by their key under `data` in metrics.json."""
    screening_notes: Sequence[str] = ()
    scan_notes: list[str] | None = None
    left_out: pd.DataFrame | None = None

    def __post_init__(self) -> None:
        self.split, self.source = self.options.split, ", ".join(map(str, self.manifests))
        wanted = ("volume", "series", "patient", "study", "accession", "report", "class")
        self.table = pd.DataFrame({name: self.rows[name][:] for name in wanted if name in self.rows.column_names})
        self.ids = self.table.drop(columns=["report", "class"], errors="ignore")
        self.matched = {column: _matched_values(column, self._cells(column)) for column in self.match}
        self.notes = _notes(self)
        self.subgroups = {column: self._subgroups(column) for column in self.by}
        self.pool_sizes = self._pool_sizes()
        if self.options.readouts:
            self.require_training("a model")

    @property
    def findings(self) -> list[str]:
        return [name for name in self.labels if name not in self.other_labels]

    @property
    def scored_labels(self) -> list[str]:
        return list(dict.fromkeys(label for parts in self.labels.values() for label in parts))

    def require_training(self, system: str) -> Dataset:
        if self.training is None or not self.labels:
            cause = f"has no other labelled scans to fit a readout of {system} on"
            remedy = "Give a manifest with finding columns and a train split, and evaluate another split."
            raise ManifestError(cause, remedy, source=self.source)
        return self.training

    @cached_property
    def with_validation(self) -> Dataset:
        """The evaluated rows, and after them the validation rows."""
        return self.rows if self.validation is None else concatenate_datasets([self.rows, self.validation])

    @cached_property
    def reported(self) -> NDArray[np.intp]:
        """The rows whose report describes the scan. A cell with only a history or a signature does not."""
        texts = {report: descriptive_text(report) for report in self.table["report"].unique()}
        return np.flatnonzero(self.table["report"].map(texts).str.strip() != "")

    @cached_property
    def reports(self) -> list[str]:
        return self.table["report"].iloc[self.reported].tolist()

    @cached_property
    def labelled_by_ctvlp(self) -> list[str]:
        """The findings whose truth came from ctvlp's labeller."""
        records = [sidecar["labeller"] for sidecar in self.sidecars if isinstance(sidecar.get("labeller"), dict)]
        written = {column_key(name) for record in records for name in record}
        return [name for name in self.labels if column_key(name) in written]

    def truth(self, names: Sequence[str]) -> NDArray[np.integer]:
        return self._truth[list(names)].to_numpy()[: len(self.rows)]

    def validation_truth(self, name: str) -> NDArray[np.integer]:
        return self._truth[name].to_numpy()[len(self.rows) :]

    def class_truth(self, names: Sequence[str]) -> NDArray[np.integer]:
        numbers = {name: number for number, name in enumerate(names)}
        return one_hot(np.array([numbers.get(str(name), -1) for name in self.table["class"]]), len(names))

    def facts(self) -> dict[str, Any]:
        """What metrics.json holds under `data`."""
        refused = [pair for sidecar in self.sidecars for pair in sidecar.get("refused_scans", {}).items()]
        return {
            "split": self.split,
            "scans": len(self.rows),
            "patients": self.table["patient"].nunique(),
            "phantoms": "source" in self.rows.column_names and "phantom" in self.rows["source"][:],
            "labelled_by_ctvlp": self.labelled_by_ctvlp,
            "unprepared_scans": sum(count for split, count in refused if self.split in (split, EVERY_SPLIT)),
            **self.counts,
        }

    @cached_property
    def _truth(self) -> pd.DataFrame:
        return pd.DataFrame({name: np.array(self.with_validation[name][:], np.int8) for name in self.labels})

    def _cells(self, column: str) -> list[Any]:
        is_label = column in (*finding_names(self.rows), *other_label_names(self.rows))
        return [None if is_label and cell == -1 else cell for cell in self.rows[column][:]]

    def _subgroups(self, column: str) -> dict[str, NDArray[np.bool_]]:
        groups, patients = groups_of(column, self._cells(column)), self.table["patient"]
        fewest = 0 if self.options.show_patients else FEWEST_PATIENTS
        kept = {value: chosen for value, chosen in groups.items() if patients[chosen].nunique() >= fewest}
        if left_out := len(groups) - len(kept):
            self.notes.append(f"Values of {column} left out for having fewer than {fewest} patients: {left_out}.")
        return kept

    def _pool_sizes(self) -> list[int]:
        """Where studies have several scans, the default adds the pool of all studies."""
        studies, asked = self.table["study"].iloc[self.reported].nunique(), self.options.pools
        if asked is None:
            sizes = [size for size in self.options.default_pools if size < studies]
            return [*sizes, studies] if 1 < studies < len(self.reported) else sizes
        if (largest := max(asked, default=0)) > studies:
            cause = f"has {studies} studies with a report in the split {self.split!r}, too few for a pool of {largest}"
            raise ManifestError(cause, "Give a smaller --pool.", source=self.source)
        return sorted(set(asked))


def load_cohort(data: Sequence[StrPath], options: Options, called: Sequence[str] = ()) -> Cohort:
    """`called` are the models' findings, which count as findings whatever their names."""
    source, split = ", ".join(map(str, data)), options.split
    studies = gather_studies(list(data), findings=options.findings, require=("volume",), called=called)
    splits = studies.splits(need_split=split != EVERY_SPLIT)
    if split not in (*splits, EVERY_SPLIT):
        remedy = f"Use --split {' or '.join([*map(str, splits), EVERY_SPLIT])}."
        raise ManifestError(f"has no rows in the split {split!r}", remedy, source=source)
    rows = concatenate_datasets(list(splits.values())) if split == EVERY_SPLIT else splits[split]
    by = [_subgroup_column(rows, name, source, "--by") for name in options.by]
    match = [_subgroup_column(rows, name, source, "--match") for name in options.match]
    sidecars = [read_sidecar(manifest) for manifest in data]
    merged = {column_key(name): parts for one in sidecars for name, parts in one.get("scored_as", {}).items()}
    findings, others = finding_names(rows), [name for name in other_label_names(rows) if name not in by + match]
    labels = {name: list(merged.get(column_key(name), [name])) for name in (*findings, *others)}
    classes = []
    if "class" in rows.column_names and any(name not in (None, "") for name in rows["class"][:]):
        classes = sorted({str(name) for part in splits.values() for name in part["class"][:] if name not in (None, "")})
        require_one_spelling(classes, ManifestError, source)
    other_splits = {name: part for name, part in splits.items() if split not in (name, EVERY_SPLIT)}
    validation, training = other_splits.get("validation") if labels else None, other_splits.get("train")
    others = others if findings else []
    names_patients = not any(problem.kind in ("no-patient", UNSPLIT) for problem in studies.problems)
    parts = {"rows": rows, "all_rows": studies.dataset(), "validation": validation, "training": training}
    return Cohort(data, sidecars, options, labels, others, classes, by, match, names_patients, **parts)


def _notes(cohort: Cohort) -> list[str]:
    facts = cohort.facts()
    part = "All splits" if cohort.split == EVERY_SPLIT else f"The {cohort.split} split"
    notes = [f"{part}: {facts['scans']:,} scans of {facts['patients']:,} patients.", *cohort.screening_notes]
    if refused := facts["unprepared_scans"]:
        notes.append(f"{refused:,} more scans were refused by `ctvlp prepare`, and are missing from these figures.")
    if not cohort.names_patients:
        notes.append("Some rows name no patient, so a person who was also in training can go unnoticed.")
    if cohort.other_labels:
        names = ", ".join(cohort.other_labels)
        notes.append(f"Not known findings, so measured outside the macro: {names}. --finding makes one a finding.")
    elif cohort.labels and not finding_names(cohort.rows):
        notes.append("No column is a known finding, so the macro is over the other columns of 1s and 0s.")
    if facts["phantoms"]:
        notes.append("These are synthetic phantoms with generated reports. The figures say nothing of real patients.")
    if cohort.labelled_by_ctvlp:
        notes.append(
            f"The truth for {', '.join(cohort.labelled_by_ctvlp)} was read from the reports by ctvlp's labeller. "
            "Training reads reports with the same parser, so errors that they share go uncounted."
        )
    elif cohort.labels and any("labeller" in sidecar for sidecar in cohort.sidecars):
        notes.append("The manifest went through `ctvlp label`, so the truth may come from ctvlp's labeller.")
    if any(sidecar.get("cohort") == "RAD-ChestCT" for sidecar in cohort.sidecars):
        notes.append(f"The external RAD-ChestCT protocol, with {len(cohort.labels)} of its 16 findings.")
    for column, values in cohort.matched.items():
        how = f"within {TOLERANCE:.0%}" if values.dtype == float else "equal"
        blank = f" {values.isna().sum():,} scans have no value, and are in no pair." if values.isna().any() else ""
        notes.append(f"Matched pairs agree on the other findings, and are {how} in {column}.{blank}")
    for name, labels in cohort.labels.items():
        if labels != [name]:
            notes.append(f"{name} is scored as the highest of: {', '.join(labels)}.")
    return notes + [str(sidecar["test_set_note"]) for sidecar in cohort.sidecars if sidecar.get("test_set_note")]


def _subgroup_column(rows: Dataset, name: str, source: str, option: str) -> str:
    column = spelled_as(name, rows.column_names)
    if column is None:
        remedy = did_you_mean(name, rows.column_names) or f"It has {', '.join(rows.column_names)}."
        purpose = "to break results down by" if option == "--by" else "to match on"
        raise ManifestError(f"has no column {name!r} {purpose}", remedy, source=source)
    if column_key(column) in _INDIVIDUAL or _names_individuals(rows, column):
        remedy = f"Give {option} a column whose values patients share, such as the scanner or the age."
        raise ManifestError(f"the column {column!r} tells individuals apart, not groups", remedy, source=source)
    return column


def _names_individuals(rows: Dataset, column: str) -> bool:
    """Text with very many values, most of which only one patient has. Numbers fall into bands instead."""
    cells = pd.Series(list(map(str, rows[column][:])))
    patients = pd.Series(rows["patient"][:]).groupby(cells).nunique()
    return len(patients) > MAX_SUBGROUPS and patients.median() == 1 and OTHER in groups_of(column, cells.tolist())


def groups_of(column: str, values: Sequence[object]) -> dict[str, NDArray[np.bool_]]:
    """Which rows each group holds. Numbers come first, in order. None is blank.

    Past `MAX_SUBGROUPS`, the rarest values are one group.
    """
    cells, numbers = _read(values)
    if _is_quantity(column, numbers, cells):
        if numbers.nunique() > MAX_BANDS:
            cells = cells.mask(numbers.notna(), _bands(numbers.dropna()))
        else:
            cells = cells.mask(numbers.notna(), cells.groupby(numbers).transform("first"))
    keys = {cell: class_key(cell) for cell in cells.unique()}
    commonest = {keys[cell]: cell for cell, _ in reversed(Counter(cells).most_common())}
    cells = cells.map({cell: commonest[key] or BLANK for cell, key in keys.items()})
    if len(counts := cells.value_counts()) > MAX_SUBGROUPS:
        cells = cells.where(cells.isin(counts.index[: MAX_SUBGROUPS - 1]), OTHER)
    lowest = numbers.groupby(cells).min().fillna(np.inf)
    order = sorted(lowest.index, key=lambda name: (name in (BLANK, OTHER), lowest[name], name))
    return {name: (cells == name).to_numpy(bool) for name in order}


def _matched_values(column: str, values: Sequence[object]) -> pd.Series:
    """Numbers if the column holds a quantity, or else categories. A blank, or a word among numbers, is missing."""
    cells, numbers = _read(values)
    return numbers if _is_quantity(column, numbers, cells) else cells.map(class_key).where(cells != "")


def _read(values: Sequence[object]) -> tuple[pd.Series, pd.Series]:
    cells = without_placeholders(pd.Series(["" if value is None else str(value) for value in values], dtype=str))
    numbers = cells.str.extract(_NUMBER)[0].str.replace(",", ".").astype(float)
    return cells, numbers.where(np.isfinite(numbers))


def _is_quantity(column: str, numbers: pd.Series, cells: pd.Series) -> bool:
    """A few dozen whole numbers may be codes, as of sites, unless the column's name says otherwise."""
    if numbers.count() <= (cells != "").sum() / 2:
        return False
    is_measure = _MEASURES.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())
    return bool(is_measure or (numbers % 1 > 0).any() or numbers.nunique() > MAX_SUBGROUPS)


def _bands(numbers: pd.Series) -> pd.Series:
    """Bands of one round width. The first and the last are open, so that outliers do not stretch them."""
    from matplotlib.ticker import MaxNLocator

    low, high = numbers.quantile([0.02, 0.98])
    if low == high:
        low, high = numbers.min(), numbers.max()
    ticks = MaxNLocator(MAX_BANDS, steps=[1, 2, 5, 10]).tick_values(low, high)
    edges = [f"{tick + 0:.12g}" for tick in ticks[1:-1]]
    names = [f"under {edges[0]}", *(f"{a} to under {b}" for a, b in pairwise(edges)), f"{edges[-1]} and over"]
    return pd.Series(np.take(names, np.digitize(numbers, list(map(float, edges)))), numbers.index)
