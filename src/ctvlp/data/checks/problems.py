"""What is wrong with the data: collected first, so that one pass can list it all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from ctvlp.errors import ManifestError, warn

_EXAMPLES = 5

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Problem:
    """`kind` is a stable name for programs. `items` holds every case; `message` shows the first few."""

    severity: Severity
    kind: str
    message: str
    items: tuple[str, ...] = ()


def problem(severity: Severity, kind: str, source: str, cause: str, remedy: str, items: Iterable[str] = ()) -> Problem:
    items = tuple(items)
    shown = f": {', '.join(items[:_EXAMPLES])}" if items else ""
    more = f" and {len(items) - _EXAMPLES:,} more" if len(items) > _EXAMPLES else ""
    return Problem(severity, kind, f"{source}: {cause}{shown}{more}. {remedy}", items)


class Problems(list[Problem]):
    """The problems of one source. A problem whose `cases` are empty is not added; one without `cases` always is."""

    def __init__(self, source: str) -> None:
        self.source = source

    def error(self, kind: str, cause: str, remedy: str, cases: Iterable[str]) -> None:
        if cases := tuple(cases):
            self.append(problem("error", kind, self.source, cause, remedy, cases))

    def warning(self, kind: str, cause: str, remedy: str, cases: Iterable[str] | None = None) -> None:
        if cases is None or (cases := tuple(cases)):
            self.append(problem("warning", kind, self.source, cause, remedy, cases or ()))


def quoted_cells(cells: pd.Series) -> list[str]:
    return [f"{value[:40]!r} in row {row + 1}" for row, value in cells.items()]


def raise_or_warn(problems: Sequence[Problem]) -> None:
    if errors := [found.message for found in problems if found.severity == "error"]:
        raise ManifestError("\n".join(errors))
    for found in problems:
        warn(found.message)
