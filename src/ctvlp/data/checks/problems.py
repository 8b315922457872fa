"""What is wrong with the data: collected first, so that one pass can list it all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from ctvlp.errors import ManifestError, warn

_EXAMPLES = 5


@dataclass(frozen=True)
class Problem:
    """`kind` is a stable name for programs. `items` holds every case; `message` shows the first few."""

    severity: Literal["error", "warning"]
    kind: str
    message: str
    items: tuple[str, ...] = ()


def problem(
    severity: Literal["error", "warning"], kind: str, source: str, cause: str, remedy: str, items: Iterable[str] = ()
) -> Problem:
    items = tuple(items)
    cases = f": {some(items)}" if items else ""
    return Problem(severity, kind, f"{source}: {cause}{cases}. {remedy}", items)


def some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _EXAMPLES:,} more" if len(items) > _EXAMPLES else ""
    return ", ".join(islice(items, _EXAMPLES)) + more


def raise_or_warn(problems: Sequence[Problem]) -> None:
    if errors := [found.message for found in problems if found.severity == "error"]:
        raise ManifestError("\n".join(errors))
    for found in problems:
        warn(found.message)
