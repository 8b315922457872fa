"""`ctvlp train --dry-run`: try the start of a run and its saves, and tell what the whole will take."""

import math
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import DatasetDict
from rich.filesize import decimal
from transformers import IntervalStrategy
from transformers.trainer_utils import SaveStrategy

from ctvlp.core.distributed import all_gather_object, main_first, on_main
from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.errors import warn
from ctvlp.training.checkpoints import saving
from ctvlp.training.folder import RunFolder, staging_folder
from ctvlp.training.job import TrainingJob
from ctvlp.training.loop.arguments import StudyArguments, global_batch_size, training_arguments
from ctvlp.training.recipes import Recipe
from ctvlp.training.run import Run

STEPS = 2
"""The first step warms up and creates the optimiser's state. The second is the one that is timed."""


def dry_run(
    recipe: Recipe, data: Sequence[StrPath], out: StrPath, *, start: StrPath | None = None, stages: Stages = unwatched
) -> dict[str, Any]:
    """Check what `train` would, take two steps and save. `out` is left as it is; scans that were read stay cached.

    Returns:
        The run's `steps`, and what it is expected to take, in bytes and seconds.
    """
    folder = RunFolder(Path(out))
    args = training_arguments(recipe.trainer_settings, folder.checkpoints)
    with folder.held(), staging_folder(folder.path) as scratch:
        run = Run(recipe, args, data, start, folder.record, stages)
        job, args = run.job, run.args
        if folder.record:
            folder.require_same_run(run.identity())
        run.build()
        on_main(lambda: folder.check_can_save(job, run.studies))
        studies = main_first(lambda: job.checked(run.studies))
        steps, kept = _steps_and_checkpoints(args, len(studies["train"]))
        seconds, loader_bytes = _try(job, args, studies, scratch)
        checkpoint, weights = on_main(lambda: (_size(scratch, "checkpoint-*/**/*"), _size(scratch, "*.safetensors")))
        disk, free = kept * checkpoint + weights, on_main(lambda: shutil.disk_usage(out).free) + checkpoint + weights
    if disk > free:
        warn(f"has {decimal(free)} free, and the run takes {decimal(disk)}. Free some space.", source=out)
    device = None if args.device.type == "cpu" else max(all_gather_object(torch.accelerator.max_memory_allocated()))
    return {
        "dry_run": True,
        "scans": {split: len(rows) for split, rows in studies.items()},
        "skipped_scans": job.skipped,
        "steps": steps,
        "processes": args.world_size,
        "device": args.device_name,
        "precision": args.precision,
        "step_seconds": seconds,
        "training_seconds": steps * seconds,
        "device_memory_bytes": device,
        "process_memory_bytes": _peak_memory(),
        "loader_memory_bytes": loader_bytes,
        "checkpoint_bytes": checkpoint,
        "output_bytes": disk,
        "cache_bytes": job.cache_bytes(studies),
    }


def describe(result: dict[str, Any]) -> str:
    """A dry run's result, for people."""
    scans = " and ".join(f"{count:,} {split}" for split, count in result["scans"].items())
    size = {key.removesuffix("_bytes"): decimal(count) for key, count in result.items() if "_bytes" in key and count}
    places = {
        "device_memory": "on each device",
        "process_memory": "of RAM a process",
        "loader_memory": "of RAM a node for loading batches",
    }
    memory = ", and ".join(f"{size[key]} {place}" for key, place in places.items() if key in size)
    cache = f", and up to {size['cache']} of scans in the cache" if "cache" in size else ""
    minutes = result["training_seconds"] / 60
    duration = f"{minutes / 60:,.1f} hours" if minutes > 90 else f"{minutes:.2g} minutes"
    return (
        f"The dry run passed, with {scans} scans. Nothing was written to --out. Expect:\n"
        f"Memory: {memory}.\n"
        f"Disk: up to {size['output']} in --out ({size['checkpoint']} a checkpoint){cache}.\n"
        f"Time: about {duration}, for {result['steps']:,} steps of {result['step_seconds']:.3g} s. "
        "Filling the cache, evaluating and saving come on top."
    )


def _try(job: TrainingJob, args: StudyArguments, studies: DatasetDict, scratch: Path) -> tuple[float, int]:
    """A step's seconds, and the loaders' bytes. Only these steps' rows are prepared, as all can take hours."""
    rows = studies["train"].shuffle(args.seed, keep_in_memory=True)
    few = DatasetDict(train=rows.select(range(min(len(rows), STEPS * global_batch_size(args)))))
    few = main_first(lambda: job.prepare(few))
    args.output_dir, args.report_to, args.logging_strategy, args.logging_steps = str(scratch), [], "steps", 1
    args.max_steps, args.warmup_steps, args.save_strategy = STEPS, 0, SaveStrategy.NO
    args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
    args.load_best_model_at_end, args.metric_for_best_model = False, None
    with job.stages("Trying two steps") as progress:
        trainer = job.trainer(args, few, progress)
        trainer.train()
    trainer.save_checkpoint()
    with saving(scratch):
        trainer.save_model(str(scratch))  # which can be far larger: a checkpoint may leave out frozen weights
    speed = trainer.state.log_history[STEPS - 1]["speed/pairs_per_second"]
    return min(global_batch_size(args), len(few["train"])) / speed, trainer.loader_plan().peak_bytes


def _steps_and_checkpoints(args: StudyArguments, scans: int) -> tuple[int, int]:
    """The run's steps, and the most checkpoints on the disk at once: a new one is written before an old one goes."""
    epoch = max(scans // global_batch_size(args), 1)
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * epoch)
    if args.save_strategy == SaveStrategy.NO:
        return steps, 0
    every = args.save_steps if args.save_steps >= 1 else max(math.ceil(args.save_steps * steps), 1)
    every = epoch if args.save_strategy == SaveStrategy.EPOCH else every
    return steps, args.save_total_limit + 1 if args.save_total_limit else math.ceil(steps / every)


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
