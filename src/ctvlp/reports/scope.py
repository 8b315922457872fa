"""Whether a sentence affirms, denies or doubts the words at some place in it."""

from enum import IntEnum

from ctvlp.reports.clauses import Sentence
from ctvlp.reports.phrases import Span


class Stance(IntEnum):
    """In the order in which one mention outweighs another."""

    ASIDE = 0  # history, a question put to the scan, or advice
    DENIED = 1
    HEDGED = 2
    LIKELY = 3
    AFFIRMED = 4


_BEFORE = {
    "negation_before": Stance.DENIED,
    "negation_adjacent": Stance.DENIED,
    "negation_prefix": Stance.DENIED,
    "hedge_before": Stance.HEDGED,
    "versus": Stance.HEDGED,
    "aside_before": Stance.ASIDE,
    "likely": Stance.LIKELY,
}
_AFTER = {"negation_after": Stance.DENIED, "hedge_after": Stance.HEDGED, "aside_after": Stance.ASIDE}
_REACH = {"negation_adjacent": 4, "negation_prefix": 0}  # in words
_LINKS = (",", "and", "with")


def stance_on(sentence: Sentence, span: Span) -> Stance:
    if span.end <= sentence.label_end and (answer := _answer_to_label(sentence)) is not None:
        return answer
    before, after = _cue_before(sentence, span), _cue_after(sentence, span)
    if Stance.DENIED in (before, after):
        return Stance.DENIED
    return min(before, after)


def _answer_to_label(sentence: Sentence) -> Stance | None:
    """A template names the finding first and answers after a colon: "Pleural effusion: none"."""
    first = sentence.label_end + 1
    if first == len(sentence.words):
        return Stance.ASIDE
    role = sentence.roles[first]
    if sentence.has("normal", first, first + 3) and role != "neutral":
        return Stance.DENIED
    if role.startswith("negation") and role != "negation_prefix":
        return Stance.DENIED
    return Stance.HEDGED if role.startswith("hedge") else None


def _cue_before(sentence: Sentence, span: Span) -> Stance:
    """Walk back through the clause. A denial reaches over a hedge: "no finding suspicious for pneumonia"."""
    roles = sentence.roles
    found = Stance.AFFIRMED
    depth = 0
    linked = False
    for position in range(span.start - 1, sentence.clause(span.start).start - 1, -1):
        role = roles[position]
        if not role:
            continue
        if role in ("(", ")"):
            depth = depth + 1 if role == ")" else max(0, depth - 1)
        elif depth:
            continue
        elif role in _BEFORE:
            if role in _REACH and (linked or span.start - sentence.cue_end(position) > _REACH[role]):
                continue
            if _BEFORE[role] is Stance.DENIED:
                return found if _escapes_denial(sentence, position, span) else Stance.DENIED
            if not (role == "aside_before" and _turns_to_the_scan(sentence, position, span)):
                found = min(found, _BEFORE[role])
        elif _ends_scope(sentence, position, span):
            break
        elif role in _LINKS or role == "preposition":
            linked = True
    return found


def _ends_scope(sentence: Sentence, position: int, span: Span) -> bool:
    role = sentence.roles[position]
    if role == ":":  # but not in "no evidence of: effusion"
        return sentence.roles[position - 1] not in ("+", "negation_before")
    return role == "neutral" or (role in _LINKS and _starts_new_item(sentence, position, span))


def _turns_to_the_scan(sentence: Sentence, cue: int, span: Span) -> bool:
    """An aside ends at what is seen: "given the history of smoking, emphysema is seen"."""
    between, rest = sentence.roles[cue : span.start], sentence.roles[span.end : sentence.clause(span.start).end]
    return "verb" in between or ("," in between and "verb" in rest)


def _starts_new_item(sentence: Sentence, link: int, span: Span) -> bool:
    """In "no pneumothorax, small left effusion" the grade starts a statement; in a list closed by "or" it does not."""
    roles, first = sentence.roles, link + 1
    start, end = sentence.clause(span.start)
    if "or" in roles[link:end]:
        return False
    if sentence.has("seen", span.end, end) and sum(role in _LINKS for role in roles[start:end]) == 1:
        return roles[link] != "with" and (sentence.has("term", start, link) or sentence.has("lesion", start, link))
    if roles[first] in ("article", "definite") or sentence.words[first][0].isdigit():
        return True
    return sentence.has("continuing", first, first + 1) or sentence.is_graded(first, first + 1)


def _escapes_denial(sentence: Sentence, cue: int, span: Span) -> bool:
    between = sentence.roles[cue : span.start]
    if "verb" in between and "with" in between[between.index("verb") :]:
        return True  # "no nodule is seen in this patient with emphysema"
    return _is_a_place(sentence, span, cue)


def _is_a_place(sentence: Sentence, span: Span, floor: int) -> bool:
    """Whether the finding is where something else is denied: "no cavity within the consolidation"."""
    roles = sentence.roles
    for position in range(span.start - 1, max(floor, span.start - 7), -1):
        if roles[position] == "definite":
            return roles[position - 1] == "preposition"
        if roles[position] not in ("", "+", "earlier"):
            return False
    return False


def _cue_after(sentence: Sentence, span: Span) -> Stance:
    roles, end = sentence.roles, sentence.clause(span.start).end
    depth = 0
    link = None
    for position in range(span.end, end):
        role = roles[position]
        if not role:
            continue
        if role == "(":
            depth += 1
        elif role == ")":
            if not depth:
                break
            depth -= 1
        elif depth:
            if role == "negation_after" and roles[position - 1] == "(" and link is None:
                return Stance.DENIED  # "effusion (now resolved)"
        elif role in ("?", "versus"):
            return Stance.HEDGED if link is None and position - span.end <= 6 else Stance.AFFIRMED
        elif role == "negation_after" or (role == "negation_adjacent" and sentence.cue_end(position) == end):
            return Stance.AFFIRMED if _stands_apart(sentence, span, link, position) else Stance.DENIED
        elif role in _AFTER:
            return _AFTER[role] if link is None or roles[link] == "and" or link + 1 == position else Stance.AFFIRMED
        elif role == "likely" and position + 1 == end:
            return Stance.LIKELY
        elif role in ("negation_before", "hedge_before", "likely", "neutral", "aside_before"):
            break
        elif role in _LINKS and link is None:
            link = position
    return Stance.AFFIRMED


def _stands_apart(sentence: Sentence, span: Span, link: int | None, cue: int) -> bool:
    """Whether a later denial is of something else: "mild emphysema, effusion not seen"."""
    roles = sentence.roles
    if link is None or "which" in roles[link:cue] or not any(role == "" for role in roles[link:cue]):
        return _is_a_place(sentence, span, 0) and "of" in sentence.words[max(0, span.start - 5) : span.start]
    if link == span.end and roles[link] == "," and _is_a_place(sentence, span, 0):
        return True
    if "or" in roles[link:cue] or sentence.has("previously", 0, cue):
        return False
    start = span.start
    while start > sentence.clause(span.start).start and roles[start - 1] not in _LINKS:
        start -= 1
    return sentence.is_graded(start, link) or sentence.has("continuing", start, link)
