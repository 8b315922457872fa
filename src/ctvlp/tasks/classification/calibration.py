"""Calibration and thresholds, fitted on held-out logits."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax
from torch import Tensor

from ctvlp.errors import warn
from ctvlp.evaluation.metrics.ranking import best_cut
from ctvlp.tasks.classification.configuration_classifier import CTClassifierConfig

SLOPES = (0.02, 4.0)
"""A slope of 0 or less would flatten or reverse the ranking, and a steep one would round confident scores to a tie."""

Floats = NDArray[np.float64]
Integers = NDArray[np.integer]


def calibrated_scores(config: CTClassifierConfig, logits: Tensor) -> Tensor:
    """Probabilities (scans, labels) in float64. A label without a calibration keeps its logit."""
    lines = [config.calibration.get(name, [1.0, 0.0]) for name in config.labels]
    slopes, offsets = torch.tensor(lines, dtype=torch.float64, device=logits.device).T
    logits = slopes * logits.double() + offsets
    return logits.softmax(-1) if config.exclusive else logits.sigmoid()


def calibrate(config: CTClassifierConfig, logits: NDArray[np.floating], targets: Integers) -> None:
    """Replace the config's calibration and thresholds. Only a label that was fitted has an entry in them."""
    values = logits.astype(np.float64)
    config.calibration, config.thresholds = {}, {}
    if config.exclusive:
        known = targets >= 0
        if len(np.unique(targets[known])) < 2:
            warn("The validation scans have fewer than two classes, so the scores stay uncalibrated.")
            return
        slope = fit_temperature(values[known], targets[known])
        config.calibration = {name: [slope, 0.0] for name in config.labels}
        return
    for name, column, truth in zip(config.labels, values.T, targets.T, strict=True):
        known, present = column[truth >= 0], truth[truth >= 0] == 1
        if len(np.unique(present)) < 2 or len(np.unique(known)) < 2:
            continue
        slope, offset = config.calibration[name] = list(fit_platt(known, present))
        if known[present].mean() > known[~present].mean():
            config.thresholds[name] = float(expit(slope * best_cut(known, present, config.threshold_metric) + offset))
        else:
            warn(f"{name} is no better than chance on validation, so it gets no threshold.")
    if unfitted := [name for name in config.labels if name not in config.calibration]:
        warn(
            f"Validation lacks scans with and without {', '.join(unfitted)} whose scores differ, so those scores stay "
            "uncalibrated, with no threshold."
        )


def fit_platt(logits: Floats, present: NDArray[np.bool_]) -> tuple[float, float]:
    """Slope and offset by Platt's method, whose softened targets keep a few separable scans from giving certainty."""
    soft = np.where(present, (present.sum() + 1) / (present.sum() + 2), 1 / ((~present).sum() + 2))
    centred = logits - logits.mean()

    def loss(line: Floats) -> tuple[float, Floats]:
        odds = line[0] * centred + line[1]
        errors = expit(odds) - soft
        return np.mean(np.logaddexp(0, odds) - soft * odds), np.array([np.mean(errors * centred), errors.mean()])

    slope, offset = minimize(loss, [SLOPES[0], 0.0], jac=True, bounds=[SLOPES, (None, None)], tol=1e-12).x
    return float(slope), float(offset - slope * logits.mean())


def fit_temperature(logits: Floats, classes: Integers) -> float:
    """One slope for all classes, which keeps each scan's order of them. The targets are softened as Platt's are."""
    count = logits.shape[1]
    seen = np.bincount(classes, minlength=count)[classes, None]
    soft = (np.eye(count)[classes] * seen + 1) / (seen + count)
    fit = minimize_scalar(lambda slope: -(soft * log_softmax(slope * logits, axis=1)).sum(1).mean(), bounds=SLOPES)
    return float(fit.x)
