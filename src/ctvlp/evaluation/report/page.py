"""report.html, with its worst errors and drafts. Names stay text, and it has no script and nothing to fetch."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import PurePath
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ctvlp.data import VolumeCache
from ctvlp.errors import InputError
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.predictions import OTHER_LABELS, Predictions
from ctvlp.evaluation.report import charts
from ctvlp.evaluation.report.tables import PROTOCOLS, TEXT_METRICS, Results, result_notes, result_tables
from ctvlp.volumes import CTVolumeProcessor
from ctvlp.volumes.views import central_views

ERRORS_SHOWN, REPORTS_SHOWN = 6, 8
TILE = 160
WINDOWS = ((-1350, 150), (-160, 240))
"""In HU: lung, and soft tissue."""
_ANY_SCAN = {"depth": 96, "height": TILE, "width": TILE}


def render_report(results: Results, systems: Sequence[Predictions], cohort: Cohort) -> str:
    show_patients = cohort.options.show_patients
    # Everything about individuals comes from these, so `show_patients` has one place to act.
    sections = {"spaces": charts.space_of, "burdens": charts.burden_charts, "errors": worst_errors, "drafts": drafts}
    individuals = {
        section: {system.name: item for system in systems if show_patients and (item := draw(system, cohort))}
        for section, draw in sections.items()
    }
    loader = PackageLoader("ctvlp.evaluation.report", "")
    jinja = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined)
    return jinja.get_template("report.html.j2").render(
        individuals,
        models=list(results),
        tables=result_tables(results),
        notes=result_notes(results),
        overlapping=[name for name, result in results.items() if result.get("patients_seen_in_training")],
        protocols=PROTOCOLS,
        curves=charts.curves(systems, show_patients),
        curve_legend={place: system.name for place, system in enumerate(systems) if system.scored},
        palette=charts.PALETTE,
        metric_names=TEXT_METRICS,
        show_patients=show_patients,
    )


def worst_errors(system: Predictions, cohort: Cohort) -> list[dict[str, Any]]:
    """At most one for each scan."""
    cache, cases = VolumeCache(system.grid or CTVolumeProcessor(_ANY_SCAN)), {}
    for row, title, detail in _errors(system):
        if row not in cases:
            try:
                scan = cache.read(cohort.rows[row])
                strips = [np.asarray(central_views(scan, window, TILE)) for window in WINDOWS]
                image = charts.data_uri(Image.fromarray(np.vstack(strips)))
            except InputError:  # predictions can be scored without their scans
                image = None
            detail += f". Note: {cohort.scan_notes[row]}" if cohort.scan_notes and cohort.scan_notes[row] else ""
            cases[row] = _about(cohort, row) | {"title": title, "detail": detail, "image": image}
        if len(cases) == ERRORS_SHOWN:
            break
    return list(cases.values())


def drafts(system: Predictions, cohort: Cohort) -> list[dict[str, Any]]:
    """Reports at even steps from the worst to the best, so that none is cherry-picked."""
    if system.reports is None:
        return []
    scores = system.report_scores[()].per_pair[["clinical_f1", "rouge_l"]].dropna(subset="rouge_l")
    ranked = scores.sort_values(["clinical_f1", "rouge_l"], kind="stable")
    shown = ranked.iloc[np.unique(np.linspace(0, len(ranked) - 1, REPORTS_SHOWN).round().astype(int))]
    return [
        _about(cohort, cohort.reported[pair])
        | {"report": system.references[pair], "written": system.reports[pair], "scores": values.dropna()}
        for pair, values in shown.iterrows()
    ]


def _errors(system: Predictions) -> Iterator[tuple[int, str, str]]:
    """Misses and false alarms in turn, each by how far into the other class it was ranked. Then the lowest Dice."""
    for scored in (scored for task, scored in system.scored.items() if task != OTHER_LABELS):
        answers = scored.answers()
        found: dict[int, list[tuple[float, int, str, float]]] = {1: [], 0: []}
        for column, name in enumerate(scored.names):
            truth, ranked = scored.truth[:, column], scored.ranked[:, column]
            for label, sign in ((1, -1), (0, 1)):
                others = np.sort(sign * ranked[truth == 1 - label])
                wrong = np.flatnonzero((truth == label) & (answers[:, column] != label))
                depth = np.searchsorted(others, sign * ranked[wrong]) / max(len(others), 1)
                for place in np.lexsort([-sign * ranked[wrong], -depth])[:ERRORS_SHOWN]:
                    found[label].append((-depth[place], int(wrong[place]), name, scored.scores[wrong[place], column]))
        for turn in zip_longest(sorted(found[1]), sorted(found[0])):
            for kind, error in zip(("Missed", "False alarm"), turn, strict=True):
                if error:
                    yield error[1], f"{kind}: {error[2]}", f"Score {error[3]:.3f}"
    if system.masks is not None:
        for line in system.masks[system.masks["dice"] < 1].sort_values("dice", kind="stable").itertuples():
            detail = f"{line.true_ml:.3g} mL true, {line.predicted_ml:.3g} mL found"
            yield int(line.row), f"Dice {line.dice:.2f}: {line.label}", detail


def _about(cohort: Cohort, row: int) -> dict[str, Any]:
    """A scan's `name` and its `report`."""
    line = cohort.table.iloc[row]
    ids = [line["patient"], line.get("accession") and f"accession {line['accession']}", PurePath(line["volume"]).name]
    return {"name": " · ".join(filter(None, ids)), "report": line["report"]}
