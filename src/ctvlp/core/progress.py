"""Progress callbacks for long jobs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

Progress = Callable[[int, int], None]
"""Called with ``(done, total)`` as a long job advances."""
Stages = Callable[[str], AbstractContextManager[Progress]]
"""Opens a `Progress` for each named stage of a job."""


def unwatched(_stage: str) -> AbstractContextManager[Progress]:
    """The `Stages` that shows nothing."""
    return nullcontext(lambda _done, _total: None)


@contextmanager
def progress_bars(stage: str) -> Iterator[Progress]:
    """The `Stages` that shows a tqdm bar, in a terminal or a notebook, unless transformers' bars are switched off."""
    from tqdm.auto import tqdm
    from transformers.utils.logging import is_progress_bar_enabled

    from ctvlp.core.distributed import is_main_process

    with tqdm(desc=stage, disable=not (is_progress_bar_enabled() and is_main_process())) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance
