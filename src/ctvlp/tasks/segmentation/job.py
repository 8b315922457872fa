"""Training a segmenter."""

import logging
import shlex
from dataclasses import replace

from datasets import Dataset, DatasetDict

from ctvlp.core.distributed import main_first, rank_and_world
from ctvlp.data.cache.workers import file_rows
from ctvlp.data.manifest.segmentation_labels import (
    HOW_TO_NAME,
    checked_labels,
    common_labels,
    has_segmentation,
    labels_in,
    mirror_images,
    placeholder,
)
from ctvlp.errors import warn
from ctvlp.tasks.segmentation.cache import FullFovCache
from ctvlp.tasks.segmentation.configuration_segmenter import CTSegmenterConfig
from ctvlp.tasks.segmentation.modeling_segmenter import CTSegmenterModel
from ctvlp.tasks.segmentation.processing_segmenter import CTSegmenterProcessor
from ctvlp.training.job import HeadJob
from ctvlp.training.loop.resources import fill_process_share
from ctvlp.training.recipes import Recipe
from ctvlp.volumes import CTVolumeProcessor

logger = logging.getLogger(__name__)


class SegmenterJob(HeadJob):
    """Reads every scan and mask before it builds the model, since the classes may be known only from the masks."""

    columns = ("volume",)  # `usable` asks for the masks, with the command to run

    def usable(self, rows: Dataset, split: str) -> Dataset:
        kept = [index for index, row in enumerate(file_rows(rows)) if has_segmentation(row)]
        if not kept and split == "train":
            data = " ".join(f"--data {shlex.quote(str(manifest))}" for manifest in self.manifests)
            remedy = (
                "Put the path of each scan's label map in a column of that name (`ctvlp import decathlon ROOT --out "
                f"manifest.csv` writes one), then run: ctvlp train segmenter --from {shlex.quote(str(self.start))} "
                f"{data} --out DIR"
            )
            raise self.manifest_error("no training row has a `segmentation`", remedy)
        if len(kept) < len(rows):
            warn(f"{len(rows) - len(kept)} rows of the {split} split have no segmentation, and are left out.")
        return rows.select(kept)

    def build(self, studies: DatasetDict) -> None:
        model, processor = self.pretrained()
        grid, settings = self.grid(processor), self.processor_settings()
        CTSegmenterProcessor(grid, **settings), CTSegmenterConfig(**self.recipe.model)  # refuse a bad setting early
        named = self._named_labels(studies)
        for rows in studies.values():
            fill_process_share(rows, FullFovCache(grid).fill)
        labels = self._labels(named, main_first(lambda: self._read(studies, grid)))
        self.processor = CTSegmenterProcessor(grid, **settings, labels=labels)
        self.model = CTSegmenterModel.from_encoder(model, **self.recipe.model | {"labels": labels})
        logger.info("Segmenting %s.", ", ".join(f"{name} ({label})" for label, name in labels.items()))
        if self.processor.settings.patches["flip"] and mirror_images(labels) is None:
            logger.info("No patch is mirrored, since the labels' names do not pair every left with a right.")

    def prepare(self, studies: DatasetDict) -> DatasetDict:
        return self.readable

    checked = prepare

    def cache_bytes(self, studies: DatasetDict) -> int:
        """`build` has filled the cache already."""
        return 0

    def as_trained(self) -> Recipe:
        return replace(self.recipe, model=self.recipe.model | {"labels": dict(self.model.config.labels)})

    def _read(self, studies: DatasetDict, grid: CTVolumeProcessor) -> set[int]:
        """Fill the cache, keep the rows that can be read, and give the ids in the training masks."""
        self.readable, found = DatasetDict(), {}
        for split, rows in studies.items():
            with self.stages(f"Reading {split} scans") as progress:
                report = FullFovCache(grid).fill(rows, progress=progress, verify=rank_and_world()[1] == 1)
            self.readable[split], found[split] = self.without(rows, report.failures), report.label_ids
        return found["train"]

    def _named_labels(self, studies: DatasetDict) -> dict[int, str]:
        """The recipe's labels, or else the manifests'. Manifests that disagree are refused either way."""
        examples = {row.get("segmentation_labels"): row for rows in studies.values() for row in file_rows(rows)}
        namings = [labels_in(row) for row in examples.values()]
        named = common_labels(namings)
        labels = checked_labels(self.recipe.model.get("labels", named))
        if partial := [name for label, name in labels.items() if any(n and label not in n for n in namings)]:
            warn(f"Not every manifest names {', '.join(partial)}. Where a mask leaves one out, it is background.")
        return labels

    def _labels(self, named: dict[int, str], found: set[int]) -> dict[int, str]:
        if not found:
            remedy = "Check the masks with `ctvlp check`. If the structures are tiny, set a finer processor.spacing."
            raise self.manifest_error("every training mask is empty at the model's spacing", remedy)
        if not named:
            logger.info("The masks' ids have no names. %s", HOW_TO_NAME)
            return {label: placeholder(label) for label in sorted(found)}
        if not found & named.keys():
            cause = f"the training masks hold the ids {sorted(found)}, and the labels are {named}"
            raise self.manifest_error(cause, "Correct segmentation_labels, or model.labels.")
        if absent := [name for label, name in named.items() if label not in found]:
            warn(f"No training mask holds {', '.join(absent)}, so the model cannot learn to find it.")
        if (unnamed := sorted(found - named.keys())) and "labels" not in self.recipe.model:
            warn(f"The masks also hold the ids {unnamed}, which have no name and count as background. {HOW_TO_NAME}")
        return named
