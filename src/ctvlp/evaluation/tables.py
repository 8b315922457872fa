"""Metrics laid out for people, a column for each model. The terminal and the HTML report both show these."""

from typing import Any, NamedTuple

Results = dict[str, dict[str, Any]]


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def result_tables(results: Results) -> list[Table]:
    first = next(iter(results.values()))

    def cells(*keys: str) -> list[str]:
        values: list[Any] = list(results.values())
        for key in keys:
            values = [value[key] for value in values]
        return ["undefined" if value is None else f"{value:.3f}" for value in values]

    tables = []
    if "zero_shot" in first:
        rows = [
            [name, str(counts["present"]), str(counts["absent"]), *cells("zero_shot", "findings", name, "auroc")]
            for name, counts in first["zero_shot"]["findings"].items()
        ]
        rows.append(["Macro", "", "", *cells("zero_shot", "macro", "auroc")])
        rows.append(["Macro, held-out prompts", "", "", *cells("zero_shot", "held_out_prompts", "auroc")])
        tables.append(Table("Zero-shot AUROC", ["Finding", "Present", "Absent", *results], rows))
    if "retrieval" in first:
        rows = [
            [direction.replace("_", " ").capitalize(), key.rpartition("_")[2], *cells("retrieval", direction, key)]
            for direction in ("text_to_volume", "volume_to_text")
            for key in first["retrieval"][direction]
        ]
        title = f"Recall among {first['retrieval']['volumes']} scans"
        tables.append(Table(title, ["Direction", "K", *results], rows))
    return tables


def result_notes(results: Results) -> list[str]:
    data = next(iter(results.values()))["data"]
    notes = [f"The {data['split']} split: {data['scans']} scans of {data['patients']} patients."]
    if data["phantoms"]:
        notes.append("These are synthetic phantoms with generated reports. The figures say nothing of real patients.")
    for name, result in results.items():
        if named := result.get("zero_shot", {}).get("named_in_training"):
            notes.append(f"The statement loss of {name} named these findings in training: {', '.join(named)}.")
    return notes
