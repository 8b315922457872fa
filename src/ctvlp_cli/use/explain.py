"""`ctvlp explain`."""

from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, note, print_json, print_table, progress_bar
from ctvlp_cli.options import BatchSize, Device, DType, ForceFlag, Model, Reading, with_reading_options


@with_reading_options
def explain(
    model: Model,
    scan: Annotated[str, typer.Argument(help="A file or a DICOM folder.")],
    label: Annotated[list[str], typer.Option(help="A finding in words; repeat it for more.")],
    out: Annotated[Path, typer.Option(help="A new folder for the heat maps and pictures.")],
    prompts: Annotated[
        tuple[str, str] | None, typer.Option(metavar="PRESENT ABSENT", help="Other wording, with {} for the label.")
    ] = None,
    window: Annotated[
        tuple[float, float] | None, typer.Option(metavar="LOW HIGH", help="The picture's HU. Default: the model's.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many gradients to average. Time grows with it.")] = 3,
    force: ForceFlag = False,
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    as_json: JsonFlag = False,
    *,
    reading: Reading,
) -> None:
    """Show where in a scan a finding's score comes from, as a NIfTI heat map and a picture."""
    from ctvlp.inference.explain.explaining import write_explanations
    from ctvlp.inference.explain.heat_maps import Explainer

    explainer = Explainer.from_pretrained(model, steps, device=device, dtype=dtype, batch_size=batch_size)
    results = write_explanations(
        explainer, scan, label, out, prompts=prompts, window=window, force=force, stages=progress_bar, **reading
    )
    if as_json:
        print_json(results)
    else:
        rows = ([one["label"], one["score"], one["peak_voxel"] or "none", one["picture"]] for one in results)
        print_table(["Label", "Score", "Peak voxel", "Picture"], rows)
        for text in dict.fromkeys(text for one in results for text in one["notes"]):
            print(f"Note: {text}")
    note(f"Wrote the heat maps, the pictures and explanation.json to {out}.")
