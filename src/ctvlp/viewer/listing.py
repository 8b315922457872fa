"""The scans that the page can open. It names them by number, so it reaches no file that the viewer was not given."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ctvlp.data import scan_of
from ctvlp.data.dataset.rows import Row, mask_cells, reading_options
from ctvlp.errors import InputError, VolumeError
from ctvlp.inference.batch.inputs import CHOICES, STUDY_COLUMNS
from ctvlp.inference.engine import REFUSAL
from ctvlp.volumes import ScanFile


class ScanList:
    """Numbers the rows of `list_scans`, the series of each study, and search hits. A number is never used again."""

    def __init__(self) -> None:
        self.listed: list[int] = []
        self.uploads: dict[int, Path] = {}
        self._rows: list[Row] = []
        self._numbers: dict[Any, int] = {}

    def number(self, row: Row) -> int:
        """A row's number, which is the same for the same file read in the same way."""
        number = self._numbers.setdefault(scan_of(row), len(self._rows))
        if number == len(self._rows):
            self._rows.append(row)
        return number

    def add(self, rows: Iterable[Row]) -> list[int]:
        """Put scans on the list, and give their numbers."""
        numbers = [self.number(row) for row in rows]
        self.listed = list(dict.fromkeys([*self.listed, *numbers]))
        return numbers

    def remove_upload(self, number: int) -> None:
        """Delete an uploaded file, and take all its scans off the list."""
        if (path := self.uploads.get(number)) is None:
            raise InputError(f"scan {number} is no upload", "Reload the page.")
        path.unlink()
        self.listed = [other for other in self.listed if self.uploads.get(other) != path]
        self.uploads = {other: file for other, file in self.uploads.items() if file != path}

    def row(self, number: int) -> Row:
        """A scan's path, reading options and organ mask. One that is known to be unreadable raises the reason."""
        if not 0 <= number < len(self._rows):
            raise InputError(f"there is no scan {number}", "Reload the page.")
        if refusal := (row := self._rows[number]).get(REFUSAL):
            raise VolumeError(refusal, source=row["volume"])
        return {"volume": row["volume"], **reading_options(row), **mask_cells(row)}

    def file(self, number: int) -> ScanFile:
        row = self.row(number)
        return ScanFile(row["volume"], **reading_options(row))

    def entries(self, numbers: Iterable[int]) -> list[dict[str, Any]]:
        """What the page lists of each scan. Its `name` is as much of its path's end as tells it from the others."""
        numbers = list(numbers)
        paths = {number: Path(self._rows[number]["volume"]).absolute().parts for number in (*self.listed, *numbers)}
        endings = Counter(parts[start:] for parts in set(paths.values()) for start in range(len(parts)))

        def entry(number: int) -> dict[str, Any]:
            row, parts = self._rows[number], paths[number]
            start = next(start for start in reversed(range(len(parts))) if endings[parts[start:]] == 1)
            declared, is_upload = reading_options(row), number in self.uploads
            series = [
                {"scan": self.number({**declared, "volume": volume, "series": name}), "id": name, "title": title}
                for volume, name, title in row.get(CHOICES, ())
            ]
            return {name: row.get(name, "") for name in STUDY_COLUMNS} | {
                "scan": number,
                "name": str(Path(*parts[start:])),
                "path": "" if is_upload else str(row["volume"]),
                "series": series or ([{"scan": number, "title": f"series {row['series']}"}] if "series" in row else []),
                "upload": is_upload,
            }

        return list(map(entry, numbers))
