"""Working as one of several processes, as `accelerate launch` or `torchrun` starts them.

Each function also works in a single process. Under a launcher, every process must make the same calls.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from ctvlp.errors import InputError

Result = TypeVar("Result")


def rank_and_world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def processes_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def is_main_process() -> bool:
    return rank_and_world()[0] == 0


def any_rank(flag: bool) -> bool:
    """Whether `flag` is true in any process."""
    if rank_and_world()[1] == 1:
        return flag
    device = None if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    count = torch.tensor([int(flag)], device=device)
    dist.all_reduce(count)
    return bool(count)


def all_gather(tensor: Tensor) -> list[Tensor]:
    """Every process's `tensor`, in rank order. They must have one shape. No gradient flows back."""
    if (world := rank_and_world()[1]) == 1:
        return [tensor.detach()]
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(world)]
    dist.all_gather(parts, tensor)
    return parts


def row_counts(rows: Tensor) -> list[int]:
    """Every process's `len(rows)`, in rank order."""
    if rank_and_world()[1] == 1:
        return [len(rows)]
    return torch.cat(all_gather(torch.tensor([len(rows)], device=rows.device))).tolist()


def gather_rows(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every process's rows, in rank order.

    Each process then computes the same whole-batch loss, and backpropagates it only into its local rows. Data
    parallelism averages gradients where these shares should add, so they are scaled by the number of processes.
    """
    rank, world = rank_and_world()
    if world == 1:
        return rows
    counts = row_counts(next(iter(rows.values())))
    gathered = {}
    for name in sorted(rows):
        local = rows[name]
        padded = F.pad(local.detach(), (0, 0) * (local.ndim - 1) + (0, max(counts) - len(local)))
        parts = [part[:count] for part, count in zip(all_gather(padded), counts, strict=True)]
        if local.requires_grad:
            parts[rank] = local.detach() + world * (local - local.detach())
        gathered[name] = torch.cat(parts)
    return gathered


def all_gather_object(value: Result) -> list[Result]:
    """Every process's `value`, in rank order."""
    values: list[Any] = [value] * rank_and_world()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


@contextmanager
def barrier() -> Iterator[None]:
    """Wait for every process at the end of the block. Bad input that one of them meets in it is raised in all."""
    try:
        yield
    except InputError as error:
        any_rank(True)
        all_gather_object(error)
        raise
    if any_rank(False):
        errors: list[InputError | None] = all_gather_object(None)
        raise next(error for error in errors if error is not None)


def on_main(work: Callable[[], Result]) -> Result:
    """Run `work`, which makes no collective call, on rank 0 alone. Every process gets its result, or its error."""
    with barrier():
        result: Any = work() if is_main_process() else None
    return all_gather_object(result)[0]


def main_first(work: Callable[[], Result]) -> Result:
    """Run `work`, which makes no collective call, on local rank 0 first, so that the rest find what it cached."""
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    for turn in (True, False):
        with barrier():
            if turn == is_first:
                result = work()
    return result
