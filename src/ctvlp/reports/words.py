"""Words and measurements, and the search for a vocabulary's phrases among them."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

Tag = tuple[str, Any]
"""What kind of thing a phrase is (``cue``, ``site``, ``term``, ...), and which."""
Hit = tuple[int, int, Any]
"""Where a phrase starts and ends, and the second half of its tag."""
Slots = tuple[tuple[str, ...], ...]
_CACHED_WORDS = 50_000
_LONGEST_WORD = 60

_LENGTHS = {"mm": 1, "millimet": 1, "milimet": 1, "cm": 10, "centimet": 10, "in": 25.4, "μm": 1e-3, "micro": 1e-3}
_VOLUMES = {"ml": 1e3, "millilit": 1e3, "cc": 1e3, "l": 1e6}
_NUMBER = r"(?:\d{1,5}(?:[.,]\d{1,3})?|\.\d{1,3})"
_UNIT = r"[mc]m[23]?|(?:mill?i|centi|micro)met(?:er|re)s?|μm|microns?|inch(?:es)?|ml|cc|(?:milli)?lit(?:er|re)s?"
_SIZE = rf"{_NUMBER}(?: ?(?:[x×*–-]|by|to) ?{_NUMBER}){{0,2}}-? ?(?:{_UNIT})(?![^\W\dx])"
_TOKEN = re.compile(rf"x(?=\d)|[^\W\d_]+\d*|{_SIZE}|\d+(?:[.,/:]\d+)*|[,;:?()]")
_DIGIT = re.compile(r"[0-9]")
_PLAIN_TOKEN = re.compile(r"[a-z]+|[,;:?()]")
_CONTRACTION = re.compile(r"n['’]t\b")
_DASH = re.compile(r"(?<=[a-z)])(?: [-–/] | ?(?:—|--) ?)")
_FILLER = re.compile(
    r"(?:size|contour|silhouette|appearance|finding|exam|examination|study|structure|one|side|sided|amount|wall|lobe)s?"
    r"|segments?|branch(?:es)?|overall|other|[^a-z].*"
)
_ADVERBS = frozenset({"again", "also", "now", "still", "all", "since"})
_INVISIBLE = re.compile("[\u00ad\u200b-\u200d\u2060\ufeff\u0300-\u036f]")


def split_words(text: str) -> list[str]:
    """Lower-case words, numbers and the marks ``,;:?()``. A measurement such as ``3 x 4 mm`` is one word."""
    text = text.lower()
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKD", text))
    if "-" in text or "/" in text or not text.isascii():
        text = _DASH.sub(", ", text.replace("(-)", " absent "))
    if "'" in text or "’" in text:
        text = _CONTRACTION.sub(" not", text.replace("can't", "cannot"))
    if text.isascii() and not _DIGIT.search(text):  # most sentences, for which a simpler pattern does
        return _PLAIN_TOKEN.findall(text)
    return _TOKEN.findall(" ".join(text.split()))


@lru_cache(maxsize=4096)
def millimetres(word: str) -> float | None:
    """The longest side of a measurement; for a volume or an area, the diameter of that sphere or disc."""
    found = re.search(rf"(?:{_UNIT})$", word) if word[0] <= "9" and re.fullmatch(_SIZE, word) else None
    if found is None:
        return None
    unit, numbers = found[0], re.findall(_NUMBER, word[: found.start()])
    value = max(float(re.sub(r"^([1-9]\d*),(\d{3})$", r"\1\2", number).replace(",", ".")) for number in numbers)
    scale = next((scale for name, scale in _LENGTHS.items() if unit.startswith(name)), None)
    if scale is None:
        return (6 / math.pi * value * next(v for name, v in _VOLUMES.items() if unit.startswith(name))) ** (1 / 3)
    if len(numbers) == 1 and unit[-1] == "3":
        return scale * (6 / math.pi * value) ** (1 / 3)
    if len(numbers) == 1 and unit[-1] == "2":
        return scale * math.sqrt(4 / math.pi * value)
    return scale * value


def singular(word: str) -> str:
    if len(word) < 4 or word[-1] != "s" or word.endswith(("ss", "us", "is")):
        return word
    if word.endswith("ies"):
        return word[:-3] + "y"
    return word[:-2] if word.endswith(("sses", "xes", "ches", "shes")) else word[:-1]


def is_adverb(word: str) -> bool:
    return word in _ADVERBS or (word.endswith("ly") and not word.endswith("aly"))


def is_adjective(word: str) -> bool:
    return word.endswith(("al", "ic", "ary", "lar", "bar", "ous", "tra", "cute", "ive"))


def is_filler(word: str) -> bool:
    """Whether a word names nothing by itself, as "size", "one" and "12 mm" do not."""
    return _FILLER.fullmatch(word) is not None or is_adverb(word)


def name_key(name: str) -> str:
    """What two spellings of one name share: case, plurals, hyphens and underscores do not count."""
    return " ".join(singular(word) for word in split_words(name))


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
