"""Find where a sentence speaks of a finding, and in which part of the body."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from ctvlp.reports.burden import Grade
from ctvlp.reports.clauses import HEADS, LISTED, Phrase, Sentence
from ctvlp.reports.scope import Stance, is_an_alternative, stance_on
from ctvlp.reports.vocabulary import UNSTATED, Rule
from ctvlp.reports.words import Hit, Span, is_filler, singular

_NEAR = 7
_DENYING = frozenset({"negation_before", "negation_after", "negation_adjacent", "hedge_before", "hedge_after"})
_STATING = HEADS | _DENYING | {"verb", "clause_start", "normal"}
_FILLER = frozenset({"of", "the", "in", "a", "an"})


class Mention(NamedTuple):
    finding: str
    span: Span
    stance: Stance
    implied: bool = False
    grades: tuple[Grade, ...] = ()
    sides: tuple[str, ...] = ()
    sites: frozenset[str] = frozenset()  # those that its clause names, other than in the finding's name


def find_mentions(sentence: Sentence, topic: frozenset[str]) -> Iterator[Mention]:
    """Mentions of the vocabulary's findings. `topic` is the site that holds where the sentence names none."""
    with_near = {rule for _, _, rule in sentence.hits.get("near", ())}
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
        if partner is None or ("not_near" in sentence.hits and _nearest(sentence, "not_near", rule, span)):
            continue
        if rule.sites and rule.sites.isdisjoint(sites_at(sentence, span, rule.skip_sites) or topic or [UNSTATED]):
            continue
        stance = stance_on(sentence, span)
        if partner.start > span.start:
            stance = min(stance, stance_on(sentence, partner))
        if stance is Stance.DENIED and (elsewhere := _affirmed_elsewhere(sentence, span)):
            stance, span = stance_on(sentence, elsewhere), elsewhere
        elif stance > Stance.HEDGED and is_an_alternative(sentence, span):
            stance = Stance.HEDGED
        if rule.means == "absent":  # "not benign" does not affirm a cancer, nor "possibly benign" deny it
            stance = Stance.DENIED if stance >= Stance.LIKELY else Stance.ASIDE
        elif rule.means == "uncertain":
            stance = Stance.HEDGED if stance >= Stance.HEDGED else Stance.ASIDE
        elif rule.means in ("implied", "overriding") and end <= sentence.label_end:
            stance = stance if stance is Stance.DENIED else Stance.ASIDE
        implied = rule.means == "implied" or (rule.means == "overriding" and stance is Stance.DENIED)
        first, last = sentence.clause(start)
        sites = frozenset([site for _, at, site in sentence.sites if first < at <= start or end < at <= last])
        yield Mention(rule.finding, span, stance, implied, sites=sites)


def possible_names(words: list[str], names: tuple[str, ...]) -> list[str]:
    """Those of `names` that `find_by_name` may find among these words, in order, without going through them all."""
    by_word = _by_rarest_word(names)
    return [names[at] for at in sorted(at for word in {"", *map(singular, words)} for at in by_word.get(word, ()))]


@lru_cache(32)
def _by_rarest_word(names: tuple[str, ...]) -> dict[str, list[int]]:
    uses, by_word = Counter(" ".join(names).split()), dict[str, list[int]]()
    for at, name in enumerate(names):
        by_word.setdefault(min(sorted(set(name.split()) - _FILLER), key=uses.__getitem__, default=""), []).append(at)
    return by_word


def find_by_name(sentence: Sentence, name: str) -> Iterator[Mention]:
    """Mentions of a finding that the vocabulary lacks: its words in a row, or else close together in one clause."""
    name_words = name.split()
    words = [singular(word) for word in sentence.words]
    needed = [word for word in name_words if word not in _FILLER] or name_words
    if not set(needed) <= set(words):
        return
    sentence.analyse()
    size = len(name_words)
    spans = [Span(i, i + size) for i in range(len(words)) if words[i : i + size] == name_words]
    for position, word in enumerate([] if spans else words):
        if word == needed[-1]:
            clause = sentence.clause(position)
            around = words[max(clause.start, position - _NEAR) : min(clause.end, position + _NEAR + 1)]
            named = {site for start, _, site in sentence.sites if words[start] in needed and start != position}
            if set(needed) <= set(around) and (not named or named & sites_at(sentence, Span(position, position + 1))):
                spans.append(Span(position, position + 1))  # "lung nodule and normal thyroid" is no thyroid nodule
    for span in spans:  # a name that holds a cue, as "no acute disease" does, is stated by it
        holds_a_cue = not _DENYING.isdisjoint(sentence.roles[slice(*span)]) or ":" in words[slice(*span)]
        yield Mention(name, span, Stance.AFFIRMED if holds_a_cue else stance_on(sentence, span))


def _affirmed_elsewhere(sentence: Sentence, span: Span) -> Span | None:
    """A neighbouring clause that has no noun of its own: "but small on the left", "except in the right lower lobe"."""
    if "side" not in sentence.hits and "exception" not in sentence.hits:
        return None
    start = sentence.phrase(span.start).start
    is_sided = sentence.has("side", start - 1, start) and sentence.has("side", start, span.start)
    if is_sided and sentence.has_only(0, start, "side", "grade"):  # "small left but no right effusion"
        return Span(start - 1, start)
    if (start := sentence.clause(span.start).end) == len(sentence.words):
        return None
    phrase, end = sentence.phrase(start), sentence.clause(start).end
    kinds = ("site", "exception") if sentence.has("exception", start, phrase.first + 1) else ()
    if not (kinds or sentence.has("side", start, end)) or phrase.kinds & _DENYING or sentence.has_head(start, end):
        return None
    is_elided = sentence.has_only(phrase.first, end, *kinds, "laterality", "grade", "continuing", "refers_back")
    return Span(end - 1, end) if is_elided and phrase.first < end else None


def _nearest(sentence: Sentence, kind: str, rule: Rule, span: Span) -> Span | None:
    """The closest of a rule's `near` or `not_near` phrases that is said of the same thing as the words at `span`."""
    close = [Span(start, end) for start, end, owner in sentence.hits[kind] if owner is rule]
    for other in sorted(close, key=lambda other: abs(other.start - span.start)):
        first, second = sorted((span, other))
        earlier, later = sentence.phrase(first.start), sentence.phrase(second.start)
        is_predicated = later.verb is not None and later.subject <= first.start < later.verb < second.end
        if second.start - first.end > _NEAR * (1 + is_predicated):
            continue
        if earlier is later or (is_predicated and not later.is_predicate):
            return other
        is_object = kind == "not_near" and later.is_predicate and sentence.words[span.end - 1].endswith("ed")
        if is_object and (other is second or earlier.first != later.subject or earlier.opening == "negation_before"):
            continue  # the mass of "has no mass and is enlarged" is not what is enlarged
        if sentence.clause(second.start) != sentence.clause(first.start):
            continue
        is_shared = later.tie == LISTED and first.end == later.start  # "subdural and subarachnoid hemorrhage"
        if is_shared or later.is_predicate or later.links & {":", "which"} or later.opening == "likely":
            return other
        noun = sentence.words[second.end] if second.end < later.end and not sentence.roles[second.end] else "."
        has_a_noun = sentence.words[second.end - 1].endswith("ed") and not is_filler(noun)  # "with increased markings"
        if kind == "near" and not (has_a_noun or sentence.has_head(first.end, second.start)):
            return other
    return None


def sites_at(sentence: Sentence, span: Span, skipped: frozenset[str] = frozenset()) -> set[str]:
    """Where the words at `span` lie: the site that their phrase names, or else one from another phrase."""
    sites = [hit for hit in sentence.sites if hit[2] not in skipped]
    for remark in (one for one in sentence.brackets if one[0].kinds & _STATING):
        inside = range(remark[0].start, remark[-1].end)
        sites = [hit for hit in sites if span.start in inside or hit[0] not in inside]
    sites = [hit for hit in sites if not _is_beside(sentence, hit)] if "neighbour" in sentence.roles else sites
    if not sites:
        return set()
    phrases, roles, clause = sentence.phrases, sentence.roles, sentence.clause(span.start)
    index = phrases.index(phrase := sentence.phrase(span.start))
    end = [phrase, *takewhile(lambda one: _adds_places(sentence, span, one), phrases[index + 1 :])][-1].end
    before = [at for at, _, _ in sites if phrase.first <= at < span.end]
    after = [hit for hit in sites if span.end <= hit[0] < end]
    if before and not (after and (span.start - before[-1] > 3 or any(roles[before[-1] : span.start]))):
        start = before[-1]  # with those listed before it: "pleural or pericardial effusion"
        while index and phrases[index].tie == LISTED and _is_bare_site(sentence, phrases[index - 1]):
            start = phrases[index := index - 1].first
        return {site for at, _, site in sites if start <= at <= before[-1]}
    if after:
        head = next((at for at in range(after[0][1], phrase.end) if sentence.has_head(at, at + 1)), end)
        return {site for at, _, site in after if at < head}
    listed = (one for one in phrases[index + 1 :] if one.tie == LISTED and one.start < clause.end)
    shared = (one for one in listed if {"preposition", "site"} <= one.kinds)  # "cysts and stones in the kidney"
    earlier = (hit for hit in sites[::-1] if hit[0] < phrase.first and _lends(sentence, hit, clause))
    lenders = (sentence.phrase(hit[0]) for hit in earlier)
    for lender in filter(None, (next(shared, None), next(lenders, None))):
        names = {site for at, _, site in sites if lender.first <= at < lender.end}
        is_fronted = roles[0] == "preposition" and not any(one.kinds & _STATING for one in (*phrases[:index], lender))
        is_focal = sentence.has("focal", *span) and "solid_organ" in lender.kinds
        is_focal = is_focal and (lender.end > clause.start or not lender.kinds & {"focal", "negation_adjacent"})
        explains = any(at == span.start and rule.sites & names for at, _, rule in sentence.hits["term"])
        if is_fronted or is_focal or explains:  # a thyroid has nodules, but no emphysema
            return names
    return set()


def _adds_places(sentence: Sentence, span: Span, phrase: Phrase) -> bool:
    """Whether a later phrase goes on to say where: "in the aorta, its branches and the coronary arteries"."""
    has_a_subject = phrase.verb is not None and phrase.subject > span.start and "refers_back" not in phrase.kinds
    if has_a_subject or phrase.kinds & {*HEADS, *_DENYING, "normal"} or phrase.links & {"clause_break", ":"}:
        return False
    if "with" in phrase.links or "site" not in phrase.kinds:  # "with a halo in the breast", not "with pressure on it"
        return "site" not in phrase.kinds or "in" in sentence.words[phrase.first : phrase.end]
    is_listed = phrase.tie == LISTED or sentence.has("site", span.end, phrase.first)
    goes_on = phrase.is_predicate or phrase.opening == "preposition" or "refers_back" in phrase.kinds
    return goes_on or (is_listed and "preposition" in sentence.roles[span.end : phrase.start])


def _is_bare_site(sentence: Sentence, phrase: Phrase) -> bool:
    is_described = any(word.endswith(("ed", "ous")) for word in sentence.words[phrase.first : phrase.end])
    return phrase.is_modifier or (phrase.verb is None and sentence.is_place(phrase) and not is_described)


def _lends(sentence: Sentence, site: Hit, clause: Span) -> bool:
    """Whether an earlier site applies. One in another clause does not if normal, denied or as in "hepatic cyst"."""
    phrase = sentence.phrase(site[0])
    if site[0] >= clause.start or site[0] < sentence.label_end:
        return site[0] >= sentence.label_end
    if any(end == phrase.end or start == phrase.first == site[0] - 1 for start, end, _ in sentence.hits["normal"]):
        return any(sentence.has(kind, phrase.end, clause.end) for kind in ("refers_back", "exception"))
    return not (stance_on(sentence, Span(*site[:2])) is Stance.DENIED or sentence.has_head(site[0], site[1] + 1))


def _is_beside(sentence: Sentence, site: Hit) -> bool:
    roles = [role for role in sentence.roles[max(0, site[0] - 6) : site[0]] if role not in ("", "+", "definite")]
    return roles[-1:] == ["neighbour"]
