"""Metrics of shared words: BLEU, ROUGE and CIDEr-D, and the VLM3D challenge's variants of them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np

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

    def split(text: str) -> list[str]:
        return list(chain.from_iterable(map(split_word, text.rstrip().split(" "))))

    return [(split(candidate), split(reference)) for candidate, reference in pairs]


def bleu(pairs: Sequence[Pair]) -> Measure:
    """sacrebleu's corpus BLEU. A pair's score is its sentence BLEU."""
    from sacrebleu.metrics import BLEU

    def score(counts: Floats, order: int, *, sentence: bool = False) -> float:
        written, true, *ngrams = counts.astype(int).tolist()
        result = BLEU.compute_bleu(ngrams[:order], ngrams[4:][:order], written, true, "exp", None, sentence, order)
        return min(result.score / 100, 1.0)

    def summarise(sums: Floats) -> Metrics:
        return {f"bleu_{n}": score(sums, n) if sums[1] else None for n in _ORDERS}

    counts = _bleu_counts(tokens_13a(pairs))
    return Measure(counts, summarise, {"bleu_4": np.array([score(row, 4, sentence=True) for row in counts])})


def rouge(pairs: Sequence[Pair]) -> Measure:
    """rouge-score's F-measures, without stemming."""
    shared, totals, unread = [], [], 0
    for pair in pairs:
        written, true = (_ROUGE_WORD.findall(text.lower()) for text in pair)
        shared.append([_shared(written, true, 1), _shared(written, true, 2), _common_subsequence(written, true)])
        totals.append([len(written) + len(true), len(written[1:]) + len(true[1:]), len(written) + len(true)])
        unread += not true
    scores = ratio(2 * np.array(shared), np.array(totals), 0).T
    note = f"ROUGE reads only a-z and 0-9. References with neither, which score 0: {unread:,}."
    return mean_of(dict(zip(("rouge_1", "rouge_2", "rouge_l"), scores, strict=True)), [note] if unread else [])


def cider_d(pairs: Sequence[Pair]) -> Measure:
    """pycocoevalcap's CIDEr-D, from 0 to 10, with each n-gram weighted by its rarity among these references."""
    as_word = cache(lambda token: "" if is_empty(token) else token.lower())

    def words(tokens: list[str]) -> list[str]:
        return list(filter(None, map(as_word, tokens)))

    scores = _cider([(words(written), words(true)) for written, true in tokens_13a(pairs)])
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
    tokens = [(written.split(), true.split()) for written, true in pairs]
    spaced = ((written.split(" "), true.split(" ")) for written, true in pairs)
    common, *lengths = np.array([(_common_subsequence(*pair), *map(len, pair)) for pair in spaced]).T
    precision, recall = common / lengths
    rouge_l = ratio((1 + _VLM3D_ROUGE_BETA**2) * precision * recall, recall + _VLM3D_ROUGE_BETA**2 * precision, 0)
    note = "The VLM3D metrics leave out the challenge's METEOR, which is a Java program."
    means = mean_of({"vlm3d_rouge_l": rouge_l, "vlm3d_cider": _cider(tokens)}, [note])
    return [Measure(_bleu_counts(tokens), unsmoothed_bleu, {}), means]


def _ngrams(words: list[str], n: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(n)), strict=False)


def _shared(written: list[str], true: list[str], n: int) -> int:
    """The number of n-grams that both reports have."""
    first, second = Counter(_ngrams(written, n)), Counter(_ngrams(true, n))
    return sum(min(first[gram], second[gram]) for gram in first.keys() & second.keys())


def _bleu_counts(tokens: Tokens) -> Floats:
    """(pairs, 10): the two lengths, the shared n-grams for n from 1 to 4, and the candidate's n-grams for each n."""
    lengths = np.array([(len(written), len(true)) for written, true in tokens], np.float64)
    shared = [[_shared(written, true, n) for n in _ORDERS] for written, true in tokens]
    return np.hstack([lengths, shared, (lengths[:, :1] - np.arange(4)).clip(0)])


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
    count, cosines, is_defined = len(tokens), np.zeros((len(tokens), len(_ORDERS))), False
    squared_idf = [math.log(count / max(references, 1)) ** 2 for references in range(count + 1)]
    for n in _ORDERS:
        frequency = Counter(chain.from_iterable(set(_ngrams(true, n)) for _, true in tokens))
        is_defined |= min(frequency.values(), default=count) < count
        for row, pair in enumerate(tokens):
            written, true = (Counter(_ngrams(words, n)) for words in pair)
            weight = {gram: squared_idf[frequency.get(gram, 0)] for gram in chain(written, true)}
            dot = sum(min(written[gram], true[gram]) * true[gram] * weight[gram] for gram in written if gram in true)
            squares = (sum(times * times * weight[gram] for gram, times in side.items()) for side in (written, true))
            cosines[row, n - 1] = dot / math.sqrt(math.prod(squares)) if dot else 0
    gap = np.array([len(written) - len(true) for written, true in tokens])
    scores = _CIDER_SCALE * cosines.mean(1) * np.exp(-(gap**2) / (2 * _CIDER_SIGMA**2))
    return scores if is_defined else np.full(count, np.nan)
