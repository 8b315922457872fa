"""METEOR, by nltk, with synonyms from a local WordNet. Nothing is downloaded.

nltk's WordNet reader needs files that Debian's package lacks, so the few plain-text files are read here.
"""

import os
import zipfile
from collections import defaultdict
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
from huggingface_hub import constants

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.errors import InputError
from ctvlp.evaluation.text.overlap import Tokens
from ctvlp.evaluation.text.pairs import Measure, mean_of

HOW_TO_GET_WORDNET = "Run `apt install wordnet-base`, or set CTVLP_WORDNET to a WordNet folder or nltk's wordnet.zip."
SYSTEM_FOLDER = Path("/usr/share/wordnet")
_PARTS = {"noun": "n", "verb": "v", "adj": "a", "adv": "r"}
_FILES = [name for part in _PARTS for name in (f"data.{part}", f"{part}.exc")]


def meteor(tokens: Tokens, wordnet: StrPath | Literal[False] | None = None) -> Measure:
    from nltk.stem.porter import PorterStemmer
    from nltk.translate.meteor_score import single_meteor_score

    stemmer = SimpleNamespace(stem=cache(PorterStemmer().stem))
    path = None if wordnet is False else find_wordnet(wordnet)
    database = load_wordnet(path) if path else None
    in_use = {stemmer.stem(word.lower()) for word in set().union(*chain.from_iterable(tokens))}

    @cache
    def synsets(stem: str) -> list[SimpleNamespace]:
        """All that nltk asks of a WordNet: the names of the lemmas of a synset. It looks up stems, not words."""
        names = database.synonyms(stem) & in_use if database else ()
        lemmas = [SimpleNamespace(name=name.__str__) for name in names]
        return [SimpleNamespace(lemmas=lambda: lemmas)]

    reader = SimpleNamespace(synsets=synsets)
    scores = [single_meteor_score(true, written, stemmer=stemmer, wordnet=reader) for written, true in tokens]
    reason = "as asked." if wordnet is False else f"because WordNet was not found. {HOW_TO_GET_WORDNET}"
    note = "METEOR ran with WordNet's synonyms." if path else f"METEOR ran without synonyms, {reason}"
    return mean_of({"meteor": np.array(scores)}, [note])


def find_wordnet(source: StrPath | None = None) -> Path | None:
    """`source` or $CTVLP_WORDNET. By default the copy in an offline bundle, or else the system's."""
    if source := source or os.environ.get("CTVLP_WORDNET"):
        load_wordnet(path := Path(source).expanduser().absolute())  # a wrong path is an error now
        return path
    return next(filter(Path.is_dir, [Path(constants.HF_HUB_CACHE, "wordnet"), SYSTEM_FOLDER]), None)


def copy_wordnet(folder: StrPath) -> bool:
    """Fill `folder` with the files that METEOR reads, each data file headed by the licence. False if there are none."""
    if (source := find_wordnet()) is None:
        return False
    with atomic_path(folder) as partial:
        partial.mkdir()
        for name in _FILES:
            (partial / name).write_bytes(_read(source, name))
    return True


class WordNet:
    """The synsets and the irregular forms in a WordNet folder or zip file."""

    def __init__(self, path: Path) -> None:
        from nltk.corpus.reader.wordnet import WordNetCorpusReader

        self._endings = WordNetCorpusReader.MORPHOLOGICAL_SUBSTITUTIONS
        try:
            self._synsets = {tag: _synsets(_lines(path, f"data.{part}")) for part, tag in _PARTS.items()}
            self._irregular = {
                tag: {word: bases for word, *bases in map(str.split, _lines(path, f"{part}.exc"))}
                for part, tag in _PARTS.items()
            }
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"is not WordNet, or is damaged ({error})", HOW_TO_GET_WORDNET, source=path) from error

    def synonyms(self, word: str) -> set[str]:
        """The single words that share a sense with `word` or with its uninflected form."""
        found: set[str] = set()
        for tag, synsets in self._synsets.items():
            regular = [word.removesuffix(old) + new for old, new in self._endings[tag] if word.endswith(old)]
            for form in (word, *self._irregular[tag].get(word, regular)):
                found.update(*synsets.get(form, ()))
        return found


load_wordnet = lru_cache(maxsize=1)(WordNet)


def _synsets(lines: list[str]) -> dict[str, list[list[str]]]:
    """A line reads: offset, file, type, the count of words in hex, and each word with a number."""
    by_word = defaultdict(list)
    for line in lines:
        _, _, _, count, rest = line.split(" ", 4)
        fields = 2 * int(count, 16)
        words = [word.partition("(")[0] for word in rest.split(" ", fields)[:fields:2] if "_" not in word]
        for word in words:
            by_word[word.lower()].append(words)
    if not lines:
        raise ValueError("a data file is empty")
    return by_word


def _lines(path: Path, name: str) -> list[str]:
    return [line for line in _read(path, name).decode().splitlines() if line and not line.startswith(" ")]


def _read(path: Path, name: str) -> bytes:
    return ((path if path.is_dir() else zipfile.Path(path, "wordnet/")) / name).read_bytes()
