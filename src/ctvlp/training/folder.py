"""A run's output folder: what may be in it at the start, and how the finished model arrives."""

import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from datasets import DatasetDict
from rich.filesize import decimal
from transformers import Trainer, TrainingArguments

from ctvlp.core.distributed import barrier, is_main_process, on_main
from ctvlp.core.files import PARTIAL_PREFIX, atomic_path, contents, locked, require_writable, writing
from ctvlp.core.validation import require_format
from ctvlp.errors import OutputError, warn
from ctvlp.training.checkpoints import complete_checkpoints, damage, saving
from ctvlp.training.identity import FORMAT_VERSION, Identity
from ctvlp.training.job import TrainingJob
from ctvlp.training.loop.arguments import runs_in_bf16
from ctvlp.training.recipes import Settings

_FINISHED = "config.json"


class RunFolder:
    """Until training ends it holds only `checkpoints/`. Then config.json arrives last, and the checkpoints go.

    `checkpoints/run-id` has a line with the run's record, and a second with its result once there is one.

    Attributes:
        record: That of the run to resume, or else empty. Beside an `Identity`'s `parts` and `files`, it has the
            `format_version` that the run began with (2 for 1, with `began_in_format_1`), and whether it began in
            `bf16`. That is not compared: `bf16: auto` follows it, on whatever machine.
        result: That of a run that was killed after its model had arrived.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / "checkpoints"
        self._run_id = self.checkpoints / "run-id"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out, and read the record. A folder that holds anything but an unfinished run is refused."""
        with ExitStack() as stack:
            on_main(lambda: stack.enter_context(locked(self.path)))
            self.record, self.result = on_main(self._read_run_id)
            yield

    def _read_run_id(self) -> tuple[Settings, Settings | None]:
        require_writable(self.checkpoints)
        is_finished = (self.path / _FINISHED).exists()
        if not (is_finished or complete_checkpoints(self.checkpoints)):
            if not self._run_id.exists() and {*contents(self.path), *contents(self.checkpoints)} - {self.checkpoints}:
                raise OutputError("already holds something else", "Choose a new or empty folder.", source=self.path)
            return {}, None
        try:
            first, _, second = self._run_id.read_text(encoding="utf-8").partition("\n")
            result = json.loads(second) if is_finished else None
            if re.fullmatch("[0-9a-f]{64}", first):
                return {"format_version": 2, "began_in_format_1": True, "format_1": first}, result
            require_format((record := json.loads(first))["format_version"], FORMAT_VERSION, self._run_id, OutputError)
            return record | {"parts": dict(record["parts"]), "files": list(record["files"])}, result
        except OutputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            if is_finished:
                remedy = "Choose another --out. To go on training this model, pass it as --from."
                raise OutputError("already holds a finished model", remedy, source=self.path) from None
            cause = "is missing or damaged, so nothing tells which run this was"
            remedy = "Restore it, or choose another --out. A method's checkpoint can be given as --from."
            raise OutputError(cause, remedy, source=self._run_id) from error

    def write_record(self, identity: Identity, args: TrainingArguments) -> None:
        if is_main_process():
            began = {name: value for name, value in self.record.items() if name != "format_1"}
            record = {"format_version": FORMAT_VERSION, "bf16": runs_in_bf16(args)} | began
            self._write_run_id(json.dumps(record | {"parts": identity.parts, "files": identity.files}))

    def _write_run_id(self, text: str) -> None:
        with atomic_path(self._run_id, overwrite=True) as partial:
            partial.write_text(text)

    def require_same_run(self, identity: Identity) -> None:
        """Refuse to resume a run of another recipe or other data."""
        if self.record and (differences := on_main(lambda: identity.differences(self.record))):
            listed = ", ".join(differences[:4]) + (f" and {len(differences) - 4} more" if differences[4:] else "")
            cause = f"holds an unfinished run with other settings or data. What differs: {listed}"
            remedy = "Run the earlier command on the earlier data to finish it, or choose another --out."
            raise OutputError(cause, remedy, source=self.path)

    def last_checkpoint(self, args: TrainingArguments) -> Path | None:
        """The newest sound checkpoint. Damaged ones are set aside. Only the main process calls this."""
        complete = complete_checkpoints(self.checkpoints)
        for checkpoint in reversed(complete):
            then = "the one before it" if checkpoint != complete[0] else "the start"
            if self._is_sound(checkpoint, args, f"Training goes on from {then}."):
                best = json.loads((checkpoint / "trainer_state.json").read_bytes()).get("best_global_step")
                if (kept := self.checkpoints / f"checkpoint-{best}") != checkpoint and kept in complete:
                    self._is_sound(kept, args, "It was the best so far.")
                return checkpoint
        return None

    def _is_sound(self, checkpoint: Path, args: TrainingArguments, consequence: str) -> bool:
        if cause := damage(checkpoint, args):
            warn(f"is damaged: {cause}. {consequence}", source=checkpoint)
            with writing(self.path):
                checkpoint.replace(checkpoint.with_name(f"damaged-{uuid.uuid4().hex[:6]}-{checkpoint.name}"))
        return not cause

    def check_can_save(self, job: TrainingJob, studies: DatasetDict) -> None:
        """Try writing all but the weights, and check that those have room. Only the main process calls this."""
        with staging_folder(self.path) as staging, saving(self.path):
            staging.mkdir(exist_ok=True)
            job.save_all_but_weights(staging, studies)
        trained = sum(weight.nbytes for weight in job.model.parameters() if weight.requires_grad)
        # The last two checkpoints and the one under way, each with Adam's two moments.
        usual = 3 * (sum(weight.nbytes for weight in job.model.parameters()) + 2 * trained)
        disk = shutil.disk_usage(self.path)
        if disk.total and disk.free < trained:
            cause = f"has {decimal(disk.free)} of free space, and the model takes {decimal(trained)}"
            raise OutputError(cause, "Free some space, or choose another --out.", source=self.path)
        if disk.total and disk.free < usual and not complete_checkpoints(self.checkpoints):
            message = f"has {decimal(disk.free)} free, and checkpoints take about {decimal(usual)}."
            warn(f"{message} Free some space, or lower training.save_total_limit.", source=self.path)

    def claim(self, identity: Identity, args: TrainingArguments) -> None:
        """Mark the folder as this run's, and clear away what a killed run left half written."""
        with barrier(), writing(self.path):
            self.write_record(identity, args)
            if is_main_process():
                self._discard({*self.checkpoints.glob("checkpoint-*")} - {*complete_checkpoints(self.checkpoints)})
        with barrier():
            if not self._run_id.exists():
                remedy = "Choose an --out on a file system that they share."
                raise OutputError("is not the same folder on every node", remedy, source=self.path)

    def finish(self, trainer: Trainer, write_records: Callable[[Path], None], result: Settings) -> None:
        """Save the model and its records, and move them into the folder."""
        with staging_folder(self.checkpoints) as staging:
            with saving(self.path):
                trainer.save_model(str(staging))  # a sharded model is gathered by all processes
            with barrier(), saving(self.path):
                if is_main_process():
                    (staging / "training_args.bin").unlink(missing_ok=True)  # a pickle, with local paths in it
                    trainer.state.best_model_checkpoint = None  # a local path, to a folder that is about to go
                    trainer.state.save_to_json(str(staging / "trainer_state.json"))
                    write_records(staging)
                    self._write_run_id(f"{self._run_id.read_text()}\n{json.dumps(result)}")
                    for file in sorted(staging.iterdir(), key=lambda file: file.name == _FINISHED):
                        if file.is_dir():  # an earlier attempt may have got this far
                            shutil.rmtree(self.path / file.name, ignore_errors=True)
                        file.replace(self.path / file.name)

    def tidy(self) -> None:
        """Remove a finished run's checkpoints and record. Only the main process calls this."""
        with writing(self.path):
            self._discard({*self.checkpoints.glob("checkpoint-*"), *self.checkpoints.glob("damaged-*-checkpoint-*")})
            self._run_id.unlink()
        with suppress(OSError):  # it holds a tracker's logs, or is a link or a mount point
            self.checkpoints.rmdir()

    def _discard(self, checkpoints: set[Path]) -> None:
        for path in checkpoints:
            # Renamed first: half removed, it might pass for a complete one.
            path.replace(path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"))
        for path in list(self.checkpoints.glob(f"{PARTIAL_PREFIX}*")):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A path in a held folder to save a model to. The main process removes it at the end."""
    staging = parent / f"{PARTIAL_PREFIX}model"
    try:
        yield staging
    finally:
        if is_main_process():
            shutil.rmtree(staging, ignore_errors=True)
