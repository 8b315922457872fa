"""Hashes that identify a model by its weights and preprocessing, wherever its files are."""

import hashlib
import json
from collections.abc import Hashable
from importlib.metadata import version
from typing import Any

import torch
from transformers import PreTrainedConfig

from ctvlp.inference.journal import digest
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor

Identity = dict[str, Any]

_PROBE = "Ground-glass opacity, 4 mm, in the LEFT lung."
_ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "scaling")
"""What peft changes in a layer without touching a weight."""


def model_identity(model: ScanModel, processor: ScanProcessor) -> Identity:
    """Hashes of the weights and the tokenizer, with the grid's settings. Indexes store it, so it must not change."""
    weights = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():  # the rest are counters and flags
            weights.update(f"{name}{list(tensor.shape)}".encode())
            weights.update(tensor.float().contiguous().numpy(force=True).tobytes())
    tokenizer, grid = processor.tokenizer, processor.feature_extractor
    words = [sorted(tokenizer.get_vocab().items()), tokenizer(_PROBE)["input_ids"]] if callable(tokenizer) else []
    return {
        "weights": weights.hexdigest(),
        "tokenizer": hashlib.sha256(json.dumps(words).encode()).hexdigest(),
        "resampler_version": grid.grid_settings()["version"],
        **grid.settings(),
    }


def embedding_identity(model: Any, processor: Any) -> Identity:
    """All that decides a contrastive model's vector of a scan or a text, as plain JSON."""
    generic = PreTrainedConfig().to_dict()
    tower = {name: value for name, value in model.config.vision_config.to_dict().items() if name not in generic}
    settings = {"text_pooling": model.config.text_pooling, "max_text_length": processor.chunker.limit}
    settings |= {f"vision_config.{name}": value for name, value in tower.items()}
    return json.loads(json.dumps(model_identity(model, processor) | settings))


def model_digest(model: ScanModel, processor: ScanProcessor) -> str:
    """For resuming a run: it also changes with the precision, any setting and ctvlp's version."""
    return digest(
        version("ctvlp"),
        model_identity(model, processor),
        model.dtype,
        model.config.to_json_string(),
        getattr(model, "generation_config", None),
        processor.saved_settings(),
        getattr(processor.tokenizer, "chat_template", None),
    )


def fingerprint(model: ScanModel, *, text_only: bool = False) -> Hashable:
    """A quick check, on the model's device, of whether a model in memory has been trained or adapted meanwhile.

    Version counters would be cheaper, but they miss writes through `.data`, which is how adapters are merged.
    """
    parts: list[Hashable] = [model.config.to_json_string(use_diff=False)]
    for name, module in model.named_modules():
        if text_only and "vision_model" in name.split("."):
            continue
        parts += [name, repr([vars(module).get(switch) for switch in _ADAPTER_SWITCHES])]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            rows = torch.atleast_2d(tensor.detach()).flatten(1).float()
            with torch.autocast(rows.device.type, enabled=False):
                sums = rows @ torch.linspace(1, 2, rows.shape[1], device=rows.device)
            parts.append(hash(sums.numpy(force=True).tobytes()))
    return tuple(parts)
