"""Whether a sentence affirms, denies or doubts the words at some place in it."""

from enum import IntEnum

from ctvlp.reports.clauses import LINKS, Sentence
from ctvlp.reports.words import Span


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
    "hedge_before": Stance.HEDGED,
    "aside_before": Stance.ASIDE,
    "likely": Stance.LIKELY,
}
_AFTER = {"negation_after": Stance.DENIED, "hedge_after": Stance.HEDGED, "aside_after": Stance.ASIDE}
_ADJACENT_REACH = 4


def stance_on(sentence: Sentence, span: Span) -> Stance:
    before, after = _cue_before(sentence, span), _cue_after(sentence, span)
    if Stance.DENIED in (before, after):
        return Stance.DENIED
    return min(before, after)


def _cue_before(sentence: Sentence, span: Span) -> Stance:
    """Walk back through the clause. A denial reaches over a hedge: "no finding suspicious for pneumonia"."""
    roles = sentence.roles
    found = Stance.AFFIRMED
    depth = 0
    linked = False
    for position in range(span.start - 1, sentence.clause(span.start).start - 1, -1):
        role = roles[position]
        if role == ")":
            depth += 1
        elif role == "(":
            depth = max(0, depth - 1)
        elif depth or not role:
            continue
        elif role in _BEFORE:
            if role == "negation_adjacent" and (linked or span.start - sentence.cue_end(position) > _ADJACENT_REACH):
                continue
            if _BEFORE[role] is Stance.DENIED:
                return found if _presupposed(sentence, span, position) else Stance.DENIED
            if not (role == "aside_before" and _verb_between(sentence, position, span)):
                found = min(found, _BEFORE[role])
        elif role in (",", "and", "with") and _starts_new_item(sentence, position, span):
            break
        elif role == "neutral" and found is Stance.AFFIRMED and not linked:
            break
        elif role in (",", "and", "with", "preposition"):
            linked = True
    return found


def _verb_between(sentence: Sentence, cue: int, span: Span) -> bool:
    """An aside ends where the sentence turns to what is seen: "given the history of smoking, emphysema is seen"."""
    between = sentence.roles[cue : span.start]
    return "verb" in between or (
        "," in between and "verb" in sentence.roles[span.end : sentence.clause(span.start).end]
    )


def _starts_new_item(sentence: Sentence, link: int, span: Span) -> bool:
    """In "no pneumothorax, small left effusion" the grade starts a statement; in a list closed by "or" it does not."""
    roles, first = sentence.roles, link + 1
    if "or" in roles[link : sentence.clause(span.start).end]:
        return False
    if roles[first] == "article" or sentence.words[first][0].isdigit():
        return True
    return any(start == first for start, _, _ in sentence.grades)


def _presupposed(sentence: Sentence, span: Span, floor: int) -> bool:
    """Whether the finding is where something else is denied: "no cavity within the consolidation"."""
    roles = sentence.roles
    for position in range(span.start - 1, max(floor, span.start - 7), -1):
        if roles[position] == "definite":
            return roles[position - 1] == "preposition" and not any(
                position < start < span.start - 2 for start, _, _ in sentence.sites
            )
        if roles[position] not in ("", "+"):
            return False
    return False


def _cue_after(sentence: Sentence, span: Span) -> Stance:
    roles, end = sentence.roles, sentence.clause(span.start).end
    depth = 0
    linked = False
    for position in range(span.end, end):
        role = roles[position]
        if role == "(":
            depth += 1
        elif role == ")":
            if not depth:
                break
            depth -= 1
        elif depth or not role:
            continue
        elif role == "?":
            return Stance.AFFIRMED if linked or position - span.end > 6 else Stance.HEDGED
        elif role == ":" and position + 1 < end and sentence.cue_end(position + 1) == len(roles):
            answer = roles[position + 1]  # "Pleural effusion: no"
            return _BEFORE.get(answer, _AFTER.get(answer, Stance.AFFIRMED))
        elif role in _AFTER:
            if role == "negation_after" and _presupposed(sentence, span, 0):
                break
            return (
                Stance.AFFIRMED if linked and role != "negation_after" and roles[position - 1] == "," else _AFTER[role]
            )
        elif role == "likely" and position + 1 == end:
            return Stance.LIKELY
        elif role in ("negation_before", "hedge_before", "likely", "neutral", "aside_before"):
            break
        elif role in LINKS or role == "with":
            linked = linked or role != "or"
    return Stance.AFFIRMED
