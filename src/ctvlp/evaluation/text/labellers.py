"""What reads the findings out of a report: ctvlp's parser, or a Hugging Face classifier."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification

from ctvlp.errors import InputError, InputWarning, ModelError
from ctvlp.evaluation.text.pairs import is_empty
from ctvlp.evaluation.text.readers import Device, Reader
from ctvlp.files import StrPath
from ctvlp.progress import Progress
from ctvlp.reports import CT_RATE_FINDINGS, Vocabulary, parse_report
from ctvlp.reports.schema import name_key

ABSENT, PRESENT, HEDGED, UNREAD = range(4)
_REPORTS_AT_ONCE = 256


@dataclass(frozen=True)
class Labels:
    """`stances` has a row for each report and a column for each finding."""

    findings: tuple[str, ...]
    stances: NDArray[np.uint8]
    notes: list[str]


class ParserLabeller:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def label(self, reports: Sequence[str], findings: tuple[str, ...] | None, progress: Progress) -> Labels:
        findings = findings or CT_RATE_FINDINGS
        rows = []
        for done, report in enumerate(reports, 1):
            rows.append(_parse(report, findings, self.vocabulary))
            progress(done, len(reports))
        notes = ["Clinical scores use ctvlp's report parser on both candidates and references."]
        if unknown := [name for name in findings if not self.vocabulary.knows(name)]:
            notes.append(f"Not in the parser's vocabulary, so matched by their own words: {', '.join(unknown)}.")
        return Labels(findings, np.frombuffer(b"".join(rows), np.uint8).reshape(-1, len(findings)), notes)


# A shuffled baseline, or a second model, is scored on reports that have been read already.
@lru_cache(maxsize=2**17)
def _parse(text: str, findings: tuple[str, ...], vocabulary: Vocabulary) -> bytes:
    report = parse_report(text, findings, vocabulary, organs=())
    if not report.recognised:
        return bytes([UNREAD] * len(findings))
    return bytes(HEDGED if found.uncertain else found.present for found in report.findings.values())


class ClassifierLabeller:
    """A sequence classifier whose labels are findings. A long report has every label that any piece of it has.

    Args:
        source: A folder or a repo id.
        multi_label: Whether each label has its own sigmoid. By default the config's `problem_type` says.
        threshold: The probability from which such a label is present.
    """

    def __init__(
        self, source: StrPath, *, multi_label: bool | None = None, threshold: float = 0.5, device: Device = None
    ) -> None:
        if not 0 < threshold < 1:
            raise InputError(f"the threshold is {threshold}", "Give a probability between 0 and 1.")
        self._reader, self.threshold = Reader(AutoModelForSequenceClassification, source, device), threshold
        config = self._reader.model.config
        self.labels: tuple[str, ...] = tuple(config.id2label[index] for index in range(config.num_labels))
        if multi_label is None:
            multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
            if not multi_label and config.problem_type is None:
                warnings.warn(
                    f"{source} has no problem_type, so its labels are taken to exclude each other. If a report can "
                    "have several, pass ClassifierLabeller(source, multi_label=True).",
                    InputWarning,
                    stacklevel=2,
                )
        self.multi_label = multi_label

    def label(self, reports: Sequence[str], findings: tuple[str, ...] | None, progress: Progress) -> Labels:
        findings = findings or self.labels
        columns = self._columns(findings)
        stances, split = np.full((len(reports), len(self.labels)), UNREAD, np.uint8), 0
        written = [row for row, report in enumerate(reports) if not is_empty(report)]
        stances[written] = ABSENT
        for start in range(0, len(written), _REPORTS_AT_ONCE):
            block = written[start : start + _REPORTS_AT_ONCE]
            pieces = [self._reader.pieces(reports[row]) for row in block]
            split += sum(len(own) > 1 for own in pieces)
            owners = np.repeat(block, [len(own) for own in pieces])
            for batch, output in self._reader.run([piece for own in pieces for piece in own]):
                rows, found = self._decide(output.logits).cpu().numpy().nonzero()
                stances[owners[batch][rows], found] = PRESENT
            progress(start + len(block), len(written))
        note = f"Clinical scores use the classifier {self._reader.name} on both candidates and references."
        return Labels(findings, stances[:, columns], [note, *self._reader.notes_on_length(split)])

    def _decide(self, logits: torch.Tensor) -> torch.Tensor:
        if self.multi_label:
            return logits.sigmoid() >= self.threshold
        return torch.nn.functional.one_hot(logits.argmax(1), len(self.labels))

    def _columns(self, findings: tuple[str, ...]) -> list[int]:
        known = {name_key(label): index for index, label in enumerate(self.labels)}
        if missing := [name for name in findings if name_key(name) not in known]:
            remedy = f"Choose findings among {', '.join(self.labels)}, or name its labels in the config's id2label."
            raise ModelError(f"has no label {missing[0]!r}", remedy, source=self._reader.name)
        return [known[name_key(name)] for name in findings]


Labeller = ParserLabeller | ClassifierLabeller


def as_labeller(source: Labeller | Vocabulary | StrPath | None, device: Device = None) -> Labeller:
    if isinstance(source, Labeller):
        return source
    if source is None or isinstance(source, Vocabulary):
        return ParserLabeller(source or Vocabulary.default())
    if Path(source).suffix.lower() in (".yaml", ".yml"):
        return ParserLabeller(Vocabulary.load(source))
    return ClassifierLabeller(source, device=device)
