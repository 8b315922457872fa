"""`ctvlp evaluate` and `ctvlp benchmark`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, note, print_table, progress_bar
from ctvlp_cli.options import BatchSize, Device, DType, Manifests

_KEYWORDS = {"finding": "findings", "readout": "readouts", "pool": "pools", "metric": "report_metrics"}


def _of_reports(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Generated reports")


Models = Annotated[list[str] | None, typer.Argument(metavar="MODEL...", help="Folders or repo ids, of any kind.")]
PredictionFiles = Annotated[
    list[Path] | None,
    typer.Option(help="Another system's table of scores or embeddings, VLM3D JSON or CT-CLIP folder; repeat it."),
]
Readouts = Annotated[
    list[str] | None, typer.Option(help="Fit linear, knn or such as 8-shot on the train split's embeddings; repeat it.")
]
Erase = Annotated[int, typer.Option(help="The most scans with masks to erase lesions and organs in.")]
Resamples = Annotated[int, typer.Option(help="Of the bootstrap over patients. 0 gives no intervals.")]
Seed = Annotated[int, typer.Option(help="Of the resamples, the pools, the shots and the pictures.")]
NoPatients = Annotated[bool, typer.Option("--no-patients", help="Write nothing about individual patients.")]
Labeller = Annotated[
    str | None, _of_reports("For clinical F1: a labeller, a vocabulary, a model or a server, as for `label --with`.")
]
ReportMetrics = Annotated[list[str] | None, _of_reports("Adds vlm3d, bertscore, green or ratescore; repeat it.")]


def evaluate(
    context: typer.Context,
    data: Manifests,
    out: Annotated[Path, typer.Option(help="A new folder for metrics.json, predictions.csv and report.html.")],
    models: Models = None,
    split: Annotated[str, typer.Option(help="train, validation, test or all.")] = "test",
    finding: Annotated[list[str] | None, typer.Option(help="A finding column; repeat it. Default: all.")] = None,
    predictions: PredictionFiles = None,
    readout: Readouts = None,
    prompts: Annotated[
        list[str] | None,
        typer.Option(help='Zero-shot wording, "There is {}.|There is no {}."; repeat it to average. Or "ensemble".'),
    ] = None,
    by: Annotated[list[str] | None, typer.Option(help="A column to break the results down by; repeat it.")] = None,
    match: Annotated[
        list[str] | None, typer.Option(help="A column, such as a size, that matched pairs agree on too; repeat it.")
    ] = None,
    erase: Erase = 200,
    pool: Annotated[list[int] | None, typer.Option(help="A pool size for retrieval. Default: 100, 500, 1000.")] = None,
    resamples: Resamples = 1000,
    seed: Seed = 0,
    no_patients: NoPatients = False,
    labeller: Labeller = None,
    bertscore_model: Annotated[str | None, _of_reports("Adds BERTScore, with this text encoder.")] = None,
    metric: ReportMetrics = None,
    skip_bad_scans: Annotated[
        bool, typer.Option("--skip-bad-scans", help="Leave out scans that cannot be read, and say how many.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Score every readable scan, even those that are unfit for a model.")
    ] = False,
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure classification, retrieval, reports and masks, with intervals and baselines. A killed run resumes."""
    from ctvlp import evaluation
    from ctvlp.core.files import contents

    results = evaluation.evaluate(models or [], data, out, stages=progress_bar, **settings_of(context))
    if not results:  # another process of the launch has them
        return
    if as_json:
        print((out / "metrics.json").read_text(encoding="utf-8"))
    else:
        show_results(results)
    note(f"Wrote {', '.join(sorted(path.name for path in contents(out)))} to {out}.")


def settings_of(context: typer.Context) -> dict[str, Any]:
    """A command's options as the keywords of `Options`. Those without a value keep their defaults."""
    from ctvlp.inference.zero_shot import written_prompts

    given = {_KEYWORDS.get(name, name): value for name, value in context.params.items() if value not in (None, (), [])}
    if "prompts" in given:
        given["prompts"] = written_prompts(given["prompts"])
    given["show_patients"] = not given.pop("no_patients")
    return {name: value for name, value in given.items() if name not in ("name", "models", "data", "out", "as_json")}


def show_results(results: dict[str, dict[str, Any]]) -> None:
    from ctvlp.evaluation.report.tables import result_notes, result_tables

    for table in result_tables(results):
        if table.model is None:
            # Without its space an interval stays whole, where a narrow terminal breaks the cell.
            rows = [[cell.replace(", ", ",") if cell.endswith("]") else cell for cell in row] for row in table.rows]
            print_table(table.columns, rows, table.title)
    print("\n".join(result_notes(results)))


def benchmark(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="ct-rate, rad-chestct, merlin or bimcv-r.")],
    data: Annotated[Path, typer.Option(help="The manifest from `ctvlp import`.")],
    out: Annotated[Path, typer.Option(help="A new folder for table.csv, table.md, table.tex and the evaluation.")],
    models: Models = None,
    predictions: PredictionFiles = None,
    readout: Readouts = None,
    erase: Erase = 200,
    resamples: Resamples = 1000,
    seed: Seed = 0,
    no_patients: NoPatients = False,
    labeller: Labeller = None,
    metric: ReportMetrics = None,
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a paper's table for a public dataset, with the published rows beside yours. A killed run resumes."""
    from ctvlp import evaluation
    from ctvlp.evaluation.benchmarking import Benchmark

    table = evaluation.benchmark(name, models or [], data, out, stages=progress_bar, **settings_of(context))
    if table.empty:  # another process of the launch has it
        return
    if as_json:
        print(table.to_json(orient="records", indent=2, double_precision=15))
    for part in () if as_json else Benchmark.named(name).laid_out(table):
        print_table(part.columns, part.rows, part.title)
        print(part.note)
    note(f"Wrote table.csv, table.md and table.tex to {out}. Its report.html has the intervals and each finding.")
