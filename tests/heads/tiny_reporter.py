"""A reporter that trains in a second, with nothing to download."""

import tempfile
from functools import cache

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

from ctvlp.tasks.reporting import CTReporterModel, CTReporterProcessor
from tests import tiny

TOKENS = {"token_grid": [1, 1, 2], "embedding_token": True}
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_VOCABULARY = ["<s>", "</s>", *sorted(ByteLevel.alphabet())]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 1024}
_GATED = {"intermediate_size": 32, "num_key_value_heads": 1}
ARCHITECTURES = {
    "llama": _GATED | {"tie_word_embeddings": False},
    "qwen2": _GATED | {"tie_word_embeddings": True},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def save_language_model(folder, architecture="llama", seed=0):
    """One token a byte. The end token also pads, and GPT-2 has no chat template."""
    torch.manual_seed(seed)
    ids = {"vocab_size": len(_VOCABULARY), "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model(architecture, initializer_range=0.3, **ids, **_SIZES, **ARCHITECTURES[architecture])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    vocab = {token: index for index, token in enumerate(_VOCABULARY)}
    tokenizer = GPT2Tokenizer(vocab, [], bos_token="<s>", eos_token="</s>", unk_token="</s>", pad_token="</s>")
    tokenizer.chat_template = None if architecture == "gpt2" else TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


@cache
def _folder():
    return tempfile.TemporaryDirectory()


@cache
def language_model(architecture="llama"):
    return save_language_model(f"{_folder().name}/{architecture}", architecture)


def processor(architecture="llama", **settings):
    settings = TOKENS | {"prompt": "Report.", "max_report_tokens": 48} | settings
    return CTReporterProcessor.from_encoder(tiny.processor(), language_model(architecture), **settings)


def model(method="t3d", backbone="resnet", architecture="llama", **settings):
    source = language_model(architecture)
    built = CTReporterModel.from_encoder(tiny.model(method, backbone), source, **TOKENS | {"lora_rank": 2} | settings)
    built.generation_config.max_new_tokens = 12
    return built


def assignments(source=None, **more):
    """`--set` arguments for three steps of the `reporter` recipe, from the `trained` fixture."""
    settings = {
        "towers.text": source or language_model(),
        "model.lora_rank": 2,
        "model.projector_share": 0.34,
        "processor.max_report_tokens": 48,
        "training.max_steps": 3,
        "training.warmup_steps": 0,
        "training.per_device_train_batch_size": 4,
        "training.save_strategy": "no",
    } | {key.replace("__", "."): value for key, value in more.items()}
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
