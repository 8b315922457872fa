"""Find a report's sections, and keep the sentences that describe this scan."""

import re
from typing import NamedTuple

from ctvlp.reports.schema import name_key
from ctvlp.reports.sentences import split_sentences
from ctvlp.reports.vocabulary import Vocabulary
from ctvlp.reports.words import split_words

UNTITLED = "body"
_HEADING_END = re.compile(r":|(?<=[^\W\d])[*_ \t\r]{0,9}\n|(?<=[^\W\d]) [-–—] ")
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
    titled = any(heading.describes for heading in headings[1:])
    parts: dict[str, list[str]] = {}
    described = []
    for heading, end in zip(headings, [*(later.start for later in headings[1:]), len(text)], strict=True):
        body = text[heading.end : end].strip().strip("*#").strip()
        pieces = [(heading.section, body, heading.describes)]
        if not heading.describes and heading is headings[-1] and not titled:
            context, rest = _cut_context(body)
            pieces = [(heading.section, context, False), (UNTITLED, rest, True)]
        elif not heading.describes and _precedes_only_a_summary(heading, headings):
            context, rest = _cut_paragraph(body)
            pieces = [(heading.section, context, False), (UNTITLED, rest, True)]
        for section, piece, describes in pieces:
            if piece:
                parts.setdefault(section, []).append(piece)
                if describes:
                    described.append(split_sentences(piece))
    return {section: "\n".join(pieces) for section, pieces in parts.items()}, described


def _precedes_only_a_summary(heading: Heading, headings: list[Heading]) -> bool:
    """Whether the findings, lacking a heading of their own, may lie between this heading and the closing one."""
    return len(headings) > 2 and heading is headings[-2] and headings[-1].section == "impression"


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
    label = _BEFORE_HEADING.search(text[floor : mark.start()].rstrip("* "))
    if label is None:
        return None
    start = floor + label.start()
    colon = mark.group() == ":"
    if not colon and not _LINE_START.search(text[max(0, start - 20) : start]):
        return None
    if not colon and not label.group()[0].isupper():
        return None
    for word in _HEADING_WORD.finditer(label.group()):
        title = label.group()[word.start() :]
        # A heading may follow other words on its line only where its capitals set it apart.
        if word.start() == 0 or (colon and title[0].isupper()):
            known = vocabulary.headings.get(name_key(title.replace("(s)", "").replace("(S)", "")))
            if known:
                return Heading(start + word.start(), mark.end(), *known)
    if not last.describes and colon and _names_anatomy(label.group(), vocabulary):
        return Heading(start, start, "findings", True)
    return None


def _names_anatomy(label: str, vocabulary: Vocabulary) -> bool:
    words = split_words(label)
    return len(words) <= 5 and any(start == 0 and tag[0] == "site" for start, _, tag in vocabulary.index.find(words))
