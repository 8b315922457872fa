"""``ctvlp review``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, print_json, print_table, progress_bar
from ctvlp_cli.data.label import AllowRemote, LabellerName, ServedModel, named_labeller


def review(
    table: Annotated[Path, typer.Argument(help="A labelled manifest, with --out; or a sheet that you have filled in.")],
    out: Annotated[Path | None, typer.Option(help="The sheet to write, such as review.xlsx.")] = None,
    finding: Annotated[
        list[str] | None, typer.Option(help="A finding to review; repeat it for more. Default: all.")
    ] = None,
    per_label: Annotated[int, typer.Option(help="Reports to draw for each finding and each of its labels.")] = 20,
    labeller: LabellerName = None,
    model: ServedModel = None,
    allow_remote: AllowRemote = False,
    seed: Annotated[int, typer.Option(help="Decides the sample.")] = 0,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write a sample of labels for you to check, or score the labels by your answers."""
    from ctvlp.data.manifest.review import score_review_sheet, write_review_sheet

    if out is None:
        if finding or labeller:
            raise typer.BadParameter("--finding and --with are for writing a sheet. Add --out, or leave them out.")
        scores = score_review_sheet(table)
        if json:
            print_json({name: asdict(score) for name, score in scores.items()})
        else:
            rows = ([name, one.reviewed, _shown(one.precision), _shown(one.recall)] for name, one in scores.items())
            print_table(["Finding", "Reviewed", "Precision (95%)", "Recall (95%)"], rows)
        return
    with progress_bar("Finding sentences") as progress:
        sheet = write_review_sheet(
            table,
            out,
            findings=finding,
            per_label=per_label,
            labeller=named_labeller(labeller, model, allow_remote),
            seed=seed,
            overwrite=overwrite,
            progress=progress,
        )
    if json:
        print_json({"out": str(out), "rows": len(sheet)})
    note(f"Wrote {len(sheet)} rows to {out}. Write present or absent under `truth`, then run: ctvlp review {out}")


def _shown(estimate: Any) -> str:
    return "–" if estimate is None else f"{estimate.value:.2f} ({estimate.low:.2f}–{estimate.high:.2f})"
