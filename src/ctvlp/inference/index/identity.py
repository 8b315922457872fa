"""Which model made a vector: known by its weights and its preprocessing, wherever its files lie."""

import hashlib
import json
from typing import Any

import torch
from transformers import PreTrainedConfig

from ctvlp.core.files import StrPath
from ctvlp.inference.embedding import Embedder
from ctvlp.inference.placement import DType, load_on_device
from ctvlp.models import ContrastiveModel
from ctvlp.models.loading import load_config, load_processor

Identity = dict[str, Any]

_PROBE = "Ground-glass opacity, 4 mm, in the LEFT lung."


def as_embedder(model: StrPath | Embedder, device: torch.device, dtype: DType = None) -> Embedder:
    """A folder or a repo id is loaded onto `device`."""
    if isinstance(model, Embedder):
        return model
    load_config(model, kind=ContrastiveModel)
    return Embedder(load_on_device(model, device, dtype), load_processor(model))


def identity_of(embedder: Embedder) -> Identity:
    """All that decides a scan's or a text's vector, as plain JSON."""
    model, processor = embedder.model, embedder.processor
    weights = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():  # the rest are counters and flags
            weights.update(f"{name}{list(tensor.shape)}".encode())
            weights.update(tensor.float().contiguous().numpy(force=True).tobytes())
    words = [sorted(processor.tokenizer.get_vocab().items()), processor.tokenizer(_PROBE)["input_ids"]]
    grid, generic = processor.feature_extractor.grid_settings(), PreTrainedConfig().to_dict()
    tower = {name: value for name, value in model.config.vision_config.to_dict().items() if name not in generic}
    identity = {
        "weights": weights.hexdigest(),
        "tokenizer": hashlib.sha256(json.dumps(words).encode()).hexdigest(),
        "text_pooling": model.config.text_pooling,
        "max_text_length": processor.chunker.limit,
        "resampler_version": grid["version"],
        **processor.feature_extractor.settings(),
        **{f"vision_config.{name}": value for name, value in tower.items()},
    }
    return json.loads(json.dumps(identity))


def difference(recorded: Identity, present: Identity) -> str | None:
    """The first thing in which two models differ. A setting that only one release knows does not count."""
    return next((name for name, value in present.items() if recorded.get(name, value) != value), None)
