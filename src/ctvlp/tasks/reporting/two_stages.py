"""A reporter's two stages in one run, so that it resumes and shards like any other."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_scheduler

from ctvlp.errors import RecipeError
from ctvlp.training.loop.trainer import StudyTrainer

logger = logging.getLogger(__name__)


class TwoStageTrainer(StudyTrainer):
    """Stage 1 trains the projector at `learning_rate`, while every other rate is exactly 0.

    Stage 2 trains all that is not frozen at `text_learning_rate`, but the projector no faster than before. Each stage
    has its own warm-up and decay.
    """

    gathers_weights = False  # validation is only a loss, and the whole language model may not fit

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self.model.register_load_state_dict_post_hook(self._allow_missing_frozen):
            return super().train(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under LoRA a checkpoint leaves out the language model's own weights, which a resumed run has loaded."""
        is_checkpoint = _internal_call and Path(output_dir or "").name.startswith("checkpoint-")
        self.model.saves_checkpoint = is_checkpoint and bool(self.model.config.lora_rank)
        if self.model.saves_checkpoint and self.is_deepspeed_enabled:  # which writes a checkpoint of its own next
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
            logger.info("Stage 1 has %d steps, and stage 2 has %d.", switch, num_training_steps - switch)
            rate = self.args.learning_rate if self.text_learning_rate is None else self.text_learning_rate
            first = self._schedule(switch, self.args.learning_rate)
            rates = {1: min(rate, self.args.learning_rate), 2: rate}
            second = {stage: self._schedule(num_training_steps - switch, rates[stage]) for stage in rates}

            def factor(stage: int, step: int) -> float:
                return second[stage](step - switch) if step >= switch else first(step) if stage == 1 else 0.0

            self.use_scheduler(LambdaLR(optimizer, [partial(factor, g["stage"]) for g in optimizer.param_groups]))
        return self.lr_scheduler

    def _schedule(self, steps: int, rate: float) -> Callable[[int], float]:
        """The rate at each step of a stage, as a multiple of `learning_rate`."""
        args = self.args
        if not args.learning_rate > 0:
            raise RecipeError(f"cannot be {args.learning_rate}", "Give more than 0.", source="training.learning_rate")
        if not steps or not rate:
            return lambda _step: 0.0
        stand_in = torch.optim.SGD([torch.zeros(())], lr=rate)
        curve = get_scheduler(
            args.lr_scheduler_type, stand_in, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs
        )
        if not isinstance(curve, LambdaLR):
            remedy = "Use one that depends only on the step, such as cosine or linear."
            raise RecipeError("cannot be split into two stages", remedy, source="training.lr_scheduler_type")
        return lambda step: curve.lr_lambdas[0](step) * rate / args.learning_rate
