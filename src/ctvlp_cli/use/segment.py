"""`ctvlp segment`."""

from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, print_json, print_table, progress_bar
from ctvlp_cli.options import Model
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading


def segment(
    model: Model,
    scan: Annotated[str, typer.Argument(help="A file or a DICOM folder.")],
    out: Annotated[Path, typer.Option(help="The mask to write: .nii.gz or .nii.")],
    overlap: Annotated[
        float | None, typer.Option(help="Of neighbouring windows, from 0 (fastest) to below 1. Default: the model's.")
    ] = None,
    series: Series = None,
    spacing: Spacing = None,
    orientation: Orientation = None,
    slope: Slope = None,
    intercept: Intercept = None,
    intensity: Intensity = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a scan's mask on the scan's own grid, and print each label's volume."""
    from ctvlp.core.files import locked
    from ctvlp.inference import load_model
    from ctvlp.tasks.segmentation.pipeline import CTSegmentationPipeline
    from ctvlp.tasks.segmentation.predictor import require_mask_path

    require_mask_path(out, scan, overwrite=overwrite)
    with locked(out, is_folder=False):
        pipeline = CTSegmentationPipeline(load_model(model), overlap=overlap, stages=progress_bar)
        result = pipeline(scan, **reading(series, spacing, orientation, slope, intercept, intensity))
        result["mask"].save(out, overwrite=overwrite)
    if as_json:
        print_json({"volume": scan, **result, "mask": str(out)})
    else:
        lines = [(label, name, result["volumes_ml"][name]) for label, name in result["labels"].items()]
        print_table(["Id", "Label", "mL"], lines)
        note(f"Saved the mask to {out}.")
