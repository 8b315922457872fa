"""Excel workbooks. They are read as text, as a spreadsheet program shows them."""

import datetime
import re
import zipfile
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import pandas as pd

from ctvlp.data.tables.delimited import Columns, columns_of, find_header
from ctvlp.errors import ManifestError, OutputError, warn

_LONGEST_CELL = 32_767
_MOST_ROWS = 1_048_575
_LARGEST_EXACT = 1e15  # Excel keeps 15 digits


class _Sheet(NamedTuple):
    rows: list[list[str]]
    """The header, and the rows beneath it that are not empty."""
    expected: int
    """How many expected names the header holds."""
    results: dict[str, str | None]
    """The stored result of each formula in those rows, by its cell's address."""


def read_workbook(path: Path, expect: Collection[str], join_sheets: bool) -> Columns:
    """The first visible sheet among those whose header holds the most expected names, and maybe those like it."""
    import openpyxl

    try:
        with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            sheets = {one.title: _read_sheet(one, expect) for one in book.worksheets if one.sheet_state == "visible"}
        with zipfile.ZipFile(path) as archive:
            settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise ManifestError(f"is not a readable workbook ({error})", "Save it again as .xlsx.", source=path) from None
    if not (sheets := {title: sheet for title, sheet in sheets.items() if sheet.rows}):
        return [], []
    chosen = max(sheets.values(), key=lambda sheet: sheet.expected)
    header = chosen.rows[0]
    read = [title for title, sheet in sheets.items() if sheet is chosen or (join_sheets and sheet.rows[0] == header)]
    if others := [title for title in sheets if title not in read and (sheets[title].expected or not chosen.expected)]:
        message = f"only the sheet {' and '.join(map(repr, read))} was read, not {', '.join(map(repr, others))}."
        warn(message, source=path)
    body = []
    for title in read:
        _require_results(sheets[title].results, b'fullCalcOnLoad="1"' in settings, path)
        body += sheets[title].rows[1:]
    width = max(map(len, [header, *body]))
    return header + [""] * (width - len(header)), columns_of(body, width)


def write_workbook(text: pd.DataFrame, numbers: Collection[str], partial: Path, path: Path) -> None:
    """Write the columns named in `numbers` as number cells, and all others as text, never as a formula."""
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(text) > _MOST_ROWS:
        raise OutputError(f"a workbook cannot hold {len(text):,} rows", "Write CSV or Parquet.", source=path)
    book = openpyxl.Workbook()
    for row, values in enumerate([text.columns, *text.itertuples(index=False, name=None)], 1):
        for column, (name, value) in enumerate(zip(text.columns, values, strict=True), 1):
            if len(value) > _LONGEST_CELL or ILLEGAL_CHARACTERS_RE.search(value):
                cause = f"row {row} has a control character or more text than a workbook's cell holds"
                raise OutputError(cause, "Write CSV or Parquet.", source=path)
            if value and row > 1 and name in numbers and abs(float(value)) < _LARGEST_EXACT:
                book.active.cell(row, column, float(value))
            elif value:
                book.active.cell(row, column, value).data_type = "s"
    book.save(partial)


def _read_sheet(worksheet: Any, expect: Collection[str]) -> _Sheet:
    """Each row of a merged range gets its value, unless the row is otherwise empty. Rows count from 1, as in Excel."""
    from openpyxl.utils import range_boundaries

    worksheet.reset_dimensions()  # some programs record too small an extent
    every_row = enumerate(([_text(cell) for cell in row] for row in worksheet.iter_rows()), 1)
    if not (rows := {number: row for number, row in every_row if any(row)}):
        return _Sheet([], 0, {})
    index, expected = find_header(list(rows.values()), expect)
    top = header = list(rows)[index]
    end, number, results = max(rows), 0, {}
    # openpyxl's streaming reader shows neither merged ranges nor which values come from formulas.
    with worksheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}row"):
                number = int(element.get("r") or number + 1)
                for cell in element.iterfind("{*}c/{*}f/..") if number >= top else ():
                    result = cell.findtext("{*}v")
                    is_stored = result or (result == "" and cell.get("t") == "str") or cell.get("t") == "inlineStr"
                    results[cell.get("r", f"row {number}")] = result or "" if is_stored else None
                element.clear()
            elif element.tag.endswith("}mergeCell") and all(bounds := range_boundaries(element.get("ref"))):
                column, first, _, last = bounds
                if value := "".join(rows.get(first, [])[column - 1 : column]):
                    for row in filter(None, map(rows.get, range(first + 1, min(last, end) + 1))):
                        row += [""] * (column - len(row))
                        row[column - 1] = value
                if first == top and last in rows:  # a header of two rows has its plain names merged over both
                    header = max(header, last)
    return _Sheet([row for number, row in rows.items() if number >= header], expected, results)


def _require_results(results: dict[str, str | None], awaits_calculation: bool, path: Path) -> None:
    """Programs that write formulas cannot calculate them. openpyxl stores no result, and XlsxWriter stores 0."""
    placeholder = "0" if awaits_calculation and set(results.values()) == {"0"} else None
    if missing := [address for address, result in results.items() if result == placeholder]:
        cause = f"has formulas with no stored result ({len(missing):,}, the first in {missing[0]})"
        raise ManifestError(cause, "Open it in Excel or LibreOffice, let it recalculate, and save it.", source=path)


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
