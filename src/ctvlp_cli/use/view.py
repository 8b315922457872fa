"""`ctvlp view`."""

import os
import sys
import webbrowser
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from typing import Annotated, Any

import typer

from ctvlp_cli.console import note, progress_bar
from ctvlp_cli.options import Device, DType, Model
from ctvlp_cli.reading import Intensity, Intercept, Orientation, Series, Slope, Spacing, reading


def view(
    model: Model,
    scans: Annotated[
        list[str] | None, typer.Argument(metavar="[SCAN]...", help="Scans, or folders or zip files of them.")
    ] = None,
    index: Annotated[Path | None, typer.Option(help="A folder from `ctvlp embed`, to search.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 takes any that is free.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page, besides printing its address.")] = True,
    device: Device = None,
    dtype: DType = None,
    series: Series = None,
    spacing: Spacing = None,
    orientation: Orientation = None,
    slope: Slope = None,
    intercept: Intercept = None,
    intensity: Intensity = None,
) -> None:
    """Look at scans in the browser, with a model's findings, heat maps, masks or draft."""
    from ctvlp.errors import InputError
    from ctvlp.viewer.niivue import INSTALL

    if missing := [name for name in ("fastapi", "ipyniivue", "uvicorn") if not find_spec(name)]:
        raise InputError(f"the viewer needs {' and '.join(missing)}", INSTALL)

    from ctvlp.inference.batch.inputs import list_scans
    from ctvlp.inference.placement import load_on_device
    from ctvlp.viewer.server import listening
    from ctvlp.viewer.viewing import Viewer
    from ctvlp.volumes import ScanFile

    options = reading(series, spacing, orientation, slope, intercept, intensity)
    listing: dict[str, Any] = {"by_study": series is None, "with_pictures": spacing is not None, "stages": progress_bar}
    rows = list_scans(scans, **listing) if scans else []
    files = [ScanFile(row["volume"], **{"series": row.get("series")} | options) for row in rows]
    viewer = Viewer(load_on_device(model, device, dtype), files, index)
    with listening(viewer, port) as (address, _, run), suppress(KeyboardInterrupt):
        print(address, flush=True)
        note("The viewer is at that address, on this machine only. Press Ctrl+C to stop it.")
        # Without a screen, Python would start a text browser, and wait for it.
        if browser and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & set(os.environ)):
            Thread(target=webbrowser.open, args=[address], daemon=True).start()
        run()
