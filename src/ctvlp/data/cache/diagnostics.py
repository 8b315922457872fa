"""What a reader had to say about a scan, held back so that it can be stored, or told from another process."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ctvlp.errors import InputWarning, warn

_SHOWN = 10


@dataclass
class Diagnostics:
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, other: "Diagnostics") -> None:
        self.warnings += other.warnings
        self.notes += other.notes

    def tell(self) -> None:
        """Warn and log; of thousands, only the first few."""
        for message in _first(self.warnings, "warnings. `ctvlp check` lists them all"):
            warn(message)
        for message in _first(self.notes, "notes of this kind"):
            logging.getLogger(__name__).info("%s", message)


def _first(messages: list[str], what: str) -> list[str]:
    messages = list(dict.fromkeys(messages))
    return messages[:_SHOWN] + [f"There are {len(messages) - _SHOWN:,} more {what}."] * (len(messages) > _SHOWN)


class _Collector(logging.Handler):
    def __init__(self, notes: list[str]) -> None:
        super().__init__()
        self.notes = notes

    def emit(self, record: logging.LogRecord) -> None:
        self.notes.append(record.getMessage())


@contextmanager
def capture_warnings() -> Iterator[Diagnostics]:
    """Collect the block's warnings and log messages. Both are process-wide, so this is for one thread at a time."""
    remarks, logger = Diagnostics(), logging.getLogger("ctvlp")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers, logger.propagate = [_Collector(remarks.notes)], False
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
            try:
                yield remarks
            finally:
                remarks.warnings += [str(one.message) for one in caught or () if one.category is InputWarning]
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
