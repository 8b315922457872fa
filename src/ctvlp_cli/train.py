"""`ctvlp train` and `ctvlp prepare`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, print_json, progress_bar
from ctvlp_cli.options import Assignments, Manifests, Preset, Recipe


def train(
    recipe: Recipe,
    data: Manifests,
    out: Annotated[Path, typer.Option(help="The folder for the model. An unfinished run there is resumed.")],
    preset: Preset = None,
    start: Annotated[str | None, typer.Option("--from", metavar="MODEL", help="Go on training this model.")] = None,
    assignments: Assignments = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only try the run, and print the memory, disk and time to expect.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a model on scans and their reports."""
    from ctvlp.training import dry_run as trial
    from ctvlp.training import run

    resolved = run.recipe_for(recipe, preset, assignments or (), start)
    with redirect_stdout(sys.stderr):  # DeepSpeed and the trackers print
        result = (trial.dry_run if dry_run else run.train)(resolved, data, out, start=start, stages=progress_bar)
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print_json(result)
    elif dry_run:
        print(trial.describe(result))
    else:
        skipped = f" Skipped scans: {result['skipped_scans']}." if result["skipped_scans"] else ""
        print(f"Trained {result['steps']} steps, and saved the model to {out}.{skipped}")
        for line in result.get("adaptation", {}).get("summary", ()):
            print(line)


def script_arguments(default_recipe: str) -> list[str]:
    """The command line of a head's script, which may begin with a recipe of its own."""
    given = sys.argv[1:]
    return ["train", *([] if given and not given[0].startswith("-") else [default_recipe]), *given]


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
