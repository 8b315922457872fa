"""Public datasets that are NIfTI scans with a table of reports: BIMCV-R, INSPECT and Merlin."""

import numpy as np
import pandas as pd

from ctvlp.data.importers.context import NIFTI, ImportContext, base_names, read_columns
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, column_key, spelled_as
from ctvlp.data.manifest.patients import disagreeing, patient_draws, stated_splits
from ctvlp.errors import ManifestError, warn
from ctvlp.volumes.io.nifti import header_spacing

_BIMCV_TRAINING_SHARE = 0.8
_WIDEST_GAP_MM = 20
_INSPECT_FINDINGS = {
    "pe_positive": "Pulmonary embolism",
    "pe_acute": "Acute pulmonary embolism",
    "pe_subsegmentalonly": "Isolated subsegmental pulmonary embolism",
}
"""The labels that describe the scan. The table's others are later outcomes, even where named like a finding."""


def read_bimcv_r(
    context: ImportContext, *, validation: float = 0.05, keep_mismatched: bool = False, resplit: bool = False
) -> pd.DataFrame:
    """Chest CT with reports translated from Spanish.

    `keep_mismatched` keeps rows whose file is named for another patient or session than their report.
    `resplit` tests on a fifth of the patients, not on the table's last fifth, which those rows fill.
    """
    if keep_mismatched and resplit:
        raise ManifestError("--resplit divides only the rows that match their reports", "Leave out --keep-mismatched.")
    path = context.require(r"curated_ct_report_path_En\.csv", "meta/curated_ct_report_path_En.csv")
    columns = {"path": "name", "Report_en": "report", "PatientID": "patient", "ReportID": "study"}
    listed = read_columns(path, *columns, optional=["Labels"]).filter([*columns, "Labels"])
    listed = listed.rename(columns={**columns, "Labels": "labels"}).assign(name=base_names(listed["path"]))
    scans = context.scans(rf".+{NIFTI}", "CT1/ct/*.nii.gz")
    scans = scans.sort_values("volume", key=lambda paths: ~paths.str.contains(r"/ct/[^/]+$"), kind="stable")

    named = listed["name"].str.extract(r"^(sub-[^_]+)_(ses-[^_]+)")
    other_patient = listed["patient"].str.startswith("sub-") & (named[0] != listed["patient"])
    other_session = listed["study"].str.startswith("ses-") & (named[1] != listed["study"])
    mismatched = named[0].notna() & (other_patient | other_session)
    # Over the whole table, so that a row's split does not depend on what is downloaded.
    if resplit:  # with another seed than the one that holds out validation patients
        is_test = patient_draws(listed["patient"].tolist(), seed=1) >= _BIMCV_TRAINING_SHARE
        note = "BIMCV-R is tested on 20% of its patients, by a hash of their id. That is not the papers' test set."
        context.sidecar["test_set_note"] = note
    else:
        is_test = np.arange(len(listed)) >= int(len(listed) * _BIMCV_TRAINING_SHARE)
        note = "The table's first 80% of rows are for training, and the rest are the test split."
        if mismatched[is_test].any():
            doubt = _doubt(mismatched[is_test], keep_mismatched)
            context.sidecar["test_set_note"] = f"BIMCV-R: {doubt}"
            warn(f"{doubt} --resplit gives a test set of sound rows, by patient.", source=path)
    mismatched &= not keep_mismatched
    tested = set(listed["patient"][is_test & ~mismatched])
    rows = context.join(listed.assign(split=np.where(is_test, "test", "train"), mismatched=mismatched), scans)
    reason = "its file is named for another patient or session (--keep-mismatched)"
    rows = context.drop(rows, rows.pop("mismatched"), reason)
    leaks = (rows["split"] == "train") & rows["patient"].isin(tested)
    rows = context.drop(rows, leaks, "its patient is also in the test split")
    failed = rows["report"].str.contains("something wrong with the data", case=False) | (rows["report"] == "")
    rows = context.drop(rows, failed, "its report is empty or reads 'Something wrong with the data'")

    found = list(map(header_spacing, context.counting(rows["volume"].tolist())))
    rows = context.drop(rows.assign(spacing=list(map(_true_spacing, found))), [not one for one in found], "unreadable")
    if fixed := int((rows["spacing"] != "").sum()):
        context.notes.append(f"{fixed} header(s) give a spacing 100 times too large; the manifest has the true one.")
    rows["study"] = (rows["patient"] + "/" + rows["study"]).where(rows["study"] != "", "")
    context.notes.append(note)
    context.sidecar.update(cohort="BIMCV-R", findings=[])
    return context.hold_out(rows, validation)


def _doubt(mismatched: pd.Series, are_kept: bool) -> str:
    """What the mismatched rows of BIMCV-R's test split do to its figures."""
    wrong, total = int(mismatched.sum()), len(mismatched)
    counts = f"{wrong:,} of the {total:,} test rows name a file of another patient or session than their report."
    if are_kept:
        return f"{counts} They are kept, so {wrong / total:.0%} of the test pairs are wrong."
    return f"{counts} Only {total - wrong:,} are left, so retrieval is easier than in the papers, and does not compare."


def _true_spacing(spacing: tuple[float, ...] | None) -> str:
    """Some of BIMCV-R's headers give a slice spacing 100 times too large. For the others this is blank."""
    if not spacing or max(spacing) <= _WIDEST_GAP_MM:
        return ""
    return " ".join(f"{step / 100 if step > _WIDEST_GAP_MM else step:.6g}" for step in spacing)


def read_inspect(context: ImportContext) -> pd.DataFrame:
    """CT pulmonary angiograms with the impressions of their reports."""
    key, dated = "impression_id", r"(?:_[\d_-]+)?\.[tc]sv"
    table = pd.DataFrame()
    for kind, column in (("study_mapping", "image_id"), ("splits", "split"), ("impressions", "impressions")):
        part = read_columns(context.require(kind + dated, f"{kind}_<date>.tsv"), key, column, optional=["person_id"])
        part = part.filter([key, column] if "person_id" in table else [key, column, "person_id"])
        table = table.merge(part.drop_duplicates(key), on=key, how="left") if key in table else part
    if "person_id" not in table:
        raise ManifestError("has no person_id in any of its tables", "Download them again.", source=context.root)
    if path := context.find(f"labels{dated}"):
        labels = read_columns(path, key, optional=list(_INSPECT_FINDINGS)).drop_duplicates(key)
        table = table.merge(labels.filter([key, *_INSPECT_FINDINGS]), on=key, how="left")
        if unused := [name for name in labels if name not in _INSPECT_FINDINGS and not column_key(name).endswith("id")]:
            context.notes.append(f"Labels that are not about embolism in this scan are not used: {', '.join(unused)}.")
    else:
        context.notes.append("labels_<date>.tsv is missing, so there are no findings.")
    names = {key: "study", "impressions": "report", "image_id": "name", "person_id": "patient", **_INSPECT_FINDINGS}
    table = table.fillna("").rename(columns=names)
    table = table.assign(name=base_names(table["name"]), split=stated_splits(table["split"]))

    rows = context.join(table, context.scans(rf".+{NIFTI}", "full/CTPA/<image_id>.nii.gz"))
    rows = context.drop(rows, rows["split"] == "", "in no split")
    rows = context.drop(rows, rows["report"] == "", "has no impression")
    context.sidecar.update(cohort="INSPECT", findings=[name for name in _INSPECT_FINDINGS.values() if name in rows])
    return context.without_leaks(rows)


def read_merlin(context: ImportContext) -> pd.DataFrame:
    """Abdominal CT with reports, and 30 findings that were matched in them by phrase."""
    scans = context.scans(rf".+{NIFTI}", "merlin_data/<study id>.nii.gz")
    path = context.require(r"reports_final\.(?:xlsx|csv)", "reports_final.xlsx")
    table = read_columns(path, "study id", "Findings", "Split", optional=["Few Shot"])
    listed = table.filter(["Findings", "Few Shot"]).rename(columns={"Findings": "report", "Few Shot": "few_shot"})
    listed = listed.assign(name=base_names(table["study id"]), split=stated_splits(table["Split"]))
    listed = context.drop(listed, listed["split"] == "", "in no split")
    listed = context.drop(listed, listed["report"] == "", "its report is empty")
    listed = context.drop(listed, disagreeing(listed["name"], listed["report"]), "has several different reports")
    listed = context.without_leaks(listed.assign(patient=listed["name"], study=listed["name"]))

    labels = _merlin_table(context, "zero_shot_findings_disease_cls", "there are no findings")
    labels = labels.rename(columns=lambda name: name.replace("_", " ").capitalize())  # prompts are made of the names
    listed = listed.join(labels, on="name")
    facts = _merlin_table(context, "metadata", "there is nothing to break results down by")
    listed = listed.join(facts[[name for name in facts if not spelled_as(name, listed.columns)]], on="name")
    context.notes.append("The tables name no patients, so each study counts as one.")
    context.sidecar.update(cohort="Merlin", findings=list(labels.columns))
    return context.join(listed, scans)


def _merlin_table(context: ImportContext, stem: str, without: str) -> pd.DataFrame:
    """An optional table's unreserved columns, indexed by the study's id."""
    if not (path := context.find(rf"{stem}\.(?:xlsx|csv)")):
        context.notes.append(f"{stem}.csv is missing, so {without}.")
        return pd.DataFrame(index=pd.Index([], dtype=str))
    table = read_columns(path, "study id")
    table = table.set_index(base_names(table.pop("study id")))
    reserved = (*KNOWN_COLUMNS, "name")
    kept = [name for name in table if not spelled_as(name, reserved) and not name.startswith("Unnamed: ")]
    return table.loc[~table.index.duplicated(), kept]
