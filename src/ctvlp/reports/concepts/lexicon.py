"""The miner's words: their kinds and stems, those that ctvlp ships, and those that many patients share."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from ctvlp.core.validation import read_yaml
from ctvlp.errors import ReportError
from ctvlp.reports.vocabulary import REGIONS, Vocabulary, merge
from ctvlp.reports.words import singular

Stems = frozenset[str]

_ENDING = re.compile(
    r"(?:ification|ified|ific|atous|ation|ated|ative|ening|ened|ness|ment|ancy|ant|ity|sis|tic|ous|ing|ive|ion|ed|al|ar|ae|ic|[aey])$"
)
_SHORTEST_STEM = 4
WORD = re.compile(r"[^\W\d_]+")
_SHORTEST_PREFIX = 5  # of a vocabulary's "calcif*". A shorter one would match names.


@cache
def _word_lists(name: str) -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name(f"{name}.yaml"), ReportError, as_text=True)


@cache
def vocabulary() -> Vocabulary:
    """The parser's cues and anatomy for all regions, without its findings, and with the miner's words as hints."""
    data, tables = Vocabulary.default().to_dict(), _word_lists("words")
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
    return frozenset(map(stem, _word_lists("words")["organs"]))


@lru_cache(maxsize=50_000)
def compounded(stems: Stems) -> Stems:
    """With "size" and "increased" as "enlarged". Equal sets come back as one object, which saves memory."""
    for words, meaning in _word_lists("words")["compounds"].items():
        if (parts := set(map(stem, words.split()))) <= stems:
            stems = stems - parts | {stem(meaning)}
    return stems


@cache
def regions_by_stem(table: str) -> dict[str, set[str]]:
    """For each stem of the lexicon's "findings" or "anatomy", the body regions that it belongs to."""
    regions = defaultdict(set)
    for names, words in _word_lists("lexicon")[table].items():
        for word in words.split():
            regions[stem(word)].update(names.split())
    return dict(regions)


def words_in(tree: Any) -> Iterator[str]:
    """The lower-case words in the keys and values of nested dicts and lists. A prefix keeps its final `*`."""
    if isinstance(tree, str):
        yield from re.findall(r"[a-z]+\*?", tree.lower())
    elif isinstance(tree, Iterable):
        for item in tree.items() if isinstance(tree, Mapping) else tree:
            yield from words_in(item)


@cache
def neutral_words() -> frozenset[str]:
    """Grammar, anatomy and describing words. None of them is a name, a place or a diagnosis."""
    parser, lexicon = vocabulary().to_dict(), _word_lists("lexicon")
    tables = [parser[name] for name in ("sections", "cues", "burden", "sides", "sites", "hints")]
    words = set(words_in([tables, lexicon["anatomy"], lexicon["describing"]]))
    return frozenset(words - set(words_in(list(lexicon["findings"].values())[1:])))


@cache
def _shipped() -> tuple[frozenset[str], tuple[str, ...]]:
    findings = [Vocabulary.default(region).definitions for region in REGIONS]
    words = neutral_words().union(words_in([findings, _word_lists("lexicon")]))
    prefixes = tuple(word[:-1] for word in words if word.endswith("*") and len(word) > _SHORTEST_PREFIX)
    return frozenset(stem(word.rstrip("*")) for word in words), prefixes


@lru_cache(maxsize=50_000)
def is_shipped(word: str) -> bool:
    """Whether a lower-case word, or a stem, is in the lexicon or in a shipped vocabulary."""
    stems, prefixes = _shipped()
    return word in stems or stem(word) in stems or word.startswith(prefixes)


def shared_words(texts: Sequence[str], patients: Sequence[Hashable], least: int) -> set[str]:
    """The lower-case words that are in the texts of `least` or more patients.

    Texts whose patient is None or blank may all be of one person. They count towards a word only if it is shipped, or
    if they spell it in lower case beside capitals, as no name is spelled.
    """
    by_patient = defaultdict[Hashable, set[str]](set)
    for row, (text, patient) in enumerate(zip(texts, patients, strict=True)):
        words = set(WORD.findall(text))
        if patient in (None, ""):
            has_capitals, patient = not text.islower(), ("row", row)
            words = {word for word in words if (has_capitals and word.islower()) or is_shipped(word.lower())}
        by_patient[patient].update(map(str.lower, words))
    counts = Counter(word for words in by_patient.values() for word in words)
    return {word for word, count in counts.items() if count >= least}
