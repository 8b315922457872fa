"""What the pipelines share: which inputs they take, and how they batch them."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset as TorchDataset
from transformers import Pipeline, PreTrainedModel

from ctvlp.core.files import StrPath
from ctvlp.core.threads import read_ahead
from ctvlp.data import VolumeCache, scan_of
from ctvlp.data.dataset.rows import Row
from ctvlp.data.manifest.columns import READING_COLUMNS
from ctvlp.errors import InputError, ModelError, did_you_mean, warn
from ctvlp.inference import Embedder, load_config, load_processor
from ctvlp.inference.scans import read_row, warn_if_strange
from ctvlp.models import ContrastiveModel
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.models.loading import require_kind
from ctvlp.volumes import Resampled
from ctvlp.volumes.io.reading import is_torchio_image

_PARTS = ("tokenizer", "feature_extractor", "image_processor", "video_processor")


class _UnlessBareModel:
    """A `_load_processor` that lets every failure through but that of a model object, which names no processor.

    transformers reads the flag again while it handles a failure. With True, a model object could not be served; with
    None, a misspelt `processor=` would give way to the model's own without a word.
    """

    def __bool__(self) -> bool:
        return type(sys.exception()) not in (Exception, TypeError)


class ScanPipeline(Pipeline):
    """Takes one scan, or a list, a dataset, a column or a generator of them. A manifest's row counts as its scan.

    `batch_size` scans go through the model together, while `num_workers` threads read ahead. The keywords of
    `load_volume` say how to read them.

    Args:
        model: An instance of `model_class`.
        processor: Its processor, or that one's folder. By default it is loaded from the model's.

    Example:
        >>> pipeline("ct-zero-shot", model="runs/t3d")(["a.nii.gz", "b.nii.gz"], batch_size=2)
    """

    model_class: type[ScanModel] = ContrastiveModel
    options: tuple[str, ...] = ()
    """The keywords of `_forward`."""
    default_batch_size: int | None = None
    """For a command that writes a table. If None, it follows from the size of the grid."""

    _load_processor: Any = _UnlessBareModel()
    _load_tokenizer = _load_feature_extractor = _load_image_processor = _load_video_processor = False

    def __init__(self, model: PreTrainedModel, processor: Any = None, **kwargs: Any) -> None:
        require_kind(model.config, self.model_class)
        if processor is None and not model.name_or_path:
            raise ModelError("a model that was never saved has no processor to load", "Pass processor=... as well.")
        if processor is None or isinstance(processor, str | os.PathLike):
            processor = load_processor(processor or model.name_or_path)
        if not isinstance(processor, ScanProcessor):
            raise ModelError(f"a {type(processor).__name__} is no ctvlp processor", "Pass the model's own processor.")
        for name in _PARTS:
            if (part := kwargs.pop(name, None)) is not None and part is not getattr(processor, name, None):
                warn(f"{name}= is not used. Put it into a processor, and pass that as processor=.")
        kwargs.pop("local_files_only", None)
        super().__init__(model, processor=processor, **kwargs)

    def __call__(
        self, inputs: Any, *, batch_size: int | None = None, num_workers: int | None = None, **kwargs: Any
    ) -> Any:
        from datasets import Column, Dataset, IterableDataset  # slow to import, and this module is loaded at start-up

        defaults = self._preprocess_params, self._forward_params, self._postprocess_params
        reading, forward, _ = (
            old | new for old, new in zip(defaults, self._sanitize_parameters(**kwargs), strict=True)
        )
        is_stream = isinstance(inputs, Iterator | IterableDataset)
        is_many = is_stream or isinstance(inputs, list | tuple | Dataset | Column | TorchDataset)
        workers = self._num_workers if num_workers is None else num_workers
        size = self._batch_size if batch_size is None else batch_size
        for name, count in (("batch_size", size), ("num_workers", workers)):
            if count is not None and not (isinstance(count, Integral) and int(count) >= 0):
                raise InputError(f"cannot be {count!r}", "Give a whole number that is not negative.", source=name)
        items = read_ahead(partial(self.preprocess, **reading), inputs if is_many else [inputs], workers or 0)
        results = self._in_batches(items, size or 1, forward)
        return results if is_stream else list(results) if is_many else next(results)

    @property
    def embedder(self) -> Embedder:
        return Embedder(self.model, self.processor)

    def preprocess(self, item: Any, **reading: Any) -> Resampled | str:
        item = as_scan(item)
        scan = self.processor.feature_extractor.resample(item, **reading)
        warn_if_strange(self.model, scan, item)
        return scan

    def row_reader(self) -> Callable[[Row], Resampled]:
        """`preprocess` for a manifest's row in another process: it pickles without the model, and does not judge."""
        return partial(read_row, VolumeCache(self.processor.feature_extractor))

    @property
    def forward_options(self) -> dict[str, Any]:
        """The `options` that the pipeline was built with."""
        return self._forward_params

    def run_resampled(self, scans: Sequence[Resampled]) -> list[Any]:
        """The results for one batch from `row_reader`."""
        return list(self._in_batches(iter(scans), len(scans), self.forward_options))

    def labels(self, given: Sequence[str] | None = None) -> list[str]:
        """For a pipeline that scores labels: those that its results hold, if `candidate_labels` is `given`."""
        return list(
            dict.fromkeys(given or getattr(self.model.config, "labels", None) or self.processor.settings.findings)
        )

    def postprocess(self, model_outputs: Any) -> Any:
        return model_outputs

    def save_pretrained(self, save_directory: StrPath, **kwargs: Any) -> None:
        """Save the model and its processor. The stock method would make every later load ask for remote code."""
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        reading = {name: kwargs.pop(name) for name in READING_COLUMNS if name in kwargs}
        if unknown := [name for name in kwargs if name not in self.options]:
            known = [*self.options, "batch_size", "num_workers", *READING_COLUMNS]
            remedy = did_you_mean(unknown[0], known) or f"It takes {', '.join(known)}."
            raise InputError(f"{self.task or 'this pipeline'} has no option {unknown[0]!r}", remedy)
        return reading, kwargs, {}

    def _in_batches(self, items: Iterator[Any], size: int, options: dict[str, Any]) -> Iterator[Any]:
        while batch := list(islice(items, size)):
            with self.device_placement():
                results = self._forward(batch, **options)
            yield from results


def as_scan(item: Any) -> Any:
    """A manifest's row stands for its scan."""
    if not isinstance(item, Mapping) or is_torchio_image(item):
        return item
    if "volume" not in item:
        raise InputError(f"an input with the keys {list(item)} is no scan", "Give a scan, or a row with `volume`.")
    return scan_of(item)


def best_first(labels: Sequence[str], columns: Mapping[str, Tensor]) -> list[list[dict[str, Any]]]:
    """For each scan, every label with its value in each (scans, labels) column, by falling `score`."""
    return [
        [
            {"label": labels[index], **{name: values[row, index].item() for name, values in columns.items()}}
            for index in order
        ]
        for row, order in enumerate(columns["score"].argsort(dim=1, descending=True, stable=True).tolist())
    ]


def if_found(name: str) -> str | None:
    """`name`, if a model can be loaded by it."""
    try:
        load_config(name)
    except ModelError:
        return None
    return name
