"""Cut text into sentences. Every pattern here looks a bounded way around it, so the time is linear."""

import re

from ctvlp.reports.layout import ITEM, LABEL, unwrap

# Stops, line breaks, bullets and a lone quotation mark. Starting with one set of characters makes the search fast.
_CANDIDATE = re.compile(r"""[.!?。\n•●▪◦·"](?:(?<=[.!?。])[.!?。]*["'”’)\]]*|(?<=\n)\s*|(?<=[•●▪◦·])|(?<= ")(?=\s))""")
_INITIAL = re.compile(r"\b(?:dr|prof)\.? +(?:[a-z]\. *)?[a-z]$", re.IGNORECASE)
_NEXT = re.compile(r"\s{0,200}(\S{0,12})")
_LAST_WORD = re.compile(r"(?<![\w.])[\w.]{1,12}$")
_CONTENT = re.compile(r"[^\W_]")
_NEVER_FINAL = {"dr", "drs", "mr", "mrs", "prof", "vs", "e.g", "i.e", "eg", "approx", "appr", "cf", "fig", "st", "incl"}
_BEFORE_NUMBER = {"no", "nos", "im", "img", "ser", "se", "max", "min", "ca", "seg"}
_SHORTENED = {"rt", "lt", "pt", "iv", "max", "min", "ant", "post", "lat", "sup", "bilat", "neg", "pos", "c", "e"}
_NO_ABBREVIATION = "".join(f"(?<!{word})" for word in sorted(_NEVER_FINAL | _SHORTENED) if len(word) > 3)
_PLAIN_STOP = re.compile(rf"(?<=[a-z]{{4}}){_NO_ABBREVIATION}\.\s", re.IGNORECASE)  # most stops, found quickly
_MAY_BE_FINAL = {"mm", "cm", "ml", "etc"}
_GOES_ON = re.compile(r"(?:in|at|on|of|x|by|and|or|is|are|was|were|with|nodules?|mass|lesion|cyst|stone|diameter)\b")
_STARTS_ANEW = re.compile(r"(?:no|there|the|it|an?)\b")


def split_sentences(text: str) -> list[str]:
    """The sentences and list items of `text`, in order. Only the white space between them is dropped.

    A line that was wrapped to fit a page does not end a sentence, and letter case does not count.

    Example:
        >>> split_sentences("No effusion. A 1.5 cm nodule.")
        ['No effusion.', 'A 1.5 cm nodule.']
    """
    return [text[start:end].strip() for start, end in sentence_spans(unwrap(text))]


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Where each sentence of an unwrapped text starts and ends."""
    spans = []
    start = 0
    content = _CONTENT.search(text)
    end: int | None
    for mark in _CANDIDATE.finditer(text):
        if content is None:
            break
        position = mark.start()
        if content.start() >= position:
            continue
        if _PLAIN_STOP.match(text, position):
            end = position + 1
        elif text[position] in ".!?。":
            end = mark.end() if _stop_ends_sentence(text, mark, content.start()) else None
        elif text[position] == "\n":
            end = position if _line_ends_sentence(text, mark, content.start()) else None
        else:
            end = position
        if end is not None and (content := _CONTENT.search(text, end)):
            spans.append((start, end))
            start = end
    return [*spans, (start, len(text))] if text[start:].strip() else spans


def _stop_ends_sentence(text: str, mark: re.Match[str], first: int) -> bool:
    ahead = _NEXT.match(text, mark.end())
    following = ahead.group(1).lower() if ahead else ""
    spaced = text[mark.end() : mark.end() + 1].isspace()
    if mark.group()[0] == "。":
        return True
    if mark.group()[0] != ".":
        in_brackets = "(" in text[max(first, mark.start() - 200) : mark.start()].rpartition(")")[2]
        if in_brackets or ")" in mark.group():
            return spaced and ")" in mark.group() and _STARTS_ANEW.match(following) is not None
        return spaced and not _GOES_ON.match(following)
    last = _LAST_WORD.search(text, max(0, mark.start() - 12), mark.start())
    word = last.group().lower() if last else ""
    numbers_an_item = last and last.start() == first and (len(word) == 1 or (word.isdigit() and len(word) <= 3))
    if word in _NEVER_FINAL or numbers_an_item:
        return False
    if len(word) == 1 and _INITIAL.search(text, max(0, mark.start() - 16), mark.start()):
        return False
    if not spaced:  # "seen.There is" has lost its space; "1.5" and "p.o" have not
        return following[:2].isalpha() and (len(word) > 1 or word.isdigit()) and "." not in word[-2:]
    if following[:1].isdigit() and word in _BEFORE_NUMBER:
        return ":" in text[max(0, mark.start() - 5) : mark.start()]
    if word in _SHORTENED or word[-2:-1] == ".":
        return _STARTS_ANEW.match(following) is not None
    return not (word in _MAY_BE_FINAL and _GOES_ON.match(following))


def _line_ends_sentence(text: str, mark: re.Match[str], first: int) -> bool:
    """All do, but for a label whose answer is on the next line."""
    if not text[max(first, mark.start() - 80) : mark.start()].rstrip().endswith(":"):
        return True
    return bool(mark.group().count("\n") > 1 or ITEM.match(text, mark.end()) or LABEL.match(text, mark.end()))


def halves(text: str) -> tuple[str, str]:
    """Cut between sentences if there are two, so that a denial stays whole."""
    for parts in (split_sentences(text), text.split()):
        if len(parts) > 1:
            return " ".join(parts[: len(parts) // 2]), " ".join(parts[len(parts) // 2 :])
    return text[: len(text) // 2], text[len(text) // 2 :]
