"""`ctvlp prepare` and `ctvlp cache`."""

from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, print_json, progress_bar
from ctvlp_cli.options import Assignments, Manifests, Preset, Recipe

cache_app = typer.Typer(help="See what the cache holds, and free its space.", no_args_is_help=True)


def prepare(
    recipe: Recipe,
    data: Manifests,
    preset: Preset = None,
    assignments: Assignments = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one a core.")] = None,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write each scan as 8-bit NIfTI.")] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Fill the cache that training would fill as it goes. Goes on past bad scans, lists them, and exits 2."""
    from ctvlp.training import load_recipe, prepare_cache

    resolved = load_recipe(recipe, preset, assignments or ())
    result = prepare_cache(resolved, data, workers=workers, export=export, overwrite=overwrite, stages=progress_bar)
    if as_json:
        print_json(result)
    else:
        counts = f"{result['written']} added, {result['reused']} there already, {len(result['failures'])} failed"
        print(f"Scans in {result['cache']}: {counts}.")
    if result["failures"]:
        raise typer.Exit(2)
