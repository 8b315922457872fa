"""Find where a sentence speaks of a finding, and in which part of the body."""

from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import NamedTuple

from ctvlp.reports.burden import Grade
from ctvlp.reports.clauses import Sentence
from ctvlp.reports.phrases import Hit, Span
from ctvlp.reports.schema import UNSTATED
from ctvlp.reports.scope import Stance, is_an_alternative, stance_on
from ctvlp.reports.vocabulary import Rule
from ctvlp.reports.words import singular

_NEAR = 7
_ADJECTIVE_ENDINGS = ("al", "ic", "ary", "ar")
_REMAINDER = frozenset({"one", "amount", "trace"})
_FILLER = frozenset({"of", "the", "in", "a", "an"})


class Mention(NamedTuple):
    finding: str
    span: Span
    stance: Stance
    implied: bool = False
    grades: tuple[Grade, ...] = ()
    sides: tuple[str, ...] = ()


def find_mentions(sentence: Sentence, topic: frozenset[str]) -> Iterator[Mention]:
    """Mentions of the vocabulary's findings. `topic` is the site that holds where the sentence names none."""
    with_near = {rule for _, _, rule in sentence.hits.get("near", ())}
    with_not_near = {rule for _, _, rule in sentence.hits.get("not_near", ())}
    named, ignored = sentence.site_names | topic, sentence.hits.get("ignore")
    for start, end, rule in sentence.hits["term"]:
        if rule.needs_near and rule not in with_near:
            continue
        if rule.sites and UNSTATED not in rule.sites and rule.sites.isdisjoint(named):
            continue
        sentence.analyse()
        span = Span(start, end)
        if ignored and any(name == rule.finding and a <= start and end <= b for a, b, name in ignored):
            continue
        partner = _nearest(sentence, "near", rule, span) if rule.needs_near else span
        if partner is None or (rule in with_not_near and _nearest(sentence, "not_near", rule, span)):
            continue
        if rule.sites and rule.sites.isdisjoint(sites_at(sentence, span, rule.skip_sites) or topic or [UNSTATED]):
            continue
        stance = stance_on(sentence, span)
        if partner.start > span.start:
            stance = min(stance, stance_on(sentence, partner))
        if stance is Stance.DENIED and _has_an_exception(sentence, span):
            stance = Stance.AFFIRMED
        elif stance > Stance.HEDGED and is_an_alternative(sentence, span):
            stance = Stance.HEDGED
        if rule.means == "absent":  # "not benign" does not affirm a cancer, nor "possibly benign" deny it
            stance = Stance.DENIED if stance >= Stance.LIKELY else Stance.ASIDE
        elif rule.means == "uncertain":
            stance = Stance.HEDGED if stance >= Stance.HEDGED else Stance.ASIDE
        elif rule.means in ("implied", "overriding") and end <= sentence.label_end:
            stance = stance if stance is Stance.DENIED else Stance.ASIDE
        implied = rule.means == "implied" or (rule.means == "overriding" and stance is Stance.DENIED)
        yield Mention(rule.finding, span, stance, implied)


def find_by_name(sentence: Sentence, name: str) -> Iterator[Mention]:
    """Mentions of a finding that the vocabulary lacks: its words in a row, or else close together in one clause."""
    own_words = name.split()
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


def _has_an_exception(sentence: Sentence, span: Span) -> bool:
    """Whether the sentence goes on to affirm the finding somewhere, without naming it again."""
    words, roles, end = sentence.words, sentence.roles, len(sentence.words)
    if "exception" not in sentence.hits and "side" not in sentence.hits:
        return False
    if sentence.has("term", span.end, end) or sentence.has("lesion", span.end, end):
        return False
    for _, after, _ in sentence.hits["exception"]:  # "except in the right lower lobe"
        if span.end <= after < end and (roles[after] == "preposition" or _REMAINDER & set(words[after:])):
            return True
        if span.end <= after and sentence.sites and sentence.sites[-1][1] == end and end - after <= 5:
            return True
    for side, after, _ in sentence.hits["side"]:  # "but the left persists"
        turn = next((at for at in range(side, span.end - 1, -1) if roles[at] in ("clause_break", ",", "and")), None)
        if turn is None or sentence.has("normal", turn, end) or any(r.startswith("negation") for r in roles[turn:]):
            continue
        is_elided = after == end or roles[after] == "verb" or words[after] in ("one", "side")
        if is_elided and (sentence.has("seen", turn, end) or sentence.has("continuing", turn, end)):
            return True
        if is_elided and (sentence.has("grade", after, end) or "larger" in words[after:]):
            return True
    return _is_graded_on_the_other_side(sentence, span)


def _is_graded_on_the_other_side(sentence: Sentence, span: Span) -> bool:
    """As in "no effusion on the right, but small on the left", which does not name it again."""
    sides = [start for start, _, _ in sentence.hits["side"]]
    end = len(sentence.words)
    if len(sides) != 2 or sides[1] != end - 1 or "or" in sentence.roles[sides[0] :]:
        return False
    return sentence.is_graded(max(sides[0], span.end), end)


def _site_fits(sentence: Sentence, span: Span, words: list[str], needed: list[str]) -> bool:
    """A "thyroid nodule" is not named by "lung nodule and normal thyroid"."""
    named = {site for start, _, site in sentence.sites if words[start] in needed and start != span.start}
    return not named or bool(named & sites_at(sentence, span))


def _nearest(sentence: Sentence, kind: str, rule: Rule, span: Span) -> Span | None:
    """The closest of a rule's `near` or `not_near` phrases, in the same clause and the same item of a list."""
    close = [Span(start, end) for start, end, owner in sentence.hits[kind] if owner is rule]
    for other in sorted(close, key=lambda other: abs(other.start - span.start)):
        start, end = min(span.end, other.end), max(span.start, other.start)
        if end - start > _NEAR:
            break
        if sentence.clause(other.start) != sentence.clause(span.start):
            continue
        linked = not {",", "and", "with"}.isdisjoint(sentence.roles[start:end])
        between = (hit for kind in ("term", "lesion") for hit in sentence.hits[kind])
        shares_a_noun = linked and sentence.roles[start] in (",", "and")  # "subdural and subarachnoid hemorrhage"
        if not (linked and any(start <= a < end and (b <= end or not shares_a_noun) for a, b, _ in between)):
            return other
    return None


def sites_at(sentence: Sentence, span: Span, skipped: frozenset[str] = frozenset()) -> set[str]:
    """Where the words at `span` lie: the site named just before them, else after them, else earlier on."""
    if not sentence.sites:
        return set()
    clause, roles = sentence.clause(span.start), sentence.roles
    sites = [hit for hit in sentence.sites if hit[2] not in skipped] if skipped else sentence.sites
    if "neighbour" in roles:
        sites = [hit for hit in sites if not _is_neighbour(sentence, hit)]
    before = [hit for hit in sites if hit[0] < span.end][::-1]
    after = [hit for hit in sites if span.end <= hit[0] < clause.end]
    if before and before[0][0] >= clause.start:
        gap = roles[before[0][1] : span.start]
        if len(gap) <= 2 and not any(
            gap
        ):  # "pleural or pericardial effusion", but not "dilated aorta, coronary plaque"
            return _listed(sentence, [before[0], *takewhile(lambda hit: _is_adjective(sentence, hit), before[1:])])
    if after and not _opens_another_phrase(sentence, span, after[0]):
        return _listed(sentence, after)
    if before and not (_names_a_lesion(sentence, before[0]) and sentence.is_graded(before[0][1], span.start)):
        return _listed(sentence, before)
    continued = clause.end < len(roles) and (
        roles[clause.end] == "which" or sentence.has("refers_back", clause.end, clause.end + 2)
    )
    later = [hit for hit in sites if hit[0] >= span.end] if continued else after
    return _listed(sentence, [hit for hit in later if not _names_a_lesion(sentence, hit)])


def _names_a_lesion(sentence: Sentence, site: Hit) -> bool:
    """As "hepatic" does in "hepatic cyst and small effusion"."""
    return sentence.has("term", site[0], site[1] + 1) or sentence.has("lesion", site[1], site[1] + 1)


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


def _is_adjective(sentence: Sentence, site: Hit) -> bool:
    return any(word.endswith(_ADJECTIVE_ENDINGS) for word in sentence.words[site[0] : site[1]])


def _listed(sentence: Sentence, sites: list[Hit]) -> set[str]:
    """The first of `sites`, and those listed with it: "in the aorta and coronary arteries"."""
    found = {start for start, _, _ in sites[:1]}
    for last, hit in pairwise(sites):
        start, end = min(last[1], hit[1]), max(last[0], hit[0])
        if end - start > _NEAR or not {"verb", "clause_break", ":"}.isdisjoint(sentence.roles[start:end]):
            break
        if hit[0] > last[0]:  # a later site may be the start of the next statement
            end = hit[1] + 1
            if sentence.has("normal", start, end + 1):
                break
        if sentence.has("term", start, end) or sentence.has("lesion", start, end):
            break
        found.add(hit[0])
    return {site for start, _, site in sentence.sites if start in found}  # one word may name several
