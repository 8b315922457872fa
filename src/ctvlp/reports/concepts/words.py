"""What the miner knows of a word: its kind, and the stems by which two wordings are compared."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ctvlp.core.validation import read_yaml
from ctvlp.errors import ReportError
from ctvlp.reports.schema import REGIONS, merge
from ctvlp.reports.vocabulary import Vocabulary
from ctvlp.reports.words import singular

Stems = frozenset[str]

_ENDING = re.compile(
    r"(?:ification|ified|ific|atous|ation|ated|ative|ening|ened|ness|ment|ancy|ant|ity|sis|tic|ous|ing|ive|ion|ed|al|ar|ae|ic|[aey])$"
)
_SHORTEST_STEM = 4


@cache
def word_lists(name: str) -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name(f"{name}.yaml"), ReportError, as_text=True)


@cache
def vocabulary() -> Vocabulary:
    """The parser's cues and anatomy for all regions, without its findings, and with the miner's words as hints."""
    data, tables = Vocabulary.default().to_dict(), word_lists("words")
    for region in REGIONS:
        data = merge(data, {"sites": Vocabulary.default(region).to_dict()["sites"]})
    kinds = ("stop", "empty", "light", "vague", "normal", "partly", "people", "anatomy")
    hints = {kind: tables[kind] for kind in kinds}
    hints |= {f"={name}": words for name, words in (tables["organs"] | tables["synonyms"]).items()}
    return Vocabulary(merge(data, {"hints": hints}) | {"findings": {}, "regions": {}})


@lru_cache(maxsize=50_000)
def stem(word: str) -> str:
    """What "calcified", "calcific" and "calcifications" share."""
    word = singular(word)
    ending = _ENDING.search(word, _SHORTEST_STEM)
    return word[: ending.start()] if ending else word


@cache
def organs() -> Stems:
    return frozenset(map(stem, word_lists("words")["organs"]))


@lru_cache(maxsize=50_000)
def compounded(stems: Stems) -> Stems:
    """With "size" and "increased" as "enlarged". Equal sets come back as one object, which saves memory."""
    for words, meaning in word_lists("words")["compounds"].items():
        if (parts := set(map(stem, words.split()))) <= stems:
            stems = stems - parts | {stem(meaning)}
    return stems
