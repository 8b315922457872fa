"""ctvlp's report parser, as a labeller."""

from collections.abc import Sequence
from typing import Any

from ctvlp.core.files import StrPath
from ctvlp.labellers.base import Assertion, Labeller
from ctvlp.reports import Finding, Vocabulary, parse_report


class RuleLabeller(Labeller):
    """Labels with `parse_report`. A report that it does not recognise is `UNREAD`, as is another region's silence.

    Args:
        source: A `Vocabulary` or its YAML file. By default English chest CT.
        device: Not used.

    Example:
        >>> RuleLabeller().read(["Effusion cannot be excluded."], ["Pleural effusion", "Emphysema"])
        array([[-1,  2]], dtype=int8)
    """

    def __init__(self, source: Vocabulary | StrPath | None = None, *, device: Any = None) -> None:
        if not isinstance(source, Vocabulary):
            source = Vocabulary.load(source) if source else Vocabulary.default()
        self.vocabulary = source
        self.default_findings = self.vocabulary.default_findings

    def label(self, texts: Sequence[str], findings: Sequence[str]) -> list[list[Assertion]]:
        reports = (parse_report(text, findings, self.vocabulary, organs=()) for text in texts)
        return [
            [_assertion(report.findings[name]) if report.recognised else Assertion.UNREAD for name in findings]
            for report in reports
        ]

    def for_region(self, region: str) -> Labeller:
        return type(self)(self.vocabulary.for_region(region))

    @classmethod
    def accepts(cls, source: str) -> bool:
        return source.lower().endswith((".yaml", ".yml"))

    @property
    def description(self) -> str:
        return "ctvlp's report parser"

    @property
    def provenance(self) -> dict[str, Any]:
        return super().provenance | {"vocabulary": self.vocabulary.fingerprint}

    def knows(self, finding: str) -> bool:
        return self.vocabulary.knows(finding)

    def evidence(self, text: str, finding: str) -> str:
        return parse_report(text, [finding], self.vocabulary, organs=()).findings[finding].evidence

    def notes(self, texts: Sequence[str], findings: Sequence[str]) -> list[str]:
        unknown = ", ".join(name for name in findings if not self.knows(name))
        return [f"Not in the parser's vocabulary, so matched by their own words: {unknown}."] if unknown else []


def _assertion(finding: Finding) -> Assertion:
    if not finding.covered:
        return Assertion.UNREAD
    if finding.uncertain:
        return Assertion.UNCERTAIN
    return Assertion(finding.present) if finding.mentioned else Assertion.UNMENTIONED
