"""CSV and TSV as spreadsheets and people save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
from bs4.dammit import UnicodeDammit

from ctvlp.data.manifest.columns import heading_key
from ctvlp.errors import ManifestError

Columns = tuple[list[str], list[pa.Array | pa.ChunkedArray]]
"""A header, and the text beneath each of its names."""

HEADER_SEARCH_ROWS = 30
_SAMPLE_BYTES = 1 << 18
_LONGEST_CELL = 1 << 26


def read_utf8(path: Path) -> bytes:
    """A text file's content as UTF-8 with plain newlines, whether it was saved as Unicode or as Windows-1252."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ManifestError(f"cannot be read ({error.strerror})", "Check its permissions.", source=path) from None
    if not data:  # UnicodeDammit would log that characters were replaced
        return data
    text = UnicodeDammit(data, [json.detect_encoding(data), "Windows-1252"]).unicode_markup or ""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        remedy = "Remove it; or, if this is not a text file, give the file its true suffix."
        raise ManifestError(f"line {line} holds a NUL character", remedy, source=path)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").encode()


def find_header(rows: Sequence[Sequence[str]], expect: Collection[str]) -> tuple[int, int]:
    """The index of the header among a table's first rows, past any title, and how many expected names it holds."""
    rows = rows[:HEADER_SEARCH_ROWS]
    wanted = {heading_key(name) for name in expect}
    hits = [len(wanted.intersection(map(heading_key, row))) for row in rows]
    if any(hits):
        return hits.index(max(hits)), max(hits)
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    return next((index for index, count in enumerate(filled) if 2 * count > max(filled)), 0), 0


def read_delimited(path: Path, expect: Collection[str]) -> Columns:
    data = read_utf8(path)
    if not data.strip():
        return [], []
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    sample = data[:_SAMPLE_BYTES].decode(errors="ignore")
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    delimiter = max(delimiters, key=lambda candidate: _fit(sample, candidate, expect))

    lines = io.StringIO(sample)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(row, lines.tell()) for row in islice(reader, HEADER_SEARCH_ROWS)]
    header, end = rows[find_header([row for row, _ in rows], expect)[0]]
    start = len(sample[:end].encode())

    spaced = re.search(f'{re.escape(delimiter)} +"[^"]', sample)  # Arrow would keep such quotes as text
    # Arrow is many times faster, but would let an unclosed quote swallow rows, and cannot say which line is wrong.
    if data.count(b'"', start) % 2 == 0 and not spaced:
        types = {str(index): pa.large_string() for index in range(len(header))}
        with suppress(pa.ArrowInvalid):
            return header, pyarrow.csv.read_csv(
                pa.BufferReader(pa.py_buffer(data)[start:]),
                pyarrow.csv.ReadOptions(column_names=list(types), block_size=1 << 24),
                pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
            ).columns
    return header, _parse_strictly(data[start:].decode(), delimiter, len(header), path, sample.count("\n", 0, end))


def columns_of(rows: Sequence[Sequence[str]], width: int) -> list[pa.Array]:
    return [pa.array([row[at] if at < len(row) else "" for row in rows], pa.large_string()) for at in range(width)]


def _fit(sample: str, delimiter: str, expect: Collection[str]) -> tuple[int, bool, float, int]:
    """How well a delimiter explains the sample: expected names found, then rows as wide as the header."""
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    rows = [row for row in islice(reader, 100) if row]
    if not rows:
        return 0, False, 0, 0
    index, hits = find_header(rows, expect)
    width = len(rows[index])
    return hits, width > 1, sum(len(row) == width for row in rows[index:]) / len(rows), width


def _parse_strictly(body: str, delimiter: str, width: int, path: Path, lines_above: int) -> list[pa.Array]:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=True)
    rows, line = [], lines_above + 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                if len(row) < width or any(map(str.strip, row[width:])):
                    cause = f"line {line} has {len(row)} cells where the header has {width} ({row[0][:60]!r}, ...)"
                    remedy = f"Give every row all its cells, and quote text that holds {delimiter!r} or a line break."
                    raise ManifestError(cause, remedy, source=path)
                rows.append(row)
            line = lines_above + reader.line_num + 1
    except csv.Error:
        cause = f"the row on line {line} has a quote that is not closed where its cell ends"
        remedy = 'Close it, and double the quotes within a cell (""). If the file was cut short, copy it again.'
        raise ManifestError(cause, remedy, source=path) from None
    return columns_of(rows, width)
