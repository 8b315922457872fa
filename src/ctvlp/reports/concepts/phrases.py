"""The phrases in which a report describes its scan, each with its negation, place, side and size."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from ctvlp.reports.burden import by_phrase, severity_of, stated_grades
from ctvlp.reports.clauses import Sentence
from ctvlp.reports.concepts.lexicon import Stems, compounded, organs, stem, vocabulary
from ctvlp.reports.parsing import is_foreign
from ctvlp.reports.reading import pieces, with_lead_ins
from ctvlp.reports.scope import Stance, is_an_alternative, stance_on
from ctvlp.reports.sections import split_sections
from ctvlp.reports.words import Span, singular

SIDES = ("left", "right", "bilateral")
LOBES = ("right upper lobe", "right middle lobe", "right lower lobe", "left upper lobe", "left lower lobe")
SIZES = ("small", "moderate", "large")

_KINDS = ("vague", "site", "anatomy", "light", "partly", "stop", "empty", "laterality", "normal")  # the last wins
_CONTENT = frozenset({"word", "vague", "partly"})
_PLACES = frozenset({"site", "anatomy"})
_SKIPPED = frozenset({"empty", "laterality"})
_COPULAS = frozenset({"is", "are", "was", "were", "appears", "remains"})
_MEASURES = frozenset({"size", "sizes", "calibration", "caliber", "calibre", "width", "thickness", "contour", "volume"})
_LEVELS = {"upper": "upper", "superior": "upper", "middle": "middle", "lower": "lower", "inferior": "lower"}
_LOBE_NAMES = dict(zip(("rul", "rml", "rll", "lul", "lll"), LOBES, strict=True))
_LOBE_NAMES |= dict.fromkeys(("lingula", "lingular"), "left upper lobe")


class Phrase(NamedTuple):
    """One thing that a sentence speaks of.

    Attributes:
        text: Its words without side and grade, an adjective first: "The margin is sharp" gives "sharp margin".
        stems: What it is compared by.
        places: The stems of the anatomy in it. `context` has those of where it lies, or of what "it" stands for.
        organ: An organ that it lies in.
        qualifiers: Out of `SIDES`, `LOBES` and `SIZES`.
        can_name: Whether it could be the name of a concept. "Increase" could not.
        is_place: Whether something else lies in it, or it is called normal.
        of_it: Whether the sentence's subject is "it".
        partly: The stems of a word such as "fairly" and of the one after it.
    """

    text: str
    stems: Stems
    places: Stems
    context: Stems
    organ: str
    stance: Stance
    qualifiers: frozenset[str]
    mm: float | None
    can_name: bool
    is_place: bool
    of_it: bool
    partly: tuple[tuple[Stems, Stems], ...]


@dataclass
class _Run:
    """Words between stop words. `at` holds their positions, in the order of the wording."""

    at: list[int]
    span: Span
    is_normal: bool = False
    places: list[int] = field(default_factory=list)


def read_phrases(report: str) -> list[Phrase] | None:
    """None for a report that is not in English, whose negations would be missed."""
    words, phrases, sentences = vocabulary(), list[Phrase](), []
    for texts in split_sections(report, words).described:
        subject = None
        for _, text in with_lead_ins(texts, words):
            for sentence, found in _read(text):
                sentences.append(sentence)
                phrases += [_with_subject(one, subject) if subject and one.of_it else one for one in found]
                subject = subject or next((phrase for phrase in found if phrase.stance > Stance.DENIED), None)
                if found and not found[0].of_it and found[0].stance > Stance.DENIED and found[0].mm:
                    subject = found[0]
    return None if is_foreign(sentences) else phrases


def label_parts(label: str) -> tuple[Stems, frozenset[str]]:
    """The stems and the qualifiers of a label, such as "Small left pleural effusion"."""
    stems, qualifiers = set[str](), set[str]()
    for sentence in pieces(label, vocabulary()):
        words = _Words(sentence)
        lobes, sides = {lobe for _, lobe in words.lobes()}, {side for *_, side in sentence.hits["laterality"]}
        qualifiers |= (lobes or sides) | {severity_of([grade for _, grade in stated_grades(sentence)], SIZES)}
        placing = {"lobe", *_LEVELS, *_LOBE_NAMES} if lobes else ()
        named = [at for at, kind in enumerate(words.kinds) if kind in _CONTENT | _PLACES or kind == "normal"]
        stems |= words.stems([at for at in named if sentence.words[at] not in placing])
    return frozenset(stems), frozenset(qualifiers - {""})


def _with_subject(phrase: Phrase, subject: Phrase) -> Phrase:
    """ "It is solid" speaks of a "solid nodule", after a sentence about a nodule."""
    text = phrase.text if " " in phrase.text else f"{phrase.text} {subject.text.split()[-1]}"
    is_adjective = phrase.stance > Stance.DENIED and phrase.can_name
    return phrase._replace(text=text if is_adjective else phrase.text, context=phrase.context | subject.stems)


@lru_cache(maxsize=8192)  # a hospital's templates repeat about half of its sentences
def _read(text: str) -> list[tuple[Sentence, list[Phrase]]]:
    return [(one, [] if "people" in one.hits else list(_Words(one).phrases())) for one in pieces(text, vocabulary())]


class _Words:
    """A sentence with the kind of each word, and the stems of the synonyms and organs that its words stand for."""

    def __init__(self, sentence: Sentence) -> None:
        sentence.analyse()
        self.sentence, hits = sentence, sentence.hits
        self.kinds = kinds = ["word" if word.isalpha() and len(word) > 1 else "empty" for word in sentence.words]
        for kind in _KINDS:
            for start, end, _ in hits.get(kind, ()):
                kinds[start:end] = [kind] * (end - start)
        for start, end, _ in sentence.grades:
            kinds[start:end] = ["empty"] * (end - start)
        for at, role in enumerate(sentence.roles):
            if role and kinds[at] != "normal":
                kinds[at] = "stop"
        self.names: dict[int, list[str]] = {}
        self.organs: dict[int, str] = {}
        for kind in [kind for kind in hits if kind[0] == "="]:
            for start, end, _ in hits[kind]:
                for at in range(start, end):
                    self.names.setdefault(at, []).append(stem(kind[1:]))
                if stem(kind[1:]) in organs():
                    self.organs[start] = kind[1:]
        for at in [at for at, role in enumerate(sentence.roles[:-1]) if role == "negation_prefix"]:
            if kinds[at + 1] in _CONTENT:  # "non-calcified" is one word, and denies no nodule
                kinds[at], self.names[at] = "vague", [stem(f"non{sentence.words[at + 1]}")]
                self.names[at + 1] = self.names[at]
            elif sentence.words[at + 1] == "specific":
                kinds[at] = "empty"

    def stems(self, positions: list[int]) -> Stems:
        words, names = self.sentence.words, self.names
        return compounded(frozenset([one for at in positions for one in names.get(at) or (stem(words[at]),)]))

    def of_kind(self, positions: list[int], kinds: Set[str]) -> list[int]:
        return [at for at in positions if self.kinds[at] in kinds]

    def phrases(self) -> Iterator[Phrase]:
        sentence, words = self.sentence, self.sentence.words
        if _CONTENT.isdisjoint(self.kinds):
            return
        runs = self._placed(self._joined(self._runs()))
        heads = [run.span for run in runs]
        sentence.hits["term"] = [(*span, None) for span in heads]  # the rules of negation ask what else is named
        stated: list[tuple[int, tuple[str, object]]] = [*stated_grades(sentence)]
        stated += [(at, ("place", side)) for at, _, side in sentence.hits["laterality"]]
        stated += [(at, ("place", lobe)) for at, lobe in self.lobes()]
        details = by_phrase(sentence, heads, stated)
        for run in runs:
            stance = stance_on(sentence, run.span)
            if stance > Stance.HEDGED and is_an_alternative(sentence, run.span):
                stance = Stance.HEDGED
            attached: list = details[run.span.start]
            places = {value for scale, value in attached if scale == "place"}
            if {"left", "right"} <= places or "bilateral" in places:
                places |= set(SIDES)
            organ = [at for at in run.places if at in self.organs]
            yield Phrase(
                text=" ".join([*(words[at] for at in run.at[:-1]), singular(words[run.at[-1]])]),
                stems=self.stems(self.of_kind(run.at, _CONTENT | _PLACES)),
                places=self.stems(self.of_kind(run.at, _PLACES)),
                context=self.stems(run.places),
                organ=self.organs[organ[0]] if organ else "",
                stance=Stance.ASIDE if run.is_normal else stance,
                qualifiers=frozenset({*places, severity_of(attached, SIZES)} - {""}),
                mm=max((value for scale, value in attached if scale == "size"), default=None),
                can_name=self._can_name(run.at),
                is_place=run.is_normal or self._follows_a_preposition(min(run.at)),
                of_it=words[0] in ("it", "its") and run is runs[0] and words[run.span.start - 1] != "of",
                partly=tuple((self.stems([at]), self.stems([at + 1])) for at in self.of_kind(run.at[:-1], {"partly"})),
            )

    def lobes(self) -> Iterator[tuple[int, str]]:
        """Each lobe that is named, with the side that stands last before it: "right lung lower lobe"."""
        words, sides = self.sentence.words, self.sentence.hits["laterality"]
        for at, word in enumerate(words):
            if word in _LOBE_NAMES:
                yield at, _LOBE_NAMES[word]
            elif word in ("lobe", "lobes") and at and words[at - 1] in _LEVELS:
                levels = [words[at - 1], *(words[at - 3 : at - 2] if words[at - 2] == "and" else ())]
                before = [side for start, _, side in sides if at - 6 <= start < at]
                after = [side for start, _, side in sides if at < start <= at + 3 and words[at + 1] == "of"]
                side = (after or before[::-1] or ["right" if levels[0] == "middle" else ""])[0]
                for one in SIDES[:2] if side == "bilateral" else [side]:
                    named = (f"{one} {_LEVELS.get(level)} lobe" for level in levels)
                    yield from ((at, lobe) for lobe in named if lobe in LOBES)

    def _runs(self) -> list[_Run]:
        runs, words = [], self.sentence.words
        for is_stop, group in groupby(range(len(words)), lambda at: self.kinds[at] in ("stop", "normal")):
            positions = [at for at in group if self.kinds[at] not in _SKIPPED]
            if positions and not is_stop:
                runs.append(_Run(positions, Span(positions[0], positions[-1] + 1)))
        for start, end, _ in self.sentence.hits.get("normal", ()):
            clause = self.sentence.clause(start)
            if (
                words[start] == "no"
                or "not" in words[max(start - 2, 0) : start]
                or words[start - 1] in ("than", "above")
            ):
                continue
            is_predicate = "verb" in self.sentence.roles[clause.start : start] or end == clause.end
            for run in runs:
                run.is_normal |= clause.start <= run.span.start < start if is_predicate else run.span.start == end
        return runs

    def _joined(self, runs: list[_Run]) -> list[_Run]:
        """A subject and its adjective become one run. The adjective's place decides whether it is denied."""
        words, roles, joined = self.sentence.words, self.sentence.roles, list[_Run]()
        for run in runs:
            gap = range(joined[-1].span.end, run.span.start) if joined else range(0)
            is_linked = len(gap) <= 5 and any(words[at] in _COPULAS and roles[at] == "verb" for at in gap)
            rest = (at for at in gap if words[at] not in (*_COPULAS, "not") and self.kinds[at] not in _SKIPPED)
            if is_linked and next(rest, None) is None and self.kinds[run.at[-1]] in _CONTENT:
                subject = joined[-1]
                is_a_finding = bool(self.of_kind(subject.at, {"word"})) and "not" in (words[at] for at in gap)
                joined[-1:] = [*[subject] * is_a_finding, _Run(run.at + subject.at, run.span, run.is_normal)]
            else:
                joined.append(run)
        return joined

    def _placed(self, runs: list[_Run]) -> list[_Run]:
        """The runs that are more than anatomy, each with the anatomy that follows it, or else that precedes it."""
        things, waiting = list[_Run](), list[int]()
        for run in runs:
            if self.of_kind(run.at, _CONTENT):
                things.append(run)
            elif things and self.sentence.clause(things[-1].span.start) == self.sentence.clause(run.span.start):
                things[-1].places += self.of_kind(run.at, _PLACES)
            else:
                waiting += self.of_kind(run.at, _PLACES)
        for run, following in zip(things[-2::-1], things[::-1], strict=False):  # "cysts and stones in the kidney"
            between = self.sentence.roles[run.span.end : following.span.start]
            if not run.places and {"and", "or", ",", "neighbour"}.issuperset(filter(None, between[:1])):
                run.places = following.places if "neighbour" not in between else []
        for run in things:
            run.places = run.places or waiting
        return things

    def _can_name(self, positions: list[int]) -> bool:
        kinds = [self.kinds[at] for at in positions]
        if kinds[-1] == "partly" or (kinds[-1] in _PLACES and kinds[0] in _PLACES) or len(positions) > 5:
            return False
        if self.sentence.words[positions[-1]] in _MEASURES and kinds.count("word") + kinds.count("vague") == 1:
            return False  # "aortic calibration" says nothing until it is "increased"
        return "word" in kinds or len(self.stems(self.of_kind(positions, {"vague", "site"}))) > 1

    def _follows_a_preposition(self, start: int) -> bool:
        words, roles = self.sentence.words, self.sentence.roles
        while start and (roles[start - 1] == "definite" or self.kinds[start - 1] in _SKIPPED):
            start -= 1
        return bool(start) and roles[start - 1] == "preposition" and words[start - 1] not in ("of", "to")
