"""From rows of a manifest to a training batch: each row's scan is read, and its augmentation is drawn."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data.cache.filling import CacheReport, fill_cache
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.dataset.packed import DEPTH, HEIGHT, WIDTH, Change, Packed, unpack
from ctvlp.data.dataset.rows import Row, has_organ_mask, require_trainable
from ctvlp.errors import ManifestError, ModelError, VolumeError, warn
from ctvlp.reports import MAX_REPORT_LENGTH, has_sided_anatomy, parse_report, swap_sides
from ctvlp.reports.sides import has_unread_sides
from ctvlp.volumes import CTVolumeProcessor, Resampled
from ctvlp.volumes.regions import REGIONS

if TYPE_CHECKING:
    from datasets import Dataset

_MOST_STAND_INS = 100
_ENGLISH = re.compile(r"\b(?:the|and|with|without|there|left|right)\b", re.IGNORECASE)


class StudyCollator:
    """The `data_collator` for `Trainer`: reads scans through the cache, and adds all that the model's loss needs.

    Only rows of the `train` split are augmented, from torch's random state. A batch without any is drawn from a fixed
    seed, so that `eval_loss` is repeatable.

    Args:
        processor: The model's processor.
        cache_dir: Where resampled scans are kept. By default $CTVLP_CACHE, or else ~/.cache/ctvlp.
        skip_bad_scans: Leave out a scan that cannot be read or has an error among its `doubts`, and list its error in
            the batch under `skipped`.
            A batch cannot be empty, so if none of its scans can be read, one of `spare_rows` stands in.
        spare_rows: Usually the training rows. Without them, the stand-in is the last row that could be read.
        packed: Leave scans and masks `Packed`, at 16 bits and one bit a voxel. This is for `training_batches`: a
            method's model unpacks them a micro-batch at a time, and a plain `Trainer` cannot move them to a GPU.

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
        packed: bool = False,
    ) -> None:
        self.processor = processor
        self.cache = VolumeCache(processor.feature_extractor, cache_dir)
        self.skip_bad_scans, self.spare_rows, self.packed = skip_bad_scans, spare_rows, packed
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
                study = self.processor.load_study(row, self.cache, rng)
                if not self.processor.feature_extractor.keep_doubtful:
                    require_trainable(row, study.scan.doubts)
                studies.append(study)
                self._last_read[is_training(row)] = row
            except VolumeError as error:
                if not self.skip_bad_scans:
                    raise
                skipped.append(str(error))
            if studies and number >= len(rows):
                break
        else:
            raise VolumeError(f"{skipped[0]} No other scan could be read in its place; `ctvlp check` lists bad scans.")
        study_names = [str(study.row.get("study") or study.row["volume"]) for study in studies]
        patients = [str(study.row.get("patient") or name) for study, name in zip(studies, study_names, strict=True)]
        scans = Packed.join([study.packed_voxels for study in studies])
        batch = {
            "pixel_values": replace(scans, scale=self.processor.feature_extractor.scale),
            **self.processor.loss_inputs(studies, rng),
            "study_ids": torch.tensor([stable_id(name) for name in study_names]),
            "patient_ids": torch.tensor([stable_id(name) for name in patients]),
            "geometry": torch.tensor(list(map(_geometry, studies))),
            "return_loss": True,
            **({"skipped": skipped} if skipped else {}),
        }
        return batch if self.packed else unpack(batch)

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


class StudyProcessor:
    """A processor's part in building a batch. `ScanProcessor` extends it."""

    feature_extractor: CTVolumeProcessor
    settings: Any
    needs_report = False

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
        """Read a row's scan and organ masks through the cache. Only a training row is augmented."""
        report = row.get("report") or ""
        if self.needs_report and not report.strip():
            remedy = 'Drop such rows: data.filter(lambda row: row["report"].strip() != "").'
            raise ManifestError("has no report to train on", remedy, source=str(row["volume"]))
        scan, change, masks = cache.load(row), Change(), None
        if is_training(row):
            change, report = self.augmentation.draw(scan.voxels.shape, report, rng)
        if self.organs and has_organ_mask(row):
            header, bits = cache.organ_entry(row, self.organs, scan)
            masks = Packed(torch.from_numpy(bits)[None], (change,), tuple(header["shape"]))
        return Study(row, scan, Packed(torch.as_tensor(scan.voxels)[None], (change,)), masks, report, is_training(row))

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        """What the loss needs beside the scans: tensors with one row per study."""
        raise NotImplementedError


@dataclass
class Study:
    """One row, loaded. Its augmentation is drawn already, and is applied when the scan and masks are unpacked."""

    row: Row
    scan: Resampled  # as cached, before augmentation
    packed_voxels: Packed
    packed_masks: Packed | None
    report: str
    is_training: bool

    @property
    def voxels(self) -> Tensor:
        """A copy of the augmented HU, (depth, height, width)."""
        return self.packed_voxels.unpack()[0]

    @property
    def organ_masks(self) -> Tensor | None:
        """A copy of the augmented masks, booleans (organs, depth, height, width)."""
        return None if self.packed_masks is None else self.packed_masks.unpack()[0]


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a training scan that leave its report true. All are off by default.

    Args:
        flip_left_right: the chance of a mirror image. "Left" and "right" are swapped in the report. A report with
            one-sided anatomy (a middle lobe, a lingula) is never mirrored. Nor, with a warning, is one whose sides
            cannot be read: in another language, or as in "L hilum".
        reorient: the chance of a random flip head to feet and front to back, and a swap of the two in-plane axes.
            For lesion crops only: it turns a whole chest on its head.
        shift: the largest shift along each axis, as a share of its length.
        intensity_shift: the largest offset, in HU.
        sentence_dropout: the chance that each sentence is left out of the text that the encoder reads.
    """

    flip_left_right: float = 0.0
    reorient: float = 0.0
    shift: float = 0.0
    intensity_shift: float = 0.0
    sentence_dropout: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value, most = getattr(self, field.name), 1000 if field.name == "intensity_shift" else 1
            if not isinstance(value, int | float) or not 0 <= value <= most:
                raise ModelError(f"cannot be {value!r}", f"Give 0 to {most}.", source=f"augmentation.{field.name}")

    def draw(self, shape: Sequence[int], report: str, rng: np.random.Generator) -> tuple[Change, str]:
        """Choose the change to a scan of this (depth, height, width), and give the report that goes with it."""
        flips, transpose = [], False
        if rng.random() < self.flip_left_right and _sides_are_read(report) and not has_sided_anatomy(report):
            flips.append(WIDTH)
            report = swap_sides(report)
        if rng.random() < self.reorient:
            flips += [axis for axis in (DEPTH, HEIGHT) if rng.random() < 0.5]
            is_square = shape[HEIGHT] == shape[WIDTH]
            transpose = is_square and rng.random() < 0.5 and swap_sides(report) == report and _sides_are_read(report)
        shifts = tuple(round(rng.uniform(-self.shift, self.shift) * length) for length in shape)
        offset = rng.uniform(-self.intensity_shift, self.intensity_shift) if self.intensity_shift else None
        return Change(tuple(flips), transpose, shifts, offset), report


def _sides_are_read(report: str) -> bool:
    """No list holds every language's words for left and right, so a report must also be known to be English."""
    if not has_unread_sides(report) and (
        len(report.split()) < 2
        or _ENGLISH.search(report)
        or parse_report(report[:MAX_REPORT_LENGTH], organs=()).recognised
    ):
        return True
    warn(
        'Some reports may name a side in words that cannot be swapped (another language, or "L" for left), so their '
        "scans are not mirrored. Write left and right in English, or set processor.augmentation.flip_left_right=0."
    )
    return False


def _geometry(study: Study) -> list[int]:
    """What `trained_on` records: spacing, field of view, and a flag for each region, for no region and for a phantom.

    Lengths are whole micrometres, because mixed precision would round floats on their way to the model.
    """
    scan = study.scan
    seen = [name for name in scan.regions or () if not scan.shift or name in (scan.chosen_for or (name,))]
    lengths = [round(1000 * mm) for mm in (*scan.source_spacing, *scan.source_extent)]
    return [*lengths, *(name in seen for name in REGIONS), scan.regions == (), study.row.get("source") == "phantom"]


def is_training(row: Row) -> bool:
    return row.get("split", "train") == "train"


def stable_id(text: str) -> int:
    """The same int64 for the same text in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big", signed=True)
