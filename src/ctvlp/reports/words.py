"""Words and measurements."""

import math
import re
import unicodedata
from functools import lru_cache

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
