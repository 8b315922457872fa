"""The statement loss: for each finding, a scan picks the true one of an "absent" and a "present" sentence."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ctvlp.data.dataset.collator import Study
from ctvlp.errors import ReportError, warn
from ctvlp.labellers import Assertion, as_labels, names_a_finding
from ctvlp.models.losses.base import LossTerm
from ctvlp.models.losses.contrastive import direction_overlap, statement_loss
from ctvlp.models.losses.phrasings import draw_statements

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

REPORTS_SAMPLED = 1000
REPORTS_WATCHED = 200
"""A plain training loop, which nothing checks beforehand, is judged once on this many reports."""
_REMEDY = (
    "Name findings that these reports discuss (data.findings), give a vocabulary in their wording "
    "(processor.vocabulary), or switch the loss off (model.statement_weight=0)."
)


@dataclass
class StatementLoss(LossTerm):
    """The terms `statement` and `overlap`. A config's `statement_weight` and `overlap_weight` set them.

    Args:
        overlap_weight: The weight, relative to this term's, of keeping the findings' statements distinct.
    """

    name = "statement"
    overlap_weight: float = 0.0

    def __post_init__(self) -> None:
        self._named: list[bool] | None = []  # whether each report so far names a finding; None once judged

    def inputs(self, studies: Sequence[Study], rng: np.random.Generator, processor: Any) -> dict[str, Tensor]:
        settings = processor.settings
        if not settings.findings:
            return {}
        said = processor.assertions([study.report for study in studies])
        sentences = draw_statements(settings.findings, settings.prompts, len(studies), settings.phrasings, rng)
        input_ids, mask = processor.encode_per_study(sentences, len(studies))
        return {
            "statement_ids": input_ids,
            "statement_mask": mask,
            "statement_targets": torch.from_numpy(as_labels(said, settings.unmentioned_is_absent)),
            "names_finding": torch.from_numpy(names_a_finding(said)),
        }

    def encode(self, batch: Mapping[str, Tensor], rows: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        statements = model.embed_distinct(batch["statement_ids"], batch["statement_mask"]).unflatten(1, (-1, 2))
        own = {name: batch[name] for name in ("statement_targets", "names_finding") if name in batch}
        own["statement_similarities"] = (statements * rows["image_embeds"][:, None, None]).sum(-1)
        return own | ({"statement_overlap": direction_overlap(statements)} if self.overlap_weight else {})

    def loss(self, rows: Mapping[str, Tensor], model: Any) -> Tensor:
        if model.training and "names_finding" in rows:
            self.watch(rows["names_finding"].tolist())
        return statement_loss(rows["statement_similarities"], rows["statement_targets"], model.scale)

    def weighted(self, rows: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        terms = super().weighted(rows, model)
        if self.overlap_weight:
            terms["overlap"] = self.weight * self.overlap_weight * rows["statement_overlap"].mean()
        return terms

    def taught_findings(self, findings: Sequence[str]) -> Sequence[str]:
        return findings

    def check_data(self, dataset: "Dataset", processor: Any) -> None:
        """Say what the loss will teach, from a sample of the reports, and refuse it if most name no finding."""
        findings, self._named = processor.settings.findings, None
        sample = np.sort(np.random.default_rng(0).permutation(len(dataset))[:REPORTS_SAMPLED])
        said = processor.assertions(dataset.select_columns("report")[sample]["report"])
        if 2 * (named := names_a_finding(said).sum()) < len(said):
            raise ReportError(_too_few(named, len(said)), _REMEDY)
        affirmed = dict(zip(findings, (said == Assertion.PRESENT).sum(0), strict=True))
        counts = ", ".join(f"{name} ({count})" for name, count in affirmed.items())
        logger.info("The statement loss names these findings (affirmed, of %d reports): %s.", len(said), counts)
        if unknown := [name for name in findings if not processor.labeller.knows(name)]:
            logger.info("Not in the vocabulary, so matched only by their own words: %s.", ", ".join(unknown))
        if never := [name for name, count in affirmed.items() if not count]:
            message = f"None of {len(said)} reports affirms {', '.join(never)}, so the model cannot learn to find it."
            warn(f"{message} Choose the findings with data.findings.")

    def watch(self, names_finding: Iterable[bool]) -> None:
        """Judge a run by its first reports. They are only a sample, so it is stopped only if none names a finding."""
        if self._named is None:
            return
        self._named.extend(names_finding)
        if (reports := len(self._named)) >= REPORTS_WATCHED:
            named, self._named = sum(self._named), None
            if not named:
                raise ReportError(_too_few(named, reports), _REMEDY)
            if reports - 2 * named > 3 * reports**0.5:  # three standard deviations below a half
                warn(f"So far {_too_few(named, reports)}. {_REMEDY}")


def _too_few(named: int, reports: int) -> str:
    return (
        f"only {named} of {reports} reports name any of the findings, so the statement loss would teach that "
        "everyone is healthy"
    )
