"""Generated reports beside the true ones, and the statistics that a metric keeps of each pair."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ctvlp.errors import ReportError
from ctvlp.evaluation.metrics.bootstrap import Floats
from ctvlp.reports import MAX_REPORT_LENGTH

Metrics = dict[str, float | None]
Pair = tuple[str, str]
"""A candidate and its reference."""


@dataclass(frozen=True)
class Measure:
    """One family of metrics. `summarise` needs only the weighted column sums of `statistics`, a row a pair."""

    statistics: Floats
    summarise: Callable[[Floats], Metrics]
    per_pair: Mapping[str, Floats]
    notes: list[str] = field(default_factory=list)


def mean_of(per_pair: Mapping[str, Floats], notes: Iterable[str] = ()) -> Measure:
    """The metrics that are a mean over pairs. NaN marks a pair that has no score."""
    values = np.column_stack(list(per_pair.values()))

    def summarise(sums: Floats) -> Metrics:
        columns = zip(per_pair, *sums.reshape(2, -1), strict=True)
        return {name: float(total / count) if count else None for name, total, count in columns}

    return Measure(np.hstack([np.nan_to_num(values), ~np.isnan(values)]), summarise, per_pair, list(notes))


def is_empty(report: str) -> bool:
    return not any(map(str.isalnum, report))


def as_pairs(candidates: Iterable[str], references: Iterable[str]) -> tuple[list[str], list[str]]:
    written, true = _as_reports(candidates, "candidate"), _as_reports(references, "reference")
    if len(written) != len(true):
        cause = f"there are {len(written):,} candidates and {len(true):,} references"
        raise ReportError(cause, "Give one reference for each candidate, in the same order.")
    return written, true


def scored_pairs(written: list[str], true: list[str]) -> dict[int, Pair]:
    """The pairs that have a reference, by row. A candidate without words becomes "", so that "." earns nothing."""
    rows = [row for row, reference in enumerate(true) if not is_empty(reference)]
    if not rows:
        raise ReportError("there is no reference to compare with", "Give at least one true report.")
    return {row: ("" if is_empty(written[row]) else written[row], true[row]) for row in rows}


def _as_reports(reports: Iterable[str], role: str) -> list[str]:
    # Iterating over a mapping or a table gives its keys, and a set has no order to pair by.
    if isinstance(reports, str | Mapping | set) or hasattr(reports, "columns") or not isinstance(reports, Iterable):
        raise ReportError(f"the {role}s are a {type(reports).__name__}", "Give a list of reports.")
    texts = list(reports)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            remedy = 'Give one string for each pair, and "" for a missing report.'
            raise ReportError(f"{role} {index} is a {type(text).__name__}, not text", remedy)
        if len(text) > MAX_REPORT_LENGTH:
            cause = f"{role} {index} has {len(text):,} characters, above the limit of {MAX_REPORT_LENGTH:,}"
            raise ReportError(cause, "Check that it is one report, and not several or a file's raw content.")
    return texts
