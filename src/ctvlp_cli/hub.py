"""`ctvlp convert`, `ctvlp fetch` and `ctvlp publish`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, print_json, print_table, progress_bar
from ctvlp_cli.options import Assignments, Model, Preset


def convert(
    model: Annotated[
        str, typer.Argument(metavar="colipri|merlin|organic3d", help="For chests, for abdomens, or for both.")
    ],
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The makers' weights. Default: download them.")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="REPO_OR_FOLDER", help="A copy of their tokenizer. Default: download it.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to write. Default: the model's name.")
    ] = None,
    region: Annotated[
        str | None, typer.Option(metavar="chest|abdomen", help="Make a copy of organic3d that looks only there.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Take a tokenizer that is not the makers'.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Turn a released model into a ctvlp folder, which every other command takes."""
    from ctvlp import conversion

    result = conversion.convert(model, out, weights=weights, tokenizer=tokenizer, region=region, force=force)
    if as_json:
        print_json(result)
        return
    print(f"{result['out']} holds {result['model']}, with {result['parameters']:,} parameters.")
    note(f"Its README.md has the limits of use. Next: ctvlp classify {shlex.quote(str(result['out']))} SCAN")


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


def publish(
    model: Model,
    repo_id: Annotated[str, typer.Argument(help="The name to load it by, such as ctvlp/t3d.")],
    local: Annotated[bool, typer.Option("--local", help="Upload nothing: lay it into this machine's cache.")] = False,
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it. Default: private.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the files that would be uploaded.")] = False,
    revision: Annotated[str, typer.Option(metavar="BRANCH", help="The branch to commit to.")] = "main",
    metrics: Annotated[Path | None, typer.Option(help="A metrics.json whose figures go into the card.")] = None,
    dataset: Annotated[str | None, typer.Option(help="What the card calls the data of --metrics.")] = None,
    with_concepts: Annotated[
        bool, typer.Option("--with-concepts", help="Also upload the phrases mined from the training reports.")
    ] = False,
    accept_memorisation: Annotated[
        bool, typer.Option("--accept-memorisation", help="Let --public take a reporter, which can repeat its reports.")
    ] = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Upload a model's weights, config, processor and card to the Hub, so that it loads by repo id."""
    from ctvlp.hub import uploading

    sent = uploading.publish(
        model,
        repo_id,
        public=public,
        revision=revision,
        metrics=metrics,
        dataset=dataset,
        overwrite=overwrite,
        dry_run=dry_run,
        with_concepts=with_concepts,
        accept_memorisation=accept_memorisation,
        local=local,
    )
    if as_json:
        print_json(sent)
    elif local:
        print(f"{repo_id} is in the local Hub cache. With HF_HUB_OFFLINE=1, from_pretrained and pipeline find it.")
    else:
        print_table(("File", "Size"), [(name, decimal(size)) for name, size in sent["files"].items()])
        to = f"to the {'private' if sent['private'] else 'public'} repo {repo_id}"
        print(f"These would go {to}. Nothing was sent." if dry_run else f"Uploaded {to}: {sent['revision']}.")
