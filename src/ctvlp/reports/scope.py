"""Whether a sentence affirms, denies or doubts the words at some place in it."""

import re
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
    "advice": Stance.ASIDE,
    "likely": Stance.LIKELY,
}
_AFTER = {"negation_after": Stance.DENIED, "hedge_after": Stance.HEDGED, "aside_after": Stance.ASIDE}
_STANCES = frozenset({*_BEFORE, *_AFTER, "negation_suffix", "?"})
_REACH = {"negation_adjacent": 4, "negation_prefix": 0}  # in words
_LINKS = (",", "and", "with")
_DATE = re.compile(r"(?:19|20)\d\d|\d+/\d+/\d+|\d+/\d{4}")
_ZERO = re.compile(r"0+(?:[.,]0+)?|zero")


def stance_on(sentence: Sentence, span: Span) -> Stance:
    if sentence.hits.get("score") and _scores_zero(sentence, span):
        return Stance.DENIED
    if span.end <= sentence.label_end and (answer := _answer_to_label(sentence)) is not None:
        return answer
    if "advice" in sentence.roles and _is_a_rule(sentence, span):
        return Stance.ASIDE
    if _STANCES.isdisjoint(sentence.roles) and not sentence.label_end:  # as in most sentences that affirm
        return Stance.AFFIRMED
    before, after = _cue_before(sentence, span), _cue_after(sentence, span)
    if Stance.DENIED in (before, after):
        return Stance.DENIED
    return min(before, after)


def is_an_alternative(sentence: Sentence, span: Span) -> bool:
    """As both are in "atelectasis or pneumonia", but not the nodule in "two or three nodules"."""
    roles = sentence.roles
    if "or" not in roles:
        return False
    start, end = sentence.clause(span.start)
    for position in range(max(start + 1, span.start - 3), min(end - 1, span.end + 4)):
        if roles[position] != "or":
            continue
        if position < span.start:
            qualifies = any(sentence.has(kind, position - 1, position) for kind in ("site", "side", "grade"))
            is_noun = sentence.has("term", position - 1, position) or not qualifies
            if is_noun and sentence.words[position - 1].isalpha() and "preposition" not in roles[position : span.start]:
                return True
        elif position == span.end or (roles[span.end] == "," and sentence.has("term", span.end, position)):
            return True
    return False


def _is_a_rule(sentence: Sentence, span: Span) -> bool:
    """A guideline's sentence may start with its subject: "Nodules under 6 mm need no follow-up per Fleischner"."""
    words = sentence.words
    if span.start > 3 or not words[span.end - 1].endswith("s") or any(sentence.roles[: span.start]):
        return False
    if words[0] == "for":
        return True
    rest = words[span.end : words.index(",") if "," in words else len(words)]
    return not sentence.is_graded(0, span.start) and not {"require", "need", "warrant", "should"}.isdisjoint(rest)


def _scores_zero(sentence: Sentence, span: Span) -> bool:
    """As in "the calcium score is 0"."""
    score = sentence.hits["score"][0][0]
    numbers = [at for at, word in enumerate(sentence.words) if at > score and (word[0].isdigit() or word == "zero")]
    scores = numbers[:1] + [at for at in numbers if sentence.has("site", at - 2, at)]  # "LAD 0, RCA 54"
    return abs(score - span.start) <= 6 and bool(scores) and all(_ZERO.fullmatch(sentence.words[at]) for at in scores)


def _answer_to_label(sentence: Sentence) -> Stance | None:
    """A template names the finding first and answers after a colon: "Pleural effusion: none"."""
    first = sentence.label_end + 1
    if first == len(sentence.words):
        return Stance.ASIDE
    if sentence.words[first:] == ["0"]:
        return Stance.DENIED
    for position in range(first, len(sentence.words)):
        role = sentence.roles[position]
        if role == "+":
            continue
        if role in ("neutral", "with", "clause_break", "which", ",") or sentence.is_graded(position, position + 1):
            break
        if sentence.has("normal", position, position + 1) or (
            role.startswith("negation") and role != "negation_prefix"
        ):
            return Stance.DENIED
        if role.startswith("hedge") or sentence.has("unsure", position, position + 1):
            return Stance.HEDGED
        if role in ("aside_before", "aside_after", "advice"):
            return Stance.ASIDE
        if any(sentence.has(kind, position, position + 1) for kind in ("seen", "continuing", "term", "side")):
            break
    return None


def _cue_before(sentence: Sentence, span: Span) -> Stance:
    """Walk back through the clause. A denial reaches over a hedge: "no finding suspicious for pneumonia"."""
    roles = sentence.roles
    if sentence.words[:2] == ["negatives", ":"]:
        return Stance.DENIED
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
            if role == "advice" and _is_particular(sentence, span, position):
                continue
            if not (role == "aside_before" and _turns_to_the_scan(sentence, position, span)):
                found = min(found, _BEFORE[role])
        elif role == "negation_after" and sentence.cue_end(position) == sentence.label_end:
            return Stance.DENIED  # "Not seen: effusion, pneumothorax"
        elif _ends_scope(sentence, position, span):
            break
        elif role in _LINKS or role == "preposition":
            linked = True
    return found


def _ends_scope(sentence: Sentence, position: int, span: Span) -> bool:
    role = sentence.roles[position]
    if role == ":":
        return not leads_a_list(sentence, position)
    return role == "neutral" or (role in _LINKS and _starts_new_item(sentence, position, span))


def leads_a_list(sentence: Sentence, colon: int) -> bool:
    """Whether the words before a colon govern what follows it: "no evidence of:", "negative for the following:"."""
    cues = [role for role in sentence.roles[:colon] if role not in ("", "+", "definite", "preposition")]
    if cues and cues[-1] == "negation_after":
        return not sentence.has("term", 0, colon) and not sentence.has("site", 0, colon)
    if not cues or cues[-1] not in ("negation_before", "aside_before", "hedge_before", "advice"):
        return False
    return sentence.roles[colon - 1] in ("+", cues[-1]) or sentence.words[colon - 1] in ("following", "of", "for")


def _is_particular(sentence: Sentence, span: Span, cue: int) -> bool:
    """Advice on "the nodule" or "a 6 mm nodule" says that there is one; advice on "nodules under 6 mm" does not."""
    for position in range(span.start - 1, max(cue, span.start - 8), -1):
        role = sentence.roles[position]
        if role == "definite" or (sentence.words[position][0].isdigit() and sentence.is_graded(position, position + 1)):
            return True
        if role not in ("", "+", "earlier", "negation_prefix"):
            break
    return "," in sentence.roles[cue : span.start] and sentence.has("seen", span.end, len(sentence.words))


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
        elif role == "negation_suffix":
            if position == span.end:
                return Stance.DENIED
        elif role == "negation_after" or (role == "negation_adjacent" and sentence.cue_end(position) == end):
            if _is_of_another_exam(sentence, position):
                continue
            return Stance.AFFIRMED if _stands_apart(sentence, span, link, position) else Stance.DENIED
        elif role in _AFTER:
            return _AFTER[role] if link is None or roles[link] == "and" or link + 1 == position else Stance.AFFIRMED
        elif role == "likely" and position + 1 == end:
            return Stance.LIKELY
        elif role in ("negation_before", "hedge_before", "likely", "neutral", "aside_before", "advice"):
            break
        elif role in _LINKS and link is None:
            link = position
    return Stance.AFFIRMED


def _is_of_another_exam(sentence: Sentence, cue: int) -> bool:
    """What was "not seen on the radiograph", or "not present in 2019", is seen now."""
    start = sentence.cue_end(cue)
    if "longer" in sentence.words[cue:start] or not {"not", "absent"} & set(sentence.words[cue:start]):
        return False
    for position in range(start, min(start + 7, len(sentence.words))):
        if sentence.has("this_exam", position, position + 1) or sentence.roles[position] in (*_LINKS, "clause_break"):
            break
        if sentence.has("other_exam", position, position + 1) or _DATE.fullmatch(sentence.words[position]):
            return not sentence.has("other_exam", 0, cue) or sentence.has("continuing", 0, cue)
    return False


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
    if sentence.is_graded(start, link) or sentence.has("continuing", start, link):
        return True
    # A list that is denied as a whole ends in "and"; after a last comma, a second statement may start.
    last = max(position for position in range(link, cue) if roles[position] in _LINKS)
    placed = sentence.has("side", start, last) or sentence.has("grade", start, last)
    return roles[last] == "," and (placed or sentence.has("doubted", cue, sentence.cue_end(cue)))
