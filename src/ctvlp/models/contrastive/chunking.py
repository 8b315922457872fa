"""Text of any length as tokens, without losing any of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ctvlp.errors import ModelError
from ctvlp.reports import split_sentences


@dataclass
class Chunker:
    """Fits text to an encoder that reads `limit` tokens. It cuts between sentences, so a negation keeps its finding."""

    tokenizer: PreTrainedTokenizerBase
    limit: int
    prefix: str = ""  # goes before each chunk

    def __post_init__(self) -> None:
        self.room = self.limit - self.tokenizer.num_special_tokens_to_add()
        if self.room < 4:
            raise ModelError(f"{self.limit} tokens leave no room for text", "Raise it.", source="max_text_length")

    def encode(self, texts: Sequence[str], truncate: bool = False, pad_to_limit: bool = False) -> tuple[Tensor, Tensor]:
        """Token ids and their mask: (texts, tokens) if every text fits, otherwise (texts, chunks, tokens)."""
        chunks = self.chunks(texts, truncate)
        longest = self.limit if pad_to_limit else max(len(ids) for parts in chunks.values() for ids in parts)
        shape = len(texts), max(map(len, chunks.values())), longest
        input_ids, mask = np.full(shape, self._padding, np.int64), np.zeros(shape, np.int64)
        for row, text in enumerate(texts):
            for index, ids in enumerate(chunks[text]):
                input_ids[row, index, : len(ids)] = ids
                mask[row, index, : len(ids)] = 1
        return torch.from_numpy(input_ids).squeeze(1), torch.from_numpy(mask).squeeze(1)

    def chunks(self, texts: Sequence[str], truncate: bool = False) -> dict[str, list[list[int]]]:
        """For each distinct text, the token ids of its chunks, unpadded."""
        distinct = list(dict.fromkeys(texts))
        return {
            text: [ids] if len(ids) <= self.limit else self._ids(self.split(text))
            for text, ids in zip(distinct, self._ids(distinct, truncate), strict=True)
        }

    def split(self, text: str) -> list[str]:
        """Runs of whole sentences that each fit. Only a sentence that alone is too long is cut."""
        runs: list[list[str]] = []
        room = -1
        for sentence, length in zip(*_measured_sentences(self.tokenizer, text), strict=True):
            if length > room:
                runs.append([])
                room = self.room
            runs[-1].append(sentence)
            room -= length
        return [part for run in runs for part in self._halve(" ".join(run))]

    def sample(self, text: str, dropout: float, rng: np.random.Generator) -> str:
        """Random sentences that fit together, in the text's order. All but one may drop out."""
        sentences, lengths = _measured_sentences(self.tokenizer, text)
        if not dropout and sum(lengths) <= self.room:
            return text
        kept, room = list[int](), self.room
        for index in rng.permutation(len(sentences)):
            if not kept or (lengths[index] <= room and rng.random() >= dropout):
                kept.append(index)
                room -= lengths[index]
        return " ".join(sentences[index] for index in sorted(kept))

    def _halve(self, text: str) -> list[str]:
        if len(text) < 2 or _lengths(self.tokenizer, [self.prefix + text])[0] <= self.room:
            return [text]
        space = text.rfind(" ", len(text) // 4, len(text) // 2 + 1)
        middle = space if space > 0 else len(text) // 2
        return self._halve(text[:middle].strip()) + self._halve(text[middle:].strip())

    def _ids(self, texts: Sequence[str], truncate: bool = False) -> list[list[int]]:
        cut = {"truncation": True, "max_length": self.limit} if truncate else {}
        encoded = self.tokenizer([self.prefix + text for text in texts], verbose=False, **cut)
        # A tokenizer that adds no special tokens turns "" into nothing, which no encoder can read.
        return [ids or [self._padding] for ids in encoded["input_ids"]]

    @property
    def _padding(self) -> int:
        return self.tokenizer.pad_token_id or 0


@lru_cache(maxsize=4096)
def _measured_sentences(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[list[str], list[int]]:
    sentences = split_sentences(text) or [text]
    return sentences, _lengths(tokenizer, sentences)


def _lengths(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[int]:
    return [len(ids) for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]
