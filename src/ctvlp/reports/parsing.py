"""Read a whole report: its findings, its language, and which regions and organs it covers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, product
from typing import NamedTuple

from ctvlp.core.files import StrPath
from ctvlp.errors import ReportError
from ctvlp.reports.burden import score, severity_of
from ctvlp.reports.clauses import Sentence, cue_end
from ctvlp.reports.mentions import Mention, possible_names, sites_at
from ctvlp.reports.reading import Reading, read_sentences
from ctvlp.reports.scope import Stance, stance_on
from ctvlp.reports.sections import split_sections
from ctvlp.reports.sentences import split_sentences
from ctvlp.reports.vocabulary import CT_RATE_FINDINGS, REGIONS, Vocabulary, as_vocabulary
from ctvlp.reports.words import Span, longest, name_key, singular, split_words

MAX_REPORT_LENGTH = 100_000
_MOST_KEPT = 100  # mentions of one finding that outlast a correction, which keeps the time linear
_MANY_WORDS = 16  # more than a report spends on a region at the edge of its scan
_LEAST_KNOWN_SHARE = 0.3
_MOST_FOREIGN_SHARE = 0.05  # an English report may hold a name such as "de Vries"
_SHARED_CUES = ("article", "negation_before", "negation_prefix")  # "a", "no" and "non" are not only English


@dataclass(frozen=True)
class Finding:
    """What a report says of one finding. A hedge is both `present` and `uncertain`; a denial is only `mentioned`.

    Attributes:
        evidence: The sentences behind the answer.
        side: ``left``, ``right`` or ``bilateral``, where the report says so of a finding that is present.
        covered: False if it is unknown, not absent: unmentioned, and of another region or language, or not `assessed`.
        assessed: False if the report says that it, or its organ, was not assessed or is only "unchanged".
        size: The largest measurement that the report gives of a finding that is present, in mm.
        severity: ``mild``, ``moderate`` or ``severe``, where the report grades it. "Small" is mild, and "large" severe.
    """

    present: bool = False
    uncertain: bool = False
    mentioned: bool = False
    burden: float = 0.0
    confidence: float = 0.0
    evidence: str = ""
    side: str = ""
    covered: bool = True
    size: float | None = None
    severity: str = ""
    assessed: bool = True


@dataclass(frozen=True)
class Report:
    """A parsed report. Where `recognised` is false the findings are unknown, not absent.

    Attributes:
        regions: The parts of the body that it covers: ``chest``, ``abdomen``, ``head`` or ``other``.
    """

    sections: dict[str, str]
    sentences: list[str]
    organs: dict[str, str]
    findings: dict[str, Finding]
    recognised: bool
    regions: tuple[str, ...] = ()


class _Name(NamedTuple):
    """How a finding that the caller named is read."""

    key: str  # its name in `vocabulary`, or else its `name_key`
    vocabulary: Vocabulary
    is_unknown: bool  # no vocabulary defines it, so it is matched by the words of its name
    is_unlisted: bool  # it is none of the findings of the caller's vocabulary
    regions: frozenset[str]  # a report must cover one of them, if there are any


_Statements = list[tuple[Mention, str]]  # the mentions of one finding, each with its sentence
_UNMENTIONED = Finding()


def parse_report(
    text: str,
    findings: Sequence[str] | None = None,
    vocabulary: Vocabulary | StrPath | None = None,
    *,
    organs: Sequence[str] | None = None,
) -> Report:
    """Read a report's sections, sentences, organs and findings.

    Args:
        text: One English report, of at most `MAX_REPORT_LENGTH` characters.
        findings: Names from the chest, abdomen and head vocabularies, in any mix. Any other name is matched by its
            words. By default CT-RATE's 18, or the usual findings of the vocabulary's region.
        vocabulary: A `Vocabulary` or its YAML file. By default the shipped ones.
        organs: The organs whose sentences to gather. By default the vocabulary's.

    Returns:
        A `Report`, whose findings and organs are keyed by the names as given.

    Example:
        >>> report = parse_report("A 4 mm stone in the left kidney. No ascites.", ["Kidney stone", "Ascites"])
        >>> [(found.present, found.side) for found in report.findings.values()]
        [(True, 'left'), (False, '')]
    """
    if not isinstance(text, str):
        raise ReportError(f"a report must be text, not {type(text).__name__}", 'Pass "" for a missing report.')
    if len(text) > MAX_REPORT_LENGTH:
        cause = f"the report has {len(text):,} characters, above the limit of {MAX_REPORT_LENGTH:,}"
        raise ReportError(cause, "Check that it is one report, and not several or a file's raw content.")
    vocabulary = as_vocabulary(vocabulary)
    if findings is None:
        findings = CT_RATE_FINDINGS if vocabulary.region in (None, "chest") else vocabulary.default_findings
    return _parse(text, *_resolve_names(vocabulary, _as_names(findings)), organs)


def parse_each(sentences: Iterable[str], findings: Sequence[str], vocabulary: Vocabulary) -> Iterator[Report]:
    """Each sentence read alone. Its `findings` leave out the unknown names whose words it lacks, which may be many."""
    vocabulary, names = _resolve_names(vocabulary, _as_names(findings))
    known, unknown = {given: name for given, name in names.items() if not name.is_unknown}, defaultdict(list)
    for given, name in names.items():
        if name.is_unknown:
            unknown[name.key].append(given)
    keys = tuple(unknown)
    for text in sentences:
        named = {given: names[given] for key in possible_names(split_words(text), keys) for given in unknown[key]}
        yield _parse(text, vocabulary, known | named, ())


def _parse(text: str, vocabulary: Vocabulary, names: dict[str, _Name], organs: Sequence[str] | None) -> Report:
    sections = split_sections(text, vocabulary)
    unknown = tuple(name.key for name in names.values() if name.is_unknown)
    readings: dict[Vocabulary, list[Reading]] = {vocabulary: []} | {name.vocabulary: [] for name in names.values()}
    for owner, texts in product(readings, sections.described):
        readings[owner] += read_sentences(texts, owner, unknown if owner is vocabulary else ())
    sentences = [reading.sentence for reading in readings[vocabulary]]
    is_english = not is_foreign(sentences)
    is_read = is_english and any(_is_recognised(readings[owner], owner) for owner in readings)
    describes_nothing = is_english and not any(map(_describes_a_scan, sentences[sections.preamble :]))
    statements = {owner: _statements(readings[owner] if is_read else [], sections.corrections) for owner in readings}
    unassessed = {owner: _unassessed(readings[owner], owner, names.values()) for owner in readings}
    regional = next((owner for owner in readings if owner.region), vocabulary)
    regions = _covered_regions(Sentence(split_words(sections.exam), regional), readings[regional]) if is_read else ()

    findings, covers_any = {}, False
    for given, name in names.items():
        assessed = name.key not in unassessed[name.vocabulary]
        covered = is_read and assessed and (regions is None or not name.regions or not name.regions.isdisjoint(regions))
        covers_any |= covered
        stated = statements[name.vocabulary].get(name.key)
        if not stated and describes_nothing and name.is_unlisted:
            stated = _unanswered(text, name)
        if stated:
            findings[given] = _conclude(stated, name.vocabulary.definitions.get(name.key, {}).get("typical_mm"))
        else:
            findings[given] = _UNMENTIONED if covered else Finding(covered=False, assessed=assessed)
    recognised = covers_any or (is_read and all(finding.mentioned for finding in findings.values()))
    by_organ = {one: _organ_text(readings, one) for one in (vocabulary.organs if organs is None else _as_names(organs))}
    return Report(sections.texts, list(chain(*sections.described)), by_organ, findings, recognised, regions or ())


def _statements(readings: list[Reading], corrections: int) -> dict[str, _Statements]:
    """Each finding's mentions. Those in the last `corrections` sentences, of an addendum, replace what they correct."""
    statements = defaultdict[str, _Statements](list)
    for index, (text, sentence, _, mentions) in enumerate(readings, corrections - len(readings)):
        for mention in mentions:
            if mention.stance is Stance.ASIDE:
                continue
            earlier = statements[mention.finding]
            if index >= 0 and not (mention.implied or sentence.has("additional", *sentence.clause(mention.span[0]))):
                earlier[:] = [one for one in earlier[-_MOST_KEPT:] if one[1] is text or _is_elsewhere(one[0], mention)]
            earlier.append((mention, text))
    return statements


def _is_elsewhere(stated: Mention, denial: Mention) -> bool:
    """Whether a denial is of another side or site only."""
    other_side = set(denial.sides) in ({"left"}, {"right"}) and set(stated.sides) - set(denial.sides)
    other_site = denial.sites and stated.sites and denial.sites.isdisjoint(stated.sites)
    return denial.stance is Stance.DENIED and bool(other_side or other_site)


def _as_names(names: Sequence[str]) -> tuple[str, ...]:
    given = (names,) if isinstance(names, str) else tuple(names)
    for name in given:
        if not isinstance(name, str) or not any(map(str.isalnum, name)):
            raise ReportError(f"{name!r} cannot name a finding or an organ", "Give each name in words.")
    return given


@lru_cache(maxsize=32)
def _resolve_names(given: Vocabulary, names: tuple[str, ...]) -> tuple[Vocabulary, dict[str, _Name]]:
    """The vocabulary that suits these names best, and how each is read.

    Some findings, such as pleural effusion, belong to two regions. They go with the region of the other names.
    """
    needed = {given.region_of(name) for name in names}
    others = [given.for_region(region) for region in REGIONS if region in needed and region != given.region]
    fitting = [other for other in others if all(other.region_of(name) in (other.region, None) for name in names)]
    vocabulary, *others = fitting[:1] or [given, *others]
    resolved = {}
    for name in names:
        owner, key = vocabulary.owner(name), vocabulary.canonical(name) or name_key(name)
        regions = frozenset(filter(None, (each.region_of(name) for each in (vocabulary, *others))))
        if not regions and owner and owner.region and key in Vocabulary.default(owner.region).findings:
            regions = frozenset(filter(None, map(vocabulary.region_of, names)))  # a fracture, say
        resolved[name] = _Name(key, owner or vocabulary, owner is None, key not in given.findings, regions)
    return vocabulary, resolved


def _describes_a_scan(sentence: Sentence) -> bool:
    cues = {cue for _, _, cue in sentence.hits["cue"]}
    if "aside_before" in cues or "advice" in cues:
        return False
    is_stated = cues & {"verb", "negation_before", "clause_start"}
    return bool(sentence.hits["term"] or sentence.hits["normal"] or (sentence.sites and is_stated))


def _unanswered(text: str, name: _Name) -> _Statements:
    """For a text that describes no scan, such as a history: each mention is uncertain, unless it is denied."""
    return [
        (mention._replace(stance=Stance.DENIED if mention.stance is Stance.DENIED else Stance.HEDGED), reading.text)
        for reading in read_sentences(split_sentences(text), name.vocabulary, (name.key,) if name.is_unknown else ())
        for mention in reading.mentions
        if mention.finding == name.key
    ]


def _conclude(stated: _Statements, typical_mm: float | None) -> Finding:
    """The strongest stance wins, so that a denial for one side does not undo a finding on the other."""
    outright = [mention for mention, _ in stated if not mention.implied]
    if 0 < len(outright) < len(stated) and all(mention.stance is Stance.DENIED for mention in outright):
        stated = [one for one in stated if not one[0].implied or all(_is_elsewhere(one[0], no) for no in outright[:9])]
    stance = max(mention.stance for mention, _ in stated)
    agreeing = [(mention, text) for mention, text in stated if mention.stance >= min(stance, Stance.LIKELY)]
    evidence = " ".join(dict.fromkeys(text for _, text in agreeing))
    if stance is Stance.DENIED:
        return Finding(mentioned=True, confidence=1.0, evidence=evidence)
    grades = [grade for mention, _ in agreeing for grade in mention.grades]
    burden, confidence = score(stance, grades, typical_mm)
    sides = {side for mention, _ in agreeing for side in mention.sides}
    side = "bilateral" if len(sides) > 1 else "".join(sides)
    size, severity = max((value for scale, value in grades if scale == "size"), default=None), severity_of(grades)
    return Finding(True, stance is Stance.HEDGED, True, burden, confidence, evidence, side, True, size, severity)


def _organ_text(readings: dict[Vocabulary, list[Reading]], organ: str) -> str:
    """The sentences that name a part of the organ, or one of its findings and no other site."""
    vocabulary = next((each for each in readings if organ.lower() in each.organs), next(iter(readings)))
    sites, texts = vocabulary.sites_of(organ), []
    for text, sentence, named, mentions in readings[vocabulary]:
        if not sites:
            if f" {name_key(organ)} " in f" {' '.join(map(singular, sentence.words))} ":
                texts.append(text)
        elif not sites.isdisjoint(named):
            texts.append(text)
        else:
            for mention in mentions:
                its_organ = vocabulary.definitions.get(mention.finding, {}).get("organ") or ""
                if its_organ.lower() == organ.lower() and not sites_at(sentence, mention.span):
                    texts.append(text)
    return " ".join(dict.fromkeys(texts))


def is_foreign(sentences: Sequence[Sentence]) -> bool:
    """Whether a report is not in English. Languages share "aorta" and "nodule", so function words decide."""
    hits = [sentence.hits for sentence in sentences]
    words = ((start, found["cue"]) for found in hits for start, _, _ in found.get("foreign", ()))
    foreign = sum(all(cue[0] != start for cue in cues) for start, cues in words)  # the "de" of "de novo" starts a cue
    if not foreign or foreign <= _MOST_FOREIGN_SHARE * sum(len(sentence.words) for sentence in sentences):
        return False
    return 2 * foreign >= sum(cue not in _SHARED_CUES for found in hits for _, _, cue in found["cue"])


def _is_recognised(readings: list[Reading], vocabulary: Vocabulary) -> bool:
    if any(reading.mentions for reading in readings):
        return True
    sentences = [reading.sentence for reading in readings]
    if not any(sentence.sites or sentence.hits["lesion"] or sentence.hits["normal"] for sentence in sentences):
        return False
    words = [word for sentence in sentences for word in sentence.words if word.isalpha()]
    return sum(map(vocabulary.index.knows, words)) >= _LEAST_KNOWN_SHARE * len(words)


def _covered_regions(exam: Sentence, readings: list[Reading]) -> tuple[str, ...] | None:
    """The regions that were scanned, or None if the report names too little to tell.

    A chest CT shows the top of the liver, and an abdominal one the lung bases. So words at a region's `edge` count only
    for the region that has most; another needs words from its `core`, or to be named as the exam.
    """
    named = {region for _, _, (region, is_core) in longest(exam.hits["region"]) if is_core}
    counts, core, headed = Counter[str](), defaultdict[str, set[str]](set), set[str]()
    for _, sentence, _, _ in readings:
        for start, _, (region, is_core) in longest(sentence.hits.get("region", [])):
            counts[region] += 1
            if is_core:
                core[region].add(sentence.words[start][:5])
                if start < sentence.label_end:
                    headed.add(region)
    most = max(counts.values(), default=0)
    if not named and not core and most < 2 and "chest" not in counts:
        return None
    for region, count in counts.items():
        words = len(core[region])
        is_in_proportion = count * (1 + words) >= most and (words >= 2 or region in headed)
        if count == most or words >= 3 or is_in_proportion or (words and count >= _MANY_WORDS):
            named.add(region)
    return tuple(sorted(named))


def _unassessed(readings: list[Reading], vocabulary: Vocabulary, names: Iterable[_Name]) -> set[str]:
    """The findings that are unknown if unmentioned, since their organ "cannot be assessed" or is only "unchanged"."""
    spans = [_unassessed_spans(reading.sentence) for reading in readings]
    if not any(spans):
        return set()
    unseen, seen, is_whole_study = set[str](), set[str](), False
    for (_, sentence, sites, mentions), its_spans in zip(readings, spans, strict=True):
        within = {at for span in its_spans for at in range(*span)}
        within |= set(range(sentence.label_end) if sentence.label_end + 1 in within else ())
        named = [(one.span.start, one.finding) for one in mentions] + [(hit[0], "") for hit in sentence.hits["normal"]]
        is_one_finding = any(one.span.start in within for one in mentions)  # "the lung nodule is not well seen"
        named += [(at, site) for at, _, site in sentence.sites if not (is_one_finding and at in within)]
        unseen |= {name for at, name in named if at in within}
        seen |= {name for at, name in named if at not in within} | (set() if its_spans else sites)
        if within.isdisjoint(dict(named)) and any(sentence.has("nondiagnostic", *span) for span in its_spans):
            is_whole_study = True

    unassessed = set()
    for key in (name.key for name in names):  # the finding decides, or else its first site, or else its organ
        entry = vocabulary.definitions.get(key, {})
        first_site = [site for rule in (entry, *entry.get("rules", ())) for site in rule.get("sites", ())][:1]
        decides = next((one for one in (key, *first_site, entry.get("organ")) if one in seen or one in unseen), None)
        if (is_whole_study or not seen) if decides is None else decides not in seen:
            unassessed.add(key)
    return unassessed


def _unassessed_spans(sentence: Sentence) -> list[Span]:
    if "unchanged" not in sentence.hits and "unassessed" not in sentence.hits:
        return []
    sentence.analyse()
    anatomy = ("site", "region", "laterality", "unchanged", "other_exam", "this_exam", "exam")
    spans = [one for one in sentence.clauses if sentence.has("unchanged", *one) and sentence.has_only(*one, *anatomy)]
    spans = [one for one in spans if not (sentence.has_head(*one) or sentence.has("normal", one.start, one.end + 3))]
    for at in [at for at, role in enumerate(sentence.roles) if role.startswith("unassessed")]:
        start, is_passive = min(sentence.phrase(at).subject, at), sentence.roles[at] == "unassessed_after"
        if not is_passive or start == at or stance_on(sentence, Span(start, at)) is Stance.ASIDE:  # of this scan
            spans.append(Span(start, cue_end(sentence.roles, at) if is_passive else sentence.clause(at).end))
    return spans
