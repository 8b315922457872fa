"""The steps of a run, which `train` calls in the order that they stand here."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import Dataset, DatasetDict
from torch.utils.data import Sampler
from transformers import TrainingArguments

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress, Stages, unwatched
from ctvlp.data import VolumeCache, fill_cache, other_label_names
from ctvlp.data.cache.preparation import find_bad_scans, without_failures
from ctvlp.data.cache.workers import Failure
from ctvlp.data.dataset.collator import StudyCollator
from ctvlp.errors import ManifestError, RecipeError, warn
from ctvlp.evaluation.seen_patients import record_patients
from ctvlp.hub.cards import new_card
from ctvlp.hub.repos import CARD_FILE
from ctvlp.hub.results import validation_results
from ctvlp.hub.terms import base_sources, data_sources
from ctvlp.inference import load_config, load_model, load_processor
from ctvlp.inference.task import task_of
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.reports.vocabulary import as_vocabulary
from ctvlp.training.assembly import continued_grid
from ctvlp.training.loop.arguments import StudyArguments
from ctvlp.training.loop.resources import study_bytes
from ctvlp.training.loop.trainer import StudyTrainer
from ctvlp.training.recipes import PAPER_PRESETS, RECIPE_FILE, Recipe, Settings
from ctvlp.training.studies import all_studies, share_of_patients, with_reports
from ctvlp.volumes import CTVolumeProcessor
from ctvlp.volumes.processor import SETTING_TYPES

logger = logging.getLogger(__name__)


class TrainingJob:
    """`build` sets `model` and `processor`. `local_towers` are folders that hold copies of the recipe's towers."""

    columns: ClassVar[tuple[str, ...]] = ("volume", "report")
    trainer_class: ClassVar[type[StudyTrainer]] = StudyTrainer
    fitted_settings: ClassVar[tuple[str, ...]] = ()
    """The model's settings that are fitted after training, so that a recipe may not give them."""

    model: Any
    processor: Any
    checkpoint: Path | None = None
    """The checkpoint that the run resumes from, if it does."""
    stored_run = False
    """Whether the run began in format 1 or 2, and so keeps their rules for splits and finding columns."""

    def __init__(self, recipe: Recipe, start: StrPath | None, stages: Stages, local_towers: dict[str, str]) -> None:
        self.recipe, self.start, self.stages = recipe, start, stages
        self.towers = recipe.towers | local_towers
        self.manifests: Sequence[StrPath] = ()
        self.skipped = 0
        self.results: Settings = {}  # added to what `train` returns
        if start is not None:
            load_config(start, ContrastiveModel)

    def studies(self, manifests: Sequence[StrPath], seed: int) -> DatasetDict:
        """The `usable` train and validation rows. The test split is never touched."""
        for name in filter(self.recipe.model.get, self.fitted_settings):
            remedy = "Leave it out. To change it afterwards, edit the trained model's config.json."
            raise RecipeError("is fitted on the validation split", remedy, source=f"model.{name}")
        self.manifests, settings = manifests, self.recipe.data
        pretrained = {} if self.start is None else vars(load_processor(self.start).settings)
        called = [*pretrained.get("findings", ()), *self.named_labels()]
        vocabulary = as_vocabulary(self.recipe.processor.get("vocabulary") or pretrained.get("vocabulary"))
        rules: Settings = {"called": called, "vocabulary": vocabulary, "stored_run": self.stored_run}
        splits = all_studies(manifests, settings, self.columns, **rules)
        if others := other_label_names(splits):
            warn(
                f"These columns of 1s and 0s are not known findings, and are left out: {', '.join(others)}. "
                "To train on one, name it in data.findings, along with the other findings that you want."
            )
        chosen = DatasetDict()
        for name in ("train", "validation"):
            if name in splits and len(rows := self.usable(splits[name], name)):
                chosen[name] = rows
        if len(chosen.get("train", ())) < 2:
            raise self.manifest_error(
                "has too little to train on", "Give at least two complete rows the split `train`."
            )
        if settings.fraction < 1:
            chosen["train"] = share_of_patients(chosen["train"], settings.fraction, seed)
        counts = len(chosen["train"]), len(chosen.get("validation", ()))
        logger.info("Training on %d scans, with %d for validation.", *counts)
        return chosen

    def manifest_error(self, cause: str, remedy: str) -> ManifestError:
        return ManifestError(cause, remedy, source=", ".join(map(str, self.manifests)))

    def named_labels(self) -> Sequence[str]:
        """The columns that the recipe names as findings, other than in `data.findings`."""
        return ()

    def usable(self, rows: Dataset, split: str) -> Dataset:
        """The rows of a split that have what this job learns from."""
        return with_reports(rows, split)

    def check_preset(self, args: StudyArguments, studies: DatasetDict) -> None:
        """Refuse a new run that lacks what its preset needs, such as a GPU."""
        if self.recipe.preset in PAPER_PRESETS and args.device.type == "cpu" and not args.cpu_requested:
            cause = f"the {self.recipe.preset} preset is sized for a GPU, and torch {torch.__version__} finds none"
            remedy = (
                "Check the driver, and that torch is a build for your GPU. On a CPU, use --preset small or nodules, "
                "or ask for it with --set training.use_cpu=true."
            )
            raise RecipeError(cause, remedy)

    def build(self, studies: DatasetDict) -> None:
        raise NotImplementedError

    def collator(self) -> Any:
        """The collator for `training_batches` and `validation_batches`."""
        return StudyCollator(self.processor, skip_bad_scans=self.recipe.data.skip_bad_scans, packed=True)

    def sampler(self, rows: Dataset, seed: int) -> Sampler[int] | None:
        """The order of the training rows, unless it is simply random."""
        return None

    def prepare(self, studies: DatasetDict) -> DatasetDict:
        """Refuse or drop the scans that cannot be read, and add what is computed once. No process may wait here."""
        prepared = DatasetDict()
        for split, rows in studies.items():
            with self.stages(f"Reading {split} scans") as progress:
                readable = self._readable(rows, self.reads_ahead(split), progress)
                prepared[split] = self.processor.prepare(readable, self.model.config, progress)
        return prepared

    def checked(self, studies: DatasetDict) -> DatasetDict:
        """As `prepare`, for a dry run: it computes nothing, and decodes no large split. No process may wait here."""
        with self.stages("Checking scans") as progress:
            return DatasetDict({split: self._readable(rows, False, progress) for split, rows in studies.items()})

    def cache_bytes(self, studies: DatasetDict) -> int:
        """What the scans and organ masks take in the cache."""
        return study_bytes(self.processor) * sum(map(len, studies.values()))

    def reads_ahead(self, split: str) -> bool:
        """Whether even a large split is decoded before the first step, so that it cannot fail after the last."""
        return split == "validation"

    def _readable(self, rows: Dataset, reads_all: bool, progress: Progress) -> Dataset:
        cache, organs = VolumeCache(self.processor.feature_extractor), self.processor.organs
        if reads_all:
            return self.without(rows, fill_cache(rows, cache, organs=organs, progress=progress).failures)
        return self.without(rows, find_bad_scans(rows, cache, organs, progress, not self.recipe.data.skip_bad_scans))

    def without(self, rows: Dataset, failures: Sequence[Failure]) -> Dataset:
        """Drop and count the rows that cannot be read, or refuse them unless the recipe skips such rows."""
        skip_option = None if self.recipe.data.skip_bad_scans else "--set data.skip_bad_scans=true"
        readable = without_failures(rows, failures, skip_option)
        self.skipped += len(failures)
        return readable

    def begin(self, args: TrainingArguments, studies: DatasetDict) -> None:
        """A hook before the first step. A resumed run has not loaded its checkpoint yet. Every process calls this."""

    def trainer(self, args: TrainingArguments, studies: DatasetDict, progress: Progress, **more: Any) -> StudyTrainer:
        options = {
            "train_dataset": studies["train"],
            "eval_dataset": studies.get("validation") or None,
            "data_collator": self.collator(),
            "processing_class": self.processor,
            "text_learning_rate": self.recipe.training.get("text_learning_rate"),
            "sampler": self.sampler(studies["train"], args.seed),
            "progress": progress,
        }
        return self.trainer_class(self.model, args, **options | more)

    def finish(self, trainer: StudyTrainer, studies: DatasetDict) -> None:
        """A hook between the last step and saving, for fitting thresholds and the like. Every process calls this."""

    def save_all_but_weights(self, folder: Path, studies: DatasetDict) -> None:
        """Write all of the finished folder but its weights, so that a failure shows before the first step."""
        self.model.config.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        self.write_records(folder, studies, {})

    def write_records(self, folder: Path, studies: DatasetDict, metrics: Settings, notice: str = "") -> None:
        """Write the recipe, the record of patients and the card beside the saved model. `notice` opens the card."""
        recipe = self.as_trained()
        (folder / RECIPE_FILE).write_text(recipe.to_yaml(), encoding="utf-8")
        record_patients(folder, studies["train"], self.start)
        config, data = load_config(folder), data_sources(self.manifests)
        sources = data + base_sources(asdict(recipe), self.start, self.towers)
        results = validation_results(metrics, task_of(config), data)
        card = new_card(config, load_processor(folder), sources, asdict(recipe), studies, results, notice)
        (folder / CARD_FILE).write_text(str(card), encoding="utf-8")

    def as_trained(self) -> Recipe:
        """The recipe to leave in the folder."""
        return self.recipe


class HeadJob(TrainingJob):
    """Trains a head on the method's checkpoint `start`. A subclass supplies `build`, and often `usable`.

    Args:
        recipe: The resolved recipe.
        start: The pretrained model's folder or repo id.
        stages: Opens a progress callback for each stage.
        local_towers: Folders that hold copies of the recipe's towers.

    Example:
        >>> class AgeJob(HeadJob):
        ...     def build(self, studies):
        ...         model, processor = self.pretrained()
        ...         self.model = AgeModel.on_encoder(model, **self.recipe.model)
        ...         self.processor = AgeProcessor(self.grid(processor), **self.processor_settings())
    """

    def __init__(self, recipe: Recipe, start: StrPath | None, stages: Stages, local_towers: dict[str, str]) -> None:
        if start is None:
            remedy = "Add --from MODEL, such as the --out folder of `ctvlp train t3d`."
            raise RecipeError(f"a {recipe.classes.config.recipe} is built on a pretrained model", remedy)
        super().__init__(recipe, start, stages, local_towers)

    def pretrained(self) -> tuple[ContrastiveModel, ContrastiveProcessor]:
        assert self.start is not None
        return load_model(self.start, dtype="float32"), load_processor(self.start)

    def grid(self, pretrained: ContrastiveProcessor) -> CTVolumeProcessor:
        """The pretrained model's grid, but for what the recipe sets."""
        return continued_grid(pretrained, self.recipe.processor)

    def processor_settings(self) -> Settings:
        return {name: value for name, value in self.recipe.processor.items() if name not in SETTING_TYPES}


def job_for(
    recipe: Recipe, start: StrPath | None, stages: Stages = unwatched, local_towers: dict[str, str] | None = None
) -> TrainingJob:
    return task_of(recipe.classes.config).load("job")(recipe, start, stages, local_towers or {})
