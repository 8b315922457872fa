"""The tokens that a reporter with `limit_vocabulary` can write. Their list is published with the weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import product
from typing import Any

from ctvlp.reports import Vocabulary
from ctvlp.reports.concepts.lexicon import WORD, neutral_words, shared_words, stem, words_in

_LONG_NUMBER = re.compile(r"\d{4,}")  # a record number, or a year of birth
_ROWS_PER_PATIENT = 10  # without patient ids, this many texts count as one patient's
_ENDINGS = ("", "s", "d", "ed", "ly", "ing", "ion", "ation", "ated", "ied", "y", "t", "al", "ic", "sis")


def harmless_words(findings: Sequence[str], vocabulary: Vocabulary) -> set[str]:
    """Words that identify no patient: neutral ones, and the vocabulary's for the model's findings."""
    owners = {name: owner for name in findings if (owner := vocabulary.owner(name))}
    tables = {owner: owner.to_dict()["findings"] for owner in set(owners.values())}
    entries = [tables[owner][owner.canonical(name)] for name, owner in owners.items()]
    return {word.rstrip("*") for word in neutral_words().union(words_in([findings, entries]))}


def shared_tokens(
    written: Sequence[Iterable[str]], patients: Sequence[Hashable], min_patients: int, harmless: set[str], encode: Any
) -> set[int]:
    """The tokens that `min_patients` patients share, and those of shared or `harmless` words.

    Args:
        written: For each row, the texts that the model learns to write.
        patients: Each row's patient, or None.
        encode: From a text to its token ids.
    """
    rows = [set(texts) for texts in written]
    words = shared_words(["\n".join(texts) for texts in rows], patients, min_patients)
    stems = set(map(stem, harmless))

    def kept(found: re.Match[str]) -> str:
        return found[0] if (word := found[0].lower()) in words or stem(word) in stems else ""

    tokens, by_patient, unnamed = set[int](), defaultdict[Hashable, set[int]](set), Counter[int]()
    for texts, patient in zip(rows, patients, strict=True):
        tokens.update(*(encode(WORD.sub(kept, _LONG_NUMBER.sub("", text))) for text in texts))
        whole = set().union(*map(encode, texts))
        (unnamed if patient in (None, "") else by_patient[patient]).update(whole)
    named = Counter(token for held in by_patient.values() for token in held)
    return tokens | {one for one in named | unnamed if named[one] + unnamed[one] / _ROWS_PER_PATIENT >= min_patients}


def harmless_tokens(token_ids: Sequence[int], harmless: set[str], tokenizer: Any) -> list[bool]:
    """For a stored list, without its reports: whether each token helps to spell a harmless word, or has no letter."""
    forms = {word + ending for word, ending in product(harmless, _ENDINGS)}
    spellings = [
        space + case(word) for word, space, case in product(forms, ("", " "), (str.lower, str.title, str.upper))
    ]
    held, words = set(token_ids), tokenizer(spellings, add_special_tokens=False)["input_ids"]
    pieces = set(tokenizer.all_special_ids).union(*filter(held.issuperset, words))
    texts = tokenizer.batch_decode([[token] for token in token_ids])
    return [
        token in pieces or not (WORD.search(text) or _LONG_NUMBER.search(text))
        for token, text in zip(token_ids, texts, strict=True)
    ]
