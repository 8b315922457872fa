"""`ctvlp label`, `ctvlp review` and `ctvlp concepts`."""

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


def review(
    table: Annotated[Path, typer.Argument(help="A labelled manifest, with --out; or a sheet that you have filled in.")],
    out: Annotated[Path | None, typer.Option(help="The sheet to write, such as review.xlsx.")] = None,
    finding: Annotated[
        list[str] | None, typer.Option(help="A finding to review; repeat it for more. Default: all.")
    ] = None,
    per_label: Annotated[int, typer.Option(help="Reports to draw for each finding and each of its labels.")] = 20,
    labeller: LabellerName = None,
    model: ServedModel = None,
    allow_remote: AllowRemote = False,
    seed: Annotated[int, typer.Option(help="Decides the sample.")] = 0,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write a sample of labels for you to check, or score the labels by your answers."""
    from ctvlp.data.manifest.review import score_review_sheet, write_review_sheet

    if out is None:
        if finding or labeller:
            raise typer.BadParameter("--finding and --with are for writing a sheet. Add --out, or leave them out.")
        scores = score_review_sheet(table)
        if json:
            print_json({name: asdict(score) for name, score in scores.items()})
        else:
            rows = ([name, one.reviewed, _shown(one.precision), _shown(one.recall)] for name, one in scores.items())
            print_table(["Finding", "Reviewed", "Precision (95%)", "Recall (95%)"], rows)
        return
    with progress_bar("Finding sentences") as progress:
        sheet = write_review_sheet(
            table,
            out,
            findings=finding,
            per_label=per_label,
            labeller=named_labeller(labeller, model, allow_remote),
            seed=seed,
            overwrite=overwrite,
            progress=progress,
        )
    if json:
        print_json({"out": str(out), "rows": len(sheet)})
    note(f"Wrote {len(sheet)} rows to {out}. Write present or absent under `truth`, then run: ctvlp review {out}")


def _shown(estimate: Any) -> str:
    return "–" if estimate is None else f"{estimate.value:.2f} ({estimate.low:.2f}–{estimate.high:.2f})"


def concepts(
    source: Annotated[
        str, typer.Argument(metavar="MODEL_OR_TABLE", help="A model, or a table with a `report` column.")
    ],
    min_patients: Annotated[
        int | None, typer.Option(min=2, help="For a table: how many patients must share a phrase. Default: 10.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the concepts that a model learned from its reports, or that it would learn from a table's."""
    from ctvlp.data.tables.io import TABLE_SUFFIXES
    from ctvlp_cli.checks import require_model

    if Path(source).is_file() or Path(source).suffix.lower() in TABLE_SUFFIXES:
        from ctvlp.data.manifest.concepts import table_concepts

        with progress_bar("Mining reports") as progress:
            found = table_concepts(source, min_patients, progress)
    elif min_patients:
        raise typer.BadParameter("--min-patients is for a table. A model's concepts were chosen when it was trained.")
    else:
        require_model(source)
        from ctvlp.inference.support import recorded_concepts

        found = recorded_concepts(source)
    rows = [concept.summary() for concept in (*found, *found.earlier)]
    if as_json:
        print_json({"patients": found.patients, "concepts": rows})
        return
    cells = []
    for row in rows:
        wordings = "; ".join(row["synonyms"]), ", ".join(row["qualifiers"])
        cells.append((row["name"], row["patients"] or "", *wordings, "" if row["is_taught"] else "yes"))
    print_table(("Concept", "Patients", "Also written", "Side, lobe and size", "In nearly all"), cells)
    if found.patients:
        note(f"{len(rows)} concepts, from the reports of {found.patients} patients. Treat them as patients' text.")
    else:
        note(f"{len(rows)} concepts. A published model keeps no counts, and no rare words.")
