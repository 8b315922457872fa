"""Pretraining a method on scans and reports, from its towers or from a checkpoint."""

import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict
from torch import Tensor, nn
from transformers import TrainingArguments

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data import finding_names
from ctvlp.data.cache.workers import file_rows
from ctvlp.data.dataset.rows import has_organ_mask
from ctvlp.errors import InputWarning, RecipeError, warn
from ctvlp.evaluation.monitoring import ZERO_SHOT_AUROC, watch_zero_shot
from ctvlp.inference import Embedder, load_config
from ctvlp.models import ContrastiveModel
from ctvlp.models.base.adapters import hold_statistics
from ctvlp.reports.concepts import Concepts
from ctvlp.tasks.pretraining.comparison import Comparison, describe
from ctvlp.tasks.pretraining.thresholds import fit_thresholds
from ctvlp.training.assembly import build_continued, build_new, build_resumed, plan_model
from ctvlp.training.job import TrainingJob
from ctvlp.training.loop.arguments import StudyArguments, global_batch_size
from ctvlp.training.loop.loader import SharedFindingSampler
from ctvlp.training.loop.trainer import StudyTrainer
from ctvlp.training.recipes import ADAPT_PRESET, PAPER_PRESETS, Recipe, Settings
from ctvlp.training.studies import findings_to_train
from ctvlp.volumes.processor import SETTING_TYPES

logger = logging.getLogger(__name__)

COMPARISON_FILE = "adaptation.json"


class PretrainingJob(TrainingJob):
    fitted_settings = ("thresholds",)

    @property
    def compares(self) -> bool:
        return self.recipe.training.get("compare_with_start", False)

    def studies(self, manifests: Sequence[StrPath], seed: int) -> DatasetDict:
        if self.start is not None:
            load_config(self.start).require_shared_space("be trained further")
        elif self.compares or self.recipe.preset == ADAPT_PRESET:
            remedy = "Add --from MODEL, such as the folder that `ctvlp convert colipri` writes."
            raise RecipeError("there is no model to adapt", remedy)
        studies = super().studies(manifests, seed)
        if self.compares and "validation" not in studies:
            remedy = "Give some patients the split `validation`, or add --set training.compare_with_start=false."
            cause = "has no validation rows, which are needed to measure whether adapting helped"
            raise self.manifest_error(cause, remedy)
        return studies

    def check_preset(self, args: StudyArguments, studies: DatasetDict) -> None:
        config, _ = plan_model(self.recipe, findings_to_train(studies, self.recipe.data), self.start)
        if config.organ_terms and (masked := sum(map(has_organ_mask, file_rows(studies["train"])))) < 2:
            cause = f"the organ losses compare studies with organ masks, and {masked} training rows have one"
            remedy = (
                "Add an `organ_mask` column, such as TotalSegmentator's output. To train without organs, add "
                "--set model.organ_weight=0 --set model.organ_burden_weight=0."
            )
            if self.recipe.preset in PAPER_PRESETS:
                raise self.manifest_error(cause, remedy)
            warn(f"This run aligns no organs: {cause}. {remedy}")
        super().check_preset(args, studies)

    def build(self, studies: DatasetDict) -> None:
        findings = findings_to_train(studies, self.recipe.data)
        if self.checkpoint:
            self.model, self.processor = build_resumed(self.recipe, self.checkpoint, self.start)
        elif self.start is None:
            self.model, self.processor = build_new(replace(self.recipe, towers=self.towers), findings)
        else:
            self.model, self.processor = build_continued(self.recipe, findings, self.start)
        if not (self.checkpoint and self.processor.concepts.patients):
            if self.checkpoint:  # format 1 kept no record of its reports
                self.processor.concepts = Concepts(is_complete=self.start is None)
            with self.stages("Mining reports") as progress:
                self.processor.read_corpus(studies["train"], progress)
        if self.recipe.saved_with_whole_reports and self.processor.settings.whole_report:
            warn(
                "This recipe was saved by a run that trained on whole reports, identifiers included, and repeats it. "
                "To train on findings and impression alone, add --set processor.whole_report=false."
            )
        if self.recipe.processor.get("labeller") and all(term.name != "statement" for term in self.model.loss_terms):
            warn("processor.labeller teaches nothing without model.statement_weight, and only labels validation.")
        self.model.check_data(studies["train"], self.processor)
        training = self.recipe.training
        freeze(self.model, training.get("freeze_early_layers", 0), training.get("freeze_batch_norm", False))

    def begin(self, args: TrainingArguments, studies: DatasetDict) -> None:
        if self.compares:
            self.comparison = Comparison.of(self.model, self.processor, studies["validation"], args.seed)
            embedder = Embedder(self.model.to(args.device), self.processor)
            self.before = self.comparison.measure(embedder, self._embed(studies["validation"]))
            logger.info("Before adapting: %s.", describe(self.before))

    def finish(self, trainer: StudyTrainer, studies: DatasetDict) -> None:
        if "validation" not in studies:
            logger.info("There is no validation split, so the model gets no thresholds, and gives only scores.")
            return
        scans = self._embed(studies["validation"])
        self.results["thresholds"] = fit_thresholds(self.model, self.processor, studies["validation"], scans)
        if self.compares:
            after = self.comparison.measure(Embedder(self.model, self.processor), scans)
            self.results["adaptation"] = self.comparison.judge(self.before, after, trainer.args.load_best_model_at_end)

    def _embed(self, rows: Dataset) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=InputWarning):  # about using the model, not training it
            return Embedder(self.model, self.processor).rows(rows, self.stages)

    def write_records(self, folder: Path, studies: DatasetDict, metrics: Settings, notice: str = "") -> None:
        if judged := self.results.get("adaptation"):
            (folder / COMPARISON_FILE).write_text(json.dumps(judged, indent=2), encoding="utf-8")
            notice = " ".join(["This model was adapted from an earlier one.", *judged["summary"]])
            if figures := judged["metrics"].get(ZERO_SHOT_AUROC):  # Trainer's figure is in training's precision
                metrics = metrics | {f"eval_{ZERO_SHOT_AUROC}": figures["after"]}
        super().write_records(folder, studies, metrics, notice)

    def trainer(self, args: TrainingArguments, studies: DatasetDict, progress: Progress, **more: Any) -> StudyTrainer:
        self._check_negatives(args, studies)
        trainer = super().trainer(args, studies, progress, **more)
        watch_zero_shot(trainer)
        if self.compares and trainer.compute_metrics and self.comparison.truth:
            trainer.compute_metrics.truth = self.comparison.truth  # or the two would average different findings
        return trainer

    def as_trained(self) -> Recipe:
        """A continued run's sizes are its checkpoint's, whatever the preset says."""
        recipe = replace(self.recipe, data=replace(self.recipe.data, findings=list(self.processor.settings.findings)))
        whole = {"whole_report": True} if self.processor.settings.whole_report else {}
        if self.start is None:
            return replace(recipe, processor=recipe.processor | whole)
        grid, by_user = self.processor.feature_extractor.to_dict(), recipe.user_settings
        processor = {name: grid[name] for name in SETTING_TYPES if name in grid} | by_user.get("processor", {})
        return replace(recipe, towers={}, model=by_user.get("model", {}), processor=processor | whole)

    def _check_negatives(self, args: TrainingArguments, studies: DatasetDict) -> None:
        """A contrastive loss needs other studies in its batch, with other reports."""
        if min(global_batch_size(args), len(studies["train"])) // args.gradient_accumulation_steps == 1:
            cause = "a contrastive batch of one study has no negatives, so its loss teaches nothing"
            remedy = "Raise training.global_batch_size, and save memory with model.micro_batch_size, not accumulation."
            if not self.model.loss_terms:
                raise RecipeError(cause, remedy)
            warn(f"Only the added loss terms will train the model: {cause}. {remedy}")
        elif len(set(map(self.processor.report_text, studies["train"]["report"][:]))) == 1:
            warn("Every training row has the same report, so the contrastive loss has no negatives.")
        if "validation" in studies and min(len(studies["validation"]), args.eval_batch_size * args.world_size) == 1:
            warn("Validation has a batch of one study and so no negatives: eval_loss says nothing of retrieval.")

    def sampler(self, rows: Dataset, seed: int) -> SharedFindingSampler | None:
        if self.recipe.data.sampler == "random":
            return None
        labelled = rows.select_columns(["report", *finding_names(rows)]).to_list()
        return SharedFindingSampler([self.processor.positive_findings(row) for row in labelled], seed=seed)


def freeze(model: ContrastiveModel, early_layers: float, batch_norm: bool) -> None:
    """Freeze the first layers of both towers. A frozen BatchNorm also keeps its running statistics, and uses them.

    Args:
        model: Any method's model. It is changed in place, but not its config, so it is saved as an ordinary model.
        early_layers: The share of each tower's layers to freeze, counting those with weights from the input on.
        batch_norm: Also freeze every BatchNorm.
    """
    norms = [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]
    frozen: list[nn.Module] = list(norms) if batch_norm else []
    for tower in (model.vision_model, model.text_model):
        layers = [layer for layer in tower.modules() if list(layer.parameters(recurse=False))]
        frozen += layers[: round(early_layers * len(layers))]
    for layer in frozen:
        for weight in layer.parameters(recurse=False):
            weight.requires_grad_(False)
    for norm in set(norms).intersection(frozen):
        norm.register_forward_pre_hook(hold_statistics)
