"""Whether a sentence affirms, denies or doubts each of its words. A cue reaches no further than its list of phrases."""

import re
from collections.abc import Iterable
from enum import IntEnum
from itertools import takewhile

from ctvlp.reports.clauses import CUES_AFTER, CUES_BEFORE, LISTED, Phrase, Sentence, cue_end
from ctvlp.reports.words import Span, millimetres


class Stance(IntEnum):
    """In the order in which one mention outweighs another."""

    ASIDE = 0  # history, a question put to the scan, advice, or what was not assessed
    DENIED = 1
    HEDGED = 2
    LIKELY = 3
    AFFIRMED = 4


_STANCES = {
    **dict.fromkeys(("negation_before", "negation_after"), Stance.DENIED),
    **dict.fromkeys(("hedge_before", "hedge_after", "versus", "?"), Stance.HEDGED),
    **dict.fromkeys(("aside_before", "aside_after", "unassessed_before", "unassessed_after", "advice"), Stance.ASIDE),
    "likely": Stance.LIKELY,
}
_REACH = {"negation_adjacent": 5, "negation_prefix": 1}  # in words
_GOVERNING = frozenset({*_STANCES, *_REACH, "negation_suffix"})
_DATE = re.compile(r"(?:19|20)\d\d|\d+/\d+/\d+|\d+/\d{4}")
_ZERO = re.compile(r"0+(?:[.,]0+)?|zero")


def stance_on(sentence: Sentence, span: Span) -> Stance:
    if sentence.words[:2] == ["negatives", ":"] or ("score" in sentence.hits and _scores_zero(sentence, span)):
        return Stance.DENIED
    if "advice" in sentence.roles and _is_a_rule(sentence, span):
        return Stance.ASIDE
    if not sentence.stances and _GOVERNING.isdisjoint(sentence.roles) and ":" not in sentence.words:
        return Stance.AFFIRMED
    if not sentence.stances:
        stances = [Stance.AFFIRMED] * len(sentence.words)
        _decide(sentence, sentence.outer_roles, sentence.phrases, stances)
        for phrases in sentence.brackets:
            if phrases[0].is_predicate:  # "effusion (now resolved)"
                phrases[0].subject = sentence.phrase(phrases[0].start - 1).first
            _decide(sentence, sentence.roles, phrases, stances)
        sentence.stances = stances
    return sentence.stances[span.start]


def _decide(sentence: Sentence, roles: list[str], phrases: list[Phrase], stances: list[Stance]) -> None:
    """Weaken `stances` by each cue. One that stands before its words holds to the end of its list."""
    stance, cue, list_start = Stance.AFFIRMED, "", 0
    for phrase in phrases:
        if ":" in phrase.links and phrase.tie != LISTED:
            answer = _answer_to_label(sentence, roles, phrase)
            stances[list_start : phrase.start] = [_weaker(answer, one) for one in stances[list_start : phrase.start]]
        if phrase.tie != LISTED:
            stance, cue, list_start = Stance.AFFIRMED, "", phrase.first
        elif ":" in phrase.links and "negation_after" in roles[list_start : phrase.start]:  # "Not seen: ..."
            stance, cue = Stance.DENIED, "negation_before"
        for at, role in enumerate(roles[phrase.first : phrase.end], phrase.first):
            if role == "neutral" or (role == "verb" and cue == "aside_before"):
                stance = Stance.AFFIRMED
            elif role in _GOVERNING:
                for word in _governed(sentence, roles, phrase, at):
                    stances[word] = _weaker(stances[word], _STANCES.get(role, Stance.DENIED))
                if role in CUES_BEFORE or role == "versus" or (role == "?" and at == phrase.first):
                    stance, cue = _weaker(stance, _STANCES[role]), role
            if cue and not (stance <= Stance.DENIED and _is_presupposed(sentence, roles, at, cue)):
                stances[at] = _weaker(stances[at], stance)


def _weaker(one: Stance, other: Stance) -> Stance:
    """A denial reaches over any other cue: "no finding suspicious for pneumonia"."""
    return one if one is Stance.DENIED or one < other != Stance.DENIED else other


def _governed(sentence: Sentence, roles: list[str], phrase: Phrase, cue: int) -> Iterable[int]:
    """The words that a cue governs, other than the rest of its list: its subject, or the words beside it."""
    role, after = roles[cue], min(cue_end(roles, cue), phrase.end)
    if role in ("?", "versus"):
        return range(max(phrase.first, cue - 7), cue)
    if role == "negation_suffix":  # "hernia repair"
        return range(max(0, min((a for a, b, _ in sentence.hits["term"] if b == cue), default=cue - 1)), cue)
    if role in _REACH and after < phrase.end:
        reach = range(after, min(after + _REACH[role], len(roles)))
        return takewhile(lambda at: roles[at] not in ("preposition", ",", "and", "with", "clause_break", ")"), reach)
    is_last = after == phrase.end and role in ("negation_adjacent", "likely", "hedge_before")  # "... is likely"
    if not (role in CUES_AFTER or is_last) or _is_of_another_exam(sentence, cue, after):
        return ()
    is_partial = sentence.words[after - 1] in ("none", "unlikely") or sentence.has("side", after, phrase.end)
    if is_partial and phrase.is_predicate and phrase.links - {":"} and {*roles[after : phrase.end][:1]} - {"verb"}:
        return range(after, phrase.end)  # "nodules, none calcified"; "seen on the left and absent on the right"
    stops = {"hedge_before", "neutral", "aside_before", "advice", "neutral" if role == "negation_after" else "likely"}
    start = max((at for at in range(phrase.subject, cue) if roles[at] in stops), default=phrase.subject)
    if "definite" not in roles[start:cue]:
        return range(start, cue)
    placed = (at for at in range(start, cue) if roles[start] == "preposition" or "of" in sentence.words[start:at][-5:])
    return {*range(start, cue)} - {at for at in placed if _is_presupposed(sentence, roles, at, "")}


def _is_presupposed(sentence: Sentence, roles: list[str], position: int, cue: str) -> bool:
    """ "No cavity within the mass" says that there is a mass, and so does advice on "the mass" or "a 6 mm mass"."""
    for at in range(position - 1, max(0, position - 8), -1) if not cue.startswith(("aside", "unassessed")) else ():
        if roles[at] == "definite":
            return cue == "advice" or roles[at - 1] in ("preposition", "neighbour")
        is_sized = cue == "advice" and millimetres(sentence.words[at])
        if is_sized or (roles[at] == "article" and sentence.words[at - 1] in ("in", "within")):
            return True
        if roles[at] not in ("", "+", "earlier", "negation_prefix"):
            break
    return False


def _answer_to_label(sentence: Sentence, roles: list[str], answer: Phrase) -> Stance:
    """A template names the finding first and answers after a colon: "Pleural effusion: none"."""
    if sentence.words[answer.first : answer.end] in ([], ["0"]):
        is_lead_in = sentence.is_graded(0, answer.start) or "clause_start" in roles  # "Several nodules, for example:"
        return Stance.DENIED if answer.first < answer.end else Stance.AFFIRMED if is_lead_in else Stance.ASIDE
    is_label = answer.start == sentence.label_end and not sentence.is_graded(0, answer.start)  # "A 6 mm nodule:" is not
    for at in range(answer.first, len(roles)) if is_label or sentence.has_only(answer.first, answer.end) else ():
        if roles[at] in ("neutral", "with", "clause_break", "which", ",") or sentence.is_graded(at, at + 1):
            break
        if sentence.has("normal", at, at + 1) or roles[at] == "negation_adjacent":
            return Stance.DENIED
        if roles[at] in _STANCES or sentence.has("unsure", at, at + 1):
            return _STANCES.get(roles[at], Stance.HEDGED)
        if any(sentence.has(kind, at, at + 1) for kind in ("seen", "continuing", "term", "side")):
            break
    return Stance.AFFIRMED


def _is_of_another_exam(sentence: Sentence, cue: int, after: int) -> bool:
    """What was "not seen on the radiograph", or "not present in 2019", is seen now."""
    end = sentence.phrase(cue).end if {"not", "absent"} & set(sentence.words[cue:after]) else 0
    for at in range(after, min(after + 7, end)):
        if sentence.has("this_exam", at, at + 1) or sentence.roles[at] in CUES_AFTER:
            break
        if sentence.has("other_exam", at, at + 1) or _DATE.fullmatch(sentence.words[at]):
            start = sentence.clause(cue).start
            return not sentence.has("other_exam", start, cue) or sentence.has("continuing", start, cue)
    return False


def is_an_alternative(sentence: Sentence, span: Span) -> bool:
    """As both are in "atelectasis or pneumonia", but not the nodule in "two or three nodules"."""
    if "or" not in sentence.roles:
        return False
    index = sentence.phrases.index(phrase := sentence.phrase(span.start))
    if "or" in phrase.links and index and "preposition" not in sentence.roles[phrase.first : span.start]:
        before = sentence.phrases[index - 1]
        is_noun = sentence.words[before.end - 1].isalpha() and not sentence.has("site", before.end - 1, before.end)
        return span.start - phrase.first < 3 and is_noun and not before.is_modifier
    later = sentence.phrases[index + 1 : index + 3] if phrase.end == span.end else []
    is_list = all(one.tie == LISTED and "," in one.links for one in later[:1])
    return any("or" in one.links for one in later[: 1 + is_list])


def _is_a_rule(sentence: Sentence, span: Span) -> bool:
    """A guideline's sentence may start with its subject: "Nodules under 6 mm need no follow-up per Fleischner"."""
    words = sentence.words
    if span.start > 3 or not words[span.end - 1].endswith("s") or any(sentence.roles[: span.start]):
        return False
    rest = words[span.end : words.index(",") if "," in words else len(words)]
    is_general = not sentence.is_graded(0, span.start) and not {"require", "need", "warrant", "should"}.isdisjoint(rest)
    return is_general or words[0] == "for"


def _scores_zero(sentence: Sentence, span: Span) -> bool:
    """As in "the calcium score is 0"."""
    score = sentence.hits["score"][0][0]
    numbers = [at for at, word in enumerate(sentence.words) if at > score and (word[0].isdigit() or word == "zero")]
    scores = numbers[:1] + [at for at in numbers if sentence.has("site", at - 2, at)]  # "LAD 0, RCA 54"
    return abs(score - span.start) <= 6 and bool(scores) and all(_ZERO.fullmatch(sentence.words[at]) for at in scores)
