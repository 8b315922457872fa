"""Any Hugging Face text model as an encoder: building it, loading it and pooling its states."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ctvlp.errors import ModelError, did_you_mean
from ctvlp.models.pretrained import TEXT_REMEDY, load, load_weights, zero3_disabled

POOLINGS = ("cls", "mean", "last")
DEFAULT_TOKEN_LIMIT = 512


@zero3_disabled()
def build_text_encoder(config: PreTrainedConfig) -> PreTrainedModel:
    """A randomly initialised encoder."""
    encoder_class, options = _encoder_class(config)
    return encoder_class._from_config(config, **options)


def load_text_config(source: str, **overrides: Any) -> PreTrainedConfig:
    config = load(AutoConfig, source, TEXT_REMEDY)
    if unknown := [name for name in overrides if not hasattr(config, name)]:
        remedy = did_you_mean(unknown[0], config.to_dict()) or "Correct model.text_config."
        raise ModelError(f"has no setting {unknown[0]!r}", remedy, source=source)
    config.update(overrides | {"dtype": None})  # whatever it was saved in, it trains in the model's precision
    return config


@zero3_disabled()
def load_text_encoder(source: str, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The pretrained encoder. Heads and layers beyond `config` are dropped; a missing weight is an error."""
    encoder_class, options = _encoder_class(config)
    return load_weights(encoder_class, source, config=config, dtype=dtype, **options)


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
    if _trains_without_padding(encoder):
        return _placed(_unpadded_bert(encoder, input_ids[used], mask[used].bool()), used), mask
    states = encoder(input_ids=input_ids[used], attention_mask=mask[used], return_dict=True).last_hidden_state
    return _placed(states, used), mask


def _trains_without_padding(encoder: PreTrainedModel) -> bool:
    """On a CPU, BERT's matrix products are most of a small model's step, and padding is often half of a batch.

    With dropout the random draws would change, so that a resumed run could end with other weights.
    """
    is_plain_bert = type(encoder).__name__ == "BertModel" and not encoder.config.is_decoder
    is_watched = encoder._forward_hooks or encoder._forward_pre_hooks or encoder.is_activation_checkpointing
    if not is_plain_bert or is_watched or not encoder.training or encoder.device.type != "cpu":
        return False
    return not any(isinstance(layer, torch.nn.Dropout) and layer.p for layer in encoder.modules())


def _unpadded_bert(bert: Any, input_ids: Tensor, mask: Tensor) -> Tensor:
    """BERT's last states, with zeros on padding. Only attention has the texts side by side, and so sees any padding."""
    real = mask.flatten().nonzero()[:, 0]

    def padded(rows: Tensor) -> Tensor:
        return rows.new_zeros(mask.numel(), rows.shape[1]).index_copy_(0, real, rows).unflatten(0, mask.shape)

    states = bert.embeddings(input_ids[mask][None], position_ids=real[None] % mask.shape[1])[0]
    for layer in bert.encoder.layer:
        attention = layer.attention.self
        heads = attention.num_attention_heads, -1
        parts = (padded(project(states)) for project in (attention.query, attention.key, attention.value))
        query, key, value = (part.unflatten(2, heads).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        mixed = mixed.transpose(1, 2).reshape(mask.numel(), -1).index_select(0, real)
        states = layer.feed_forward_chunk(layer.attention.output(mixed, states))
    return padded(states)


@contextmanager
def recording_layers(encoder: PreTrainedModel, mask: Tensor, flags: Mapping[str, bool]) -> Iterator[dict[str, Any]]:
    """Collect the `hidden_states` and `attentions` that `flags` ask for, from a `read_chunks` inside the block."""
    layers: dict[str, Any] = {}

    def keep(_: Any, __: Any, output: Any) -> None:
        for name in (flag.removeprefix("output_") for flag in flags):
            rows = [_placed(layer, mask.sum(-1) > 0) for layer in output.get(name) or ()]
            joins_chunks = name == "hidden_states" and mask.ndim == 3
            layers[name] = tuple(layer.flatten(1, 2) if joins_chunks else layer for layer in rows) or None

    with ExitStack() as stack:
        if flags:
            stack.enter_context(eager_attention(encoder, flags.get("output_attentions")))
            ask = encoder.register_forward_pre_hook(lambda _, args, given: (args, {**given, **flags}), with_kwargs=True)
            stack.enter_context(ask)
            stack.enter_context(encoder.register_forward_hook(keep))
        yield layers


def _placed(rows: Tensor, used: Tensor) -> Tensor:
    return rows.new_zeros(*used.shape, *rows.shape[1:]).index_put((used,), rows)


@contextmanager
def eager_attention(model: PreTrainedModel, is_needed: bool | None) -> Iterator[None]:
    """Fused attention never forms its weights, so it cannot return them."""
    usual = model.config._attn_implementation
    if is_needed:
        model.set_attn_implementation("eager")
    try:
        yield
    finally:
        if is_needed:
            model.set_attn_implementation(usual)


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
