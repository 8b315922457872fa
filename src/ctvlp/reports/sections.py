"""Find a report's sections, and keep the sentences that describe this scan."""

import re
from typing import NamedTuple

from ctvlp.reports.schema import name_key
from ctvlp.reports.sentences import split_sentences
from ctvlp.reports.vocabulary import Vocabulary
from ctvlp.reports.words import split_words

UNTITLED = "body"
_SUMMARY = "impression"
_HEADING_END = re.compile(r"[:\n–—-](?:(?<=[:\n])|(?<= .)(?= ))")
_HEADING_WORD = re.compile(r"[^\W\d_]+(?:\(s\))?")
_BEFORE_HEADING = re.compile(r"[^\W\d_(][\w /&,()-]*$")
_LINE_START = re.compile(r"(?:^|\n)[ \t#*_]*$")
_LONGEST_HEADING = 60


class Heading(NamedTuple):
    start: int
    end: int
    section: str
    describes: bool


def split_sections(text: str, vocabulary: Vocabulary) -> tuple[dict[str, str], list[list[str]]]:
    """Each section's text by name, and the sentences of each stretch that describes this scan."""
    headings = [Heading(0, 0, UNTITLED, True)]
    for mark in _HEADING_END.finditer(text):
        if heading := _heading_before(text, mark, headings[-1], vocabulary):
            headings.append(heading)
    parts: dict[str, list[str]] = {}
    described = []
    for position, heading in enumerate(headings):
        following = headings[position + 1] if position + 1 < len(headings) else None
        body = text[heading.end : following.start if following else len(text)].strip().strip("*#").strip()
        rest = ""
        if not heading.describes:  # where no heading closes it, the description may go on without one
            before = headings[position - 1]
            if position > 1 and before.describes:
                if following or not _starts_line(text, heading.start):
                    body, rest = _cut_context(body)
            elif following is None and not any(earlier.describes for earlier in headings[1:]):
                body, rest = _cut_context(body)
            elif following and following.section == _SUMMARY:
                body, rest = _cut_paragraph(body)
        for section, piece, describes in ((heading.section, body, heading.describes), (UNTITLED, rest, True)):
            if piece:
                parts.setdefault(section, []).append(piece)
                if describes:
                    described.append(split_sentences(piece))
    return {section: "\n".join(pieces) for section, pieces in parts.items()}, described


def _starts_line(text: str, position: int) -> bool:
    return _LINE_START.search(text, max(0, position - 20), position) is not None


def _cut_paragraph(body: str) -> tuple[str, str]:
    first, *rest = re.split(r"\n[ \t\r]{0,80}\n", body, maxsplit=1)
    return first.strip(), "".join(rest).strip()


def _cut_context(body: str) -> tuple[str, str]:
    """With no heading to close it, a history ends with its paragraph, or else its line, or else its first sentence."""
    first, rest = _cut_paragraph(body)
    if rest or not body:
        return first, rest
    line = re.search(r"[.?][ \t\r]{0,80}\n", body)
    end = line.end() if line else len(split_sentences(body)[0])
    return body[:end].strip(), body[end:].strip()


def _heading_before(text: str, mark: re.Match[str], last: Heading, vocabulary: Vocabulary) -> Heading | None:
    floor = max(last.end, mark.start() - _LONGEST_HEADING)
    label = _BEFORE_HEADING.search(text[floor : mark.start()].rstrip("*_ \t\r"))
    if label is None:
        return None
    start = floor + label.start()
    colon = mark.group() == ":"
    if not colon and not (_starts_line(text, start) and label.group()[0].isupper()):
        return None
    for word in _HEADING_WORD.finditer(label.group()):
        title = label.group()[word.start() :]
        # A heading may follow other words on its line only where its capitals set it apart.
        if word.start() == 0 or (colon and title[0].isupper()):
            key = name_key(title.replace("(s)", "").replace("(S)", ""))
            known = vocabulary.headings.get(key)
            # "Chest with Contrast:" ends in a heading of the technique, yet starts the description.
            if known and (word.start() == 0 or known[1] or not last.describes or key == name_key(known[0])):
                return Heading(start + word.start(), mark.end(), *known)
    if not last.describes and colon and _names_anatomy(label.group(), vocabulary):
        return Heading(start, start, "findings", True)
    return None


def _names_anatomy(label: str, vocabulary: Vocabulary) -> bool:
    words = split_words(label)
    return len(words) <= 5 and any(start == 0 for start, _, _ in vocabulary.index.find(words)["site"])
