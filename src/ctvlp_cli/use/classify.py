"""`ctvlp classify`."""

from typing import Annotated, Any

import typer

from ctvlp_cli.console import print_table
from ctvlp_cli.options import Model
from ctvlp_cli.use.batch import Batch, TableOut, with_batch_options

_ZERO_SHOT = "Zero-shot only"


@with_batch_options
def classify(
    model: Model,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL", help="A further model; repeat it. Each study goes to the models that cover it."),
    ] = None,
    out: TableOut = None,
    label: Annotated[
        list[str] | None, typer.Option(help="A finding in words; repeat it. Default: the model's.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The score from which a finding is present. Default: the model's, if it has any."),
    ] = None,
    prompts: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="PRESENT ABSENT", help="Other wording, with {} for the label.", rich_help_panel=_ZERO_SHOT
        ),
    ] = None,
    exclusive: Annotated[
        bool, typer.Option("--exclusive", help="The labels are classes: scores sum to 1.", rich_help_panel=_ZERO_SHOT)
    ] = False,
    burden: Annotated[
        bool, typer.Option("--burden", help="Also score how much of each finding there is.", rich_help_panel=_ZERO_SHOT)
    ] = False,
    *,
    batch: Batch,
) -> None:
    """Score findings in scans: with the model's trained head if it has one, and zero-shot otherwise."""
    from ctvlp.inference.batch.jobs import classify_jobs
    from ctvlp.inference.task import scoring_pipeline

    outputs = batch.table_outputs(out, "scores.csv")
    if also and outputs and not outputs.table:
        raise typer.BadParameter("One SR holds one model's results. Give --dicom and a folder.", param_hint="--out")
    batch.start(outputs, with_model=bool(also))
    pipelines = {name: scoring_pipeline(batch.load(name)) for name in dict.fromkeys([model, *(also or ())])}
    options: dict[str, Any] = {"threshold": threshold, "prompts": prompts, "exclusive": exclusive, "burden": burden}
    jobs = classify_jobs(pipelines, label=label, **options, **batch.running)
    batch.run(jobs, _show_scores, lambda scores: [{"scores": scores or []}])


def _show_scores(scores: list[dict[str, Any]]) -> None:
    keys = [key for key in dict.fromkeys(key for one in scores for key in one) if key != "notes"]
    cells = [[one.get(key, "") for key in keys] for one in scores]
    words = [[("yes" if cell else "no") if isinstance(cell, bool) else cell for cell in row] for row in cells]
    print_table([key.title() for key in keys], words)
