"""Every use of `Trainer`'s private names. Upstream may rename them in any release, and an override then never runs.

tests/training/test_overrides.py checks each of them, and pyproject.toml bounds transformers to the versions tested.
"""

import shutil
from pathlib import Path
from typing import Any

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import send_to_device
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Sampler
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import rotate_checkpoints

from ctvlp.core.distributed import barrier
from ctvlp.data.dataset.packed import Packed, unpack
from ctvlp.errors import OutputError
from ctvlp.training.checkpoints import INCOMPLETE, saving, seal


class TrainerOverrides(Trainer):
    """What no callback or public method of `Trainer` can do."""

    saved_step = -1
    """The step of the checkpoint that was last written or resumed from."""

    def save_checkpoint(self) -> None:
        """Save this step, unless that has been done. Every process calls this."""
        self._save_checkpoint(self.model_wrapped, None)

    def default_sampler(self) -> Sampler[int]:
        return self._get_train_sampler()

    def use_scheduler(self, scheduler: LRScheduler) -> None:
        """Set a scheduler that, like Trainer's default, is made afresh by the next call of `train`."""
        self.lr_scheduler, self._created_lr_scheduler = scheduler, True

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Under DeepSpeed's 16-bit weights, Trainer would also round scores and labels."""
        is_pinned = self.args.dataloader_pin_memory and self.args.device.type == "cuda"
        inputs = send_to_device(dict(inputs), self.args.device, non_blocking=is_pinned)
        if isinstance(scans := inputs.get("pixel_values"), Packed):
            inputs["pixel_values"] = scans.to(scans.device, self._prepare_input(torch.zeros(())).dtype)
        elif scans is not None:
            inputs["pixel_values"] = self._prepare_input(scans)
        return inputs if getattr(self.model, "accepts_packed", False) else unpack(inputs)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Resumed from its very last checkpoint, Trainer would take one step more."""
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """A checkpoint is marked incomplete until every process has written its part. Only then do older ones go."""
        if self.saved_step == self.state.global_step:
            return
        args, limit = self.args, self.args.save_total_limit
        folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        with barrier(), saving(folder):
            if args.should_save:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / INCOMPLETE).touch()
        args.save_total_limit = None
        try:
            with saving(folder):
                super()._save_checkpoint(model, trial)
        except OutputError:
            if args.world_size == 1:  # give the space back, unless others are still writing
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            args.save_total_limit = limit
        with barrier():
            pass
        with barrier(), saving(folder):
            if args.should_save:
                seal(folder)
                rotate_checkpoints(str(folder.parent), limit, self.state.best_model_checkpoint)
        self.saved_step = self.state.global_step


def use_one_gpu(args: TrainingArguments) -> None:
    """As Trainer does itself where DataParallel cannot work."""
    args._n_gpu = 1


def reset_accelerate() -> None:
    """Forget the launch that an earlier `Accelerator` of this process joined."""
    AcceleratorState._reset_state(reset_partial_state=True)
