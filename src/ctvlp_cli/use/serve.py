"""`ctvlp serve`."""

import os
import secrets
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import note
from ctvlp_cli.options import Device, DType


def _dicom_option(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Receiving DICOM", **settings)


def serve(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Models' folders or repo ids.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="For HTTP. 0 takes any that is free.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 admits other machines.")] = "127.0.0.1",
    max_upload_mb: Annotated[int, typer.Option(min=1, help="The largest request.")] = 4096,
    max_queue: Annotated[int, typer.Option(min=1, help="The requests that are taken at once.")] = 32,
    dicom_port: Annotated[int | None, _dicom_option("Also take studies by C-STORE.", min=0, max=65535)] = None,
    sender: Annotated[list[str] | None, _dicom_option("An AE title that may send; repeat it.")] = None,
    send_to: Annotated[str | None, _dicom_option("Where the results go.", metavar="AE_TITLE@HOST:PORT")] = None,
    spool: Annotated[Path | None, _dicom_option("A folder for studies and unsent results.")] = None,
    ae_title: Annotated[str, _dicom_option("The receiver's AE title.")] = "CTVLP",
    quiet_seconds: Annotated[float, _dicom_option("Score a study after this long with no new image.", min=0)] = 60,
    keep_hours: Annotated[float, _dicom_option("Keep a scored study this long, in case more arrives.", min=0)] = 24,
    label: Annotated[list[str] | None, _dicom_option("A finding for the SR; repeat it. Default: the model's.")] = None,
    threshold: Annotated[float | None, _dicom_option("The score from which the SR calls a finding present.")] = None,
    device: Device = None,
    dtype: DType = None,
) -> None:
    """Keep models loaded behind an HTTP API, and a DICOM receiver. The token is $CTVLP_TOKEN, or else is printed."""
    scoring = {name: value for name, value in {"label": label, "threshold": threshold}.items() if value is not None}
    if dicom_port is None and (sender or send_to or spool or scoring):
        hint = "--sender, --send-to, --spool, --label or --threshold"
        raise typer.BadParameter("It needs --dicom-port. An HTTP request names its own labels.", param_hint=hint)
    if dicom_port is not None and not (sender and send_to and spool):
        raise typer.BadParameter("It needs --sender, --send-to and --spool.", param_hint="--dicom-port")
    from ctvlp.errors import InputError

    needed = ["fastapi_offline", "python_multipart", "uvicorn", *(["pynetdicom", "highdicom"] if spool else [])]
    if missing := [name for name in needed if not find_spec(name)]:
        raise InputError(f"the service needs {' and '.join(missing)}", "Run: pip install 'ctvlp[serve,dicom]'.")
    token = (given := os.environ.get("CTVLP_TOKEN", "").strip()) or secrets.token_urlsafe(24)
    if not (token.isascii() and token.isprintable()):
        raise InputError("cannot be sent in an HTTP header", "Use ASCII characters.", source="CTVLP_TOKEN")
    receiver = None
    if sender and send_to and spool:
        from ctvlp.serving.receiver import Receiver

        receiver = Receiver(sender, send_to, spool, ae_title, quiet_seconds, keep_hours)

    from ctvlp.inference.placement import load_on_device
    from ctvlp.serving.api import build_api
    from ctvlp.serving.server import libraries_silenced, listening
    from ctvlp.serving.service import Service

    service = Service({name: load_on_device(name, device, dtype) for name in models})
    jobs = service.dicom_jobs(**scoring) if receiver else []
    build_app = partial(build_api, service, token, max_upload_mb=max_upload_mb, max_queue=max_queue)
    with libraries_silenced(), ExitStack() as stack, suppress(KeyboardInterrupt):
        address, _, run = stack.enter_context(listening(build_app, host, port, grace_seconds=60))
        if receiver:
            taken = stack.enter_context(receiver.running(jobs, host, dicom_port or 0))
            note(f"Receiving DICOM as {ae_title}@{host}:{taken}.")
        print(address if given else f"{address}\nToken: {token}", flush=True)
        note(f"The API is described at {address}/docs. Press Ctrl+C to stop.")
        run()
