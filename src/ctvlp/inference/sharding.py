"""Working as one of several processes, as `accelerate launch` or `torchrun` starts them.

Without a launcher, each function here does the plain thing. With one, every process must make the same calls.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import distributed as dist

from ctvlp.errors import InputError
from ctvlp.inference.launch import is_set, launched_processes, require_joined
from ctvlp.progress import Progress

Result = TypeVar("Result")


def join_processes() -> torch.device:
    """Join the launch that this process is part of, if any, and give its device."""
    device = None if is_set("ACCELERATE_USE_CPU") else torch.accelerator.current_accelerator(check_available=True)
    if launched_processes() > 1:
        state = PartialState(cpu=device is None)
        confirm_joined(state.num_processes)
        return state.device
    return device or torch.device("cpu")


def confirm_joined(processes: int) -> None:
    """Refuse a group that is smaller than the launch, and leave plain information to the main process."""
    require_joined(processes)
    if not is_main_process():
        logging.getLogger("ctvlp").setLevel(logging.WARNING)


def rank_and_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def is_main_process() -> bool:
    return rank_and_world()[0] == 0


def own_indices(count: int) -> range:
    """This process's share of the indices below `count`. It may be empty."""
    rank, world = rank_and_world()
    return range(rank, count, world)


def anywhere(flag: bool) -> bool:
    """Whether `flag` is true in any process."""
    if rank_and_world()[1] == 1:
        return flag
    device = None if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    count = torch.tensor([int(flag)], device=device)
    dist.all_reduce(count)
    return bool(count)


def from_each(value: Result) -> list[Result]:
    """Every process's `value`, in rank order."""
    values: list[Any] = [value] * rank_and_world()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def together() -> Iterator[None]:
    """Wait for every process at the end of the block. Bad input that one of them meets in it is raised in all."""
    try:
        yield
    except InputError as error:
        anywhere(True)
        from_each(error)
        raise
    if anywhere(False):
        errors: list[InputError | None] = from_each(None)
        raise next(error for error in errors if error is not None)


def main_first(work: Callable[[], Result]) -> Result:
    """One process of each machine goes first, so that the others find what it has cached. `work` must wait for none."""
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    for turn in (True, False):
        with together():
            if turn == is_first:
                result = work()
    return result


def map_sharded(
    run: Callable[[Sequence[int]], Sequence[Result]], count: int, batch_size: int, progress: Progress
) -> list[Result]:
    """The results for the indices below `count`, in order, on every process. Each index is run exactly once."""
    own, world = own_indices(count), rank_and_world()[1]
    results: list[Result] = []
    with together():
        for start in range(0, len(own), batch_size):
            results += run(own[start : start + batch_size])
            progress(min(len(results) * world, count), count)
    shares = from_each(results)
    return [shares[index % world][index // world] for index in range(count)]
