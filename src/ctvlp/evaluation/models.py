"""Running each kind of model over a cohort. Every process of a launch does this, and each scan is encoded once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit

from ctvlp.data.columns import column_key
from ctvlp.errors import ManifestError, ModelError
from ctvlp.evaluation.burden import burden_orders
from ctvlp.evaluation.cohort import EVERY_SPLIT, Cohort
from ctvlp.evaluation.metrics import auroc, macro
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.seen_patients import read_record
from ctvlp.evaluation.segmentation import segmentation_table
from ctvlp.evaluation.systems import System, highest, sources_of
from ctvlp.files import StrPath
from ctvlp.inference import Embedder, ZeroShotScorer, load_model, load_processor
from ctvlp.inference.classification import Classifier
from ctvlp.inference.generation import ReportWriter
from ctvlp.inference.names import class_key
from ctvlp.inference.scans import map_scans
from ctvlp.inference.segmentation import Segmenter
from ctvlp.inference.sharding import map_sharded
from ctvlp.inference.zero_shot import Prompts, prompt_pairs
from ctvlp.progress import Stages

PUBLISHED_PROMPTS = ("{} is present.", "{} is not present.")
HELD_OUT_PROMPTS = (
    ("The scan demonstrates {}.", "The scan is free of {}."),
    ("Evidence of {}.", "No evidence of {}."),
    ("Positive for {}.", "Negative for {}."),
    ("{} is confirmed.", "{} has been ruled out."),
)
"""Wordings that the statement loss never trains on."""
_ROUNDING = 1e-5
_REPORTS_AT_ONCE = 512
_ADD_FINDINGS = "Add columns of 1 and 0 named after findings; `ctvlp label` reads them from the reports."


@dataclass
class Run:
    system: System
    model: Any
    processor: Any
    cohort: Cohort
    options: Options
    stages: Stages


def require_truth(source: StrPath, config: Any, cohort: Cohort) -> None:
    """Refuse a cohort that lacks what this kind of model is measured against, before any scan is read."""
    if config.recipe not in _KINDS:
        raise ModelError(
            f"is a {config.recipe}, which cannot be evaluated", "Score it with --predictions.", source=source
        )
    holds: object
    if config.recipe is None:
        holds, needed = cohort.labels or cohort.classes or cohort.reports, "neither findings nor reports"
        remedy = "Add a `report` column, or columns of 1 and 0 named after findings."
    elif config.recipe == "reporter":
        holds, needed, remedy = cohort.reports, "no reports", "Add a `report` column."
    elif config.recipe == "segmenter":
        holds = "segmentation" in cohort.rows.column_names and any(cohort.rows["segmentation"][:])
        needed, remedy = "no masks", "Add a `segmentation` column with the path of each scan's label map."
    elif config.exclusive:
        holds = set(map(class_key, cohort.classes)) & set(map(class_key, config.labels))
        needed, remedy = "none of its classes", f"Add a `class` column that holds {', '.join(config.labels)}."
    else:
        holds, needed = sources_of(cohort, config.labels, source), "none of its findings"
        remedy = f"It scores {', '.join(config.labels)}. {_ADD_FINDINGS}"
    if not holds:
        cause = f"the split {cohort.split!r} has {needed} to measure {source} against"
        raise ManifestError(cause, remedy, source=cohort.source)


def run_model(name: str, source: StrPath, cohort: Cohort, options: Options, device: Any, stages: Stages) -> System:
    model, processor = load_model(source).to(device), load_processor(source)
    system = System(name, model.config.recipe or "zero-shot", processor.feature_extractor)
    _check_overlap(system, source, cohort)
    _KINDS[model.config.recipe](Run(system, model, processor, cohort, options, stages))
    return system


def _check_overlap(system: System, source: StrPath, cohort: Cohort) -> None:
    record = read_record(source)
    seen = system.facts["patients_seen_in_training"] = record and record.patients_among(cohort.rows)
    if seen:
        system.warn(
            f"{system.name} was trained on {seen:,} of these {cohort.table['patient'].nunique():,} patients, going by "
            "their ids and files. Its figures overstate how it does on new patients."
        )
    elif not record or not record.is_complete:
        whom = f"the model that {system.name} started from" if record else system.name
        system.notes.append(f"There is no record of the training patients of {whom}, so an overlap goes unnoticed.")


def _steady(values: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """A column that differs between scans only by rounding is constant, and must not rank them."""
    with np.errstate(invalid="ignore"):
        return np.where(np.ptp(log_odds, axis=0) <= _ROUNDING, values[0], values)


def _method(run: Run) -> None:
    system, cohort, embedder = run.system, run.cohort, Embedder(run.model, run.processor)
    scorer, embeds = ZeroShotScorer(embedder), embedder.rows(cohort.with_validation, run.stages)
    system.volumes = embeds[: len(cohort.rows)].numpy()

    def logits(labels: list[str], prompts: Prompts | None) -> pd.DataFrame:
        values = scorer.logits(embeds, labels, prompts).numpy()
        return pd.DataFrame(_steady(values, values), columns=labels)

    if cohort.labels:
        _zero_shot_findings(run, logits)
    if cohort.classes:
        system.add_classes("zero_shot", cohort, logits(cohort.classes, run.options.prompts), are_logits=True)
        if codes := [name for name in cohort.classes if not any(map(str.isalpha, name))]:
            system.warn(f"Prompts are made of the classes' names, and {codes[0]!r} means nothing. Name them in words.")
    for task in system.scored:
        pairs = prompt_pairs(run.options.prompts or run.processor.settings.prompts)
        system.facts.setdefault(task, {})["prompts"] = list(map(list, pairs))
    if cohort.reports:
        distinct = list(dict.fromkeys(cohort.reports))
        with run.stages("Encoding reports") as progress:
            vectors = map_sharded(
                lambda share: list(embedder.texts([distinct[index] for index in share]).numpy()),
                len(distinct),
                _REPORTS_AT_ONCE,
                progress,
            )
        of_text = dict(zip(distinct, vectors, strict=True))
        system.texts = np.stack([of_text[report] for report in cohort.reports])
        system.burdens = burden_orders(scorer, cohort, system.volumes, system.texts, run.options.seed)


def _zero_shot_findings(run: Run, logits: Callable[[list[str], Prompts | None], pd.DataFrame]) -> None:
    system, cohort = run.system, run.cohort
    labels = list(dict.fromkeys(label for own in cohort.labels.values() for label in own))
    system.add_findings("zero_shot", cohort, logits(labels, run.options.prompts), are_logits=True)
    scored = system.scored["zero_shot"]

    def ranked(prompts: Prompts) -> np.ndarray:
        return highest(logits(labels, prompts), cohort.labels)[: len(cohort.rows)]

    order = ranked(PUBLISHED_PROMPTS)
    system.published["zero_shot"] = replace(scored, scores=expit(order), order=order, as_published=True)
    held_out = {" / ".join(pair): macro(map(auroc, scored.truth.T, ranked(pair).T)) for pair in HELD_OUT_PROMPTS}
    # A finding that the statement loss named was taught, from the reports, so its score is not strictly zero-shot.
    taught = set(map(column_key, run.model.config.taught_findings(run.processor.settings.findings)))
    named = [name for name, own in cohort.labels.items() if taught & set(map(column_key, own))]
    system.facts["zero_shot"] |= {
        "held_out_prompts": {"auroc": macro(held_out.values()), "pairs": held_out},
        "named_in_training": named,
    }
    if named:
        which = "every one of these findings" if len(named) == len(cohort.labels) else ", ".join(named)
        system.notes.append(f"In training, the statement loss of {system.name} named {which}.")


def _classifier(run: Run) -> None:
    system, cohort, classifier = run.system, run.cohort, Classifier(run.model, run.processor)
    saved, sources = classifier.thresholds, sources_of(cohort, classifier.labels).values()
    is_fitted = classifier.exclusive or all(len(own) == 1 and own[0] in saved for own in sources)
    rows = cohort.rows if is_fitted else cohort.with_validation
    values = torch.stack(map_scans(classifier.scores, rows, run.model, run.processor, run.stages)).numpy()
    scores = pd.DataFrame(_steady(values, logit(values)), columns=classifier.labels)
    if classifier.exclusive:
        system.add_classes("classification", cohort, scores, are_logits=False)
    else:
        system.add_findings("classification", cohort, scores, are_logits=False, saved=saved)
    if saved and cohort.split in ("validation", EVERY_SPLIT):
        system.notes.append(f"The thresholds of {system.name} were fitted on its validation scans, which may be these.")


def _reporter(run: Run) -> None:
    writer, rows = ReportWriter(run.model, run.processor), run.cohort.rows.select(run.cohort.reported)
    # Greedy whatever the checkpoint prefers, so that a report depends on its scan alone.
    run.system.reports = map_scans(
        lambda scans: writer.write(scans, do_sample=False), rows, run.model, run.processor, run.stages
    )
    run.system.target_text = run.processor.target_text
    run.system.facts["generation"] = {"findings": list(run.processor.settings.findings)}


def _segmenter(run: Run) -> None:
    run.system.masks = segmentation_table(Segmenter(run.model, run.processor), run.cohort.rows, run.stages)
    run.system.grid = None  # its grid is one window, not the scan


_KINDS = {None: _method, "classifier": _classifier, "reporter": _reporter, "segmenter": _segmenter}
