"""What a training row says of each finding."""

from collections.abc import Sequence

from ctvlp.data.dataset.rows import Row
from ctvlp.reports import Finding, Vocabulary, parse_report
from ctvlp.tasks.reporting.findings.head import DENIED, HEDGED, PRESENT, UNMENTIONED


def stated_findings(report: str, row: Row, names: Sequence[str], vocabulary: Vocabulary) -> list[Finding]:
    """The report decides. Where the parser cannot read it, as in another language, the row's finding column does."""
    parsed = parse_report(report, names, vocabulary, organs=())
    return [
        found if parsed.recognised and found.covered else Finding(row.get(name) == 1, covered=row.get(name) in (0, 1))
        for name, found in parsed.findings.items()
    ]


def state_of(found: Finding) -> int:
    return HEDGED if found.uncertain else PRESENT if found.present else DENIED if found.mentioned else UNMENTIONED
