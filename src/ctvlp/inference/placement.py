"""Where a model runs: its device, its precision, and the processes of a launch."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from numbers import Integral
from typing import Any, TypeVar

import torch
from accelerate import PartialState

from ctvlp.core.arguments import dtype_name
from ctvlp.core.distributed import all_gather_object, barrier, is_main_process, rank_and_world
from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.errors import InputError, RecipeError
from ctvlp.models.loading import load_model

Device = str | torch.device | None
DType = str | torch.dtype | None


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def choose_device(device: Device = None) -> torch.device:
    """The device of that name, if this machine has it. By default the accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if isinstance(device, torch.device):
        return device
    name = "auto" if device is None else str(device).strip().lower()
    if name == "auto":
        return torch.device("cpu") if accelerator is None or is_set("ACCELERATE_USE_CPU") else accelerator
    present = ["cpu"]
    if accelerator is not None:
        numbered = [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
        present += [accelerator.type, *numbered]
        name = f"{accelerator.type}:{name}" if name.isdecimal() else name
    if name not in present:
        raise InputError(f"this machine has no device {device!r}", f"It has {', '.join(present)}.", source="--device")
    return torch.device(name)


def choose_dtype(dtype: DType = None) -> torch.dtype | None:
    """The precision of that name. None stands for the saved weights, with bf16 autocast where the device has it."""
    return getattr(torch, name) if (name := dtype_name(dtype)) else None


def require_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size >= 1):
        raise InputError(f"cannot be {batch_size!r}", "Give 1 or more.", source="--batch-size")


def load_on_device(source: StrPath, device: Device = None, dtype: DType = None) -> Any:
    """`load_model`, on a device. The weights are read in `dtype`, so the host never holds a wider copy."""
    place, precision = choose_device(device), choose_dtype(dtype)
    options: dict[str, Any] = {"dtype": precision} if precision else {}
    return load_model(source, **options).to(place)


Result = TypeVar("Result")

COLLECTIVE_TIMEOUT = timedelta(hours=24)
"""A slow disk can put one process hours behind the rest. The launcher notices a process that dies."""
HOW_TO_LAUNCH = "Start it with `accelerate launch --config_file hub_configs/accelerate/ddp.yaml`, or with torchrun."
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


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
    """Refuse a group that is smaller than the launch, and let only the main process log at INFO."""
    if processes != (launched := launched_processes()):
        raise RecipeError(f"WORLD_SIZE is {launched}, but this process is in a group of {processes}", HOW_TO_LAUNCH)
    if not is_main_process():
        logging.getLogger("ctvlp").setLevel(logging.WARNING)


def map_shares(
    run: Callable[[range], Iterable[Result]], count: int, progress: Progress = lambda _done, _total: None
) -> list[Result]:
    """The results for the indices below `count`, in order, on every process. Each process runs its share of them."""
    (rank, world), results = rank_and_world(), []
    progress(0, count)
    with barrier():
        for result in run(range(rank, count, world)):
            results.append(result)
            progress(min(len(results) * world, count), count)
    shares = all_gather_object(results)
    return [shares[index % world][index // world] for index in range(count)]


def map_sharded(
    run: Callable[[Sequence[int]], Sequence[Result]], count: int, batch_size: int, progress: Progress
) -> list[Result]:
    """`map_shares`, a batch of indices at a time."""

    def run_batches(share: range) -> Iterator[Result]:
        for start in range(0, len(share), batch_size):
            yield from run(share[start : start + batch_size])

    return map_shares(run_batches, count, progress)


def launched_processes() -> int:
    """How many processes the launcher started, which is 1 without one."""
    world, local = _count("WORLD_SIZE"), _count("LOCAL_WORLD_SIZE")
    for variable in _TASK_COUNTS:
        if _count(variable) > world or (_count(variable) > 1 and local == world):
            cause = f"{variable} is {_count(variable)}, but WORLD_SIZE does not cover those tasks"
            remedy = f"Launch as training_scripts/slurm.sh does. If they are separate runs, unset {variable}."
            raise RecipeError(cause, remedy)
    # Accelerate sets MASTER_PORT only when it is asked for several processes. With --cpu it then starts one.
    if {"ACCELERATE_DYNAMO_BACKEND", "MASTER_PORT"} <= os.environ.keys() and "WORLD_SIZE" not in os.environ:
        remedy = f"{HOW_TO_LAUNCH} Leave out --cpu. If one process is meant, unset MASTER_PORT."
        raise RecipeError("several processes were asked for, but Accelerate started only one", remedy)
    if 0 < (gpus := torch.cuda.device_count()) < local and not is_set("ACCELERATE_USE_CPU"):
        cause = f"{local} processes were started on a machine with {gpus} GPUs"
        raise RecipeError(cause, f"Add --num_processes {gpus * (world // local)} to the launcher's arguments.")
    return world


def _count(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 1
