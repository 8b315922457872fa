"""Batches that hold the same studies on any number of processes, none of them twice."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import DataLoader, Dataset, RandomSampler, Sampler
from transformers import TrainingArguments

from ctvlp.core.distributed import barrier
from ctvlp.errors import InputError, InputWarning, RecipeError
from ctvlp.training.loop.arguments import global_batch_size
from ctvlp.training.loop.resources import LoaderPlan, plan_loader, study_bytes


class Shard(NamedTuple):
    """One process's part of a batch."""

    rows: Sequence[int]
    weight: float  # its size over the mean size of the parts
    epoch_seed: tuple[int, int]


class Batch(dict[str, Any]):
    """A model's inputs, and the `shard` that they were made from."""

    shard: Shard


def _shares(rows: Sequence[int], args: TrainingArguments, passes: int, epoch: int) -> Iterator[Shard]:
    for one_pass in np.array_split(rows, passes):
        share = np.array_split(one_pass, args.world_size)[args.process_index].tolist()
        yield Shard(share, len(share) * passes * args.world_size / len(rows), (args.seed, epoch))


class TrainingShards(Sampler[Shard]):
    """Cuts `order` into global batches. It leaves out an epoch's short last one, which has few negatives."""

    def __init__(self, order: Any, args: TrainingArguments, skip: int = 0) -> None:
        self.order, self.args, self.skip, self.epoch = order, args, skip, 0
        self.size = min(global_batch_size(args), len(order))
        if self.size < (parts := args.world_size * args.gradient_accumulation_steps):
            cause = f"{len(order)} training scans cannot be cut into {parts} parts"
            raise RecipeError(cause, "Use fewer processes or accumulation steps.")
        if self.size < global_batch_size(args):
            message = (
                f"There are only {self.size} training scans, so a batch holds those, not {global_batch_size(args)}."
            )
            warnings.warn(message, InputWarning, stacklevel=1)

    def __len__(self) -> int:
        return len(self.order) // self.size * self.args.gradient_accumulation_steps

    def __iter__(self) -> Iterator[Shard]:
        if hasattr(self.order, "set_epoch"):
            self.order.set_epoch(self.epoch)
        with torch.random.fork_rng(devices=[]):  # an unseeded sampler must agree between processes
            torch.default_generator.manual_seed(self.args.seed + self.epoch)
            order = list(self.order)
        batches = (order[start : start + self.size] for start in range(0, len(order) - self.size + 1, self.size))
        passes = self.args.gradient_accumulation_steps
        shards = [shard for rows in batches for shard in _shares(rows, self.args, passes, self.epoch)]
        return iter(shards[self.skip :])


def evaluation_shards(count: int, args: TrainingArguments) -> list[Shard]:
    """Every row once. A last batch that is too short for all processes joins the one before it."""
    size = args.eval_batch_size * args.world_size
    if args.eval_batch_size == args.train_batch_size:
        size = global_batch_size(args) // args.gradient_accumulation_steps
    rows = list(range(count))
    if count < args.world_size:
        message = f"With {count} validation scans for {args.world_size} processes, eval_loss counts each several times."
        warnings.warn(message, InputWarning, stacklevel=1)
        rows *= -(-args.world_size // count)
    cuts = range(size, len(rows) - args.world_size + 1, size)
    return [shard for batch in np.split(np.array(rows), cuts) for shard in _shares(batch.tolist(), args, 1, 0)]


@dataclass
class _Collated(Dataset[Any]):
    rows: Any
    collator: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, shard: Shard) -> tuple[Shard, Any]:
        if hasattr(self.collator, "epoch_seed"):  # it travels with the rows, since a worker may outlive an epoch
            self.collator.epoch_seed = shard.epoch_seed
        if hasattr(self.collator, "spare_rows"):
            self.collator.spare_rows = self.rows
        try:
            return shard, dict(self.collator([self.rows[index] for index in shard.rows]))
        except InputError as error:  # raised in a worker, it would arrive inside a traceback
            return shard, error


class ShardLoader(DataLoader[Any]):
    """Yields this process's `Batch`es. A bad scan stops all processes at the same batch."""

    def __init__(
        self, rows: Any, collator: Any, shards: Iterable[Shard], args: TrainingArguments, plan: LoaderPlan | None = None
    ) -> None:
        workers, prefetch = plan[:2] if plan else (args.dataloader_num_workers, args.dataloader_prefetch_factor)
        super().__init__(
            _Collated(rows, collator),
            batch_size=None,
            sampler=shards,
            collate_fn=tuple,
            generator=torch.Generator().manual_seed(args.seed),
            worker_init_fn=_outlive_sigterm,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers and workers > 0,
            multiprocessing_context=args.dataloader_multiprocessing_context if workers else None,
            prefetch_factor=prefetch if workers else None,
            in_order=args.dataloader_in_order,
        )

    def set_epoch(self, epoch: int) -> None:
        if isinstance(self.sampler, TrainingShards):
            self.sampler.epoch = epoch

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for shard, inputs in super().__iter__():
            with barrier():
                if isinstance(inputs, InputError):
                    raise inputs
            batch = Batch(inputs)
            batch.shard = shard
            yield batch


def training_batches(
    rows: Any, collator: Any, args: TrainingArguments, sampler: Sampler[int] | None = None, skip: int = 0
) -> ShardLoader:
    """This process's share of each global batch. Do not pass it to `Accelerator.prepare`, which would split it again.

    Args:
        rows: The training split.
        collator: A `StudyCollator`. With `packed=True` its batches take half the memory or less.
        args: From `training_arguments`.
        sampler: The order of the rows. By default random, from the seed and the epoch that `set_epoch` gives.
        skip: The number of batches to leave out at the start, when resuming.

    Returns:
        A `DataLoader`. Its length counts the skipped batches too.

    Example:
        >>> for batch in training_batches(data["train"], StudyCollator(processor, packed=True), args):
        ...     loss = model(**batch).loss
    """
    if sampler is None or type(sampler) is RandomSampler:
        sampler = SeedableRandomSampler(rows, data_seed=args.seed if args.data_seed is None else args.data_seed)
    batch_bytes = study_bytes(getattr(collator, "processor", None)) * args.train_batch_size
    plan = plan_loader(args, batch_bytes, args.gradient_accumulation_steps)
    return ShardLoader(rows, collator, TrainingShards(sampler, args, skip), args, plan)


def validation_batches(
    rows: Any, collator: Any, args: TrainingArguments, plan: LoaderPlan | None = None
) -> ShardLoader:
    """As `training_batches`, but with every row once, in order.

    Args:
        rows, collator, args: As for `training_batches`.
        plan: The workers and their queue. By default as many as `args.dataloader_memory_gb` has room for.

    Example:
        >>> losses = [model(**batch).loss for batch in validation_batches(data["validation"], collator, args)]
    """
    plan = plan or plan_loader(args, study_bytes(getattr(collator, "processor", None)) * args.eval_batch_size)
    return ShardLoader(rows, collator, evaluation_shards(len(rows), args), args, plan)


def _outlive_sigterm(_worker: int) -> None:
    """Slurm and torchrun signal the workers too. Their death would end training before it has saved."""
    trainer = multiprocessing.parent_process()
    if trainer is None or not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def obey_only_the_trainer() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != trainer.pid:
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_trainer, daemon=True).start()


class SharedFindingSampler(Sampler[int]):
    """Visits every row once an epoch, in runs of rows that have a finding in common.

    Losses that compare two patients with one finding then have something to compare, however rare it is. Each epoch a
    row joins the runs of one of its findings, the rarer the likelier.

    Args:
        findings: For each row, the findings that it has.
    """

    def __init__(self, findings: Sequence[Sequence[str]], run_length: int = 4, seed: int = 0) -> None:
        names = sorted({name for row in findings for name in row})
        self.has = np.array([[name in row for name in names] + [not row] for row in findings], dtype=bool)
        self.run_length, self.seed, self.epoch = run_length, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.has)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        # The first of several exponential clocks to ring is a draw in proportion to their rates.
        clocks = rng.exponential(size=self.has.shape) * self.has.sum(0)
        chosen = np.where(self.has, clocks, np.inf).argmin(1)
        runs = []
        for finding in np.unique(chosen):
            rows = rng.permutation(np.flatnonzero(chosen == finding)).tolist()
            runs += [rows[start : start + self.run_length] for start in range(0, len(rows), self.run_length)]
        return (row for index in rng.permutation(len(runs)) for row in runs[index])
