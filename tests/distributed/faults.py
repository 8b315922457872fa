"""Things that go wrong during training, in the last process only. Each takes a `MonkeyPatch`."""

import os
import signal
import sys
from pathlib import Path

import torch

import ctvlp
from ctvlp.core.distributed import rank_and_world
from ctvlp.data.dataset.packed import unpack
from ctvlp.errors import VolumeError
from ctvlp.training.loop.trainer import StudyTrainer


def _is_last():
    rank, world = rank_and_world()
    return rank == world - 1


def _in_step_3(patch, change):
    original = StudyTrainer.compute_loss

    def changed(self, *args, **kwargs):
        loss = original(self, *args, **kwargs)
        return change(loss) if self.model.training and self.state.global_step == 2 and _is_last() else loss

    patch.setattr(StudyTrainer, "compute_loss", changed)


def _in_the_second_epoch(patch, change):
    original = ctvlp.StudyCollator.__call__

    def changed(self, rows):
        batch = unpack(original(self, rows))
        if self.epoch_seed[1] == 1 and _is_last():
            change(batch, rows)
        return batch

    patch.setattr(ctvlp.StudyCollator, "__call__", changed)


def nan_scan(patch):
    def spoil(batch, rows):
        batch["pixel_values"][1] = torch.nan
        print(f"Spoiled {rows[1]['volume']}")

    _in_the_second_epoch(patch, spoil)


def unreadable_scan(patch):
    def refuse(_batch, rows):
        raise VolumeError("is cut short", source=rows[0]["volume"])

    _in_the_second_epoch(patch, refuse)


def nan_gradient(patch):
    _in_step_3(patch, lambda loss: loss + (0 * loss).sqrt())


def sigterm(patch):
    _in_step_3(patch, lambda loss: os.kill(os.getpid(), signal.SIGTERM) or loss)


def sigkill_while_saving(patch):
    """By the time of the kill, the main process has written all of its part of checkpoint 4."""
    original = StudyTrainer._save_rng_state

    def killed(self, folder):
        if self.state.global_step == 4 and _is_last():
            while not os.path.exists(f"{folder}/trainer_state.json"):  # noqa: PTH110
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGKILL)
        original(self, folder)

    patch.setattr(StudyTrainer, "_save_rng_state", killed)


def a_device_with_bf16(patch):
    """No fault: without a GPU, transformers refuses 16-bit weights, which DeepSpeed can train on a CPU."""
    patch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)


def damaged_checkpoint(_patch):
    """In the run `damaged`, the newest checkpoint loses half of an optimiser's file, and none has checksums."""
    if os.environ["RANK"] == "0":
        for path in list(Path("damaged").rglob("checksums.json")):
            path.unlink()
        last = max(Path("damaged/checkpoints/checkpoint-3").rglob("*optim*.pt"))
        os.truncate(last, last.stat().st_size // 2)


def reporting_weights(patch):
    """No fault: say how the weights are held when the trainer first gets them."""
    original = StudyTrainer.__init__

    def reporting(self, model, *args, **kwargs):
        frozen = [weight for weight in model.language_model.parameters() if not weight.requires_grad]
        print(f"Frozen: { ({(weight.ds_tensor.dtype, weight.numel()) for weight in frozen}) }", file=sys.stderr)
        original(self, model, *args, **kwargs)

    patch.setattr(StudyTrainer, "__init__", reporting)
