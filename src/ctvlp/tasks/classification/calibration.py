"""Calibration and thresholds, fitted on held-out logits."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax
from torch import Tensor

from ctvlp.errors import warn
from ctvlp.inference.target import DEFAULT_THRESHOLD
from ctvlp.tasks.classification.configuration_classifier import CTClassifierConfig

SLOPES = (0.02, 4.0)
"""A slope of 0 or less would flatten or reverse the ranking, and a steep one would round sure scores to a tie."""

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
        own, present = column[truth >= 0], truth[truth >= 0] == 1
        if len(np.unique(present)) < 2 or len(np.unique(own)) < 2:
            continue
        slope, offset = fit_platt(own, present)
        config.calibration[name] = [slope, offset]
        config.thresholds[name] = float(expit(slope * best_cut(own, present, config.threshold_metric) + offset))
        if own[present].mean() <= own[~present].mean():
            warn(f"{name} is no better than chance on validation, so its scores stay near its prevalence.")
    if unfitted := [name for name in config.labels if name not in config.calibration]:
        warn(
            f"Validation lacks scans with and without {', '.join(unfitted)} to tell apart, so those scores stay "
            f"uncalibrated, with a threshold of {DEFAULT_THRESHOLD}."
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


def best_cut(logits: Floats, present: NDArray[np.bool_], metric: str) -> float:
    """The logit that best parts present from absent, midway between two scans. Of equals, the more sensitive."""
    levels = np.unique(logits)
    cuts = (levels[:-1] + levels[1:]) / 2
    hits, alarms = (len(own) - np.searchsorted(np.sort(own), cuts) for own in (logits[present], logits[~present]))
    if metric == "f1":
        return float(cuts[np.argmax(2 * hits / (hits + alarms + present.sum()))])
    return float(cuts[np.argmax(hits * (~present).sum() - alarms * present.sum())])  # Youden's J, in whole numbers
