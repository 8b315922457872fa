"""`ctvlp evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, note, print_table, progress_bar
from ctvlp_cli.options import Manifests


def evaluate(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Folders or repo ids.")],
    data: Manifests,
    out: Annotated[Path, typer.Option(help="A new folder for metrics.json, predictions.csv and report.html.")],
    split: Annotated[str, typer.Option(help="train, validation or test.")] = "test",
    finding: Annotated[list[str] | None, typer.Option(help="A finding column; repeat it. Default: all.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure zero-shot AUROC and retrieval recall."""
    from ctvlp import evaluation

    results = evaluation.evaluate(models, data, out, split=split, findings=finding or None, stages=progress_bar)
    if as_json:
        print((out / "metrics.json").read_text(encoding="utf-8"))
    else:
        show_results(results)
    note(f"Wrote metrics.json, predictions.csv and report.html to {out}.")


def show_results(results: dict[str, dict[str, Any]]) -> None:
    from ctvlp.evaluation.tables import result_notes, result_tables

    for table in result_tables(results):
        print_table(table.columns, table.rows, table.title)
    print("\n".join(result_notes(results)))
