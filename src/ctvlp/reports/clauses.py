"""One sentence as words, cues, sites and clauses: what the later steps read."""

from collections import defaultdict
from typing import Any

from ctvlp.reports.vocabulary import Vocabulary
from ctvlp.reports.words import Span

Hit = tuple[int, int, Any]

LINKS = frozenset({",", "and", "or"})
_MARKS = {",": ",", ";": "clause_break", ":": ":", "?": "?", "(": "(", ")": ")"}
_PREDICATES = frozenset({"verb", "negation_after", "hedge_after", "aside_after", "clause_start"})
_OPENERS = frozenset({"clause_start", "negation_before"})


def _longest(hits: list[Hit]) -> list[Hit]:
    """Left to right, the longest hits that do not overlap. Hits on the very same words all stay."""
    kept: list[Hit] = []
    for hit in hits:
        if kept and hit[0] == kept[-1][0]:
            while kept and kept[-1][0] == hit[0] and kept[-1][1] < hit[1]:
                kept.pop()
        elif kept and hit[0] < kept[-1][1]:
            continue
        kept.append(hit)
    return kept


class Sentence:
    """`roles[i]` is the kind of cue that starts at word i: "" for a plain word and "+" within a cue."""

    def __init__(self, words: list[str], vocabulary: Vocabulary) -> None:
        self.words = words
        self.hits: dict[str, list[Hit]] = defaultdict(list)
        for start, end, (kind, value) in vocabulary.index.find(words):
            self.hits[kind].append((start, end, value))
        self.sites = _longest(self.hits["site"])
        self.roles: list[str] = []
        self.grades: list[Hit] = []
        self._clauses: list[Span] = []

    def analyse(self) -> None:
        """Fill in the cues and clauses. Most sentences name no finding and never need them."""
        if self.roles:
            return
        self.roles = [_MARKS.get(word, "") for word in self.words]
        for start, end, cue in _longest(self.hits["cue"]):
            self.roles[start:end] = [cue] + ["+"] * (end - start - 1)
        self.grades = _longest(self.hits["grade"])
        edges = [0, *self._clause_starts(), len(self.words)]
        for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            self._clauses += [Span(start, end)] * (end - start)

    def clause(self, position: int) -> Span:
        return self._clauses[position]

    def cue_end(self, position: int) -> int:
        position += 1
        while position < len(self.roles) and self.roles[position] == "+":
            position += 1
        return position

    def _clause_starts(self) -> list[int]:
        roles = self.roles
        starts = []
        has_predicate = False
        verb_ahead = self._verbs_ahead()
        for position, role in enumerate(roles):
            if role in ("clause_break", "clause_start"):
                starts.append(position)
                has_predicate = role == "clause_start"
            elif role in _PREDICATES:
                has_predicate = True
            elif role in (",", "and") and position + 1 < len(roles):
                if roles[position + 1] in _OPENERS or (has_predicate and verb_ahead[position]):
                    starts.append(position)
                    has_predicate = False
        return starts

    def _verbs_ahead(self) -> list[bool]:
        """For each word, whether a verb follows before anything that opens a clause."""
        ahead, found = [], False
        for role in reversed(self.roles):
            ahead.append(found)
            if role in ("clause_break", "clause_start", "negation_before"):
                found = False
            elif role in _PREDICATES:
                found = True
        return ahead[::-1]
