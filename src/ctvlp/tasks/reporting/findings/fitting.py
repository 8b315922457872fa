"""Fitting a reporter's findings layer to each finding's presence, side, severity and size in the reports."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from datasets import Dataset
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score

from ctvlp.core.progress import Stages, unwatched
from ctvlp.data import VolumeCache
from ctvlp.errors import ModelError, warn
from ctvlp.evaluation.metrics.ranking import best_cut
from ctvlp.inference.engine import batch_size_for, pixel_values_of, require_finite
from ctvlp.inference.placement import map_sharded
from ctvlp.inference.task import DEFAULT_THRESHOLD
from ctvlp.reports import Finding
from ctvlp.reports.burden import SEVERITIES
from ctvlp.reports.concepts.phrases import SIDES
from ctvlp.tasks.classification.calibration import fit_platt
from ctvlp.tasks.reporting.findings.head import COLUMNS, DENIED, UNMENTIONED, state_of, stated_findings
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.processing_reporter import CTReporterProcessor

logger = logging.getLogger(__name__)

_PRIOR_VARIANCE = 16.0  # of the weights, on standardised features scaled to unit length
_MIN_CASES = 10  # outside the commonest class, to measure skill or to calibrate
_FOLDS = 5
_DENIED_SHARE = 0.25  # drafts deny an absent finding if more than this share of its negative reports do
_CLASSES = {"side": SIDES, "severity": SEVERITIES}
_UNSEEN_LOGIT = -30.0  # for a class that no report states


def fit_findings(
    model: CTReporterModel,
    processor: CTReporterProcessor,
    train: Dataset,
    validation: Dataset | None = None,
    stages: Stages = unwatched,
) -> None:
    """Fit the layer that decides a `findings_first` reporter's findings, and that answers questions on them.

    `ctvlp train` does this itself. Under a plain `Trainer`, call it once the vision tower has stopped changing.

    Args:
        model: The reporter. Its layer's weights (findings, outputs, features) change, and so do `threshold` and
            `skill` in its config.
        processor: Its processor.
        train: Rows of `load_studies`, with reports.
        validation: Other patients' rows. They calibrate the scores and set the threshold.
        stages: Opens a progress callback for each stage.

    Example:
        >>> fit_findings(model, processor, studies["train"], studies["validation"])
    """
    config, head = model.config, model.findings_head
    if head is None:
        raise ModelError("the reporter does not decide its findings first", "Build it with findings_first=True.")

    rows, cache = [*train, *(validation or ())], VolumeCache(processor.feature_extractor)

    def encode(indices: Sequence[int]) -> list[np.ndarray]:
        pixel_values = pixel_values_of([cache.load(rows[index]) for index in indices], model, processor)
        with model.evaluating():
            return list(require_finite(model.finding_features(pixel_values).cpu(), model).numpy())

    with stages("Fitting the findings") as progress:
        features = np.stack(map_sharded(encode, len(rows), batch_size_for(processor), progress))
    stated = [stated_findings(row["report"], row, config.findings, processor.vocabulary) for row in rows]
    patients = np.array([str(row.get("patient") or row["volume"]) for row in rows])
    is_train = np.arange(len(rows)) < len(train)
    mean, spread = features[is_train].mean(0), features[is_train].std(0)
    scale = np.where(spread > 1e-6, 1 / np.maximum(spread, 1e-6), 0) / np.sqrt(len(mean))
    features = (features - mean) * scale

    layer = np.zeros((*head.bias.shape, len(mean) + 1))  # the weights, then the bias
    skill: dict[str, dict[str, float]] = {}
    presence = {}  # by the finding's index, the validation scans' logits and truth
    for index, name in enumerate(config.findings):
        for kind, columns in COLUMNS.items():
            targets = np.array([_target(found[index], kind) for found in stated])
            training, held_out = np.isfinite(targets) & is_train, np.isfinite(targets) & ~is_train
            layer[index, columns] = _fit(kind, features[training], targets[training])
            if len(set(targets[training])) < 2:
                continue
            truth, outputs = targets[held_out], _outputs(layer[index, columns], features[held_out])
            if kind == "presence":
                presence[index] = outputs[:, 0], truth == 1
            if not _has_enough(truth) and _has_enough(targets[training]):
                truth = targets[training]
                outputs = _cross_validate(kind, features[training], truth, patients[training])
            skill.setdefault(name, {})[kind] = round(_skill(kind, truth, outputs), 3)
    config.threshold = _calibrate(layer, presence)
    config.skill, config.lists_unassessed = skill, True
    for buffer, fitted in ((head.mean, mean), (head.weight, layer[..., :-1] * scale), (head.bias, layer[..., -1])):
        buffer.copy_(torch.as_tensor(fitted, dtype=torch.float32))
    states = torch.tensor([list(map(state_of, found)) for found in stated[: len(train)]])
    denied, unmentioned = ((states == state).sum(0) for state in (DENIED, UNMENTIONED))
    head.absent_states.copy_(torch.where(denied > _DENIED_SHARE * (denied + unmentioned), DENIED, UNMENTIONED))

    logger.info("Findings count as present from a score of %.2f.", config.threshold)
    if unassessed := config.unassessed_findings:
        warn(f"The reporter shows no skill on {', '.join(unassessed)}, so its drafts say that they are not assessed.")
    if unscored := [name for name in config.findings if "presence" not in skill.get(name, ())]:
        warn(
            f"The training reports lack cases with and without {', '.join(unscored)}, so drafts give no score for "
            "those. Set data.findings to findings that the reports mention."
        )


def _target(found: Finding, kind: str) -> float:
    """NaN where the report does not state it."""
    if found.uncertain or not found.covered:
        return np.nan
    if kind == "presence":
        return float(found.present)
    if kind in _CLASSES:
        return _CLASSES[kind].index(stated) if (stated := getattr(found, kind)) else np.nan
    return np.log(found.size) if found.size else np.nan


def _fit(kind: str, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The weights and the bias of each of a kind's outputs: ridge regression for size, and else logistic."""
    classes = np.unique(targets).astype(int)
    if kind == "size" and not len(classes):
        return np.zeros((1, features.shape[1] + 1))
    if kind == "size":
        regression = Ridge(1 / _PRIOR_VARIANCE).fit(features, targets)
        return np.array([[*regression.coef_, regression.intercept_]], float)
    logits = np.zeros((len(_CLASSES[kind]) if kind in _CLASSES else 2, features.shape[1] + 1))
    logits[:, -1] = _UNSEEN_LOGIT
    logits[classes if len(classes) else 0] = 0
    if len(classes) > 1:  # of two classes, scikit-learn gives the second's logit against the first's 0
        weights = "balanced" if kind in _CLASSES else None  # only presence is a calibrated score
        regression = LogisticRegression(C=_PRIOR_VARIANCE, class_weight=weights, max_iter=1000).fit(features, targets)
        logits[classes[-len(regression.coef_) :]] = np.column_stack([regression.coef_, regression.intercept_])
    return logits if kind in _CLASSES else logits[1:] - logits[:1]


def _outputs(layer: np.ndarray, features: np.ndarray) -> np.ndarray:
    return features @ layer[:, :-1].T + layer[:, -1]


def _cross_validate(kind: str, features: np.ndarray, targets: np.ndarray, patients: np.ndarray) -> np.ndarray:
    folds = np.unique(patients, return_inverse=True)[1] % _FOLDS
    outputs = np.zeros((len(folds), len(_CLASSES[kind]) if kind in _CLASSES else 1))
    for held_out in (folds == fold for fold in np.unique(folds)):
        outputs[held_out] = _outputs(_fit(kind, features[~held_out], targets[~held_out]), features[held_out])
    return outputs


def _has_enough(targets: np.ndarray) -> bool:
    return bool(len(targets) - np.unique(targets, return_counts=True)[1].max(initial=0) >= _MIN_CASES)


def _skill(kind: str, truth: np.ndarray, outputs: np.ndarray) -> float:
    """0 at chance or with too few cases, and 1 if always right."""
    if not _has_enough(truth):
        return 0.0
    if kind == "presence":
        return float(2 * roc_auc_score(truth, outputs[:, 0]) - 1)
    if kind == "size":
        return float(r2_score(truth, outputs[:, 0]))
    recalls = [np.mean(outputs[truth == one].argmax(1) == one) for one in np.unique(truth)]
    return float((np.sum(recalls) - 1) / (len(recalls) - 1))


def _calibrate(layer: np.ndarray, presence: dict[int, tuple[np.ndarray, np.ndarray]]) -> float:
    """Scale the log-odds in place, and give the threshold. All findings share both, since each may have few cases.

    Calibrated scores reach their best F1 at a threshold of half that F1 (Lipton et al., arXiv 1402.1892).
    """
    logits, present = map(np.concatenate, zip(*presence.values(), strict=True)) if presence else np.zeros((2, 0), bool)
    if not _has_enough(present) or len(set(logits)) < 2:
        logger.info("There are too few validation cases to calibrate the findings' scores on.")
        return DEFAULT_THRESHOLD
    slope, offset = fit_platt(logits, present)
    layer[list(presence), 0] *= slope
    layer[list(presence), 0, -1] += offset
    called = logits > best_cut(logits, present, "f1")
    return max(round(float((called & present).sum() / (called.sum() + present.sum())), 3), 0.001)
