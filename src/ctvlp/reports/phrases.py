"""The search for a vocabulary's phrases among a sentence's words."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from ctvlp.reports.words import singular, split_words

Tag = tuple[str, Any]
"""What kind of thing a phrase is (``cue``, ``site``, ``term``, ...), and which."""
Hit = tuple[int, int, Any]
"""Where a phrase starts and ends, and the second half of its tag."""
_CACHED_WORDS = 50_000
_LONGEST_WORD = 60


def phrase_slots(phrase: str) -> list[list[str]]:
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
    return slots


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


@dataclass(eq=False, slots=True)
class _Node:
    tags: list[Tag] = field(default_factory=list)  # of the phrases that end here
    children: dict[str, "_Node"] = field(default_factory=dict)


class _State(dict[tuple[str, ...], "_State | None"]):
    """The trie's nodes that some words have reached. It maps the next word's keys to the next state, or to None."""

    def __init__(self, nodes: list[_Node]) -> None:
        self.nodes = nodes
        self.tags = list(dict.fromkeys(tag for node in nodes for tag in node.tags))

    def __missing__(self, keys: tuple[str, ...]) -> "_State | None":
        nodes = [node.children[key] for key in keys for node in self.nodes if key in node.children]
        return self.setdefault(keys, _State(nodes) if nodes else None)


class PhraseIndex:
    """A trie of phrases, whose keys are words and wildcards. The work per word does not grow with the text."""

    def __init__(self, phrases: Iterable[tuple[str, Tag]]) -> None:
        root, self._keys = _Node(), set[str]()
        for phrase, tag in phrases:
            nodes = [root]
            for slot in phrase_slots(phrase):
                self._keys.update(slot)
                nodes = [node.children.setdefault(key, _Node()) for node in nodes for key in slot]
            for node in nodes:
                node.tags.append(tag)
        self._start = _State([root])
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
                state, end = state[keys[end]], end + 1
        return found

    def _matching_keys(self, word: str) -> tuple[str, ...]:
        if len(word) > _LONGEST_WORD:
            return ()
        prefixes = [f"{word[: at + 1]}*" for at in range(len(word))]
        suffixes = [f"*{word[at:]}" for at in range(len(word))]
        infixes = [key for key in self._infixes if key[1:-1] in word]
        return tuple([key for key in (singular(word), *prefixes, *suffixes, *infixes) if key in self._keys])
