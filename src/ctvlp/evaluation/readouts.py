"""Classifiers that are fitted on a model's frozen vectors of the training scans."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ctvlp.errors import ManifestError
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.metrics.bootstrap import Floats
from ctvlp.evaluation.metrics.ranking import has_both_classes
from ctvlp.evaluation.predictions import Predictions

NEIGHBOURS = 20
_C_VALUES = (0.001, 0.01, 0.1, 1.0)
"""The values of scikit-learn's `C` that the validation split chooses among. Without one, it is the second."""


def readouts_of(system: Predictions, cohort: Cohort) -> Iterator[Predictions]:
    """A system for each of `options.readouts`. Embeddings without scores get the linear readout by default."""
    options = cohort.options
    if system.vectors is None or system.training_vectors is None:
        if options.readouts or (system.kind == "embeddings" and cohort.labels):
            system.warn(f"{system.name} has no vectors of the training scans, and so no readouts.")
        return
    if not options.readouts and system.kind != "embeddings":
        return
    training, is_read = cohort.require_training(system.name), np.isfinite(system.training_vectors).all(1)
    vectors, patients = system.training_vectors[is_read], pd.Series(training["patient"][:])[is_read].to_numpy()
    is_given = np.isfinite(system.vectors[:, 0])  # a table may lack validation scans
    for readout in dict.fromkeys(options.readouts or ["linear"]):
        fitted = Predictions(system.name + f" ({readout})", "readout", system.grid, lineage=system.lineage)
        fitted.readout, scores = readout, {}
        for name in cohort.labels:
            truth = np.array(training[name][:])[is_read]
            if readout.endswith("-shot"):
                truth = _few(truth, patients, int(readout.removesuffix("-shot")), options.seed)
            if has_both_classes(truth):
                known = vectors[truth >= 0], truth[truth >= 0], np.nan_to_num(system.vectors)
                validation = np.where(is_given[len(cohort.rows) :], cohort.validation_truth(name), -1)
                values = _knn_scores(*known) if readout == "knn" else _linear_logits(*known, validation, readout)
                scores[name] = np.where(is_given, values, np.nan)
        if not scores:
            cause = f"has too few training patients with and without any finding for {fitted.name}"
            raise ManifestError(cause, "Label more training rows, or ask for fewer shots.", source=cohort.source)
        fitted.add_findings("classification", cohort, pd.DataFrame(scores), are_logits=readout != "knn")
        fitted.facts["patients_seen_in_training"] = system.facts.get("patients_seen_in_training")
        fitted.facts["readout"] = {"name": readout, "training_scans": int(is_read.sum())}
        if readout.endswith("-shot"):
            fitted.notes.append("Few-shot intervals leave out the choice of examples, which --seed changes.")
        if lost := int((~is_read).sum()):
            fitted.warn(f"{fitted.name} leaves out {lost:,} training scans that are unreadable, unfit or missing.")
        yield fitted


def _few(truth: np.ndarray, patients: np.ndarray, shots: int, seed: int) -> np.ndarray:
    """`truth` for one scan each from `shots` patients per class, and -1 elsewhere. A smaller class keeps none."""
    kept, order = np.full(len(truth), -1), np.random.default_rng(seed).permutation(len(truth))
    for label in (0, 1):
        rows = order[truth[order] == label]
        if len(rows := rows[~pd.Series(patients[rows]).duplicated()][:shots]) == shots:
            kept[rows] = label
    return kept


def _knn_scores(known: np.ndarray, truth: np.ndarray, vectors: np.ndarray) -> Floats:
    """The share of the nearest training scans that have the finding, each weighted by 1 / its cosine distance."""
    from sklearn.neighbors import KNeighborsClassifier

    voter = KNeighborsClassifier(min(NEIGHBOURS, len(known)), metric="cosine", weights="distance")
    return voter.fit(known, truth).predict_proba(vectors)[:, 1].astype(np.float64)


def _linear_logits(
    known: np.ndarray, truth: np.ndarray, vectors: np.ndarray, validation: np.ndarray, readout: str
) -> Floats:
    """Log-odds from a logistic regression on standardised vectors. The last `vectors` are those of `validation`."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(known := known.astype(np.float64))
    known, vectors = scaler.transform(known), scaler.transform(vectors)
    # A few-shot readout must not learn from the validation labels too.
    choices = _C_VALUES if readout == "linear" and has_both_classes(validation) else _C_VALUES[1:2]
    fits = [LogisticRegression(C=c, max_iter=1000).fit(known, truth).decision_function(vectors) for c in choices]

    def validation_loss(logits: Floats) -> float:
        margins = logits[len(logits) - len(validation) :] * (2.0 * validation - 1)
        return np.logaddexp(0, -margins[validation >= 0]).sum()

    return min(fits, key=validation_loss)
