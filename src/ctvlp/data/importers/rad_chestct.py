"""RAD-ChestCT, with its labels under CT-RATE's names."""

from collections import defaultdict

import pandas as pd

from ctvlp.data.importers.context import ImportContext, base_names, read_columns
from ctvlp.errors import ManifestError

FINDINGS = {
    "Medical material": (
        *("catheter_or_port", "tracheal_tube", "chest_tube", "breast_implant", "pacemaker_or_defib", "stent"),
        *("clip", "staple", "gi_tube", "hardware", "suture"),
    ),
    "Calcification": ("calcification",),
    "Cardiomegaly": ("cardiomegaly",),
    "Pericardial effusion": ("pericardial_effusion",),
    "Hiatal hernia": ("hernia",),
    "Lymphadenopathy": ("lymphadenopathy",),
    "Emphysema": ("emphysema",),
    "Atelectasis": ("atelectasis",),
    "Lung nodule": ("nodule", "nodulegr1cm"),
    "Lung opacity": ("opacity",),
    "Pulmonary fibrotic sequela": ("fibrosis",),
    "Pleural effusion": ("pleural_effusion",),
    "Peribronchial thickening": ("bronchial_wall_thickening",),
    "Consolidation": ("consolidation",),
    "Bronchiectasis": ("bronchiectasis",),
    "Interlobular septal thickening": ("septal_thickening",),
}
"""Each finding is present if any of these abnormalities is, at any location."""
SCORED_AS = {"Calcification": ["Arterial wall calcification", "Coronary artery wall calcification"]}
"""The model's findings whose highest score stands for one of the dataset's."""
_SPLITS = {"trn": "train", "val": "validation", "tst": "test"}
_LABELS = r"img(?:train|valid|test)_Abnormality_and_Location_Labels\.csv"


def read(context: ImportContext) -> pd.DataFrame:
    scans = context.scans(r"(?:trn|val|tst)\d+\.npz", "trn00001.npz")
    context.require(_LABELS, "imgtrain_Abnormality_and_Location_Labels.csv, nor its like for valid or test")
    labels = pd.concat(map(_labels, context.files(_LABELS)))
    findings = [name for name in FINDINGS if name in labels]
    if absent := [name for name in FINDINGS if name not in labels]:
        context.notes.append(f"The tables have no columns for: {', '.join(absent)}.")
    context.notes.append("The label tables name no patients, so each scan counts as one.")
    context.sidecar.update(cohort="RAD-ChestCT", findings=findings, scored_as=SCORED_AS)
    rows = context.join(labels[["name", *findings]], scans)
    split = rows["name"].str.slice(0, 3).str.lower().map(_SPLITS)
    return rows.assign(patient=rows["name"], study=rows["name"], split=split, spacing="0.8 0.8 0.8", orientation="IPL")


def _labels(path: str) -> pd.DataFrame:
    table = read_columns(path, "NoteAcc_DEID")
    locations = defaultdict(list)
    for column in table.columns:
        locations[column.partition("*")[0].strip().lower()].append(column)
    labels = {}
    for finding, abnormalities in FINDINGS.items():
        if columns := [column for name in abnormalities for column in locations[name]]:
            highest = table[columns].apply(pd.to_numeric, errors="coerce").max(axis=1)
            labels[finding] = highest.map({0: "0", 1: "1"})
    if not labels:
        raise ManifestError("has no columns like 'nodule*left_lung'", "Download it again.", source=path)
    return pd.DataFrame({"name": base_names(table["NoteAcc_DEID"]), **labels})
