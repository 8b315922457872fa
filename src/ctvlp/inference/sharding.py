"""Joining a launch, and sharing work out among its processes."""

import logging
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import PartialState

from ctvlp.core.distributed import all_gather_object, barrier, is_main_process, rank_and_world
from ctvlp.core.progress import Progress
from ctvlp.errors import InputError
from ctvlp.inference.launch import launched_processes, require_joined
from ctvlp.inference.placement import Device, choose_device

Result = TypeVar("Result")

COLLECTIVE_TIMEOUT = timedelta(hours=24)
"""A slow disk can put one process hours behind the rest. One that dies is noticed by the launcher, not by this."""


def join_processes(device: Device = None) -> torch.device:
    """Join the launch that this process is part of, if any, and give its device: by default, its accelerator."""
    chosen = choose_device(device)
    if launched_processes() == 1:
        return chosen
    if chosen.index is not None:
        cause = f"{chosen} would be shared by every process of the launch"
        raise InputError(cause, "Leave it out, and choose GPUs with CUDA_VISIBLE_DEVICES.", source="--device")
    state = PartialState(cpu=chosen.type == "cpu", timeout=COLLECTIVE_TIMEOUT)
    confirm_joined(state.num_processes)
    return state.device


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
