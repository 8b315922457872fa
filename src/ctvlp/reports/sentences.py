"""Join the lines that were wrapped to fit a page, and cut text into sentences.

Letter case never counts, so a report in capitals breaks in the same places. Every pattern looks a bounded way around
it, so the time is linear.
"""

import re
from dataclasses import dataclass
from functools import cached_property

_OTHER_LINE_ENDS = re.compile("[\r\v\f\x85\u2028\u2029]")
_BREAK = re.compile(r"\n\s*")
ITEM = re.compile(
    r"[-*–—•●▪◦·>]\s?(?=[^\W\d])|[-*–—•●▪◦·>]\s+|[(#]?\d{1,3}[.)](?!\d)\s*|\(?[a-z]\)\s+|[a-h]\.\s+", re.I
)
"""A bullet or a number that starts an item of a list."""
LABEL = re.compile(r"[*#]{0,4} ?[^\W\d][\w /&,()-]{1,40}:(?!\d)")
_STOPS = tuple(".!?。")
_LEADS_ON = re.compile(
    r"(?:[,(/&]|\w-|(?<!: )(?<!:)\bno|(?<!\w )(?<!\w)clinical|\b(?:not|of|or|nor|and|the|an?|in|with|without|for"
    r"|to|is|are|was|were|at|on|by|any|be|been|has|have|as|from|than|that|which|but|may|could|cannot|there"
    r"|versus|vs|within|(?<=, )none))$"
)
_MODIFIER = re.compile(
    r"\b(?:[a-z]{2,}(?:al|ic|ary|lar|ous|ant|ly|oid)|lymph|ground|glass|airspace|lung|bowel|midline|free|acute|new|large"
    r"|small|mild|moderate|severe|trace|left|right|upper|middle|lower|definite|obvious|discrete|calcified|enlarged|wall"
    r"|artery|skull|kidney|filling|[mc]m|shows?|demonstrates?|reveals?|suggests?|represents?|reflects?|rule|ruled)$"
)
_PREDICATE = re.compile(
    r"(?:\w (?:ab)?normal|bilaterally|megaly|(?:\bis|\bare|:) (?:\w+ly )?\w+(?<!ly)|\bon the (?:left|right)"
    r"|\b(?:in|of) (?:the|either) (?:\w+ )?(?:lung|kidney)|\d ?[mc]m|(?:heart|liver|spleen) (?:\w+ly )?enlarged)$"
)
_FINDING = re.compile(
    r"(?:sion|[dczf]ation|ction|sis|itis|thorax|ia|ma|pathy|megaly|it(?:y|ie)|nodule|mass|masse|disease|finding|change"
    r"|process|fluid|hemorrhage|fracture|ism|cyst|ascite|shift|effect|infarct|clear|unremarkable|none|contrast)s?$"
)
_OTHER_LAST_WORD = re.compile(
    r"(?:seen|present|(?:enlarg|resolv|not|identifi|detect|observ|unchang|exclud|remov)ed|negative|intact|lobe|stone"
    r"|limit|chest|pelvi|head|protocol|air|[\d)])s?$"
)
_FOLLOWS_ON = re.compile(
    r"[,;:)]|(?:or|nor|and|of|with|without|is|are|was|were|has|have|to|for|than|which|that|but|seen|noted|identified|vs"
    r"|detected|observed|present|cannot|may|measuring|effect|shift|size|protocol|x-|radiograph|tube|appears?|remains?"
    r"|versus|[mc]m|consistent|compatible|except|other than|apart from|\w+s (?:the|an?)|(?:in|on|at|within) (?!\w+,))\b"
)
_OPENS = re.compile(r"(?:no|there|the|findings|impression)\b(?! of)")
_DENIES = re.compile(r"(?:no|there)\b")
_LONE_HEADING = re.compile(r"[#* ]{0,4}(?:findings|impression|conclusion|technique|comparison|history)[* ]{0,99}\n")
_NARROWEST_PAGE = 16
_SLACK = 2  # characters by which a wrapped line may fall short, as where spaces were dropped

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
    spans, start, content = [], 0, _CONTENT.search(text)
    for mark in _CANDIDATE.finditer(text):
        if content is None or content.start() >= mark.start():
            continue
        if _PLAIN_STOP.match(text, mark.start()):
            end, is_end = mark.start() + 1, True
        elif mark[0][0] in _STOPS:
            end, is_end = mark.end(), _stop_ends_sentence(text, mark, content.start())
        else:
            end, is_end = mark.start(), mark[0][0] != "\n" or _line_ends_sentence(text, mark, content.start())
        if is_end and (content := _CONTENT.search(text, end)):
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
    """Every line break ends a sentence, except between a label and its answer."""
    if not text[max(first, mark.start() - 80) : mark.start()].rstrip().endswith(":"):
        return True
    return bool(mark.group().count("\n") > 1 or ITEM.match(text, mark.end()) or LABEL.match(text, mark.end()))


def halves(text: str) -> tuple[str, str]:
    """Cut between sentences if there are two, so that a denial stays whole."""
    for parts in (split_sentences(text), text.split()):
        if len(parts) > 1:
            return " ".join(parts[: len(parts) // 2]), " ".join(parts[len(parts) // 2 :])
    return text[: len(text) // 2], text[len(text) // 2 :]


@dataclass
class _Break:
    start: int
    end: int
    blank: bool  # a blank line, not just a new one
    full: bool  # the next word would not have fitted on the line
    line: str
    following: str
    stopped: bool = False  # the full lines that follow end in a stop

    @property
    def is_open(self) -> bool:
        return not self.line.endswith((*_STOPS, ":"))

    @property
    def leads_an_entry(self) -> bool:
        return bool(ITEM.match(self.following) or LABEL.match(self.following))

    @property
    def may_end_a_statement(self) -> bool:
        ending = self.line[-60:]
        if _FINDING.search(ending) or _DENIES.match(self.following) or self.line.startswith(("ct ", "cta ")):
            return True
        hints = _OTHER_LAST_WORD.search(ending) or _PREDICATE.search(ending) or _OPENS.match(self.following)
        return bool(hints) and not self.stopped

    @cached_property
    def is_mid_sentence(self) -> bool:
        """Whether the words on either side show that the sentence goes on."""
        if not self.is_open:
            return False
        ending = self.line[-60:]
        if ITEM.match(self.following):
            return bool(self.following[0].isdigit() and _LEADS_ON.search(ending) and self.following[:2] != "1.")
        if _LEADS_ON.search(ending):
            return True
        if LABEL.match(self.following):
            return self.full and self.line.endswith(("artery", "pleural", "pulmonary", "lymph"))
        is_wrapped = self.full and self.stopped and not (self.blank or self.may_end_a_statement)
        if is_wrapped or _FOLLOWS_ON.match(self.following):
            return True
        return bool(_MODIFIER.search(ending) and not _PREDICATE.search(ending) and not _OPENS.match(self.following))


def unwrap(text: str) -> str:
    """`text`, at the same length, with spaces for the line breaks that only wrap it. Each one left ends a statement.

    In a text that was evidently wrapped, and whose statements end in stops, every full line runs on. In any other, a
    full line runs on unless its last word can end a statement.
    """
    text = _OTHER_LINE_ENDS.sub("\n", text.replace("\r\n", " \n"))
    if "\n" not in text:
        return text
    breaks = _breaks(text)
    chosen = [gap for gap in breaks if not (gap.is_mid_sentence or (gap.full and gap.is_open))]  # by the writer
    double_spaced = all(gap.blank for gap in breaks)
    has_list = ITEM.match(text.lstrip()) or any(ITEM.match(gap.following) for gap in chosen)
    has_labels = any(LABEL.match(gap.following) for gap in chosen)
    is_prose = (
        "." in text
        and any(gap.full and gap.is_mid_sentence for gap in breaks)
        and not any(gap.is_open and not gap.blank and " " in gap.line and not gap.leads_an_entry for gap in chosen)
    )
    pieces, start = [], 0
    for gap in breaks:
        runs_on = gap.is_mid_sentence
        if gap.full and not runs_on and (double_spaced or not gap.blank):
            if ITEM.match(gap.following):
                runs_on = is_prose and not has_list
            elif LABEL.match(gap.following):
                runs_on = is_prose and not has_labels and ":" not in gap.line.rpartition(". ")[2]
            else:
                runs_on = is_prose or (gap.is_open and not gap.may_end_a_statement)
        if runs_on:
            pieces += [text[start : gap.start], " " * (gap.end - gap.start)]
            start = gap.end
    return "".join([*pieces, text[start:]])


def _breaks(text: str) -> list[_Break]:
    width = max(_NARROWEST_PAGE, *(len(line.rstrip()) for line in text.split("\n")))
    breaks, start = [], 0
    for mark in _BREAK.finditer(text):
        line = text[start : mark.start()].rstrip()
        following = text[mark.end() : mark.end() + 80].lower()
        if line and following:
            fitted = len(line) + 1 + len(following.split(maxsplit=1)[0]) + _SLACK <= width
            full = not (fitted or _LONE_HEADING.match(following) or _LONE_HEADING.match(f"{line.lower()}\n"))
            blank = mark.group().count("\n") > 1
            breaks.append(_Break(mark.start(), mark.end(), blank, full, " ".join(line.lower().split()), following))
        start = mark.start() + mark.group().rindex("\n") + 1
    stopped, end = False, len(text)
    for gap in reversed(breaks):
        next_line = text[gap.end : end].rstrip()
        gap.stopped = ". " in next_line or next_line.endswith(_STOPS) or stopped
        stopped, end = gap.stopped and gap.full and not gap.leads_an_entry, gap.start
    return breaks
