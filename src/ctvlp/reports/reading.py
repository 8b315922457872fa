"""Read sentences in order. A site, a lead-in such as "No evidence of:" and a size carry over between them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ctvlp.reports.burden import by_phrase, stated_grades
from ctvlp.reports.clauses import Sentence, leads_a_list
from ctvlp.reports.mentions import Mention, find_by_name, find_mentions, possible_names
from ctvlp.reports.scope import Stance, stance_on
from ctvlp.reports.sentences import ITEM
from ctvlp.reports.vocabulary import UNSTATED, Vocabulary
from ctvlp.reports.words import Span, singular, split_words

_LONGEST_SENTENCE = 150  # words; a longer run is read in pieces, which keeps the time linear
_CACHED_SENTENCES = 4096  # a hospital's templates repeat about half of its sentences
_LONGEST_CACHED = 300  # characters
_LONGEST_LEAD_IN = 100  # characters


class Reading(NamedTuple):
    text: str
    sentence: Sentence
    sites: frozenset[str]
    mentions: tuple[Mention, ...]


def read_sentences(texts: list[str], vocabulary: Vocabulary, unknown: tuple[str, ...]) -> list[Reading]:
    """`unknown` holds the names to match by their words, since no vocabulary defines them."""
    readings: list[Reading] = []
    heading: frozenset[str] = frozenset()
    for text, full_text in with_lead_ins(texts, vocabulary):
        cut = _cached_pieces if len(full_text) <= _LONGEST_CACHED else pieces
        for sentence in cut(full_text, vocabulary):
            if sentence.label_end:  # "Lungs and pleura:" sets the site until the next such label
                heading = frozenset(site for at, _, site in sentence.sites if at < sentence.label_end)
            last = readings[-1] if readings and _refers_back(sentence, readings[-1].sentence) else None
            topic = last.sites if last else heading
            if not last and readings and _stays_in_the_organ(sentence, readings[-1].sentence):
                topic = readings[-1].sites
            mentions = _mentions(sentence, topic, unknown) if unknown or "term" in sentence.hits else ()
            if last and not mentions and not sentence.hits["lesion"]:  # "It measures 4 mm."
                sentence.analyse()
                sizes = tuple(grade for _, grade in stated_grades(sentence) if grade[0] == "size")
                sized = tuple(mention._replace(grades=mention.grades + sizes) for mention in last.mentions)
                readings[-1] = last._replace(mentions=sized)
            readings.append(Reading(text, sentence, sentence.site_names or topic, mentions))
    return readings


def with_lead_ins(texts: list[str], vocabulary: Vocabulary) -> Iterator[tuple[str, str]]:
    """Each sentence as written and as meant: without its bullet, and after a "No evidence of:" above it."""
    lead_in, governs, is_open = "", False, False
    for text in texts:
        item = ITEM.match(text)
        if not (lead_in or item or ":" in text):
            yield text, text
            continue
        meant = text[item.end() :] if item else text
        label, colon, rest = re.sub(r"\d:\d", "", meant).partition(":")  # not that of a time or an image's number
        cues = {cue for _, _, cue in vocabulary.index.find(split_words(meant))["cue"]} if lead_in and governs else set()
        if colon or not (is_open or item) or cues & {"verb", "clause_start"}:
            lead_in = ""
        yield text, f"{lead_in} {meant}" if lead_in else meant
        is_open = not text.endswith(".")
        if colon and len(label) <= _LONGEST_LEAD_IN and split_words(label):
            sentence = _cached_pieces(f"{label}:", vocabulary)[0]
            sentence.analyse()
            governs = leads_a_list(sentence, sentence.roles, 0, len(sentence.words) - 1)
            lead_in = f"{label}:" if not rest or (governs and is_open) else ""
        elif not governs:
            lead_in = ""


def pieces(text: str, vocabulary: Vocabulary) -> list[Sentence]:
    words = split_words(text)
    return [Sentence(words[i : i + _LONGEST_SENTENCE], vocabulary) for i in range(0, len(words), _LONGEST_SENTENCE)]


_cached_pieces = lru_cache(_CACHED_SENTENCES)(pieces)


@lru_cache(_CACHED_SENTENCES)
def _mentions(sentence: Sentence, topic: frozenset[str], unknown: tuple[str, ...]) -> tuple[Mention, ...]:
    found = list(find_mentions(sentence, topic))
    for name in possible_names(sentence.words, unknown) if unknown else ():
        found += find_by_name(sentence, name)
    if denied := {(one.finding, one.span.end) for one in found if one.stance is Stance.DENIED}:  # "nodes not enlarged"
        found = [one for one in found if one.stance is Stance.DENIED or (one.finding, one.span.end) not in denied]
    if not found or ("side" not in sentence.hits and all(mention.stance <= Stance.DENIED for mention in found)):
        return tuple(found)
    heads = [mention.span for mention in found] + [Span(start, end) for start, end, _ in sentence.hits["lesion"]]
    grades = by_phrase(sentence, heads, stated_grades(sentence))
    stated = [(at, (side, stance_on(sentence, Span(at, end)))) for at, end, side in sentence.hits["laterality"]]
    is_shared = len({head.start for head in heads}) == 1
    sides = [[side for _, side in stated]] * len(sentence.words) if is_shared else by_phrase(sentence, heads, stated)
    for index, one in enumerate(found):  # "on the right, not the left" is on the right
        kept = (side for side, stance in sides[one.span.start] if stance is not Stance.DENIED or stance is one.stance)
        found[index] = one._replace(grades=tuple(grades[one.span.start]), sides=tuple(kept))
    return tuple(found)


def _refers_back(sentence: Sentence, last: Sentence) -> bool:
    """As "It measures ..." does, or "The nodule ..." after a sentence about a nodule."""
    if sentence.label_end:
        return False
    if sentence.has("refers_back", 0, 3):
        return True
    if sentence.sites or not sentence.has("term", 0, 4):
        return False
    sentence.analyse()
    named = sentence.words[sentence.hits["term"][0][0]]
    return sentence.roles[0] == "definite" and singular(named) in map(singular, last.words)


def _stays_in_the_organ(sentence: Sentence, last: Sentence) -> bool:
    """As the nodule does in "The thyroid is heterogeneous. The dominant nodule measures 14 mm"."""
    if sentence.sites or sentence.label_end or "focal" not in sentence.hits or "solid_organ" not in last.hits:
        return False
    sentence.analyse()
    last.analyse()
    if sentence.roles[0] == "negation_before":
        return len(last.site_names) == 1
    if last.hits["normal"] or last.roles[0] == "negation_before":
        return False
    return (
        sentence.roles[0] == "definite"
        or ("verb" in last.roles and not last.hits["focal"])
        or not any(rule.sites & {UNSTATED} for _, _, rule in sentence.hits["term"])
    )
