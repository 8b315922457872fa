"""Thresholds, fitted on held-out scans: after training, and by `ctvlp calibrate`."""

import logging
from collections.abc import Sequence

import numpy as np
from datasets import Dataset
from scipy.special import expit
from scipy.stats import mannwhitneyu
from torch import Tensor

from ctvlp.data import finding_names
from ctvlp.data.manifest.columns import column_key
from ctvlp.evaluation.metrics.ranking import best_cut
from ctvlp.inference import Embedder, ZeroShotScorer
from ctvlp.labellers.base import Labeller, as_labels
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.losses.phrasings import templates_of

logger = logging.getLogger(__name__)

MIN_PATIENTS = 5
"""A threshold needs this many patients with the finding, and as many without."""
MIN_AUROC, MAX_P_VALUE = 0.6, 0.01
"""It also needs scores that rank the scans: this AUROC, and a one-sided Mann-Whitney test at this level."""
TOO_FEW = f"too few cases (fitting needs {MIN_PATIENTS} patients with it, and {MIN_PATIENTS} without)"
AT_CHANCE = "the scores are not clearly better than chance"


def fit_thresholds(
    model: ContrastiveModel, processor: ContrastiveProcessor, rows: Dataset, image_embeds: Tensor | None = None
) -> dict[str, float]:
    """Replace `model.config.thresholds` with the score that gives the best F1 on `rows`, for each finding.

    A finding's truth is its column, or else the reports. It gets no threshold if fewer than 5 patients have it or
    lack it, or if the model ranks it no better than chance. Under a launcher, every process must call this.

    Args:
        model: A trained method's model.
        processor: Its processor. The thresholds are for its `findings`, with its `prompts`.
        rows: Held-out rows from `load_studies`, usually the validation split.
        image_embeds: The rows' unit vectors (rows, projection_dim), if they have been computed already.

    Returns:
        The thresholds, by finding.

    Example:
        >>> fit_thresholds(model, processor, data["validation"])
        {'Emphysema': 0.62}
    """
    embedder, settings = Embedder(model, processor), processor.settings
    findings, patients = settings.findings, np.array(rows["patient"][:])
    truths = column_truths(rows, findings)
    if len(truths) < len(findings):  # all are asked for, as a labeller remembers its answers by the list of findings
        truths = report_truths(rows, findings, processor.labeller, settings.unmentioned_is_absent) | truths
    fitted: dict[str, float | str] = dict.fromkeys(findings, TOO_FEW)
    if enough := [name for name in findings if _has_enough(truths[name], patients)]:
        logits = ZeroShotScorer(embedder).logits(embedder.rows(rows) if image_embeds is None else image_embeds, enough)
        for name, column in zip(enough, logits.numpy().T, strict=True):
            fitted[name] = fit_threshold(column, truths[name], patients)
    thresholds = {name: float(expit(cut)) for name, cut in fitted.items() if not isinstance(cut, str)}
    model.config.thresholds = thresholds
    model.config.threshold_prompts = templates_of(settings.prompts) if thresholds else []
    logger.info("Fitted thresholds for %d of %d findings, on %d scans.", len(thresholds), len(findings), len(rows))
    for reason in (TOO_FEW, AT_CHANCE):
        if names := [name for name in findings if fitted[name] == reason]:
            logger.info("No threshold for %s: %s.", ", ".join(names), reason)
    return thresholds


def fit_threshold(
    scores: np.ndarray, truth: np.ndarray, patients: np.ndarray, sensitivity: float | None = None
) -> float | str:
    """The cut with the best F1, or at `sensitivity`; or why there is none. Each array has a value for each scan."""
    if not _has_enough(truth, patients):
        return TOO_FEW
    known, present = scores[truth >= 0], truth[truth >= 0] == 1
    test = mannwhitneyu(known[present], known[~present], alternative="greater")
    if not (test.pvalue < MAX_P_VALUE and test.statistic >= MIN_AUROC * present.sum() * (~present).sum()):
        return AT_CHANCE
    if sensitivity is None:
        return best_cut(known, present, "f1")
    falling = np.sort(known[present])[::-1]
    last = falling[np.argmax(np.arange(1, len(falling) + 1) / len(falling) >= sensitivity)]
    return float((last + max(known[known < last], default=last)) / 2)


def column_truths(rows: Dataset, labels: Sequence[str]) -> dict[str, np.ndarray]:
    """1, 0 or -1 for each row, for each label that has a column. A wholly blank column counts as no column."""
    columns = {column_key(name): np.array(rows[name][:]) for name in finding_names(rows)}
    labelled = {key: values for key, values in columns.items() if (values >= 0).any()}
    return {name: labelled[column_key(name)] for name in labels if column_key(name) in labelled}


def report_truths(
    rows: Dataset, labels: Sequence[str], labeller: Labeller, unmentioned_is_absent: bool
) -> dict[str, np.ndarray]:
    """1, 0 or -1 for each label and each row, read from the row's report."""
    labeller.check(labels)
    truths = as_labels(labeller.read(rows["report"][:], labels), unmentioned_is_absent)
    return dict(zip(labels, truths.T, strict=True))


def _has_enough(truth: np.ndarray, patients: np.ndarray) -> bool:
    return all(len(set(patients[truth == value])) >= MIN_PATIENTS for value in (0, 1))
