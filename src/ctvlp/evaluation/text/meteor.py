"""METEOR, by nltk, with each distinct word stemmed and looked up once."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from ctvlp.core.files import StrPath
from ctvlp.evaluation.text.pairs import Measure, mean_of
from ctvlp.evaluation.text.tokens import Tokens
from ctvlp.evaluation.text.wordnet import HOW_TO_GET_WORDNET, find_wordnet, load_wordnet


def meteor(tokens: Tokens, wordnet: StrPath | Literal[False] | None = None) -> Measure:
    from nltk.stem.porter import PorterStemmer
    from nltk.translate.meteor_score import single_meteor_score

    stemmer, reader = SimpleNamespace(stem=cache(PorterStemmer().stem)), _reader(lambda _: set())
    if wordnet is False:
        note = "METEOR ran without synonyms, as asked."
    elif path := find_wordnet(wordnet):
        synonyms, in_use = load_wordnet(path).synonyms, {stemmer.stem(word.lower()) for word in tokens.words}
        reader = _reader(lambda stem: synonyms(stem) & in_use)  # nltk looks up stems, not words
        note = "METEOR ran with WordNet's synonyms."
    else:
        note = f"METEOR ran without synonyms, because WordNet was not found. {HOW_TO_GET_WORDNET}"
    pairs = ([[tokens.words[number] for number in report] for report in pair] for pair in tokens.pairs())
    scores = [single_meteor_score(true, written, stemmer=stemmer, wordnet=reader) for written, true in pairs]
    return mean_of({"meteor": np.array(scores)}, [note])


def _reader(synonyms: Callable[[str], set[str]]) -> Any:
    """What nltk asks of a WordNet: the names of the lemmas of a word's synsets."""

    @cache
    def synsets(word: str) -> list[SimpleNamespace]:
        lemmas = [SimpleNamespace(name=name.__str__) for name in synonyms(word)]
        return [SimpleNamespace(lemmas=lambda: lemmas)]

    return SimpleNamespace(synsets=synsets)
