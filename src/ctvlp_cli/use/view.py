"""`ctvlp view`."""

import os
import sys
import webbrowser
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from typing import Annotated

import typer

from ctvlp_cli.console import note, progress_bar
from ctvlp_cli.options import Device, DType, ForceFlag, Model, Reading, with_reading_options
from ctvlp_cli.use.batch import Data


@with_reading_options
def view(
    model: Model,
    scans: Annotated[
        list[str] | None, typer.Argument(metavar="[SCAN]...", help="Scans, or folders or zip files of them.")
    ] = None,
    data: Data = None,
    threshold: Annotated[
        float | None, typer.Option(help="The score from which a finding is present. Default: the model's, if any.")
    ] = None,
    index: Annotated[Path | None, typer.Option(help="A folder from `ctvlp embed`, to search.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 takes any that is free.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page, besides printing its address.")] = True,
    device: Device = None,
    dtype: DType = None,
    force: ForceFlag = False,
    *,
    reading: Reading,
) -> None:
    """Look at scans in the browser, with a model's findings, heat maps, masks or draft."""
    from ctvlp.errors import InputError

    if missing := [name for name in ("fastapi", "ipyniivue", "uvicorn") if not find_spec(name)]:
        raise InputError(f"the viewer needs {' and '.join(missing)}", "Run: pip install 'ctvlp[view]'.")

    from ctvlp.inference.batch.inputs import list_scans
    from ctvlp.inference.placement import load_on_device
    from ctvlp.viewer.server import listening
    from ctvlp.viewer.viewing import Viewer

    rows = list_scans(scans or (), data or (), reading=reading, stages=progress_bar) if scans or data else []
    # What is declared of the named scans need not fit an upload.
    for_uploads = {"series": reading.get("series")} if rows else reading
    viewer = Viewer(load_on_device(model, device, dtype), rows, index, force, threshold, for_uploads)
    with listening(viewer, port) as (address, _, run), suppress(KeyboardInterrupt):
        print(address, flush=True)
        note("The viewer is at that address, on this machine only. Press Ctrl+C to stop it.")
        # Without a screen, Python would start a text browser, and wait for it.
        if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(os.environ)):
            Thread(target=webbrowser.open, args=[address], daemon=True).start()
        run()
