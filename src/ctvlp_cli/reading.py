"""The options that say how to read a scan. A command takes all six, and passes them on through `reading`."""

from typing import Annotated, Any

import typer

_PANEL = "Reading a file that does not say so itself"

Series = Annotated[str | None, typer.Option(help="The DICOM series.", rich_help_panel=_PANEL)]
Spacing = Annotated[str | None, typer.Option(help='In mm: "0.7 0.7 1.5".', rich_help_panel=_PANEL)]
Orientation = Annotated[str | None, typer.Option(help="Such as LPS.", rich_help_panel=_PANEL)]
Slope = Annotated[float | None, typer.Option(help="Stored values to HU.", rich_help_panel=_PANEL)]
Intercept = Annotated[float | None, typer.Option(help="Stored values to HU.", rich_help_panel=_PANEL)]
Intensity = Annotated[str | None, typer.Option(help="hu, or the values' scale.", rich_help_panel=_PANEL)]


def reading(
    series: str | None,
    spacing: str | None,
    orientation: str | None,
    slope: float | None,
    intercept: float | None,
    intensity: str | None,
) -> dict[str, Any]:
    """The options that were given, as keywords for `load_volume` or a pipeline."""
    names = ("series", "spacing", "orientation", "slope", "intercept", "intensity")
    values = (series, spacing, orientation, slope, intercept, intensity)
    return {name: value for name, value in zip(names, values, strict=True) if value is not None}
