"""From a recipe's `training` section to the arguments for this machine and this launch."""

import logging
import math
import os
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

import psutil
import torch
from accelerate.utils import patch_environment
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from ctvlp.core.files import StrPath
from ctvlp.core.precision import prefers_bf16
from ctvlp.core.validation import must_be, validate
from ctvlp.errors import InputWarning, RecipeError, warn
from ctvlp.inference.placement import confirm_joined, is_set, launched_processes
from ctvlp.training.loop.overrides import use_one_gpu
from ctvlp.training.loop.resources import LOADER_GB, MOST_WORKERS, cores_per_process
from ctvlp.training.loop.zero import requested_config, with_deepspeed
from ctvlp.training.recipes import Settings

logger = logging.getLogger(__name__)

_DEFAULTS = {
    "report_to": "none",
    "logging_steps": 0.1,
    "save_steps": 0.1,
    "save_total_limit": 2,
    "bf16": "auto",
    "ddp_find_unused_parameters": False,
    "ddp_timeout": 7200,  # the other processes wait while one reads the data
}
_REFUSED = {
    "output_dir": "is set by the command",
    "remove_unused_columns": "is set by the command",
    "auto_find_batch_size": "would shrink the batch, and so change what is learned",
    "enable_jit_checkpoint": "is not needed, as SIGTERM always saves first",
    "fsdp": "is not supported; ZeRO-3 does the same job",
    "save_on_each_node": "is not supported, as all nodes must share the output folder",
}
_POSITIVE = must_be("above 0", lambda value: value > 0)
_RANGES = {
    **dict.fromkeys(("global_batch_size", "per_device_train_batch_size", "per_device_eval_batch_size"), _POSITIVE),
    **dict.fromkeys(("gradient_accumulation_steps", "save_minutes", "ddp_timeout", "dataloader_memory_gb"), _POSITIVE),
    **dict.fromkeys(
        (
            *("learning_rate", "text_learning_rate", "weight_decay", "warmup_steps", "dataloader_num_workers"),
            *("save_steps", "eval_steps", "logging_steps", "adam_epsilon"),
        ),
        must_be("0 or more", lambda value: value >= 0),
    ),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), must_be("0 or more, and below 1", lambda value: 0 <= value < 1)),
    "seed": must_be(f"from 0 to {2**32 - 1}", lambda value: 0 <= value < 2**32),
    "num_train_epochs": must_be("a finite number", math.isfinite),
}
_SPOILS_RESUMING = {"save_only_model": True, "ignore_data_skip": True, "dataloader_in_order": False}


@dataclass
class StudyArguments(TrainingArguments):
    """`TrainingArguments`, and ctvlp's additions.

    Args:
        global_batch_size: The studies of one optimiser step, over all processes and accumulation steps.
        save_minutes: Also save a checkpoint whenever the last one is this old.
        dataloader_memory_gb: What the loaders of one node may hold together. Workers and prefetch are cut to fit.
        cpu_requested: Whether the user asked for the CPU, as opposed to having no accelerator.
        compile_vision: Compile the vision tower with these options of `torch.compile`. A recipe's `torch_compile` means
            this, since the rest of a step has shapes that change with each batch.
    """

    global_batch_size: int | None = None
    save_minutes: float | None = 30.0
    dataloader_memory_gb: float | None = None
    cpu_requested: bool = False
    compile_vision: dict[str, str] | None = None

    @property
    def precision(self) -> str:
        return "bf16" if runs_in_bf16(self) else "fp16" if self.fp16 else "float32"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type


def runs_in_bf16(args: TrainingArguments) -> bool:
    """Under DeepSpeed, `args.bf16` means 16-bit weights, and autocast is in DeepSpeed's config."""
    config = args.deepspeed_plugin.deepspeed_config if args.deepspeed_plugin else {}
    return args.bf16 or config.get("torch_autocast", {}).get("dtype") == "bfloat16"


def global_batch_size(args: TrainingArguments) -> int:
    stated = getattr(args, "global_batch_size", None)
    return stated or args.train_batch_size * args.world_size * args.gradient_accumulation_steps


def training_arguments(settings: Settings, checkpoints: StrPath, auto_bf16: bool | None = None) -> StudyArguments:
    """A recipe's `training` section on this machine. This joins the launch's other processes, and starts DeepSpeed.

    Args:
        settings: The recipe's `trainer_settings`.
        checkpoints: The `output_dir`.
        auto_bf16: What `bf16: auto` stands for. By default, whether the device has bf16.

    Returns:
        `TrainingArguments`, with the precision, the loader's workers and each process's share of the batch filled in.

    Example:
        >>> args = training_arguments(load_recipe("t3d", "small").trainer_settings, "runs/t3d/checkpoints")
    """
    settings = _checked(_DEFAULTS | settings)
    processes = launched_processes()
    settings["cpu_requested"] = settings.get("use_cpu", is_set("ACCELERATE_USE_CPU"))
    use_cpu = bool(settings.setdefault("use_cpu", settings["cpu_requested"] or not torch.accelerator.is_available()))
    settings |= _precision(settings, use_cpu, auto_bf16)
    settings |= _batch_share(settings, processes) | _keeping_the_best(settings)
    options = {name: value for name in ("backend", "mode") if (value := settings.pop(f"torch_compile_{name}", None))}
    settings["compile_vision"] = options if settings.pop("torch_compile", False) or options else None
    settings.setdefault("dataloader_pin_memory", not use_cpu)
    if "dataloader_num_workers" not in settings:
        settings["dataloader_num_workers"] = 0 if use_cpu else min(MOST_WORKERS, cores_per_process() - 1)
        settings.setdefault("dataloader_memory_gb", min(LOADER_GB, psutil.virtual_memory().total / 2e9))
    settings.setdefault("per_device_eval_batch_size", settings["per_device_train_batch_size"])
    if deepspeed := requested_config(settings.get("deepspeed")):
        settings = with_deepspeed(settings, deepspeed)
    try:
        with patch_environment(ACCELERATE_MIXED_PRECISION="no"):  # the launcher's wish is in `settings` by now
            args = StudyArguments(str(checkpoints), remove_unused_columns=False, **settings)
    except (ValueError, TypeError, ImportError) as error:
        raise RecipeError(str(error), "Correct that setting.", source="training") from error
    # Under ZeRO-3, transformers would now build every model with empty weights, into which no tower can be loaded.
    unset_hf_deepspeed_config()
    confirm_joined(args.world_size)
    if deepspeed and (mismatches := args.hf_deepspeed_config.mismatches):
        cause = f"disagrees with the recipe ({'; '.join(line.removeprefix('- ') for line in mismatches)})"
        raise RecipeError(cause, 'Set those values to "auto".', source="training.deepspeed")
    if args.max_steps <= 0 and args.num_train_epochs <= 0:
        raise RecipeError("would train on nothing", "Give steps or epochs above 0.", source="training")
    if 0 < args.max_steps <= args.warmup_steps > 1:
        warn(f"takes all {args.max_steps} steps, so learning_rate is never reached.", source="training.warmup_steps")
    if args.n_gpu > 1:
        logger.warning("Using one of %d GPUs. For all of them, start with torchrun or accelerate launch.", args.n_gpu)
        use_one_gpu(args)
    _require_trackers(args.report_to)
    return args


def _checked(settings: Settings) -> Settings:
    if is_set("ACCELERATE_USE_FSDP"):
        raise RecipeError(f"FSDP {_REFUSED['fsdp']}", "Launch with hub_configs/accelerate/zero3.yaml.")
    for name, cause in _REFUSED.items():
        if settings.get(name):
            raise RecipeError(cause, "Leave it out.", source=f"training.{name}")
    for name, value in _SPOILS_RESUMING.items():
        if settings.get(name) == value:
            message = f"With this training.{name}, a resumed run does not end with the weights of an unbroken one."
            warnings.warn(message, InputWarning, stacklevel=3)
    for name, rule in _RANGES.items():
        if settings.get(name) is not None:
            validate(settings[name], Annotated[float, rule], name=f"training.{name}", error=RecipeError)
    if settings.get("resume_from_checkpoint"):
        warn("is not used. The same command resumes, and --from continues.", source="training.resume_from_checkpoint")
    if settings.get("learning_rate") == 0 and not settings.get("text_learning_rate"):
        warn("is 0, so no weight will change.", source="training.learning_rate")
    return {name: value for name, value in settings.items() if name not in (*_REFUSED, "text_learning_rate")}


def _precision(settings: Settings, use_cpu: bool, auto_bf16: bool | None) -> Settings:
    """`bf16: auto` follows the launcher's `--mixed_precision`, and otherwise is on where the device has it."""
    if isinstance(settings["bf16"], bool):
        return {}
    if settings["bf16"] != "auto":
        raise RecipeError(f"cannot be {settings['bf16']!r}", "Use true, false or auto.", source="training.bf16")
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    fp16 = settings.get("fp16", launched == "fp16")
    if auto_bf16 is None:
        accelerator = None if use_cpu else torch.accelerator.current_accelerator(check_available=True)
        auto_bf16 = prefers_bf16(accelerator or torch.device("cpu"))
    return {"fp16": fp16, "bf16": not fp16 and (auto_bf16 or launched == "bf16")}


def _batch_share(settings: Settings, processes: int) -> Settings:
    """The largest share of a global batch. Where that does not divide evenly, some processes take one study fewer."""
    if (size := settings.get("global_batch_size")) is None:
        return {"per_device_train_batch_size": settings.get("per_device_train_batch_size", 8)}
    passes = settings.get("gradient_accumulation_steps", 1)
    if size < processes * passes:
        shared = f"{processes} processes" + (f" and {passes} accumulation steps" if passes > 1 else "")
        remedy = f"Raise it to {processes * passes}, or use fewer of them."
        raise RecipeError(f"{size} studies cannot be shared by {shared}", remedy, source="training.global_batch_size")
    return {"per_device_train_batch_size": math.ceil(size / (processes * passes))}


def _keeping_the_best(settings: Settings) -> Settings:
    """Naming a metric is enough: the run then evaluates and saves at the same steps, and ends with the best."""
    if not (settings.get("metric_for_best_model") and settings.get("load_best_model_at_end", True)):
        return {}
    given = (settings.get(name) for name in ("eval_strategy", "save_strategy"))
    strategy = next((name for name in given if name in ("steps", "epoch")), "steps")
    steps = settings.get("eval_steps") or settings["save_steps"]
    schedule = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": steps, "save_steps": steps}
    return schedule | {"load_best_model_at_end": True}


def _require_trackers(names: list[str]) -> None:
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            raise RecipeError(f"cannot be {name!r}", "Use tensorboard, wandb or none.", source="training.report_to")
        if name in ("tensorboard", "wandb") and find_spec(name) is None:
            remedy = f"Run: pip install 'ctvlp[{name}]'."
            raise RecipeError(f"{name} is not installed", remedy, source="training.report_to")
