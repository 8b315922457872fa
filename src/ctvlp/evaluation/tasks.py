"""The tasks that a pretrained model is measured on, from its embeddings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ctvlp.evaluation.metrics import auroc, macro, recall_at
from ctvlp.inference import Embedder, ZeroShotScorer

HELD_OUT_PROMPTS = (
    ("The scan demonstrates {}.", "The scan is free of {}."),
    ("Evidence of {}.", "No evidence of {}."),
    ("Positive for {}.", "Negative for {}."),
    ("{} is confirmed.", "{} has been ruled out."),
)
"""Wordings that the statement loss never trains on."""
RECALL_KS = (1, 5, 10, 50, 100)


Labels = Mapping[str, Sequence[str]]
"""For each finding, the labels whose highest score stands for it. Mostly that is its own name."""


def finding_logits(
    scorer: ZeroShotScorer, image_embeds: Tensor, labels: Labels, prompts: Sequence[str] | None = None
) -> pd.DataFrame:
    flat = list(dict.fromkeys(label for own in labels.values() for label in own))
    logits = pd.DataFrame(scorer.logits(image_embeds, flat, prompts).numpy(), columns=flat)
    return pd.DataFrame({name: logits[list(own)].max(axis=1) for name, own in labels.items()})


def zero_shot(scorer: ZeroShotScorer, image_embeds: Tensor, truth: pd.DataFrame, labels: Labels) -> dict[str, Any]:
    """AUROC for each column of `truth`, with the model's own prompts and with new wording."""

    def aurocs(prompts: Sequence[str] | None) -> list[float | None]:
        logits = finding_logits(scorer, image_embeds, labels, prompts)
        return [auroc(truth[name].to_numpy(), logits[name].to_numpy()) for name in truth]

    own = aurocs(None)
    held_out = {" / ".join(pair): macro(aurocs(pair)) for pair in HELD_OUT_PROMPTS}
    return {
        "macro": {"auroc": macro(own)},
        "findings": {
            name: {"auroc": value, "present": int((truth[name] == 1).sum()), "absent": int((truth[name] == 0).sum())}
            for name, value in zip(truth, own, strict=True)
        },
        "held_out_prompts": {"auroc": macro(held_out.values()), "pairs": held_out},
    }


def retrieval(
    embedder: Embedder, image_embeds: Tensor, reports: Sequence[str], studies: Sequence[str]
) -> dict[str, Any]:
    """Recall in both directions. A study's report counts once, however many reconstructions it has."""
    groups = _interchangeable(reports, studies)
    distinct = np.flatnonzero(~pd.DataFrame({"report": reports, "study": studies}).duplicated()).tolist()
    volumes, texts = image_embeds.numpy(), embedder.texts([reports[index] for index in distinct]).numpy()
    recalls = {
        "text_to_volume": recall_at(texts, volumes, groups[distinct], groups, RECALL_KS),
        "volume_to_text": recall_at(volumes, texts, groups, groups[distinct], RECALL_KS),
    }
    named = {
        direction: {f"recall_at_{k}": value for k, value in values.items()} for direction, values in recalls.items()
    }
    return {**named, "volumes": len(volumes), "reports": len(texts)}


def _interchangeable(reports: Sequence[str], studies: Sequence[str]) -> NDArray[np.integer]:
    """A group number for each row, shared by rows of one study or with the same report."""
    by_text, _ = pd.factorize(pd.Series([" ".join(report.casefold().split()) for report in reports]))
    by_study, _ = pd.factorize(pd.Series(studies))
    count = len(reports)
    links = coo_array((np.ones(count), (by_text, count + by_study)), shape=(2 * count, 2 * count))
    return connected_components(links, directed=False)[1][by_text]
