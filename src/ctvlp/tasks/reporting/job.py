"""Training a reporter. Its two stages are one run, so that it resumes and shards like any other."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments, get_scheduler

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.manifest.concepts import named_patients
from ctvlp.errors import ManifestError, RecipeError, warn
from ctvlp.inference import load_config, load_processor
from ctvlp.models.keywords import only
from ctvlp.models.pretrained import as_repo_id
from ctvlp.tasks.reporting.findings.fitting import fit_findings
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.processing_reporter import CTReporterProcessor
from ctvlp.tasks.reporting.questions.table import pairs_of, with_questions
from ctvlp.training.job import HeadJob
from ctvlp.training.loop import zero
from ctvlp.training.loop.steps import place_weights
from ctvlp.training.loop.trainer import StudyTrainer
from ctvlp.training.recipes import Recipe
from ctvlp.training.studies import findings_to_train

logger = logging.getLogger(__name__)

_SET_BY_TRAINING = {"findings", "threshold", "skill", "lists_unassessed", "shared_tokens_only"}


class TwoStageTrainer(StudyTrainer):
    """Stage 1 trains the projector at `learning_rate`, while every other rate is exactly 0.

    Stage 2 trains all that is not frozen at `text_learning_rate`, with the projector at most at `learning_rate`.
    Each stage has a separate warm-up and decay.
    """

    gathers_weights = False  # validation is only a loss, and the whole language model may not fit

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self.model.register_load_state_dict_post_hook(self._allow_missing_frozen):
            return super().train(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under LoRA a checkpoint leaves out the language model's base weights, which a resumed run has loaded."""
        is_checkpoint = _internal_call and Path(output_dir or "").name.startswith("checkpoint-")
        self.model.saves_checkpoint = is_checkpoint and bool(self.model.config.lora_rank)
        if self.model.saves_checkpoint and self.is_deepspeed_enabled:  # DeepSpeed writes its checkpoint next
            engine = self.model_wrapped
            engine.save_checkpoint = partial(type(engine).save_checkpoint, engine, exclude_frozen_parameters=True)
        try:
            super().save_model(output_dir, _internal_call)
        finally:
            self.model.saves_checkpoint = False

    def _allow_missing_frozen(self, model: torch.nn.Module, result: Any) -> None:
        if self.is_deepspeed_enabled:
            frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
            result.missing_keys[:] = [name for name in result.missing_keys if name not in frozen]

    def group_of(self, name: str) -> dict[str, Any]:
        return {"stage": self.model.stage_of(name)}

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if getattr(self, "lr_scheduler", None) is None:
            optimizer, config = optimizer or self.optimizer, self.model.config
            switch = round(num_training_steps * (1 if config.freeze_language_model else config.projector_share))
            rest, rate = num_training_steps - switch, self.args.learning_rate
            logger.info("Stage 1 has %d steps, and stage 2 has %d.", switch, rest)
            text_rate = rate if self.text_learning_rate is None else self.text_learning_rate
            first = {1: self._schedule(switch, rate), 2: self._schedule(switch, 0.0)}
            second = {1: self._schedule(rest, min(rate, text_rate)), 2: self._schedule(rest, text_rate)}

            def factor(stage: int, step: int) -> float:
                return first[stage](step) if step < switch else second[stage](step - switch)

            self.use_scheduler(LambdaLR(optimizer, [partial(factor, g["stage"]) for g in optimizer.param_groups]))
        return self.lr_scheduler

    def _schedule(self, steps: int, rate: float) -> Callable[[int], float]:
        """The rate at each step of a stage, as a multiple of `learning_rate`."""
        args = self.args
        if not args.learning_rate > 0:
            raise RecipeError(f"cannot be {args.learning_rate}", "Give more than 0.", source="training.learning_rate")
        if not steps or not rate:
            return lambda _step: 0.0
        dummy = torch.optim.SGD([torch.zeros(())], lr=rate)
        warmup = args.get_warmup_steps(steps)
        curve = get_scheduler(args.lr_scheduler_type, dummy, warmup, steps, args.lr_scheduler_kwargs)
        if not isinstance(curve, LambdaLR):
            remedy = "Use one that depends only on the step, such as cosine or linear."
            raise RecipeError("cannot be split into two stages", remedy, source="training.lr_scheduler_type")
        return lambda step: curve.lr_lambdas[0](step) * rate / args.learning_rate


class ReporterJob(HeadJob):
    trainer_class = TwoStageTrainer

    def studies(self, manifests: Sequence[StrPath], seed: int) -> DatasetDict:
        given = [f"model.{name}" for name in self.recipe.model if name in _SET_BY_TRAINING]
        given += [f"processor.{name}" for name in self.recipe.processor if name in ("questions", "sealed_questions")]
        if given:
            remedy = "Leave it out. Name the findings in data.findings, and questions in processor.question_table."
            raise RecipeError("is set by training", remedy, source=given[0])
        try:
            studies = super().studies(manifests, seed)
        except ManifestError as error:
            if "'report'" not in str(error):
                raise
            remedy = (
                "To join reports to scans: ctvlp import folder ROOT --reports REPORTS --out manifest.csv. With labels "
                f"alone: ctvlp train classifier --from {shlex.quote(str(self.start))} --data manifest.csv --out DIR"
            )
            raise ManifestError(str(error), remedy) from error
        if table := self.recipe.processor.get("question_table"):
            studies["train"] = with_questions(studies["train"], table, manifests)
        return studies

    def build(self, studies: DatasetDict) -> None:
        if not (source := self.towers.get("text")):
            raise RecipeError("names no language model", "Set it to a repo id or a folder.", source="towers.text")
        encoder, pretrained = self.pretrained()
        pretrained.feature_extractor = self.grid(pretrained)
        # The recipe's name for the language model is saved, even if this run reads a local copy.
        settings = {"language_model_id": as_repo_id(self.recipe.towers.get("text") or "")} | self.recipe.model
        options = only(settings, CTReporterProcessor.shared_with_config) | self.processor_settings()
        options.setdefault("findings", findings_to_train(studies, self.recipe.data) or pretrained.settings.findings)
        if self.checkpoint:  # an earlier ctvlp may have begun the run, with other targets and tokens
            options["descriptive_targets"] = load_processor(self.checkpoint).settings.descriptive_targets
            settings["shared_tokens_only"] = load_config(self.checkpoint).shared_tokens_only
        self.processor = CTReporterProcessor.from_encoder(pretrained, source, **options)
        if settings.get("findings_first"):
            settings["findings"] = list(options["findings"])
        keep_rare_words = not settings.get("shared_tokens_only", True)
        tokens = self._output_tokens(studies["train"], keep_rare_words) if settings.get("limit_vocabulary") else None
        # As stored, the weights are mapped from their files, so that the processes of a node share one copy.
        self.model = CTReporterModel.from_encoder(encoder, source, tokens, language_dtype="auto", **settings)
        self.model.generation_config.max_new_tokens = self.processor.settings.max_report_tokens
        self._check_context_length()
        if self.model.config.own_scan_weight:
            warn("model.own_scan_weight has no effect any more: its loss did not improve the reports.")

    def _output_tokens(self, rows: Dataset, keep_rare_words: bool) -> set[int]:
        patients = named_patients(rows.select_columns(["report", "patient", "volume"])[:])
        pairs = [(answer, patient) for row, patient in zip(rows, patients, strict=True) for _, answer in pairs_of(row)]
        answers, patients = [answer for answer, _ in pairs], [*patients, *(patient for _, patient in pairs)]
        return self.processor.tokens_in(rows["report"][:], answers, patients, keep_rare_words=keep_rare_words)

    def reads_ahead(self, split: str) -> bool:
        """Fitting the findings encodes every scan, so they are decoded in parallel first."""
        return self.model.config.findings_first or super().reads_ahead(split)

    def begin(self, args: TrainingArguments, studies: DatasetDict) -> None:
        """A frozen tower's findings are fitted now, so that every checkpoint can write reports."""
        if self.model.config.findings_first and self.model.config.freeze_vision:
            self.model.encoder.to(args.device)
            fit_findings(self.model, self.processor, studies["train"], studies.get("validation"), self.stages)

    def trainer(self, args: TrainingArguments, studies: DatasetDict, progress: Progress, **more: Any) -> StudyTrainer:
        place_weights(self.model, args, may_be_rounded=self.model.language_model)
        return super().trainer(args, studies, progress, **more)

    def finish(self, trainer: StudyTrainer, studies: DatasetDict) -> None:
        if self.model.config.findings_first and not self.model.config.freeze_vision:
            with zero.gathered(trainer.model_wrapped, keep_changes=False, part=self.model.encoder):
                fit_findings(self.model, self.processor, studies["train"], studies.get("validation"), self.stages)
        self.model.merge_on_save = not self.model.config.adapter_only

    def as_trained(self) -> Recipe:
        """The recipe names the language model by its repo id, never by a local folder."""
        return replace(self.recipe, towers={"text": self.model.config.language_model_id})

    def _check_context_length(self) -> None:
        prompt = self.processor.prompts(1)["input_ids"].shape[1]
        report = self.processor.settings.max_report_tokens
        limit = getattr(self.model.config.text_config, "max_position_embeddings", None)
        if limit and 0 < limit < prompt + report:
            cause = f"reads {limit} tokens, and the prompt with its scan takes {prompt} and a report up to {report}"
            raise RecipeError(cause, "Lower processor.max_report_tokens or model.token_grid.", source="towers.text")
