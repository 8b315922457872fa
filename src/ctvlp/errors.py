"""The errors that bad input raises, the doubts that are kept with a result, and warnings."""

import difflib
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Literal, NamedTuple


class InputError(ValueError):
    """Something the user supplied cannot be used. The message reads ``source: cause. Remedy.``

    Args:
        cause: What is wrong.
        remedy: What to do about it.
        source: The file that it is wrong in.

    Example:
        >>> raise InputError("it has no column 'age'", "Add one.", source="manifest.csv")
    """

    # Only `cause` is required because DataLoader workers and pickle rebuild an error from its message alone.
    def __init__(self, cause: str, remedy: str = "", *, source: str | PathLike[str] | None = None) -> None:
        message = f"{cause.rstrip('.')}. {remedy}" if remedy else cause
        super().__init__(message if source is None else f"{source}: {message}")


class VolumeError(InputError):
    """A scan or a mask cannot be read, or is not what it claims to be."""


class ReportError(InputError):
    """A report or a vocabulary cannot be used."""


class ManifestError(InputError):
    """A table or a dataset's folder cannot be used."""


class ModelError(InputError):
    """A checkpoint, a config or a batch does not fit what was asked of it."""


class RecipeError(InputError):
    """A recipe, a preset or a setting is wrong."""


class OutputError(InputError):
    """A result cannot be written where it was asked for."""


class InputWarning(UserWarning):
    """The input was used, but the result may not be what the user expects."""


class Doubt(NamedTuple):
    """A reason not to trust a result.

    Attributes:
        message: The cause and any remedy, in whole sentences. It does not name the scan's file.
        severity: A `"note"` is shown beside the result. An `"error"` withholds the result, unless the user forces it.
    """

    message: str
    severity: Literal["note", "error"] = "note"


def warn(message: str, *, source: str | PathLike[str] | None = None) -> None:
    warnings.warn(message if source is None else f"{source}: {message}", InputWarning, stacklevel=3)


def did_you_mean(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """`"Did you mean 'depth'?"` for the nearest of `known`, or `""` if none is near."""
    close = difflib.get_close_matches(str(name), list(known), n=1, cutoff=cutoff)
    return f"Did you mean {close[0]!r}?" if close else ""


_SHOWN = 10


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Silence the block's warnings and info logs. After it, the list holds each `InputWarning`. Not thread-safe."""
    messages, disabled = list[str](), logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))
    with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
        try:
            yield messages
        finally:
            logging.disable(disabled)
            messages += [str(one.message) for one in caught or () if one.category is InputWarning]


def warn_first(messages: Iterable[str]) -> None:
    """Warn of the first few distinct messages, and count the rest."""
    distinct = list(dict.fromkeys(messages))
    for message in distinct[:_SHOWN]:
        warn(message)
    if len(distinct) > _SHOWN:
        warn(f"There are {len(distinct) - _SHOWN:,} more warnings. `ctvlp check` lists them all.")
