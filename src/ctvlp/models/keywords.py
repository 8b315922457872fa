"""Objecting to keywords that would otherwise be ignored without a word."""

from collections.abc import Collection, Iterable
from dataclasses import fields
from typing import Any, Self

from transformers import AutoConfig, PreTrainedConfig

from ctvlp.core.validation import unknown_names
from ctvlp.errors import ModelError, did_you_mean, warn

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
"""The keywords of `from_pretrained` that hold for any repo."""
REPO_OPTIONS = (*HUB_OPTIONS, "revision", "subfolder")
LOADING_OPTIONS = (*REPO_OPTIONS, "trust_remote_code", "code_revision", "return_unused_kwargs", "name_or_path")

_SET_BY_TRANSFORMERS = (
    *("attn_implementation", "experts_implementation", "num_labels", "quantization_config", "torch_dtype"),
    *("use_cache", "tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "gradient_checkpointing"),
)


def only(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in names and value is not None}


def refuse_unknown(owner: str, names: Iterable[str], known: Collection[str]) -> None:
    for name, remedy in unknown_names(names, known).items():
        raise ModelError(f"{owner} has no setting {name!r}", remedy)


def warn_of_unknown(owner: str, names: Iterable[str], known: Collection[str]) -> list[str]:
    """Warn of each public name that is not `known`, and return those."""
    unknown = unknown_names([name for name in names if not name.startswith("_")], known)
    for name, remedy in unknown.items():
        warn(f"{owner} has no setting {name!r}, so it has no effect. {remedy}")
    return list(unknown)


def misspelt(names: Iterable[str], known: Collection[str], cutoff: float = 0.85) -> list[str]:
    """Those of `names` that are nearly a known one: for places that also take keywords which cannot be listed."""
    return [name for name in names if name not in known and did_you_mean(name, known, cutoff)]


def field_names(owner: Any) -> list[str]:
    return [item.name for item in fields(owner)]


def config_keywords(config: type[PreTrainedConfig]) -> list[str]:
    return sorted({*field_names(config), *PreTrainedConfig().to_dict()})


def text_config_from(settings: dict[str, Any] | None, default_type: str) -> PreTrainedConfig:
    """The config of a Hugging Face model. Saved ones hold old keywords too, but always beside the right ones."""
    settings = {"model_type": default_type, **(settings or {})}
    config = AutoConfig.for_model(**settings)
    known = [*config_keywords(type(config)), *config.attribute_map]
    doubtful = misspelt(settings.keys() - known, [name for name in field_names(config) if name not in settings])
    warn_of_unknown(type(config).__name__, doubtful, known)
    return config


class CheckedConfig(PreTrainedConfig):
    """transformers keeps any keyword as an attribute, so a misspelt one would silently leave the default in force."""

    def __post_init__(self, **kwargs: Any) -> None:
        # A saved config may hold notes of the user's own.
        self._warn_of(misspelt(kwargs, field_names(self), 0.75) if self.transformers_version else kwargs)
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        loaded = super().from_dict(config_dict, **kwargs)
        if not kwargs.get("return_unused_kwargs") and "_from_pipeline" not in kwargs:  # or the model gets them next
            cls._warn_of(misspelt(kwargs, field_names(cls), 0.8))  # AutoTokenizer passes its own keywords here too
        return loaded

    @classmethod
    def _warn_of(cls, names: Iterable[str]) -> None:
        others = (*_SET_BY_TRANSFORMERS, *LOADING_OPTIONS)
        if names := [name for name in names if name not in others and not hasattr(cls, name)]:
            warn_of_unknown(cls.__name__, names, config_keywords(cls))
