"""Doing one job for many rows in parallel, past rows that fail or crash their process."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch
from threadpoolctl import threadpool_limits

from ctvlp.core.progress import Progress
from ctvlp.data.dataset.rows import Row, name_of
from ctvlp.data.manifest.columns import LABEL_COLUMNS, PATH_COLUMNS, READING_COLUMNS, bytes_column
from ctvlp.errors import InputError, OutputError, recorded_warnings

if TYPE_CHECKING:
    from datasets import Dataset


_FILE_COLUMNS = (*PATH_COLUMNS, *map(bytes_column, PATH_COLUMNS), *READING_COLUMNS, *LABEL_COLUMNS)
_MOST_WORKERS = 16
_BYTES_A_WORKER = 1 << 30
_CAN_FORK = sys.platform == "linux"


class Failure(NamedTuple):
    """A row that could not be done. `row` counts from 0 in the rows that were given."""

    row: int
    path: str
    message: str


@dataclass
class Outcome:
    """What a job gave for one row. `is_crash` marks a failure that was not an `InputError`."""

    index: int
    value: Any = None
    failure: Failure | None = None
    warnings: list[str] = field(default_factory=list)
    is_crash: bool = False


RowFn = Callable[[Row], Any]
Task = tuple[int, Row]


def file_rows(rows: Dataset | Iterable[Row]) -> Iterator[Row]:
    """Each row's files and how to read them, without its report and findings."""
    from datasets import Dataset  # slow to import, and this module is loaded at start-up

    if not isinstance(rows, Dataset):
        yield from rows
        return
    columns = [name for name in rows.column_names if name in _FILE_COLUMNS]
    embeds = any(bytes_column(name) in columns for name in PATH_COLUMNS)
    for batch in rows.select_columns(columns).with_format("arrow").iter(1 if embeds else 1000):
        yield from batch.to_pylist()


def default_workers() -> int:
    from joblib import cpu_count  # it respects CPU affinity and a container's quota

    return max(1, min(cpu_count(), _MOST_WORKERS, psutil.virtual_memory().available // _BYTES_A_WORKER))


def run_all(job: RowFn, rows: Dataset, workers: int | None, progress: Progress | None = None) -> list[Outcome]:
    """`run_each` to the end, with the outcomes in the rows' order."""
    outcomes = []
    for outcome in run_each(job, enumerate(file_rows(rows)), workers):
        outcomes.append(outcome)
        if progress:
            progress(len(outcomes), len(rows))
    return sorted(outcomes, key=lambda outcome: outcome.index)


def run_each(job: RowFn, tasks: Iterable[Task], workers: int | None) -> Iterator[Outcome]:
    """Yield each task's outcome as it ends. Only an `OutputError` stops the run. One worker means this process."""
    if workers is not None and workers < 0:
        raise InputError(f"workers cannot be {workers}", "Give 1 or more, or leave it out to use every core.")
    tasks = iter(tasks)
    first = list(islice(tasks, default_workers() if workers is None else max(workers, 1)))
    tasks = chain(first, tasks)
    if len(first) <= 1 or multiprocessing.current_process().daemon:
        yield from (_attempt(job, index, row) for index, row in tasks)
        return
    while suspects := (yield from _run_pool(job, tasks, len(first))):
        # A process died, and took the pool with it. Each lost task is run alone, to find the one at fault.
        for index, row in suspects:
            if (yield from _run_pool(job, iter([(index, row)]), 1)):
                message = f"{name_of(row)}: reading it crashed the process or ran out of memory. Check the file."
                yield Outcome(index, failure=Failure(index, name_of(row), message), is_crash=True)


def _attempt(job: RowFn, index: int, row: Row) -> Outcome:
    with recorded_warnings() as messages:
        try:
            return Outcome(index, job(row), warnings=messages)
        except OutputError:
            raise
        except InputError as error:
            return Outcome(index, None, Failure(index, name_of(row), str(error)), messages)
        except Exception as error:  # one odd file among thousands must not end the run
            message = f"{name_of(row)}: could not be read ({type(error).__name__}: {error}). Check the file."
            return Outcome(index, None, Failure(index, name_of(row), message), messages, is_crash=True)


def _run_pool(job: RowFn, tasks: Iterator[Task], workers: int) -> Generator[Outcome, None, list[Task]]:
    """Yield outcomes until the tasks end or a worker dies; return the tasks that were lost with it."""
    with _pool(workers) as pool:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
            pool.submit(os.getpid).result()  # if workers cannot start, no scan is blamed for it
        unfinished, running = dict[int, Row](), set[Future[Outcome]]()
        try:
            while True:
                for index, row in islice(tasks, 2 * workers - len(running)):
                    unfinished[index] = row
                    running.add(pool.submit(_attempt, job, index, row))
                if not running:
                    return []
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for outcome in map(Future.result, done):
                    del unfinished[outcome.index]
                    yield outcome
        except BrokenExecutor:
            return list(unfinished.items())
        finally:
            for future in running:
                future.cancel()


def _pool(workers: int) -> Executor:
    """A fork starts at once, but is safe on Linux only. loky, unlike `spawn`, does not run the user's script again."""
    if _CAN_FORK:
        return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),))
    from joblib.externals import loky

    return loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),))


def _start_worker(parent: int) -> None:
    # The parent's OpenMP threads do not exist here, and a parallel region would wait for them for ever.
    torch.set_num_threads(1)
    threadpool_limits(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent stops the run, and started entries are finished
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while psutil.pid_exists(parent) if os.name == "nt" else os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
