"""CC-CCII, as folders of 8-bit pictures or as VoCo's arrays. It records no HU or geometry, so both are assumed."""

import numpy as np
import pandas as pd
from PIL import Image

from ctvlp.data.importers.context import NOT_DOWNLOADED, ImportContext, is_in, read_columns
from ctvlp.data.manifest.patients import seeded_splits
from ctvlp.errors import ManifestError
from ctvlp.volumes.io.pictures import PICTURE_SUFFIXES

CLASSES = {"Normal": "Normal", "CP": "Common pneumonia", "NCP": "COVID-19 pneumonia"}
"""By folder, in the order of VoCo's targets. The names are words because zero-shot prompts are made of them."""
_LUNG_WINDOW = "0:255=-1350:150"
_WIDTH_MM, _LENGTH_MM = 350, 300
_ARRAY = r"p\d+-s\d+\.npy"


def read(context: ImportContext, *, fold: int = 0, validation: float = 0.1) -> pd.DataFrame:
    """`fold` is one of VoCo's three, if its tables are there."""
    scans = _picture_folders(context)
    if not (has_pictures := len(scans) > 0):
        scans = context.scans(_ARRAY, "NCP/<patient>/<scan>/*.png or p<patient>-s<scan>.npy")
    elif context.files(_ARRAY):
        context.notes.append("Both pictures and arrays are here; the pictures are used.")
    if not has_pictures or fold or context.find(r"CC_CCII_fold\d_\w+\.csv"):
        rows = context.join(_fold(context, fold), scans.drop(columns=["patient", "class"], errors="ignore"))
        rows = context.hold_out(context.without_leaks(rows), validation)
        context.notes.append(f"Fold {fold}'s valid part is the test split.")
        context.sidecar["fold"] = fold
    else:
        rows = scans.assign(split=seeded_splits(scans["patient"], 0))
        context.notes.append("There are no fold tables, so patients are split 80/10/10 by a hash of their id.")
    rows = _complete(context, rows) if has_pictures else rows
    spacings = list(map(_spacing, context.counting(rows.to_dict("records"))))
    rows = rows.assign(spacing=spacings, orientation="LPI" if has_pictures else "IPL")
    rows = context.drop(rows, rows["spacing"] == "", "unreadable, or a single slice")
    context.notes.append(
        f"The dataset records no HU and no geometry. Assumed: a lung window ({_LUNG_WINDOW}), {_WIDTH_MM} mm across, "
        f"{_LENGTH_MM} mm long, and slices from head to feet. --intensity, --spacing and --orientation replace these."
    )
    context.sidecar.update(cohort="CC-CCII", findings=[])
    return rows.assign(study=rows["name"], intensity=_LUNG_WINDOW).drop(columns=["picture", "slices"], errors="ignore")


def _picture_folders(context: ImportContext) -> pd.DataFrame:
    classes, rows = {folder.lower(): name for folder, name in CLASSES.items()}, []
    for folder, names in context.folders():
        label, patient, scan = ["", "", *folder.split("/")][-3:]
        if label.lower() in classes and (found := [name for name in names if name.lower().endswith(PICTURE_SUFFIXES)]):
            rows.append((f"p{patient}-s{scan}", folder, patient, classes[label.lower()], found[0], len(found)))
    return pd.DataFrame(rows, columns=["name", "volume", "patient", "class", "picture", "slices"])


def _listing(path: str, *required: str, optional: tuple[str, ...] = ()) -> pd.DataFrame:
    table = read_columns(path, "patient_id", "scan_id", *required, optional=optional)
    return table.assign(name="p" + table["patient_id"] + "-s" + table["scan_id"])


def _fold(context: ImportContext, fold: int) -> pd.DataFrame:
    parts, targets = [], {str(target): name for target, name in enumerate(CLASSES.values())}
    for part, split in (("train", "train"), ("valid", "test")):
        path = context.require(rf"CC_CCII_fold{fold}_{part}\.csv", f"CC_CCII_fold{fold}_{part}.csv")
        table = _listing(path, "target")
        classes = table["target"].str.removesuffix(".0").map(targets)
        if classes.isna().any():
            raise ManifestError("has a target other than 0, 1 and 2", "Download it again.", source=path)
        parts.append(table[["name"]].assign(patient=table["patient_id"], **{"class": classes}, split=split))
    return pd.concat(parts[::-1], ignore_index=True)


def _complete(context: ImportContext, rows: pd.DataFrame) -> pd.DataFrame:
    """Without the folders that hold fewer slices than the dataset lists."""
    if not (path := context.find(r"unzip_filenames\.csv")):
        return rows
    listed = _listing(path, optional=("n_slice",)).drop_duplicates("name")
    if "fold" not in context.sidecar:
        context.drop(listed, ~is_in(listed["name"], rows["name"]), NOT_DOWNLOADED)
    if "n_slice" not in listed:
        return rows
    expected = rows["name"].map(pd.to_numeric(listed.set_index("name")["n_slice"], errors="coerce"))
    return context.drop(rows, rows["slices"] < expected, "has fewer slices than unzip_filenames.csv lists")


def _spacing(row: dict) -> str:
    """The assumed mm along the stored axes, or "" for a scan that cannot be read or is a single slice."""
    try:
        if "picture" in row:
            with Image.open(f"{row['volume']}/{row['picture']}") as picture:
                slices, width = row["slices"], picture.width
        else:
            slices, _, width = np.load(row["volume"], mmap_mode="r", allow_pickle=False).squeeze().shape
        across, along = f"{_WIDTH_MM / width:.6g}", f"{_LENGTH_MM / slices:.6g}"
    except (OSError, ValueError, EOFError, ZeroDivisionError, Image.DecompressionBombError):
        return ""
    if slices == 1:
        return ""
    return f"{across} {across} {along}" if "picture" in row else f"{along} {across} {across}"
