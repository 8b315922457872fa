"""`ctvlp embed` and `ctvlp search`."""

from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli import console
from ctvlp_cli.console import JsonFlag, as_one_line, print_json, print_table, progress_bar
from ctvlp_cli.options import BatchSize, Device, DType, ForceFlag, Model, Reading, Workers, with_reading_options
from ctvlp_cli.use.batch import Data, Inputs, Keep


def embed(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="INDEX", help="A new folder, or an index to add to.")],
    scans: Inputs = None,
    data: Data = None,
    keep: Keep = None,
    split: Annotated[str | None, typer.Option(help="Only train, validation or test. Default: every row.")] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the indexed scans that the data does not list.")
    ] = False,
    force: ForceFlag = False,
    workers: Workers = None,
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    as_json: JsonFlag = False,
) -> None:
    """Index scans for search. Run it again to resume, or to add new and changed scans."""
    from ctvlp.core.distributed import is_main_process
    from ctvlp.inference.index.building import build_index

    options: dict[str, Any] = {"scans": scans or (), "split": split, "keep": keep or (), "prune": prune}
    options |= {"force": force, "workers": workers, "device": device, "dtype": dtype, "batch_size": batch_size}
    report = build_index(model, data or [], out, stages=progress_bar, **options)
    if not is_main_process():
        return
    counts = {name: count for name, count in vars(report).items() if name != "failures"}
    if as_json:
        print_json(counts | {"failures": [{"volume": one.path, "error": one.message} for one in report.failures]})
    else:
        print_table([*map(str.title, counts), "Failed"], [[*counts.values(), len(report.failures)]])
    if report.failures:
        raise typer.Exit(2)


@with_reading_options
def search(
    index: Annotated[Path, typer.Argument(help="The folder that `ctvlp embed` wrote.")],
    text: Annotated[str | None, typer.Option(help="Find scans that fit these words.")] = None,
    scan: Annotated[str | None, typer.Option(help="Find scans like this file or DICOM folder.")] = None,
    top: Annotated[int, typer.Option("--top", "-k", help="How many to list.")] = 10,
    other_patients: Annotated[
        bool, typer.Option("--other-patients", help="Leave out the patient of --scan, known by the index or by DICOM.")
    ] = False,
    exclude_patient: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Leave out this patient. It can be repeated.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The index's model, if it has moved.")] = None,
    force: ForceFlag = False,
    device: Device = None,
    as_json: JsonFlag = False,
    *,
    reading: Reading,
) -> None:
    """Find indexed scans by words, or by a similar scan."""
    from ctvlp.inference.index.search import ScanIndex

    opened = ScanIndex(index, model, device=device)
    hits = opened.search(
        text, scan=scan, top=top, other_patients=other_patients, exclude_patient=exclude_patient, force=force, **reading
    )
    if as_json:
        print_json(hits)
        return
    known = [name for name in ("series", *opened.details) if name != "report" and any(name in hit for hit in hits)]
    columns = ["score", "volume", *known]
    print_table([name.title() for name in columns], ([hit.get(name, "") for name in columns] for hit in hits))
    notes_of_hits = [hit.get("notes", ()) for hit in hits]
    shared = [text for text in dict.fromkeys(chain(*notes_of_hits)) if all(text in notes for notes in notes_of_hits)]
    for place, hit in enumerate(hits, 1):
        notes = [f"Note: {text}" for text in hit.get("notes", ()) if text not in shared]
        if texts := [*filter(None, [hit.get("report")]), *notes]:
            name = hit.get("accession") or Path(hit["volume"]).name
            console.out.print(f"\n{place}. {as_one_line(name)}", style="bold")
            console.out.print("\n".join(map(as_one_line, texts)))
    for text in shared:
        console.out.print(f"\nNote on every hit: {as_one_line(text)}")
