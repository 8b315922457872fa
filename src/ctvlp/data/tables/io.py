"""Tables of text, to and from CSV, TSV, JSON Lines, Parquet and xlsx."""

import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, expanded, tidy_name
from ctvlp.data.tables.delimited import Columns, columns_of, read_delimited, read_utf8
from ctvlp.data.tables.workbooks import read_workbook, write_workbook
from ctvlp.errors import ManifestError, OutputError

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")
_JSON_SUFFIXES = (".jsonl", ".ndjson")
_WRITTEN_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *_JSON_SUFFIXES)
_FORMATS = "CSV, TSV, JSON Lines (.jsonl), Parquet or xlsx"

# A spreadsheet runs a cell that starts like this unless an apostrophe leads it. Apostrophes that are there already
# get one more, so that reading can always take exactly one off.
_FORMULA = r"'*[=+\-@\t]"
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"


def read_table(path: StrPath, *, expect: Collection[str] = KNOWN_COLUMNS, join_sheets: bool = False) -> pd.DataFrame:
    """Read a table with every cell as text ("" where empty), without its title and its empty rows.

    `expect` lists names that the header may hold. They help to find it beneath a title; none is required.
    With `join_sheets`, a workbook's other sheets with the same header are read too.
    """
    path = expanded(path)
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PAR1" or suffix == ".parquet":
            header, columns = _read_parquet(path)
        elif magic == b"\xd0\xcf\x11\xe0":
            raise ManifestError("is an old or encrypted workbook", f"Save it as {_FORMATS}.", source=path)
        elif magic == b"PK\x03\x04" or suffix == ".xlsx":
            header, columns = read_workbook(path, expect, join_sheets)
        elif suffix in (*_JSON_SUFFIXES, ".json"):
            header, columns = _read_json_lines(path)
        else:
            header, columns = read_delimited(path, expect)
            header = _unescape_formulas(pa.array(header, pa.string())).to_pylist()
            columns = list(map(_unescape_formulas, columns))
        return _frame(header, columns, path)
    except OSError as error:
        remedy = f"Give the path of a {_FORMATS} file."
        raise ManifestError(f"cannot be read ({error.strerror or error})", remedy, source=path) from None
    except (UnicodeError, RecursionError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else "holds bytes that are no text"
        raise ManifestError(cause, "Export it again, with text or a number in each cell.", source=path) from None


def write_table(frame: pd.DataFrame, path: StrPath, overwrite: bool = False, *, private: bool = False) -> None:
    """Write a table, whole or not at all, in the format of its suffix. No cell can run as a spreadsheet formula.

    Only its owner can read a table that is `private` or has a column `report`.
    """
    path = Path(path)
    require_table_suffix(path)
    suffix = path.suffix.lower()
    with atomic_path(path, overwrite=overwrite, private=private or "report" in frame) as partial:
        if suffix == ".xlsx":
            write_workbook(text_frame(frame), set(map(str, frame.select_dtypes("number", "timedelta"))), partial, path)
        elif suffix == ".parquet":
            _typed(frame).to_parquet(partial, index=False)
        elif suffix in _JSON_SUFFIXES:
            with partial.open("w", encoding="utf-8") as file:
                typed = _typed(frame)
                for row in typed.astype(object).where(typed.notna(), None).to_dict("records"):
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
        else:
            text, separator = text_frame(frame).apply(_escape_formulas), "\t" if suffix == ".tsv" else ","
            header = _escape_formulas(pd.Series(text.columns, dtype=str)).tolist()
            text.to_csv(partial, sep=separator, header=header, index=False, lineterminator="\n")


def require_table_suffix(path: StrPath) -> None:
    if Path(path).suffix.lower() not in _WRITTEN_SUFFIXES:
        raise OutputError("is not a table's name", f"End it in one of {', '.join(_WRITTEN_SUFFIXES)}.", source=path)


def require_free_table(path: StrPath, overwrite: bool) -> None:
    """Refuse, before the work, a path that `write_table` would."""
    require_table_suffix(path)
    require_free(path, overwrite=overwrite)


def text_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Any frame as one of text, with "" for what is missing."""
    columns = []
    for _, values in frame.items():
        try:
            columns.append(text_column(pa.array(values, from_pandas=True)))
        except (pa.ArrowException, OverflowError):
            columns.append(pa.array(map(_cell_text, values), pa.large_string()))
    return pa.table(columns, names=[str(name) for name in frame.columns]).to_pandas()


def text_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if pa.types.is_floating(column.type):  # integer ids turn into floats beside one blank; Arrow would print 1e+10
        return pa.array(map(_cell_text, column.to_numpy(zero_copy_only=False)), pa.large_string())
    try:
        return column.cast(pa.large_string()).fill_null("")
    except pa.ArrowException:
        return pa.array(map(_cell_text, column.to_pylist()), pa.large_string())


def _cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        is_whole = value.is_integer() and abs(float(value)) < 1e16
        return "" if np.isnan(value) else str(int(value) if is_whole else value)
    if isinstance(value, list | tuple | np.ndarray) and all(isinstance(one, int | float | np.number) for one in value):
        return " ".join(map(_cell_text, value))
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value is pd.NA or value is pd.NaT else str(value)


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    """Numbers as they are and the rest as text, for the formats that tell them apart."""
    typed = text_frame(frame)
    for name, values in frame.select_dtypes(["number", "bool"]).items():
        typed[str(name)] = values.array
    return typed


def _escape_formulas(values: pd.Series) -> pd.Series:
    if values.str.contains("\r", regex=False).any():
        values = values.str.replace(r"\r\n?", "\n", regex=True)
    risky = values.str.match(_FORMULA)
    if risky.any():
        values = values.mask(risky & ~values.str.fullmatch(_NUMBER), "'" + values)
    return values


def _unescape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pc.any(pc.starts_with(column, '="')).as_py():  # how exports keep Excel from dropping an id's zeros
        column = pc.replace_substring_regex(column, r'^="([^"]*)"$', r"\1")
    if pc.any(pc.starts_with(column, "'")).as_py():
        column = pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1", max_replacements=1)
    return column


def _read_parquet(path: Path) -> Columns:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except pa.ArrowException as error:
        raise ManifestError(f"is not readable Parquet ({error})", "Write or copy it again.", source=path) from None
    kept = [index for index, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    return [table.column_names[index] for index in kept], [text_column(table[index]) for index in kept]


def _read_json_lines(path: Path) -> Columns:
    data, remedy = read_utf8(path), "Write one JSON object a line, with a key for each column."
    records: list[Any] = []
    is_array = data[:1024].lstrip().startswith(b"[")
    for number, line in enumerate([data] if is_array else data.split(b"\n"), 1):
        if line.strip():
            try:
                value = json.loads(line)
            except json.JSONDecodeError as error:
                cause = f"line {number + error.lineno - 1} is not valid JSON ({error.msg})"
                raise ManifestError(cause, remedy, source=path) from None
            except ValueError:
                raise ManifestError(f"line {number} holds too long a number", "Quote it.", source=path) from None
            found = value if is_array else [value]
            if not all(isinstance(record, dict) for record in found):
                raise ManifestError(f"line {number} is not a JSON object", remedy, source=path)
            records += found
    header = list({name: None for record in records for name in record})
    return header, columns_of([[_cell_text(record.get(name)) for name in header] for record in records], len(header))


def _frame(header: list[str], columns: list[pa.ChunkedArray], path: Path) -> pd.DataFrame:
    names, kept = [], []
    used = np.zeros(len(columns[0]) if columns else 0, dtype=bool)
    for position, (name, column) in enumerate(zip(map(tidy_name, header), columns, strict=True), 1):
        if not name or not used.all():
            filled = pc.match_substring_regex(column, r"[^\s\x{a0}\x{1a}]").to_numpy(zero_copy_only=False)
            used |= filled
            if not name and not filled.any():
                continue
        names.append(name or f"Unnamed: {position - 1}")
        kept.append(column)
    if not names:
        raise ManifestError("is empty", "Give a table with a header row.", source=path)
    if doubled := [name for name, count in Counter(names).items() if count > 1]:
        raise ManifestError(f"has two columns named {doubled[0]!r}", "Rename or remove one.", source=path)
    table = pa.table(kept, names=names)
    return (table if used.all() else table.filter(used)).to_pandas()
