"""Reading in other threads while the caller works."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def read_ahead(read: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Generator[Any, None, None]:
    """`map`, in order, with a bounded number of results waiting. A single worker also reads in order."""
    if not workers:
        yield from map(read, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
