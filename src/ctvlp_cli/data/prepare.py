"""`ctvlp prepare` and `ctvlp cache`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from ctvlp_cli.console import JsonFlag, OverwriteFlag, print_json, print_table, progress_bar
from ctvlp_cli.options import Assignments, Manifests, Preset

cache_app = typer.Typer(help="See what the cache holds, and free its space.", no_args_is_help=True)


def prepare(
    recipe: Annotated[list[str], typer.Argument(help="A recipe as for `train`, or a model's folder; or several.")],
    data: Manifests,
    preset: Preset = None,
    assignments: Assignments = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Fill a folder that needs no source scans, and not the cache.")
    ] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Do one share of the scans: 1/4 to 4/4.")] = None,
    scans_only: Annotated[bool, typer.Option("--scans-only", help="Leave the reports to training.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one a core.")] = None,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write each scan as 8-bit NIfTI.")] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Resample the scans ahead of training. Goes on past bad scans, lists them, and exits 2."""
    if not (share := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "1/1" if shard is None else shard)):
        raise typer.BadParameter("Write it as I/N, such as 1/4.", param_hint="--shard")
    from ctvlp.errors import RecipeError
    from ctvlp.training import load_recipe, prepare_cache

    def resolved(name: str) -> Any:
        try:
            return load_recipe(name, preset, assignments or ())
        except RecipeError:
            if preset or assignments or not Path(name, "config.json").is_file():
                raise
            return name  # a model that has no recipe, such as a converted one

    result = prepare_cache(
        list(map(resolved, recipe)),
        data,
        out=out,
        shard=(int(share[1]), int(share[2])),
        scans_only=scans_only,
        workers=workers,
        export=export,
        overwrite=overwrite,
        stages=progress_bar,
    )
    if as_json:
        print_json(result)
    else:
        counts = f"{result['written']} added, {result['reused']} there already, {len(result['failures'])} failed"
        print(f"Scans in {result['cache']}: {counts}.")
        if result.get("manifest"):
            print(f"Train and evaluate with --data {result['manifest']}")
        elif result.get("pending"):
            print(f"{result['pending']} scans are left to other shards. The last one writes the manifest.")
    if result["failures"]:
        raise typer.Exit(2)


@cache_app.command()
def info(as_json: JsonFlag = False) -> None:
    """Show where the cache is, and what takes its space."""
    from ctvlp.data.cache.upkeep import cache_info

    result = cache_info()
    if as_json:
        print_json(result)
        return
    print(f"{result['cache']} ({decimal(result['free_bytes'])} free)")
    rows = [
        (kind, f"{counts['files']:,}", decimal(counts["bytes"]), decimal(counts["prunable_bytes"]))
        for kind, counts in result["kinds"].items()
    ]
    print_table(["Kind", "Files", "Size", "Prune would free"], rows)


@cache_app.command()
def prune(
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Also scans and masks cached before then. 0: all.")
    ] = None,
    reports: Annotated[bool, typer.Option("--reports", help="Also what language models made of reports.")] = False,
    models: Annotated[bool, typer.Option("--models", help="Also the converted default model.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much would go.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove the entries that are damaged, or whose scan is gone. Files that ctvlp did not write stay."""
    from ctvlp.data.cache.upkeep import prune_cache

    result = prune_cache(older_than=older_than, reports=reports, models=models, dry_run=dry_run)
    if as_json:
        print_json(result)
    else:
        verb = "Would remove" if dry_run else "Removed"
        print(f"{verb} {result['files']:,} files, {decimal(result['bytes'])}, from {result['cache']}.")
