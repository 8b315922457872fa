"""`ctvlp import`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from ctvlp_cli.console import JsonFlag, OverwriteFlag, note, out, print_json, print_table, progress_bar

_EXAMPLES = 3
_KINDS = 10
_RULES = "folder: which DICOM series. Repeat an option to allow several values, the best first"
_CHOICE = ("volume", "series", "series_description", "kernel", "thickness", "phase")


def _option(help: str, panel: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, show_default=False)


def _kind(row: dict[Any, str]) -> str:
    facts = row.get("kernel"), row.get("thickness") and f"{row['thickness']} mm", row.get("phase")
    return ", ".join(filter(None, [row["series_description"] or "no description", *facts]))


def import_(
    context: typer.Context,
    layout: Annotated[
        str, typer.Argument(help="ct-rate, rad-chestct, bimcv-r, inspect, merlin, cc-ccii, decathlon or folder.")
    ],
    root: Annotated[
        Path,
        typer.Argument(
            help="The folder that holds the dataset, whole or in part. For ct-rate also hf://datasets/OWNER/NAME."
        ),
    ],
    manifest: Annotated[Path, typer.Option("--out", help="The manifest to write; a JSON sidecar goes beside it.")],
    one_per_study: Annotated[bool, typer.Option("--one-per-study", help="Keep one reconstruction of a scan.")] = False,
    split: Annotated[str | None, typer.Option(help="Put every row in this split: train, validation or test.")] = None,
    validation: Annotated[float | None, typer.Option(help="The share of training patients to hold out.")] = None,
    spacing: Annotated[str | None, _option('In mm, in stored axis order: "0.7 0.7 1.5".', "Every scan")] = None,
    orientation: Annotated[str | None, _option('Where each stored axis runs to: "LPS".', "Every scan")] = None,
    intensity: Annotated[str | None, _option('"hu", or the HU window: "-1000:400".', "Every scan")] = None,
    sections: Annotated[
        list[str] | None, _option("findings (the default), impressions, clinical, technique.", "ct-rate")
    ] = None,
    edition: Annotated[str | None, _option("fixed or original, for volumes outside *_fixed.", "ct-rate")] = None,
    keep_non_chest: Annotated[
        bool | None, _option("Keep volumes that are not of the chest, as the papers do.", "ct-rate", "--keep-non-chest")
    ] = None,
    mapping: Annotated[Path | None, _option("A YAML file of each finding's label columns.", "rad-chestct")] = None,
    resplit: Annotated[bool | None, _option("Test on 20% of the sound rows' patients.", "bimcv-r", "--resplit")] = None,
    keep_mismatched: Annotated[
        bool | None, _option("Keep files named for another patient.", "bimcv-r", "--keep-mismatched")
    ] = None,
    fold: Annotated[int | None, _option("VoCo's fold: 0 (the default), 1 or 2.", "cc-ccii")] = None,
    reports: Annotated[Path | None, _option("A table, or a folder of .txt files.", "folder")] = None,
    match: Annotated[str | None, _option("name or accession; by default, what pairs more.", "folder")] = None,
    id_column: Annotated[str | None, _option("The column of file names or accession numbers.", "folder")] = None,
    report_column: Annotated[list[str] | None, _option("The column of text; repeat to join.", "folder")] = None,
    patient_column: Annotated[str | None, _option("The column of patient ids, over PatientID.", "folder")] = None,
    line_column: Annotated[str | None, _option("The column that numbers a report's lines.", "folder")] = None,
    status_column: Annotated[str | None, _option("The column of preliminary, final, addendum.", "folder")] = None,
    one_scan_per_patient: Annotated[
        bool | None,
        _option("Scans without a patient id are each of another patient.", "folder", "--one-scan-per-patient"),
    ] = None,
    body_part: Annotated[list[str] | None, _option("Such as chest, which a combined exam counts as.", _RULES)] = None,
    description: Annotated[list[str] | None, _option("Text that its description has.", _RULES)] = None,
    exclude_description: Annotated[list[str] | None, _option("Text that its description lacks.", _RULES)] = None,
    thickness: Annotated[list[str] | None, _option('In mm: "1.25", "0.5:2" or ":3".', _RULES)] = None,
    kernel: Annotated[list[str] | None, _option("Text that its kernel has, such as B40.", _RULES)] = None,
    phase: Annotated[
        list[str] | None, _option("non-contrast, contrast, arterial, venous, delayed, or such as 75%.", _RULES)
    ] = None,
    all_series: Annotated[bool | None, _option("Keep every one, not a study's best.", _RULES, "--all-series")] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a manifest for a public dataset or for your own folder of scans."""
    from ctvlp.data.importers import import_dataset

    options = {name: value for name, value in context.params.items() if value not in ((), [])}
    del options["manifest"], options["as_json"]
    with progress_bar("Importing") as progress:
        imported = import_dataset(**options, out=manifest, progress=progress)
        progress(len(imported.frame), len(imported.frame))
    frame, chosen = imported.frame, []
    for line in imported.notes:
        note(line)
    if "series_description" in frame and "series" in frame:
        chosen = frame[frame["series"] != ""].filter(_CHOICE).to_dict("records")
    kinds = Counter(map(_kind, chosen))
    for kind, count in kinds.most_common(_KINDS):
        note(f"Chose {count:,}: {kind}")
    if len(kinds) > _KINDS:
        note(f"... and {len(kinds) - _KINDS:,} other kinds of series (--json lists all)")
    for reason, names in imported.left_out.items():
        examples = ", ".join(names[:_EXAMPLES]) + (", ... (--json lists all)" if len(names) > _EXAMPLES else "")
        note(f"Left out {len(names):,}: {reason}: {examples}", style="yellow")
    splits = frame["split"].value_counts().to_dict() if "split" in frame else {}
    findings = imported.sidecar.get("findings", [])
    if as_json:
        counts = {"volumes": len(frame), "patients": len(set(frame["patient"]) - {""}), "splits": splits}
        details = {"findings": findings, "left_out": imported.left_out, "notes": imported.notes, "chosen": chosen}
        print_json({"manifest": manifest, **counts, **details})
        return
    out.print(f"Wrote {len(frame):,} volumes to {manifest}", soft_wrap=True)
    if splits:
        print_table(["Split", "Volumes"], splits.items())
    if findings:
        out.print(f"Findings: {', '.join(findings)}")
