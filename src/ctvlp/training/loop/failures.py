"""What to tell the user when a loss is not finite, or memory runs out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ctvlp.core.distributed import all_gather_object
from ctvlp.core.files import atomic_path
from ctvlp.data.dataset.packed import Packed
from ctvlp.errors import RecipeError

NAMED_AT_MOST = 16
_PER_STUDY_OUTPUTS = ("image_embeds", "text_embeds", "logits")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED", re.IGNORECASE)
_NO_MEMORY_FOR_WORKERS = re.compile(r"DataLoader worker .*(Killed|Bus error)|shared memory")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def suspects(names: Sequence[str], inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> list[str]:
    """Over all processes: the studies whose inputs are not finite, or else whose outputs are not, or else all."""
    local = [_not_finite(names, inputs.values()), _not_finite(names, map(outputs.get, _PER_STUDY_OUTPUTS)), list(names)]
    levels = ([name for part in parts for name in part] for parts in zip(*all_gather_object(local), strict=True))
    return next((level for level in levels if level), [])


def _not_finite(names: Sequence[str], values: Any) -> list[str]:
    held = (value.data if isinstance(value, Packed) else value for value in values)
    per_study = [value for value in held if torch.is_tensor(value) and value.ndim and len(value) == len(names)]
    return [name for row, name in enumerate(names) if not all(value[row].isfinite().all() for value in per_study)]


def not_finite_error(cause: str, studies: Sequence[str], checkpoint: Path | None, args: Any) -> RecipeError:
    """A long list of studies goes into a file beside the checkpoints."""
    listed = "".join(f"\n  {name}" for name in studies[:NAMED_AT_MOST])
    if len(studies) > NAMED_AT_MOST:
        path = Path(args.output_dir) / "not-finite.txt"
        listed += f"\n  and {len(studies) - NAMED_AT_MOST} more, in {path}"
        if args.should_save:
            with atomic_path(path, overwrite=True, private=True) as partial:
                partial.write_text("".join(f"{name}\n" for name in studies), encoding="utf-8")
    kept = f"The last good checkpoint is {checkpoint}." if checkpoint else "No checkpoint had been saved yet."
    precision = ", or use bf16 in place of fp16" if args.fp16 else ""
    remedy = f"Look at those scans and reports, or lower training.learning_rate{precision}."
    return RecipeError(f"{cause}. The studies:{listed}\n{kept} {remedy}")


@contextmanager
def explained_out_of_memory(args: TrainingArguments, config: Any, evaluating: bool = False) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if args.dataloader_num_workers and _NO_MEMORY_FOR_WORKERS.search(str(error)):
            fewer = f"--set training.dataloader_num_workers={args.dataloader_num_workers // 2}"
            remedy = f"Add {fewer}, or give the machine more shared memory."
            raise RecipeError("the processes that load the data ran out of memory", remedy) from error
        if is_out_of_memory(error):
            raise _out_of_memory(args, config, evaluating) from error
        raise


def _out_of_memory(args: TrainingArguments, config: Any, evaluating: bool) -> RecipeError:
    share = args.eval_batch_size if evaluating else args.train_batch_size
    at_once = min(getattr(config, "micro_batch_size", None) or share, share)
    if at_once == 1:
        remedy = "Launch with hub_configs/accelerate/zero3-offload.yaml, or choose a smaller processor.size."
        if not (args.activation_checkpointing or evaluating):
            remedy = f"Add --set training.activation_checkpointing=true. If that is not enough: {remedy}"
    elif hasattr(config, "micro_batch_size"):
        remedy = f"Add --set model.micro_batch_size={at_once // 2}: the loss still spans the whole batch."
    elif evaluating:
        remedy = f"Add --set training.per_device_eval_batch_size={at_once // 2}."
    else:
        remedy = f"Add --set training.gradient_accumulation_steps={2 * args.gradient_accumulation_steps}"
        is_global = getattr(args, "global_batch_size", None)
        remedy += "." if is_global else f" --set training.per_device_train_batch_size={at_once // 2}."
    return RecipeError(f"the device ran out of memory, with {at_once} of a batch's studies on it at once", remedy)
