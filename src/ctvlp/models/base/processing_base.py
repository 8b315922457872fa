"""The base of every processor: its saved settings, and its part in building a training batch."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from ctvlp.data.augmentation import Augmentation
from ctvlp.data.cache import VolumeCache
from ctvlp.data.collator import Study, is_training
from ctvlp.data.filling import CacheReport, fill_cache
from ctvlp.data.rows import Row
from ctvlp.errors import ManifestError, ModelError
from ctvlp.files import StrPath
from ctvlp.models.base.auto_map import InstalledCode, auto_map, write_shim
from ctvlp.models.base.configuration_base import FORMAT_VERSION, require_known_format
from ctvlp.progress import Progress
from ctvlp.volumes import CTVolumeProcessor, Scan


@dataclass
class ScanSettings:
    """What a processor saves beside its grid. `augmentation` holds the fields of `Augmentation`."""

    augmentation: dict[str, float] = field(default_factory=lambda: asdict(Augmentation()))


class ScanProcessor(InstalledCode, ProcessorMixin):
    """Turns scans into a model's inputs. Keyword arguments are the fields of `settings_class`."""

    settings_class: ClassVar[type[ScanSettings]] = ScanSettings
    shared_with_config: ClassVar[tuple[str, ...]] = ()
    """Settings that the model's config holds too. A recipe gives them once, under `model`."""
    needs_report = False

    feature_extractor: CTVolumeProcessor
    tokenizer: Any = SimpleNamespace(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    """Stands in where there is no text, since `Trainer` asks every processor's tokenizer for these."""

    def __init__(self, feature_extractor: CTVolumeProcessor, *parts: Any, **settings: Any) -> None:
        super().__init__(feature_extractor, *parts)
        _refuse_unknown(settings, self.settings_class)
        self.settings: Any = self.settings_class(**copy.deepcopy(settings))
        _refuse_unknown(self.settings.augmentation, Augmentation)
        self.settings.augmentation = asdict(self.augmentation)

    def __call__(self, images: Scan | Sequence[Scan], return_tensors: str | None = None, **reading: Any) -> Any:
        """`pixel_values` for scans. Other keywords say how to read them, as for `load_volume`."""
        return BatchFeature(dict(self.feature_extractor(images, return_tensors, **reading)))

    @property
    def model_input_names(self) -> list[str]:
        return ["pixel_values"]

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(**self.settings.augmentation)

    @property
    def organs(self) -> Sequence[str]:
        """The organs whose masks the collator loads."""
        return ()

    def fill_cache(self, rows: Dataset, cache: VolumeCache, **options: Any) -> CacheReport:
        """Decode whatever `load_study` will read. `options` are those of `ctvlp.data.fill_cache`."""
        return fill_cache(rows, cache, organs=self.organs, **options)

    def prepare(self, dataset: Dataset, config: Any = None, progress: Progress | None = None) -> Dataset:
        """Add the columns that the model computes once for a dataset. `config` may show that none is needed."""
        return dataset

    def load_study(self, row: Row, cache: VolumeCache, rng: np.random.Generator) -> Study:
        """One row's scan, augmented if the row is for training."""
        report = row.get("report") or ""
        if self.needs_report and not report.strip():
            remedy = 'Drop such rows: data.filter(lambda row: row["report"].strip() != "").'
            raise ManifestError("has no report to train on", remedy, source=str(row["volume"]))
        scan = cache.load(row)
        found = cache.load_organs(row, self.organs) if self.organs else None
        voxels, masks = torch.as_tensor(scan.voxels), None if found is None else torch.from_numpy(found)
        if is_training(row):
            voxels, masks, report = self.augmentation.apply(voxels, masks, report, rng)
        return Study(row, scan, voxels, masks, report, is_training(row))

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        """What the loss needs beside the scans: tensors with one row per study."""
        raise NotImplementedError

    def saved_settings(self) -> dict[str, Any]:
        return copy.copy(vars(self.settings))

    def to_dict(self) -> dict[str, Any]:
        settings = copy.deepcopy(self.saved_settings())
        shim = auto_map(AutoProcessor=type(self).__name__)
        return super().to_dict() | {"settings": settings, "format_version": FORMAT_VERSION, "auto_map": shim}

    def to_json_file(self, json_file_path: StrPath) -> None:
        super().to_json_file(json_file_path)
        write_shim(json_file_path)

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Keywords of `from_pretrained` that name a setting replace the saved one."""
        require_known_format(processor_dict.get("format_version", FORMAT_VERSION), "processor_config.json")
        given = {item.name: kwargs.pop(item.name) for item in fields(cls.settings_class) if item.name in kwargs}
        parts = [processor_dict[name] for name in cls.get_attributes()]
        processor = cls(*parts, **processor_dict.get("settings", {}) | given)
        return (processor, kwargs) if kwargs.pop("return_unused_kwargs", False) else processor


def _refuse_unknown(settings: dict[str, Any], owner: type) -> None:
    known = [item.name for item in fields(owner)]
    if unknown := [name for name in settings if name not in known]:
        raise ModelError(f"the processor has no setting {unknown[0]!r}", f"It has {', '.join(known)}.")
