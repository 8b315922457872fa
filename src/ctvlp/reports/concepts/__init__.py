"""What reports say of their scans, found without a list of findings."""

from ctvlp.reports.concepts.concepts import Concept, Concepts, Statement
from ctvlp.reports.concepts.mining import mine_concepts

__all__ = ["Concept", "Concepts", "Statement", "mine_concepts"]
