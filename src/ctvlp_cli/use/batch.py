"""What `classify`, `report` and `segment` share: files, folders and manifests in; a table, DICOM or text out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, as_one_line, note, print_json, progress_bar
from ctvlp_cli.options import (
    BatchSize,
    Command,
    Device,
    DType,
    ForceFlag,
    Reading,
    Workers,
    option_group,
    with_reading_options,
)

if TYPE_CHECKING:
    from ctvlp.inference.batch.outputs import Outputs
    from ctvlp.inference.batch.table import Job, Line

Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="SCAN | FOLDER", help="Scans, or folders and zip files with any number of them."),
]
Data = Annotated[list[Path] | None, typer.Option("--data", help="A manifest of scans. Repeat it for several.")]
TableOut = Annotated[
    Path | None,
    typer.Option(help="A table with a row for each scan; a killed run resumes. Or one scan's SR: NAME.dcm."),
]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column of --data into the results. Repeat it.")
]
DicomFlag = Annotated[bool, typer.Option("--dicom", help="--out is a folder, and each scan gets a DICOM file there.")]


@dataclass(kw_only=True)
class Batch:
    """The options that the three commands share. Call `start` before a model is loaded, and then `run`."""

    scans: Inputs = None
    data: Data = None
    keep: Keep = None
    dicom: DicomFlag = False
    force: ForceFlag = False
    device: Device = None
    dtype: DType = None
    batch_size: BatchSize = None
    workers: Workers = None
    overwrite: OverwriteFlag = False
    as_json: JsonFlag = False
    reading: Reading

    @property
    def running(self) -> dict[str, Any]:
        """The keywords of a job's engine."""
        return {"force": self.force, "batch_size": self.batch_size, "workers": self.workers}

    def load(self, model: str) -> Any:
        from ctvlp.inference.placement import load_on_device

        return load_on_device(model, self.device, self.dtype)

    def start(self, outputs: "Outputs | None", *, with_model: bool = False, for_seg: bool = False) -> None:
        """List the scans, and refuse `outputs` that cannot take their results. Without any, the results are printed."""
        from ctvlp.inference.batch.inputs import list_scans

        scans, data = self.scans or [], self.data or []
        rows = list_scans(scans, data, reading=self.reading, keep=self.keep or (), stages=progress_bar)
        self.rows = outputs.rows_to_run(rows, [*scans, *data], for_seg) if outputs else rows
        self.outputs, self.with_model = outputs, with_model

    def table_outputs(self, out: Path | None, table: str) -> "Outputs | None":
        """Where scores or drafts go. `table` is the table's name in a folder of SRs."""
        from ctvlp.inference.batch.outputs import Outputs

        if out is None:
            if self.dicom:
                raise typer.BadParameter("It needs --out FOLDER.", param_hint="--dicom")
            return None
        if out.suffix.lower() == ".dcm":
            return Outputs(out, self.overwrite)
        return Outputs(out, self.overwrite, out / table, "_sr.dcm") if self.dicom else Outputs(out, self.overwrite, out)

    def write(self, jobs: Sequence["Job"], show: Callable[[list["Line"]], None] | None = None) -> None:
        """Write the outputs, and `show` the table's lines. If a scan got no result, exit 2 once the rest are done."""
        assert self.outputs is not None
        lines, table = self.outputs.run(jobs, self.rows, self.with_model, progress_bar), self.outputs.table
        failed, noted = (sum(bool(line[column]) for line in lines) for column in ("error", "notes"))
        if show:
            show(lines)
        elif self.as_json:
            print_json(lines)
        if table or not failed:
            unit = "rows" if self.with_model else "scans"
            counts = f"{len(lines) - failed:,} of {len(lines):,} {unit}" + f", {noted:,} with notes," * bool(noted)
            note(f"Wrote the results of {counts} to {self.outputs.path}.")
        if table and failed:
            remedy = "If you fix them, add --overwrite: only those are read again."
            note(f"Error: {failed:,} got no result; see the `error` column of {table}. {remedy}", style="red")
        if failed:
            raise typer.Exit(2)

    def run(
        self,
        jobs: Sequence["Job"],
        show: Callable[[Any], None],
        as_entries: Callable[[Any], list[dict[str, Any]]],
        with_heading: bool = True,
    ) -> None:
        """Write or print the results. If a scan got none, exit 2 once the rest are done.

        `show` prints one scan's value as text. `as_entries` gives its JSON entries, and gets None after an error.
        """
        from ctvlp.inference.batch.table import route, scan_cells, table_columns
        from ctvlp.inference.pipeline import all_notes

        if self.outputs:
            return self.write(jobs)
        if self.keep:
            table_columns(jobs, self.rows, self.with_model)  # it refuses a kept column that a result would replace
        entries, failed = [], False
        for number, (row, job, result) in enumerate(route(jobs, self.rows)):
            cells, notes = scan_cells(row, job, result, self.with_model), all_notes(result)
            if result.error:
                note(f"Error: {result.error}", style="red")
                failed = True
            if self.as_json:
                entries += [cells | one | {"notes": notes, "error": result.error} for one in as_entries(result.value)]
                for text in notes:
                    note(f"Warning: {row['volume']}: {text}", style="yellow")
            elif not result.error or len(self.rows) > 1:
                if with_heading:
                    print("\n" * bool(number) + _heading(**cells), flush=True)
                if result.error:
                    print(f"No result: {result.error}")
                else:
                    show(result.value)
                for text in notes:
                    print(f"Note: {text}", flush=True)
        if self.as_json:
            print_json(entries)
        if failed:
            raise typer.Exit(2)


def with_batch_options(command: Command) -> Command:
    """Show Typer the options of `Batch` in place of a command's keyword `batch`."""
    return with_reading_options(option_group("batch", Batch)(command))


def _heading(volume: str, **details: str) -> str:
    about = ", ".join(f"{name} {cell}" for name, cell in details.items() if cell)
    return f"{volume} ({as_one_line(about)})" if about else volume
