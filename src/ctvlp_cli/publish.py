"""`ctvlp publish`."""

from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, print_json
from ctvlp_cli.options import Model


def publish(
    model: Model,
    repo_id: Annotated[str, typer.Argument(help="The name to load it by, such as ctvlp/t3d.")],
    local: Annotated[bool, typer.Option("--local", help="Lay it into this machine's Hub cache.")] = False,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a model load by repo id on this machine."""
    if not local:
        raise typer.BadParameter("this command uploads nothing. Pass --local, or use push_to_hub from Python.")
    from ctvlp.hub import publish_locally

    snapshot = publish_locally(model, repo_id, overwrite=overwrite)
    if as_json:
        print_json({"repo_id": repo_id, "revision": snapshot.name, "snapshot": snapshot})
    else:
        print(f"{repo_id} is in the local Hub cache. With HF_HUB_OFFLINE=1, from_pretrained and pipeline find it.")
