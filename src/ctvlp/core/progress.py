"""How a long job tells of its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Progress = Callable[[int, int], None]
"""Told ``(done, total)`` as a long job advances."""
Stages = Callable[[str], AbstractContextManager[Progress]]
"""Opens a `Progress` for each named stage of a job."""


def unwatched(_stage: str) -> AbstractContextManager[Progress]:
    """The `Stages` that shows nothing."""
    return nullcontext(lambda _done, _total: None)
