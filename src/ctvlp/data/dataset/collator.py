"""From rows of a manifest to a training batch."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ctvlp.core.files import StrPath
from ctvlp.data.cache.filling import CacheReport
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import ManifestError, VolumeError
from ctvlp.volumes import CTVolumeProcessor, Resampled

_MOST_STAND_INS = 100


@dataclass
class Study:
    """One row, loaded and augmented."""

    row: Row
    scan: Resampled  # as cached, before augmentation
    voxels: Tensor  # HU, (depth, height, width)
    organ_masks: Tensor | None  # bool, (organs, depth, height, width)
    report: str
    is_training: bool


class StudyProcessor(Protocol):
    """What the collator needs of a method's processor."""

    feature_extractor: CTVolumeProcessor
    needs_report: bool

    def fill_cache(self, rows: Dataset, cache: VolumeCache, **options: Any) -> CacheReport: ...

    def prepare(self, dataset: Dataset) -> Dataset: ...

    def load_study(self, row: Row, cache: VolumeCache, rng: np.random.Generator) -> Study: ...

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]: ...


def stable_id(text: str) -> int:
    """The same int64 for the same text in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big", signed=True)


class StudyCollator:
    """The `data_collator` for `Trainer`: reads scans through the cache, and adds all that the model's loss needs.

    Only rows of the `train` split are augmented, from torch's random state. A batch without any is drawn from a fixed
    seed, so that `eval_loss` is repeatable.

    Args:
        processor: The model's processor.
        cache_dir: Where resampled scans are kept. By default $CTVLP_CACHE, or else ~/.cache/ctvlp.
        skip_bad_scans: Leave out a scan that cannot be read, and list its error in the batch under `skipped`.
            A batch cannot be empty, so if none of its scans can be read, one of `spare_rows` stands in.
        spare_rows: Usually the training rows. Without them, the stand-in is the last row that could be read.

    Example:
        >>> args = TrainingArguments("out", remove_unused_columns=False)
        >>> Trainer(model, args, StudyCollator(processor), data["train"]).train()
    """

    def __init__(
        self,
        processor: StudyProcessor,
        cache_dir: StrPath | None = None,
        *,
        skip_bad_scans: bool = False,
        spare_rows: Dataset | Sequence[Row] = (),
    ) -> None:
        self.processor = processor
        self.cache = VolumeCache(processor.feature_extractor, cache_dir)
        self.skip_bad_scans, self.spare_rows = skip_bad_scans, spare_rows
        self._last_read: dict[bool, Row] = {}  # kept apart, so that training never takes a validation row
        # While this is set, a batch depends only on it and on its rows, so a resumed run draws what a whole one would.
        self.epoch_seed: tuple[int, int] | None = None

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        """`pixel_values` (rows, channels, depth, height, width), and the loss's inputs, with a row for each study."""
        if not all("volume" in row and ("report" in row or not self.processor.needs_report) for row in rows):
            raise ManifestError(
                "the rows reached the collator without their `volume` and `report` columns",
                "Set remove_unused_columns=False in TrainingArguments, and load the data with ctvlp.load_studies.",
            )
        rng = np.random.default_rng(self._seed_for(rows))
        studies: list[Study] = []
        skipped: list[str] = []
        for number, row in enumerate(chain(rows, self._stand_ins(is_training(rows[0]), rng)), 1):
            try:
                studies.append(self.processor.load_study(row, self.cache, rng))
                self._last_read[is_training(row)] = row
            except VolumeError as error:
                if not self.skip_bad_scans:
                    raise
                skipped.append(str(error))
            if studies and number >= len(rows):
                break
        else:
            raise VolumeError(f"{skipped[0]} No other scan could be read in its place; `ctvlp check` lists bad scans.")
        geometry = [(study.scan.source_spacing, study.scan.source_extent) for study in studies]
        study_names = [str(study.row.get("study") or study.row["volume"]) for study in studies]
        patients = [str(study.row.get("patient") or name) for study, name in zip(studies, study_names, strict=True)]
        return {
            "pixel_values": self.processor.feature_extractor.scale(torch.stack([s.voxels for s in studies])[:, None]),
            **self.processor.loss_inputs(studies, rng),
            "study_ids": torch.tensor([stable_id(name) for name in study_names]),
            "patient_ids": torch.tensor([stable_id(name) for name in patients]),
            # Whole micrometres, because mixed precision would round floats on their way to the model.
            "geometry": (1000 * torch.tensor(geometry, dtype=torch.float64)).round().long(),
            "is_phantom": torch.tensor([study.row.get("source") == "phantom" for study in studies]),
            "return_loss": True,
            **({"skipped": skipped} if skipped else {}),
        }

    def _stand_ins(self, training: bool, rng: np.random.Generator) -> Iterator[Row]:
        count = len(self.spare_rows)
        spares = (self.spare_rows[int(index)] for index in rng.choice(count, min(count, _MOST_STAND_INS), False))
        yield from (row for row in spares if is_training(row) == training)
        if training in self._last_read:
            yield self._last_read[training]

    def _seed_for(self, rows: Sequence[Row]) -> int:
        if not any(map(is_training, rows)):
            return 0
        if self.epoch_seed is None:
            return int(torch.randint(2**62, ()))
        return abs(stable_id(repr([self.epoch_seed, *(row.get("study") for row in rows)])))


def is_training(row: Row) -> bool:
    return row.get("split", "train") == "train"
