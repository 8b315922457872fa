"""The JSON beside a manifest, for what holds for the whole table."""

import difflib
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ctvlp.data.columns import column_key, expanded, printable, require_distinct
from ctvlp.data.delimited import read_utf8
from ctvlp.errors import InputWarning, ManifestError
from ctvlp.files import StrPath

FORMAT_VERSION = 1


def _is_ids(value: Any) -> bool:
    return type(value) is int or (isinstance(value, list | tuple) and all(type(item) is int for item in value))


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


_RULES = {
    "format_version": ("a whole number", lambda value: type(value) is int),
    "split_seed": ("a whole number", lambda value: type(value) is int),
    "findings": ("a list of column names", _is_names),
    "scored_as": (
        'findings with the labels whose highest score stands for each, as in {"Hernia": ["Hiatal hernia"]}',
        lambda value: isinstance(value, dict) and all(labels and _is_names(labels) for labels in value.values()),
    ),
    "cohort": ("a name", _is_name),
    "licence": ("a name, such as cc-by-4.0", _is_name),
    "origins": (
        'a list such as [{"cohort": "ct-rate"}]',
        lambda value: isinstance(value, list) and all(isinstance(origin, dict) for origin in value),
    ),
    "organ_labels": (
        '"v1", "v2" or organs with their ids, as in {"lung": [1, 2]}',
        lambda value: value in ("v1", "v2") or (isinstance(value, dict) and all(map(_is_ids, value.values()))),
    ),
    "segmentation_labels": (
        'ids with their names, as in {"1": "nodule"}',
        lambda value: (
            isinstance(value, dict)
            and all(str(id_).isdecimal() and isinstance(name, str) for id_, name in value.items())
        ),
    ),
}


def sidecar_path(manifest: StrPath) -> Path:
    return expanded(manifest).with_suffix(".json")


def read_sidecar(manifest: StrPath) -> dict[str, Any]:
    """The sidecar of a manifest, or {} if it has none. Keys that mean nothing here are kept."""
    path = sidecar_path(manifest)
    if path == expanded(manifest) or not os.path.lexists(path):
        return {}
    try:
        content = json.loads(read_utf8(path))
    except ManifestError:
        raise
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
    spelled = {column_key(key): key for key in _RULES} | {"license": "licence"}
    sidecar = {spelled.get(column_key(key), key): value for key, value in content.items() if value is not None}
    if printable(text := json.dumps(sidecar, ensure_ascii=False, default=str)) != text:
        raise ManifestError("holds an escape that is no character", "Correct it.", source=path)
    for key, (form, holds) in _RULES.items():
        if key in sidecar and not holds(sidecar[key]):
            raise ManifestError(f"{key!r} cannot be {sidecar[key]!r}", f"It must be {form}.", source=path)
        if sidecar.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ManifestError("was written by a newer ctvlp", "Upgrade ctvlp.", source=path)
    for key in sidecar.keys() - _RULES.keys():
        if close := difflib.get_close_matches(key, _RULES, n=1, cutoff=0.85):
            warnings.warn(f"{path}: {key!r} is not read. Did you mean {close[0]!r}?", InputWarning, stacklevel=2)
    return sidecar
