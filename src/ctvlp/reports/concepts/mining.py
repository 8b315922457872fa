"""Find the concepts that many patients' reports share."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, product

import numpy as np
from scipy.sparse import csr_array

from ctvlp.core.progress import Progress
from ctvlp.errors import ReportError
from ctvlp.reports.burden import SEVERITIES
from ctvlp.reports.concepts.concepts import ABSENT, PRESENT, Concept, Concepts, Reading, known_findings
from ctvlp.reports.concepts.lexicon import Stems, is_shipped, organs, shared_words, stem
from ctvlp.reports.concepts.phrases import LOBES, SIDES, SIZES, Phrase, label_parts, read_phrases
from ctvlp.reports.parsing import MAX_REPORT_LENGTH, parse_report
from ctvlp.reports.scope import Stance
from ctvlp.reports.vocabulary import Vocabulary

MIN_PATIENTS = 10
MAX_CONCEPTS = 5000
_NEARLY_ALL = 0.9
_MOSTLY_A_PLACE = 0.6
_MOST_WORDINGS = 8

Patient = list[list[Phrase]]
"""The phrases of each of a patient's reports."""


def mine_concepts(
    reports: Iterable[str],
    patients: Iterable[Hashable] | None = None,
    *,
    min_patients: int = MIN_PATIENTS,
    findings: Sequence[str] = (),
    vocabulary: Vocabulary | None = None,
    progress: Progress | None = None,
) -> Concepts:
    """Find what reports say of their scans, without a list of findings.

    Args:
        reports: English reports. Those in another language are skipped.
        patients: The patient of each report. A report without one counts as another patient's, but none of its words
            that could be a name becomes a concept.
        min_patients: A phrase is kept only if this many patients' reports hold it. For a word that ctvlp does not
            ship, copies of a report count once.
        findings: Names to check, for `Concepts.never_affirmed`.
        vocabulary: The parser's words, for `Concepts.findings`.
        progress: Called with the reports done and their total.

    Returns:
        The `Concepts`, the commonest first.

    Example:
        >>> concepts = mine_concepts(table["report"], table["patient"])
        >>> [(concept.name, concept.patients) for concept in concepts[:2]]
        [('lung nodule', 371), ('atelectasis', 204)]
    """
    if min_patients < 2:
        raise ReportError(f"cannot be {min_patients}", "Give 2 or more.", source="min_patients")
    texts = list(reports)
    if any(not isinstance(text, str) or len(text) > MAX_REPORT_LENGTH for text in texts):
        raise ReportError(f"each report must be a text of at most {MAX_REPORT_LENGTH:,} characters")
    owners = [None] * len(texts) if patients is None else list(patients)
    distinct, vocabulary = dict(zip(texts, owners, strict=True)), vocabulary or Vocabulary.default()
    shared = set(map(stem, shared_words(list(distinct), list(distinct.values()), min_patients)))
    names = list(dict.fromkeys([*known_findings(vocabulary), *findings]))
    phrases, stated = dict[str, list[Phrase]](), dict[str, set[tuple[str, str]]]()
    for done, text in enumerate(distinct, 1):
        if (read := read_phrases(text)) is not None:
            phrases[text] = [_without_rare_words(phrase, shared) for phrase in read]
            stated[text] = _stated_findings(text, names, vocabulary)
        if progress and (done % 100 == 0 or done == len(distinct)):
            progress(done, len(distinct))
    by_patient: dict[Hashable, dict[str, None]] = defaultdict(dict)
    for row, (text, owner) in enumerate(zip(texts, owners, strict=True)):
        if text in phrases:
            by_patient[("row", row) if owner in (None, "") else owner][text] = None
    cohort = [[phrases[text] for text in patient] for patient in by_patient.values()]
    concepts = _merged(Concepts(_candidates(cohort, min_patients)), cohort, min_patients)
    _describe(concepts, cohort, min_patients)
    for concept in concepts:
        concept.has_patient_ids = None not in owners and "" not in owners
    unread = len(distinct) - len(phrases)
    parsed = [[stated[text] for text in patient] for patient in by_patient.values()]
    affirmed = {name for report in stated.values() for name, _ in report}
    never = [] if unread else [name for name in findings if name not in affirmed]
    learned = _learned_findings(parsed, min_patients)
    return Concepts(concepts.concepts, len(cohort), unread, findings=learned, never_affirmed=never)


def _without_rare_words(phrase: Phrase, shared: set[str]) -> Phrase:
    """Drop the words that could identify a patient. A phrase that had one cannot name a concept."""
    rare = {stem(word) for word in phrase.text.split() if stem(word) not in shared and not is_shipped(word)}
    context = frozenset(one for one in phrase.context if one in shared or is_shipped(one))
    return phrase._replace(stems=phrase.stems - rare, context=context, can_name=phrase.can_name and not rare)


def _stated_findings(report: str, names: Sequence[str], vocabulary: Vocabulary) -> set[tuple[str, str]]:
    """Each finding that the parser finds present, alone and with each side and size."""
    sizes, stated = dict(zip(SEVERITIES, SIZES, strict=True)), set[tuple[str, str]]()
    for name, found in parse_report(report, names, vocabulary, organs=()).findings.items():
        if found.present:
            sides = SIDES if found.side == "bilateral" else [found.side]
            stated.update((name, qualifier) for qualifier in ("", *sides, sizes.get(found.severity, "")))
    return stated


def _learned_findings(cohort: Sequence[list[set[tuple[str, str]]]], least: int) -> dict[str, list[str]]:
    """The findings that enough patients have, but not nearly all; and their sides and sizes, by the same rule."""
    patients = Counter(pair for patient in cohort for pair in set().union(*patient))
    reports = Counter(pair for patient in cohort for report in patient for pair in report)
    otherwise = Counter(  # reports that give the finding another side, or another size
        (name, one)
        for report in chain.from_iterable(cohort)
        for name, axis in product({name for name, _ in report}, (SIDES, SIZES))
        if any((name, one) in report for one in axis)
        for one in axis
        if (name, one) not in report
    )
    total = sum(map(len, cohort))
    return {
        name: [one for one in (*SIDES, *SIZES) if min(patients[name, one], otherwise[name, one]) >= least]
        for (name, qualifier), count in sorted(patients.items())
        if not qualifier and count >= least and reports[name, ""] <= _NEARLY_ALL * total
    }


def _candidates(cohort: Sequence[Patient], least: int) -> list[Concept]:
    """A concept starts as a whole phrase, or as one with its organ. So "glass opacity" is never one."""
    shared, as_place = Counter[tuple[str, Stems, Stems]](), Counter[tuple[Stems, bool]]()
    for patient in cohort:
        used = set()
        for phrase in chain.from_iterable(patient):
            as_place[phrase.stems, phrase.is_place or phrase.stance is Stance.ASIDE] += 1
            if phrase.stance is Stance.ASIDE or not phrase.can_name:
                continue
            used.add((phrase.text, phrase.stems, phrase.places))
            if phrase.organ and phrase.stems.isdisjoint(organs()):
                used.add((f"{phrase.text} in the {phrase.organ}", phrase.stems, phrase.places))
        shared.update(used)
    found: dict[Stems, Concept] = {}
    for (text, stems, places), count in sorted(shared.items(), key=lambda item: (-item[1], item[0][0])):
        if count < least or as_place[stems, True] > _MOSTLY_A_PLACE * (as_place[stems, True] + as_place[stems, False]):
            continue
        organ = label_parts(text.partition(" in the ")[2])[0]
        if (key := stems | organ) in found or len(found) < MAX_CONCEPTS:
            found.setdefault(key, Concept({}, sorted(key), sorted(places | organ))).wordings.setdefault(text, count)
    return list(found.values())


def _merged(candidates: Concepts, cohort: Sequence[Patient], least: int) -> Concepts:
    """The candidates that enough patients have. One whose extra words nearly always hold joins the shorter one."""
    counts, placed, keys = Counter[int](), Counter[int](), candidates.keys
    for patient in cohort:
        for at, phrases in Reading(candidates, list(chain.from_iterable(patient))).affirmed.items():
            counts[at] += 1
            placed[at] += any(organs() & (phrase.stems | phrase.context) for phrase in phrases)

    def adds_nothing(at: int, plain: int) -> bool:
        added = keys[at] - keys[plain]  # emphysema is in the lungs wherever a report says where it is
        only_an_organ = not added.isdisjoint(organs()) and added.issubset(candidates[at].places)
        return counts[at] >= _NEARLY_ALL * (placed if only_an_organ else counts)[plain]

    kept: list[int] = []
    for at in sorted((at for at in counts if counts[at] >= least), key=lambda at: (-counts[at], len(keys[at]), at)):
        same = next((plain for plain in reversed(kept) if keys[plain] < keys[at] and adds_nothing(at, plain)), None)
        if same is None:
            candidates[at].patients = counts[at]
            kept.append(at)
        else:
            candidates[same].wordings |= candidates[at].wordings
    for at in kept:
        candidates[at].wordings = dict(Counter(candidates[at].wordings).most_common(_MOST_WORDINGS))
    return Concepts([candidates[at] for at in kept])


def _describe(concepts: Concepts, cohort: Sequence[Patient], least: int) -> None:
    """Fill in each concept's context, cuts and qualifiers, what implies it, and whether it can be taught."""
    readings = [[Reading(concepts, phrases) for phrases in patient] for patient in cohort]
    context, reports, answers = Counter[tuple[int, str]](), Counter[int](), Counter[tuple[int, str, int]]()
    sizes = defaultdict(list)
    for patient in readings:
        stated = [(at, phrase) for one in patient for at, phrases in one.affirmed.items() for phrase in phrases]
        context.update({(at, word) for at, phrase in stated for word in phrase.stems | phrase.context})
        reports.update(at for one in patient for at in one.affirmed)
        for at, mm in {at: phrase.mm for at, phrase in stated if phrase.mm}.items():
            sizes[at].append(mm)
    for (at, word), count in sorted(context.items()):
        if count >= least and word not in concepts.keys[at]:
            concepts[at].context.append(word)
    for at, measured in sizes.items():
        if len(measured) >= 3 * least:
            concepts[at].cuts = np.quantile(measured, [1 / 3, 2 / 3]).round(1).tolist()

    for patient in readings:
        answers.update({(at, *pair) for one in patient for at in one.affirmed for pair in one.qualified(at).items()})
    total = sum(map(len, readings))
    for at, concept in enumerate(concepts):
        concept.is_taught = reports[at] <= _NEARLY_ALL * total
        for qualifier in (*SIDES, *LOBES, *SIZES):
            # Without patients who have it elsewhere or in another size, the qualifier would mean nothing.
            if min(answers[at, qualifier, PRESENT], answers[at, qualifier, ABSENT]) >= least:
                concept.qualifiers[qualifier] = answers[at, qualifier, PRESENT]

    rows = [{at for one in patient for at in one.affirmed} for patient in readings]
    columns, starts = np.fromiter(chain.from_iterable(rows), np.int32), np.cumsum([0, *map(len, rows)])
    affirmed = csr_array((np.ones_like(columns), columns, starts), shape=(len(rows), len(concepts)))
    together, counts = (affirmed.T @ affirmed).tocoo(), affirmed.sum(0)
    shares = together.data / counts[together.col]
    implied = (shares >= 0.5) & (shares < 1) & (shares >= 3 * counts[together.row] / max(len(cohort), 1))
    for at, other in sorted(zip(together.row[implied].tolist(), together.col[implied].tolist(), strict=True)):
        if not concepts.keys[other] < concepts.keys[at]:  # a plain nodule is no calcified one
            concepts[at].implied_by.append(other)
