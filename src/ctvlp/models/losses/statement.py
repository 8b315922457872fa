"""The statement loss: for each finding, a scan picks the true one of an "absent" and a "present" sentence.

    L = mean over studies and findings of CE([v · t_absent, v · t_present] / T, target)

It is one cross-entropy with three sources of targets: the reports (`statement`), the manifest's columns (`labels`), and
mined concepts (`concepts`, in concepts.py). See docs/methods/shared.md.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ctvlp.data.dataset.collator import Study
from ctvlp.data.manifest.columns import column_key
from ctvlp.errors import ManifestError, ReportError, warn
from ctvlp.labellers import Assertion, as_labels, names_a_finding
from ctvlp.models.contrastive.layers import unit
from ctvlp.models.losses.base import LossTerm
from ctvlp.models.losses.phrasings import draw_statements
from ctvlp.reports import swap_sides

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


def direction_overlap(statements: Tensor, pairs: Tensor | None = None) -> Tensor:
    """For each study, how alike its findings' directions from "absent" to "present" are: 0 if all are orthogonal.

    `statements` is (batch, findings, 2, dim). A text encoder starts with nearly one direction for every negation, and
    the scans cannot pull those apart until they tell the findings apart themselves. `pairs` (batch, findings, findings)
    marks those that count. By default all do.
    """
    directions = unit(statements[:, :, 1] - statements[:, :, 0])
    cosines = (directions @ directions.mT).to(directions.dtype)
    if pairs is not None:
        cosines = cosines * pairs
    return 2 * cosines.triu(1).square().sum((1, 2)) / statements.shape[1]


def statement_loss(similarities: Tensor, targets: Tensor, scale: Tensor, weights: Tensor | None = None) -> Tensor:
    """Weighted mean cross-entropy of each volume picking the true one of two statements about a finding.

    `similarities` is (batch, findings, 2), to the "absent" and the "present" sentence. `targets` is (batch, findings):
    0 absent, 1 present, -1 unknown. `weights` has the same shape, and by default is 1 wherever the target is known.
    """
    weights = (targets >= 0 if weights is None else weights).float()
    each = F.cross_entropy(scale * similarities.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="none")
    return (weights.flatten() * each).sum() / weights.sum().clamp(min=1e-6)


@dataclass
class StatementTerm(LossTerm):
    """The cross-entropy that the three terms share. A subclass's `inputs` supply the sentences and the targets.

    Those are `PREFIX_ids` and `PREFIX_mask` (batch, 2 × statements, tokens) and `PREFIX_targets` (batch, statements).
    `PREFIX_weights` (batch, statements) and `PREFIX_distinct` (batch, statements, statements) are optional.

    Args:
        overlap_weight: The weight, relative to this term's, of keeping the statements' directions distinct.
    """

    reads_scans = False
    prefix: ClassVar[str]
    overlap_name: ClassVar[str]
    overlap_weight: float = 0.0

    def drawn_inputs(
        self, findings: Sequence[str], targets: Tensor, rng: np.random.Generator, processor: Any
    ) -> dict[str, Tensor]:
        """The inputs for named findings, in wordings drawn at random. `targets` is (batch, findings)."""
        sentences = draw_statements(
            findings, processor.settings.prompts, len(targets), processor.settings.phrasings, rng
        )
        input_ids, mask = processor.encode_per_study(sentences, len(targets))
        return {f"{self.prefix}_ids": input_ids, f"{self.prefix}_mask": mask, f"{self.prefix}_targets": targets}

    def encode(self, batch: Mapping[str, Tensor], rows: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        prefix = self.prefix
        statements = model.embed_distinct(batch[f"{prefix}_ids"], batch[f"{prefix}_mask"]).unflatten(1, (-1, 2))
        encoded = {name: batch[name] for name in (f"{prefix}_targets", f"{prefix}_weights") if name in batch}
        encoded[f"{prefix}_similarities"] = (statements * rows["image_embeds"][:, None, None]).sum(-1)
        if self.overlap_weight:
            encoded[f"{prefix}_overlaps"] = direction_overlap(statements, batch.get(f"{prefix}_distinct"))
        return encoded

    def loss(self, rows: Mapping[str, Tensor], model: Any) -> Tensor:
        similarities, targets = rows[f"{self.prefix}_similarities"], rows[f"{self.prefix}_targets"]
        return statement_loss(similarities, targets, model.scale, rows.get(f"{self.prefix}_weights"))

    def weighted(self, rows: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        terms = super().weighted(rows, model)
        if self.overlap_weight:
            terms[self.overlap_name] = self.weight * self.overlap_weight * rows[f"{self.prefix}_overlaps"].mean()
        return terms


@dataclass
class StatementLoss(StatementTerm):
    """The term `statement`. Its targets are what the processor's labeller reads in each whole report."""

    name, prefix, overlap_name = "statement", "statement", "overlap"

    def __post_init__(self) -> None:
        self._named: list[bool] | None = []  # whether each report so far names a finding; None once judged

    def inputs(self, studies: Sequence[Study], rng: np.random.Generator, processor: Any) -> dict[str, Tensor]:
        if not (findings := processor.settings.findings):
            return {}
        assertions = processor.assertions([study.report for study in studies])
        targets = torch.from_numpy(as_labels(assertions, processor.settings.unmentioned_is_absent))
        names_finding = torch.from_numpy(names_a_finding(assertions))
        return self.drawn_inputs(findings, targets, rng, processor) | {"names_finding": names_finding}

    def encode(self, batch: Mapping[str, Tensor], rows: Mapping[str, Tensor], model: Any) -> dict[str, Tensor]:
        watched = {"names_finding": batch["names_finding"]} if "names_finding" in batch else {}
        return super().encode(batch, rows, model) | watched

    def loss(self, rows: Mapping[str, Tensor], model: Any) -> Tensor:
        if model.training and "names_finding" in rows:
            self.watch(rows["names_finding"].tolist())
        return super().loss(rows, model)

    def taught_findings(self, findings: Sequence[str]) -> Sequence[str]:
        return findings

    def check_data(self, dataset: "Dataset", processor: Any) -> None:
        """Say what the loss will teach, from a sample of the reports, and refuse it if most name no finding."""
        findings, self._named = processor.settings.findings, None
        sample = np.sort(np.random.default_rng(0).permutation(len(dataset))[:REPORTS_SAMPLED])
        assertions = processor.assertions(dataset.select_columns("report")[sample]["report"])
        if 2 * (named := names_a_finding(assertions).sum()) < len(assertions):
            raise ReportError(_too_few(named, len(assertions)), _REMEDY)
        affirmed = dict(zip(findings, (assertions == Assertion.PRESENT).sum(0), strict=True))
        counts = ", ".join(f"{name} ({count})" for name, count in affirmed.items())
        logger.info("The statement loss names these findings (affirmed, of %d reports): %s.", len(assertions), counts)
        if unknown := [name for name in findings if not processor.labeller.knows(name)]:
            logger.info("Not in the vocabulary, so matched only by name: %s.", ", ".join(unknown))
        if never := [name for name, count in affirmed.items() if not count]:
            message = (
                f"None of {len(assertions)} reports affirms {', '.join(never)}, so the model cannot learn to find it."
            )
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


@dataclass
class LabelLoss(StatementTerm):
    """The term `labels`. It teaches findings from their columns, and ignores blank cells.

    Args:
        findings: Those to teach. By default all of the processor's.
    """

    name, prefix, overlap_name = "labels", "labelled", "label_overlap"
    findings: list[str] | None = None

    def inputs(self, studies: Sequence[Study], rng: np.random.Generator, processor: Any) -> dict[str, Tensor]:
        findings = self.taught_findings(processor.settings.findings)
        _refuse_mirrored_sides(findings, processor)
        columns = _columns(list(studies[0].row), findings)
        cells = [[study.row[column] for column in columns] for study in studies]
        targets = torch.tensor([[int(cell) if cell in (0, 1) else -1 for cell in row] for row in cells])
        return self.drawn_inputs(findings, targets, rng, processor)

    def taught_findings(self, findings: Sequence[str]) -> Sequence[str]:
        return self.findings or findings

    def check_data(self, dataset: "Dataset", processor: Any) -> None:
        findings = self.taught_findings(processor.settings.findings)
        _refuse_mirrored_sides(findings, processor)
        for column in _columns(dataset.column_names, findings):
            if not {0, 1} <= set(dataset[column][:]):
                cause = f"the label loss needs training rows with and without {column!r}"
                raise ManifestError(cause, "Fill in that column, or choose the others with data.findings.")


def _columns(names: Sequence[str], findings: Sequence[str]) -> list[str]:
    by_key = {column_key(name): name for name in names}
    if missing := [name for name in findings if column_key(name) not in by_key]:
        remedy = "Add a column of 1, 0 and blanks for each finding, or choose among the columns with data.findings."
        raise ManifestError(f"the label loss finds no column {missing[0]!r}", remedy)
    return [by_key[column_key(name)] for name in findings]


def _refuse_mirrored_sides(findings: Sequence[str], processor: Any) -> None:
    sided = [name for name in findings if swap_sides(name) != name]
    if sided and (processor.augmentation.flip_left_right or processor.augmentation.reorient):
        remedy = "Set processor.augmentation.flip_left_right and reorient to 0."
        raise ManifestError(f"the label {sided[0]!r} names a side, and would be wrong for a mirrored scan", remedy)


def _too_few(named: int, reports: int) -> str:
    return (
        f"only {named} of {reports} reports name any of the findings, so the statement loss would teach that "
        "everyone is healthy"
    )
