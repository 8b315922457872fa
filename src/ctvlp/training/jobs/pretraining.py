"""Pretraining a method on scans and reports, from its towers or from its own checkpoint."""

from dataclasses import replace
from typing import Any

from datasets import Dataset, DatasetDict
from transformers import TrainingArguments

from ctvlp.data import finding_names
from ctvlp.data.sampler import SharedFindingSampler
from ctvlp.evaluation.monitoring import watch_zero_shot
from ctvlp.progress import Progress
from ctvlp.training.assembly import build_continued, build_new
from ctvlp.training.jobs.base import Job
from ctvlp.training.recipes import GRID_TYPES, Recipe
from ctvlp.training.studies import check_statements, findings_to_train
from ctvlp.training.trainer import StudyTrainer


class Pretraining(Job):
    def build(self, studies: DatasetDict) -> None:
        findings = findings_to_train(studies, self.recipe.data)
        if self.start is None:
            self.model, self.processor = build_new(replace(self.recipe, towers=self.towers), findings)
        else:
            self.model, self.processor = build_continued(self.recipe, findings, self.start)
        if self.model.config.statement_weight:
            check_statements(studies["train"], self.processor)

    def trainer(self, args: TrainingArguments, studies: DatasetDict, progress: Progress, **more: Any) -> StudyTrainer:
        trainer = super().trainer(args, studies, progress, sampler=self._sampler(studies["train"], args.seed), **more)
        watch_zero_shot(trainer)
        return trainer

    def as_trained(self) -> Recipe:
        """A continued run's sizes are its checkpoint's, whatever the preset says."""
        recipe = replace(self.recipe, data=replace(self.recipe.data, findings=list(self.processor.settings.findings)))
        if self.start is None:
            return recipe
        grid = self.processor.feature_extractor.to_dict()
        own_processor = {name: grid[name] for name in GRID_TYPES} | recipe.own.get("processor", {})
        return replace(recipe, towers={}, model=recipe.own.get("model", {}), processor=own_processor)

    def _sampler(self, rows: Dataset, seed: int) -> SharedFindingSampler | None:
        if self.recipe.data.sampler == "random":
            return None
        labelled = rows.select_columns(["report", *finding_names(rows)]).to_list()
        return SharedFindingSampler([self.processor.positive_findings(row) for row in labelled], seed=seed)
