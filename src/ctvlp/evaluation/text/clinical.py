"""Clinical precision, recall, F1 and CRG: whether a candidate states the findings that its reference states."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from ctvlp.core.progress import Progress
from ctvlp.errors import ReportError
from ctvlp.evaluation.metrics.bootstrap import Floats, ratio
from ctvlp.evaluation.metrics.classification import crg
from ctvlp.evaluation.text.pairs import Measure, Metrics, is_empty
from ctvlp.labellers import Assertion, Labeller
from ctvlp.reports import CT_RATE_FINDINGS


def as_findings(findings: Iterable[str] | None) -> tuple[str, ...] | None:
    if findings is None:
        return None
    names = (findings,) if isinstance(findings, str) else tuple(dict.fromkeys(findings))
    if not names or not all(isinstance(name, str) and not is_empty(name) for name in names):
        raise ReportError(f"the findings are {list(names)}", "Name at least one, each in words, or leave them out.")
    return names


def clinical(
    texts: list[str], labeller: Labeller, findings: tuple[str, ...] | None, progress: Progress
) -> tuple[dict[str, Measure], list[str], pd.DataFrame]:
    """The measures `clinical` and `crg`, the notes that they share, and a table by finding.

    `texts` holds the candidates and then the references. A finding that a reference hedges is left out for that pair.
    A candidate's hedge counts as present, and an empty or unreadable candidate misses every finding.
    """
    findings = findings or tuple(CT_RATE_FINDINGS if labeller.takes_any_finding else labeller.default_findings)
    written, true = np.split(labeller.read(texts, findings, progress), 2)
    claimed = np.isin(written, [Assertion.PRESENT, Assertion.UNCERTAIN])
    present, absent = true == Assertion.PRESENT, np.isin(true, [Assertion.ABSENT, Assertion.UNMENTIONED])
    outcomes = [claimed & present, claimed & absent, ~claimed & present]
    counts = np.stack(outcomes, axis=1).astype(np.float64)

    unread_candidates, unread_references = ((side == Assertion.UNREAD).all(1).sum() for side in (written, true))
    tallies = {
        "Candidates not recognised as reports, which miss every finding": unread_candidates,
        "References not recognised as reports, left out of the clinical scores": unread_references,
        "Findings hedged in a reference, left out of the clinical scores": (true == Assertion.UNCERTAIN).sum(),
        "Findings hedged in a candidate, counted as stated": (written == Assertion.UNCERTAIN).sum(),
    }
    notes = [f"Clinical scores use {labeller.description} on both candidates and references."]
    notes += [*labeller.notes(texts, findings), *(f"{what}: {count:,}." for what, count in tallies.items() if count)]
    if not present.any():
        notes.append("No reference states any of the findings, so clinical recall is undefined.")
    per_pair = {"clinical_f1": _scores(*counts.sum(2).T)["f1"]}
    measures = {
        "clinical": Measure(counts.reshape(len(counts), -1), _summarise, per_pair),
        "crg": Measure(np.column_stack([counts.sum(2), absent.sum(1)]), lambda sums: {"crg": crg(*sums)}, {}),
    }
    totals = dict(zip(("found", "invented", "missed"), counts.sum(0).astype(int), strict=True))
    by_finding = pd.DataFrame(_scores(*counts.sum(0)) | totals, index=pd.Index(findings, name="finding"))
    return measures, notes, by_finding


def _scores(found: Floats, invented: Floats, missed: Floats) -> dict[str, Floats]:
    f1 = ratio(2 * found, 2 * found + invented + missed)
    return {"precision": ratio(found, found + invented), "recall": ratio(found, found + missed), "f1": f1}


def _summarise(sums: Floats) -> Metrics:
    counts = sums.reshape(3, -1)
    f1 = _scores(*counts)["f1"]
    scores = _scores(*counts.sum(1)) | {"macro_f1": ratio(np.nansum(f1), np.isfinite(f1).sum())}
    return {f"clinical_{name}": None if np.isnan(value) else float(value) for name, value in scores.items()}
