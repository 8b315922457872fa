"""A `Trainer` that can be killed at any moment, and then resumes to the weights of an unbroken run."""

import errno
import logging
import pickle
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments, set_seed
from transformers.trainer_utils import rotate_checkpoints

from ctvlp.core.distributed import any_rank, barrier
from ctvlp.data.collator import stable_id
from ctvlp.errors import ModelError, OutputError, warn
from ctvlp.training.checkpoints import INCOMPLETE, complete_checkpoints, saving, seal
from ctvlp.training.zero import restricted_loading

logger = logging.getLogger(__name__)


class _EvaluationCutShortError(Exception):
    pass


class _FindBestCheckpoint(TrainerCallback):
    """A resumed state holds the path of the best checkpoint, which may have moved or gone since."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **_: Any) -> None:
        if not (args.load_best_model_at_end and state.best_global_step):
            return
        best = Path(args.output_dir) / f"checkpoint-{state.best_global_step}"
        if best.is_dir():
            state.best_model_checkpoint = str(best)
        else:
            warn("was the best checkpoint, and is gone. The run ends with the best from here on.", source=best)
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None


class ResumableTrainer(Trainer):
    """On SIGTERM it finishes the step, saves, and exits with the usual 143."""

    _terminated = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_callback(_FindBestCheckpoint())

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True and (last := self.last_checkpoint):
            resume_from_checkpoint = str(last)
        self._saved_step, self._saved_at = -1, time.monotonic()
        try:
            # Trainer's own loads are restricted already.
            with self._noting_sigterm(), restricted_loading() if self.is_deepspeed_enabled else nullcontext():
                return super().train(resume_from_checkpoint, *args, **kwargs)
        except pickle.UnpicklingError as error:
            remedy = "ctvlp did not write it so. Remove it to resume from an earlier checkpoint."
            cause = "holds a pickle with more than tensors and plain values in it, which is never loaded"
            raise ModelError(cause, remedy, source=str(resume_from_checkpoint)) from error
        except OSError as error:  # such as from a tracker's log
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            with saving(Path(self.args.output_dir)):
                raise

    def save_checkpoint(self) -> None:
        """Save this step, unless that has been done. Every process calls this."""
        self._save_checkpoint(self.model_wrapped, None)

    @property
    def last_checkpoint(self) -> Path | None:
        return next(reversed(complete_checkpoints(Path(self.args.output_dir))), None)

    def stop_evaluating_if_terminated(self) -> None:
        """Not where the evaluation picks the best checkpoint, as a resumed run would not repeat it."""
        if self.args.load_best_model_at_end:
            return
        if self.is_in_train and self.state.global_step > self._initial_global_step and any_rank(self._terminated):
            raise _EvaluationCutShortError

    @contextmanager
    def _noting_sigterm(self) -> Iterator[None]:
        def note(*_: Any) -> None:
            self._terminated = True

        self._terminated = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)

    def seed_step(self) -> None:
        """Dropout depends only on the seed, the step and the process: not on what ran before, such as evaluation."""
        set_seed(stable_id(repr((self.args.seed, self.state.global_step, self.args.process_index))) % 2**32)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if load_result.unexpected_keys:
            cause = f"the checkpoint's {load_result.unexpected_keys[0]} is not part of this model"
            raise ModelError(cause, "Resume with the towers and versions that the run began with.")
        super()._issue_warnings_after_load(load_result)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its very last checkpoint, Trainer would take one step more.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        with suppress(_EvaluationCutShortError):
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if any_rank(self._terminated or self._is_save_overdue()):
            self.save_checkpoint()
            if any_rank(self._terminated):
                if self.is_world_process_zero():
                    logger.warning("Stopped by SIGTERM. The same command resumes from step %d.", self.state.global_step)
                raise SystemExit(128 + signal.SIGTERM)

    def _is_save_overdue(self) -> bool:
        minutes = getattr(self.args, "save_minutes", None)
        if not minutes or self.args.save_strategy == "no" or self.args.load_best_model_at_end:
            return False
        return time.monotonic() - self._saved_at > 60 * minutes

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """A checkpoint is marked incomplete until every process has written its part. Only then do older ones go."""
        if self.state.global_step in (self._saved_step, self._initial_global_step):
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
        self._saved_step, self._saved_at = self.state.global_step, time.monotonic()
