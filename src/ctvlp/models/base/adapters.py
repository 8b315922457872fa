"""Folders that peft saved: an adapter, and the name of the model that it changes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError
from ctvlp.models.keywords import HUB_OPTIONS, only
from ctvlp.models.pretrained import find_file, reading

_SAVE_MERGED = "Or save it as a whole model, with model.merge_and_unload().save_pretrained(folder)."
_SAVE_AGAIN = "Save the adapter again, or copy its files back from the original."


@dataclass
class Adapter:
    source: str
    base: str
    weights: Path

    def merged_into(self, model: Any) -> Any:
        """`model` with the adapter added into its weights, so that it is an ordinary model again."""
        from peft import PeftModel, get_peft_model_state_dict  # takes seconds to import

        with reading(self.source, _SAVE_AGAIN), torch.random.fork_rng(devices=[]):
            saved = load_file(self.weights).keys()
            adapted = PeftModel.from_pretrained(model, self.weights.parent, torch_device="cpu")
            needed = get_peft_model_state_dict(adapted, save_embedding_layers=False).keys()
            if unmatched := sorted((needed - saved) | (saved - needed - adapted.state_dict().keys())):
                cause = f"this adapter and its model {self.base} disagree about {unmatched[0]}"
                raise ModelError(cause, _SAVE_AGAIN, source=self.source)
            model = adapted.merge_and_unload().requires_grad_(True)
        model.name_or_path = model.config.name_or_path = self.source
        return model


def find_adapter(source: StrPath | None, **options: Any) -> Adapter | None:
    """The adapter in a folder or a repo, or None if it holds none, or whole weights too."""
    if source is None or not (file := find_file(source, "adapter_config.json", **options)):
        return None
    if any(find_file(source, name, **options) for name in ("model.safetensors", "model.safetensors.index.json")):
        return None
    with reading(source, _SAVE_AGAIN):
        base = json.loads(file.read_bytes()).get("base_model_name_or_path")
    hub = only(options, HUB_OPTIONS)
    if not base or not any(find_file(base, name, **hub) for name in ("config.json", "adapter_config.json")):
        cause = f"is an adapter, and its model {base} cannot be found" if base else "is an adapter that names no model"
        remedy = f"Give that model's folder as base_model_name_or_path in adapter_config.json. {_SAVE_MERGED}"
        raise ModelError(cause, remedy, source=source)
    if Path(base).resolve() == Path(source).resolve():
        raise ModelError("is an adapter that names itself as its model", _SAVE_MERGED, source=source)
    if not (weights := find_file(source, "adapter_model.safetensors", **options)):
        raise ModelError("holds no adapter_model.safetensors, and pickles are never loaded", _SAVE_AGAIN, source=source)
    return Adapter(str(source), base, weights)


def holder_of(file: str, source: StrPath, **options: Any) -> StrPath:
    """`source`, or the model beneath it if it is an adapter without that file."""
    if not find_file(source, file, **options) and (adapter := find_adapter(source, **options)):
        return holder_of(file, adapter.base, **only(options, HUB_OPTIONS))
    return source


def hold_statistics(norm: nn.Module, _: Any) -> None:
    """A forward pre-hook. peft saves nothing of a layer that does not train, so its statistics must not move."""
    if norm.weight is None or not norm.weight.requires_grad:
        norm.training = False
