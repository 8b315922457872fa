"""The burden order of a method that learns one, from the vectors that evaluation has already."""

import numpy as np
import pandas as pd
import torch

from ctvlp.errors import ModelError
from ctvlp.evaluation.cohort import FEWEST_PATIENTS, Cohort
from ctvlp.evaluation.metrics.retrieval import Vectors
from ctvlp.inference import ZeroShotScorer
from ctvlp.models.contrastive.batches import Rows

REPORTS_READ = 1000
STUDIES_ORDERED = 48


def burden_orders(
    scorer: ZeroShotScorer, cohort: Cohort, volumes: Vectors, texts: Vectors, seed: int
) -> dict[str, pd.DataFrame]:
    """For a seeded sample of patients with each finding: its burden by the `report`, the `order`, and by the `scan`."""
    model, processor = scorer.embedder.model, scorer.embedder.processor
    if not hasattr(model, "order_encoded") or not hasattr(processor, "burdens"):
        return {}
    shuffled = np.random.default_rng(seed).permutation(len(cohort.reported))
    places = shuffled[~cohort.table["patient"].iloc[cohort.reported[shuffled]].duplicated()][:REPORTS_READ]
    rows = cohort.rows.select_columns(["report", *cohort.labels]).select(cohort.reported[places])
    said = [processor.burdens(row) for row in rows.to_list()]
    scores = np.array([list(burdens.values()) for burdens in said], np.float32)  # (studies, findings, 2)
    orders = {}
    for column, finding in enumerate(said[0]):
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
            order = model.order_encoded(
                Rows({name: value.to(model.device) for name, value in encoded.items()}), finding
            )
        except ModelError:  # it was trained without the terms that give one
            return {}
        alone = scorer.burdens(images, [finding])[:, 0]
        frame = pd.DataFrame({"report": scores[chosen, column, 0], "order": order.numpy(), "scan": alone.numpy()})
        if len(frame := frame.dropna()) >= FEWEST_PATIENTS:
            orders[finding] = frame
    return orders
