"""``ctvlp label``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, print_json, print_table, progress_bar

LabellerName = Annotated[
    str | None,
    typer.Option(
        "--with",
        metavar="MODEL_OR_URL",
        help="An instruction model, a text classifier, an OpenAI-compatible server, or a labeller. Default: rules.",
    ),
]
ServedModel = Annotated[str | None, typer.Option(help="Which of the server's models to ask, if it has several.")]
AllowRemote = Annotated[bool, typer.Option("--allow-remote", help="Send the reports to a server on another machine.")]


def named_labeller(source: str | None, model: str | None, allow_remote: bool) -> Any:
    """What --with names, with the options that only a server takes."""
    if model or allow_remote:
        from ctvlp.labellers.language_server import ServerLabeller

        if source and ServerLabeller.accepts(source):
            return ServerLabeller(source, model=model, allow_remote=allow_remote)
        if model:
            raise typer.BadParameter("--model chooses among a server's models. Name any other model with --with.")
    return source


def label(
    manifest: Annotated[Path, typer.Argument(help="A table with a `report` column.")],
    out: Annotated[Path, typer.Option(help="The labelled table to write.")],
    finding: Annotated[
        list[str] | None, typer.Option(help="A finding to label; repeat it for more. Default: the region's.")
    ] = None,
    vocabulary: Annotated[Path | None, typer.Option(help="A YAML file that extends or replaces the words.")] = None,
    labeller: LabellerName = None,
    region: Annotated[
        Literal["chest", "abdomen", "head"] | None,
        typer.Option(case_sensitive=False, help="What the reports are of, which sets the findings. Default: chest."),
    ] = None,
    existing: Annotated[
        Literal["refuse", "keep", "replace"], typer.Option(help="What to do with labels that the table already has.")
    ] = "refuse",
    unmentioned: Annotated[
        Literal["absent", "unknown"], typer.Option(help="How to label a finding that a report does not mention.")
    ] = "absent",
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
    model: ServedModel = None,
    allow_remote: AllowRemote = False,
) -> None:
    """Add finding columns to a manifest, read from its reports."""
    from ctvlp.data.manifest.labelling import label_manifest

    with progress_bar("Reading reports") as progress:
        summary = label_manifest(
            manifest,
            out,
            findings=finding,
            vocabulary=vocabulary,
            labeller=named_labeller(labeller, model, allow_remote),
            region=region,
            existing=existing,
            unmentioned=unmentioned,
            overwrite=overwrite,
            progress=progress,
        )
    if json:
        print_json(asdict(summary))
    else:
        rows = ([name, *counts.values()] for name, counts in summary.findings.items())
        print_table(["Finding", "Present", "Absent", "Uncertain", "Blank"], rows)
    note(f"Wrote {summary.rows} rows to {out}, labelled by {summary.labeller}. Check a sample with `ctvlp review`.")
