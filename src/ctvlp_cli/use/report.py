"""`ctvlp report`."""

import math
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, print_json
from ctvlp_cli.options import Model
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Scans, Series, Slope, Spacing, reading


def report(
    model: Model,
    scans: Scans,
    beams: Annotated[int, typer.Option(min=1, help="The width of a beam search.")] = 1,
    temperature: Annotated[float, typer.Option(min=0, help="Above 0, sample each word.")] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For sampling.")] = 0,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Default: the model's own limit.")] = None,
    prompt: Annotated[str | None, typer.Option(help="An instruction in place of the model's own.")] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print each word as it is written.")] = False,
    series: Series = None,
    spacing: Spacing = None,
    orientation: Orientation = None,
    slope: Slope = None,
    intercept: Intercept = None,
    intensity: Intensity = None,
    as_json: JsonFlag = False,
) -> None:
    """Draft a report for each scan."""
    if stream and (as_json or beams > 1):
        raise typer.BadParameter("It cannot go with --json or --beams.", param_hint="--stream")
    if not math.isfinite(temperature) or 0 < temperature < 1e-4:
        raise typer.BadParameter("Give 0, or a finite number from 0.0001 up.", param_hint="--temperature")
    from transformers import TextStreamer, set_seed

    from ctvlp.inference import load_config, load_model
    from ctvlp.tasks.reporting.pipeline import CTReportGenerationPipeline as Pipeline
    from ctvlp.tasks.reporting.predictor import DRAFT_MARK

    load_config(model, Pipeline.model_class)
    options = reading(series, spacing, orientation, slope, intercept, intensity)
    options |= {"num_beams": beams} if beams > 1 else {}
    options |= {"do_sample": True, "temperature": temperature} if temperature else {}
    options |= {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    pipeline = Pipeline(load_model(model), prompt=prompt, **options)
    set_seed(seed)
    if as_json:
        results = zip(scans, pipeline(scans, num_workers=1), strict=True)
        print_json([{"volume": scan, **drafts[0]} for scan, drafts in results])
        return
    for index, scan in enumerate(scans):
        heading = f"\n{scan}" if index else scan
        if stream:
            print(heading, DRAFT_MARK, sep="\n", flush=True)
            pipeline(scan, streamer=TextStreamer(pipeline.tokenizer, skip_prompt=True, skip_special_tokens=True))
        else:
            print(heading, pipeline(scan)[0]["generated_text"], sep="\n", flush=True)
