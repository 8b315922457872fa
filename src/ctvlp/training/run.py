"""`ctvlp train`."""

import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from datasets import DatasetDict
from transformers import TrainerState, set_seed

from ctvlp.core.distributed import all_gather_object, barrier, is_main_process, main_first, on_main
from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import VolumeCache
from ctvlp.data.cache.filling import remember
from ctvlp.errors import InputError, ManifestError, RecipeError, VolumeError
from ctvlp.hub.uploading import check_publishing, open_repo, publish
from ctvlp.inference import load_config
from ctvlp.training.folder import RunFolder
from ctvlp.training.identity import FORMAT_VERSION, Identity, began_in_format_1, identify
from ctvlp.training.job import TrainingJob, job_for
from ctvlp.training.loop.arguments import StudyArguments, runs_in_bf16, training_arguments
from ctvlp.training.loop.logs import is_shown
from ctvlp.training.loop.resources import fill_process_share
from ctvlp.training.recipes import Recipe, Settings, load_recipe, saved_preset

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe | StrPath,
    data: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    start: StrPath | None = None,
    stages: Stages = unwatched,
    local_towers: dict[str, str] | None = None,
) -> dict[str, Any]:
    """`ctvlp train` in Python. An unfinished run in `out` is resumed.

    Args:
        recipe: A recipe's name, a YAML file, or what `load_recipe` returned.
        data: One or more manifests.
        out: The folder for the model.
        preset: As `--preset`. By default that of `start`, or else "paper".
        settings: As `--set`: values by their dotted names.
        start: As `--from`: the model to go on training, or to build a head on.
        stages: Opens a progress callback for each stage.
        local_towers: Folders that hold copies of the recipe's towers.

    Returns:
        What `--json` prints: `model`, `steps`, `device`, `precision`, `train_loss` and the validation figures.

    Example:
        >>> train("t3d", "manifest.csv", "runs/t3d", preset="small", settings={"training.max_steps": 100})
    """
    if not isinstance(recipe, Recipe):
        assignments = [f"{name}={json.dumps(value, default=os.fspath)}" for name, value in (settings or {}).items()]
        recipe = recipe_for(recipe, preset, assignments, start)
    elif preset or settings:
        raise RecipeError("a loaded recipe takes no preset or settings", "Give them to load_recipe, or give its name.")
    data = [data] if isinstance(data, str | os.PathLike) else data
    folder = RunFolder(Path(out))
    args = training_arguments(recipe.trainer_settings, folder.checkpoints)  # this also joins the processes
    pushes, is_public = recipe.training.get("push_to_hub"), args.hub_private_repo is False
    with folder.held():
        run = Run(recipe, args, data, start, folder.record, stages, local_towers)
        identity = run.identity()
        folder.require_same_run(identity)
        if pushes:
            on_main(lambda: _check_can_push(args, recipe.classes.config, is_public))
        if not (result := folder.result):
            run.job.checkpoint = on_main(lambda: folder.last_checkpoint(run.args))
            run.build()
            on_main(lambda: folder.check_can_save(run.job, run.studies))
            prepared = run.prepared()
            try:
                result = _fit(run.job, run.args, prepared, folder, identity)
            except VolumeError as error:  # the user may fix that scan. The next run reads it before its first step
                remember(identity.allow_replacing(error), VolumeCache(run.job.processor.feature_extractor))
                folder.write_record(identity, run.args)
                raise
        on_main(folder.tidy)
    if pushes and is_main_process():
        # Not verified: that would load a second copy of the model, and under ZeRO-3 wait for the other processes.
        branch = args.hub_revision or "main"
        publish(out, args.hub_model_id, public=is_public, revision=branch, overwrite=True, verify=False)
        logger.info("Uploaded the model to %s.", args.hub_model_id)
    return result | {"model": str(out)}


def build_run(
    recipe: Recipe, args: StudyArguments, data: Sequence[StrPath], start: StrPath | None = None
) -> tuple[TrainingJob, DatasetDict]:
    """All that `train` does before its first step, for a custom training loop. Every process calls this.

    Args:
        recipe: From `load_recipe`.
        args: From `training_arguments`.
        data: Manifests.
        start: The model to go on training.

    Returns:
        The job, with its `model`, `processor`, `collator()`, `sampler(...)` and `write_records(...)`; and the checked
        `train` and `validation` rows.

    Example:
        >>> job, studies = build_run(recipe, training_arguments(recipe.trainer_settings, "out"), ["manifest.csv"])
    """
    run = Run(recipe, args, data, start, record={})
    run.build()
    return run.job, run.prepared()


def recipe_for(name: StrPath, preset: str | None, assignments: Sequence[str], start: StrPath | None) -> Recipe:
    """A run's recipe. One that continues a model's folder defaults to the preset that the model was trained with."""
    return load_recipe(name, preset, assignments, fallback_preset=saved_preset(start))


class Run:
    """The steps before training, which `train`, `build_run` and a dry run share. Every process takes them.

    Attributes:
        record: That of the unfinished run which this one resumes, or else empty.
        args: The trainer's arguments, in the precision that the run began with.
        job: What is particular to the recipe's task.
        studies: The train and validation rows.
    """

    def __init__(
        self,
        recipe: Recipe,
        args: StudyArguments,
        data: Sequence[StrPath],
        start: StrPath | None,
        record: Settings,
        stages: Stages = unwatched,
        local_towers: dict[str, str] | None = None,
    ) -> None:
        if record:
            recipe, args = _resumed_recipe(recipe, args, record)
        self.record, self.args = record, args
        with barrier():
            self.job = job_for(recipe, start, stages if args.process_index == 0 else unwatched, local_towers)
            self.job.stored_run = record.get("format_version", FORMAT_VERSION) < FORMAT_VERSION
            self.studies = self.job.studies(data, args.seed)
            if (args.eval_strategy != "no" or args.eval_on_start) and "validation" not in self.studies:
                remedy = "Give some rows the split `validation`, or leave out eval_strategy and metric_for_best_model."
                raise ManifestError("has no rows to evaluate on", remedy, source=", ".join(map(str, data)))

    def identity(self) -> Identity:
        return on_main(lambda: identify(self.job.recipe, self.args, self.studies, self.job.start))

    def build(self) -> None:
        """Have the job build its model and processor. A new run is first checked against its preset."""
        job, args = self.job, self.args
        with barrier():
            if not self.record:
                job.check_preset(args, self.studies)
            logger.info("Device: %s. Precision: %s.", args.device_name, args.precision)
            set_seed(args.seed)
            job.build(self.studies)
            if job.stored_run:  # formats 1 and 2 kept doubtful scans, and did not centre on a body region
                job.processor.feature_extractor.keep_doubtful, job.processor.feature_extractor.regions = True, ()
            if job.checkpoint:
                logger.info("Resuming from %s.", job.checkpoint.name)
                job.model.config.trained_on = load_config(job.checkpoint).trained_on

    def prepared(self) -> DatasetDict:
        """The readable rows, with the columns that are computed once."""
        processor = self.job.processor
        for split, rows in self.studies.items():
            if self.job.reads_ahead(split):
                fill_process_share(rows, partial(processor.fill_cache, cache=VolumeCache(processor.feature_extractor)))
        prepared = main_first(lambda: self.job.prepare(self.studies))
        if len(set(all_gather_object(tuple(len(rows) for rows in prepared.values())))) > 1:
            remedy = "Check that every node sees the same manifests and scans, and run `ctvlp check` on them."
            raise ManifestError("the processes found different numbers of usable scans", remedy)
        return prepared


def _resumed_recipe(recipe: Recipe, args: StudyArguments, record: Settings) -> tuple[Recipe, StudyArguments]:
    """The recipe and the arguments that the run of `record` began with."""
    # A record that names no precision is from when `bf16: auto` meant float32 on a CPU.
    bf16 = record.get("bf16", runs_in_bf16(args) and not args.use_cpu)
    if recipe.in_format_1 and began_in_format_1(record, recipe, recipe.in_format_1):
        logger.info("This run began with the presets of format 1, and keeps them.")
        recipe = recipe.in_format_1
    elif bf16 == runs_in_bf16(args):
        return recipe, args
    return recipe, training_arguments(recipe.trainer_settings, args.output_dir, bf16)


def _check_can_push(args: StudyArguments, config: Any, is_public: bool) -> None:
    """Make the repo before training, so that a wrong name or token costs no time."""
    if not args.hub_model_id:
        raise RecipeError("is needed to push to the Hub", "Set it to owner/name.", source="training.hub_model_id")
    if args.hub_strategy in ("checkpoint", "all_checkpoints"):
        cause = "would upload checkpoints, which hold pickles with local paths"
        raise RecipeError(cause, "Leave it out: the finished model is uploaded.", source="training.hub_strategy")
    check_publishing(config, args.hub_model_id, is_public)
    open_repo(args.hub_model_id, is_public)


def _fit(
    job: TrainingJob, args: StudyArguments, studies: DatasetDict, folder: RunFolder, identity: Identity
) -> dict[str, Any]:
    """Train, evaluate and save the model. Returns the run's result."""
    job.begin(args, studies)
    with job.stages("Training") as progress:
        trainer = job.trainer(args, studies, progress)
        trainer.check_best_metric()
        folder.claim(identity, args)
        trained = trainer.train(resume_from_checkpoint=job.checkpoint and str(job.checkpoint))
    try:
        metrics = trainer.evaluate() if trainer.eval_dataset else {}
        with trainer.gathered_model(keep_changes=True):
            job.finish(trainer, studies)
    except InputError as error:
        if args.world_size == 1 or isinstance(error, VolumeError):  # which every process raises
            trainer.save_checkpoint()
        raise
    result = {
        "model": str(folder.path),
        "steps": trained.global_step,
        "device": args.device_name,
        "precision": args.precision,
        "train_loss": _logged_loss(trainer.state) if job.checkpoint else trained.training_loss,
        "eval_loss": None,
        **{name: value for name, value in metrics.items() if is_shown(name) and math.isfinite(value)},
        "skipped_scans": job.skipped + len(set().union(*all_gather_object(trainer.skipped))),
        **job.results,
    }
    folder.finish(trainer, lambda staging: job.write_records(staging, studies, metrics), result)
    return result


def _logged_loss(state: TrainerState) -> float | None:
    """The mean over all of a resumed run. Trainer's figure covers only the steps since."""
    logged = [(entry["step"], entry["loss"]) for entry in state.log_history if "loss" in entry]
    starts = [0, *(step for step, _ in logged)]
    total = sum((step - start) * loss for start, (step, loss) in zip(starts, logged, strict=False))
    return total / starts[-1] if logged else None
