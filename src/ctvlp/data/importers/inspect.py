"""INSPECT: CT pulmonary angiograms with the impressions of their reports."""

from collections.abc import Sequence

import pandas as pd

from ctvlp.data.importers.context import NIFTI, ImportContext, base_names, read_columns
from ctvlp.data.manifest.columns import column_key
from ctvlp.data.manifest.splits import stated_splits
from ctvlp.errors import ManifestError

FINDINGS = {
    "pe_positive": "Pulmonary embolism",
    "pe_acute": "Acute pulmonary embolism",
    "pe_subsegmentalonly": "Isolated subsegmental pulmonary embolism",
}
"""The labels that describe the scan. The table's others are later outcomes, even where named like a finding."""
_KEY = "impression_id"
_COLUMNS = {"impressions": "report", "image_id": "name", "person_id": "patient", "split": "split"}


def read(context: ImportContext) -> pd.DataFrame:
    table = _table(context, "study_mapping", "image_id", optional=["person_id"])
    for kind, column in (("splits", "split"), ("impressions", "impressions")):
        other = _table(context, kind, column, optional=[] if "person_id" in table else ["person_id"])
        table = table.merge(other.drop_duplicates(_KEY), on=_KEY, how="left")
    if "person_id" not in table:
        raise ManifestError("has no person_id in any of its tables", "Download them again.", source=context.root)
    table = _with_labels(context, table).fillna("").rename(columns={**_COLUMNS, **FINDINGS, _KEY: "study"})
    table["name"] = base_names(table["name"])
    table["split"], _ = stated_splits(table["split"], str(context.root))

    rows = context.join(table, context.scans(rf".+{NIFTI}", "full/CTPA/<image_id>.nii.gz"))
    rows = context.drop(rows, rows["split"] == "", "in no split")
    rows = context.drop(rows, rows["report"] == "", "has no impression")
    context.sidecar.update(cohort="INSPECT", findings=[name for name in FINDINGS.values() if name in rows])
    return context.without_leaks(rows)


def _pattern(kind: str) -> str:
    return rf"{kind}(?:_[\d_-]+)?\.[tc]sv"


def _table(context: ImportContext, kind: str, column: str, optional: Sequence[str]) -> pd.DataFrame:
    table = read_columns(context.require(_pattern(kind), f"{kind}_<date>.tsv"), _KEY, column, optional=optional)
    return table[[name for name in (_KEY, column, *optional) if name in table]]


def _with_labels(context: ImportContext, table: pd.DataFrame) -> pd.DataFrame:
    if not (path := context.find(_pattern("labels"))):
        context.notes.append("labels_<date>.tsv is missing, so there are no findings.")
        return table
    labels = read_columns(path, _KEY, optional=list(FINDINGS)).drop_duplicates(_KEY)
    used = [name for name in FINDINGS if name in labels]
    if others := [name for name in labels if name not in used and not column_key(name).endswith("id")]:
        context.notes.append(
            f"Label columns that are not about embolism in this scan are not used: {', '.join(others)}."
        )
    return table.merge(labels[[_KEY, *used]], on=_KEY, how="left")
