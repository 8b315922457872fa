"""CT-RATE, in either edition: `train_fixed` is in HU, and `train` needs its metadata to be read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from ctvlp.data.cache.downloads import HubPath
from ctvlp.data.importers.context import NIFTI, ImportContext, base_names, is_in, read_columns
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.errors import ManifestError, warn
from ctvlp.reports import CT_RATE_FINDINGS
from ctvlp.volumes.io.nifti import header_spacing

SECTIONS = {
    "clinical": "ClinicalInformation_EN",
    "technique": "Technique_EN",
    "findings": "Findings_EN",
    "impressions": "Impressions_EN",
}
_PARTS = {"train": "train", "valid": "valid(?:ation)?"}
_NAME = r"(?-i:train|valid)_\d+_[a-z]+_\d+"
_METADATA = ("XYSpacing", "ZSpacing", "RescaleSlope", "RescaleIntercept", "ImageOrientationPatient")
_TABLES = (
    "radiology_text_reports/train_reports.csv",
    "radiology_text_reports/validation_reports.csv",
    *(f"multi_abnormality_labels/{part}_predicted_labels.csv" for part in _PARTS),
    *(f"metadata/no_chest_{part}.txt" for part in _PARTS),
)


@dataclass(kw_only=True)
class HubContext(ImportContext):
    """An import from the Hub. Only the tables are downloaded, to `root`; the manifest holds the scans' addresses."""

    repo: HubPath


def open_hub(address: str) -> HubContext:
    repo = HubPath.parse(address).pinned()
    tables = [table for name in _TABLES if (table := repo._replace(file=f"dataset/{name}").download(missing_ok=True))]
    if not tables:
        remedy = "Give the address of CT-RATE or of a copy of it."
        raise ManifestError(f"has no dataset/{_TABLES[0]}", remedy, source=address)
    return HubContext(tables[0].parents[2], repo=repo)


def read(
    context: ImportContext,
    *,
    sections: Sequence[str] = ("findings",),
    edition: str | None = None,
    validation: float = 0.05,
    keep_non_chest: bool = False,
) -> pd.DataFrame:
    """`edition` says what the volumes outside a *_fixed folder are, for a copy that was moved or fixed in place.

    `keep_non_chest` keeps the volumes that the dataset lists as no chest, as the papers' test set of 3,039 does.
    """
    columns = _section_columns(sections)
    if edition not in (None, "fixed", "original"):
        raise ManifestError(f"there is no edition {edition!r}", "Choose fixed or original.")
    scans = _listed_scans(context, edition) if isinstance(context, HubContext) else _scans(context, edition)
    parts = [part for part in _PARTS if scans["name"].str.startswith(part).any()]
    if not parts:
        return scans
    rows = context.join(pd.concat([_labelled_reports(context, part, columns) for part in parts]), scans)
    if not keep_non_chest:
        other = is_in(rows["name"], _not_chests(context, parts))
        if tested := int(rows["name"][other].str.startswith("valid").sum()):
            context.sidecar["test_set_note"] = (
                f"CT-RATE: {tested} volumes that are not of the chest are left out of the test set. The papers test on "
                "all; `ctvlp import --keep-non-chest` keeps them."
            )
        rows = context.drop(rows, other, "not a chest scan")
    rows = _with_geometry(context, rows)
    if edition is None:
        _refuse_if_fixed(rows[~rows["fixed"]])

    rows["study"] = rows["name"].str.replace(r"_\d+$", "", regex=True)
    rows["patient"] = rows["study"].str.replace(r"_[^_]+$", "", regex=True)
    rows["split"] = np.where(rows["name"].str.startswith("train"), "train", "test")
    reconstruction = rows["name"].str.replace(r"^.*_", "", regex=True).map(float)
    rows = rows.iloc[np.lexsort([reconstruction, pd.factorize(rows["study"])[0]])]
    if blank := int((rows["report"] == "").sum()):
        context.notes.append(f"{blank} volume(s) have an empty report.")
    context.notes.append(f"Reports are {' + '.join(columns)}. The dataset's valid part is the test split.")
    findings = [name for name in CT_RATE_FINDINGS if name in rows]
    context.sidecar.update(cohort="CT-RATE", findings=findings, report_sections=columns)
    return context.hold_out(rows.drop(columns="fixed"), validation)


def _section_columns(sections: Sequence[str]) -> list[str]:
    columns = []
    for name in re.split(r"[\s,+]+", sections if isinstance(sections, str) else ",".join(sections)):
        matches = [column for column in SECTIONS.values() if len(name) > 3 and column.lower().startswith(name.lower())]
        if not matches:
            raise ManifestError(f"CT-RATE's reports have no section {name!r}", f"Choose from {', '.join(SECTIONS)}.")
        columns += matches
    return list(dict.fromkeys(columns))


def _scans(context: ImportContext, edition: str | None) -> pd.DataFrame:
    """One file for each name, the fixed one if there are two, with its organ mask."""
    files = context.scans(_NAME + NIFTI, "train_fixed/train_1/train_1_a/train_1_a_1.nii.gz")
    inside = files["volume"].str.slice(len(context.root.as_posix()))
    is_mask = inside.str.contains(r"/(?:ts_[^/]*|[^/]*segmentation[^/]*)/")
    masks = files[inside.str.contains("/ts_total/", regex=False)].drop_duplicates("name")
    fixed = inside.str.contains(r"/(?:train|valid)_fixed/")
    known = fixed | inside.str.contains(r"/(?:train|valid)/") | (edition is not None)
    scans = files.assign(fixed=fixed | (edition == "fixed"))[~is_mask]
    scans = context.drop(scans, ~known[~is_mask], "outside the train and valid folders, so of no known --edition")
    scans = scans.iloc[np.argsort(~fixed[scans.index], kind="stable")]
    superseded = scans["name"].duplicated() & ~scans["fixed"]
    scans = context.drop(scans, superseded, "the fixed edition's copy is used instead")
    scans = scans.merge(masks.rename(columns={"volume": "organ_mask"}), on="name", how="left")

    # The masks carry the scanner's origin, which the original files lack: they would not line up.
    if unplaced := int((scans["organ_mask"].notna() & ~scans["fixed"]).sum()):
        context.notes.append(f"{unplaced} organ mask(s) are not used: they fit the fixed edition's volumes only.")
    scans["organ_mask"] = scans["organ_mask"].where(scans["fixed"]).fillna("")
    if (scans["organ_mask"] != "").any():
        context.sidecar["organ_labels"] = "v2"
    return scans


def _listed_scans(context: HubContext, edition: str | None) -> pd.DataFrame:
    """The address of each volume in the tables, and of its mask. Listing the repository would take far longer."""
    if edition == "original":
        raise ManifestError("only the fixed edition is read from the Hub", "Leave out --edition.")
    names = pd.concat([_reports(context, part, [SECTIONS["findings"]])["name"] for part in _PARTS]).drop_duplicates()
    names = names[names.str.fullmatch(_NAME)]
    files = names.str.replace(r"^((([a-z]+)_\d+)_[a-z]+)_\d+$", r"\3_fixed/\2/\1/", regex=True) + names + ".nii.gz"
    top = context.repo._replace(file="dataset")
    context.sidecar["organ_labels"] = "v2"
    context.notes.append("The scans are still on the Hub: `ctvlp prepare RECIPE --data MANIFEST --out DIR` reads them.")
    paths = {"volume": f"{top}/" + files, "organ_mask": f"{top}/ts_seg/ts_total/" + files}
    return pd.DataFrame({"name": names, "fixed": True, **paths}).reset_index(drop=True)


def _table(path: str, *required: str, optional: Sequence[str] = ()) -> pd.DataFrame:
    table = read_columns(path, "VolumeName", *required, optional=optional)
    return table.assign(name=base_names(table["VolumeName"]))


def _reports(context: ImportContext, part: str, columns: list[str]) -> pd.DataFrame:
    expected = f"radiology_text_reports/{'train' if part == 'train' else 'validation'}_reports.csv"
    table = _table(context.require(rf"{_PARTS[part]}_reports\.csv", expected), *columns)
    first, *others = (table[name].mask(table[name].str.fullmatch(r"(?i)not given\.?"), "") for name in columns)
    for text in others:
        first = (first + "\n" + text).str.strip()
    return pd.DataFrame({"name": table["name"], "report": first})


def _labelled_reports(context: ImportContext, part: str, columns: list[str]) -> pd.DataFrame:
    rows = _reports(context, part, columns)
    if not (path := context.find(rf"{_PARTS[part]}_predicted_labels\.csv")):
        context.notes.append(f"multi_abnormality_labels/{part}_predicted_labels.csv is missing: no labels for {part}.")
        return rows
    labels = _table(path, optional=CT_RATE_FINDINGS).filter(["name", *CT_RATE_FINDINGS])
    return rows.merge(labels.drop_duplicates("name"), on="name", how="left")


def _not_chests(context: ImportContext, parts: list[str]) -> list[str]:
    lines = []
    for part in parts:
        if path := context.find(rf"no_chest_{_PARTS[part]}\.txt"):
            lines += read_utf8(Path(path)).decode().split()
        else:
            warn(f"{context.root}: metadata/no_chest_{part}.txt is missing, so scans that are not chests stay in.")
    return base_names(pd.Series(lines, dtype=str)).tolist()


def _with_geometry(context: ImportContext, rows: pd.DataFrame) -> pd.DataFrame:
    """Declare the rescaling and geometry of the original edition's volumes, and of those alone."""
    original = rows.loc[~rows["fixed"], ["name"]]
    if original.empty:
        return rows
    tables = []
    for part, pattern in _PARTS.items():
        if original["name"].str.startswith(part).any():
            expected = f"metadata/{'train' if part == 'train' else 'validation'}_metadata.csv, which {part}/ needs"
            tables.append(_table(context.require(rf"{pattern}_metadata\.csv", expected), *_METADATA))
    metadata = original.merge(pd.concat(tables).drop_duplicates("name"), on="name")
    xy, z, slope, intercept, cosines = (metadata[name] for name in _METADATA)
    declared = metadata[["name"]].assign(slope=slope.map(_number), intercept=intercept.map(_number))
    declared = declared.assign(spacing=list(map(_spacing, xy, z)), orientation=cosines.map(cache(_orientation)))
    rows = rows.merge(declared, on="name", how="left")
    rows = context.drop(rows, ~rows["fixed"] & rows["slope"].isna(), "not in the metadata, which its header needs")
    for name in ("spacing", "slope", "intercept", "orientation"):
        rows = context.drop(rows, rows[name] == "", f"its metadata gives no {name}")
    return rows


def _refuse_if_fixed(original: pd.DataFrame) -> None:
    """An original file's header is wrong. One that agrees with the metadata would be rescaled a second time."""
    for row in original.iloc[:: max(1, len(original) // 8)].itertuples():
        stated, found = _numbers(row.spacing), header_spacing(row.volume)
        if found and np.allclose(found, stated, rtol=1e-3) and not np.allclose(found, 1):
            cause = "is among the original volumes but has a true header, so it may be in HU already"
            remedy = "If so, pass --edition fixed. If not, pass --edition original."
            raise ManifestError(cause, remedy, source=row.volume)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", text)]


def _number(text: str) -> str:
    return f"{numbers[0]:.10g}" if len(numbers := _numbers(text)) == 1 else ""


def _spacing(xy: str, z: str) -> str:
    steps = _numbers(f"{xy} {z}")
    return " ".join(f"{step:.10g}" for step in steps) if _number(z) and len(steps) == 3 and min(steps) > 0 else ""


def _orientation(cosines: str) -> str:
    """Letters for DICOM's row and column directions and for their normal, along which the slices run."""
    if len(numbers := _numbers(cosines)) != 6:
        return ""
    axes = np.array([numbers[:3], numbers[3:], np.cross(numbers[:3], numbers[3:])])
    nearest = np.abs(axes).argmax(axis=1)
    letters = [("LPS" if axis[index] > 0 else "RAI")[index] for axis, index in zip(axes, nearest, strict=True)]
    return "".join(letters) if len(set(nearest)) == 3 else ""
