"""``ctvlp label``."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, print_json, print_table, progress_bar


def label(
    manifest: Annotated[Path, typer.Argument(help="A table with a `report` column.")],
    out: Annotated[Path, typer.Option(help="The labelled table to write.")],
    finding: Annotated[
        list[str] | None, typer.Option(help="A finding to label; repeat it for more. Default: the region's.")
    ] = None,
    vocabulary: Annotated[Path | None, typer.Option(help="A YAML file that extends or replaces the words.")] = None,
    labeller: Annotated[
        str | None,
        typer.Option(
            "--with", metavar="NAME_OR_MODEL", help="A labeller's name, or a text classifier. Default: rules."
        ),
    ] = None,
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
) -> None:
    """Add finding columns to a manifest, read from its reports."""
    from ctvlp.data.manifest.labelling import label_manifest

    with progress_bar("Reading reports") as progress:
        summary = label_manifest(
            manifest,
            out,
            findings=finding,
            vocabulary=vocabulary,
            labeller=labeller,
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
    note(f"Wrote {summary.rows} rows to {out}, labelled by {summary.labeller}. Check a sample before you rely on them.")
