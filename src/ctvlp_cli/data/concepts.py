"""``ctvlp concepts``."""

from pathlib import Path
from typing import Annotated

import typer

from ctvlp_cli.console import JsonFlag, note, print_json, print_table, progress_bar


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
