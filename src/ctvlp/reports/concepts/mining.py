"""Find the concepts that many patients' reports share."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import chain

import numpy as np
from scipy.sparse import csr_array

from ctvlp.core.progress import Progress
from ctvlp.errors import ReportError
from ctvlp.reports.concepts.concepts import ABSENT, PRESENT, Concept, Concepts, Reading
from ctvlp.reports.concepts.phrases import LOBES, SIDES, SIZES, Phrase, label_parts, read_phrases
from ctvlp.reports.concepts.words import Stems, organs
from ctvlp.reports.parsing import MAX_REPORT_LENGTH
from ctvlp.reports.scope import Stance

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
    progress: Progress | None = None,
) -> Concepts:
    """Find what reports say of their scans, without a list of findings.

    Args:
        reports: English reports. Those in another language are passed over.
        patients: Whose each is. By default each distinct report is another patient's.
        min_patients: A phrase is kept only if this many patients' reports hold it. Copies of a report count once.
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
    owners = dict(zip(texts, texts if patients is None else patients, strict=True))
    by_patient: dict[Hashable, Patient] = {}
    for done, (text, patient) in enumerate(owners.items(), 1):
        if (phrases := read_phrases(text)) is not None:
            by_patient.setdefault(patient, []).append(phrases)
        if progress and (done % 100 == 0 or done == len(owners)):
            progress(done, len(owners))
    cohort = list(by_patient.values())
    concepts = _merged(Concepts(_candidates(cohort, min_patients)), cohort, min_patients)
    _describe(concepts, cohort, min_patients)
    return Concepts(concepts.concepts, len(cohort), len(owners) - sum(map(len, cohort)))


def _candidates(cohort: Sequence[Patient], least: int) -> list[Concept]:
    """A concept starts as a whole phrase, or as one with its organ. So "glass opacity" is never one."""
    shared, as_place = Counter[tuple[str, Stems, Stems]](), Counter[tuple[Stems, bool]]()
    for patient in cohort:
        own = set()
        for phrase in chain.from_iterable(patient):
            as_place[phrase.stems, phrase.is_place or phrase.stance is Stance.ASIDE] += 1
            if phrase.stance is Stance.ASIDE or not phrase.can_name:
                continue
            own.add((phrase.text, phrase.stems, phrase.places))
            if phrase.organ and phrase.stems.isdisjoint(organs()):
                own.add((f"{phrase.text} in the {phrase.organ}", phrase.stems, phrase.places))
        shared.update(own)
    found: dict[Stems, Concept] = {}
    for (text, stems, places), count in sorted(shared.items(), key=lambda item: (-item[1], item[0][0])):
        if count < least or as_place[stems, True] > _MOSTLY_A_PLACE * (as_place[stems, True] + as_place[stems, False]):
            continue
        organ = label_parts(text.partition(" in the ")[2])[0]
        if (key := stems | organ) in found or len(found) < MAX_CONCEPTS:
            found.setdefault(key, Concept({}, sorted(key), sorted(places | organ))).wordings.setdefault(text, count)
    return list(found.values())


def _table(rows: Sequence[Collection[int]], concepts: int) -> csr_array:
    """(patients, concepts): 1 at the positions in each patient's row."""
    columns, starts = np.fromiter(chain.from_iterable(rows), np.int32), np.cumsum([0, *map(len, rows)])
    return csr_array((np.ones(len(columns), np.int32), columns, starts), shape=(len(rows), concepts))


def _merged(candidates: Concepts, cohort: Sequence[Patient], least: int) -> Concepts:
    """Those that enough patients have. One that only adds what nearly always holds joins the plainer one."""
    counts, placed, keys = Counter[int](), Counter[int](), candidates.keys
    for patient in cohort:
        reading = Reading(candidates, list(chain.from_iterable(patient)))
        counts.update(reading.affirmed.keys())
        placed.update(
            at for at, own in reading.affirmed.items() if any(organs() & (one.stems | one.context) for one in own)
        )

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
    context, sizes, reports = Counter[tuple[int, str]](), defaultdict(list), Counter[int]()
    for patient in readings:
        said = [(at, phrase) for one in patient for at, phrases in one.affirmed.items() for phrase in phrases]
        context.update({(at, stem) for at, phrase in said for stem in phrase.stems | phrase.context})
        reports.update(at for one in patient for at in one.affirmed)
        for at, mm in {at: phrase.mm for at, phrase in said if phrase.mm}.items():
            sizes[at].append(mm)
    for (at, stem), count in sorted(context.items()):
        if count >= least and stem not in concepts.keys[at]:
            concepts[at].context.append(stem)
    total = sum(map(len, readings))
    for at, concept in enumerate(concepts):
        concept.is_taught = reports[at] <= _NEARLY_ALL * total
        if len(sizes[at]) >= 3 * least:
            concept.cuts = np.quantile(sizes[at], [1 / 3, 2 / 3]).round(1).tolist()

    answers = Counter[tuple[int, str, int]]()
    for patient in readings:
        answers.update({(at, *told) for one in patient for at in one.affirmed for told in one.qualified(at).items()})
    for at, concept in enumerate(concepts):
        for qualifier in (*SIDES, *LOBES, *SIZES):
            # Without patients who have it elsewhere or in another size, the qualifier would mean nothing.
            if min(answers[at, qualifier, PRESENT], answers[at, qualifier, ABSENT]) >= least:
                concept.qualifiers[qualifier] = answers[at, qualifier, PRESENT]

    affirmed = _table([{at for one in patient for at in one.affirmed} for patient in readings], len(concepts))
    together, counts = (affirmed.T @ affirmed).tocoo(), affirmed.sum(0)
    shares = together.data / counts[together.col]
    implied = (shares >= 0.5) & (shares < 1) & (shares >= 3 * counts[together.row] / max(len(cohort), 1))
    for at, other in sorted(zip(together.row[implied].tolist(), together.col[implied].tolist(), strict=True)):
        if not concepts.keys[other] < concepts.keys[at]:  # a plain nodule is no calcified one
            concepts[at].implied_by.append(other)
