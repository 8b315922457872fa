"""One manifest, to and from its file."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ctvlp.data.columns import KNOWN_COLUMNS, MISSING, PATH_COLUMNS, column_key, tidy_name
from ctvlp.data.sidecar import FORMAT_VERSION, checked_sidecar, sidecar_path
from ctvlp.data.tables import read_table, require_table_suffix, text_frame, write_table
from ctvlp.errors import InputWarning, ManifestError
from ctvlp.files import StrPath, atomic_path, require_free


def read_manifest(path: StrPath) -> pd.DataFrame:
    """A manifest as a table of text, with its known columns under their own names and its paths absolute.

    Nothing is added or judged, so it suits commands that write the table again.
    """
    return with_absolute_paths(with_known_names(read_table(path), str(path)), folder_of(path))


def write_manifest(
    frame: pd.DataFrame, path: StrPath, *, sidecar: Mapping[str, Any] | None = None, overwrite: bool = False
) -> None:
    """Write a manifest and its sidecar. Absolute paths beneath its folder become relative, so that it can move."""
    require_table_suffix(path)
    require_free(path, overwrite=overwrite)
    frame = frame.reset_index(drop=True)
    inside = "|".join(re.escape(f"{folder}{os.sep}") for folder in {folder_of(path), Path(path).absolute().parent})
    for column in frame.columns.intersection(PATH_COLUMNS):
        frame[column] = text_frame(frame[[column]])[column].str.replace(f"^(?:{inside})", "", n=1, regex=True)

    beside = sidecar_path(path)
    if not sidecar:
        if beside.exists():
            message = f"{beside} was there already and applies to {path}. Remove it if it describes another table."
            warnings.warn(message, InputWarning, stacklevel=2)
        write_table(frame, path, overwrite)
        return
    content = {"format_version": FORMAT_VERSION, **checked_sidecar(sidecar, beside)}
    text = (json.dumps(content, indent=2, ensure_ascii=False, default=str) + "\n").encode()
    unchanged = beside.is_file() and beside.read_bytes() == text
    with atomic_path(beside, overwrite=overwrite or unchanged) as partial:
        partial.write_bytes(text)
        write_table(frame, path, overwrite)


def folder_of(manifest: StrPath) -> Path:
    # The file itself is not resolved: in a Hub snapshot it is a link to a blob, away from its scans.
    return Path(manifest).expanduser().absolute().parent.resolve()


def known_name(name: str) -> str:
    return next((known for known in KNOWN_COLUMNS if column_key(known) == column_key(name)), tidy_name(name))


def with_known_names(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    seen: dict[str, str] = {}
    for name in frame.columns:
        if (key := column_key(name)) in seen:
            raise ManifestError(
                f"has two columns for one name, {seen[key]!r} and {name!r}", "Rename one.", source=source
            )
        seen[key] = name
    return frame.rename(columns=known_name)


def without_placeholders(values: pd.Series) -> pd.Series:
    """Cells without outer spaces, and blank where they say NA, NaN or the like."""
    values = values.str.strip()
    return values.mask(values.str.lower().isin(list(MISSING)), "")


def with_absolute_paths(frame: pd.DataFrame, folder: Path) -> pd.DataFrame:
    present = frame.columns.intersection(PATH_COLUMNS)
    return frame.assign(**{column: _absolute(frame[column], folder) for column in present})


def written_paths(values: pd.Series) -> pd.Series:
    """Paths with forward slashes, and without the quotes that Windows' "Copy as path" adds."""
    return without_placeholders(values).str.strip('"').str.replace("\\", "/", regex=False)


def _absolute(values: pd.Series, folder: Path) -> pd.Series:
    paths = written_paths(values)
    if (at_home := paths.str.startswith("~/")).any():
        paths[at_home] = Path.home().as_posix() + paths[at_home].str.slice(1)
    rooted = paths.str.match(r"/|[A-Za-z]:/|[A-Za-z][A-Za-z0-9]+://") | (paths == "")
    paths = paths.where(rooted, f"{folder.as_posix().rstrip('/')}/" + paths)
    if (untidy := paths.str.contains(r"/\.\.?(?:/|$)|.//|./$") & ~paths.str.contains("://", regex=False)).any():
        climbed: dict[str, str] = {}
        paths[untidy] = [_tidy(path, climbed) for path in paths[untidy].tolist()]
    return paths


def _tidy(path: str, climbed: dict[str, str]) -> str:
    # ".." after a link leads to the parent of the link's target, so that part must be asked of the file system.
    head, up, tail = path.rpartition("/../")
    if up:
        if head not in climbed:
            climbed[head] = os.path.realpath(head + up).rstrip("/")
        path = f"{climbed[head]}/{tail}"
    return os.path.normpath(path).replace(os.sep, "/")
