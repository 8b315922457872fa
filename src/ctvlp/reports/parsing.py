"""Read a whole report."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ctvlp.errors import ReportError
from ctvlp.files import StrPath
from ctvlp.reports.burden import Grade, grades_by_word, score, stated_grades
from ctvlp.reports.clauses import Sentence
from ctvlp.reports.mentions import Mention, find_by_name, find_mentions
from ctvlp.reports.schema import name_key
from ctvlp.reports.scope import Stance
from ctvlp.reports.sections import split_sections
from ctvlp.reports.vocabulary import CT_RATE_FINDINGS, Vocabulary
from ctvlp.reports.words import Span, split_words

MAX_REPORT_LENGTH = 100_000
_LONGEST_SENTENCE = 150  # words; a longer run is read in pieces, which keeps the time linear
_LEAST_KNOWN_SHARE = 0.3


@dataclass(frozen=True)
class Finding:
    """What a report says of one finding. A hedge is both `present` and `uncertain`; a denial is only `mentioned`."""

    present: bool = False
    uncertain: bool = False
    mentioned: bool = False
    burden: float = 0.0
    confidence: float = 0.0
    evidence: str = ""


@dataclass(frozen=True)
class Report:
    """A parsed report. Where `recognised` is false the findings are unknown, not absent."""

    sections: dict[str, str]
    sentences: list[str]
    organs: dict[str, str]
    findings: dict[str, Finding]
    recognised: bool


class _Reading(NamedTuple):
    text: str
    sentence: Sentence
    sites: frozenset[str]
    mentions: list[tuple[Mention, list[Grade]]]


_UNMENTIONED = Finding()


def parse_report(
    text: str,
    findings: Sequence[str] | None = None,
    vocabulary: Vocabulary | StrPath | None = None,
    *,
    organs: Sequence[str] | None = None,
) -> Report:
    """Read a report's sections, sentences, organs and findings.

    `findings` defaults to CT-RATE's 18 and `organs` to the vocabulary's. Results are keyed by the names as given. A
    name that the vocabulary lacks is matched by its own words.
    """
    if not isinstance(text, str):
        raise ReportError(f"a report must be text, not {type(text).__name__}", 'Pass "" for a missing report.')
    if len(text) > MAX_REPORT_LENGTH:
        cause = f"the report has {len(text):,} characters, above the limit of {MAX_REPORT_LENGTH:,}"
        raise ReportError(cause, "Check that it is one report, and not several or a file's raw content.")
    if isinstance(vocabulary, str | os.PathLike):
        vocabulary = Vocabulary.load(vocabulary)
    vocabulary = vocabulary or Vocabulary.default()
    names = _resolve_names(vocabulary, _as_names(CT_RATE_FINDINGS if findings is None else findings))
    unknown = {key: key.split() for key, known in names.values() if not known}

    sections, stretches = split_sections(text, vocabulary)
    readings = [reading for sentences in stretches for reading in _read(sentences, vocabulary, unknown)]
    recognised = _is_recognised(readings, vocabulary)
    said: dict[str, list[tuple[Mention, list[Grade], str]]] = {}
    for reading in readings if recognised else ():
        for mention, grades in reading.mentions:
            if mention.stance is not Stance.ASIDE:
                said.setdefault(mention.finding, []).append((mention, grades, reading.text))
    return Report(
        sections=sections,
        sentences=[sentence for sentences in stretches for sentence in sentences],
        organs={
            organ: _snippet(readings, organ, vocabulary)
            for organ in (vocabulary.organs if organs is None else _as_names(organs))
        },
        findings={name: _conclude(said[key]) if key in said else _UNMENTIONED for name, (key, _) in names.items()},
        recognised=recognised,
    )


def _as_names(names: Sequence[str]) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) else tuple(names)
    for name in given:
        if not isinstance(name, str) or not any(map(str.isalnum, name)):
            raise ReportError(f"{name!r} cannot name a finding or an organ", "Give each name in words.")
    return given


@lru_cache(maxsize=32)
def _resolve_names(vocabulary: Vocabulary, names: tuple[str, ...]) -> dict[str, tuple[str, bool]]:
    return {name: (vocabulary.canonical(name) or name_key(name), vocabulary.knows(name)) for name in names}


@lru_cache(maxsize=32)
def _organ_parts(vocabulary: Vocabulary, organ: str) -> tuple[frozenset[str], frozenset[str]]:
    own = frozenset(name for name in vocabulary.findings if (vocabulary.organ_of(name) or "").lower() == organ.lower())
    return vocabulary.sites_of(organ), own


def _read(sentences: list[str], vocabulary: Vocabulary, unknown: dict[str, list[str]]) -> Iterator[_Reading]:
    heading: frozenset[str] = frozenset()
    last: _Reading | None = None
    for text in sentences:
        words = split_words(text)
        for start in range(0, len(words), _LONGEST_SENTENCE):
            sentence = Sentence(words[start : start + _LONGEST_SENTENCE], vocabulary)
            sites = frozenset(site for _, _, site in sentence.sites)
            if ":" in sentence.words[:7]:  # "Lungs and pleura:" sets the site until the next such label
                heading = frozenset(site for at, _, site in sentence.sites if at < sentence.words.index(":"))
            refers_back = any(cue == "refers_back" and at < 3 for at, _, cue in sentence.hits["cue"])
            topic = last.sites if last and refers_back else heading
            found = list(find_mentions(sentence, topic))
            for key, own_words in unknown.items():
                found += find_by_name(sentence, key, own_words)
            mentions = _graded(sentence, found)
            if last and refers_back and not found and not sentence.hits["lesion"]:
                _add_later_size(sentence, last)
            last = _Reading(text, sentence, sites or topic, mentions)
            yield last


def _graded(sentence: Sentence, mentions: list[Mention]) -> list[tuple[Mention, list[Grade]]]:
    if all(mention.stance <= Stance.DENIED for mention in mentions):
        return [(mention, []) for mention in mentions]
    heads = [mention.span for mention in mentions] + [Span(start, end) for start, end, _ in sentence.hits["lesion"]]
    grades = grades_by_word(sentence, heads)
    return [(mention, list(grades[mention.span.start])) for mention in mentions]


def _add_later_size(sentence: Sentence, last: _Reading) -> None:
    """Give "It measures 12 mm." to the findings of the sentence before."""
    sentence.analyse()
    sizes = [grade for _, grade in stated_grades(sentence) if grade[0] == "size"]
    for _, grades in last.mentions:
        grades += sizes


def _conclude(said: list[tuple[Mention, list[Grade], str]]) -> Finding:
    stance = max(mention.stance for mention, _, _ in said)
    agreeing = [entry for entry in said if min(entry[0].stance, Stance.LIKELY) == min(stance, Stance.LIKELY)]
    burden, confidence = score(stance, (grade for _, grades, _ in agreeing for grade in grades))
    evidence = " ".join(dict.fromkeys(text for _, _, text in agreeing))
    return Finding(stance > Stance.DENIED, stance is Stance.HEDGED, True, burden, confidence, evidence)


def _snippet(readings: list[_Reading], organ: str, vocabulary: Vocabulary) -> str:
    sites, own = _organ_parts(vocabulary, organ)
    if not sites:
        texts = [r.text for r in readings if f" {name_key(organ)} " in f" {name_key(' '.join(r.sentence.words))} "]
    else:
        texts = [
            reading.text
            for reading in readings
            if sites & reading.sites or any(mention.finding in own for mention, _ in reading.mentions)
        ]
    return " ".join(dict.fromkeys(texts))


def _is_recognised(readings: list[_Reading], vocabulary: Vocabulary) -> bool:
    """Many languages share "aorta", "normal" and "nodule", so a known word is not enough."""
    sentences = [reading.sentence for reading in readings]
    foreign = sum(len(sentence.hits["foreign"]) for sentence in sentences)
    cues = [cue for sentence in sentences for _, _, cue in sentence.hits["cue"]]
    if foreign and 2 * foreign >= sum(cue not in ("normal", "article", "negation_before") for cue in cues):
        return False
    if any(reading.mentions for reading in readings):
        return True
    if "normal" not in cues and not any(sentence.sites or sentence.hits["lesion"] for sentence in sentences):
        return False
    words = [word for sentence in sentences for word in sentence.words if word.isalpha()]
    return sum(bool(vocabulary.index.keys_of(word)) for word in words) >= _LEAST_KNOWN_SHARE * len(words)
