"""Arguments that several commands take."""

from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

Command = Callable[..., None]

Model = Annotated[str, typer.Argument(help="A model's folder or repo id.")]
Recipe = Annotated[
    str,
    typer.Argument(help="A YAML file, or t3d, spectrum, scale-vlp, clip, siglip, classifier, reporter or segmenter."),
]
Manifests = Annotated[list[Path], typer.Option("--data", help="A manifest. Repeat it for several.")]
Preset = Annotated[str | None, typer.Option(help="paper (the default), full, small, nodules, or adapt with --from.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one of the recipe's settings.")
]
ForceFlag = Annotated[
    bool,
    typer.Option("--force", help="Give results for unfit scans and unlearned labels too, with the reason in notes."),
]

_RUNNING = "Running the model"
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1 or mps. Default: a GPU if there is one.", rich_help_panel=_RUNNING)
]
DType = Annotated[
    str | None,
    typer.Option(help="float32, bfloat16 or float16. Default: bf16 autocast, if native.", rich_help_panel=_RUNNING),
]
BatchSize = Annotated[
    int | None,
    typer.Option(min=1, help="Inputs that it takes at once. Default: by their size.", rich_help_panel=_RUNNING),
]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Processes that read scans. Default: one a core.", rich_help_panel=_RUNNING)
]


def option_group(keyword: str, kind: type, options: Sequence[Parameter] = ()) -> Callable[[Command], Command]:
    """A decorator that shows Typer several options in place of a command's `keyword`.

    The command then receives them as one `kind`. By default the options are that dataclass's fields.
    """
    options = options or list(signature(kind).parameters.values())

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            group = {one.name: value for one in options if (value := given.pop(one.name)) is not None}
            command(**given, **{keyword: kind(**group)})

        parameters = [*(one for one in signature(command).parameters.values() if one.name != keyword), *options]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate


Reading = dict[str, Any]
"""The reading options that were given, as keywords for `load_volume`."""

READING_OPTIONS = {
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


with_reading_options = option_group(
    "reading", dict, [_parameter(name, *about) for name, about in READING_OPTIONS.items()]
)
