"""Encoding an archive's scans into an index, a round at a time, so that a killed run can resume."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from filelock import FileLock, Timeout

from ctvlp.core.distributed import is_main_process, on_main, rank_and_world
from ctvlp.core.files import StrPath, contents, make_private, require_writable, writing
from ctvlp.core.progress import Progress, Stages, progress_bars
from ctvlp.data import VolumeCache
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.cache.workers import Failure, file_rows
from ctvlp.data.checks.problems import raise_or_warn
from ctvlp.data.dataset.rows import Row, reading_options
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.manifest.columns import column_key, printable
from ctvlp.data.manifest.sources import Source
from ctvlp.errors import InputError, ManifestError, OutputError, VolumeError, recorded_warnings, warn, warn_first
from ctvlp.inference.batch.inputs import DETAIL_COLUMNS, details_of, dicom_details, list_scans
from ctvlp.inference.embedding import Embedder, as_embedder
from ctvlp.inference.engine import REFUSAL, Engine, grid_of, select_rows, subset
from ctvlp.inference.identity import embedding_identity
from ctvlp.inference.index.folder import TEXT_COLUMNS, IndexFolder
from ctvlp.inference.placement import Device, DType, choose_dtype, join_processes, map_shares, require_batch_size

logger = logging.getLogger(__name__)

SCANS_PER_ROUND = 256
"""For each process. A kill loses one round at most."""
_LISTED = 5
_FATAL_PROBLEMS = ("no-volume", "ambiguous-number")
"""An archive needs no patients, splits or findings."""


@dataclass
class IndexReport:
    """What a run did, in scans. `total` is what the index holds now; `failures` are the rows that got no vector."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    removed: int = 0
    total: int = 0
    failures: list[Failure] = field(default_factory=list)


def build_index(
    model: StrPath | Embedder,
    data: Source | Sequence[Source],
    out: StrPath,
    *,
    scans: Sequence[StrPath] = (),
    split: str | None = None,
    keep: Sequence[str] = (),
    prune: bool = False,
    force: bool = False,
    workers: int | None = None,
    device: Device = None,
    dtype: DType = None,
    batch_size: int | None = None,
    stages: Stages = progress_bars,
) -> IndexReport:
    """Add the new and the changed scans of `data` to the index at `out`, creating it if need be.

    Scans that are unreadable, or unfit for the model, get no vector. They are listed, and tried again next time.
    Only its owner can read the index. Every process of a launch must call this.

    Args:
        model: A folder, a repo id or an `Embedder`. An index takes only the model that made it.
        data: Folders of scans, and whatever `load_studies` takes. Only `volume` is needed. The index also keeps each
            row's `patient`, `accession`, `date` and `report`, and updates them without encoding the scan again.
        out: A new folder, or an index to add to.
        scans: Scan files, folders or zip files to index beside `data`.
        split: Only this split's rows.
        keep: Further columns of `data` to store with each scan, which its hits then carry.
        prune: Also remove the scans that those rows do not list.
        force: Index unfit scans too, with the reason in their `notes`.
        workers: Processes that read scans; by default one a core.
        device, dtype: Where, and in which precision, a folder or a repo id runs. In any precision it is the same model
            to the index, though its vectors differ by rounding.
        batch_size: Scans that are encoded at once. By default, by their size.
        stages: Opens a progress callback for each stage.

    Returns:
        How many scans were added, updated, unchanged and removed, and those that failed.

    Example:
        ```python
        build_index("ctvlp-demo/model", "manifest.csv", "index").total
        ```
    """
    require_batch_size(batch_size)
    precision = choose_dtype(dtype)
    place, folder = join_processes(device), IndexFolder(out)
    rows, details = _rows(data, scans, split, keep, stages)
    on_main(partial(_require_index_or_empty, folder))
    embedder = as_embedder(model, torch.device("cpu") if precision else place)
    embedder.model.warn_if_only_phantoms()
    with ExitStack() as held:
        on_main(partial(_lock, folder, held))
        on_main(partial(_claim, folder, embedder))
        if precision:  # only now, since the index identifies a model by its saved weights
            embedder = as_embedder(model, place, precision)
        read = VolumeCache(grid_of(embedder.model, embedder.processor)).read
        engine = Engine(embedder.model, embedder.processor, read, embedder.scans, force, batch_size, workers)
        with stages("Looking for changes") as progress:
            stamps = map_shares(lambda share: map(_stamp, select_rows(rows, share)), len(rows), progress)
        listed = pd.DataFrame(stamps, dtype=object).drop_duplicates("id")  # indexed by each row's number
        if repeats := len(rows) - len(listed):
            logger.info("%d rows list a scan that an earlier row does. Each scan is indexed once.", repeats)
        known = on_main(lambda: folder.stored("state")["state"])
        todo = listed[(listed["id"].map(known) != listed["state"]) | (listed["state"] == "")]
        with stages("Encoding scans") as progress:
            failures = _encode(engine, rows, todo, folder, progress)
        failed = todo.loc[[failure.row for failure in failures]]
        encoded, indexed = todo["id"].drop(failed.index), listed["id"].drop(failed.index)
        # The old vector of a file that has changed is another scan's. A file that is missing may be on a disk that is
        # not mounted, so its vector stays, with the patient and the report that it had.
        dropped = set(known.index.intersection(failed["id"][failed["state"] != ""]))
        dropped |= set(known.index.difference(listed["id"]) if prune else ())
        details = details.iloc[indexed.index].set_axis(list(indexed))
        total = on_main(partial(_finish, folder, dropped, details, failures))
    if failures:
        first = "".join(f"\n  {failure.message}" for failure in failures[:_LISTED])
        message = f"{len(failures)} of the scans could not be indexed ({folder.record_path} lists them all):{first}"
        if not total:
            raise VolumeError(f"The index is empty. {message}")
        if is_main_process():
            warn(message)
    updated = len(known.index.intersection(encoded))
    return IndexReport(len(encoded) - updated, updated, len(listed) - len(todo), len(dropped), total, failures)


def _stamp(row: Row) -> dict[str, str]:
    """`id` tells scans apart. `state` changes with a scan's files and its reading options, and is "" without a file."""
    options = {name: str(value) for name, value in reading_options(row).items()}
    name, state = source_of(row, "volume") or (row["volume"], "")
    series = options.pop("series", "")
    state = state and " ".join([state, *(f"{option}={value}" for option, value in options.items())])
    return {"volume": row["volume"], "series": series, "id": f"{name}|{series}" if series else name, "state": state}


def _rows(
    data: Source | Sequence[Source], scans: Sequence[StrPath], split: str | None, keep: Sequence[str], stages: Stages
) -> tuple[Dataset | Sequence[Row], pd.DataFrame]:
    """The rows to index, and their `DETAIL_COLUMNS` and `keep`."""
    if taken := {*TEXT_COLUMNS, "embedding", "score"}.intersection(keep) - {"volume", "series"}:
        raise InputError(f"an index already has a column {min(taken)!r}", "Rename the manifest's.", source="--keep")
    keep = [name for name in keep if column_key(name) != "report"]
    tables, scans = list[Any](), list[Any](scans)
    for source in data if isinstance(data, list | tuple) else [data]:
        is_folder = isinstance(source, str | os.PathLike) and Path(source).is_dir()
        (scans if is_folder else tables).append(source)
    if tables and not scans:
        return _table_rows(tables, split), details_of(tables, split, keep)
    if scans and split is not None:
        raise InputError("a folder of scans has no splits", "Leave it out, or give only manifests.", source="split")
    found = [{**row, "volume": os.path.abspath(row["volume"])} for row in list_scans(scans, stages=stages)]  # noqa: PTH100
    for row in found:
        if (name := printable(row["volume"])) != row["volume"]:
            row |= {"volume": name, REFUSAL: "cannot be indexed, since its name is not UTF-8. Rename it."}
    details = pd.concat([pd.DataFrame(found, columns=list(DETAIL_COLUMNS), dtype=str), details_of(tables, keep=keep)])
    return [*found, *file_rows(_table_rows(tables, None) if tables else ())], details.fillna("")


def _table_rows(tables: Sequence[Source], split: str | None) -> Dataset:
    if split is not None:
        if split not in (splits := gather_studies(tables, findings=[], require=("volume",)).splits()):
            raise ManifestError(f"the data has no rows in {split!r}", f"It has {', '.join(splits)}.", source="split")
        return splits[split]
    with recorded_warnings() as messages:  # its log lines are about splits
        studies = gather_studies(tables, findings=[], require=("volume",))
    warn_first(messages)
    raise_or_warn([problem for problem in studies.problems if problem.kind in _FATAL_PROBLEMS])
    return studies.dataset()


def _require_index_or_empty(folder: IndexFolder) -> None:
    require_writable(folder.path)
    names = [path for path in contents(folder.path) if path != folder.lock_path]
    if folder.path.is_file() or (names and not folder.record_path.exists()):
        raise OutputError("already exists, and is not an index", "Choose another path.", source=folder.path)


def _lock(folder: IndexFolder, held: ExitStack) -> None:
    """Hold the index's lock until `held` closes. If another run has it, wait."""
    with writing(folder.path):
        make_private(folder.path.resolve(), is_folder=True)
        try:
            held.enter_context(FileLock(folder.lock_path, timeout=0))
        except Timeout:
            logger.info("Another run is writing to %s. Waiting for it to end.", folder.path)
            held.enter_context(FileLock(folder.lock_path))


def _claim(folder: IndexFolder, embedder: Embedder) -> None:
    """Check that the index is this model's, and record where the model is now."""
    identity, name = embedding_identity(embedder.model, embedder.processor), str(embedder.model.name_or_path)
    locations = folder.read_record()["locations"] if folder.record_path.exists() else []
    if folder.files():
        folder.require_model(identity, name, "Use the model that made it, or choose another --out.")
    if name and Path(name).is_dir():
        locations = [str(Path(name).resolve())]
        if Path(name).resolve().anchor == folder.path.resolve().anchor:  # so that the two can be moved together
            locations.append(f"./{os.path.relpath(locations[0], folder.path.resolve())}")
    elif name:
        locations = [name]
    folder.clear_up()
    folder.write_record(identity, locations, embedder.model.config.projection_dim)


def _encode(
    engine: Engine, rows: Dataset | Sequence[Row], todo: pd.DataFrame, folder: IndexFolder, progress: Progress
) -> list[Failure]:
    """Add the vectors of the rows in `todo` to the folder, a part for each round. Return the rows that got none."""
    failures, notes = [], []
    for start in range(0, len(todo), size := SCANS_PER_ROUND * rank_and_world()[1]):
        stamps, lines, vectors = todo.iloc[start : start + size].to_dict("index"), [], []
        results = engine.gather(subset(rows, list(stamps)), lambda done, _: progress(start + done, len(todo)))  # noqa: B023
        for (row, stamp), result in zip(stamps.items(), results, strict=True):
            if result.error:
                failures.append(Failure(row, stamp["volume"], result.error))
                continue
            lines.append(stamp | {"series": result.series or stamp["series"], "notes": "\n".join(result.notes)})
            vectors.append(result.value.numpy())
            notes += [f"{stamp['volume']}: {note}" for note in result.notes]
        if lines:
            on_main(partial(folder.add, pd.DataFrame(lines).to_dict("list"), np.stack(vectors)))
    if is_main_process():
        warn_first(notes)
    return failures


def _finish(folder: IndexFolder, dropped: set[str], details: pd.DataFrame, failures: Sequence[Failure]) -> int:
    """Merge the parts and record the failures. Return how many scans the index now holds."""
    stored = folder.stored("volume", "series")
    unnamed = stored.loc[details.index[details["patient"] == ""]]
    for scan in unnamed[unnamed["series"] != ""].itertuples():  # as in a table of results, DICOM fills in blank cells
        for name, cell in dicom_details(scan.volume, scan.series).items():
            details.loc[scan.Index, name] = details.loc[scan.Index, name] or cell
    folder.merge(dropped, details)
    listed = [{"volume": failure.path, "error": failure.message} for failure in failures]
    folder.write_record(**folder.read_record(), failures=listed)
    return len(stored) - len(dropped)
