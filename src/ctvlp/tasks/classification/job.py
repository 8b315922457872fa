"""Training a classifier: choosing its labels, a probe's features, and the calibration at the end."""

import logging
import shlex
from collections.abc import Sequence
from typing import Any

from datasets import Dataset, DatasetDict
from transformers import TrainingArguments, default_data_collator

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.data import finding_names
from ctvlp.data.manifest.columns import column_key
from ctvlp.data.manifest.patients import spelled_twice
from ctvlp.errors import RecipeError, did_you_mean, warn
from ctvlp.tasks.classification.calibration import calibrate
from ctvlp.tasks.classification.modeling_classifier import CTClassifierModel
from ctvlp.tasks.classification.pipeline import Classifier
from ctvlp.tasks.classification.processing_classifier import CTClassifierProcessor
from ctvlp.training.job import HeadJob
from ctvlp.training.loop.trainer import StudyTrainer

logger = logging.getLogger(__name__)


class ClassifierJob(HeadJob):
    columns = ("volume",)
    fitted_settings = ("calibration", "thresholds")

    def studies(self, manifests: Sequence[StrPath], seed: int) -> DatasetDict:
        self._refuse_unused_settings()
        self.labels: list[str] = list(self.named_labels())
        self.exclusive: bool | None = self.recipe.model.get("exclusive")
        studies = super().studies(manifests, seed)
        if self.exclusive:
            if len(self.labels) < 2:
                raise self.manifest_error(f"has only the class {self.labels[0]!r}", "Give scans of two or more.")
            for first, other in spelled_twice(self.labels):
                raise self.manifest_error(f"has the classes {first!r} and {other!r}", "Spell each class one way.")
            if "-1" in self.labels:
                warn("-1 is trained as a class. If it means unknown, leave it blank.")
        return studies

    def named_labels(self) -> Sequence[str]:
        return self.recipe.model.get("labels", ())

    def usable(self, rows: Dataset, split: str) -> Dataset:
        """The rows with a known label. This also sets `labels`, before `data.fraction` can drop a whole class."""
        if self.exclusive is None:
            has_classes = "class" in rows.column_names and any(rows["class"][:])
            self.exclusive = has_classes and not self.recipe.data.findings
            if self.exclusive and finding_names(rows):
                logger.info("Training on the `class` column. For the findings instead: --set model.exclusive=false")
        if self.exclusive:
            if "class" not in rows.column_names:
                remedy = "Add one with each scan's class, or train on findings with --set model.exclusive=false."
                raise self.manifest_error("has no `class` column", remedy)
            classes = rows["class"][:]
            known = [index for index, name in enumerate(classes) if name]
            if not self.named_labels():
                self.labels = sorted({*self.labels, *classes} - {""})
        else:
            self.labels = self._findings(rows)
            table = rows.select_columns(self.labels).to_pandas()
            known = (table.to_numpy() >= 0).any(1).nonzero()[0].tolist()
        if len(known) < len(rows):
            warn(f"{len(rows) - len(known)} rows of the {split} split have no label, and are left out.")
        return rows.select(known)

    def build(self, studies: DatasetDict) -> None:
        pretrained, pretrained_processor = self.pretrained()
        shared: dict[str, Any] = {"labels": self.labels, "exclusive": bool(self.exclusive)}
        self.processor = CTClassifierProcessor(self.grid(pretrained_processor), **self.processor_settings() | shared)
        settings = self.recipe.model | shared
        if settings.get("class_weights") == "balanced":
            settings["class_weights"] = self.processor.balanced_weights(studies["train"])
        self.model = CTClassifierModel.from_encoder(pretrained, processor=pretrained_processor, **settings)

        counts = self.processor.counts(studies["train"])
        listed = ", ".join(f"{name} ({have} of {have + lack})" for name, (have, lack) in counts.items())
        logger.info("%s: %s.", "Classes" if self.exclusive else "Findings", listed)
        if one_sided := [name for name, both in counts.items() if not all(both)]:
            warn(f"Training lacks scans with and without {', '.join(one_sided)}, so the model cannot learn them.")
        if "validation" in studies:
            self.processor.targets(studies["validation"])  # an unknown class is refused now, not after training
        else:
            threshold = "" if self.exclusive else ", with no thresholds"
            warn(f"There are no labelled validation scans, so the scores stay uncalibrated{threshold}.")

    def reads_ahead(self, split: str) -> bool:
        """A probe encodes every scan before it trains, so they are decoded in parallel first."""
        return self.model.config.freeze_vision or super().reads_ahead(split)

    def trainer(self, args: TrainingArguments, studies: DatasetDict, progress: Progress, **more: Any) -> StudyTrainer:
        if self.model.config.freeze_vision:
            logger.info("The probe encodes each scan once, without augmentation.")
            classifier = Classifier(self.model.to(args.device), self.processor)
            features = {split: classifier.features(rows, progress) for split, rows in studies.items()}
            more |= {"train_dataset": features["train"], "eval_dataset": features.get("validation")}
            more["data_collator"] = default_data_collator
        return super().trainer(args, studies, progress, **more)

    def finish(self, trainer: StudyTrainer, studies: DatasetDict) -> None:
        if "validation" not in studies:
            return
        if self.model.config.freeze_vision:
            features = trainer.eval_dataset[:]
            with self.model.evaluating():
                logits = self.model(image_embeds=features["image_embeds"].to(self.model.device)).logits
            calibrate(self.model.config, logits.cpu().numpy(), features["labels"].numpy())
        else:
            Classifier(self.model, self.processor).calibrate(studies["validation"], self.stages)

    def _refuse_unused_settings(self) -> None:
        data, model, cause = self.recipe.data, self.recipe.model, "does not apply to a classifier"
        if data.sampler != "random":
            raise RecipeError(cause, "Weight rare labels with model.class_weights.", source="data.sampler")
        if self.recipe.training.get("label_smoothing_factor"):
            raise RecipeError(cause, "Leave it out.", source="training.label_smoothing_factor")
        if data.findings and (model.get("exclusive") or model.get("labels")):
            raise RecipeError(f"{cause} with model.labels or model.exclusive", "Give only one.", source="data.findings")

    def _findings(self, rows: Dataset) -> list[str]:
        """The findings that were asked for, or else all, as the manifest spells them."""
        columns = {column_key(name): name for name in finding_names(rows)}
        asked = self.recipe.data.findings or self.named_labels() or list(columns.values())
        missing = [name for name in asked if column_key(name) not in columns]
        if missing or not asked:
            options = [part for name in missing for part in ("--finding", name)]
            command = shlex.join(["ctvlp", "label", str(self.manifests[0]), "--out", "labelled.csv", *options])
            cause = f"has no finding column named {missing[0]!r}" if missing else "has no finding columns or classes"
            remedy = (
                "Name columns of 1 and 0 in data.findings, add a `class` column, or read findings from the reports: "
                f"{command}"
            )
            close = did_you_mean(missing[0], rows.column_names, cutoff=0.8) if missing else ""
            raise self.manifest_error(cause, f"{close} {remedy}".lstrip())
        return list(dict.fromkeys(columns[column_key(name)] for name in asked))
