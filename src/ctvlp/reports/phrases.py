"""The search for a vocabulary's phrases among a sentence's words."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from ctvlp.reports.words import singular, split_words

Tag = tuple[str, Any]
"""What kind of thing a phrase is (``cue``, ``site``, ``term``, ...), and which."""
Hit = tuple[int, int, Any]
"""Where a phrase starts and ends, and the second half of its tag."""
Slots = tuple[tuple[str, ...], ...]
_CACHED_WORDS = 50_000
_LONGEST_WORD = 60


def phrase_slots(phrase: str) -> Slots:
    """A phrase as its words' alternatives: ``"ground-glass opacit*|area"`` has three slots, the last with two."""
    slots = []
    for part in re.split(r"[\s_/-]+", phrase.strip()):
        if "|" not in part and "*" not in part:
            slots += [[singular(word)] for word in split_words(part)]
            continue
        slots.append([])
        for choice in part.split("|"):
            words = split_words(choice)
            if len(words) != 1 or "*" in choice.strip("*"):
                raise ValueError("each choice between | must be one word, with * at its start or end only")
            wild = "*" * choice.startswith("*") + words[0] + "*" * choice.endswith("*")
            slots[-1].append(wild if "*" in wild else singular(wild))
    if not slots:
        raise ValueError("it has no word")
    return tuple(map(tuple, slots))


class Span(NamedTuple):
    start: int
    end: int


def longest(hits: list[Hit]) -> list[Hit]:
    """Left to right, the longest hits that do not overlap. Hits on the very same words all stay."""
    kept: list[Hit] = []
    for hit in hits:
        while kept and kept[-1][0] == hit[0] and kept[-1][1] < hit[1]:
            kept.pop()
        if not kept or hit[0] == kept[-1][0] or hit[0] >= kept[-1][1]:
            kept.append(hit)
    return kept


class _State(dict[tuple[str, ...], "_State | None"]):
    """The rest of each phrase that some words have begun. It maps the next word's keys to the next state, or None."""

    __slots__ = ("by_next_key", "tags")

    def __init__(self, phrases: Iterable[tuple[Slots, Tag]]) -> None:
        self.tags: list[Tag] = []  # of the phrases that are complete
        self.by_next_key = defaultdict[str, list[tuple[Slots, Tag]]](list)
        for slots, tag in dict.fromkeys(phrases):
            if not slots:
                self.tags.append(tag)
            for key in slots[0] if slots else ():
                self.by_next_key[key].append((slots[1:], tag))

    def __missing__(self, keys: tuple[str, ...]) -> "_State | None":
        phrases = [phrase for key in keys for phrase in self.by_next_key.get(key, ())]
        return self.setdefault(keys, _State(phrases) if phrases else None)


class PhraseIndex:
    """An automaton over words and wildcards, built as it is used. The work per word does not grow with the text."""

    def __init__(self, phrases: Iterable[tuple[str, Tag]]) -> None:
        slotted = [(phrase_slots(phrase), tag) for phrase, tag in phrases]
        self._start = _State(slotted)
        self._keys = {key for slots, _ in slotted for slot in slots for key in slot}
        self._infixes = sorted(key for key in self._keys if key[0] == key[-1] == "*")
        self._keys_of = lru_cache(_CACHED_WORDS)(self._matching_keys)

    def knows(self, word: str) -> bool:
        return bool(self._keys_of(word))

    def find(self, words: list[str]) -> defaultdict[str, list[Hit]]:
        """Every match by its kind, overlaps included, in the order of their starts and then their ends."""
        found, keys = defaultdict(list), [*map(self._keys_of, words), ()]
        for start, state in enumerate(map(self._start.__getitem__, keys)):
            end = start + 1
            while state is not None:
                for kind, value in state.tags:
                    found[kind].append((start, end, value))
                state = state[keys[end]] if state.by_next_key else None
                end += 1
        return found

    def _matching_keys(self, word: str) -> tuple[str, ...]:
        """The word itself comes last, so that of two cues on the same words the one without a wildcard wins."""
        if len(word) > _LONGEST_WORD:
            return ()
        prefixes = [f"{word[: at + 1]}*" for at in range(len(word))]
        suffixes = [f"*{word[at:]}" for at in range(len(word))]
        infixes = [key for key in self._infixes if key[1:-1] in word]
        return tuple([key for key in (*prefixes, *suffixes, *infixes, singular(word)) if key in self._keys])
