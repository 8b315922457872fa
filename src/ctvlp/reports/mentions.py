"""Find where a sentence speaks of a finding, and in which part of the body."""

from collections.abc import Iterator
from typing import NamedTuple

from ctvlp.reports.clauses import Hit, Sentence
from ctvlp.reports.schema import UNSTATED
from ctvlp.reports.scope import Stance, stance_on
from ctvlp.reports.vocabulary import Rule
from ctvlp.reports.words import Span, singular

_NEAR = 7
_FILLER = frozenset({"of", "the", "in", "a", "an"})


class Mention(NamedTuple):
    finding: str
    span: Span
    stance: Stance
    implied: bool = False


def find_mentions(sentence: Sentence, topic: frozenset[str]) -> Iterator[Mention]:
    """Mentions of the vocabulary's findings. `topic` is the site that holds where the sentence names none."""
    for start, end, rule in sentence.hits["term"]:
        sentence.analyse()
        span = Span(start, end)
        if any(name == rule.finding and a <= start and end <= b for a, b, name in sentence.hits["ignore"]):
            continue
        partner = _nearest(sentence, "near", rule, span) if rule.needs_near else span
        if partner is None or _nearest(sentence, "not_near", rule, span):
            continue
        if rule.sites and not rule.sites & (sites_at(sentence, span) or topic or {UNSTATED}):
            continue
        stance = stance_on(sentence, span)
        if partner.start > span.start:
            stance = min(stance, stance_on(sentence, partner))
        if rule.means == "absent":  # "not benign" does not affirm a cancer, nor "possibly benign" deny it
            stance = Stance.DENIED if stance >= Stance.LIKELY else Stance.ASIDE
        elif rule.means == "uncertain":
            stance = Stance.HEDGED if stance >= Stance.HEDGED else Stance.ASIDE
        yield Mention(rule.finding, span, stance, rule.means == "implied")


def find_by_name(sentence: Sentence, name: str, own_words: list[str]) -> Iterator[Mention]:
    """Mentions of a finding that the vocabulary lacks: its words in a row, or else close together in one clause."""
    words = [singular(word) for word in sentence.words]
    needed = [word for word in own_words if word not in _FILLER] or own_words
    if not set(needed) <= set(words):
        return
    sentence.analyse()
    size = len(own_words)
    spans = [Span(i, i + size) for i in range(len(words)) if words[i : i + size] == own_words]
    for position, word in enumerate([] if spans else words):
        if word == needed[-1]:
            clause = sentence.clause(position)
            around = words[max(clause.start, position - _NEAR) : min(clause.end, position + _NEAR + 1)]
            if set(needed) <= set(around) and _site_fits(sentence, Span(position, position + 1), words, needed):
                spans.append(Span(position, position + 1))
    for span in spans:
        yield Mention(name, span, stance_on(sentence, span))


def _site_fits(sentence: Sentence, span: Span, words: list[str], needed: list[str]) -> bool:
    """A "thyroid nodule" is not named by "lung nodule and normal thyroid"."""
    named = {site for start, _, site in sentence.sites if words[start] in needed and start != span.start}
    return not named or bool(named & sites_at(sentence, span))


def _nearest(sentence: Sentence, kind: str, rule: Rule, span: Span) -> Span | None:
    clause = sentence.clause(span.start)
    low, high = max(clause.start, span.start - _NEAR), min(clause.end, span.end + _NEAR)
    close = [Span(start, end) for start, end, owner in sentence.hits[kind] if owner is rule and low <= start < high]
    return min(close, key=lambda other: abs(other.start - span.start), default=None)


def sites_at(sentence: Sentence, span: Span) -> set[str]:
    """Where the words at `span` lie: the site named just before them, else after them, else earlier on."""
    clause, roles = sentence.clause(span.start), sentence.roles
    sites = [hit for hit in sentence.sites if not _is_neighbour(sentence, hit)]
    before = [hit for hit in sites if hit[0] < span.end][::-1]
    after = [hit for hit in sites if span.end <= hit[0] < clause.end]
    if before and before[0][0] >= clause.start:
        gap = roles[before[0][1] : span.start]
        if len(gap) <= 2 and not any(gap):
            return _listed(sentence, before)
    if after and not _opens_another_phrase(sentence, span, after[0]):
        return _listed(sentence, after)
    if before:
        return _listed(sentence, before)
    return _listed(sentence, [hit for hit in sites if hit[0] >= span.end])


def _opens_another_phrase(sentence: Sentence, span: Span, site: Hit) -> bool:
    """In "nodule and pericardial effusion" the site belongs to the second finding alone."""
    between = sentence.roles[span.end : site[0]]
    return (
        bool(between) and "preposition" not in between and any(role in (",", "and", "or", "with") for role in between)
    )


def _is_neighbour(sentence: Sentence, site: Hit) -> bool:
    for role in reversed(sentence.roles[max(0, site[0] - 6) : site[0]]):
        if role not in ("", "+", "definite"):
            return role == "neighbour"
    return False


def _listed(sentence: Sentence, sites: list[Hit]) -> set[str]:
    """The first of `sites`, and those listed with it: "pleural or pericardial", "in the aorta and coronary arteries"."""
    found = {site for _, _, site in sites[:1]}
    heads = {start for kind in ("term", "lesion") for start, _, _ in sentence.hits[kind]}
    for last, hit in zip(sites, sites[1:], strict=False):  # noqa: RUF007
        gap = range(min(last[1], hit[1]), max(last[0], hit[0]))
        if len(gap) > 7 or any(i in heads or sentence.roles[i] in ("verb", "clause_break", ":") for i in gap):
            break
        found.add(hit[2])
    return found
