"""Excel workbooks, read and written as text."""

import datetime
import re
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from ctvlp.data.tables.delimited import Columns, columns_of, find_header
from ctvlp.errors import ManifestError, OutputError, warn

_LONGEST_CELL = 32_767
_MOST_ROWS = 1_048_575


def read_workbook(path: Path, expect: Collection[str]) -> Columns:
    """The first visible sheet among those whose header holds the most expected names."""
    import openpyxl

    sheets = {}
    try:
        with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs record too small an extent
                    rows = [[_text(cell) for cell in row] for row in sheet.iter_rows()]
                    if rows := [row for row in rows if any(row)]:
                        sheets[sheet.title] = rows
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise ManifestError(f"is not a readable workbook ({error})", "Save it again as .xlsx.", source=path) from None
    if not sheets:
        return [], []
    headers = {title: find_header(rows, expect) for title, rows in sheets.items()}
    chosen = max(headers, key=lambda title: headers[title][1])
    if others := [title for title in headers if title != chosen and (headers[title][1] or not headers[chosen][1])]:
        message = f"{path}: only the sheet {chosen!r} was read, not {', '.join(map(repr, others))}."
        warn(message)
    header, *body = sheets[chosen][headers[chosen][0] :]
    width = max(map(len, [header, *body]))
    return header + [""] * (width - len(header)), columns_of(body, width)


def write_workbook(text: pd.DataFrame, partial: Path, path: Path) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(text) > _MOST_ROWS:
        raise OutputError(f"a workbook cannot hold {len(text):,} rows", "Write CSV or Parquet.", source=path)
    book = openpyxl.Workbook()
    for row, values in enumerate([text.columns, *text.itertuples(index=False, name=None)], 1):
        for column, value in enumerate(values, 1):
            if len(value) > _LONGEST_CELL or ILLEGAL_CHARACTERS_RE.search(value):
                cause = f"row {row} has a control character or more text than a workbook's cell holds"
                raise OutputError(cause, "Write CSV or Parquet.", source=path)
            if value:
                book.active.cell(row, column, value).data_type = "s"  # never a formula
    book.save(partial)


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and float(value).is_integer():
        # An id shown as 007 is stored as 7 with the format 000.
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format or "") else 0
        return str(int(value)).zfill(digits)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return re.sub(r"(?:_x000D_|\r)\n?", "\n", str(value))
