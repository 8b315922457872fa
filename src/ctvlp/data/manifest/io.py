"""One manifest, to and from its file, and its sidecar: the JSON for what holds for the whole table."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import Field

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.core.validation import require_format, validate
from ctvlp.data.manifest.columns import (
    KNOWN_COLUMNS,
    PATH_COLUMNS,
    PATIENT_HEADINGS,
    UNSPLIT,
    column_key,
    columns_headed,
    expanded,
    printable,
    require_distinct,
    spelled_as,
    tidy_name,
)
from ctvlp.data.manifest.patients import drawn_splits, identities, without_placeholders, written_paths
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.data.tables.io import read_table, require_free_table, text_frame, write_table
from ctvlp.errors import InputError, ManifestError, did_you_mean, warn

logger = logging.getLogger(__name__)


_ROOTED = r"/|[A-Za-z]:/|[A-Za-z][A-Za-z0-9]+://"


def read_manifest(path: StrPath) -> pd.DataFrame:
    """Read a manifest as it is, to change it and write it again. Nothing is added or checked.

    Args:
        path: A CSV, TSV, JSON Lines, Parquet or xlsx file.

    Returns:
        A table of text, with standard names for its known columns, and absolute paths. Its `attrs["manifest"]`
        is the file's path, by which `write_manifest` and `load_studies` keep each row in its split.

    Example:
        >>> frame = read_manifest("manifest.csv")
        >>> write_manifest(frame[frame["report"] != ""], "reported.csv")
    """
    frame = with_absolute_paths(with_known_names(read_table(path), str(path)), folder_of(path))
    frame.attrs["manifest"] = str(folder_of(path) / Path(path).name)
    return frame


def write_manifest(
    frame: pd.DataFrame, path: StrPath, *, sidecar: Mapping[str, Any] | None = None, overwrite: bool = False
) -> None:
    """Write a manifest and its sidecar. Absolute paths beneath its folder become relative, so that it can move.

    Only its owner can read the table, since it holds reports and patient ids.

    Args:
        frame: A row for each scan. One from `read_manifest` gains a `split` column if a row would otherwise change
            its split, as when the new sidecar has another `split_seed`.
        path: Its suffix gives the format: .csv, .tsv, .jsonl, .parquet or .xlsx.
        sidecar: What holds for the whole table. It is written as JSON beside it.
        overwrite: Replace the files if they exist.

    Example:
        >>> frame = pd.DataFrame({"volume": ["a.nii.gz"], "report": ["No nodule."], "patient": ["007"]})
        >>> write_manifest(frame, "manifest.csv", sidecar={"cohort": "north-hospital"})
    """
    require_free_table(path, overwrite)
    beside = sidecar_path(path)
    content = {"format_version": FORMAT_VERSION, **checked_sidecar(sidecar, beside)} if sidecar else read_sidecar(path)
    frame = frame.reset_index(drop=True)
    before = splits_as_read(frame)
    inside = "|".join(re.escape(f"{folder}{os.sep}") for folder in {folder_of(path), Path(path).absolute().parent})
    for column in frame.columns.intersection(PATH_COLUMNS):
        whole = text_frame(frame[[column]])[column]
        paths = whole.str.replace(f"^(?:{inside})", "", n=1, regex=True)
        misread = (without_placeholders(paths) != paths) | paths.str.match(f'{_ROOTED}|~/|"')  # a folder named NA
        frame[column] = paths.mask(misread & (paths != whole), "./" + paths)
    if before is not None and (before != UNSPLIT).any() and not before.equals(_drawn(_id_columns(frame), content)):
        logger.info("%s gains a split column, so that each row stays in its split.", path)
        frame["split"] = before

    if not sidecar:
        if beside.exists():
            warn(f"{beside} was there already and applies to {path}. Remove it if it describes another table.")
        write_table(frame, path, overwrite, private=True)
        return
    text = (json.dumps(content, indent=2, ensure_ascii=False, default=str) + "\n").encode()
    unchanged = beside.is_file() and beside.read_bytes() == text
    with atomic_path(beside, overwrite=overwrite or unchanged) as partial:
        partial.write_bytes(text)
        write_table(frame, path, overwrite, private=True)


def splits_as_read(frame: pd.DataFrame, seed: int = 0) -> pd.Series | None:
    """For a frame from `read_manifest` that states no splits: those that its rows have in their file."""
    origin = frame.attrs.get("manifest")
    if not origin or not Path(origin).is_file():
        return None
    ids = _id_columns(frame)
    if "split" in ids and (ids["split"].str.strip() != "").any():
        return None
    by_path = "volume" in ids and (identities(ids)[["patient", "study"]] == "").all(axis=1).any()
    if by_path and (written := with_known_names(read_table(origin), origin).get("volume")) is not None:
        paths = _absolute(written, folder_of(origin))
        if not paths.equals(ids["volume"]):  # rows were dropped or moved
            spellings = dict(zip(paths.tolist(), written.tolist(), strict=True))
            written = pd.Series([spellings.get(path, path) for path in ids["volume"].tolist()], dtype=str)
        ids["volume"] = written
    return _drawn(ids, read_sidecar(origin), seed)


def _id_columns(frame: pd.DataFrame) -> pd.DataFrame:
    columns = columns_headed(frame.columns, ("volume", "series", "study", "split", *PATIENT_HEADINGS))
    return text_frame(frame[columns]).reindex(range(len(frame)))


def _drawn(ids: pd.DataFrame, sidecar: Mapping[str, Any], seed: int = 0) -> pd.Series:
    return drawn_splits(identities(ids), sidecar.get("split_seed", seed), sidecar.get("one_scan_per_patient", False))


def folder_of(manifest: StrPath) -> Path:
    # The file itself is not resolved: in a Hub snapshot it is a link to a blob, away from its scans.
    return real_path(expanded(manifest).absolute().parent)


def real_path(path: StrPath) -> Path:
    """`path` with its links followed, if a table can hold its name."""
    real = os.path.realpath(expanded(path))
    if printable(real) != real:
        raise ManifestError("has a name that is not UTF-8", "Rename it.", source=printable(real))
    return Path(real)


def known_name(name: str) -> str:
    return spelled_as(name, KNOWN_COLUMNS) or tidy_name(name)


def with_known_names(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    require_distinct(frame.columns, source)
    return frame.rename(columns=known_name)


def require_columns(frame: pd.DataFrame, require: Sequence[str], source: StrPath) -> None:
    for column in require:
        if column not in frame:
            header = ", ".join(repr(name[:40]) for name in frame.columns[:12])
            remedy = f"Add it, or rename the column that holds it. {did_you_mean(column, frame.columns, 0.5)}"
            raise ManifestError(f"has no {column!r} column; its header reads {header}", remedy.strip(), source=source)
        if (frame[column].str.strip() == "").all():
            raise ManifestError(f"the column {column!r} is blank in every row", "Fill it in.", source=source)


def with_absolute_paths(frame: pd.DataFrame, folder: Path) -> pd.DataFrame:
    present = frame.columns.intersection(PATH_COLUMNS)
    return frame.assign(**{column: _absolute(frame[column], folder) for column in present})


def _absolute(values: pd.Series, folder: Path) -> pd.Series:
    paths = written_paths(values)
    if (at_home := paths.str.startswith("~/")).any():
        paths[at_home] = Path.home().as_posix() + paths[at_home].str.slice(1)
    rooted = paths.str.match(_ROOTED) | (paths == "")
    paths = paths.where(rooted, f"{folder.as_posix().rstrip('/')}/" + paths)
    if (untidy := paths.str.contains(r"/\.\.?(?:/|$)|.//|./$") & ~paths.str.contains("://", regex=False)).any():
        resolve = cache(os.path.realpath)
        paths[untidy] = [_tidy(path, resolve) for path in paths[untidy].tolist()]
    return paths


def _tidy(path: str, resolve: Callable[[str], str]) -> str:
    # ".." after a link leads to the parent of the link's target, so that part must be asked of the file system.
    head, up, tail = path.rpartition("/../")
    if up and "\0" not in head:
        path = f"{resolve(head + up).rstrip('/')}/{tail}"
    return os.path.normpath(path).replace(os.sep, "/")


FORMAT_VERSION = 1

_Name = Annotated[str, Field(pattern=r"\S")]
_Names = list[str] | tuple[str, ...]
_KEYS: dict[str, tuple[str, Any]] = {
    "format_version": ("a whole number", int),
    "split_seed": ("a whole number", int),
    "one_scan_per_patient": ("true or false", bool),
    "findings": ("a list of column names", _Names),
    "other_labels": ("a list of column names", _Names),
    "scored_as": (
        'findings with the labels whose highest score stands for each, as in {"Hernia": ["Hiatal hernia"]}',
        dict[Any, Annotated[_Names, Field(min_length=1)]],
    ),
    "cohort": ("a name", _Name),
    "licence": ("a name, such as cc-by-4.0", _Name),
    "origins": ('a list such as [{"cohort": "ct-rate"}]', list[dict]),
    "organ_labels": (
        '"v1", "v2" or organs with their ids, as in {"lung": [1, 2]}',
        Literal["v1", "v2"] | dict[Any, int | list[int] | tuple[int, ...]],
    ),
    "segmentation_labels": (
        'ids with their names, as in {"1": "nodule"}',
        dict[Annotated[int, Field(ge=0)] | Annotated[str, Field(pattern=r"^\d+$")], str],
    ),
}


def sidecar_path(manifest: StrPath) -> Path:
    return expanded(manifest).with_suffix(".json")


def read_sidecar(manifest: StrPath) -> dict[str, Any]:
    """The sidecar of a manifest, or {} if it has none. Keys that mean nothing here are kept."""
    path = sidecar_path(manifest)
    if path == expanded(manifest) or not os.path.lexists(path):
        return {}
    text = read_utf8(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"is not readable JSON ({error})", "Correct or remove it.", source=path) from None
    if not isinstance(content, dict):
        raise ManifestError("is named like the manifest's sidecar but is no JSON object", "Rename it.", source=path)
    return checked_sidecar(content, path)


def origins(manifests: Iterable[StrPath]) -> list[dict[str, str]]:
    """The cohort and licence of each manifest, or of those that it was exported from. Their terms pass on."""
    return [
        origin
        for sidecar in map(read_sidecar, manifests)
        for origin in sidecar.get("origins") or [{key: sidecar[key] for key in ("cohort", "licence") if key in sidecar}]
    ]


def checked_sidecar(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    require_distinct(content, path, "keys")
    spelled = {column_key(key): key for key in _KEYS} | {"license": "licence"}
    sidecar = {spelled.get(column_key(key), key): value for key, value in content.items() if value is not None}
    if printable(text := json.dumps(sidecar, ensure_ascii=False, default=str)) != text:
        raise ManifestError("holds an escape that is no character", "Correct it.", source=path)
    require_format(sidecar.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path, ManifestError)
    for key, value in sidecar.items():
        if key in _KEYS:
            try:
                validate(value, _KEYS[key][1])
            except InputError:
                remedy = f"It must be {_KEYS[key][0]}."
                raise ManifestError(f"{key!r} cannot be {value!r}", remedy, source=path) from None
        elif hint := did_you_mean(key, _KEYS, 0.85):
            warn(f"{key!r} is not read. {hint}", source=path)
    return sidecar
