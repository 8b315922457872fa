"""Which columns are findings, and their values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ctvlp.data.checks.problems import Problem, problem
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, MISSING, column_key
from ctvlp.reports import CT_RATE_FINDINGS

if TYPE_CHECKING:  # `ctvlp label` starts without it
    from datasets import Dataset, DatasetDict

FINDING_CLASSES = ["absent", "present"]
UNKNOWN = -1
_NOT_FINDINGS = (*KNOWN_COLUMNS, "thickness", "age")  # an import may fill these with nothing but 1
STRAY = -2
_STRAY_SHARE = 0.05

_WORDS = {
    **dict.fromkeys(["yes", "y", "true", "present", "positive", "wahr", "vrai", "verdadero"], 1),
    **dict.fromkeys(["no", "n", "false", "absent", "negative", "falsch", "faux", "falso"], 0),
    **dict.fromkeys([*MISSING, "unknown", "uncertain", "?"], UNKNOWN),
}
_NUMBER = r"[+-]?[01](?:[.,]0+)?(?:e[+-]?0+)?"


def finding_names(dataset: "Dataset | DatasetDict") -> list[str]:
    """The finding columns of a dataset.

    Args:
        dataset: What `load_studies` returned, or one of its splits.

    Returns:
        Their names, in order.

    Example:
        >>> finding_names(load_studies("manifest.csv"))
        ['Emphysema', 'Lung nodule']
    """
    splits = dataset.values() if isinstance(dataset, dict) else [dataset]
    features = [item for split in splits for item in split.features.items()]
    return list(dict.fromkeys(name for name, kind in features if getattr(kind, "names", None) == FINDING_CLASSES))


def read_findings(
    frame: pd.DataFrame, declared: Sequence[str] | None, source: str
) -> tuple[dict[str, np.ndarray], list[Problem]]:
    """The values (1, 0, -1) of the `declared` columns, or else of each column that looks like a finding."""
    candidates = [name for name in frame.columns if name not in _NOT_FINDINGS and not name.startswith("Unnamed: ")]
    findings, problems = {}, []
    for name in candidates if declared is None else declared:
        values = finding_values(frame[name])
        strays = np.flatnonzero(values == STRAY)
        labelled = np.count_nonzero(values >= 0)
        if len(strays):
            if declared is None and labelled < len(strays) and not _names_a_finding(name):
                continue
            cells = [f"{value[:40]!r} in row {row + 1}" for row, value in frame[name].iloc[strays].items()]
            cause = f"the column {name!r} holds values other than 1, 0, -1 and blank"
            remedy = "Correct them, or list the findings in the sidecar or in data.findings."
            if declared is not None:
                problems.append(problem("error", "stray-value", source, cause, "Correct or blank them.", cells))
            elif len(strays) <= max(1, _STRAY_SHARE * labelled):
                problems.append(problem("warning", "stray-value", source, f"{cause}, read as unknown", remedy, cells))
            else:
                problems.append(problem("warning", "stray-value", source, f"{cause}, so is no finding", remedy, cells))
                continue
        findings[name] = np.maximum(values, UNKNOWN)
    return findings, problems


def _names_a_finding(name: str) -> bool:
    return column_key(name) in map(column_key, CT_RATE_FINDINGS)


def finding_values(column: pd.Series) -> np.ndarray:
    """1, 0 or `UNKNOWN` for each cell, however it is spelled, and `STRAY` for any other text."""
    codes, spellings = pd.factorize(column.str.slice(0, 40))
    text = pd.Series(spellings, dtype=str).str.strip().str.lower().str.replace("[−–]", "-", regex=True)
    values = np.full(len(text), STRAY, dtype=np.int8)
    words, numbers = text.isin(list(_WORDS)).to_numpy(), text.str.fullmatch(_NUMBER).to_numpy(dtype=bool)
    values[words] = [_WORDS[word] for word in text[words]]
    values[numbers] = [int(float(number.replace(",", "."))) for number in text[numbers]]
    return values[codes]
