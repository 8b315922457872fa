"""Joining a launch, and sharing work out among its processes."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from accelerate import PartialState

from ctvlp.core.distributed import all_gather_object, barrier, is_main_process, rank_and_world
from ctvlp.core.progress import Progress
from ctvlp.inference.launch import is_set, launched_processes, require_joined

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


def own_indices(count: int) -> range:
    """This process's share of the indices below `count`. It may be empty."""
    rank, world = rank_and_world()
    return range(rank, count, world)


def map_sharded(
    run: Callable[[Sequence[int]], Sequence[Result]], count: int, batch_size: int, progress: Progress
) -> list[Result]:
    """The results for the indices below `count`, in order, on every process. Each index is run exactly once."""
    own, world = own_indices(count), rank_and_world()[1]
    results: list[Result] = []
    with barrier():
        for start in range(0, len(own), batch_size):
            results += run(own[start : start + batch_size])
            progress(min(len(results) * world, count), count)
    shares = all_gather_object(results)
    return [shares[index % world][index // world] for index in range(count)]
