"""What a question asks of which finding. Every word must be accounted for, since any other could change the answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ctvlp.errors import InputError
from ctvlp.reports import Vocabulary
from ctvlp.reports.clauses import Sentence
from ctvlp.reports.mentions import find_mentions
from ctvlp.reports.words import name_key, singular, split_words
from ctvlp.tasks.reporting.questions import words as english

_STEM = 5  # letters that two forms of a word share, as "nodule" and "nodular" do


@dataclass(frozen=True)
class Question:
    """A question that reports answer.

    Attributes:
        finding: As the model spells it.
        kind: "presence", "side", "size" or "severity".
        side: For a question of presence, the side that it names, if any.
        yes_if: Whether "yes" means present or, as after "Is it absent?", absent. None if that is unclear.
        grade: For a question of presence, the severity that it names, if any.
        by_size: Whether it calls the severities small and large.
    """

    finding: str
    kind: str
    side: str = ""
    yes_if: bool | None = None
    grade: str = ""
    by_size: bool = False


def read_question(text: str, findings: Sequence[str], vocabulary: Vocabulary) -> Question:
    """Raises an `InputError` that names the cause, unless `text` asks for one finding's presence, side or extent."""
    plain = " ".join(word for word in split_words(text) if word[0].isalnum())
    for pattern, meaning in english.REWORDINGS:
        plain = re.sub(rf"\b(?:{pattern})\b", meaning, plain)
    words = plain.split()
    left_over = {name: rest for name in findings if (rest := _mask_finding(name, words, vocabulary)) is not None}
    if not left_over:
        raise InputError("it names none of the model's findings")
    readings = {name: _read(name, rest, findings, vocabulary) for name, rest in left_over.items()}
    understood = [question for question, unread in readings.values() if not unread]
    named = [question for question in understood if _is_named(question.finding, words)]
    if len(understood := sorted(named, key=lambda one: len(one.finding))[-1:] or understood) == 1:
        return understood[0]
    if len(readings) > 1:
        raise InputError(f"it names more than one finding ({', '.join(readings)})")
    [(name, (_, unread))] = readings.items()
    raise InputError(f"it says {' '.join(unread)!r} of {name}, which no training question did")


def _is_named(finding: str, words: list[str]) -> bool:
    return f" {name_key(finding)} " in f" {' '.join(map(singular, words))} "


def _mask_finding(finding: str, words: list[str], vocabulary: Vocabulary) -> list[str] | None:
    """The words, with "_" for each that names the finding. None if they do not mention it.

    The parser also counts kinds of a finding, such as a metastasis for a nodule. Those words stay, since a "yes" for
    the finding would not hold for them.
    """
    names, places = set(name_key(finding).split()), set[int]()
    if owner := vocabulary.owner(finding):
        sentence, name = Sentence(words, owner), owner.canonical(finding)
        spans: list[tuple[int, int]] = [one.span for one in find_mentions(sentence, frozenset()) if one.finding == name]
        if not spans and not _is_named(finding, words):
            return None
        names |= {word for alias in owner.names_of(finding) for word in name_key(alias).split()}
        spans += [(start, end) for start, end, rule in sentence.hits["near"] if rule.finding == name]
        matched = {at for start, end in spans for at in range(start, end)}
        places = {at for at in matched if singular(words[at]) in english.SYNONYMS or _has_stem(words[at], names)}
        organ = owner.organ_of(finding) or ""
        names |= {organ, *english.ORGAN_WORDS.get(organ, ())}
        places |= {start for start, _, _ in sentence.sites if _has_stem(words[start], names)}
    elif not _is_named(finding, words):
        return None
    return ["_" if place in places or singular(word) in names else word for place, word in enumerate(words)]


def _has_stem(word: str, others: set[str]) -> bool:
    return any(len(word) >= _STEM and word[:_STEM] == other[:_STEM] for other in others)


def _is_definite(words: list[str]) -> bool:
    """Whether each mention of the finding is as in "the nodule", which takes for granted that there is one."""
    starts = [at for at, word in enumerate(words) if word == "_" and words[at - 1 : at] != ["_"]]
    before = [[word for word in words[:at] if word not in ("left", "right", "sided")][-1:] for at in starts]
    return all(english.DEFINITE.intersection(word) for word in before)


def _read(
    finding: str, words: list[str], findings: Sequence[str], vocabulary: Vocabulary
) -> tuple[Question, list[str]]:
    """The question, and the words that it leaves unexplained."""
    text = " ".join(words)

    def take(pattern: str) -> list[str]:
        nonlocal text
        found = re.findall(rf"\b(?:{pattern})\b", text)
        text = " ".join(re.sub(rf"\b(?:{pattern})\b", "_", text).split())
        return found

    knows_only_nodule_crops = "Lung nodule" not in map(vocabulary.canonical, findings)
    if knows_only_nodule_crops and vocabulary.canonical(finding) in english.OF_A_NODULE:
        take(r"(?:the|this) nodule")
    region = vocabulary.region_of(finding) or vocabulary.region
    if region in english.REGIONS:
        text = re.sub(rf"\b(?:{english.REGIONS[region]})\b", "scan", text)
    presupposes = _is_definite(text.split())
    is_open = bool(take(english.OPEN))
    take(english.PHRASES)
    question = Question(finding, "presence")
    by_size = bool(re.search(rf"\b(?:{english.BY_SIZE})\b", text))
    if take(english.ASKS_SEVERITY):
        question = Question(finding, "severity", by_size=by_size)
    elif take(english.ASKS_SIZE):
        question = Question(finding, "size", by_size=True)
        take(english.SIZE_WORDS)
    elif take(english.ASKS_SIDE):
        question = Question(finding, "side")
        take(english.SIDE_WORDS)
    else:
        sides = {"bilateral" for _ in take(english.BOTH_SIDES)} | set(take(english.ONE_SIDE))
        if sides:
            take("side|sided")
        denials, bare = take(english.DENIALS), take("no|not")
        is_clear = not (is_open or bare or len(denials) > 1 or (denials and "or" in text.split()))
        grades = [grade for grade, pattern in english.GRADES.items() if take(pattern)]
        if len(sides) + len(grades) > 1:  # the model knows a finding's largest part, and not on which side that is
            return question, [*grades, *sorted(sides)]
        yes_if = not denials if is_clear else None
        question = Question(finding, "presence", "".join(sides), yes_if, "".join(grades), by_size)
        if presupposes and (other := [word for word in text.split() if word not in (*english.OF_PRESENCE, "_")]):
            return question, other
    return question, [word for word in text.split() if word != "_" and not english.is_filler(word)]
