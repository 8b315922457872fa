"""The `Trainer` of `ctvlp train`: one global batch on any number of processes, and a stop at whatever goes wrong."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerControl
from transformers.integrations import TensorBoardCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from ctvlp.core.distributed import all_gather_object, any_rank, gather_rows
from ctvlp.core.progress import Progress
from ctvlp.errors import InputWarning, RecipeError, did_you_mean
from ctvlp.evaluation.monitoring import ZERO_SHOT_AUROC
from ctvlp.models.backbones import VisionBackbone
from ctvlp.training.loop import zero
from ctvlp.training.loop.arguments import global_batch_size
from ctvlp.training.loop.failures import explained_out_of_memory, not_finite_error, suspects
from ctvlp.training.loop.loader import Batch, Shard, ShardLoader, training_batches, validation_batches
from ctvlp.training.loop.logs import Meter, Watcher
from ctvlp.training.loop.resources import LoaderPlan, cores_per_process, plan_loader, study_bytes
from ctvlp.training.loop.resumable import ResumableTrainer
from ctvlp.training.loop.steps import build_optimizer, seed_step, tower_rate, whole_model
from ctvlp.training.recipes import Settings

logger = logging.getLogger(__name__)


class _Checks(TrainerCallback):
    def __init__(self, trainer: "StudyTrainer") -> None:
        self.trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.check_launch()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.trainer.check_gradient()


class StudyTrainer(ResumableTrainer):
    """The model computes its loss, so it is the same as under a plain `Trainer`."""

    control: TrainerControl
    gathers_weights = True
    """Whether evaluating and finishing need every weight in every process, even under ZeRO-3."""

    def __init__(
        self,
        *args: Any,
        text_learning_rate: float | None = None,
        sampler: Sampler[int] | None = None,
        progress: Progress | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        unset_hf_deepspeed_config()  # or `generate` and `from_pretrained` would wait for the other processes
        self.text_learning_rate, self.sampler = text_learning_rate, sampler
        self.skipped: set[str] = set()
        self._shards: list[Shard] = []  # those of the step under way
        self._is_gathered = False
        self._spans_processes = getattr(self.model, "loss_spans_processes", False)
        if (options := getattr(self.args, "compile_vision", None)) is not None:
            for tower in self.model.modules():
                if isinstance(tower, VisionBackbone):
                    tower.compile(**options)
        self._meter = Meter()
        self.add_callback(self._meter)
        self.add_callback(_Checks(self))
        if progress:
            self.remove_callback(ProgressCallback)
            self.remove_callback(PrinterCallback)
            self.add_callback(Watcher(progress))
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # one folder, so that a resumed run is one curve
                callback.logging_dir = callback.logging_dir or str(Path(self.args.output_dir) / "tensorboard")
        if self._spans_processes and (passes := self.args.gradient_accumulation_steps) > 1:
            size = global_batch_size(self.args)
            message = (
                f"Gradient accumulation adds no negatives: a loss sees {size // passes} of a step's {size} studies."
            )
            warnings.warn(f"{message} Set model.micro_batch_size in its place.", InputWarning, stacklevel=2)

    def check_best_metric(self) -> None:
        """Trainer would notice a wrong name only at its first evaluation."""
        known = ["loss", *([ZERO_SHOT_AUROC] if self.compute_metrics else [])]
        if (name := (self.args.metric_for_best_model or "loss").removeprefix("eval_")) not in known:
            remedy = did_you_mean(name, known) or f"Use {' or '.join(known)}."
            raise RecipeError(f"cannot be {name!r}", remedy, source="training.metric_for_best_model")

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if getattr(self, "optimizer", None) is None:
            self.optimizer = build_optimizer(self.model, self.args, group_of=self.group_of)
        return self.optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().create_scheduler(*args, **kwargs)
        except (TypeError, ValueError) as error:
            remedy = "Give those of training.lr_scheduler_type."
            raise RecipeError(str(error), remedy, source="training.lr_scheduler_kwargs") from error

    def group_of(self, name: str) -> Settings:
        """The optimiser's settings for a parameter, but for its weight decay."""
        return tower_rate(name, self.args, self.text_learning_rate)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with explained_out_of_memory(self.args, self.model.config), warnings.catch_warnings():
            # DDP says this of 1 × 1 × 1 kernels in the channels-last layout, whose memory is the same either way.
            warnings.filterwarnings("ignore", "Grad strides do not match")
            return super().train(*args, **kwargs)

    def check_launch(self) -> None:
        plugin = self.args.deepspeed_plugin
        zero.require_engine(self.model_wrapped, zero.stage_of(plugin and plugin.deepspeed_config))
        how, world = f"ZeRO-{plugin.zero_stage}" if plugin else "DDP", self.args.world_size
        shared = f", over {world} processes under {how}" if world > 1 else f", under {how}" if plugin else ""
        logger.info("A step takes %d studies%s.", min(global_batch_size(self.args), len(self.train_dataset)), shared)

    def get_train_dataloader(self) -> DataLoader[Any]:
        plan = self.loader_plan()
        if plan.workers or self.args.device.type != "cpu":
            message = "Loading with %d workers a process (of %d cores), %d batches ahead each: up to %.1f GB a node."
            logger.info(message, plan.workers, cores_per_process(), plan.prefetch, plan.peak_bytes / 1e9)
        if plan.workers < min(self.args.dataloader_num_workers, 1):
            remedy = "Give the job more memory and a larger /dev/shm, or raise training.dataloader_memory_gb."
            logger.warning("There is no room to read batches ahead, so each step waits for its scans. %s", remedy)
        return training_batches(
            self.train_dataset, self.data_collator, self.args, self.sampler or self.default_sampler()
        )

    def loader_plan(self, evaluating: bool = False) -> LoaderPlan:
        """An evaluation within an epoch gets the memory that the waiting training batches leave."""
        args, each = self.args, study_bytes(getattr(self.data_collator, "processor", None))
        plan = plan_loader(args, each * args.train_batch_size, args.gradient_accumulation_steps)
        if not evaluating:
            return plan
        is_within = self.is_in_train and (args.eval_strategy == "steps" or args.dataloader_persistent_workers)
        return plan_loader(args, each * args.eval_batch_size, taken=plan.waiting_bytes if is_within else 0)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> DataLoader[Any]:
        return training_batches(
            self.train_dataset, self.data_collator, self.args, dataloader.sampler.order, num_batches
        )

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._shards = []
        with self._meter.waiting():
            return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Settings, *args: Any, **kwargs: Any) -> Tensor:
        if not self._shards:
            seed_step(self.args, self.state.global_step)
        self._shards.append(inputs.shard if isinstance(inputs, Batch) else Shard([], 1.0, (0, 0)))
        return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: Settings, return_outputs: bool = False, **kwargs: Any) -> Any:
        for message in set(inputs.pop("skipped", ())) - self.skipped:
            self.skipped.add(message)
            logger.warning("Skipped %s", message)
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        if self.model.training and self._shards:
            shard = self._shards[-1]
            if any_rank(not loss.isfinite().all()):
                local = [name for name, term in (outputs.get("losses") or {}).items() if not term.isfinite().all()]
                terms = ", ".join(dict.fromkeys(name for names in all_gather_object(local) for name in names))
                cause = f"the loss is not finite at step {self.state.global_step + 1}, in: {terms}"
                raise self._not_finite(cause, [shard], inputs, outputs)
            # A head's loss is a mean over this process's studies, which may be one more or less than another's.
            weight = 1.0 if self._spans_processes else shard.weight
            loss = loss * weight
            self._meter.add(len(shard.rows), outputs, weight)
            if not self._spans_processes and self.args.world_size > 1 and "geometry" in inputs:
                self.model.update_training_stats(gather_rows({"geometry": inputs["geometry"]}))
        return (loss, outputs) if return_outputs else loss

    def check_gradient(self) -> None:
        """Every process has the same gradient. Trainer has yet to take the step, and DeepSpeed has left it out."""
        if self.accelerator.mixed_precision == "fp16":  # which finds its scale by overflowing
            return
        if self.is_deepspeed_enabled:
            overflowed = self.model_wrapped.optimizer.overflow
        else:
            gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
            overflowed = not math.isfinite(nn.utils.get_total_norm(gradients))
        if overflowed:
            raise self._not_finite(f"the gradient is not finite at step {self.state.global_step + 1}", self._shards)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if any_rank(not all(weight.isfinite().all() for weight in self.model.parameters() if weight.requires_grad)):
            raise self._not_finite(f"the weights are not finite after step {self.state.global_step}", self._shards)
        super().save_model(output_dir, _internal_call)

    def _not_finite(self, cause: str, shards: list[Shard], *tensors: Settings) -> Exception:
        rows = [(index, self.train_dataset[index]) for shard in shards for index in shard.rows]
        names = [str(row["volume"]) if isinstance(row, dict) and "volume" in row else f"row {i}" for i, row in rows]
        return not_finite_error(cause, suspects(names, *tensors or ({}, {})), self.last_checkpoint, self.args)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self._meter.read()
        super().log(logs, *args, **kwargs)

    @contextmanager
    def gathered_model(self, keep_changes: bool = False) -> Iterator[None]:
        """`whole_model`, which may be nested."""
        if self._is_gathered:
            yield
            return
        self._is_gathered = True
        try:
            with whole_model(self.model_wrapped, keep_changes, self.gathers_weights):
                yield
        finally:
            self._is_gathered = False

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with (
            self.interruptible_evaluation(),
            explained_out_of_memory(self.args, self.model.config, evaluating=True),
            self.gathered_model(),
        ):
            return super().evaluate(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Trainer's loader pads the last batch with repeats, which the loss would count."""
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        is_unusual = self.args.batch_eval_metrics or self.args.include_for_metrics
        if rows is None or is_unusual or (self.is_deepspeed_enabled and self.model_wrapped is self.model):
            return super().get_eval_dataloader(eval_dataset)
        return validation_batches(rows, self.data_collator, self.args, self.loader_plan(evaluating=True))

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Shares may differ in size. The loss is the mean over studies, and `compute_metrics` gets each study once."""
        if not isinstance(dataloader, ShardLoader):
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        model, count = self.model_wrapped, len(dataloader.dataset)  # type: ignore[arg-type]
        model.eval()
        self.callback_handler.eval_dataloader = dataloader
        losses: list[tuple[float, int]] = []
        predictions, labels = EvalLoopContainer(), EvalLoopContainer()
        for batch in dataloader:
            self.stop_evaluating_if_terminated()
            loss, logits, truth = self.prediction_step(model, batch, loss_only, ignore_keys=ignore_keys)
            if logits is not None and self.preprocess_logits_for_metrics:
                logits = self.preprocess_logits_for_metrics(logits, truth)
            for size, *parts in all_gather_object(send_to_device((len(batch.shard.rows), loss, logits, truth), "cpu")):
                losses += [] if parts[0] is None else [(parts[0].item(), size)]
                for container, part in zip((predictions, labels), parts[1:], strict=True):
                    if part is not None:
                        container.add(part)
            predictions.to_cpu_and_numpy()
            labels.to_cpu_and_numpy()
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)

        # Only where there are fewer rows than processes have any been repeated.
        found, expected = (
            recursively_apply(
                lambda array: array[:count], part.get_arrays(), test_type=lambda item: hasattr(item, "shape")
            )
            for part in (predictions, labels)
        )
        metrics = {}
        if self.compute_metrics and found is not None and expected is not None:
            metrics = denumpify_detensorize(self.compute_metrics(EvalPrediction(found, expected)))
        if losses:
            metrics["loss"] = sum(loss * size for loss, size in losses) / sum(size for _, size in losses)
        prefix = f"{metric_key_prefix}_"
        return EvalLoopOutput(
            found, expected, {prefix + key.removeprefix(prefix): metrics[key] for key in metrics}, count
        )
