"""The one loop that runs a model over many scans, and the record that it gives for each."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ctvlp.core.distributed import all_gather_object, barrier, processes_on_node, rank_and_world
from ctvlp.core.progress import Progress, Stages, unwatched
from ctvlp.core.threads import read_ahead
from ctvlp.data import VolumeCache, fill_cache
from ctvlp.data.cache.preparation import without_failures
from ctvlp.data.cache.workers import Failure, Outcome, Task, default_workers, file_rows, run_each
from ctvlp.data.dataset.rows import Row
from ctvlp.data.manifest.columns import printable
from ctvlp.errors import InputError, ModelError, VolumeError, warn, warn_first
from ctvlp.inference.fitness import scan_doubts
from ctvlp.inference.journal import Journal, row_key
from ctvlp.inference.placement import map_shares
from ctvlp.inference.support import labels_elsewhere
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.volumes import CTVolumeProcessor, Resampled

if TYPE_CHECKING:
    from datasets import Dataset


logger = logging.getLogger(__name__)

VOXELS_PER_BATCH = 2**23


def grid_of(model: ScanModel, processor: ScanProcessor, labels: Sequence[str] = ()) -> CTVolumeProcessor:
    """The processor's grid, which chooses a study's series and centres it by the model's body regions.

    A released model of several regions prefers those that all of the `labels` belong to.
    """
    grid, regions = processor.feature_extractor, model.regions
    if len(model.config.released_regions) > 1:
        regions = tuple(one for one in regions if not labels_elsewhere(model.config, [one], labels)) or regions
    return grid if grid.regions == regions else grid.replace(regions=regions)


def pixel_values_of(scans: Sequence[Resampled], model: ScanModel, processor: ScanProcessor) -> Tensor:
    """The voxels travel as 16-bit HU, and are scaled on the model's device."""
    grid = processor.feature_extractor
    voxels = torch.stack([torch.as_tensor(grid.resample(scan).voxels) for scan in scans])  # refuses a foreign one
    return grid.scale(voxels.to(model.device)[:, None])


def require_finite(outputs: Tensor, model: ScanModel) -> Tensor:
    """Give `outputs` back, unless they hold a NaN or an infinity, which no later step would notice."""
    if not outputs.isfinite().all():
        remedy = "Its training may have diverged. Check its weights, and load it in float32."
        raise ModelError("the model's outputs are not finite", remedy, source=model.name_or_path or None)
    return outputs


def batch_size_for(processor: ScanProcessor) -> int:
    """How many scans a model takes at once, unless the user says otherwise."""
    grid = processor.feature_extractor
    return min(max(VOXELS_PER_BATCH // (grid.num_channels * torch.Size(grid.shape).numel()), 1), 32)


HOW_TO_FORCE = "To get a result all the same, add --force (in Python, force=True)."
REFUSAL = "<refusal>"
"""A row holds under this key why it cannot be read, if that is known without trying."""


@dataclass
class Result:
    """What became of one input: a value, a value with notes, or an error.

    Attributes:
        value: What the model gave. None if there is an error.
        notes: Mild doubts; and in a forced result, the reasons to withhold it.
        error: Why there is no value. It names the file.
        is_unfit: The scan was read, and `scan_doubts` found a reason to withhold its result.
        series: The DICOM series that was read.
        is_covered: False if the scan is unfit, and shows none of the model's body regions.
    """

    value: Any = None
    notes: list[str] = field(default_factory=list)
    error: str = ""
    is_unfit: bool = False
    series: str = ""
    is_covered: bool = True

    def warn_or_raise(self, item: Any) -> None:
        """Give a Python caller the error as a `VolumeError`, or the notes as `InputWarning`s that name the input."""
        if self.error:
            raise VolumeError(self.error)
        for note in self.notes:
            warn(note, source=path_of(item))


def judge_scan(
    model: ScanModel, processor: ScanProcessor, scan: Resampled, item: Any, force: bool, labels: Sequence[str] = ()
) -> Result:
    """A scan's `Result` before the model runs: its notes, or why it is withheld. `item` is the input as given."""
    doubts = scan_doubts(model, processor, scan, labels)
    reasons = [doubt.message for doubt in doubts if doubt.severity == "error"]
    is_covered = not reasons or scan.regions is None or not set(scan.regions).isdisjoint(model.regions)
    if reasons and not force:
        error = InputError(as_sentences(reasons), HOW_TO_FORCE, source=path_of(item))
        return Result(error=printable(str(error)), is_unfit=True, series=scan.series, is_covered=is_covered)
    notes = list(dict.fromkeys([*reasons, *(doubt.message for doubt in doubts)]))
    return Result(notes=notes, is_unfit=bool(reasons), series=scan.series, is_covered=is_covered)


def as_sentences(messages: Iterable[str]) -> str:
    """Distinct messages as one text, for a table's cell."""
    return " ".join(text if text.endswith((".", "?")) else f"{text}." for text in dict.fromkeys(messages))


def path_of(item: Any) -> str | None:
    """The file that an input names: a path, a `ScanFile` or a manifest's row. None for a scan in memory."""
    path = item.get("volume") if isinstance(item, Mapping) else getattr(item, "path", item)
    return os.fspath(path) if isinstance(path, str | os.PathLike) else None


@dataclass
class Engine:
    """Reads scans ahead, asks `scan_doubts` about each, runs the model in batches, and gives a `Result` for each input.

    Args:
        model, processor: What the scans must be fit for.
        read: From an input to its `Resampled` scan, or to an object with one as its `scan`. Anything else, such as a
            text, goes to `run` unjudged. It must pickle, unless there are `threads`.
        run: From a batch of what `read` gave to a value for each.
        force: Run unfit scans too, with the reasons as notes.
        batch_size: By default, by the size of the model's grid.
        workers: Processes that read. By default one a core; with 1, this process reads, in order.
        threads: If given, this many threads read in place of processes, and the inputs need not be a manifest's rows.
        finish: Called with each row and its result once it has a value, to save or shrink that value in place.
            A `VolumeError` from it becomes the result's error.
        journal: Results that it holds are reused, and new ones are added to it.
        labels: Those that `run` scores, if any.

    Example:
        ```python
        read = VolumeCache(processor.feature_extractor).read
        engine = Engine(model, processor, read, Embedder(model, processor).scans)
        vectors = [result.value for result in engine.results(rows) if not result.error]
        ```
    """

    model: ScanModel
    processor: ScanProcessor
    read: Callable[[Any], Any]
    run: Callable[[list[Any]], Iterable[Any]]
    force: bool = False
    batch_size: int | None = None
    workers: int | None = None
    threads: int | None = None
    finish: Callable[[Row, Result], None] | None = None
    journal: Journal | None = None
    labels: Sequence[str] = ()

    def results(self, inputs: Iterable[Any]) -> Iterator[Result]:
        """A result for each input, in order, each as soon as it and those before it are done."""
        done: dict[int, Result] = {}
        started: dict[int, tuple[Any, str | None]] = {}

        def unfinished() -> Iterator[Task]:
            for index, item in enumerate(inputs):
                key = row_key(item) if self.journal else None
                saved = self.journal.found.get(key) if self.journal else None
                if saved and (self.force or not saved["is_unfit"]):
                    done[index] = Result(**saved)
                else:
                    started[index] = item, key
                    yield index, item

        if self.journal and self.journal.found:
            logger.info("Resuming: %d scans were done already.", len(self.journal.found))
        outcomes, given = self._read(unfinished()), 0
        while batch := list(islice(outcomes, self.batch_size or batch_size_for(self.processor))):
            items, keys = zip(*(started.pop(outcome.index) for outcome in batch), strict=True)
            for outcome, key, result in zip(batch, keys, self._run(batch, items), strict=True):
                done[outcome.index] = result
                if self.journal and not result.error:
                    self.journal.add(key, vars(result))
            while given in done:
                yield done.pop(given)
                given += 1
        yield from (done[index] for index in sorted(done))

    def gather(self, rows: Dataset | Sequence[Row], progress: Progress = lambda _done, _total: None) -> list[Result]:
        """`results` for a manifest's rows. The processes of a launch share the rows out, and each gets every result."""
        engine = replace(self, workers=_workers_per_process() if self.workers is None else self.workers)
        return map_shares(lambda share: engine.results(select_rows(rows, share)), len(rows), progress)

    def _read(self, tasks: Iterator[Task]) -> Iterator[Outcome]:
        if self.threads is not None:
            yield from read_ahead(partial(_read_in_thread, self.read), tasks, self.threads)
            return
        for outcome in run_each(partial(_read_in_process, self.read), tasks, self.workers):
            warn_first(outcome.warnings)
            if not outcome.failure:
                outcome.value = replace(outcome.value, voxels=torch.from_numpy(outcome.value.voxels))
            yield outcome

    def _run(self, batch: Sequence[Outcome], items: Sequence[Any]) -> list[Result]:
        results = list(map(self._judge, batch, items))
        fit = [index for index, result in enumerate(results) if not result.error]
        for index, value in zip(fit, self.run([batch[index].value for index in fit]) if fit else (), strict=True):
            result = results[index]
            result.value = value
            try:
                if self.finish:
                    self.finish(items[index], result)
            except VolumeError as error:
                results[index] = replace(result, value=None, notes=[], error=printable(str(error)))
        return results

    def _judge(self, outcome: Outcome, item: Any) -> Result:
        if outcome.failure:
            return Result(error=printable(outcome.failure.message))
        if not isinstance(scan := getattr(outcome.value, "scan", outcome.value), Resampled):
            return Result()
        return judge_scan(self.model, self.processor, scan, item, self.force, self.labels)


def _workers_per_process() -> int:
    return max(default_workers() // processes_on_node(), 1)


def _read_in_thread(read: Callable[[Any], Any], task: Task) -> Outcome:
    index, item = task
    try:
        return Outcome(index, read(item))
    except InputError as error:
        return Outcome(index, failure=Failure(index, path_of(item) or "", str(error)))


def _read_in_process(read: Callable[[Row], Resampled], row: Row) -> Resampled:
    if row.get(REFUSAL):
        raise VolumeError(row[REFUSAL], source=row["volume"])
    scan = read(row)
    voxels: Any = scan.voxels.numpy()  # a tensor would travel through /dev/shm, which is tiny in a container
    return replace(scan, voxels=voxels)


def subset(rows: Dataset | Sequence[Row], indices: Sequence[int]) -> Dataset | Sequence[Row]:
    if isinstance(rows, Sequence):
        return [rows[index] for index in indices]
    return rows.select(list(indices), keep_in_memory=True, new_fingerprint="unsaved")


def select_rows(rows: Dataset | Sequence[Row], indices: Sequence[int]) -> Iterator[Row]:
    """Some rows' files and reading options."""
    return file_rows(subset(rows, indices))


def map_scans(
    run: Callable[[list[Resampled]], Iterable[Any]],
    rows: Dataset,
    model: ScanModel,
    processor: ScanProcessor,
    stages: Stages = unwatched,
    batch_size: int | None = None,
    journal: Journal | None = None,
) -> list[Any]:
    """The value of `run` for every row, fit or not, for training and measuring. Unreadable scans are one error.

    The cache is filled first, so that the batches are in the rows' order and a second run gives the same bits.
    """
    cache, (rank, world) = VolumeCache(processor.feature_extractor), rank_and_world()
    with stages("Reading scans") as progress, barrier():
        share = rows.select(list(range(rank, len(rows), world)))
        report = fill_cache(share, cache, workers=_workers_per_process(), progress=progress, keep_doubtful=True)
    failures = [failure._replace(row=rank + failure.row * world) for failure in report.failures]
    without_failures(rows, sorted(chain(*all_gather_object(failures))), "")
    engine = Engine(model, processor, cache.read, run, force=True, batch_size=batch_size, workers=1, journal=journal)
    with stages("Encoding scans") as progress:
        results = engine.gather(rows, progress)
    if errors := [result.error for result in results if result.error]:  # a file changed meanwhile
        raise VolumeError(errors[0])
    return [result.value for result in results]
