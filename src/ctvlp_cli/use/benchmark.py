"""`ctvlp benchmark`."""

from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, note, print_table, progress_bar
from ctvlp_cli.options import BatchSize, Device, DType
from ctvlp_cli.use import evaluate as shared


def benchmark(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="ct-rate, rad-chestct, merlin or bimcv-r.")],
    data: Annotated[Path, typer.Option(help="The manifest from `ctvlp import`.")],
    out: Annotated[Path, typer.Option(help="A new folder for table.csv, table.md, table.tex and the evaluation.")],
    models: shared.Models = None,
    predictions: shared.PredictionFiles = None,
    readout: shared.Readouts = None,
    erase: shared.Erase = 200,
    resamples: shared.Resamples = 1000,
    seed: shared.Seed = 0,
    no_patients: shared.NoPatients = False,
    labeller: shared.Labeller = None,
    metric: shared.ReportMetrics = None,
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a paper's table for a public dataset, with the published rows beside yours. A killed run resumes."""
    from ctvlp import evaluation
    from ctvlp.evaluation.benchmarking import Benchmark

    table = evaluation.benchmark(name, models or [], data, out, stages=progress_bar, **shared.settings_of(context))
    if table.empty:  # another process of the launch has it
        return
    if as_json:
        print(table.to_json(orient="records", indent=2, double_precision=15))
    for part in () if as_json else Benchmark.named(name).laid_out(table):
        print_table(part.columns, part.rows, part.title)
        print(part.note)
    note(f"Wrote table.csv, table.md and table.tex to {out}. Its report.html has the intervals and each finding.")
