"""Encoding an archive's scans into an index, a round at a time, so that a run can be stopped and taken up again."""

import dataclasses
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from filelock import FileLock, Timeout

from ctvlp.core.distributed import is_main_process, on_main, rank_and_world
from ctvlp.core.files import StrPath, contents, require_writable, writing
from ctvlp.core.progress import Progress, Stages, unwatched
from ctvlp.data import VolumeCache, load_studies, scan_of
from ctvlp.data.cache.diagnostics import Diagnostics, capture_warnings
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.cache.store import stored_remarks
from ctvlp.data.cache.workers import Failure, default_workers, file_rows, run_each
from ctvlp.data.checks.problems import raise_or_warn
from ctvlp.data.dataset.rows import Row, reading_options
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.manifest.sources import Source
from ctvlp.errors import InputWarning, ManifestError, OutputError, VolumeError
from ctvlp.inference.embedding import Embedder
from ctvlp.inference.index.details import details_of
from ctvlp.inference.index.folder import IndexFolder
from ctvlp.inference.index.identity import as_embedder, identity_of
from ctvlp.inference.placement import Device, DType, choose_dtype, require_batch_size
from ctvlp.inference.scans import batch_size_for, strangeness
from ctvlp.inference.sharding import join_processes, map_sharded
from ctvlp.volumes import Resampled

logger = logging.getLogger(__name__)

SCANS_PER_ROUND = 256
"""For each process. A kill loses one round at most."""
_LISTED = 5
_FATAL_PROBLEMS = ("no-volume", "ambiguous-number")
"""An archive needs no patients, splits or findings."""


@dataclass
class IndexReport:
    """What a run did, in scans. `total` is what the index holds now; `failures` are the rows that could not be read."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    removed: int = 0
    total: int = 0
    failures: list[Failure] = field(default_factory=list)


class _Entry(NamedTuple):
    """`id` tells scans apart. `state` changes with a scan's files and its reading options, and is "" without a file."""

    volume: str
    series: str
    id: str
    state: str


class _Encoded(NamedTuple):
    result: np.ndarray | Failure
    remarks: Diagnostics


def build_index(
    model: StrPath | Embedder,
    data: Source | Sequence[Source],
    out: StrPath,
    *,
    split: str | None = None,
    prune: bool = False,
    workers: int | None = None,
    device: Device = None,
    dtype: DType = None,
    batch_size: int | None = None,
    stages: Stages = unwatched,
) -> IndexReport:
    """Add the new and the changed scans of `data` to the index at `out`, creating it if need be.

    Scans that cannot be read are listed, and tried again next time. Every process of a launch must call this.

    Args:
        model: A folder, a repo id or an `Embedder`. An index takes only the model that made it.
        data: Whatever `load_studies` takes. Only `volume` is needed. The index also keeps each row's
            `patient`, `accession` and `report`, and brings them up to date without encoding the scan again.
        out: A new folder, or an index to add to.
        split: Only this split's rows.
        prune: Also remove the scans that those rows do not list.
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
    place, folder, rows = join_processes(device), IndexFolder(out), _rows(data, split)
    on_main(partial(_require_index_or_room, folder))
    embedder = as_embedder(model, torch.device("cpu") if precision else place)
    details = details_of(data, split)
    embedder.model.warn_if_only_phantoms()
    with _locked(folder):
        on_main(partial(_claim, folder, embedder))
        if precision:  # only now, since a model is known by its weights as they were saved
            embedder = as_embedder(model, place, precision)
        encode = partial(_encode, embedder=embedder, batch_size=batch_size or batch_size_for(embedder.processor))
        with stages("Looking for changes") as progress:
            entries = map_sharded(lambda some: list(map(_entry, _files(rows, some))), len(rows), 1000, progress)
        new, changed, unlisted = on_main(partial(_compare, folder, entries))
        with stages("Encoding scans") as progress:
            failures = _encode_all(sorted(new + changed), rows, entries, encode, folder, workers, progress)
        dropped = unlisted if prune else set()
        on_main(partial(_finish, folder, dropped, details.set_axis([entry.id for entry in entries]), failures))
        total = on_main(lambda: len(folder.states()))
    failed = {failure.row for failure in failures}
    unchanged = len({entry.id for entry in entries}) - len(new) - len(changed)
    if failures:
        _tell_failures(folder, failures, is_fatal=not total)
    return IndexReport(len({*new} - failed), len({*changed} - failed), unchanged, len(dropped), total, failures)


def _rows(data: Source | Sequence[Source], split: str | None) -> Dataset:
    if split is not None:
        if split not in (splits := load_studies(data)):
            raise ManifestError(f"the data has no rows in {split!r}", f"It has {', '.join(splits)}.", source="split")
        return splits[split]
    with capture_warnings() as remarks:
        studies = gather_studies(data, findings=[], seed=0, require=("volume",))
    Diagnostics(remarks.warnings).tell()  # its notes are about splits
    raise_or_warn([problem for problem in studies.problems if problem.kind in _FATAL_PROBLEMS])
    return studies.dataset()


def _files(rows: Dataset, indices: Sequence[int]) -> Iterator[Row]:
    return file_rows(rows.select(indices, keep_in_memory=True, new_fingerprint="unsaved"))


def _entry(row: Row) -> _Entry:
    options = {name: str(value) for name, value in reading_options(row).items()}
    name, state = source_of(row, "volume") or (row["volume"], "")
    series = options.pop("series", "")
    state = state and " ".join([state, *(f"{option}={value}" for option, value in options.items())])
    return _Entry(row["volume"], series, f"{name}|{series}" if series else name, state)


def _require_index_or_room(folder: IndexFolder) -> None:
    require_writable(folder.path)
    names = [path for path in contents(folder.path) if path != folder.lock_path]
    if folder.path.is_file() or (names and not folder.record_path.exists()):
        raise OutputError("already exists, and is not an index", "Choose another path.", source=folder.path)


@contextmanager
def _locked(folder: IndexFolder) -> Iterator[None]:
    """Waiting is done in short turns, so that the other processes of a launch do not time out."""

    def acquire(timeout: float) -> bool:
        with writing(folder.path):
            try:
                folder.path.resolve().mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(folder.lock_path, timeout))
            except Timeout:
                return False
        return True

    with ExitStack() as held:
        if not on_main(partial(acquire, 0)):
            logger.info("Another run is writing to %s. Waiting for it to end.", folder.path)
            while not on_main(partial(acquire, 10)):
                pass
        yield


def _claim(folder: IndexFolder, embedder: Embedder) -> None:
    """Check that the index is this model's, and note where the model lies now."""
    identity, name = identity_of(embedder), str(embedder.model.name_or_path)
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


def _compare(folder: IndexFolder, entries: Sequence[_Entry]) -> tuple[list[int], list[int], set[str]]:
    """The rows that are new, those that have changed, and the ids that no row lists. Of repeats, the first counts."""
    known, first = folder.states(), dict[str, int]()
    for index, entry in enumerate(entries):
        first.setdefault(entry.id, index)
    if repeats := len(entries) - len(first):
        logger.info("%d rows list a scan that an earlier row does. Each scan is indexed once.", repeats)
    new = [index for key, index in first.items() if key not in known]
    changed = [index for key, index in first.items() if key in known and (known[key] or None) != entries[index].state]
    return new, changed, known.keys() - first.keys()


def _encode_all(
    indices: list[int],
    rows: Dataset,
    entries: Sequence[_Entry],
    encode: Callable[..., Iterator[tuple[int, _Encoded]]],
    folder: IndexFolder,
    workers: int | None,
    progress: Progress,
) -> list[Failure]:
    world = rank_and_world()[1]
    if workers is None:
        workers = max(default_workers() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
    failures, remarks = [], Diagnostics()

    def encode_share(places: Sequence[int], start: int) -> list[_Encoded]:
        own, done = [indices[start + place] for place in places], {}
        for index, encoded in encode(zip(own, _files(rows, own), strict=True), workers):
            done[index] = encoded
            progress(min(start + len(done) * world, len(indices)), len(indices))
        return [done[index] for index in own]

    for start in range(0, len(indices), size := SCANS_PER_ROUND * world):
        chosen, good = indices[start : start + size], []
        results = map_sharded(partial(encode_share, start=start), len(chosen), size, lambda *_: None)
        for index, encoded in zip(chosen, results, strict=True):
            remarks.add(encoded.remarks)
            if isinstance(encoded.result, Failure):
                failures.append(encoded.result)
            else:
                good.append((entries[index], encoded.result))
        if good:
            text = {name: [getattr(entry, name) for entry, _ in good] for name in _Entry._fields}
            on_main(partial(folder.add, text, np.stack([vector for _, vector in good])))
        progress(start + len(chosen), len(indices))
    if is_main_process():
        remarks.tell()
    return failures


def _encode(
    tasks: Iterator[tuple[int, Row]], workers: int, embedder: Embedder, batch_size: int
) -> Iterator[tuple[int, _Encoded]]:
    """In the order in which the scans have been read."""
    outcomes = run_each(partial(_read, VolumeCache(embedder.processor.feature_extractor)), tasks, workers)
    while batch := list(islice(outcomes, batch_size)):
        yield from ((one.index, _Encoded(one.failure, one.remarks)) for one in batch if one.failure)
        read = [one for one in batch if not one.failure]
        vectors = embedder.scans([one.value[1] for one in read]).numpy() if read else ()
        for one, vector in zip(read, vectors, strict=True):
            name, scan = one.value
            if how := strangeness(embedder.model, scan):
                one.remarks.warnings.append(f"{name} is far outside what this model was trained on: {how}.")
            broken = Failure(one.index, name, f"{name}: its vector is not finite. Check the model's weights.")
            yield one.index, _Encoded(vector if np.isfinite(vector).all() else broken, one.remarks)


def _read(cache: VolumeCache, row: Row) -> tuple[str, Resampled]:
    """The cache is read but never written: each scan of an archive is needed once."""
    slot = cache.scan_slot(row)
    if scan := cache.stored_scan(slot):
        stored_remarks(cache.header(slot)).tell()
    else:
        scan = cache.volume_processor.resample(scan_of(row))
    voxels: Any = scan.voxels.numpy()  # a tensor would travel through shared memory, which containers have little of
    return row["volume"], dataclasses.replace(scan, voxels=voxels)


def _finish(folder: IndexFolder, dropped: set[str], details: pd.DataFrame, failures: Sequence[Failure]) -> None:
    folder.merge(dropped, details[~details.index.duplicated()])
    record, listed = folder.read_record(), [{"volume": one.path, "error": one.message} for one in failures]
    folder.write_record(record["identity"], record["locations"], record["dimension"], failures=listed)


def _tell_failures(folder: IndexFolder, failures: Sequence[Failure], is_fatal: bool) -> None:
    listed = "".join(f"\n  {failure.message}" for failure in failures[:_LISTED])
    message = f"{len(failures)} of the scans could not be indexed ({folder.record_path} lists them all):{listed}"
    if is_fatal:
        raise VolumeError(f"The index is empty. {message}")
    if is_main_process():
        warnings.warn(message, InputWarning, stacklevel=3)
