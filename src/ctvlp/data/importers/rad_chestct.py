"""RAD-ChestCT, with its labels under CT-RATE's names."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pandas as pd

from ctvlp.core.files import StrPath
from ctvlp.core.validation import read_yaml
from ctvlp.data.importers.context import ImportContext, base_names, read_columns
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, column_key, expanded, require_distinct, spelled_as, tidy_name
from ctvlp.errors import ManifestError, did_you_mean

FINDINGS: dict[str, Sequence[str]] = {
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
"""Each finding is present if any of these abnormalities is, at any location. The papers do not give their mapping."""
SCORED_AS = {"Calcification": ["Arterial wall calcification", "Coronary artery wall calcification"]}
"""The model's findings whose highest score stands for one of the dataset's."""
_OUR_MAPPING = (
    "The mapping from RAD-ChestCT's labels to CT-RATE's findings is ctvlp's own, and may not be the papers'. "
    "By default it counts a calcification, nodule or hernia in any organ."
)
_SPLITS = {"trn": "train", "val": "validation", "tst": "test"}
_LABELS = r"img(?:train|valid|test)_Abnormality_and_Location_Labels\.csv"


def read(context: ImportContext, *, mapping: StrPath | None = None) -> pd.DataFrame:
    """`mapping` is a YAML file of changes to `FINDINGS`, which may also name an `abnormality*location`."""
    changes = {} if mapping is None else _read_mapping(mapping)
    columns = {name: sources for name, sources in (FINDINGS | changes).items() if sources}
    scans = context.scans(r"(?:trn|val|tst)\d+\.npz", "trn00001.npz")
    context.require(_LABELS, "imgtrain_Abnormality_and_Location_Labels.csv, nor its like for valid or test")
    labels = pd.concat(_labels(path, columns, changes) for path in context.files(_LABELS))
    findings = [name for name in columns if name in labels]
    if absent := [name for name in columns if name not in labels]:
        context.notes.append(f"The tables have no columns for: {', '.join(absent)}.")
    context.notes.append("The label tables name no patients, so each scan counts as one.")
    changed = f"It was changed for: {', '.join(changes)}." if changes else "`ctvlp import --mapping` changes it."
    note = f"{_OUR_MAPPING} {changed}"
    context.notes.append(note)
    context.sidecar.update(cohort="RAD-ChestCT", findings=findings, scored_as=SCORED_AS, test_set_note=note)
    context.sidecar["mapping"] = {name: list(columns[name]) for name in findings}
    rows = context.join(labels[["name", *findings]], scans)
    split = rows["name"].str.slice(0, 3).str.lower().map(_SPLITS)
    return rows.assign(patient=rows["name"], study=rows["name"], split=split, spacing="0.8 0.8 0.8", orientation="IPL")


def _read_mapping(source: StrPath) -> dict[str, Sequence[str]]:
    given = read_yaml(expanded(source), ManifestError, as_text=True)
    remedy = "Write a line for each finding, as in `Calcification: [calcification*aorta]`, or `[]` to leave one out."
    if not isinstance(given, dict) or not given:
        raise ManifestError("maps no finding to columns", remedy, source=source)
    require_distinct(map(str, given), source, "findings")
    mapping: dict[str, Sequence[str]] = {}
    for name, value in given.items():
        sources, key = value.split(",") if isinstance(value, str) else value, column_key(name)
        if not isinstance(sources, list) or not all(isinstance(one, str) and one.strip() for one in sources):
            raise ManifestError(f"gives no list of columns for {name!r}", remedy, source=source)
        if not key or key in (*KNOWN_COLUMNS, "name"):
            raise ManifestError(f"a finding cannot be named {name!r}", "Rename it.", source=source)
        mapping[spelled_as(name, FINDINGS) or tidy_name(name)] = [one.strip() for one in sources]
    return mapping


def _labels(path: str, mapping: Mapping[str, Sequence[str]], required: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    table = read_columns(path, "NoteAcc_DEID")
    named = defaultdict(list)
    for column in table.columns:
        for key in {column_key(column), column_key(column.partition("*")[0])}:
            named[key].append(column)
    if absent := [name for names in required.values() for name in names if column_key(name) not in named]:
        remedy = did_you_mean(absent[0], table.columns) or "Name an abnormality, or an abnormality*location."
        raise ManifestError(f"has no column {absent[0]!r}, which --mapping names", remedy, source=path)
    labels = {}
    for finding, names in mapping.items():
        if columns := [column for name in names for column in named[column_key(name)]]:
            highest = table[columns].apply(pd.to_numeric, errors="coerce").max(axis=1)
            labels[finding] = highest.map({0: "0", 1: "1"})
    if not labels:
        raise ManifestError("has no columns like 'nodule*left_lung'", "Download it again.", source=path)
    return pd.DataFrame({"name": base_names(table["NoteAcc_DEID"]), **labels})
