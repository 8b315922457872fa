"""What `classify`, `report` and `segment` share: files, folders and manifests in; a table or DICOM out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctvlp_cli.console import note, print_json, progress_bar

if TYPE_CHECKING:
    from ctvlp.inference.batch.outputs import Outputs
    from ctvlp.inference.batch.running import Layout

Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SCAN | FOLDER]...", help="Scans, or folders and zip files with any number of them."),
]
Data = Annotated[list[Path] | None, typer.Option("--data", help="A manifest of scans. Repeat it for several.")]
TableOut = Annotated[
    Path | None,
    typer.Option(help="A table with a row for each scan; a killed run resumes. Or one scan's SR: NAME.dcm."),
]
DicomFlag = Annotated[bool, typer.Option("--dicom", help="--out is a folder, and each scan gets a DICOM file there.")]


def table_outputs(out: Path | None, table: str, dicom: bool, overwrite: bool) -> "Outputs | None":
    """Where scores or drafts go. None if they are printed."""
    from ctvlp.inference.batch.outputs import Outputs

    if out is None:
        if dicom:
            raise typer.BadParameter("It needs --out FOLDER.", param_hint="--dicom")
        return None
    if out.suffix.lower() == ".dcm":
        return Outputs.one_file(out, overwrite)
    return Outputs.folder(out, overwrite, table, "_sr.dcm") if dicom else Outputs.one_table(out, overwrite)


def public_name(model: str) -> str:
    """A repo id, or a folder's own name. It is stored in DICOM files, where a path does not belong."""
    return Path(model).resolve().name if Path(model).is_dir() else model


@dataclass
class Batch:
    """A command's scans, and where their results go. What can be refused is refused here, before a model is loaded.

    `dicom` is the kind of file that each scan gets, if any: "SEG" or "SR".
    """

    paths: Sequence[str]
    manifests: Sequence[Path]
    reading: dict[str, Any]
    outputs: "Outputs | None"
    dicom: str | None = None

    def __post_init__(self) -> None:
        from ctvlp.inference.batch.inputs import list_scans
        from ctvlp.volumes import ScanFile

        by_study = bool(self.outputs and self.outputs.table) and "series" not in self.reading
        self.rows = list_scans(
            self.paths, self.manifests, by_study=by_study, with_pictures="spacing" in self.reading, stages=progress_bar
        )
        if not self.outputs:
            return
        ScanFile(self.rows[0]["volume"] or ".", **self.reading)  # a misspelt option is no fault of each scan
        rows = [{**row, **self.reading} for row in self.rows]
        self.rows = self.outputs.without_own(rows, [*self.paths, *self.manifests])
        self.outputs.files(self.rows)
        if self.dicom:
            self._require_some_dicom()

    def _require_some_dicom(self) -> None:
        from ctvlp.errors import VolumeError

        for number, row in enumerate(self.rows, 1):
            try:
                self.check(row)
                return
            except VolumeError:
                if number == len(self.rows):
                    raise

    @property
    def check(self) -> Any:
        return partial(_require_dicom, self.dicom) if self.dicom else None

    @property
    def scans(self) -> list[Any]:
        """The rows, as a pipeline takes them."""
        return [row if len(row) > 1 else row["volume"] for row in self.rows]

    def run(self, pipeline: Any, layout: "Layout", batch_size: int | None, workers: int | None, as_json: bool) -> None:
        """Write the outputs. If a scan failed, exit 2 once the rest are done."""
        from ctvlp.inference.batch.running import run_batch

        assert self.outputs is not None
        layout, table = replace(layout, check=self.check), self.outputs.table
        lines = run_batch(
            pipeline, self.rows, self.outputs, layout, batch_size=batch_size, workers=workers, stages=progress_bar
        )
        failed = sum(bool(line["error"]) for line in lines)
        if as_json:
            print_json(lines)
        if table or not failed:
            note(f"Wrote the results of {len(lines) - failed:,} of {len(lines):,} scans to {self.outputs.path}.")
        if table and failed:
            remedy = "Mend them and add --overwrite: only those are read again."
            note(f"Error: {failed:,} failed; see the `error` column of {table}. {remedy}", style="red")
        if failed:
            raise typer.Exit(2)


def _require_dicom(kind: str, row: Mapping[str, Any]) -> None:
    from ctvlp.data import scan_of
    from ctvlp.volumes.io.dicom.writing import require_source

    scan: Any = scan_of(row)
    require_source(scan, for_seg=kind == "SEG")
