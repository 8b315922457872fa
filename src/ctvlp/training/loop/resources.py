"""The cores and memory that a job really has, and how many batches its loaders may therefore hold."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import joblib
from datasets import Dataset
from transformers import TrainingArguments

from ctvlp.core.distributed import barrier, processes_on_node, rank_and_world
from ctvlp.data.cache.workers import default_workers
from ctvlp.errors import recorded_warnings
from ctvlp.models.base.processing_base import ScanProcessor

LOADER_GB = 31.0
"""The default of `dataloader_memory_gb`, where the machine has twice as much."""
MOST_WORKERS = 8
_SHARED_MEMORY = "/dev/shm"


class LoaderPlan(NamedTuple):
    """One process's loader. `batch_bytes` is one batch of every process on the node."""

    workers: int
    prefetch: int
    batch_bytes: int
    in_use: int

    @property
    def waiting_bytes(self) -> int:
        """The batches that are ready or in use. They lie in shared memory, if there are workers."""
        return (self.workers * self.prefetch + self.in_use) * self.batch_bytes

    @property
    def peak_bytes(self) -> int:
        """Collation briefly doubles a batch's memory."""
        return self.waiting_bytes + (self.workers or 2) * self.batch_bytes


def cores_per_process() -> int:
    """This process's share of the job's cores. joblib knows the affinity mask, which Slurm sets, and CPU quotas."""
    return max(joblib.cpu_count() // processes_on_node(), 1)


def study_bytes(processor: Any) -> int:
    """What a packed study takes: two bytes a voxel, and a bit for each organ. It is 0 if there is no grid to tell."""
    if not isinstance(processor, ScanProcessor):
        return 0
    voxels = math.prod(processor.feature_extractor.shape)
    return 2 * voxels + math.ceil(len(processor.organs) * voxels / 8)


def plan_loader(args: TrainingArguments, batch_bytes: int, in_use: int = 1, taken: int = 0) -> LoaderPlan:
    """The most workers, and then the longest queue, that `dataloader_memory_gb` has room for.

    Args:
        args: Their workers and prefetch are upper bounds. Without a budget they are used as they are.
        batch_bytes: One batch of this process.
        in_use: How many batches a step holds at once.
        taken: The bytes that another loader holds meanwhile.
    """
    workers, prefetch = args.dataloader_num_workers, args.dataloader_prefetch_factor or 2
    asked = LoaderPlan(workers, prefetch if workers else 0, batch_bytes * processes_on_node(), in_use)
    if (budget := getattr(args, "dataloader_memory_gb", None)) is None:
        return asked
    shared = shutil.disk_usage(_SHARED_MEMORY).total if Path(_SHARED_MEMORY).is_dir() else 0
    for count in range(workers, 0, -1):
        for ahead in range(prefetch, 0, -1):
            plan = LoaderPlan(count, ahead, asked.batch_bytes, in_use)
            if plan.peak_bytes + taken <= 1e9 * budget and plan.waiting_bytes + taken <= (shared or math.inf):
                return plan
    return LoaderPlan(0, 0, asked.batch_bytes, in_use)


def fill_process_share(rows: Dataset, fill: Callable[..., object]) -> None:
    """Have every process cache its share of the rows, so that none waits while one reads them all.

    Nothing is reported here. Call `fill` again for all rows: it finds the entries, and tells of the bad scans.
    """
    rank, world = rank_and_world()
    if world > 1:
        workers = max(min(default_workers() // processes_on_node(), cores_per_process()), 1)
        with barrier(), recorded_warnings():
            fill(rows.select(range(rank, len(rows), world)) if rank < len(rows) else [], workers=workers)
