"""A table of results: which models each scan goes to, and the row that each result becomes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctvlp.core.progress import Progress
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import InputError
from ctvlp.inference.batch.inputs import KEPT, STUDY_COLUMNS, dicom_details
from ctvlp.inference.engine import HOW_TO_FORCE, Engine, Result, as_sentences
from ctvlp.inference.pipeline import all_notes

Line = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One model with a command's options, and how its results are written.

    Attributes:
        model: The model's folder or repo id, as the user gave it.
        engine: Runs it.
        columns: The table's columns for its results.
        cells: From a result's value to its cell in each of those.
        save: Writes a result, given with its row, to a path: an SR, a SEG or a mask.
        settings: Whatever decides the results, beside the model and the scan.
        private: The table holds drafts, so only its owner may read it.
    """

    model: str
    engine: Engine
    columns: Sequence[str]
    cells: Callable[[Any], Line]
    save: Callable[[Result, Row, Path], None] | None = None
    settings: Any = None
    private: bool = False


def route(
    jobs: Sequence[Job], rows: Sequence[Row], progress: Progress = lambda _done, _total: None
) -> Iterator[tuple[Row, Job | None, Result]]:
    """For each row in order, the result of each job whose model covers the scan's body region.

    Each model reads the study itself, since each may choose another series. A scan that none covers goes to all, and
    is withheld unless forced. Where several jobs all fail, there is one error, whose job is None.
    """

    def run(number: int) -> Iterator[Result]:
        for done, result in enumerate(jobs[number].engine.results(rows), number * len(rows) + 1):
            progress(done, len(jobs) * len(rows))
            yield result

    progress(0, len(jobs) * len(rows))
    *first, last = map(run, range(len(jobs)))
    results = [*map(list, first), last]  # one pool of readers at a time
    for row, of_row in zip(rows, zip(*results, strict=True), strict=True):
        pairs = list(zip(jobs, of_row, strict=True))
        pairs = [(job, result) for job, result in pairs if result.is_covered] or pairs
        if len(pairs) > 1 and all(result.error for _, result in pairs):
            yield row, None, _joined_errors(row, pairs)
        else:
            yield from ((row, job, result) for job, result in pairs)


def _joined_errors(row: Row, pairs: Sequence[tuple[Job, Result]]) -> Result:
    first = pairs[0][1]
    if all(result.error == first.error for _, result in pairs):
        return first
    reasons = (
        f"For {job.model}: {result.error.removeprefix(row['volume'] + ': ').removesuffix(HOW_TO_FORCE).strip()}"
        for job, result in pairs
    )
    remedy = HOW_TO_FORCE if any(result.is_unfit for _, result in pairs) else ""
    return Result(error=str(InputError(as_sentences(reasons), remedy, source=row["volume"])), series=first.series)


def scan_cells(row: Row, job: Job | None, result: Result, with_model: bool) -> Line:
    """The cells that say which scan a result is of. Those that a manifest leaves blank come from the DICOM header."""
    cells = {name: row.get(name, "") for name in STUDY_COLUMNS}
    if result.series and not all(cells.values()):
        header = dicom_details(row["volume"], result.series)
        cells = {name: cell or header.get(name, "") for name, cell in cells.items()}
    series = result.series or str(row.get("series", ""))
    model = {"model": job.model if job else ""} if with_model else {}
    return {"volume": row["volume"], **cells, "series": series, **model, **row.get(KEPT, {})}


def table_columns(jobs: Sequence[Job], rows: Sequence[Row], with_model: bool, with_file: bool = False) -> list[str]:
    """The table's header. Models that score the same label share its column."""
    kept = dict.fromkeys(name for row in rows for name in row.get(KEPT, ()))
    first, last = ["volume", *STUDY_COLUMNS, "series", *kept], ["notes", "error"]
    first += ["model"] * with_model + ["file"] * with_file
    for job in jobs:
        if doubled := [name for name, count in Counter([*first, *job.columns, *last]).items() if count > 1]:
            remedy = "Leave it out of --keep." if doubled[0] in kept else "Word that label another way."
            raise InputError(f"the table would have two columns named {doubled[0]!r}", remedy)
    return [*first, *dict.fromkeys(name for job in jobs for name in job.columns), *last]


def table_line(columns: Sequence[str], row: Row, job: Job | None, result: Result) -> Line:
    """A result as a row of the table."""
    line = dict.fromkeys(columns) | scan_cells(row, job, result, with_model="model" in columns)
    if job and not result.error:
        line |= job.cells(result.value)
    return line | {"notes": as_sentences(all_notes(result)), "error": result.error}


def table_lines(jobs: Sequence[Job], rows: Sequence[Row]) -> list[Line]:
    """The rows of the table that a command would write. Nothing is saved or logged."""
    columns = table_columns(jobs, rows, with_model=len(jobs) > 1)
    return [table_line(columns, *routed) for routed in route(jobs, rows)]
