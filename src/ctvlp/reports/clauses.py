"""One sentence as words, cues, sites and clauses: what the later steps read."""

from itertools import pairwise, repeat

from ctvlp.reports.phrases import Hit, Span
from ctvlp.reports.vocabulary import Vocabulary
from ctvlp.reports.words import millimetres

_MARKS = {",": ",", ";": "clause_break", ":": ":", "?": "?", "(": "(", ")": ")"}
_PREDICATES = frozenset({"verb", "negation_after", "hedge_after", "aside_after", "clause_start"})
_OPENERS = frozenset({"clause_start", "negation_before"})
_SHAPING = _PREDICATES | {"clause_break", "which", ",", "and"}
_LONGEST_LABEL = 7


def longest(hits: list[Hit]) -> list[Hit]:
    """Left to right, the longest hits that do not overlap. Hits on the very same words all stay."""
    if len(hits) < 2:
        return hits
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
        self.hits = vocabulary.index.find(words)
        self.sites = longest(self.hits["site"])
        if "exam" in self.hits:  # "the abdominal CT" is no place
            self.sites = [hit for hit in self.sites if not self.has("exam", hit[1], hit[1] + 1)]
        self.site_names = frozenset([site for _, _, site in self.sites])
        self.label_end = words.index(":") if ":" in words[: _LONGEST_LABEL + 1] else 0
        self.roles: list[str] = []
        self.grades: list[Hit] = []
        self._clauses: list[Span] = []

    def analyse(self) -> None:
        """Fill in the roles, grades and clauses. Most sentences name no finding and never need them."""
        if self.roles:
            return
        roles = list(map(_MARKS.get, self.words, repeat("")))
        for start, end, cue in longest(self.hits["cue"]):
            roles[start] = cue
            if end > start + 1:
                roles[start + 1 : end] = "+" * (end - start - 1)
        clauses: list[Span] = []
        for start, end in pairwise([0, *_clause_starts(roles), len(roles)]):
            clauses += [Span(start, end)] * (end - start)
        self.grades = [hit for hit in longest(self.hits["grade"]) if roles[hit[0]] != "plain"]
        self._clauses = clauses
        self.roles = roles  # last, since threads may share a sentence

    def clause(self, position: int) -> Span:
        return self._clauses[position]

    def has(self, kind: str, start: int, end: int) -> bool:
        for hit in self.hits.get(kind, ()):
            if hit[0] >= start:
                return hit[0] < end
        return False

    def is_graded(self, start: int, end: int) -> bool:
        """Whether these words give a severity, a count or a size, as only something that is there has."""
        if any(start <= at < end and scale in ("severity", "count") for at, _, (scale, _) in self.grades):
            return True
        return any(millimetres(word) for word in self.words[start:end])

    def cue_end(self, position: int) -> int:
        position += 1
        while position < len(self.roles) and self.roles[position] == "+":
            position += 1
        return position


def _clause_starts(roles: list[str]) -> list[int]:
    roles = [*roles, ""]
    starts = []
    has_predicate = False
    for position, role in enumerate(roles):
        if role not in _SHAPING:
            continue
        following = roles[position + 1]
        if role in ("clause_break", "clause_start"):
            starts.append(position)
            has_predicate = role == "clause_start"
        elif role in _PREDICATES:
            has_predicate = True
        elif role == "which":  # it ends the main clause only if that already has its verb
            if has_predicate and following != "negation_after":
                starts.append(position)
        elif following in _OPENERS or (
            has_predicate
            and following not in _PREDICATES
            and _verb_comes_first(roles[position + 1 :], "negation_before" in roles[max(starts, default=0) : position])
        ):
            starts.append(position)
            has_predicate = False
    return starts


def _verb_comes_first(roles: list[str], in_denial: bool) -> bool:
    """Whether a verb comes before anything that would open another clause, or close a denied list: "or mass seen"."""
    for position, role in enumerate(roles):
        if role in _OPENERS or role in ("clause_break", "which"):
            return False
        if role in _PREDICATES:
            return not (in_denial and role == "verb" and "or" in roles[:position])
    return False
