"""`ctvlp train`."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from transformers import TrainerState, set_seed

from ctvlp.data import finding_names
from ctvlp.errors import ManifestError
from ctvlp.files import StrPath
from ctvlp.inference import load_config
from ctvlp.inference.sharding import from_each, main_first, together
from ctvlp.progress import Stages, unwatched
from ctvlp.training.arguments import StudyArguments, global_batch_size, training_arguments
from ctvlp.training.folder import RunFolder
from ctvlp.training.jobs import Job, job_for
from ctvlp.training.logs import is_shown
from ctvlp.training.recipes import RECIPE_FILE, Recipe, load_recipe
from ctvlp.training.settings import read_settings
from ctvlp.training.zero import stage_of

logger = logging.getLogger(__name__)

_FREE_ON_RESUMING = (
    "activation_checkpointing",
    "dataloader_",
    "ddp_",
    "deepspeed",
    "global_batch_size",
    "gradient_",
    "logging_",
    "per_device_",
    "report_to",
    "save_",
)
"""How the `training` settings begin that say how a run is carried out, not what it learns."""
_LEARNED_FROM = ("volume", "report", "class", "segmentation", "organ_mask")


def recipe_for(name: StrPath, preset: str | None, assignments: Sequence[str], start: StrPath | None) -> Recipe:
    """A run's recipe. One that continues a model's folder defaults to the preset that the model was trained with."""
    saved = Path(start or "") / RECIPE_FILE
    earlier = read_settings(saved).get("preset") if start is not None and saved.is_file() else None
    return load_recipe(name, preset, assignments, fallback_preset=earlier)


def train(
    recipe: Recipe,
    data: Sequence[StrPath],
    out: StrPath,
    *,
    start: StrPath | None = None,
    stages: Stages = unwatched,
    local_towers: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Train a recipe, or continue the checkpoint `start`, into `out`. An unfinished run there is resumed.

    `local_towers` are folders that hold copies of the recipe's towers.
    """
    folder = RunFolder(Path(out))
    args = training_arguments(recipe.training, folder.checkpoints)
    stages = stages if args.process_index == 0 else unwatched
    with together():
        folder.require_unfinished()
        job = job_for(recipe, start, stages, local_towers)
        studies = job.studies(data, args.seed)
        if args.eval_strategy != "no" and "validation" not in studies:
            remedy = "Give some rows the split `validation`, or leave out eval_strategy and metric_for_best_model."
            raise ManifestError("has no rows to evaluate on", remedy, source=", ".join(map(str, data)))
        identity = _identity(recipe, args, studies["train"], start)
    if result := folder.earlier_result(identity):
        return result

    with together():
        checkpoint = folder.last_checkpoint(identity)
        set_seed(args.seed)
        job.build(studies)
        if checkpoint:
            logger.info("Resuming from %s.", checkpoint.name)
            job.model.config.trained_on = load_config(checkpoint).trained_on
    studies = _prepared(job, studies)

    with stages("Training") as progress:
        trainer = job.trainer(args, studies, progress)
        folder.claim(identity)
        trained = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    metrics = trainer.evaluate() if trainer.eval_dataset else {}
    with trainer.whole_model(keep_changes=True):
        job.finish(trainer, studies)
    result = {
        "model": str(out),
        "steps": trained.global_step,
        "train_loss": _logged_loss(trainer.state) if checkpoint else trained.training_loss,
        "eval_loss": None,
        **{name: value for name, value in metrics.items() if is_shown(name) and math.isfinite(value)},
        "skipped_scans": job.skipped + len(set().union(*from_each(trainer.skipped))),
    }
    folder.finish(trainer, lambda staging: job.write_records(staging, studies, metrics), result)
    if args.push_to_hub:
        trainer.push_to_hub(folder=out)
    return result


def _prepared(job: Job, studies: DatasetDict) -> DatasetDict:
    prepared = main_first(lambda: job.prepare(studies))
    if len(set(from_each(tuple(len(rows) for rows in prepared.values())))) > 1:
        remedy = "Check that every node sees the same manifests and scans, and run `ctvlp check` on them."
        raise ManifestError("the processes found different numbers of usable scans", remedy)
    return prepared


def _identity(recipe: Recipe, args: StudyArguments, rows: Dataset, start: StrPath | None) -> str:
    """What a run must share with the one that it resumes. DeepSpeed's checkpoints hold one part for each process."""
    training = {name: value for name, value in recipe.training.items() if not name.startswith(_FREE_ON_RESUMING)}
    model = {name: value for name, value in recipe.model.items() if name != "micro_batch_size"}
    settings = replace(recipe, training=dict(sorted(training.items())), model=model).to_yaml()
    parts = args.deepspeed and (stage_of(args.deepspeed), args.world_size)
    # For a loss over pairs, accumulation changes the negatives.
    passes = hasattr(recipe.classes.config, "micro_batch_size") and args.gradient_accumulation_steps
    digest = hashlib.sha256(f"{settings}\0{start}\0{global_batch_size(args)}\0{passes}\0{parts}".encode())
    for column in (*_LEARNED_FROM, *finding_names(rows)):
        if column in rows.column_names:
            digest.update(repr(rows[column][:]).encode())
    return digest.hexdigest()


def _logged_loss(state: TrainerState) -> float | None:
    """The mean over all of a resumed run. Trainer's own figure covers only the steps since."""
    logged = [(entry["step"], entry["loss"]) for entry in state.log_history if "loss" in entry]
    starts = [0, *(step for step, _ in logged)]
    total = sum((step - start) * loss for start, (step, loss) in zip(starts, logged, strict=False))
    return total / starts[-1] if logged else None
