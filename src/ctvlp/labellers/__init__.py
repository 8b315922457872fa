"""Labellers read findings out of reports. Importing this package loads no model and no torch."""

from ctvlp.labellers.base import Assertion, Labeller, as_labels, names_a_finding
from ctvlp.labellers.registry import LabellerSource, load_labeller, register_labeller
from ctvlp.labellers.rules import RuleLabeller

__all__ = [
    "Assertion",
    "Labeller",
    "LabellerSource",
    "RuleLabeller",
    "as_labels",
    "load_labeller",
    "names_a_finding",
    "register_labeller",
]
