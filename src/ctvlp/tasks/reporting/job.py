"""Training a reporter."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from datasets import DatasetDict
from transformers import TrainingArguments

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.errors import ManifestError, RecipeError
from ctvlp.models.backbones.text import load_tokenizer
from ctvlp.models.base.repo_ids import as_repo_id
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.processing_reporter import CTReporterProcessor
from ctvlp.tasks.reporting.two_stages import TwoStageTrainer
from ctvlp.training.job import HeadJob
from ctvlp.training.loop.placement import place_weights
from ctvlp.training.loop.trainer import StudyTrainer
from ctvlp.training.recipes import Recipe
from ctvlp.training.studies import findings_to_train


class ReporterJob(HeadJob):
    trainer_class = TwoStageTrainer

    def studies(self, manifests: Sequence[StrPath], seed: int) -> DatasetDict:
        try:
            return super().studies(manifests, seed)
        except ManifestError as error:
            if "'report'" not in str(error):
                raise
            remedy = (
                "To join reports to scans: ctvlp import folder ROOT --reports REPORTS --out manifest.csv. With labels "
                f"alone: ctvlp train classifier --from {shlex.quote(str(self.start))} --data manifest.csv --out DIR"
            )
            raise ManifestError(str(error), remedy) from error

    def build(self, studies: DatasetDict) -> None:
        if not (source := self.towers.get("text")):
            raise RecipeError("names no language model", "Set it to a repo id or a folder.", source="towers.text")
        encoder, pretrained = self.pretrained()
        # The recipe's name for the language model is saved, even if this run reads a local copy.
        settings = {"language_model_id": as_repo_id(self.recipe.towers.get("text") or "")} | self.recipe.model
        shared = {name: settings[name] for name in CTReporterProcessor.shared_with_config if name in settings}
        findings = findings_to_train(studies, self.recipe.data) or pretrained.settings.findings
        self.processor = CTReporterProcessor(
            self.grid(pretrained), load_tokenizer(source), findings=findings, **shared, **self.processor_settings()
        )
        tokens = self.processor.tokens_in(studies["train"]["report"][:]) if settings.get("limit_vocabulary") else None
        # As stored, the weights are mapped from their files, so that the processes of a node share one copy.
        self.model = CTReporterModel.from_encoder(encoder, source, tokens, language_dtype="auto", **settings)
        self.model.generation_config.max_new_tokens = self.processor.settings.max_report_tokens
        self._require_room()

    def trainer(self, args: TrainingArguments, studies: DatasetDict, progress: Progress, **more: Any) -> StudyTrainer:
        place_weights(self.model, args, may_be_rounded=self.model.language_model)
        return super().trainer(args, studies, progress, **more)

    def finish(self, trainer: StudyTrainer, studies: DatasetDict) -> None:
        self.model.merge_on_save = not self.model.config.adapter_only

    def as_trained(self) -> Recipe:
        """A language model's folder is left out, as it says nothing on another machine."""
        return replace(self.recipe, towers={"text": self.model.config.language_model_id})

    def _require_room(self) -> None:
        prompt = self.processor.prompts(1)["input_ids"].shape[1]
        report = self.processor.settings.max_report_tokens
        limit = getattr(self.model.config.text_config, "max_position_embeddings", None)
        if limit and 0 < limit < prompt + report:
            cause = f"reads {limit} tokens, and the prompt with its scan takes {prompt} and a report up to {report}"
            raise RecipeError(cause, "Lower processor.max_report_tokens or model.token_grid.", source="towers.text")
