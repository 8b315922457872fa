"""`ctvlp embed` and `ctvlp search`."""

from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, print_json, print_table, progress_bar
from ctvlp_cli.options import Manifests, Model
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading


def embed(
    model: Model,
    data: Manifests,
    out: Annotated[Path, typer.Option(metavar="INDEX", help="A new folder, or an index to add to.")],
    split: Annotated[str | None, typer.Option(help="Only train, validation or test. Default: every row.")] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the indexed scans that the data does not list.")
    ] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes that read scans. Default: one a core.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Index scans for search. Run it again to resume, or to add new and changed scans."""
    from ctvlp.core.distributed import is_main_process
    from ctvlp.inference.index.building import build_index

    report = build_index(model, data, out, split=split, prune=prune, workers=workers, stages=progress_bar)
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
    model: Annotated[str | None, typer.Option(help="The index's model, if it has moved.")] = None,
    series: Series = None,
    spacing: Spacing = None,
    orientation: Orientation = None,
    slope: Slope = None,
    intercept: Intercept = None,
    intensity: Intensity = None,
    as_json: JsonFlag = False,
) -> None:
    """Find indexed scans by words, or by a similar scan."""
    from ctvlp.inference.index.search import ScanIndex, require_query

    options = reading(series, spacing, orientation, slope, intercept, intensity)
    require_query(text, scan, top, options)
    hits = ScanIndex(index, model).search(text, scan=scan, top=top, **options)
    if as_json:
        print_json(hits)
        return
    columns = ["score", "volume", *["series"] * any("series" in hit for hit in hits)]
    print_table([name.title() for name in columns], ([hit.get(name, "") for name in columns] for hit in hits))
