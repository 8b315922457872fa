"""`ctvlp segment`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import print_json, print_table, progress_bar
from ctvlp_cli.options import Model
from ctvlp_cli.use.batch import Batch, with_batch_options


@with_batch_options
def segment(
    model: Model,
    out: Annotated[
        Path, typer.Option(help="One scan's mask: .nii.gz, .nii or .dcm. Or a folder, for many masks and volumes.csv.")
    ],
    overlap: Annotated[
        float | None, typer.Option(help="Of neighbouring windows, from 0 (fastest) to below 1. Default: the model's.")
    ] = None,
    *,
    batch: Batch,
) -> None:
    """Write each scan's mask on the scan's grid, and give each label's volume."""
    from ctvlp.inference.batch.jobs import segment_job
    from ctvlp.tasks.segmentation.pipeline import CTSegmentationPipeline

    outputs = _outputs(out, batch)
    batch.start(outputs, for_seg=True)
    loaded = batch.load(model)
    pipeline = CTSegmentationPipeline(loaded, device=loaded.device, overlap=overlap)
    pipeline.windows_at_once, labels = batch.batch_size, pipeline.segmenter.labels

    def show_one(lines: list[dict[str, Any]]) -> None:
        (line,) = lines
        volumes = {name: line.pop(f"{name} (mL)") for name in labels.values()}
        if batch.as_json:
            line |= {"volume": batch.rows[0]["volume"], "notes": [line["notes"]] if line["notes"] else []}
            print_json(line | {"mask": None if line["error"] else str(out), "labels": labels, "volumes_ml": volumes})
        elif not line["error"]:
            print_table(["Id", "Label", "mL"], [(label, name, volumes[name]) for label, name in labels.items()])
            print(f"Note: {line['notes']}\n" if line["notes"] else "", end="")

    running: dict[str, Any] = {"workers": batch.workers} if outputs.table else {"stages": progress_bar}
    job = segment_job(model, pipeline, as_seg=outputs.is_dicom, force=batch.force, **running)
    batch.write([job], None if outputs.table else show_one)


def _outputs(out: Path, batch: Batch) -> Any:
    """One file for one scan, or else a folder."""
    from ctvlp.errors import OutputError
    from ctvlp.inference.batch.outputs import Outputs

    paths, is_mask_name = batch.scans or [], out.name.lower().endswith((".nii", ".nii.gz", ".dcm"))
    may_be_many = any(os.path.isdir(path) or path.lower().endswith(".zip") for path in paths)  # noqa: PTH112
    if batch.data or len(paths) != 1 or (not is_mask_name and (batch.dicom or may_be_many)):
        return Outputs(out, batch.overwrite, out / "volumes.csv", "_seg.dcm" if batch.dicom else "_mask.nii.gz")
    if not is_mask_name or out.is_dir() or (batch.dicom and out.suffix.lower() != ".dcm"):
        remedy = "Give a name that ends in .nii.gz, .nii or .dcm; with --dicom, a folder or a .dcm."
        raise OutputError("a mask is saved as one NIfTI or DICOM SEG file", remedy, source=out)
    return Outputs(out, batch.overwrite)
