"""What is read off the training reports before the first step: their concepts, and whether they fit."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ctvlp.core.progress import Progress
from ctvlp.errors import ReportError, warn
from ctvlp.models.contrastive.chunking import Chunker
from ctvlp.models.losses import build_terms
from ctvlp.models.losses.concepts import ConceptLoss
from ctvlp.reports.concepts import Concepts, mine_concepts

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

_FOR_THE_RECORD = 5000
"""The reports that are mined without the concept loss, only to tell later which labels have support."""
_MEASURED = 500
_LARGE_SHARE = 0.25
_SHOWN = 5


def _sample(dataset: "Dataset", count: int, columns: Sequence[str]) -> dict[str, list[Any]]:
    rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:count])
    return dataset.select_columns([name for name in columns if name in dataset.column_names])[rows]


def training_concepts(dataset: "Dataset", loss_terms: dict[str, Any], progress: Progress | None) -> Concepts:
    """Mine the training rows, and refuse them if the concept loss is on and cannot read most of them."""
    terms: list[Any] = build_terms({ConceptLoss.name: loss_terms.get(ConceptLoss.name, 0)})
    term = terms[0] if terms else ConceptLoss(max_reports=_FOR_THE_RECORD)
    rows = _sample(dataset, term.max_reports, ("report", "patient"))
    concepts = mine_concepts(rows["report"], rows.get("patient"), min_patients=term.min_patients, progress=progress)
    if not terms:
        return concepts
    off = "switch it off (model.loss_terms.concepts=0)"
    if 2 * concepts.unread > (reports := len(set(rows["report"]))):
        cause = (
            f"{concepts.unread} of {reports} reports are not in English, so the concept loss would miss their negations"
        )
        raise ReportError(cause, f"Translate them, teach named findings with processor.labeller, or {off}.")
    if concepts.statements:
        taught = list(dict.fromkeys(concepts[at].name for at, _ in concepts.statements))
        logger.info("The concept loss teaches %d concepts, such as %s.", len(taught), ", ".join(taught[:_SHOWN]))
    else:
        warn(
            f"No phrase tells {term.min_patients} or more patients from the rest, so the concept loss teaches nothing. "
            f"Add patients, name findings with data.findings, or {off}."
        )
    return concepts


def warn_if_truncated(dataset: "Dataset", chunker: Chunker) -> None:
    """A step reads only as many of a report's sentences as fit."""
    reports = _sample(dataset, _MEASURED, ("report",))["report"]
    lengths = np.array(list(map(len, chunker.tokenizer(reports, verbose=False)["input_ids"])))
    if (share := np.mean(lengths > chunker.limit)) > _LARGE_SHARE:
        lost = (lengths - chunker.limit).clip(0).sum() / lengths.sum()
        warn(
            f"{share:.0%} of the training reports are longer than {chunker.limit} tokens, so each step leaves out "
            f"about {lost:.0%} of the text, in random sentences. Nine in ten fit in {np.quantile(lengths, 0.9):.0f} "
            "tokens: raise processor.max_text_length, as far as the text encoder allows."
        )
