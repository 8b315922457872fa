"""From an exported cell to plain text, its sections, and the sentences that describe this scan."""

import html
import re
from html.parser import HTMLParser
from itertools import zip_longest
from typing import NamedTuple

import hl7
from striprtf.striprtf import rtf_to_text

from ctvlp.reports.clauses import Sentence
from ctvlp.reports.sentences import ITEM, sentence_spans, unwrap
from ctvlp.reports.vocabulary import Vocabulary
from ctvlp.reports.words import name_key, split_words

UNTITLED = "body"
_FINDINGS, _SUMMARY, _HISTORY, _ADDENDUM = "findings", "impression", "history", "addendum"
_HEADING_END = re.compile(r"[:\n–—-](?:(?<=[:\n])|(?<= .)(?=\s))")
_HEADING_WORD = re.compile(r"[^\W\d_]+(?:\(s\))?", re.IGNORECASE)
_BEFORE_HEADING = re.compile(r"[^\W\d_(][\w /&,()-]*$")
_STATEMENT_START = re.compile(r"(?:^|\n|\.\s)[\s#*_]*$")
_BRACKETED = re.compile(r"[\[【<{(=][\[=]{0,9} ?([^\W\d_][\w /&-]{2,40}?):? ?[]】>})=]{1,9}:?")
_DATED_ADDENDUM = re.compile(r"^[ *#=_-]{0,80}(addendum)\b(?:[ #\d/:.*=_apm-]{0,80}(?::(?!\d)|$))?", re.I | re.M)
_PARAGRAPH = re.compile(r"\n[ \t]{0,200}\n")
_SPACES = re.compile(r"[ \t]{2,}|\t")
_LONGEST_HEADING = 60
_LONGEST_LABEL = 5  # words
_NOT_BEFORE_A_HEADING = ("following", "these", "the", "of", "no", "with", "without")
_STATEMENT_CUES = ("verb", "clause_start", "negation_before", "negation_after", "article")

_RTF_START = re.compile(r"(?=\{\\rtf)")
_HL7_ESCAPE = re.compile(r"\\(?:[FSTREHN]|(?i:x(?:[0-9a-f]{2}){1,50}|\.(?:br|sp|fi|nf|in|ti|sk|ce)\d?))\\")
_WORKBOOK_ESCAPE = re.compile(r"_x00[01][0-9a-f]_", re.I)
# An HL7 repetition, unless it means "about" as in "a ~5 mm nodule"; and line breaks that were saved as code.
_LINE_BREAK = re.compile(r"(?<=[^\s\d(])~|~(?! ?\d)|\\(?:par|line)\b|(?:\\r)?\\n", re.I)
_BLOCK_TAGS = "br|p|div|li|[oud]l|dt|tr|table|h[1-6r]|pre|section"
_TAG = re.compile(rf"</?(?:{_BLOCK_TAGS}|t[dh]|[biu]|em|strong|span|font|su[bp]|html|body)\b[^<>]{{0,2000}}>", re.I)
_ENTITY = re.compile(r"&#?\w{1,10};")
_BOX = re.compile(r"(\[ ?[xX✓✔√*+] ?\]|\([xX]\)|[☒☑✅✓✔])|\[[ _]{0,3}\]|\( \)|[☐□]")
_ANSWERS = {"y": "yes", "true": "yes", "+": "yes", "n": "no", "false": "no"}
_ANSWER = re.compile(
    r"[-:=?\t–—._](?<![.\n_].)(?<!\w-)(?:(?<![._])|[._]{2,80})[ \t]{0,80}"
    r"(?i:(yes|no|y|n|true|false|\+|absent|present|none))(?= {0,9}(?:[,;]|\.(?! ?\d)|\r?$))",
    re.M,
)


class Heading(NamedTuple):
    start: int
    end: int
    section: str
    describes: bool


class Sections(NamedTuple):
    texts: dict[str, str]
    described: list[list[str]]  # the sentences of each stretch that describes this scan
    preamble: int  # how many of those sentences stand above the first heading
    exam: str  # the title and the technique, which say what was scanned
    description: str  # the described stretches, under their headings
    corrections: int  # how many of the last sentences are of an addendum


def split_sections(text: str, vocabulary: Vocabulary) -> Sections:
    """Each section's text by name, unwrapped and without markup."""
    text = _BRACKETED.sub(lambda found: _as_heading(found, vocabulary), _forms_as_statements(plain_text(text)))
    text = unwrap(_DATED_ADDENDUM.sub(r"\1:", text) if "addendum" in text.lower() else text)
    if "  " in text or "\t" in text:
        text = _SPACES.sub(" ", text)
    headings = [Heading(0, 0, UNTITLED, True)]
    for mark in _HEADING_END.finditer(text):
        if heading := _heading_before(text, mark, headings[-1], vocabulary):
            headings.append(heading)
    first_described = next((at for at, heading in enumerate(headings) if at and heading.describes), len(headings))
    parts: dict[str, list[str]] = {}
    described, addenda, description = list[list[str]](), list[list[str]](), []
    title, preamble, corrects = "", 0, False
    for position, (heading, following) in enumerate(zip_longest(headings, headings[1:])):
        body = text[heading.end : following.start if following else len(text)].strip().strip("*#").strip()
        section, cut = heading.section, len(body)
        corrects = section == _ADDENDUM or (corrects and bool(described))  # one above the report ends at its heading
        if not position:
            cut = _title_end(body, [later.section for later in headings[1:]], vocabulary)
            title = body[:cut]
        elif heading.describes:
            cut = 0
        elif position > first_described or following is None or following.section == _SUMMARY:
            cut = _context_end(body, section, position < first_described, vocabulary)  # findings may follow unheaded
        context, rest = body[:cut].strip(), body[cut:].strip()
        for name, piece in ((section, context), (section if heading.describes else UNTITLED, rest)):
            if piece:
                parts.setdefault(name, []).append(piece)
        if rest:
            name = text[heading.start : heading.end].strip("*_:–—- \n") if heading.describes else ""
            gap = "\n" if "\n" in text[heading.end - 1 : heading.end + 2] or ITEM.match(rest) else " "
            description.append(f"ADDENDUM:{gap}{rest}" if corrects else f"{name}:{gap}{rest}" if name else rest)
            sentences = [rest[start:end].strip() for start, end in sentence_spans(rest)]
            (addenda if corrects else described).append(sentences)
            preamble = len(sentences) if following and not position else preamble
    texts = {section: "\n".join(pieces) for section, pieces in parts.items()}
    exam = f"{title} {texts.get('technique', '')}"
    return Sections(texts, described + addenda, preamble, exam, "\n".join(description), sum(map(len, addenda)))


def _as_heading(bracketed: re.Match[str], vocabulary: Vocabulary) -> str:
    """ "[History]" as "History:". Other words in brackets, as in "Lungs: [clear]", stay."""
    starts_a_line = _STATEMENT_START.search(bracketed.string, max(0, bracketed.start() - 20), bracketed.start())
    hits = vocabulary.index.find(words := split_words(bracketed[1]))
    is_anatomy = any(end - start == len(words) for start, end, _ in hits["site"] + hits["region"]) and not hits["term"]
    is_heading = name_key(bracketed[1]) in vocabulary.headings or hits["context_label"] or is_anatomy
    return f"\n{bracketed[1]}:" if is_heading and (starts_a_line or bracketed[0][0] in "[【") else bracketed[0]


def _title_end(body: str, later_sections: list[str], vocabulary: Vocabulary) -> int:
    """What stands above the first heading is a title, or the order's details, until it describes something."""
    if not later_sections and not vocabulary.index.find(split_words(body[:30])[:3])["exam"]:
        return 0
    for start, end in sentence_spans(body):
        sentence = _as_sentence(body[start:end], vocabulary)
        labels_anatomy = any(sentence.has(kind, 0, sentence.label_end) for kind in ("site", "region", "term"))
        if sentence.has("exam", 0, 3):
            is_title = "verb" not in sentence.roles and not any(sentence.words[sentence.label_end or 99 :][1:])
            if not is_title or _is_description(sentence, by_verb=False):
                return start
        elif sentence.label_end and _FINDINGS in later_sections and not labels_anatomy:
            break
        elif not later_sections or _is_description(sentence) or (sentence.hits["term"] and not sentence.label_end):
            return start
    return len(body)


def _context_end(body: str, section: str, opens_the_report: bool, vocabulary: Vocabulary) -> int:
    """With no heading to close it, a history ends with its paragraph, or else at the first sentence that describes."""
    paragraphs = _PARAGRAPH.split(body, maxsplit=2)
    if opens_the_report and len(paragraphs) > 1 and body.count("\n") != 2 * body.count("\n\n"):
        return len(paragraphs[0])
    for start, end in sentence_spans(body)[1:]:
        sentence = _as_sentence(body[start:end], vocabulary)
        names_a_finding = sentence.hits["term"] and not sentence.hits["clinical"]
        if _is_description(sentence) or (names_a_finding and section in ("technique", "comparison")):
            return start
    return len(body)


def _as_sentence(text: str, vocabulary: Vocabulary) -> Sentence:
    item = ITEM.match(text := text.strip())
    sentence = Sentence(split_words(text[item.end() if item else 0 :][:600]), vocabulary)
    sentence.analyse()
    return sentence


def _is_description(sentence: Sentence, by_verb: bool = True) -> bool:
    """Whether it reads as a statement of what is seen, and not as a symptom, a known diagnosis or advice."""
    hits, size = sentence.hits, len(sentence.words)
    if hits["clinical"] or "aside_before" in sentence.roles or "advice" in sentence.roles:
        return False
    if not (hits["term"] or hits["lesion"] or hits["normal"] or (by_verb and sentence.sites)):
        return False
    stated = by_verb and any(role in _STATEMENT_CUES for role in sentence.roles)
    return bool(stated or hits["normal"] or hits["side"] or sentence.grades or sentence.is_graded(0, size))


def _heading_before(text: str, mark: re.Match[str], last: Heading, vocabulary: Vocabulary) -> Heading | None:
    floor = max(last.end, mark.start() - _LONGEST_HEADING)
    label = _BEFORE_HEADING.search(text[floor : mark.start()].rstrip("*_ "))
    if label is None:
        return None
    start = floor + label.start()
    colon = mark.group() == ":"
    if not colon and not _STATEMENT_START.search(text, max(0, start - 20), start):
        return None
    previous = ""
    for word in _HEADING_WORD.finditer(label.group()):
        key = name_key(label.group()[word.start() :].lower().replace("(s)", ""))
        known = vocabulary.headings.get(key)
        if known and not word.start():
            return Heading(start, mark.end(), *known)
        if not colon:
            return None
        # After other words: "Chest with contrast:" ends in a heading of the technique, yet starts the description.
        is_section_name = known and key == name_key(known[0])
        if known and previous not in _NOT_BEFORE_A_HEADING and (is_section_name or not last.describes):
            return Heading(start + word.start(), mark.end(), *known)
        previous = word.group().lower()
    words = split_words(label.group())
    if len(words) > _LONGEST_LABEL:
        return None
    hits = vocabulary.index.find(words)
    if hits["context_label"] and not hits["term"]:
        return Heading(start, mark.end(), _HISTORY, False)
    names_anatomy = (hits["site"] or hits["region"]) and not hits["lesion"] and not hits["clinical"]
    ends_context = not last.describes and any(map(str.isalnum, text[last.end : start][-80:]))
    if ends_context and names_anatomy and not hits["term"]:
        return Heading(start, start, _FINDINGS, True)
    return None


def plain_text(cell: str) -> str:
    r"""Convert RTF, HTML, HL7's escapes and a workbook's ``_x000D_`` to plain text. Plain text is left as it is.

    Example:
        >>> plain_text(r"<b>FINDINGS:</b>\X0A\No effusion.")
        'FINDINGS:\nNo effusion.'
    """
    if _WORKBOOK_ESCAPE.search(cell):
        from openpyxl.utils.escape import unescape  # slow to import

        cell = _WORKBOOK_ESCAPE.sub(lambda code: unescape(code[0].lower()), cell)
    if "\\" in cell and "{\\rtf" not in cell:
        cell = _HL7_ESCAPE.sub(_from_hl7, cell)
    if "{\\rtf" in cell:
        before, *documents = _RTF_START.split(cell)
        parts = (document.rpartition("}") if "}" in document else (document, "", "") for document in documents)
        cell = before + "\n".join(rtf_to_text(rtf + end, errors="replace") + after for rtf, end, after in parts)
    if "&" in cell and not _TAG.search(cell):
        cell = _ENTITY.sub(lambda entity: html.unescape(entity[0].lower()), cell.replace("&amp;", "&"))
    if "<" in cell and _TAG.search(cell):
        cell = _HTMLText(cell).text
    return (_LINE_BREAK.sub("\n", cell) if "~" in cell or "\\" in cell else cell).replace("\xa0", " ")


def _from_hl7(escape: re.Match[str]) -> str:
    code = escape[0].lower() if "." in escape[0] else escape[0].upper()
    return hl7.Message().unescape(code, {"H": "", "N": ""})  # H and N turn highlighting on and off


class _HTMLText(HTMLParser):
    """Its `text` has a line for each block, and a table's row as ``first | second``."""

    def __init__(self, markup: str) -> None:
        super().__init__()
        self.pieces, self.in_row, self.hidden = [""], False, False
        self.feed(re.sub(r"<(?![/!?]?[a-zA-Z-][^<>]{0,2000}>)", "&lt;", markup))  # "<5 mm" is no tag
        self.close()
        self.text = " | ".join(cell.strip() for cell in "".join(self.pieces).split("\0"))

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self.hidden = tag in ("style", "script", "title")
        if tag in ("td", "th", "tr"):
            self.pieces.append("\0" * (self.in_row and tag != "tr"))
            self.in_row = tag != "tr"
        if re.fullmatch(_BLOCK_TAGS, tag):
            self.pieces.append("\n- " if tag == "li" else "\n")

    def handle_endtag(self, tag: str) -> None:
        self.hidden = False
        self.pieces.append("\n" if tag != "br" and re.fullmatch(_BLOCK_TAGS, tag) else "")

    def handle_data(self, data: str) -> None:
        self.pieces.append("" if self.hidden else data)


def _forms_as_statements(text: str) -> str:
    """Write each answer of a form as ``Effusion: no``, and leave out the options that are not ticked."""
    if "|" in text or (("[" in text or "(" in text or not text.isascii()) and _BOX.search(text)):
        text = "\n".join(map(_form_line, text.splitlines()))
    return _ANSWER.sub(lambda answer: f": {_ANSWERS.get(answer[1].lower(), answer[1])}", text)


def _form_line(line: str) -> str:
    if "|" in line:
        first, *cells = [cell.strip(" :") for cell in line.strip("| \t").split("|")]
        line = f"{first}{': ' if len(cells) == 1 else '; '}{'; '.join(cells)}" if cells else first
    parts = _BOX.split(line)
    if len(parts) == 1:
        return line
    options, ticks = [part.strip(" \t,;/") for part in parts[::2]], parts[1::2]
    if any(map(str.isalnum, options[-1])):  # each box stands before its option
        label = options.pop(0).strip(":-*• ")
    else:
        label, _, options[0] = options[0].rpartition(":")
    ticked = "; ".join(option.strip() or "yes" for option, tick in zip(options, ticks, strict=False) if tick)
    return f"{label}: {ticked}".strip(":. ") + "." if ticked else ""
