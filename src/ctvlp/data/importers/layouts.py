"""The table of layouts, and the steps that all imports share."""

import os
from collections.abc import Callable
from inspect import signature
from typing import Any

import pandas as pd

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.importers import cc_ccii, ct_rate, decathlon, folder, rad_chestct, report_datasets
from ctvlp.data.importers.context import ImportContext, Imported
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, PATH_COLUMNS, SPLITS
from ctvlp.data.manifest.io import real_path, write_manifest
from ctvlp.data.manifest.patients import written_paths
from ctvlp.data.tables.io import require_free_table
from ctvlp.errors import ManifestError
from ctvlp.volumes.io.scan_file import ScanFile

LAYOUTS: dict[str, Callable[..., pd.DataFrame]] = {
    "ct-rate": ct_rate.read,
    "rad-chestct": rad_chestct.read,
    "bimcv-r": report_datasets.read_bimcv_r,
    "inspect": report_datasets.read_inspect,
    "merlin": report_datasets.read_merlin,
    "cc-ccii": cc_ccii.read,
    "decathlon": decathlon.read,
    "folder": folder.read,
}
_DECLARATIONS = ("spacing", "orientation", "intensity")


def import_dataset(
    layout: str,
    root: StrPath,
    out: StrPath | None = None,
    *,
    one_per_study: bool = False,
    split: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Imported:
    """List a dataset's scans as a manifest, and write it to `out` if that is given.

    Args:
        layout: The dataset's name in `LAYOUTS`, or "folder" for your own scans.
        root: The folder that holds it, whole or in part. For ct-rate also hf://datasets/OWNER/NAME, on the Hub.
        out: The manifest to write. A sidecar goes beside it.
        one_per_study: Keep only the first reconstruction of each scan.
        split: Put every row in this split, as for an external test set.
        overwrite: Replace `out` if it exists.
        progress: Called with (done, total), in scans or folders.
        options: The layout's options, and `spacing`, `orientation` and `intensity`, which are declared for every row.

    Returns:
        The manifest's `frame` and `sidecar`, what was `left_out` by reason, and `notes`.

    Example:
        >>> import_dataset("folder", "export", "manifest.csv", reports="ris.xlsx").left_out
        {'has no report': ['scans/17.nii.gz']}
    """
    options = {name: value for name, value in options.items() if value is not None}
    declared = {name: options.pop(name) for name in _DECLARATIONS if name in options}
    layout = layout.lower().replace("_", "-")
    if layout not in LAYOUTS:
        raise ManifestError(f"there is no layout {layout!r}", f"Choose one of {', '.join(LAYOUTS)}.")
    if split not in (None, *SPLITS):
        raise ManifestError(f"there is no split {split!r}", f"Choose one of {', '.join(SPLITS)}.")
    accepted = list(signature(LAYOUTS[layout]).parameters)[1:]
    if unknown := [name for name in options if name not in accepted]:
        flags = [f"--{name.replace('_', '-')}" for name in (unknown[0], *accepted)]
        raise ManifestError(f"{flags[0]} does not apply to {layout}", f"Its options: {', '.join(flags[1:]) or 'none'}.")
    context = _open(layout, root, progress)
    ScanFile(context.root, **declared)  # refuses what it cannot parse
    if out is not None:
        require_free_table(out, overwrite)

    rows = LAYOUTS[layout](context, **options)
    for column in rows.columns.intersection(PATH_COLUMNS):
        paths = rows[column].fillna("").astype(str)
        misread = (written_paths(paths) != paths.str.replace(os.sep, "/")) | paths.str.contains("\r", regex=False)
        rows = context.drop(rows, misread, "a table would misread a backslash, quote or space in its name; rename it")
    if one_per_study and "study" in rows:
        rows = context.drop(rows, rows["study"].duplicated() & (rows["study"] != ""), "a further reconstruction")
    if rows.empty:
        raise context.refusal("has no scan to import")
    rows = rows.assign(**declared, **({"split": split} if split else {})).drop(columns="name").fillna("")
    known = [name for name in KNOWN_COLUMNS if name in rows and (name == "patient" or (rows[name] != "").any())]
    known.sort(key=lambda name: name != "volume")
    rows = rows[known + [name for name in rows if name not in KNOWN_COLUMNS]].reset_index(drop=True)
    counts = {reason: len(names) for reason, names in context.left_out.items()}
    sidecar = {**context.sidecar, "layout": layout, "left_out": counts}
    if out is not None:
        write_manifest(rows, out, sidecar=sidecar, overwrite=overwrite)
    return Imported(rows, sidecar, context.left_out, context.notes)


def _open(layout: str, root: StrPath, progress: Progress | None) -> ImportContext:
    if str(root).startswith("hf:"):
        if layout != "ct-rate":
            raise ManifestError("only ct-rate can be imported from the Hub", "Download the dataset.", source=root)
        return ct_rate.open_hub(str(root))
    root = real_path(root)
    is_archive = layout == "folder" and root.suffix.lower() == ".zip" and os.path.lexists(root)
    if not is_archive and not os.path.isdir(root):  # noqa: PTH112 (it never raises)
        raise ManifestError("is not a folder", "Give the folder that the dataset was downloaded to.", source=root)
    return ImportContext(root, progress)
