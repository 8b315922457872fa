"""`ctvlp classify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, print_json, print_table
from ctvlp_cli.options import BatchSize, Device, DType, Model, Workers
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading
from ctvlp_cli.use.batch import Batch, Data, DicomFlag, Inputs, TableOut, public_name, table_outputs

_ZERO_SHOT = "Zero-shot only"


def classify(
    model: Model,
    scans: Inputs = None,
    data: Data = None,
    out: TableOut = None,
    dicom: DicomFlag = False,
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
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    workers: Workers = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Score findings in scans: with the model's trained head if it has one, and zero-shot otherwise."""
    from ctvlp.inference.placement import load_on_device
    from ctvlp.inference.target import scoring_task

    outputs = table_outputs(out, "scores.csv", dicom, overwrite)
    how = reading(series, spacing, orientation, slope, intercept, intensity)
    batch = Batch(scans or (), data or (), how, outputs, "SR" if outputs and outputs.table != out else None)
    options = {"candidate_labels": label, "prompts": prompts, "exclusive": exclusive, "burden": burden}
    given: dict[str, Any] = {name: value for name, value in options.items() if value}
    loaded = load_on_device(model, device, dtype)
    task = scoring_task(loaded.config)
    given |= {"decisions": True} if "decisions" in task.pipeline.options else {}
    pipeline = task.pipeline(loaded, task=task.name, device=loaded.device, **given)
    if outputs:
        batch.run(pipeline, _layout(pipeline.labels(label), burden, public_name(model)), batch_size, workers, as_json)
        return
    results = pipeline(batch.scans, batch_size=batch_size, num_workers=workers or 1, **given, **how)
    names = [row["volume"] for row in batch.rows]
    if as_json:
        print_json([{"volume": scan, "scores": scores} for scan, scores in zip(names, results, strict=True)])
        return
    for scan, scores in zip(names, results, strict=True):
        print(scan, flush=True)
        print_table([key.title() for key in scores[0]], [list(score.values()) for score in scores])


def _layout(labels: list[str], burden: bool, model: str) -> Any:
    from ctvlp.data import scan_of
    from ctvlp.inference.batch.running import Layout
    from ctvlp.volumes.io.dicom.writing import write_dicom_sr

    def scores(result: list[dict[str, Any]]) -> dict[str, float]:
        return {entry["label"]: entry["score"] for entry in result}

    def cells(result: list[dict[str, Any]]) -> dict[str, float]:
        return scores(result) | {f"{entry['label']} burden": entry["burden"] for entry in result if burden}

    def save(result: list[dict[str, Any]], row: Any, path: Path) -> None:
        scan: Any = scan_of(row)
        write_dicom_sr(scan, path, model=model, findings=scores(result), overwrite=True)

    return Layout(columns=[*labels, *(f"{name} burden" for name in labels if burden)], cells=cells, save=save)
