"""Metrics of shared words: BLEU, ROUGE and CIDEr-D, and the VLM3D challenge's variants of them."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ctvlp.evaluation.metrics.bootstrap import Floats, ratio
from ctvlp.evaluation.text.pairs import Measure, Metrics, Pair, is_empty, mean_of

Tokens = Sequence[tuple[list[str], list[str]]]
"""For each pair, the candidate's tokens and the reference's."""

_ORDERS = (1, 2, 3, 4)
_ROUGE_WORD = re.compile("[a-z0-9]+")
_CIDER_SIGMA = 6.0
_CIDER_SCALE = 10.0
_VLM3D_ROUGE_BETA = 1.2


def tokens_13a(pairs: Sequence[Pair]) -> Tokens:
    """As sacrebleu splits text. None of its rules reaches across a space, so each distinct word is split once."""
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

    tokenizer = Tokenizer13a()
    split_word = cache(lambda word: tokenizer(word).split())
    return _tokens(pairs, lambda text: chain.from_iterable(map(split_word, text.rstrip().split(" "))))


def _tokens(pairs: Sequence[Pair], split: Callable[[str], Iterable[str]]) -> Tokens:
    """Equal words share one string, which saves most of the memory."""
    return [(list(map(sys.intern, split(written))), list(map(sys.intern, split(true)))) for written, true in pairs]


def bleu(tokens: Tokens) -> Measure:
    """sacrebleu's corpus BLEU. A pair's score is its sentence BLEU."""
    from sacrebleu.metrics import BLEU

    def score(counts: Floats, order: int, *, sentence: bool = False) -> float:
        written, true, *ngrams = counts.astype(int).tolist()
        result = BLEU.compute_bleu(ngrams[:order], ngrams[4:][:order], written, true, "exp", None, sentence, order)
        return min(result.score / 100, 1.0)

    def summarise(sums: Floats) -> Metrics:
        return {f"bleu_{n}": score(sums, n) if sums[1] else None for n in _ORDERS}

    counts = _bleu_counts(tokens)
    return Measure(counts, summarise, {"bleu_4": np.array([score(row, 4, sentence=True) for row in counts])})


def rouge(pairs: Sequence[Pair]) -> Measure:
    """rouge-score's F-measures, without stemming."""
    tokens = _tokens(pairs, lambda text: _ROUGE_WORD.findall(text.lower()))
    lengths = _lengths(tokens)
    shared = [*_shared(tokens, 2).T, [_common_subsequence(*pair) for pair in tokens]]
    totals = [lengths.sum(1), (lengths - 1).clip(0).sum(1), lengths.sum(1)]
    scores, unread = ratio(2 * np.array(shared), np.array(totals), 0), np.count_nonzero(lengths[:, 1] == 0)
    note = f"ROUGE reads only a-z and 0-9. References with neither, which score 0: {unread:,}."
    return mean_of(dict(zip(("rouge_1", "rouge_2", "rouge_l"), scores, strict=True)), [note] if unread else [])


def cider_d(tokens: Tokens) -> Measure:
    """pycocoevalcap's CIDEr-D, from 0 to 10, with each n-gram weighted by its rarity among these references."""
    as_word = cache(lambda token: "" if is_empty(token) else token.lower())

    def words(text: list[str]) -> list[str]:
        return list(filter(None, map(as_word, text)))

    scores = _cider([(words(written), words(true)) for written, true in tokens])
    note = "CIDEr-D is undefined: it needs references that differ."
    return mean_of({"cider_d": scores}, [note] if np.isnan(scores).all() else [])


def vlm3d(pairs: Sequence[Pair]) -> list[Measure]:
    """The VLM3D challenge's metrics: pycocoevalcap's BLEU, ROUGE-L and CIDEr, on text that is split only at spaces."""

    def cleaned(text: str, *dropped: str) -> str:
        for part in ("\n", *dropped):
            text = text.replace(part, "")
        return text.replace(" . ", ".").replace(" .", ".")

    def unsmoothed_bleu(sums: Floats) -> Metrics:
        (written, true), matched, total = np.split(sums, [2, 6])
        brevity = np.exp(min(1 - true / written, 0)) if written else 0
        scores = brevity * ratio(matched, total, 0).cumprod() ** (1 / np.array(_ORDERS))
        named = zip([*_ORDERS, "mean"], [*scores, scores.mean()], strict=True)
        return {f"vlm3d_bleu_{name}": float(score) if true else None for name, score in named}

    pairs = [(cleaned(written, "<|eot_id|>", '"', "_"), cleaned(true)) for written, true in pairs]
    tokens = _tokens(pairs, str.split)
    spaced = ((written.split(" "), true.split(" ")) for written, true in pairs)
    common, *lengths = np.array([(_common_subsequence(*pair), *map(len, pair)) for pair in spaced]).T
    precision, recall = common / lengths
    rouge_l = ratio((1 + _VLM3D_ROUGE_BETA**2) * precision * recall, recall + _VLM3D_ROUGE_BETA**2 * precision, 0)
    note = "The VLM3D metrics leave out the challenge's METEOR, which is a Java program."
    means = mean_of({"vlm3d_rouge_l": rouge_l, "vlm3d_cider": _cider(tokens)}, [note])
    return [Measure(_bleu_counts(tokens), unsmoothed_bleu, {}), means]


def _ngram_counts(tokens: Tokens, longest: int) -> Iterator[tuple[csr_array, csr_array]]:
    """For n from 1 to `longest`, how often each candidate and each reference has each n-gram: (pairs, n-grams)."""
    texts = list(chain.from_iterable(tokens))
    numbers = {word: number for number, word in enumerate(dict.fromkeys(chain.from_iterable(texts)))}
    words = np.fromiter(map(numbers.get, chain.from_iterable(texts)), np.int64)
    owners = np.repeat(np.arange(len(texts), dtype=np.int32), list(map(len, texts)))
    grams, ends = words, np.arange(len(words), dtype=np.int32)
    has_next = np.diff(owners, append=-1) == 0
    for n in range(1, longest + 1):
        if n > 1:
            goes_on = has_next[ends]
            ends = ends[goes_on] + 1
            grams = pd.factorize(grams[goes_on] * len(numbers) + words[ends])[0]
        counts = csr_array((np.ones(len(ends)), (owners[ends], grams)), (len(texts), grams.max(initial=0) + 1))
        yield counts[::2], counts[1::2]


def _shared(tokens: Tokens, longest: int) -> Floats:
    """(pairs, longest): the number of n-grams that both reports have."""
    return np.column_stack([written.minimum(true).sum(1) for written, true in _ngram_counts(tokens, longest)])


def _lengths(tokens: Tokens) -> Floats:
    return np.array([(len(written), len(true)) for written, true in tokens], np.float64)


def _bleu_counts(tokens: Tokens) -> Floats:
    """(pairs, 10): the two lengths, the shared n-grams for n from 1 to 4, and the candidate's n-grams for each n."""
    lengths = _lengths(tokens)
    return np.hstack([lengths, _shared(tokens, 4), (lengths[:, :1] - np.arange(4)).clip(0)])


def _common_subsequence(first: list[str], second: list[str]) -> int:
    """The length of the longest one. A row of the usual table is one integer, with a zero bit wherever it rises."""
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    row = full = (1 << len(first)) - 1
    for word in second:
        if matched := row & places.get(word, 0):
            row = (row + matched | row - matched) & full
    return len(first) - row.bit_count()


def _cider(tokens: Tokens) -> Floats:
    """Each pair's CIDEr-D. NaN if all references have the same n-grams, since none then has any weight."""
    count, cosines, is_defined = len(tokens), [], False
    for written, true in _ngram_counts(tokens, 4):
        frequency = (true > 0).sum(0)
        is_defined |= ((frequency > 0) & (frequency < count)).any()
        weights = np.log(count / frequency.clip(1)) ** 2
        norms = np.sqrt((written.power(2) @ weights) * (true.power(2) @ weights))
        cosines.append(ratio((written.minimum(true) * true) @ weights, norms, 0))
    gap = np.subtract(*_lengths(tokens).T)
    scores = _CIDER_SCALE * np.mean(cosines, axis=0) * np.exp(-(gap**2) / (2 * _CIDER_SIGMA**2))
    return scores if is_defined else np.full(count, np.nan)
