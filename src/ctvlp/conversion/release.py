"""What describes a released model, and the reader of its makers' weights."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ctvlp.errors import ModelError, warn
from ctvlp.hub.terms import Source
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig

_NOT_IN_TENSORS = (
    *("num_attention_heads", "hidden_act", "layer_norm_eps", "pad_token_id"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "attention_window"),
)


class Rule(NamedTuple):
    """Our weight whose name matches `ours` is the makers' tensor `theirs`, after `change`. `theirs` may use groups."""

    ours: str
    theirs: str
    change: Callable[[Tensor], Tensor] = torch.clone


class Weights:
    """A state dict in a safetensors file or a PyTorch pickle. Of a pickle, only tensors are ever loaded.

    Args:
        path: The file.
        remedy: What to tell a user whose file is not the expected one.
    """

    def __init__(self, path: Path, remedy: str) -> None:
        self.path, self._remedy, self._used = path, remedy, set[str]()
        try:
            is_pickle = path.suffix.lower() != ".safetensors"
            loaded: Any = torch.load(path, map_location="cpu", weights_only=True) if is_pickle else load_file(path)
        except UnpicklingError as error:
            raise self.misfit("is no file of tensors alone, and nothing else is ever unpickled") from error
        except Exception as error:  # a damaged file fails in a dozen ways
            cause = str(error).partition(".")[0] or "it ends early"
            raise self.misfit(f"cannot be read as weights ({cause})") from error
        if not isinstance(loaded, Mapping):
            raise self.misfit("holds no state dict")
        if stray := [name for name, item in loaded.items() if not (isinstance(name, str) and torch.is_tensor(item))]:
            raise self.misfit(f"its entry {stray[0]!r} is no tensor")
        self._tensors: Mapping[str, Tensor] = loaded

    def take(self, name: str) -> Tensor:
        """A tensor, which now counts as used."""
        if name not in self._tensors:
            raise self.misfit(f"has no tensor {name}")
        if not self._tensors[name].isfinite().all():
            raise self.misfit(f"its {name} holds values that are not finite")
        self._used.add(name)
        return self._tensors[name]

    def shape(self, name: str, axes: int) -> torch.Size:
        if len(shape := self.take(name).shape) != axes:
            raise self._misshapen(name)
        return shape

    def count(self, template: str) -> int:
        """How many layers there are: for how many of 0, 1, 2… in `template`'s {} there is a tensor."""
        self.take(template.format(0))
        return next(index for index in itertools.count() if template.format(index) not in self._tensors)

    def converted(self, like: Mapping[str, Tensor], rules: Sequence[Rule]) -> dict[str, Tensor]:
        """A tensor for each in `like`, of its shape and type, by the first rule that matches its name."""
        result = {}
        for name, target in like.items():
            match, rule = next((match, rule) for rule in rules if (match := re.fullmatch(rule.ours, name)))
            tensor = self.take(source := match.expand(rule.theirs))
            try:
                result[name] = rule.change(tensor.to(target.dtype)).contiguous()
            except (RuntimeError, IndexError) as error:
                raise self._misshapen(source) from error
            if result[name].shape != target.shape:
                raise self._misshapen(source)
        return result

    def left_over(self, unused: Sequence[str]) -> list[str]:
        """The names of the tensors that were not used. One that matches no pattern in `unused` is an error."""
        left = sorted(self._tensors.keys() - self._used)
        if unknown := [name for name in left if not any(re.fullmatch(pattern, name) for pattern in unused)]:
            more = f", and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            raise self.misfit(f"holds tensors that this model has no place for: {', '.join(unknown[:5])}{more}")
        return left

    def misfit(self, cause: str) -> ModelError:
        return ModelError(cause, self._remedy, source=self.path)

    def _misshapen(self, name: str) -> ModelError:
        return self.misfit(f"its {name} has the shape {tuple(self._tensors[name].shape)}, which does not fit the rest")


@dataclass(frozen=True)
class Release:
    """A released model.

    Args:
        repo_id, filename: Where its weights are on the Hub.
        tokenizer_id, tokenizer_revision: Where its tokenizer and its text encoder's config are.
        tokenizer_size, tokenizer_words: How a copy of that tokenizer is told from another: its count of tokens, and
            some that are whole in it.
        config: Makes our config from the weights and the text encoder's `config.json`, which may be empty.
        rules: For each of our weights, the makers' tensor that it comes from.
        unused: Patterns for the makers' tensors that our model has no use for.
        load_tokenizer: Reads the tokenizer from a folder.
        volume_settings: The makers' preprocessing, as keywords of `CTVolumeProcessor`.
        max_text_length: Gives the tokens that the makers read of a text.
        sources: The licence terms, which every model that is trained from this one inherits.
        notice: The card's opening, in Markdown: the makers' credit and their limits of use.
        processor_settings: Those that a new copy gets, where stored ones keep another default.
        other_files: Those that are downloaded with the weights.
    """

    model: type[ContrastiveModel]
    processor: type[ContrastiveProcessor]
    repo_id: str
    filename: str
    tokenizer_id: str
    tokenizer_revision: str | None
    tokenizer_size: int
    tokenizer_words: Sequence[str]
    config: Callable[[Weights, dict[str, Any]], ContrastiveConfig]
    rules: Sequence[Rule]
    unused: Sequence[str]
    load_tokenizer: Callable[[Path], PreTrainedTokenizerBase]
    volume_settings: dict[str, Any]
    max_text_length: Callable[[Weights], int]
    sources: Sequence[Source]
    notice: str
    processor_settings: dict[str, Any] = field(default_factory=dict)
    other_files: Sequence[str] = ()


def bert_settings(weights: Weights, prefix: str, stated: dict[str, Any]) -> dict[str, Any]:
    """The config fields of a BERT or its kin under `prefix`: sizes from the tensors, and the rest as `stated`."""
    vocabulary, width = weights.shape(f"{prefix}embeddings.word_embeddings.weight", 2)
    if stated.get("hidden_size") != width:  # then it describes some other encoder
        stated = {}
        if width != 768:
            warn("No config.json beside the tokenizer describes this text encoder, so it is taken to have 12 heads.")
    return {name: stated[name] for name in _NOT_IN_TENSORS if name in stated} | {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": weights.shape(f"{prefix}encoder.layer.0.intermediate.dense.weight", 2)[0],
        "num_hidden_layers": weights.count(prefix + "encoder.layer.{}.intermediate.dense.weight"),
        "max_position_embeddings": weights.shape(f"{prefix}embeddings.position_embeddings.weight", 2)[0],
        "type_vocab_size": weights.shape(f"{prefix}embeddings.token_type_embeddings.weight", 2)[0],
    }
