"""What the pipelines share: which inputs they take, and how a result shows its notes or its error."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import tee
from numbers import Integral
from typing import Any, Self

from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from transformers import Pipeline, PreTrainedModel

from ctvlp.core.files import StrPath
from ctvlp.data import VolumeCache, scan_of
from ctvlp.data.dataset.rows import Row, mask_options
from ctvlp.data.manifest.columns import READING_COLUMNS
from ctvlp.errors import InputError, ModelError, did_you_mean, warn
from ctvlp.inference import Embedder, load_config, load_processor
from ctvlp.inference.engine import Engine, Result, grid_of
from ctvlp.models import ContrastiveModel
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.models.loading import require_kind
from ctvlp.volumes import CTVolumeProcessor, Resampled
from ctvlp.volumes.io.reading import is_torchio_image

Labels = str | Sequence[str] | None
_PARTS = ("tokenizer", "feature_extractor", "image_processor", "video_processor")


class _UnlessBareModel:
    """A `_load_processor` flag that re-raises every loading error, except when a model object names no processor.

    transformers reads the flag again while it handles the error. With True, a model object could not be used; with
    None, a misspelt `processor=` would silently fall back to the model's processor.
    """

    def __bool__(self) -> bool:
        return type(sys.exception()) not in (Exception, TypeError)


class ScanPipeline(Pipeline):
    """Takes one scan, or a list, a dataset, a column or a generator of them. A manifest's row counts as its scan.

    `batch_size` scans go through the model together, while `num_workers` threads read ahead. The keywords of
    `load_volume` say how to read them.

    A mild doubt about a scan is an `InputWarning`, and a `"notes"` list in each dict of its result. A scan that is
    unreadable, or unfit for the model, raises an `InputError`; among several it gives `{"error": ...}`, and the rest go
    on. With `force=True` an unfit scan gets its result, with the reason in `"notes"`.

    Args:
        model: An instance of `model_class`.
        processor: Its processor, or a folder to load it from. By default, the model's folder.

    Example:
        >>> pipeline("ct-zero-shot", model="runs/t3d")(["a.nii.gz", "b.nii.gz"], batch_size=2)
    """

    model_class: type[ScanModel] = ContrastiveModel
    options: tuple[str, ...] = ()
    """The keywords of `_forward`."""
    default_batch_size: int | None = None
    """For a command. If None, it follows from the size of the grid."""

    _load_processor: Any = _UnlessBareModel()
    _load_tokenizer = _load_feature_extractor = _load_image_processor = _load_video_processor = False

    def __init__(self, model: PreTrainedModel, processor: Any = None, **kwargs: Any) -> None:
        require_kind(model.config, self.model_class)
        if processor is None and not model.name_or_path:
            raise ModelError("a model that was never saved has no processor to load", "Pass processor=... as well.")
        if processor is None or isinstance(processor, str | os.PathLike):
            processor = load_processor(processor or model.name_or_path)
        if not isinstance(processor, ScanProcessor):
            raise ModelError(f"a {type(processor).__name__} is no ctvlp processor", "Pass the model's processor.")
        for name in _PARTS:
            if (part := kwargs.pop(name, None)) is not None and part is not getattr(processor, name, None):
                warn(f"{name}= is not used. Put it into a processor, and pass that as processor=.")
        kwargs.pop("local_files_only", None)
        super().__init__(model, processor=processor, **kwargs)

    def __call__(self, inputs: Any, candidate_labels: Labels = None, **kwargs: Any) -> Any:
        from datasets import Column, Dataset, IterableDataset  # slow to import, and this module is loaded at start-up

        size, threads = kwargs.pop("batch_size", self._batch_size), kwargs.pop("num_workers", self._num_workers)
        for name, count in (("batch_size", size), ("num_workers", threads)):
            if count is not None and not (isinstance(count, Integral) and int(count) >= 0):
                raise InputError(f"cannot be {count!r}", "Give a whole number that is not negative.", source=name)
        if candidate_labels is not None:
            kwargs["candidate_labels"] = candidate_labels
        pipeline = self.with_options(**kwargs)
        read = partial(pipeline.preprocess, **pipeline._preprocess_params)
        engine = replace(pipeline.engine(size or 1), read=read, threads=threads or 0)
        is_stream = isinstance(inputs, Iterator | IterableDataset)
        is_list = isinstance(inputs, list | tuple | Dataset | Column | TorchDataset) and not self.is_one_input(inputs)
        is_many = is_stream or is_list
        items, given = tee(inputs if is_many else [inputs])
        outputs = (_output(result, next(given), is_many) for result in engine.results(items))
        return outputs if is_stream else list(outputs) if is_many else next(outputs)

    def is_one_input(self, inputs: Any) -> bool:
        """Whether a list is a single input, as a chat is."""
        return False

    def with_options(self, **options: Any) -> Self:
        """A copy with further `options`, which shares this pipeline's model and encoded prompts."""
        other, (reading, forward, _) = copy(self), self._sanitize_parameters(**options)
        other._preprocess_params = self._preprocess_params | reading
        other._forward_params = self.forward_options | forward
        return other

    def engine(self, batch_size: int | None = None, workers: int | None = None, **options: Any) -> Engine:
        """The engine that runs this pipeline on a manifest's rows. Bad options and labels are refused here."""
        options = self.forward_options | options
        force = bool(options.pop("force", False))
        resolved = self.resolve_options(options, force)
        read, run = self.with_options(**options).row_reader(), partial(self.run_batch, **resolved)
        size, labels = batch_size or self.default_batch_size, resolved.get("candidate_labels") or ()
        return Engine(self.model, self.processor, read, run, force, size, workers, labels=labels)

    def resolve_options(self, options: dict[str, Any], force: bool) -> dict[str, Any]:
        """From the caller's options to the keywords of `_forward`. It is called once, before any scan is read."""
        return options

    @property
    def embedder(self) -> Embedder:
        return Embedder(self.model, self.processor)

    @property
    def grid(self) -> CTVolumeProcessor:
        """What reads the scans, for the labels in `forward_options`."""
        return grid_of(self.model, self.processor, as_list(self.forward_options.get("candidate_labels")))

    def preprocess(self, item: Any, **reading: Any) -> Resampled | str:
        grid = self.grid
        mask = mask_options(item, grid) if isinstance(item, Mapping) else {}
        return grid.read(as_scan(item), **mask, **reading)

    def row_reader(self) -> Callable[[Row], Resampled]:
        """`preprocess` for a manifest's row in another process: it pickles without the model."""
        return VolumeCache(self.grid).read

    @property
    def forward_options(self) -> dict[str, Any]:
        """The `options` that the pipeline was built with."""
        return self._forward_params

    def run_batch(self, scans: Sequence[Any], **options: Any) -> list[Any]:
        """`_forward`, on the pipeline's device."""
        with self.device_placement():
            return list(self._forward(scans, **options))

    def labels(self, given: Labels = None) -> list[str]:
        """For a pipeline that scores labels: the labels in its results, if `candidate_labels` is `given`."""
        labels = as_list(given) or getattr(self.model.config, "labels", None) or self.processor.settings.findings
        return list(dict.fromkeys(labels))

    def decided_labels(self, labels: Sequence[str]) -> list[str]:
        """The `labels` that get `present` in a scoring pipeline's results, given its `forward_options`."""
        options = self.resolve_options(self.forward_options | {"candidate_labels": labels}, force=True)
        return [label for label in labels if options.get("likeliest") or label in options.get("thresholds", ())]

    def postprocess(self, model_outputs: Any) -> Any:
        return model_outputs

    def save_pretrained(self, save_directory: StrPath, **kwargs: Any) -> None:
        """Save the model and its processor. The stock method would make every later load ask for remote code."""
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)

    def push_to_hub(self, *args: Any, **options: Any) -> Any:
        """Upload the model and its processor, separately. The stock method would send their private files."""
        self.model.push_to_hub(*args, **options)
        return self.processor.push_to_hub(*args, **options)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        reading = {name: kwargs.pop(name) for name in READING_COLUMNS if name in kwargs}
        if unknown := [name for name in kwargs if name not in (*self.options, "force")]:
            known = [*self.options, "force", "batch_size", "num_workers", *READING_COLUMNS]
            remedy = did_you_mean(unknown[0], known) or f"It takes {', '.join(known)}."
            raise InputError(f"{self.task or 'this pipeline'} has no option {unknown[0]!r}", remedy)
        return reading, kwargs, {}


def _output(result: Result, item: Any, is_one_of_many: bool) -> Any:
    """What a pipeline returns for one input."""
    if result.error and is_one_of_many:
        warn(result.error)
        return {"error": result.error}
    replace(result, notes=all_notes(result)).warn_or_raise(item)
    return with_notes(result.value, result.notes)


def as_list(given: Any) -> list[Any]:
    """One value, several or None, as a list."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _dicts_in(value: Any) -> list[dict[str, Any]]:
    return [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, dict)]


def all_notes(result: Result) -> list[str]:
    """The notes on a scan, then those that `_forward` put into its value, as on a label or a draft."""
    of_value = (note for entry in _dicts_in(result.value) for note in entry.get("notes", ()))
    return list(dict.fromkeys([*result.notes, *of_value]))


def with_notes(value: Any, notes: Sequence[str]) -> Any:
    """`value`, with `notes` added in place to each of its dicts."""
    for entry in _dicts_in(value) if notes else ():
        entry["notes"] = list(dict.fromkeys([*notes, *entry.get("notes", ())]))
    return value


def as_scan(item: Any) -> Any:
    """A manifest's row stands for its scan."""
    if not isinstance(item, Mapping) or is_torchio_image(item):
        return item
    if "volume" not in item:
        raise InputError(f"an input with the keys {list(item)} is no scan", "Give a scan, or a row with `volume`.")
    return scan_of(item)


def best_first(
    labels: Sequence[str], columns: Mapping[str, Tensor], thresholds: Mapping[str, float]
) -> list[list[dict[str, Any]]]:
    """For each scan, every label with its value in each (scans, labels) column, by falling `score`.

    A label that has a threshold also gets `present`.
    """
    results: list[list[dict[str, Any]]] = [[] for _ in columns["score"]]
    for row, entries in enumerate(results):
        for index in columns["score"][row].argsort(descending=True, stable=True).tolist():
            label, values = labels[index], {name: column[row, index].item() for name, column in columns.items()}
            if label in thresholds:
                values["present"] = values["score"] >= thresholds[label]
            entries.append({"label": label, **values})
    return results


def if_found(name: str) -> str | None:
    """`name`, if a model can be loaded by it."""
    try:
        load_config(name)
    except ModelError:
        return None
    return name
