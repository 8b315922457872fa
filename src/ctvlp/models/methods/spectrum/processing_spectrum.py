import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase

from ctvlp.core.progress import Progress
from ctvlp.data.dataset.collator import Study
from ctvlp.data.dataset.packed import stack_organ_masks
from ctvlp.data.dataset.rows import Row
from ctvlp.data.manifest.columns import READING_COLUMNS, column_key
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.processing_contrastive import ContrastiveProcessor, ProcessorSettings, paired_with_masks
from ctvlp.models.methods.spectrum.configuration_spectrum import (
    ORGANS,
    SpectrumConfig,
    default_organs,
    layout_id,
    map_to_organs,
)
from ctvlp.reports import Finding, Report
from ctvlp.reports.burden import PLAIN_BURDEN
from ctvlp.volumes import CTVolumeProcessor, organ_masks

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

LABEL_ONLY_CONFIDENCE = 0.5
"""The confidence in a positive label that the report's words do not back: too low for a relation by default."""


@dataclass
class SpectrumSettings(ProcessorSettings):
    """`organs` and `finding_organs` must equal the model's. Where None, they follow from the findings."""

    organs: list[str] | None = field(default_factory=lambda: list(ORGANS))
    finding_organs: dict[str, str] | None = None


def score_burden(label: object, finding: Finding) -> tuple[float, float]:
    """A finding's burden and the confidence in it. A label of 1 or 0 decides whether it is there at all."""
    if label == 0:
        return 0.0, 0.0
    if label == 1 and not finding.present:
        return PLAIN_BURDEN, LABEL_ONLY_CONFIDENCE
    return (finding.burden, finding.confidence) if finding.present else (0.0, 0.0)


class SpectrumProcessor(ContrastiveProcessor):
    """Turns scans, organ masks and text into Spectrum's inputs. It splits reports by organ and scores their burden.

    Args:
        feature_extractor: The grid and the HU window.
        tokenizer: The text encoder's.
        settings: The fields of `SpectrumSettings`.

    Example:
        >>> processor = SpectrumProcessor(CTVolumeProcessor(), tokenizer, findings=["Emphysema"])
        >>> processor("scan.nii.gz", "No emphysema.", return_tensors="pt")
    """

    settings_class = SpectrumSettings
    shared_with_config = ("organs", "finding_organs")
    recipe_defaults: ClassVar = {"organs": None}
    derived_from_findings = ("finding_organs",)

    def __init__(
        self, feature_extractor: CTVolumeProcessor, tokenizer: PreTrainedTokenizerBase, **settings: Any
    ) -> None:
        super().__init__(feature_extractor, tokenizer, **settings)
        if self.settings.organs is None:
            mapped = (self.settings.finding_organs or {}).values()
            self.settings.organs = default_organs(
                mapped or map(self.settings.vocabulary.organ_of, self.settings.findings)
            )
        if self.settings.finding_organs is None:
            self.settings.finding_organs = map_to_organs(self.settings.findings, self.organs, self.settings.vocabulary)

    def __call__(self, images: Any = None, *args: Any, masks: Any = None, **kwargs: Any) -> BatchFeature:
        """As `ContrastiveProcessor`, with organ masks.

        Args:
            masks: One label map or TotalSegmentator folder for each scan.

        Returns:
            With `masks`, also `organ_masks`: booleans (scans, organs, depth, height, width).

        Example:
            >>> processor(images="scan.nii.gz", masks="organs/", return_tensors="pt")
        """
        if masks is None:
            return super().__call__(images, *args, **kwargs)
        scans, masks = paired_with_masks(images, masks)
        reading = {name: kwargs.pop(name) for name in READING_COLUMNS if name in kwargs}
        grids = [self.feature_extractor.resample(scan, **reading) for scan in scans]
        inputs = super().__call__(grids, *args, **kwargs)
        placed = np.stack([organ_masks(mask, self.organs, grid) for mask, grid in zip(masks, grids, strict=True)])
        inputs["organ_masks"] = torch.from_numpy(placed) if torch.is_tensor(inputs["pixel_values"]) else placed
        return inputs

    @property
    def organs(self) -> Sequence[str]:
        return self.settings.organs

    def parse(self, report: str) -> Report:
        return self._parse_for(report, list(dict.fromkeys([*self.settings.findings, *self.settings.finding_organs])))

    def burdens(self, row: Row, report: str | None = None) -> dict[str, tuple[float, float]]:
        """For each organ-mapped finding, in sorted order: its burden, and the confidence in that."""
        parsed = self.parse(row["report"] if report is None else report).findings
        labels = {column_key(column): value for column, value in row.items()}
        names = sorted(self.settings.finding_organs)
        return {name: score_burden(labels.get(column_key(name)), parsed[name]) for name in names}

    def positive_findings(self, row: Row) -> list[str]:
        return [name for name, (burden, _) in self.burdens(row).items() if burden > 0]

    def prepare(
        self, dataset: "Dataset", config: ContrastiveConfig | None = None, progress: Progress | None = None
    ) -> "Dataset":
        masked = sum(map(bool, dataset["organ_mask"][:])) if "organ_mask" in dataset.column_names else 0
        if masked < len(dataset):
            message = "%s: %d of %d studies have no organ mask, and count at the whole-study scope only."
            logger.info(message, dataset.split or "Data", len(dataset) - masked, len(dataset))
        return super().prepare(dataset, config, progress)

    def unused_inputs(self, config: SpectrumConfig) -> list[str]:
        organs = [] if config.organ_terms else ["organ_masks", "snippet_ids", "snippet_mask"]
        return organs if config.burden_scopes else [*organs, "burden_scores"]

    def loss_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        inputs = {"layout_id": torch.full((len(studies),), layout_id(self.organs, self.settings.finding_organs))}
        if "organ_masks" not in self.settings.unused_inputs:
            inputs |= self._organ_inputs(studies, rng)
        if "burden_scores" not in self.settings.unused_inputs:
            scores = torch.tensor([list(self.burdens(study.row, study.report).values()) for study in studies])
            inputs["burden_scores"] = scores.view(len(studies), len(self.settings.finding_organs), 2)
        return super().loss_inputs(studies, rng) | inputs

    def _organ_inputs(self, studies: Sequence[Study], rng: np.random.Generator) -> dict[str, Tensor]:
        # A report that the parser cannot read has no snippets, so its organs have nothing to be aligned with.
        masked = [study if study.packed_masks and self._parse_text(study).recognised else None for study in studies]
        masks = [study.packed_masks if study else None for study in masked]
        snippets = [self._snippet(study, organ, rng) if study else "" for study in masked for organ in self.organs]
        snippet_ids, snippet_mask = self.encode_per_study(snippets, len(studies))
        return {
            "organ_masks": stack_organ_masks(masks, len(self.organs)),
            "snippet_ids": snippet_ids,
            "snippet_mask": snippet_mask,
        }

    def _parse_text(self, study: Study) -> Report:
        return self.parse(self.report_text(study.report))

    def _snippet(self, study: Study, organ: str, rng: np.random.Generator) -> str:
        text = self._parse_text(study).organs[organ] or f"No abnormality of the {organ} is described."
        return self.chunker.sample(text, 0.0, rng) if study.is_training else text
