"""`ctvlp fetch`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ctvlp_cli.console import JsonFlag, note, print_json, print_table, progress_bar
from ctvlp_cli.options import Assignments, Preset


def fetch(
    out: Annotated[Path, typer.Option(help="The bundle's folder. An existing bundle is added to.")],
    recipes: Annotated[list[str] | None, typer.Argument(help="Recipes' names or YAML files.")] = None,
    preset: Preset = None,
    assignments: Assignments = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="REPO_ID",
            help="Also this model: for --from or BERTScore. Or a name that `ctvlp convert` takes.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download everything that recipes need, to carry to a machine with no network."""
    from ctvlp.training import fetching

    resolved = fetching.load_recipes(recipes or (), preset, assignments or ())
    held = fetching.fetch(resolved, models or (), out, progress_bar)
    if as_json:
        print_json({"bundle": out, "models": held})
    else:
        rows = [(name, model["revision"][:10], decimal(model["bytes"])) for name, model in held.items()]
        print_table(("Model", "Revision", "Size"), rows)
    note("On the offline machine, with the folder's path there:")
    note(f"  export HF_HUB_CACHE={shlex.quote(str(out.absolute()))} HF_HUB_OFFLINE=1")
