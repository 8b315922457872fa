"""Measuring a method: zero-shot scores, retrieval and burden."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from ctvlp.core.files import StrPath
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.evaluator import HELD_OUT_PROMPTS, Evaluator, steady
from ctvlp.evaluation.metrics.functional import auroc, macro
from ctvlp.evaluation.predictions import highest
from ctvlp.inference import Embedder, ZeroShotScorer
from ctvlp.inference.scans import require_finite
from ctvlp.inference.sharding import map_sharded
from ctvlp.inference.support import SUPPORTS, label_support
from ctvlp.inference.zero_shot import Prompts, prompt_pairs
from ctvlp.tasks.pretraining.burden import burden_orders

PUBLISHED_PROMPTS = ("{} is present.", "{} is not present.")
_REPORTS_AT_ONCE = 512


class ZeroShotEvaluator(Evaluator):
    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        if cohort.labels or cohort.classes or cohort.reports:
            return None
        return "neither findings nor reports", "Add a `report` column, or columns of 1 and 0 named after findings."

    def predict(self) -> None:
        predictions, cohort, embedder = self.predictions, self.cohort, Embedder(self.model, self.processor)
        vectors_of_scans = self.map_scans(embedder.scans, cohort.with_validation)
        scorer, embeds = ZeroShotScorer(embedder), require_finite(torch.stack(vectors_of_scans), self.model)
        predictions.volumes = embeds[: len(cohort.rows)].numpy()

        def logits(labels: list[str], prompts: Prompts | None) -> pd.DataFrame:
            values = scorer.logits(embeds, labels, prompts).numpy()
            return pd.DataFrame(steady(values, values), columns=labels)

        scorer.check([*dict.fromkeys(label for own in cohort.labels.values() for label in own), *cohort.classes])
        if cohort.labels:
            self._findings(logits)
        if cohort.classes:
            predictions.add_classes("zero_shot", cohort, logits(cohort.classes, self.options.prompts), are_logits=True)
            if codes := [name for name in cohort.classes if not any(map(str.isalpha, name))]:
                predictions.warn(
                    f"Prompts are made of the classes' names, and {codes[0]!r} means nothing. Name them in words."
                )
        for task in predictions.scored:
            pairs = prompt_pairs(self.options.prompts or self.processor.settings.prompts)
            predictions.facts.setdefault(task, {})["prompts"] = list(map(list, pairs))
        if cohort.reports:
            distinct = list(dict.fromkeys(cohort.reports))
            with self.stages("Encoding reports") as progress:
                vectors = map_sharded(
                    lambda share: list(embedder.texts([distinct[index] for index in share]).numpy()),
                    len(distinct),
                    _REPORTS_AT_ONCE,
                    progress,
                )
            of_text = dict(zip(distinct, vectors, strict=True))
            predictions.texts = np.stack([of_text[report] for report in cohort.reports])
            predictions.burdens = burden_orders(
                scorer, cohort, predictions.volumes, predictions.texts, self.options.seed
            )

    def _findings(self, logits: Callable[[list[str], Prompts | None], pd.DataFrame]) -> None:
        predictions, cohort = self.predictions, self.cohort
        labels = list(dict.fromkeys(label for own in cohort.labels.values() for label in own))
        predictions.add_findings("zero_shot", cohort, logits(labels, self.options.prompts), are_logits=True)
        scored = predictions.scored["zero_shot"]

        def ranked(prompts: Prompts) -> np.ndarray:
            return highest(logits(labels, prompts), cohort.labels)[: len(cohort.rows)]

        order = ranked(PUBLISHED_PROMPTS)
        predictions.published["zero_shot"] = replace(scored, scores=expit(order), order=order, as_published=True)
        held_out = {" / ".join(pair): macro(map(auroc, scored.truth.T, ranked(pair).T)) for pair in HELD_OUT_PROMPTS}
        # A finding with several wordings scores by the highest, so it is only as sound as the worst supported.
        of_label, ranks = label_support(self.model.config, self.processor, labels), list(SUPPORTS)
        support = {name: max(map(of_label.__getitem__, own), key=ranks.index) for name, own in cohort.labels.items()}
        predictions.support["zero_shot"] = support
        named = [name for name, own in cohort.labels.items() if "named" in map(of_label.get, own)]
        predictions.facts["zero_shot"] |= {
            "held_out_prompts": {"auroc": macro(held_out.values()), "pairs": held_out},
            "named_in_training": named,
        }
        if named:
            which = "every one of these findings" if len(named) == len(cohort.labels) else ", ".join(named)
            predictions.notes.append(f"In training, the statement loss of {predictions.name} named {which}.")
