"""Any Hugging Face text model as an encoder: building it, loading it and pooling its states."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as hf_logging

from ctvlp.errors import ModelError
from ctvlp.models.backbones.partitioning import whole_weights

POOLINGS = ("cls", "mean", "last")
DEFAULT_TOKEN_LIMIT = 512


@whole_weights()
def build_text_encoder(config: PreTrainedConfig) -> PreTrainedModel:
    """A randomly initialised encoder."""
    encoder_class, options = _encoder_class(config)
    return encoder_class._from_config(config, **options)


def load_text_config(source: str, **overrides: Any) -> PreTrainedConfig:
    with loading(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if unknown := [name for name in overrides if not hasattr(config, name)]:
        raise ModelError(f"has no setting {unknown[0]!r}", "Correct model.text_config.", source=source)
    config.update(overrides | {"dtype": None})  # whatever it was saved in, it trains in the model's precision
    return config


def load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    with loading(source):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


@whole_weights()
def load_text_encoder(source: str, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The pretrained encoder. Heads and layers beyond `config` are dropped; a missing weight is an error."""
    encoder_class, options = _encoder_class(config)
    with loading(source):
        encoder, loaded = encoder_class.from_pretrained(
            source, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(loaded["missing_keys"]):
        raise ModelError(f"has no weight for {missing[0]}", "Check model.text_config against it.", source=source)
    return encoder


def token_limit(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> int:
    """How many tokens the encoder reads at once."""
    limit = tokenizer.model_max_length
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
        # RoBERTa's family numbers positions from after its padding id.
        return int(min(limit, positions - (2 if getattr(config, "pad_token_id", None) == 1 else 0)))
    return int(limit) if limit <= 100_000 else DEFAULT_TOKEN_LIMIT


def read_chunks(encoder: PreTrainedModel, input_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """States (texts, chunks, tokens, channels) and their mask, for ids with or without the axis of chunks."""
    if input_ids.ndim == 2:
        input_ids, mask = input_ids[:, None], mask[:, None]
    used = mask.sum(-1) > 0
    states = encoder(input_ids=input_ids[used], attention_mask=mask[used], return_dict=True).last_hidden_state
    return states.new_zeros(*mask.shape, states.shape[-1]).index_put((used,), states), mask


def pool(states: Tensor, mask: Tensor, how: str) -> Tensor:
    """One vector for each row of (texts, tokens, channels), on whichever side it is padded."""
    if how == "mean":
        return ((states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)).to(states.dtype)
    index = mask.argmax(1) if how == "cls" else mask.cumsum(1).argmax(1)
    return states[torch.arange(len(states), device=states.device), index]


def _encoder_class(config: PreTrainedConfig) -> tuple[type[PreTrainedModel], dict[str, Any]]:
    mapping = MODEL_FOR_TEXT_ENCODING_MAPPING if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING else MODEL_MAPPING
    encoder_class = mapping[type(config)]
    # BERT's pooler would get no gradient, which breaks DDP.
    has_pooler = "add_pooling_layer" in inspect.signature(encoder_class.__init__).parameters
    return encoder_class, {"add_pooling_layer": False} if has_pooler else {}


@contextmanager
def loading(source: str) -> Iterator[None]:
    """Name the model in any failure, and hold back the list of weights that an encoder has no use for."""
    verbosity = hf_logging.get_verbosity()
    hf_logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"this text model could not be loaded ({str(error).splitlines()[0]})",
            "Check the name and the connection, or use --set to name a folder that holds it with safetensors weights "
            "(the text tower is towers.text). `--preset small` needs only a small one.",
            source=source,
        ) from error
    finally:
        hf_logging.set_verbosity(verbosity)
