"""Measuring a method: zero-shot scores, retrieval and burden."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError
from ctvlp.evaluation.cohort import FEWEST_PATIENTS, Cohort
from ctvlp.evaluation.evaluator import HELD_OUT_PROMPTS, Evaluator, score_table
from ctvlp.evaluation.metrics.functional import auroc, macro
from ctvlp.evaluation.metrics.retrieval import Vectors
from ctvlp.evaluation.predictions import highest
from ctvlp.inference import Embedder, ZeroShotScorer
from ctvlp.inference.placement import map_sharded
from ctvlp.inference.support import SUPPORTS, label_doubts, label_support
from ctvlp.inference.zero_shot import prompt_pairs
from ctvlp.models.losses.base import Rows
from ctvlp.tasks.pretraining.pipeline import saved_thresholds

_REPORTS_AT_ONCE = 512
REPORTS_READ = 1000
STUDIES_ORDERED = 48


class ZeroShotEvaluator(Evaluator):
    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        if cohort.labels or cohort.classes:
            return None
        if cohort.reports:
            return config.require_shared_space("be measured by retrieval alone")
        return "neither findings nor reports", "Add a `report` column, or columns of 1 and 0 named after findings."

    @classmethod
    def rows_read(cls, cohort: Cohort) -> Sequence[int]:
        return range(len(cohort.with_validation))

    def predict(self) -> None:
        predictions, cohort, embedder = self.predictions, self.cohort, Embedder(self.model, self.processor)
        scorer, embeds = ZeroShotScorer(embedder), torch.stack(self.map_scans(embedder.scans, cohort.with_validation))
        labels, prompts = cohort.scored_labels, self.options.prompts or self.processor.settings.prompts
        saved = saved_thresholds(embedder, labels, prompts) if labels else {}
        if saved:
            self.note_saved_thresholds()
        self.add_zero_shot(embeds, embedder.scans, scorer.logits, saved)
        if labels:
            self._add_support(scorer, embeds)
            self.add_vectors(embeds, embedder.scans)
        if codes := [name for name in cohort.classes if not any(map(str.isalpha, name))]:
            predictions.warn(f"Prompts are made of class names, and {codes[0]!r} means nothing. Name them in words.")
        self._note_doubts()
        for task in predictions.scored:
            predictions.facts.setdefault(task, {})["prompts"] = list(map(list, prompt_pairs(prompts)))
        if not self.model.config.has_shared_space:
            predictions.notes.append(f"{predictions.name} makes no single vector of a scan, so it has no retrieval.")
            return
        volumes = predictions.volumes = embeds[: len(cohort.rows)].numpy()
        if cohort.reports:
            predictions.encoded_reports = [self.processor.report_text(one) or one for one in cohort.reports]
            predictions.texts = self._embed_reports(embedder, predictions.encoded_reports)
            predictions.burdens = burden_orders(scorer, cohort, volumes, predictions.texts, self.options.seed)

    def _embed_reports(self, embedder: Embedder, reports: list[str]) -> Vectors:
        distinct = list(dict.fromkeys(reports))

        def embed(share: Sequence[int]) -> list[Vectors]:
            return list(embedder.texts([distinct[index] for index in share]).numpy())

        with self.stages("Encoding reports") as progress:
            vectors = dict(zip(distinct, map_sharded(embed, len(distinct), _REPORTS_AT_ONCE, progress), strict=True))
        return np.stack([vectors[report] for report in reports])

    def _note_doubts(self) -> None:
        """Note the labels that the model did not learn. They are still scored, and stay in the macro average."""
        unlearned = []
        for task, scored in self.predictions.scored.items():
            for name in scored.names:
                labels = [name] if scored.exclusive else self.cohort.labels[name]
                if doubts := label_doubts(self.model.config, self.processor, labels).values():
                    facts = self.predictions.facts.setdefault(task, {}).setdefault("findings", {})
                    facts.setdefault(name, {})["notes"] = [doubt.message for doubt in doubts]
                    unlearned += [name] if any(doubt.severity == "error" for doubt in doubts) else []
        if names := ", ".join(unlearned):
            self.predictions.warn(f"{self.predictions.name} did not learn these, which are still measured: {names}.")

    def _add_support(self, scorer: ZeroShotScorer, embeds: torch.Tensor) -> None:
        """How training covered each finding, and the AUROC with wordings that training never uses."""
        predictions, cohort, labels = self.predictions, self.cohort, self.cohort.scored_labels
        # A finding with several wordings scores by the highest, so it is only as sound as the worst supported.
        of_label, ranks = label_support(self.model.config, self.processor, labels), list(SUPPORTS)
        predictions.support = {
            name: max(map(of_label.__getitem__, parts), key=ranks.index) for name, parts in cohort.labels.items()
        }
        held_out, sources = {}, {name: cohort.labels[name] for name in cohort.findings}
        for pair in HELD_OUT_PROMPTS:
            scores = highest(score_table(scorer.logits(embeds, labels, pair), labels), sources)[: len(cohort.rows)]
            held_out[" / ".join(pair)] = macro(map(auroc, cohort.truth(cohort.findings).T, scores.T))
        named = [name for name, parts in cohort.labels.items() if "named" in map(of_label.get, parts)]
        predictions.facts["zero_shot"] |= {
            "held_out_prompts": {"auroc": macro(held_out.values()), "pairs": held_out},
            "named_in_training": named,
        }
        if named:
            which = "every one of these findings" if len(named) == len(cohort.findings) else ", ".join(named)
            predictions.notes.append(f"The training of {predictions.name} named {which}.")


def burden_orders(
    scorer: ZeroShotScorer, cohort: Cohort, volumes: Vectors, texts: Vectors, seed: int
) -> dict[str, pd.DataFrame]:
    """For a seeded sample of patients with each finding: its burden by the `report`, the `order`, and by the `scan`."""
    model, processor = scorer.embedder.model, scorer.embedder.processor
    shuffled = np.random.default_rng(seed).permutation(len(cohort.reported))
    places = shuffled[~cohort.table["patient"].iloc[cohort.reported[shuffled]].duplicated()][:REPORTS_READ]
    rows = cohort.rows.select_columns(["report", *cohort.labels]).select(cohort.reported[places])
    stated = [processor.burdens(row) for row in rows.to_list()]
    scores = np.array([list(burdens.values()) for burdens in stated], np.float32)  # (studies, findings, 2)
    orders = {}
    for column, finding in enumerate(stated[0]):
        chosen = np.flatnonzero(scores[:, column, 0] > 0)[:STUDIES_ORDERED]
        if len(chosen) < FEWEST_PATIENTS:
            continue
        images = torch.from_numpy(volumes[cohort.reported[places[chosen]]])
        encoded = {
            "image_embeds": images,
            "text_embeds": torch.from_numpy(texts[places[chosen]]),
            "burden_scores": torch.from_numpy(scores[chosen]),
            "patient_ids": torch.arange(len(chosen)),
        }
        try:
            order = model.order_encoded(Rows({name: part.to(model.device) for name, part in encoded.items()}), finding)
        except ModelError:  # it was trained without the terms that give one
            return {}
        alone = scorer.burdens(images, [finding])[:, 0]
        frame = pd.DataFrame({"report": scores[chosen, column, 0], "order": order.numpy(), "scan": alone.numpy()})
        if len(frame := frame.dropna()) >= FEWEST_PATIENTS:
            orders[finding] = frame
    return orders
