import copy
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from ctvlp.core.files import StrPath
from ctvlp.data.cache.store import VolumeCache
from ctvlp.data.dataset.collator import Study
from ctvlp.data.dataset.rows import Row
from ctvlp.data.manifest.columns import column_key
from ctvlp.errors import ManifestError
from ctvlp.models.base.processing_base import ScanProcessor, ScanSettings
from ctvlp.models.head import layout_id, pretrained_processor
from ctvlp.reports import has_sided_anatomy, swap_sides
from ctvlp.reports.sides import has_unread_sides
from ctvlp.volumes import CTVolumeProcessor

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

UNKNOWN_CLASS = -100
"""The `ignore_index` of torch and transformers."""


@dataclass
class ClassifierSettings(ScanSettings):
    """`labels` and `exclusive` must equal the model's. Findings are read from their columns, classes from `class`."""

    labels: list[str] = field(default_factory=list)
    exclusive: bool = False


def names_a_side(label: str) -> bool:
    """Whether a mirror image could make the label false: "Left effusion", "effusionR", "Middle lobe collapse"."""
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", label)
    return swap_sides(words) != words or has_sided_anatomy(words) or has_unread_sides(words)


class CTClassifierProcessor(ScanProcessor):
    """Turns scans, and the labels in a manifest's rows, into the classifier's inputs.

    Args:
        feature_extractor: The grid and the HU window.
        settings: The fields of `ClassifierSettings`.

    Example:
        >>> CTClassifierProcessor.from_pretrained("runs/classifier")("scan.nii.gz", return_tensors="pt")
    """

    settings_class = ClassifierSettings
    shared_with_config = ("labels", "exclusive")

    def __init__(self, feature_extractor: CTVolumeProcessor, **settings: Any) -> None:
        super().__init__(feature_extractor, **settings)
        self.settings.labels = list(self.settings.labels)
        augmentation, sided = self.augmentation, list(filter(names_a_side, self.settings.labels))
        if sided and (augmentation.flip_left_right or augmentation.reorient):
            logger.info("Scans are not mirrored or reoriented, since the label %r names a side.", sided[0])
            self.settings.augmentation.update(flip_left_right=0.0, reorient=0.0)

    @classmethod
    def from_encoder(
        cls, source: StrPath | ScanProcessor, labels: Sequence[str] | None = None, **settings: Any
    ) -> Self:
        """A processor on the grid of a pretrained model, or of its processor. By default, for its findings.

        Args:
            source: A method's processor, folder or repo id.
            labels: Findings or classes, in the order of the model's.
            settings: The fields of `ClassifierSettings`.

        Example:
            >>> processor = CTClassifierProcessor.from_encoder("runs/t3d", model.config.labels)
        """
        pretrained = pretrained_processor(source)
        return cls(copy.deepcopy(pretrained.feature_extractor), labels=labels_for(pretrained, labels), **settings)

    def load_study(self, row: Row, cache: VolumeCache, rng: np.random.Generator) -> Study:
        # Only the labels must stay true, so the report must not decide which scans are mirrored.
        return super().load_study({**row, "report": ""}, cache, rng)

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        layout = layout_id(self.settings.labels, self.settings.exclusive)
        targets = torch.tensor([self._target(study.row) for study in studies])
        return {"labels": targets, "layout_id": torch.full((len(studies),), layout)}

    def targets(self, rows: "Dataset") -> Tensor:
        """(rows, findings) of 1, 0 and -1; or (rows,) of class indices. Below 0 is unknown. No scan is read."""
        wanted = {"volume", "class", *map(column_key, self.settings.labels)}
        columns = [name for name in rows.column_names if column_key(name) in wanted]
        return torch.tensor([self._target(row) for row in rows.select_columns(columns).to_list()])

    def counts(self, rows: "Dataset") -> dict[str, tuple[int, int]]:
        """For each label, the numbers of positive and of negative rows."""
        targets, labels = self.targets(rows), self.settings.labels
        if self.settings.exclusive:
            targets = (targets[targets >= 0, None] == torch.arange(len(labels))).long()
        positives, negatives = (targets == 1).sum(0).tolist(), (targets == 0).sum(0).tolist()
        return dict(zip(labels, zip(positives, negatives, strict=True), strict=True))

    def balanced_weights(self, rows: "Dataset") -> dict[str, float]:
        """`class_weights` under which a finding's positives weigh as much as its negatives, or all classes alike.

        Args:
            rows: The training split. No scan is read.

        Returns:
            A weight for each label that has both positives and negatives.

        Example:
            >>> model.config.class_weights = processor.balanced_weights(data["train"])
        """
        usable = {name: counts for name, counts in self.counts(rows).items() if all(counts)}
        if self.settings.exclusive:
            return {name: (have + lack) / (len(usable) * have) for name, (have, lack) in usable.items()}
        return {name: lack / have for name, (have, lack) in usable.items()}

    def _target(self, row: Row) -> int | list[int]:
        labels, source = self.settings.labels, str(row["volume"])
        if self.settings.exclusive:
            if "class" not in row:
                raise ManifestError("its row has no `class` column", "Add one, with each scan's class.", source=source)
            name = "" if row["class"] is None else str(row["class"])
            if name and name not in labels:
                remedy = f"Use one of {', '.join(labels)}, or leave the cell blank."
                raise ManifestError(f"has the class {name!r}, which the classifier lacks", remedy, source=source)
            return labels.index(name) if name else UNKNOWN_CLASS
        cells = {column_key(column): value for column, value in row.items()}
        for name in labels:
            if cells.get(column_key(name), "") not in (1, 0, -1, None):
                remedy = "Add it from the reports: ctvlp label manifest.csv --out labelled.csv --finding NAME"
                raise ManifestError(f"its row has no column {name!r} of 1, 0 and -1", remedy, source=source)
        return [-1 if (value := cells[column_key(name)]) is None else int(value) for name in labels]


def labels_for(pretrained: ScanProcessor, given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(pretrained.settings.findings if given is None else given)
