"""`ctvlp classify`."""

from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, print_json, print_table
from ctvlp_cli.options import Model
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Scans, Series, Slope, Spacing, reading

_ZERO_SHOT = "Zero-shot only"


def classify(
    model: Model,
    scans: Scans,
    label: Annotated[
        list[str] | None, typer.Option(help="A finding in words; repeat it. Default: the model's.")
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
    series: Series = None,
    spacing: Spacing = None,
    orientation: Orientation = None,
    slope: Slope = None,
    intercept: Intercept = None,
    intensity: Intensity = None,
    as_json: JsonFlag = False,
) -> None:
    """Score findings in scans: with the model's trained head if it has one, and zero-shot otherwise."""
    from ctvlp.inference import load_model
    from ctvlp.inference.target import scoring_task

    options = {"candidate_labels": label, "prompts": prompts, "exclusive": exclusive, "burden": burden}
    given: dict[str, Any] = {name: value for name, value in options.items() if value}
    given |= reading(series, spacing, orientation, slope, intercept, intensity)
    loaded = load_model(model)
    task = scoring_task(loaded.config)
    given |= {"decisions": True} if "decisions" in task.pipeline.options else {}
    results = task.pipeline(loaded, task=task.name)(scans, num_workers=1, **given)
    if as_json:
        print_json([{"volume": scan, "scores": scores} for scan, scores in zip(scans, results, strict=True)])
        return
    for scan, scores in zip(scans, results, strict=True):
        print(scan, flush=True)
        print_table([key.title() for key in scores[0]], [list(score.values()) for score in scores])
