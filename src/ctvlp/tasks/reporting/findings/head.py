"""The layer that scores a scan's findings, its training targets, and the list that the language model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctvlp.data.dataset.rows import Row
from ctvlp.models.contrastive.layers import adaptive_pool
from ctvlp.reports import Finding, Vocabulary, parse_report

UNMENTIONED, DENIED, PRESENT, HEDGED = range(4)
"""A finding's state in the list. `HEDGED` occurs only in training reports."""
STATE_WORDS = ("none", "no", "yes", "possible")
DIGITS = 3
"""The decimals of a score in a result. Further ones would differ with the batch size."""
COLUMNS = {"presence": slice(0, 1), "side": slice(1, 4), "severity": slice(4, 7), "size": slice(7, 8)}
"""Each finding's outputs: its log-odds, a logit for each side and each severity, and the log of its size in mm."""


@dataclass
class Findings:
    """Each of these has the shape (scans, findings). The last three hold only where a finding is `present`."""

    scores: Tensor
    present: Tensor
    sides: Tensor
    sizes: Tensor
    severities: Tensor


class FindingsHead(nn.Module):
    """Its weights are buffers, since `fit_findings` solves for them and no optimiser may move them."""

    mean: Tensor
    weight: Tensor
    bias: Tensor
    absent_states: Tensor
    """How each finding is listed when it is absent: as `DENIED` if the training reports often deny it."""

    def __init__(self, findings: int, embedding_size: int, channels: int) -> None:
        super().__init__()
        features, outputs = embedding_size + channels, COLUMNS["size"].stop
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("weight", torch.zeros(findings, outputs, features))
        self.register_buffer("bias", torch.zeros(findings, outputs))
        self.register_buffer("absent_states", torch.full((findings,), UNMENTIONED))

    @staticmethod
    def features(feature_map: Tensor, embedding: Tensor) -> Tensor:
        """The scan's unit vector, and the difference between its two sides, which pooling may have lost."""
        halves = adaptive_pool(feature_map.float(), (1, 1, 2), torch.mean).flatten(2)
        return torch.cat([F.normalize(embedding.float(), dim=-1), halves[..., 0] - halves[..., 1]], dim=1)

    def forward(self, features: Tensor, threshold: float) -> Findings:
        with torch.autocast(features.device.type, enabled=False):
            outputs = F.linear(features - self.mean.float(), self.weight.float().flatten(0, 1))
        outputs = outputs.unflatten(1, self.bias.shape) + self.bias.float()
        presence, sides, severities, size = (outputs[..., columns] for columns in COLUMNS.values())
        scores = presence[..., 0].sigmoid()
        return Findings(scores, scores >= threshold, sides.argmax(-1), size[..., 0].exp(), severities.argmax(-1))


def stated_findings(report: str, row: Row, names: Sequence[str], vocabulary: Vocabulary) -> list[Finding]:
    """The findings in the report; or in the row's columns, if the parser cannot read it, as in another language."""
    parsed = parse_report(report, names, vocabulary, organs=())
    return [
        found if parsed.recognised and found.covered else Finding(row.get(name) == 1, covered=row.get(name) in (0, 1))
        for name, found in parsed.findings.items()
    ]


def state_of(found: Finding) -> int:
    return HEDGED if found.uncertain else PRESENT if found.present else DENIED if found.mentioned else UNMENTIONED
