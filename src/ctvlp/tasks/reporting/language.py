"""The reporter's causal language model: loading it, narrowing its output, LoRA, and saving it as an adapter."""

import copy
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError
from ctvlp.models.backbones.text import load_text_config
from ctvlp.models.keywords import HUB_OPTIONS, only
from ctvlp.models.pretrained import find_file, load_weights, zero3_disabled
from ctvlp.tasks.reporting.configuration_reporter import CTReporterConfig

PREFIX = "language_model."
BASE_SAMPLE = "base_sample"
"""An adapter keeps a few values of its base weights under this name, to recognise them on loading."""
_SAMPLE_SIZE = 4096
_TOLERANCE = 0.005  # just above the worst rounding to bfloat16


def load_language_config(source: str, **overrides: Any) -> PreTrainedConfig:
    config = load_text_config(source, **overrides)
    # BERT and BART have a causal head too, but their checkpoints were not trained with it.
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or not getattr(config, "is_decoder", True):
        remedy = "Set towers.text to one, such as Qwen/Qwen2.5-7B-Instruct or HuggingFaceTB/SmolLM2-135M-Instruct."
        raise ModelError(f"is a {config.model_type} model, not a causal language model", remedy, source=source)
    config = config.get_text_config(decoder=True)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    return config


@zero3_disabled()
def load_language_model(source: str, config: PreTrainedConfig, needs_head: bool = True, **options: Any) -> Any:
    """Layers beyond `config` are dropped; a missing weight is an error."""

    def unused(model: PreTrainedModel) -> tuple[str, ...]:
        head = None if needs_head else model.get_output_embeddings()
        return tuple(f"{name}." for name, layer in model.named_modules() if layer is head)

    return load_weights(AutoModelForCausalLM, source, unused=unused, config=copy.deepcopy(config), **options)


def narrow_output(model: PreTrainedModel, count: int, token_ids: Tensor | None = None) -> None:
    """Give the model an untied output layer for `count` tokens. It starts from the rows of `token_ids`."""
    whole = model.get_output_embeddings()
    head: Any = nn.Linear(whole.in_features, count, bias=whole.bias is not None)
    if token_ids is not None:
        head.load_state_dict({name: rows[token_ids] for name, rows in whole.state_dict().items()})
        head._is_hf_initialized = True
    model.set_output_embeddings(head)
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def add_lora(model: PreTrainedModel, rank: int, alpha: float, dropout: float) -> None:
    """Add LoRA to each linear layer but the output, in place."""
    from peft import LoraConfig, inject_adapter_in_model

    head = model.get_output_embeddings()
    layers = {
        name: layer for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D) and layer is not head
    }
    settings = LoraConfig(
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    # peft would round LoRA's starting values to the type of the layer that it wraps.
    stored = {layer: layer.weight for layer in layers.values()}
    for layer, weight in stored.items():
        layer.weight = nn.Parameter(torch.zeros((), device=weight.device).expand(weight.shape))
    inject_adapter_in_model(settings, model)
    for layer, weight in stored.items():
        layer.weight = weight


def merge_lora(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`model`'s weights with each LoRA update added in. It works on a state dict, which is what ZeRO-3 gathers."""
    from peft.tuners.lora import LoraLayer

    merged = dict(weights)
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            down, up = (merged.pop(f"{name}.lora_{side}.default.weight").cpu() for side in "AB")
            update = layer.scaling["default"] * up.float() @ down.float()
            base = merged.pop(f"{name}.base_layer.weight").cpu()
            dtype = torch.promote_types(base.dtype, up.dtype)  # a 16-bit sum would lose most of a small update
            merged[f"{name}.weight"] = (base + (update.T if isinstance(layer.base_layer, Conv1D) else update)).to(dtype)
    return {name.replace(".base_layer.", "."): tensor for name, tensor in merged.items()}


def without_base(weights: dict[str, Tensor], trained: Collection[str]) -> dict[str, Tensor]:
    """A reporter's `weights` as an adapter: of the language model's, only the `trained` ones and a `BASE_SAMPLE`."""
    kept = [name for name in weights if not name.startswith(PREFIX) or name.removeprefix(PREFIX) in trained]
    return {name: weights[name] for name in kept} | {BASE_SAMPLE: _sample(weights)}


def with_base(adapter: dict[str, Tensor], base: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """An adapter's weights over those of `base`, which must be the ones that it was trained on."""
    expected, found = (sample.float().cpu() for sample in (adapter[BASE_SAMPLE], _sample(base)))
    if found.shape != expected.shape or (found - expected).norm() > _TOLERANCE * expected.norm():
        remedy = "Use the original ones. from_pretrained takes their folder as language_model_path."
        raise ModelError(f"the adapter was trained on other weights than {origin} holds", remedy)
    return base | {name: tensor for name, tensor in adapter.items() if name != BASE_SAMPLE}


def read_adapter(source: str, repo: dict[str, Any]) -> dict[str, Tensor] | None:
    """The saved weights, if they are an adapter. A LoRA run's checkpoint is one, even without `adapter_only`."""
    path = find_file(source, "model.safetensors", **repo)
    with suppress(SafetensorError):  # ordinary loading then reports the damage
        if path and BASE_SAMPLE in set(safe_open(path, "pt").keys()):
            return load_file(path)
    return None


def load_base(
    adapter: dict[str, Tensor], source: str, config: CTReporterConfig, folder: StrPath | None, options: dict[str, Any]
) -> dict[str, Tensor]:
    """The whole state dict of the adapter from `source`. Its language model comes from `folder`, or by its repo id."""
    if not (origin := str(folder or config.language_model_id or "")):
        remedy = "Give from_pretrained that folder as language_model_path."
        raise ModelError("is a checkpoint without its language model, which came from a folder", remedy, source=source)
    loading = only(options, HUB_OPTIONS) | {"dtype": options.get("dtype") or "auto"}
    try:
        base = load_language_model(origin, config.text_config, needs_head=not config.limit_vocabulary, **loading)
    except ModelError as error:
        remedy = "Fetch that model, or give from_pretrained its folder as language_model_path."
        cause = f"is an adapter, and its language model {origin} could not be loaded"
        raise ModelError(cause, remedy, source=source) from error
    weights = {}
    for name, tensor in base.state_dict().items():
        if name not in base.all_tied_weights_keys:  # a tied copy would differ from embeddings that were trained
            layer, _, kind = f"{PREFIX}{name}".rpartition(".")
            is_wrapped = f"{layer}.lora_A.default.weight" in adapter
            weights[f"{layer}.base_layer.{kind}" if is_wrapped else f"{layer}.{kind}"] = tensor
    return with_base(adapter, weights, origin)


def _sample(weights: dict[str, Tensor]) -> Tensor:
    name = max(name for name in weights if name.endswith(".base_layer.weight"))
    return weights[name].flatten()[:_SAMPLE_SIZE].clone()
