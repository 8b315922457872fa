"""The six options that say how to read a scan, which every command that reads one takes."""

from inspect import Parameter
from typing import Annotated, Any

import typer

from ctvlp_cli.options import option_group

Reading = dict[str, Any]
"""The reading options that were given, as keywords for `load_volume`."""

OPTIONS = {
    "series": (str, "The DICOM series."),
    "spacing": (str, 'In mm: "0.7 0.7 1.5".'),
    "orientation": (str, "Such as LPS."),
    "slope": (float, "Stored values to HU."),
    "intercept": (float, "Stored values to HU."),
    "intensity": (str, "hu, or the values' scale."),
}


def _parameter(name: str, kind: Any, text: str) -> Parameter:
    option = typer.Option(help=text, rich_help_panel="Reading a file that does not say so itself")
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


with_reading_options = option_group("reading", dict, [_parameter(name, *about) for name, about in OPTIONS.items()])
