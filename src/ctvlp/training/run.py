"""`ctvlp train`."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import set_seed

from ctvlp.data import finding_names
from ctvlp.data.collator import StudyCollator
from ctvlp.data.preparation import find_bad_scans, without_failures
from ctvlp.data.sampler import SharedFindingSampler
from ctvlp.files import Stages, StrPath, unwatched
from ctvlp.inference import load_config
from ctvlp.models import ContrastiveProcessor
from ctvlp.training.assembly import build_continued, build_new
from ctvlp.training.folder import RunFolder
from ctvlp.training.recipes import GRID_TYPES, RECIPE_FILE, Recipe, load_recipe
from ctvlp.training.settings import read_settings
from ctvlp.training.studies import check_statements, findings_to_train, training_studies
from ctvlp.training.trainer import StudyTrainer, training_arguments

logger = logging.getLogger(__name__)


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
    folder.require_unfinished()
    if start is not None:
        load_config(start)
    args = training_arguments(recipe.training, folder.checkpoints)
    studies = training_studies(data, recipe.data, args.seed)
    identity = _identity(recipe, studies["train"], start)
    checkpoint = folder.last_checkpoint(identity)

    set_seed(args.seed)
    findings = findings_to_train(studies, recipe.data)
    if start is None:
        model, processor = build_new(replace(recipe, towers=recipe.towers | (local_towers or {})), findings)
    else:
        model, processor = build_continued(recipe, findings, start)
    if checkpoint:
        logger.info("Resuming from %s.", checkpoint.name)
        model.config.trained_on = load_config(checkpoint).trained_on
    if model.config.statement_weight:
        check_statements(studies["train"], processor)
    collator = StudyCollator(processor, skip_bad_scans=recipe.data.skip_bad_scans)
    skip_option, skipped = None if recipe.data.skip_bad_scans else "--set data.skip_bad_scans=true", 0
    with args.main_process_first(desc="reading the data"):
        for split, rows in list(studies.items()):
            with stages(f"Reading {split} scans") as progress:
                failures = find_bad_scans(rows, collator.cache, processor.organs, progress)
                studies[split] = processor.prepare(
                    without_failures(rows, failures, skip_option), model.config, progress
                )
                skipped += len(failures)

    with stages("Training") as progress:
        trainer = StudyTrainer(
            model,
            args,
            train_dataset=studies["train"],
            eval_dataset=studies.get("validation") or None,
            data_collator=collator,
            processing_class=processor,
            text_learning_rate=recipe.training.get("text_learning_rate"),
            sampler=_sampler(recipe, studies["train"], processor, args.seed),
            progress=progress,
        )
        if args.should_save:
            folder.claim(identity)
        result = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    metrics = trainer.evaluate() if trainer.eval_dataset else {}
    folder.finish(trainer, _as_trained(recipe, processor, start).to_yaml())
    return {
        "model": str(out),
        "steps": result.global_step,
        "train_loss": result.training_loss,
        "eval_loss": metrics.get("eval_loss"),
        "skipped_scans": skipped + len(trainer.skipped),
    }


def _sampler(recipe: Recipe, rows: Dataset, processor: ContrastiveProcessor, seed: int) -> SharedFindingSampler | None:
    if recipe.data.sampler == "random":
        return None
    labelled = rows.select_columns(["report", *finding_names(rows)]).to_list()
    return SharedFindingSampler([processor.positive_findings(row) for row in labelled], seed=seed)


def _identity(recipe: Recipe, rows: Dataset, start: StrPath | None) -> str:
    digest = hashlib.sha256(f"{recipe.to_yaml()}\0{start}".encode())
    for column in ("volume", "report"):
        digest.update("\0".join(rows[column][:]).encode())
    return digest.hexdigest()


def _as_trained(recipe: Recipe, processor: ContrastiveProcessor, start: StrPath | None) -> Recipe:
    """The recipe to leave in the folder. A continued run's sizes are its checkpoint's, whatever the preset says."""
    recipe = replace(recipe, data=replace(recipe.data, findings=list(processor.settings.findings)))
    if start is None:
        return recipe
    grid = processor.feature_extractor.to_dict()
    own_processor = {name: grid[name] for name in GRID_TYPES} | recipe.own.get("processor", {})
    return replace(recipe, towers={}, model=recipe.own.get("model", {}), processor=own_processor)
