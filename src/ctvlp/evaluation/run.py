"""`evaluate` and `benchmark`: from models and manifests to metrics.json, predictions.csv, report.html and tables."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import pandas as pd

from ctvlp.core.distributed import barrier, is_main_process
from ctvlp.core.files import StrPath, atomic_path, cache_directory, locked, require_free
from ctvlp.core.progress import Stages, progress_bars
from ctvlp.errors import InputError, warn
from ctvlp.evaluation.benchmarking import Benchmark
from ctvlp.evaluation.cohort import Cohort, load_cohort
from ctvlp.evaluation.entrants import Models, entrants_of
from ctvlp.evaluation.evidence import share_erasures
from ctvlp.evaluation.generation import ReportJudge
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.prediction_files import read_predictions, write_predictions
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.readouts import readouts_of
from ctvlp.evaluation.report.page import render_report
from ctvlp.evaluation.report.tables import PROTOCOLS, Results, result_notes, result_tables, write_tables
from ctvlp.evaluation.results import results_of
from ctvlp.evaluation.screening import note_overlap, screen
from ctvlp.inference.journal import digest, discard
from ctvlp.inference.placement import join_processes

FORMAT_VERSION = 1


def evaluate(
    models: Models, data: Sequence[StrPath], out: StrPath, *, stages: Stages = progress_bars, **settings: Any
) -> Results:
    """Measure each model on one split, write the files into `out`, and return the metrics by model.

    Every model is measured on the same scans. Those that are unfit for any of them, and the patients that any was
    trained on, are left out and counted. Under a launcher the processes share the scans out, and the main one alone
    measures and writes. A run that was cut short goes on if it is started again with the same `out`.

    Args:
        models: One, a list, or a dict by name. Each is a folder or repo id of any kind; a loaded model, pipeline or
            (model, processor), which stays on its device; a table of scores or embeddings; or an `Encoder`.
        data: Manifests.
        out: A new or empty folder.
        stages: Opens a progress callback for each stage.
        **settings: The fields of `Options`, such as `split`, `findings`, `by`, `predictions` and `resamples`.

    Returns:
        For each model's name, its part of metrics.json. Empty on every process but the main one.

    Example:
        ```python
        results = evaluate(["ctvlp-demo/model"], ["manifest.csv"], "evaluation", by=["scanner"])
        results["model"]["zero_shot"]["macro"]["auroc"]
        ```
    """
    data = [data] if isinstance(data, str | os.PathLike) else data
    return _run(models, data, out, Options(**settings), stages, None)[0]


def benchmark(
    name: str, models: Models, data: StrPath, out: StrPath, *, stages: Stages = progress_bars, **settings: Any
) -> pd.DataFrame:
    """Measure models under a named protocol, and write `table.csv`, `.md` and `.tex` beside `evaluate`'s files.

    Every readable scan is scored. Runs that differ only in their seed share a row, with their mean and SD.

    Args:
        name: "ct-rate", "rad-chestct", "merlin" or "bimcv-r".
        models: As for `evaluate`.
        data: The manifest from `ctvlp import`.
        out: A new or empty folder.
        stages: Opens a progress callback for each stage.
        **settings: As for `evaluate`, but for those that the benchmark fixes: the split, findings, prompts and pools.

    Returns:
        `table.csv`: a row for each measured system, and then for each published one. Empty on other processes.

    Example:
        ```python
        benchmark("ct-rate", ["ctvlp-demo/model"], "manifest.csv", "benchmark", resamples=0, erase=0)
        ```
    """
    protocol = Benchmark.named(name)
    return _run(models, [data], out, protocol.options(data, settings), stages, protocol)[1]


def _run(
    models: Models, data: Sequence[StrPath], out: StrPath, options: Options, stages: Stages, protocol: Benchmark | None
) -> tuple[Results, pd.DataFrame]:
    device = join_processes(options.device)
    with ExitStack() as held:
        with barrier():
            require_free(out)
            if is_main_process():
                held.enter_context(locked(out))
        with barrier():
            entrants, tables = entrants_of(models, options)
            cohort = load_cohort(data, options, [name for entrant in entrants for name in entrant.findings])
            for entrant in entrants:
                entrant.require_truth(cohort)
            judge = ReportJudge(cohort, stages)
        journals = cache_directory() / "evaluations" / digest(os.path.realpath(out))
        unfinished = journals if options.show_patients else None  # --no-patients must leave no drafts in the cache
        cohort = screen(cohort, entrants, stages, unfinished)
        with barrier():
            files: list[Predictions] = []
            for name, source in tables:
                files += read_predictions(name, source, cohort, [one.name for one in (*entrants, *files)])
        systems = [entrant.predict(cohort, device, stages, unfinished) for entrant in entrants]
        for system, entrant in zip(systems, entrants, strict=True):
            note_overlap(system, entrant.record, cohort)
        if not is_main_process():
            return {}, pd.DataFrame()
        systems = [one for system in systems + files for one in (system, *readouts_of(system, cohort))]
        if len({system.name for system in systems}) < len(systems):
            raise InputError("a system has the name of another's readout", "Rename it.")
        measured = measure_and_write(systems, cohort, out, judge, stages, protocol)
        if unfinished:
            discard(unfinished)
        return measured


def measure_and_write(
    systems: Sequence[Predictions],
    cohort: Cohort,
    out: StrPath,
    judge: ReportJudge,
    stages: Stages,
    protocol: Benchmark | None = None,
) -> tuple[Results, pd.DataFrame]:
    """Measure finished predictions, and write the files into `out`. Returns the metrics and any benchmark's table."""
    for need, names, is_met in (
        ("a zero-shot model", ["prompts"], any(one.kind == "zero-shot" for one in systems)),
        ("retrieval", ["pools"], any(one.texts is not None for one in systems)),
        ("generated reports", ["labeller", "bertscore_model", "report_metrics"], any(one.reports for one in systems)),
    ):
        if not is_met and (given := [name for name in names if getattr(cohort.options, name)]):
            warn(f"Not used: {', '.join(given)}. That is for {need}, which this evaluation lacks.")
    share_erasures(systems)
    for system in systems:
        judge.add_scores(system, systems, cohort)
    with stages("Measuring") as progress:
        results = results_of(systems, cohort, progress)
        report = render_report(results, systems, cohort)
        progress(1, 1)
    metrics = results[systems[0].name] if len(systems) == 1 else {"models": results}
    text = json.dumps({"format_version": FORMAT_VERSION} | metrics, indent=2, allow_nan=False)
    with atomic_path(out, private=cohort.options.show_patients) as folder:
        folder.mkdir()
        (folder / "metrics.json").write_text(text, "utf-8")
        (folder / "report.html").write_text(report, "utf-8", "replace")
        write_tables(result_tables(results), [*result_notes(results), PROTOCOLS], folder / "tables")
        if cohort.options.show_patients:
            write_predictions(systems, cohort, folder)
        return results, protocol.write(results, systems, cohort, folder) if protocol else pd.DataFrame()
