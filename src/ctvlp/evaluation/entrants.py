"""What may enter an evaluation: a model's folder, a loaded model, a table, or an `Encoder` of the user's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from torch import Tensor

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages
from ctvlp.data.dataset.rows import Row, organs_of, scan_of
from ctvlp.data.tables.io import TABLE_SUFFIXES
from ctvlp.errors import InputError, ManifestError, ModelError
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.evaluator import PUBLISHED_PROMPTS, Evaluator, training_vectors
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.seen_patients import Record, lineage_of, read_record
from ctvlp.inference import load_config, load_model, load_processor
from ctvlp.inference.embedding import TEXT_BATCH_SIZE
from ctvlp.inference.engine import Engine, Result, as_sentences, select_rows
from ctvlp.inference.identity import model_digest, model_identity
from ctvlp.inference.journal import Journal, digest
from ctvlp.inference.placement import load_on_device
from ctvlp.inference.task import task_of
from ctvlp.inference.zero_shot import Prompts, prompt_pairs
from ctvlp.models.base.configuration_base import ScanConfig
from ctvlp.models.contrastive.layers import unit
from ctvlp.models.losses.phrasings import fill
from ctvlp.volumes import Resampled, Volume
from ctvlp.volumes.io.reading import read_volume
from ctvlp.volumes.spatial.grid import Geometry

Models = StrPath | Sequence[Any] | Mapping[str, Any] | Any
Tables = list[tuple[str, StrPath | pd.DataFrame]]
"""Each table of scores or embeddings, after the name that it was given, if any."""
DEFAULT_SCALE = 1 / 0.07


@dataclass
class ModelEntrant:
    """A ctvlp model. One that is not `loaded` is read from `folder` when it is needed, and so one at a time."""

    name: str
    folder: Any
    loaded: Any
    processor: Any

    def __post_init__(self) -> None:
        self.config = load_config(self.folder) if self.loaded is None else self.loaded.config
        if self.processor is None and not self.folder:
            raise ModelError("was not loaded from a folder", "Give it as (model, processor).", source=self.name)
        self.processor = self.processor or load_processor(self.folder)
        self.evaluator = task_of(self.config).load("evaluator")
        labels = getattr(self.config, "labels", None)
        self.findings = labels if isinstance(labels, list) else list(getattr(self.processor.settings, "findings", ()))
        self.record = read_record(self.folder) if self.folder else None

    def require_truth(self, cohort: Cohort) -> None:
        """Refuse a cohort that lacks what this system is measured against, before any scan is read."""
        source = self.folder or self.name
        if missing := self.evaluator.missing_truth(self.config, cohort, source):
            cause = f"the split {cohort.split!r} has {missing[0]} to measure {source} against"
            raise ManifestError(cause, missing[1], source=cohort.source)

    def rows_read(self, cohort: Cohort) -> Sequence[int]:
        """The rows of `cohort.with_validation` whose scans it needs."""
        return self.evaluator.rows_read(cohort)

    def judge(self, rows: Dataset, options: Options, stages: Stages, unfinished: Path | None) -> list[Result]:
        """Whether each row can be read, and is fit for the model."""
        model, processor = load_model(self.folder) if self.loaded is None else self.loaded, self.processor
        journal = Journal(unfinished, model_digest(model, processor), "screening") if unfinished else None
        read = self.evaluator.reader(processor)
        engine = Engine(model, processor, read, lambda scans: [None] * len(scans), options.force, 1, journal=journal)
        with stages("Reading scans") as progress:
            return engine.gather(rows, progress)

    def predict(self, cohort: Cohort, device: Any, stages: Stages, unfinished: Path | None) -> Predictions:
        """Run the model on the cohort."""
        model = load_on_device(self.folder, device, cohort.options.dtype) if self.loaded is None else self.loaded
        predictions = Predictions(self.name, model.config.recipe or "zero-shot", self.processor.feature_extractor)
        if self.loaded is None:
            predictions.lineage = lineage_of(self.folder)
        else:
            predictions.notes.append(f"{self.name} was in memory, so training since it was saved goes unnoticed.")
        if cohort.options.dtype is None:  # `publish` checks that the figures belong to its model
            predictions.facts["weights"] = model_identity(model, self.processor)["weights"]
        self.evaluator(predictions, model, self.processor, cohort, cohort.options, stages, unfinished).predict()
        return predictions


class Encoder(Protocol):
    """Any object with these two methods can enter `evaluate` and `benchmark`. It need not inherit from this.

    A finding's log-odds are the cosine with its "present" sentence less that with its "absent" one, times the object's
    `scale`, or else 1 / 0.07. Without `encode_texts`, the scans' vectors are measured by readouts alone.

    Example:
        >>> class Histogram:
        ...     def encode_scans(self, scans):
        ...         return [np.histogram(scan.array, 32, (-1000, 1000))[0] for scan in scans]
    """

    def encode_scans(self, scans: list[Volume]) -> Any:
        """(scans, dim). Each `array` is HU, not resampled, with axes towards the left, the back and the head."""

    def encode_texts(self, texts: list[str]) -> Any:
        """(texts, dim), in the same space."""


class _Unresampled:
    """Stands in for a `VolumeCache`, with each scan on the grid that it is stored on."""

    def load(self, row: Row) -> Resampled:
        scan = read_volume(scan_of(row))
        frame = Geometry.of(scan.array.shape, scan.affine)
        voxels = torch.from_numpy(frame.turn(scan.array).T.copy())
        spacing, extent = tuple(frame.spacing[::-1]), tuple(frame.box[::-1])
        origin: dict[str, Any] = {name: getattr(scan, name) for name in ("frame_of_reference", "patient", "doubts")}
        return Resampled(voxels, frame.affine, spacing, extent, **origin)

    def load_organs(self, row: Row, organs: Sequence[str]) -> np.ndarray:
        return organs_of(row, organs, self.load(row))


class EncoderEntrant:
    """An `Encoder`, with the methods of `ModelEntrant`. Scans are encoded as they are judged, and so are read once."""

    findings: Sequence[str] = ()
    record: Record | None = None

    def __init__(self, name: str, encoder: Any) -> None:
        self.name, self.encoder, self.has_texts = name, encoder, hasattr(encoder, "encode_texts")
        self._results: dict[str, Result] = {}
        self._texts: dict[str, Tensor] = {}
        self._sizes: set[int] = set()

    def require_truth(self, cohort: Cohort) -> None:
        if not self.has_texts:
            cohort.require_training(self.name)
        elif not (cohort.labels or cohort.classes or cohort.reports):
            remedy = "Add a `report` column, or columns of 1 and 0 named after findings."
            raise ManifestError(f"has nothing to measure {self.name} against", remedy, source=cohort.source)

    def rows_read(self, cohort: Cohort) -> Sequence[int]:
        return range(len(cohort.with_validation))

    def judge(self, rows: Dataset, options: Options, stages: Stages, unfinished: Path | None = None) -> list[Result]:
        def read(row: Row) -> list[Resampled]:  # the engine would judge a bare scan by a ctvlp model's record
            return [_Unresampled().load(row)]

        def run(batch: list[list[Resampled]]) -> list[Result]:
            scans = [scan for (scan,) in batch]
            results = [Result(vector) for vector in self._embed_scans(scans)]
            for result, scan in zip(results, scans, strict=True):
                result.notes = [doubt.message for doubt in scan.doubts]
                result.is_unfit = any(doubt.severity == "error" for doubt in scan.doubts)
                result.error = as_sentences(result.notes) if result.is_unfit and not options.force else ""
            return results

        no_model: Any = None
        engine = Engine(no_model, no_model, read, run, batch_size=options.batch_size or 1, threads=2)
        with stages("Encoding scans") as progress:
            results = [outer.value or outer for outer in engine.gather(rows, progress)]
        self._results.update(zip(_keys(rows), results, strict=True))
        return results

    def predict(self, cohort: Cohort, device: Any, stages: Stages, unfinished: Path | None) -> Predictions:
        predictions = Predictions(self.name, "zero-shot" if self.has_texts else "embeddings")
        options = replace(cohort.options, batch_size=cohort.options.batch_size or 1)
        embeds = torch.stack([self._results[key].value for key in _keys(cohort.with_validation)])
        predictions.add_vectors(embeds.numpy(), cohort)
        if options.readouts or not self.has_texts:
            results = self.judge(cohort.require_training(self.name), options, stages)
            predictions.training_vectors = training_vectors(results, embeds.shape[1])
        if self.has_texts:
            evaluator = Evaluator(predictions, self.encoder, None, cohort, options, stages, cache=_Unresampled())
            evaluator.add_zero_shot(embeds, self._embed_scans, self._logits)
            predictions.texts = self._embed_texts(cohort.reports).numpy() if cohort.reports else None
        return predictions

    def _logits(self, image_embeds: Tensor, labels: Sequence[str], prompts: Prompts | None) -> Tensor:
        pairs = prompt_pairs(prompts or PUBLISHED_PROMPTS)
        sentences = [fill(template, label) for pair in pairs for template in pair for label in labels]
        present, absent = self._embed_texts(sentences).double().view(len(pairs), 2, len(labels), -1).mean(0)
        return float(getattr(self.encoder, "scale", DEFAULT_SCALE)) * image_embeds.double() @ (present - absent).T

    def _embed_scans(self, scans: Sequence[Resampled]) -> Tensor:
        # Copies, since erasure uses a scan again, and the method may change it.
        volumes = [Volume(scan.voxels.clone().numpy().T, scan.affine, trusted=True) for scan in scans]
        return self._call("encode_scans", volumes)

    def _embed_texts(self, texts: Sequence[str]) -> Tensor:
        new = [text for text in dict.fromkeys(texts) if text not in self._texts]
        for start in range(0, len(new), TEXT_BATCH_SIZE):
            batch = new[start : start + TEXT_BATCH_SIZE]
            self._texts.update(zip(batch, self._call("encode_texts", batch), strict=True))
        return torch.stack([self._texts[text] for text in texts])

    def _call(self, method: str, inputs: list[Any]) -> Tensor:
        with torch.no_grad():
            given = getattr(self.encoder, method)(inputs)
        rows = [torch.as_tensor(row).detach().cpu().float() for row in given]
        if len(rows) != len(inputs) or not all(row.ndim == 1 and row.isfinite().all() for row in rows):
            cause = f"{method} did not give a vector of finite numbers for each of {len(inputs)} inputs"
            raise ModelError(cause, "Return an array of shape (inputs, dim).", source=self.name)
        self._sizes.update(map(len, rows))
        if len(self._sizes) > 1:
            cause = f"gave vectors of {min(self._sizes)} and of {max(self._sizes)} numbers"
            raise ModelError(cause, "Give scans and texts vectors of one size.", source=self.name)
        return unit(torch.stack(rows))


Entrant = ModelEntrant | EncoderEntrant


def entrants_of(models: Any, options: Options) -> tuple[list[Entrant], Tables]:
    """Sort what `evaluate` was given into systems to run, and tables to read."""
    if isinstance(models, Mapping):
        named = [(str(name), one) for name, one in models.items()]
    else:
        is_many = isinstance(models, Sequence) and not isinstance(models, str) and not _is_pair(models)
        named = [("", one) for one in (models if is_many else [models])]
    tables = [(name, one) for name, one in named if _is_table(one)] + [("", path) for path in options.predictions]
    entrants = [_entrant(name, one) for name, one in named if not _is_table(one)]
    if not entrants and not tables:
        raise InputError("there is nothing to evaluate", "Give a model, or --predictions FILE.")
    if len({entrant.name for entrant in entrants}) < len(entrants):
        paths = [str(one) for _, one in named if isinstance(one, str | os.PathLike) and not _is_table(one)]
        if len(set(paths)) < len(paths):
            raise InputError("a model is given twice", "Name each once.")
        may_show_paths = options.show_patients and len(paths) == len(entrants)
        for index, entrant in enumerate(entrants):
            entrant.name = paths[index] if may_show_paths else f"{entrant.name} ({index + 1})"
    return entrants, tables


def _entrant(name: str, given: Any) -> Entrant:
    """Without a `name`, it is called after its folder, or else its class."""
    if isinstance(given, str | os.PathLike):
        return ModelEntrant(name or Path(given).absolute().name, given, None, None)
    if hasattr(given, "encode_scans"):
        return EncoderEntrant(name or type(given).__name__, given)
    model, processor = given if _is_pair(given) else (given, None)
    if not _is_model(model):  # a pipeline
        model, processor = getattr(given, "model", None), getattr(given, "processor", None)
    if not _is_model(model):
        remedy = "Give a folder, a ctvlp model or pipeline, a table, or an object with encode_scans and encode_texts."
        raise ModelError(f"a {type(given).__name__} cannot be evaluated", remedy)
    folder = model.name_or_path
    name = name or (Path(folder).absolute().name if folder else type(model).__name__)
    return ModelEntrant(name, folder, model, processor)


def _is_table(given: Any) -> bool:
    if isinstance(given, str | os.PathLike):
        return Path(given).suffix.lower() in (*TABLE_SUFFIXES, ".json", ".npz") and not Path(given).is_dir()
    return isinstance(given, pd.DataFrame)


def _is_model(given: Any) -> bool:
    return isinstance(getattr(given, "config", None), ScanConfig)


def _is_pair(given: Any) -> bool:
    is_two = isinstance(given, tuple) and len(given) == 2
    return is_two and _is_model(given[0]) and hasattr(given[1], "feature_extractor") and not hasattr(given[1], "model")


def _keys(rows: Dataset) -> list[str]:
    return list(map(digest, select_rows(rows, range(len(rows)))))
