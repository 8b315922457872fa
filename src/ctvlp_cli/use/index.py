"""`ctvlp embed` and `ctvlp search`."""

from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli import console
from ctvlp_cli.console import JsonFlag, print_json, print_table, progress_bar
from ctvlp_cli.options import BatchSize, Device, DType, Manifests, Model, Workers
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading


def embed(
    model: Model,
    data: Manifests,
    out: Annotated[Path, typer.Option(metavar="INDEX", help="A new folder, or an index to add to.")],
    split: Annotated[str | None, typer.Option(help="Only train, validation or test. Default: every row.")] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the indexed scans that the data does not list.")
    ] = False,
    workers: Workers = None,
    device: Device = None,
    dtype: DType = None,
    batch_size: BatchSize = None,
    as_json: JsonFlag = False,
) -> None:
    """Index scans for search. Run it again to resume, or to add new and changed scans."""
    from ctvlp.core.distributed import is_main_process
    from ctvlp.inference.index.building import build_index

    report = build_index(
        model,
        data,
        out,
        split=split,
        prune=prune,
        workers=workers,
        device=device,
        dtype=dtype,
        batch_size=batch_size,
        stages=progress_bar,
    )
    if not is_main_process():
        return
    counts = {name: count for name, count in vars(report).items() if name != "failures"}
    if as_json:
        print_json(counts | {"failures": [{"volume": one.path, "error": one.message} for one in report.failures]})
    else:
        print_table([*map(str.title, counts), "Failed"], [[*counts.values(), len(report.failures)]])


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
    series: Series = None,
    spacing: Spacing = None,
    orientation: Orientation = None,
    slope: Slope = None,
    intercept: Intercept = None,
    intensity: Intensity = None,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Find indexed scans by words, or by a similar scan."""
    from ctvlp.inference.index.search import ScanIndex, require_query

    options = reading(series, spacing, orientation, slope, intercept, intensity)
    require_query(text, scan, top, options, other_patients)
    hits = ScanIndex(index, model, device=device).search(
        text, scan=scan, top=top, other_patients=other_patients, exclude_patient=exclude_patient, **options
    )
    if as_json:
        print_json(hits)
        return
    known = [name for name in ("series", "patient", "accession") if any(name in hit for hit in hits)]
    columns = ["score", "volume", *known]
    print_table([name.title() for name in columns], ([hit.get(name, "") for name in columns] for hit in hits))
    for place, hit in enumerate(hits, 1):
        if "report" in hit:
            console.out.print(f"\n{place}. {_shown(hit.get('accession') or Path(hit['volume']).name)}", style="bold")
            console.out.print(_shown(hit["report"]))


def _shown(text: str) -> str:
    """As one paragraph, without the control characters that a terminal would act on."""
    return "".join(filter(str.isprintable, " ".join(text.split())))
