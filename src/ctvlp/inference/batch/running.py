"""The loop of a batch: workers read scans, the model takes a few at a time, and each result is kept at once."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ctvlp.core.files import locked, sweep, writing
from ctvlp.core.progress import Stages, unwatched
from ctvlp.data.cache.diagnostics import capture_warnings
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.cache.workers import Outcome, run_each
from ctvlp.data.dataset.rows import Row
from ctvlp.data.manifest.columns import printable
from ctvlp.errors import InputError, VolumeError, warn
from ctvlp.inference.batch.outputs import Outputs
from ctvlp.inference.journal import Journal, discard, model_digest, row_key
from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.inference.scans import batch_size_for, warn_if_strange
from ctvlp.volumes import Resampled

logger = logging.getLogger(__name__)

Line = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What a command makes of its pipeline's result for one scan.

    Attributes:
        columns: The table's, between `volume` and `error`.
        cells: From a result to its value in each of those.
        save: Writes a result, given with its row, to a path. It is used where each scan gets a file.
        check: Refuses a row whose result `save` could not write, before its scan is read. It must pickle.
        before: Called before each pass of the model.
        settings: Whatever else decides the results, beside the model and the pipeline's options.
    """

    columns: Sequence[str]
    cells: Callable[[Any], Line]
    save: Callable[[Any, Row, Path], None]
    check: Callable[[Row], None] | None = None
    before: Callable[[], None] = lambda: None
    settings: Any = None


def run_batch(
    pipeline: ScanPipeline,
    rows: Sequence[Row],
    outputs: Outputs,
    layout: Layout,
    *,
    batch_size: int | None = None,
    workers: int | None = None,
    stages: Stages = unwatched,
) -> list[Line]:
    """Write the outputs, and give the table's lines. A bad scan has its message in `error`, and the others "".

    A row that an earlier run finished is kept, unless its files, the model or the options have changed since.
    """
    files = outputs.files(rows)
    lines = _empty_lines(rows, layout.columns, has_files=outputs.ending is not None)
    size = batch_size or pipeline.default_batch_size or batch_size_for(pipeline.processor)
    with locked(outputs.path, is_folder=outputs.ending is not None), stages("Scans") as progress:
        journal = None
        if outputs.journal:
            identity = model_digest(pipeline.model, pipeline.processor), pipeline.forward_options, layout.settings
            journal = Journal(outputs.journal, identity, layout.columns, outputs.ending)
            sweep(outputs.journal.parent)
        if outputs.journal and outputs.ending:
            with writing(outputs.path):
                outputs.journal.mkdir(exist_ok=True)  # it marks the folder as this run's, before any file is there
        keys = [row_key(row, file and file.name) for row, file in zip(rows, files, strict=True)]
        done = 0

        def finish(index: int, entry: dict[str, Any]) -> None:
            nonlocal done
            lines[index] |= entry["cells"]
            if (file := files[index]) and "file" in lines[index] and not lines[index]["error"]:
                lines[index]["file"] = printable(os.fspath(file.absolute()))
            for message in entry.get("warnings", ()):
                warn(message)
            progress(done := done + 1, len(rows))

        pending = []
        progress(0, len(rows))
        for index, (key, file) in enumerate(zip(keys, files, strict=True)):
            if journal and (entry := journal.found.get(key)) and entry["file"] == _state(file):
                finish(index, entry)
            else:
                pending.append((index, rows[index]))
        if done:
            logger.info("Resuming: %d of %d scans were done already.", done, len(rows))
        outcomes = run_each(partial(_read, pipeline.row_reader(), layout.check), pending, workers)
        while batch := list(islice(outcomes, size)):
            for index, entry in _results(pipeline, batch, rows, files, layout):
                if error := entry["cells"].get("error"):
                    logger.error("Error: %s", error)
                elif journal:
                    journal.add(keys[index], entry)
                finish(index, entry)
        outputs.write(lines)
        if outputs.journal and not any(line["error"] for line in lines):
            discard(outputs.journal)
    return lines


def _empty_lines(rows: Sequence[Row], columns: Sequence[str], has_files: bool) -> list[Line]:
    """There is a `series` column only where `volume` alone would not tell two rows apart."""
    volumes = [printable(os.fspath(Path(row["volume"]).absolute())) if row["volume"] else "" for row in rows]
    scans = {(volume, row.get("series")) for volume, row in zip(volumes, rows, strict=True)}
    has_series = len(scans) > len(set(volumes))
    names = ["volume", *["series"] * has_series, *["file"] * has_files, *columns, "error"]
    if doubled := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"the table would have two columns named {doubled[0]!r}", "Word that label another way.")
    return [
        dict.fromkeys(names) | {"volume": volume, "error": ""} | ({"series": row.get("series")} if has_series else {})
        for volume, row in zip(volumes, rows, strict=True)
    ]


def _read(reader: Callable[[Row], Resampled], check: Callable[[Row], None] | None, row: Row) -> Resampled:
    if check:
        check(row)
    scan = reader(row)
    voxels: Any = scan.voxels.numpy()  # a tensor would travel through /dev/shm, which is tiny in a container
    return replace(scan, voxels=voxels)


def _results(
    pipeline: ScanPipeline, batch: Sequence[Outcome], rows: Sequence[Row], files: Sequence[Path | None], layout: Layout
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's entry for the journal."""
    read = [one for one in batch if not one.failure]
    yield from ((one.index, {"cells": {"error": printable(one.failure.message)}}) for one in batch if one.failure)
    if not read:
        return
    scans = [replace(one.value, voxels=torch.from_numpy(one.value.voxels)) for one in read]
    layout.before()
    with capture_warnings() as of_model:
        results = pipeline.run_resampled(scans)
    for one, scan, result in zip(read, scans, results, strict=True):
        row, file, cells = rows[one.index], files[one.index], layout.cells(result)
        with capture_warnings() as remarks:
            warn_if_strange(pipeline.model, scan, row["volume"])
            try:
                if file:
                    layout.save(result, row, file)
            except VolumeError as error:
                cells = {"error": printable(str(error))}
        said = dict.fromkeys([*one.remarks.warnings, *remarks.warnings, *of_model.warnings])
        yield one.index, {"cells": cells, "file": _state(file), "warnings": list(said)}


def _state(file: Path | None) -> str | None:
    """So that a result which was removed, or written over by another run, is made again."""
    source = file and source_of({"volume": file}, "volume")
    return source[1] if source else None
