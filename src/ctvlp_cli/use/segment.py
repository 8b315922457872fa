"""`ctvlp segment`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, print_json, print_table, progress_bar
from ctvlp_cli.options import BatchSize, Device, DType, Model, Workers
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading
from ctvlp_cli.use.batch import Batch, Data, DicomFlag, Inputs, public_name


def segment(
    model: Model,
    out: Annotated[
        Path, typer.Option(help="One scan's mask: .nii.gz, .nii or .dcm. Or a folder, for many masks and volumes.csv.")
    ],
    scans: Inputs = None,
    data: Data = None,
    dicom: DicomFlag = False,
    overlap: Annotated[
        float | None, typer.Option(help="Of neighbouring windows, from 0 (fastest) to below 1. Default: the model's.")
    ] = None,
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
    """Write each scan's mask on the scan's own grid, and give each label's volume."""
    from ctvlp.core.files import locked
    from ctvlp.inference.batch.outputs import Outputs
    from ctvlp.inference.batch.running import Layout
    from ctvlp.inference.placement import load_on_device
    from ctvlp.tasks.segmentation.pipeline import CTSegmentationPipeline
    from ctvlp.tasks.segmentation.predictor import MASK_SUFFIXES, require_mask_path, save_mask

    def load(**options: Any) -> Any:
        loaded = load_on_device(model, device, dtype)
        pipeline = CTSegmentationPipeline(loaded, device=loaded.device, overlap=overlap, **options)
        pipeline.windows_at_once = batch_size
        return pipeline

    def save(result: dict[str, Any], row: Any, path: Path) -> None:
        save_mask(result["mask"], result["labels"], row, path, model=public_name(model))

    how, paths = reading(series, spacing, orientation, slope, intercept, intensity), scans or []
    is_alone = len(paths) == 1 and not data
    if is_alone and (out.name.lower().endswith(MASK_SUFFIXES) or not (dicom or _may_hold_many(paths[0]))):
        require_mask_path(out, paths[0], overwrite=overwrite)
        if dicom or out.suffix.lower() == ".dcm":
            if out.suffix.lower() != ".dcm":
                raise typer.BadParameter("With --dicom, give a folder or a name that ends in .dcm.", param_hint="--out")
            Batch(paths, (), how, Outputs.one_file(out, overwrite), "SEG")
        with locked(out, is_folder=False):
            result = load(stages=progress_bar)(paths[0], **how)
            save(result, {"volume": paths[0], **how}, out)
        _show(paths[0], result, out, as_json)
        return
    outputs = Outputs.folder(out, overwrite, "volumes.csv", "_seg.dcm" if dicom else "_mask.nii.gz")
    batch = Batch(paths, data or (), how, outputs, "SEG" if dicom else None)
    pipeline = load()
    layout = Layout(
        columns=[f"{name} (mL)" for name in pipeline.segmenter.labels.values()],
        cells=lambda result: {f"{name} (mL)": volume for name, volume in result["volumes_ml"].items()},
        save=save,
    )
    batch.run(pipeline, layout, 1, workers, as_json)


def _may_hold_many(path: str) -> bool:
    return os.path.isdir(path) or path.lower().endswith(".zip")  # noqa: PTH112 (it never raises)


def _show(scan: str, result: dict[str, Any], out: Path, as_json: bool) -> None:
    if as_json:
        print_json({"volume": scan, **result, "mask": str(out)})
    else:
        lines = [(label, name, result["volumes_ml"][name]) for label, name in result["labels"].items()]
        print_table(["Id", "Label", "mL"], lines)
        note(f"Saved the mask to {out}.")
