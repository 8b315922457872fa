"""How much of a finding there is, from the sizes and grading words that go with it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ctvlp.reports.clauses import Sentence
from ctvlp.reports.scope import Stance, stance_on
from ctvlp.reports.words import Span, millimetres

PLAIN_BURDEN = 2.0
SEVERITIES = ("mild", "moderate", "severe")
_LEAST_BURDEN = 0.1
_PLAIN_SIZE_MM = 8.0
_CONFIDENCE = {Stance.AFFIRMED: 1.0, Stance.LIKELY: 0.75, Stance.HEDGED: 0.25}
_CONFIDENCE_PER_SCALE = {"size": 0.5, "severity": 0.5, "count": 0.25, "extent": 0.25}
_PHRASE_BREAKS = frozenset({",", "and", "or", "with", "clause_break", "clause_start", "neighbour"})
_BREAKS_AFTER_A_HEAD = frozenset({"preposition", "likely", "hedge_before", "negation_before", "which"})

T = TypeVar("T")
Grade = tuple[str, float]
"""A scale and a value on it. Sizes are in mm."""


def score(stance: Stance, grades: Iterable[Grade], typical_mm: float | None = None) -> tuple[float, float]:
    """A present finding's burden and confidence. Each scale's highest value counts; a typical size adds nothing."""
    highest: dict[str, float] = {}
    for scale, value in grades:
        highest[scale] = max(value, highest.get(scale, value))
    if "size" in highest:
        highest["size"] = math.log2((highest["size"] + 4) / ((typical_mm or _PLAIN_SIZE_MM) + 4))
    burden = max(_LEAST_BURDEN, PLAIN_BURDEN + sum(highest.values()))
    support = 1 + sum(_CONFIDENCE_PER_SCALE.get(scale, 0.0) for scale in highest)
    return round(burden, 4), _CONFIDENCE[stance] * support


def severity_of(grades: Sequence[tuple[str, Any]], names: Sequence[str] = SEVERITIES) -> str:
    """One of three `names`, from grading words, or "". "Extensive" counts only where nothing says how severe."""
    if stated := [value for scale, value in grades if scale == "severity"]:
        return names[int(max(stated) >= 0) + int(max(stated) > 0.7)]
    return names[2] if any(scale == "extent" and value >= 0.8 for scale, value in grades) else ""


def by_phrase(sentence: Sentence, heads: Iterable[Span], stated: Iterable[tuple[int, T]]) -> list[list[T]]:
    """For each word, what is `stated` in its phrase. `heads` are the findings and lesions that a grade may describe.

    A phrase without a head describes the one before it ("a nodule, measuring 4 mm"), unless it leads up to the next
    ("small, scattered nodules").
    """
    named = {head.start for head in heads}
    grades = defaultdict[int, list[T]](list)
    for position, grade in stated:
        grades[position].append(grade)
    if not grades:
        return [[]] * len(sentence.words)
    by_word: list[list[T]] = []
    owner: list[T] | None = None
    waiting: list[T] = []
    for start, end in _phrases(sentence, named):
        here = [grade for position, given in grades.items() if start <= position < end for grade in given]
        if not named.isdisjoint(range(start, end)):
            owner, waiting = waiting + here, []
        elif end - start <= 3 and start + 1 in grades and end + 1 in grades:
            waiting += here
        elif here and not _is_about_a_site(sentence, start, end):
            (waiting if owner is None else owner).extend(here)
        by_word += [owner if owner is not None else []] * (end - start)
    return by_word


def _phrases(sentence: Sentence, heads: set[int]) -> Iterator[tuple[int, int]]:
    start, has_head = 0, False
    for position, role in enumerate(sentence.roles):
        if position and (role in _PHRASE_BREAKS or (has_head and role in _BREAKS_AFTER_A_HEAD)):
            yield start, position
            start, has_head = position, False
        has_head = has_head or position in heads
    yield start, len(sentence.roles)


def _is_about_a_site(sentence: Sentence, start: int, end: int) -> bool:
    """As in "a nodule is seen and the aorta measures 4 cm", where the site is the subject."""
    site = next((hit for hit in sentence.sites if start <= hit[0] < end), None)
    if site is None or "preposition" in sentence.roles[start : site[0]] or sentence.has("refers_back", start, end):
        return False
    return sentence.is_graded(site[1], end)


def stated_grades(sentence: Sentence) -> Iterator[tuple[int, Grade]]:
    for start, end, grade in sentence.grades:
        if not _is_earlier(sentence, start) and stance_on(sentence, Span(start, end)) is not Stance.DENIED:
            yield start, grade
    for position, word in enumerate(sentence.words):
        size = word[0] <= "9" and millimetres(word)
        if size and not _is_earlier(sentence, position) and sentence.roles[position + 1 : position + 2] != ["distance"]:
            yield position, ("size", size)


def _is_earlier(sentence: Sentence, position: int) -> bool:
    """Whether a size or a grade is that of an earlier scan: "previously 4 mm", "4 mm on the prior study"."""
    roles = sentence.roles
    for earlier in range(position - 1, max(-1, position - 7), -1) if "earlier" in roles else ():
        if roles[earlier] == "earlier":
            return True
        if roles[earlier] not in ("", "+", "verb") or not sentence.words[earlier][0].isalpha():
            break
    following = [role for role in roles[position + 1 : position + 4] if role not in ("preposition", "definite")]
    return following[:1] == ["earlier"]
