"""The JSON beside a manifest, for what holds for the whole table."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ctvlp.core.files import StrPath
from ctvlp.core.validation import require_format, validate
from ctvlp.data.manifest.columns import column_key, expanded, printable, require_distinct
from ctvlp.data.tables.delimited import read_utf8
from ctvlp.errors import InputError, ManifestError, did_you_mean, warn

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
