"""The named benchmarks: what each fixes, and its table of measured and published rows."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from ctvlp.core.files import StrPath
from ctvlp.core.formatting import format_number
from ctvlp.data.manifest.columns import column_key
from ctvlp.data.manifest.io import read_manifest
from ctvlp.data.tables.io import write_table
from ctvlp.errors import InputError, ManifestError
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.report.tables import Results, Table, lookup, scored_tasks, write_tables

MEASURED = "measured"
_FIXED = ("split", "findings", "prompts", "pools", "default_pools", "force")
_SEED = re.compile(r"(?i)[-_ ]*(?<![a-z])seed[-_ =]?(\d+)")
_LAST_NUMBER = re.compile(r"[-_ ]*\d+(?=(?: \(.+\))?$)")  # as in `t3d-1` and `t3d-1 (linear)`
_DOUBTS = {
    "trained_on_scans": "are left out, since a model was trained on their patients",
    "skipped_scans": "could not be read",
    "forced_scans": "are unfit for a model, and were scored",
    "scans_with_notes": "have notes",
}


@dataclass
class Benchmark:
    """An entry of benchmarks.yaml. A whole test set has from `scans` to `most_scans`."""

    name: str
    cohort: str
    split: str
    scans: int
    findings: list[str]
    protocol: str
    tables: dict[str, dict[str, list[str]]]
    published: list[dict[str, Any]]
    pools: Sequence[int] = ()
    most_scans: int = 0

    @classmethod
    def named(cls, name: str) -> "Benchmark":
        entries = yaml.safe_load(Path(__file__).with_name("benchmarks.yaml").read_text(encoding="utf-8"))
        if name not in entries:
            raise InputError(f"there is no benchmark {name!r}", f"Choose among {', '.join(entries)}.")
        return cls(name, **entries[name])

    @property
    def paths(self) -> dict[str, str]:
        return {column: path for table in self.tables.values() for column, (_, path) in table.items()}

    def options(self, data: StrPath, settings: dict[str, Any]) -> Options:
        """The user's settings with the benchmark's, for those of its findings that the manifest has."""
        if fixed := [key for key in _FIXED if key in settings]:
            raise InputError(f"a benchmark fixes {', '.join(fixed)}", "Leave that out, or use `evaluate`.")
        columns = set(map(column_key, read_manifest(data).columns))
        findings = [finding for finding in self.findings if column_key(finding) in columns]
        if not (findings if self.findings else "report" in columns):
            cause = f"has none of {self.cohort}'s {'findings' if self.findings else 'reports'}"
            raise ManifestError(cause, f"Give the manifest from `ctvlp import {self.name}`.", source=data)
        return Options(self.split, findings, default_pools=self.pools, force=True, **settings)

    def write(self, results: Results, systems: Sequence[Predictions], cohort: Cohort, folder: Path) -> pd.DataFrame:
        """Write table.csv, table.md and table.tex, and return the first."""
        rows: list[dict[str, Any]] = []
        for name, runs in _by_seed(systems).items():
            figures = pd.DataFrame([self._figures(results[run]) for run in runs], dtype=float)
            if figures.isna().all(axis=None):  # such as bare embeddings, whose readouts have rows
                continue
            notes = [note for run in runs for note in self._notes(results[run], cohort)]
            row = {"model": name, "source": MEASURED, "scans": len(cohort.rows), "runs": len(runs)}
            row |= figures.mean(skipna=False).to_dict() | figures.std(skipna=False).add_suffix("_sd").to_dict()
            notes += [f"The mean and SD of {', '.join(runs)}."] if len(runs) > 1 else []
            rows.append(row | {"notes": " ".join(dict.fromkeys(notes))})
        if not rows:
            cause = f"no system gave a figure of the {self.cohort} benchmark"
            raise InputError(cause, "Give scores of its findings or, for retrieval, a model that reads text.")
        for entry in self.published:
            shared = {"source": entry["source"], "scans": entry.get("scans"), "notes": entry.get("notes", "")}
            rows += [{"model": model, **shared, **figures} for model, figures in entry["models"].items()]
        table = pd.DataFrame(rows).astype({"scans": "Int64", "runs": "Int64"})
        spreads = [f"{column}_sd" for column in self.paths if table["runs"].max() > 1]
        table = table.reindex(columns=["model", "source", "scans", *self.paths, "runs", *spreads, "notes"])
        write_table(table, folder / "table.csv")
        write_tables(self.laid_out(table), [], folder / "table")
        return table

    def _figures(self, result: dict[str, Any]) -> dict[str, float | None]:
        task = scored_tasks(result).get(False, "")
        reports = "generation.papers" if lookup(result, ("generation", "papers")) else "generation"
        paths = {name: path.replace("TASK", task).replace("REPORTS", reports) for name, path in self.paths.items()}
        return {name: lookup(result, tuple(path.split("."))) for name, path in paths.items()}

    def _notes(self, result: dict[str, Any], cohort: Cohort) -> list[str]:
        """Why a measured row may not compare with the published ones."""
        data, notes = result["data"], []
        if data["scans"] < self.scans:
            notes.append(f"Only part of the test set: {data['scans']:,} of {self.scans:,} scans.")
        elif data["scans"] > max(self.scans, self.most_scans):
            notes.append(f"Not the test set: {data['scans']:,} scans in place of {self.scans:,}.")
        if data["phantoms"]:
            notes.append("Synthetic phantoms.")
        elif cohort.sidecars[0].get("cohort") != self.cohort:
            notes.append(f"The manifest has no record of being {self.cohort}.")
        if findings := lookup(result, (scored_tasks(result).get(False, ""), "findings")):
            measured = sum(figures["auroc"] is not None for figures in findings.values())
            if measured < len(self.findings):
                notes.append(f"Only {measured} of the {len(self.findings)} findings.")
        if seen := result.get("patients_seen_in_training"):
            notes.append(f"Trained on {seen:,} of these patients.")
        if data["labelled_by_ctvlp"]:
            notes.append("Labels by ctvlp's labeller.")
        notes += [f"{data[key]:,} scans {words}." for key, words in _DOUBTS.items() if data.get(key)]
        if note := cohort.sidecars[0].get("test_set_note"):
            notes.append(str(note))
        return notes

    def laid_out(self, table: pd.DataFrame) -> list[Table]:
        """The parts of `table` that hold a measured figure, for people. Each row's notes are numbered."""
        parts: list[Table] = []
        for title, columns in self.tables.items():
            if table.loc[table["source"] == MEASURED, list(columns)].isna().all(axis=None):
                continue
            shown = table.dropna(subset=list(columns), how="all")
            marks = {note: f" ({number})" for number, note in enumerate(filter(None, shown["notes"].unique()), 1)}
            rows = []
            for _, row in shown.iterrows():
                cells = [_cell(row, column) for column in columns]
                rows.append([row["model"], row["source"] + marks.get(row["notes"], ""), self._scans(row), *cells])
            notes = [] if parts else [self.protocol]
            notes += [f"{mark.strip()} {text}" for text, mark in marks.items()]
            headings = ["Model", "Source", "Scans", *(heading for heading, _ in columns.values())]
            parts.append(Table(f"{self.cohort}: {title}", headings, rows, " ".join(notes)))
        return parts

    def _scans(self, row: pd.Series) -> str:
        if pd.isna(count := row["scans"]):
            return ""
        return f"{count:,} of {self.scans:,}" if count < self.scans else f"{count:,}"


def _cell(row: pd.Series, column: str) -> str:
    return " ± ".join(format_number(value) for value in (row[column], row.get(f"{column}_sd")) if pd.notna(value))


def _by_seed(systems: Sequence[Predictions]) -> dict[str, list[str]]:
    """The systems of each row. A run is known by its folder's records, and anything else by `seed` in its name."""
    groups: dict[Hashable, list[tuple[str, Any]]] = defaultdict(list)
    for system in systems:
        found = _SEED.search(system.name)
        key, seed = system.lineage or (_SEED.sub("", system.name), found and int(found[1]))
        groups[key, system.readout, seed is None and system.name].append((system.name, seed))
    rows: dict[str, list[str]] = {}
    for runs in groups.values():
        names, seeds = map(list, zip(*runs, strict=True))
        if len(runs) == 1 or len(set(seeds)) < len(seeds):  # two with one seed differ in something else
            rows |= {name: [name] for name in names}
            continue
        stems = {(_SEED if _SEED.search(name) else _LAST_NUMBER).sub("", name) for name in names}
        is_free = len(stems) == 1 and stems.isdisjoint(["", *rows, *(system.name for system in systems)])
        rows[stems.pop() if is_free else " + ".join(names)] = names
    return rows
