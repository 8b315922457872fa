"""A Hugging Face text classifier, as a labeller."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from transformers import AutoModelForSequenceClassification

from ctvlp.core.files import StrPath
from ctvlp.errors import InputError, ModelError
from ctvlp.labellers.base import Labeller, without_unassessed
from ctvlp.models.text_reader import Device, Reader
from ctvlp.reports.words import name_key


class ClassifierLabeller(Labeller):
    """A sequence classifier whose labels are findings. A long report has every label that any piece of it has.

    Args:
        source: A folder or a repo id.
        multi_label: Whether each label has a sigmoid, not a shared softmax. By default from `problem_type`.
        threshold: The probability from which such a label is present.
        device: By default a GPU, if there is one.

    Example:
        >>> labeller = ClassifierLabeller("my-radbert", multi_label=True)
        >>> labeller.read(["Mild emphysema."], labeller.default_findings)
    """

    takes_any_finding = False

    def __init__(
        self,
        source: StrPath | None = None,
        *,
        multi_label: bool | None = None,
        threshold: float = 0.5,
        device: Device = None,
    ) -> None:
        if source is None:
            raise ModelError("no classifier is named", "Give its folder or repo id as the labeller.")
        if not 0 < threshold < 1:
            raise InputError(f"the threshold is {threshold}", "Give a probability between 0 and 1.")
        self._reader, self.threshold = Reader(AutoModelForSequenceClassification, source, device), threshold
        config = self._reader.model.config
        self.default_findings = self.labels = tuple(config.id2label[index] for index in range(config.num_labels))
        if multi_label is None:
            multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
            if not multi_label and config.problem_type is None:
                remedy = (
                    'Set "problem_type" in its config.json to "multi_label_classification" if a report can have '
                    'several, or else to "single_label_classification". In Python, pass multi_label=True or False.'
                )
                raise ModelError("does not say whether its labels exclude each other", remedy, source=source)
        self.multi_label = multi_label

    def label(self, texts: Sequence[str], findings: Sequence[str]) -> NDArray[np.int8]:
        columns = list(map(self._column, findings))
        pieces = list(map(self._reader.pieces, texts))
        owners = np.repeat(np.arange(len(texts)), list(map(len, pieces)))
        present = np.zeros((len(texts), len(self.labels)), bool)
        for batch, output in self._reader.run([piece for report in pieces for piece in report]):
            if self.multi_label:
                rows, found = (output.logits.sigmoid() >= self.threshold).cpu().numpy().nonzero()
            else:
                rows, found = np.arange(len(batch)), output.logits.argmax(1).cpu().numpy()
            present[owners[batch][rows], found] = True
        return without_unassessed(present[:, columns], texts, findings)

    @property
    def description(self) -> str:
        return f"the classifier {self._reader.name}"

    def knows(self, finding: str) -> bool:
        return self._column(finding) >= 0

    def notes(self, texts: Sequence[str], findings: Sequence[str]) -> list[str]:
        return self._reader.notes_on_length(sum(len(self._reader.pieces(text)) > 1 for text in set(texts)))

    def _column(self, finding: str) -> int:
        known = {name_key(label): index for index, label in enumerate(self.labels)}
        if name_key(finding) not in known:
            remedy = f"Choose findings among {', '.join(self.labels)}, or name its labels in the config's id2label."
            raise ModelError(f"has no label {finding!r}", remedy, source=self._reader.name)
        return known[name_key(finding)]
