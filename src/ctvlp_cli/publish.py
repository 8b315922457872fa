"""`ctvlp publish`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ctvlp_cli.console import JsonFlag, OverwriteFlag, print_json, print_table
from ctvlp_cli.options import Model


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
    from ctvlp import hub

    sent = hub.publish(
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
