"""Measuring a classifier."""

from collections.abc import Sequence
from typing import Any

import torch

from ctvlp.core.files import StrPath
from ctvlp.data.manifest.columns import class_key
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.evaluator import Evaluator, score_table
from ctvlp.evaluation.predictions import sources_of
from ctvlp.tasks.classification.pipeline import Classifier


class ClassifierEvaluator(Evaluator):
    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        labels = ", ".join(config.labels)
        if config.exclusive and set(map(class_key, cohort.classes)).isdisjoint(map(class_key, config.labels)):
            return "none of its classes", f"Add a `class` column that holds {labels}."
        if not config.exclusive and not sources_of(cohort, config.labels, source):
            remedy = "Add columns of 1 and 0 named after findings; `ctvlp label` reads them from the reports."
            return "none of its findings", f"It scores {labels}. {remedy}"
        return None

    @classmethod
    def rows_read(cls, cohort: Cohort) -> Sequence[int]:
        return range(len(cohort.with_validation))

    def predict(self) -> None:
        predictions, cohort, classifier = self.predictions, self.cohort, Classifier(self.model, self.processor)
        saved, sources = classifier.thresholds, sources_of(cohort, classifier.labels).values()
        is_fitted = classifier.exclusive or all(len(parts) == 1 and parts[0] in saved for parts in sources)
        rows = cohort.rows if is_fitted else cohort.with_validation
        scores = score_table(torch.stack(self.map_scans(classifier.scores, rows)), classifier.labels, are_logits=False)
        if classifier.exclusive:
            predictions.add_classes("classification", cohort, scores, are_logits=False)
        else:
            predictions.add_findings("classification", cohort, scores, are_logits=False, saved=saved)
            self.erase(classifier.labels, lambda scans: classifier.scores(scans).logit(1e-12))
        if saved:
            self.note_saved_thresholds()
