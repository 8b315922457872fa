"""`ctvlp report`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, print_json
from ctvlp_cli.options import BatchSize, Device, DType, Model, Workers
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading
from ctvlp_cli.use.batch import Batch, Data, DicomFlag, Inputs, TableOut, public_name, table_outputs


def report(
    model: Model,
    scans: Inputs = None,
    data: Data = None,
    out: TableOut = None,
    dicom: DicomFlag = False,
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
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    workers: Workers = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Draft a report for each scan."""
    if stream and (as_json or beams > 1 or out):
        raise typer.BadParameter("It cannot go with --json, --beams or --out.", param_hint="--stream")
    if not math.isfinite(temperature) or 0 < temperature < 1e-4:
        raise typer.BadParameter("Give 0, or a finite number from 0.0001 up.", param_hint="--temperature")
    from transformers import TextStreamer, set_seed

    from ctvlp.inference import load_config
    from ctvlp.inference.placement import load_on_device
    from ctvlp.tasks.reporting.pipeline import CTReportGenerationPipeline as Pipeline
    from ctvlp.tasks.reporting.predictor import DRAFT_MARK

    outputs = table_outputs(out, "reports.csv", dicom, overwrite)
    load_config(model, Pipeline.model_class)
    options = reading(series, spacing, orientation, slope, intercept, intensity)
    batch = Batch(scans or (), data or (), dict(options), outputs, "SR" if outputs and outputs.table != out else None)
    options |= {"num_beams": beams} if beams > 1 else {}
    options |= {"do_sample": True, "temperature": temperature} if temperature else {}
    options |= {"max_new_tokens": max_new_tokens} if max_new_tokens else {}
    loaded = load_on_device(model, device, dtype)
    pipeline = Pipeline(loaded, device=loaded.device, prompt=prompt, **options)
    if outputs:
        # A sampled draft is seeded and written alone, so that it does not depend on the scans beside it.
        size = 1 if temperature or loaded.generation_config.do_sample else batch_size
        batch.run(pipeline, _layout(seed, public_name(model)), size, workers, as_json)
        return
    set_seed(seed)
    names = [row["volume"] for row in batch.rows]
    if as_json:
        results = zip(names, pipeline(batch.scans, batch_size=batch_size, num_workers=workers or 1), strict=True)
        print_json([{"volume": scan, **drafts[0]} for scan, drafts in results])
        return
    drafts = pipeline(iter(batch.scans), batch_size=batch_size, num_workers=workers)
    for index, (name, scan) in enumerate(zip(names, batch.scans, strict=True)):
        heading = f"\n{name}" if index else name
        if stream:
            print(heading, DRAFT_MARK, sep="\n", flush=True)
            pipeline(scan, streamer=TextStreamer(pipeline.tokenizer, skip_prompt=True, skip_special_tokens=True))
        else:
            print(heading, next(drafts)[0]["generated_text"], sep="\n", flush=True)


def _layout(seed: int, model: str) -> Any:
    from transformers import set_seed

    from ctvlp.data import scan_of
    from ctvlp.inference.batch.running import Layout
    from ctvlp.volumes.io.dicom.writing import write_dicom_sr

    def save(drafts: list[dict[str, str]], row: Any, path: Path) -> None:
        scan: Any = scan_of(row)
        write_dicom_sr(scan, path, model=model, draft=drafts[0]["generated_text"], overwrite=True)

    return Layout(
        columns=["generated_text"],
        cells=lambda drafts: drafts[0],
        save=save,
        before=lambda: set_seed(seed),
        settings=seed,
    )
