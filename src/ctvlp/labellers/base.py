"""What every labeller is."""

import copy
import hashlib
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ctvlp.core.progress import Progress
from ctvlp.errors import ModelError, ReportError
from ctvlp.reports import CT_RATE_FINDINGS, MAX_REPORT_LENGTH, Vocabulary, parse_report, plain_text, split_sentences

NORMAL_REPORT = "CT of the chest, abdomen and head. All organs look healthy. This is a normal study."
_NAMES_HEALTH = re.compile("normal|clear|unremarkable|health|^no ", re.IGNORECASE)
_LEAST_RIGHT = 0.8


class Assertion(IntEnum):
    """What a report says of a finding. The first three are a manifest's 1, 0 and -1, as in CheXpert."""

    PRESENT = 1
    ABSENT = 0
    UNCERTAIN = -1
    UNMENTIONED = 2
    UNREAD = 3
    """The labeller has no answer, as for a report in another language. It never counts as absent."""


class Labeller:
    """Reads findings out of reports, for `ctvlp label`, the statement loss and the clinical F1.

    A subclass writes `label`; the rest has defaults. Callers use `read`.

    Args:
        source: What the user named, if `accepts` took it: a file, a model or an address. `None` if they gave the
            labeller's registered name.
        device: Where a model should run, if there is one.

    Attributes:
        default_findings: What it labels when the user names no finding.
        takes_any_finding: False if it can label only those.
        batch_size: The most reports in one call of `label`.

    Example:
        >>> class Keywords(Labeller):
        ...     def label(self, texts, findings):
        ...         return [[name.lower() in text.lower() for name in findings] for text in texts]
        >>> Keywords().read(["Mild emphysema."], ["Emphysema", "Atelectasis"])
        array([[1, 0]], dtype=int8)
    """

    default_findings: Sequence[str] = CT_RATE_FINDINGS
    takes_any_finding = True
    batch_size = 256

    def __init__(self, source: Any = None, *, device: Any = None) -> None:
        self.source, self.device = source, device

    def label(self, texts: Sequence[str], findings: Sequence[str]) -> ArrayLike:
        """Label some reports. None is empty or comes twice.

        Args:
            texts: The reports, as plain text.
            findings: The findings' names.

        Returns:
            An `Assertion` for each, (texts, findings). `True` and `False` serve for present and absent.
        """
        raise NotImplementedError

    def for_region(self, region: str) -> "Labeller":
        """This labeller for "chest", "abdomen" or "head": the region's findings become its default, if it takes any."""
        findings = Vocabulary.default().for_region(region).default_findings
        if not self.takes_any_finding:
            raise ReportError(f"{self.description} has a fixed list of findings", "Leave out --region.")
        labeller = copy.copy(self)
        labeller.default_findings = findings
        return labeller

    @classmethod
    def accepts(cls, source: str) -> bool:
        """Whether this kind of labeller should open `source`, which is no labeller's registered name."""
        return False

    @property
    def description(self) -> str:
        """How results name it. It holds no path or address."""
        return f"the labeller {type(self).__name__}"

    @property
    def provenance(self) -> dict[str, Any]:
        """What a labelled manifest's sidecar records of it."""
        return {"with": self.description}

    def knows(self, finding: str) -> bool:
        """False for a finding that it can only guess at. It raises for one that it cannot label at all."""
        return True

    def check(self, findings: Sequence[str]) -> None:
        """Try the labeller on reports whose labels are known, before its labels are trusted.

        Args:
            findings: What it will be asked about.

        Raises:
            ModelError: If under 80% of its answers are right in any of its `trials`.
        """
        for kind, cases in self.trials(findings):
            wrong = [case for case in cases if (self.read([case[0]], [case[1]])[0, 0] == Assertion.PRESENT) != case[2]]
            if len(cases) - len(wrong) < _LEAST_RIGHT * len(cases):
                report, finding, is_present = wrong[0]
                cause = (
                    f"{self.description} is wrong in {len(wrong)} of {len(cases)} trials on {kind}. For example, it "
                    f"{'misses' if is_present else 'finds'} {finding!r} in {report!r}"
                )
                raise ModelError(cause, "Its labels would be wrong. Choose a larger instruction model, or the rules.")

    def trials(self, findings: Sequence[str]) -> Iterator[tuple[str, list[tuple[str, str, bool]]]]:
        """Each kind of trial that `check` runs, with its cases: a report, a finding, and whether that is present."""
        if self.takes_any_finding:
            names = [name for name in findings if not _NAMES_HEALTH.search(name)]
            yield "a normal report", [(NORMAL_REPORT, name, False) for name in names]

    def notes(self, texts: Sequence[str], findings: Sequence[str]) -> list[str]:
        """What a reader of its labels for these reports should know."""
        return []

    def evidence(self, text: str, finding: str) -> str:
        """The sentences behind a report's label: by default those that get the same label by themselves."""
        whole = self.read([text], [finding])
        if not names_a_finding(whole)[0]:
            return ""
        sentences = split_sentences(text)
        return " ".join(compress(sentences, self.read(sentences, [finding])[:, 0] == whole[0, 0]))

    def release(self) -> None:
        """Free the memory of its model, as before training starts. It must still be able to label."""

    def read(self, texts: Sequence[str], findings: Sequence[str], progress: Progress | None = None) -> NDArray[np.int8]:
        """`label` in batches, with its answers checked and remembered, so that no report is labelled twice.

        Args:
            texts: Any number of reports. One without a letter or a digit is `UNREAD`.
            findings: The findings' names.
            progress: Called with (done, total), in new reports.

        Returns:
            The value of an `Assertion` for each, (texts, findings).
        """
        answers = self._answers.setdefault(findings := tuple(findings), {})
        keys = [hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest() for text in texts]
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in answers}
        waiting = [key for key, text in new.items() if findings and any(map(str.isalnum, text))]
        for start in range(0, len(waiting), self.batch_size):
            batch = waiting[start : start + self.batch_size]
            given = np.array(self.label([plain_text(new[key]) for key in batch], findings), dtype=object)
            if given.shape != (len(batch), len(findings)) or not np.isin(given, list(Assertion)).all():
                cause = f"{self.description} did not give an Assertion for each report and finding"
                raise ReportError(cause, "Its `label` must return a row for each report, and no probabilities.")
            answers.update(zip(batch, map(bytes, given.astype(np.int8)), strict=True))
            if progress:
                progress(start + len(batch), len(waiting))
        unread = bytes([Assertion.UNREAD] * len(findings))
        rows = np.frombuffer(bytearray().join(answers.get(key, unread) for key in keys), np.int8)
        return rows.reshape(len(keys), len(findings))

    @cached_property
    def _answers(self) -> dict[tuple[str, ...], dict[bytes, bytes]]:
        return {}


def as_labels(assertions: NDArray[np.int8], unmentioned_is_absent: bool = True) -> NDArray[np.int64]:
    """Training targets of the same shape: 1 for present, 0 for absent, and -1 where a report gives no answer."""
    absent = (assertions == Assertion.ABSENT) | (unmentioned_is_absent & (assertions == Assertion.UNMENTIONED))
    return np.where(assertions == Assertion.PRESENT, 1, np.where(absent, 0, -1))


def without_unassessed(answers: ArrayLike, texts: Sequence[str], findings: Sequence[str]) -> NDArray[np.int8]:
    """A model's answers, (texts, findings), with `UNREAD` for "absent" where a report says that it was not assessed."""
    rows = np.array(answers, np.int8)
    names = [name for name in findings if any(map(str.isalnum, name))]
    for row, text in zip(rows, texts, strict=True):
        if len(text) <= MAX_REPORT_LENGTH:
            parsed = parse_report(text, names, organs=()).findings
            unassessed = np.array([name in parsed and not parsed[name].assessed for name in findings])
            row[unassessed & np.isin(row, [Assertion.ABSENT, Assertion.UNMENTIONED])] = Assertion.UNREAD
    return rows


def names_a_finding(assertions: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Whether each report speaks of any of the findings, (texts,)."""
    return np.asarray(np.isin(assertions, [Assertion.PRESENT, Assertion.ABSENT, Assertion.UNCERTAIN]).any(axis=1))
