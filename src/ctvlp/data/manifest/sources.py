"""What `load_studies` takes, each brought to one form: a table of text, and what holds for all of it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, DatasetDict, LargeList, List, Nifti, Value, concatenate_datasets

from ctvlp.core.files import StrPath
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, MASK_COLUMNS, PATH_COLUMNS, bytes_column, printable
from ctvlp.data.manifest.io import folder_of, known_name, read_sidecar, with_known_names
from ctvlp.data.tables.io import read_table, text_column, text_frame
from ctvlp.errors import ManifestError

Source: TypeAlias = StrPath | Dataset | DatasetDict | pd.DataFrame


@dataclass
class SourceTable:
    name: str
    frame: pd.DataFrame
    folder: Path
    sidecar: dict[str, Any] = field(default_factory=dict)
    typed: dict[str, tuple[pa.ChunkedArray, Any]] = field(default_factory=dict)
    """A dataset's other columns with their features, which are kept unchanged."""


def open_source(source: Source, position: int) -> SourceTable:
    name = f"dataset {position}"
    if isinstance(source, str | os.PathLike):
        name = printable(os.fspath(source))
        table = SourceTable(name, read_table(source), folder_of(source), read_sidecar(source))
    elif isinstance(source, pd.DataFrame):
        table = SourceTable(name, text_frame(source), Path.cwd())
        table.frame.attrs = source.attrs
    elif isinstance(source, Dataset | DatasetDict):
        table = _from_dataset(source, name)
    else:
        remedy = "Give a manifest's path, a DataFrame, a Dataset or a DatasetDict (not a streaming one)."
        raise ManifestError(f"studies cannot be loaded from a {type(source).__name__}", remedy)
    table.frame = with_known_names(table.frame, name)
    if not len(table.frame):
        raise ManifestError("has no rows", "Add a row for each scan.", source=name)
    return table


def _from_dataset(source: Dataset | DatasetDict, name: str) -> SourceTable:
    parts = {key: part for key, part in (source.items() if isinstance(source, dict) else [("", source)]) if len(part)}
    if not parts:
        raise ManifestError("has no rows", "Add a row for each scan.", source=name)
    try:
        dataset = concatenate_datasets(list(parts.values()))
    except ValueError as error:
        raise ManifestError(f"its splits do not fit together ({error})", "Cast them alike.", source=name) from None
    table = dataset.with_format("arrow")[:]  # undecoded, and still mapped from its files
    features = dataset.features
    names = {column: known_name(column) for column in features}
    if "volume" not in names.values():
        images = [key for key in features if isinstance(features[key], Nifti) and names[key] not in MASK_COLUMNS]
        if len(images) > 1:
            raise ManifestError(f"has several Nifti columns ({', '.join(images)})", "Name one 'volume'.", source=name)
        names.update(dict.fromkeys(images, "volume"))

    text: dict[str, pa.ChunkedArray] = {}
    typed = {}
    for column, feature in features.items():
        values, known = table[column], names[column]
        if isinstance(feature, Nifti) and known in PATH_COLUMNS:
            text[known], embedded = _files(values, name)
            if embedded.null_count < len(embedded):
                typed[bytes_column(known)] = embedded, Value("binary")
            continue
        if known not in KNOWN_COLUMNS:
            typed[known] = values, feature
        if isinstance(feature, ClassLabel):
            text[known] = text_column(pa.array(feature.names).take(pc.if_else(pc.less(values, 0), None, values)))
        elif (isinstance(feature, Value) and "binary" not in feature.dtype) or (
            known in KNOWN_COLUMNS and isinstance(feature, List | LargeList | dict)
        ):
            text[known] = text_column(values)
    frame = pa.table(text).to_pandas()
    # One entry named "train" is only how `load_dataset` wraps a table that has no splits.
    if isinstance(source, DatasetDict) and (list(parts) != ["train"] or "split" not in frame):
        frame["split"] = [str(key) for key, part in parts.items() for _ in range(len(part))]
    return SourceTable(name, frame, Path.cwd(), typed=typed)


def _files(images: pa.ChunkedArray, name: str) -> tuple[pa.Array, pa.ChunkedArray]:
    """The path of each image, or a description where the dataset embeds it; and the embedded bytes."""
    embedded, paths = pc.struct_field(images, "bytes"), pc.struct_field(images, "path").fill_null("").to_pylist()
    for row, is_embedded in enumerate(embedded.is_valid().to_pylist()):
        if is_embedded:
            paths[row] = f"embedded://{name}/row {row + 1}/{Path(paths[row] or 'scan').name}"
        elif paths[row].startswith("gzip://"):
            paths[row] = paths[row].rpartition("::")[2]
    return pa.array(paths, pa.large_string()), embedded
