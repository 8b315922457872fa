"""Radiology reports: their sections, sentences, organs, findings and burden."""

from ctvlp.reports.parsing import MAX_REPORT_LENGTH, Finding, Report, parse_report
from ctvlp.reports.sections import plain_text
from ctvlp.reports.sentences import split_sentences
from ctvlp.reports.sides import has_sided_anatomy, swap_sides
from ctvlp.reports.targets import descriptive_text
from ctvlp.reports.vocabulary import CT_RATE_FINDINGS, MERLIN_FINDINGS, Vocabulary

__all__ = [
    "CT_RATE_FINDINGS",
    "MAX_REPORT_LENGTH",
    "MERLIN_FINDINGS",
    "Finding",
    "Report",
    "Vocabulary",
    "descriptive_text",
    "has_sided_anatomy",
    "parse_report",
    "plain_text",
    "split_sentences",
    "swap_sides",
]
