"""Which columns hold labels, which of those are findings, and their values."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ctvlp.data.checks.problems import Problems, quoted_cells
from ctvlp.data.manifest.columns import KNOWN_COLUMNS, MISSING, spelled_as
from ctvlp.reports import Vocabulary
from ctvlp.reports.words import split_words

if TYPE_CHECKING:  # `ctvlp label` starts without it
    from datasets import Dataset, DatasetDict

FINDING_CLASSES = ["absent", "present"]
OTHER_LABEL_CLASSES = ["no", "yes"]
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


def is_finding(name: str, called: Iterable[str] = (), vocabulary: Vocabulary | None = None) -> bool:
    """Whether a column of 1s and 0s is a finding, and not a fact such as `Stat`, `sex` or `contrast`.

    Args:
        name: The column's heading.
        called: The names that the user, an importer or `ctvlp label` called findings.
        vocabulary: One to consult beside the shipped ones.
    """
    if spelled_as(name, called) or (vocabulary and vocabulary.knows(name)) or Vocabulary.default().knows(name):
        return True
    words = split_words(name)  # a term such as `Nodule` or `Effusion`, which is no finding's full name
    terms = Vocabulary.default().index.find(words)["term"]
    return any(end - start == len(words) and not rule.needs_near for start, end, rule in terms)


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
    return _columns_of_classes(dataset, FINDING_CLASSES)


def other_label_names(dataset: "Dataset | DatasetDict") -> list[str]:
    """The columns of 1s and 0s that are not findings. `train` leaves them out, and `evaluate` measures them apart.

    Args:
        dataset: What `load_studies` returned, or one of its splits.

    Returns:
        Their names, in order. Like findings, they hold 1, 0, or -1 for unknown.

    Example:
        >>> other_label_names(load_studies("manifest.csv"))
        ['Inpatient', 'contrast']
    """
    return _columns_of_classes(dataset, OTHER_LABEL_CLASSES)


def label_lists(dataset: "Dataset | DatasetDict") -> dict[str, list[str]]:
    """The sidecar's keys for a manifest written from a dataset, so that it is read back with the same labels."""
    others = other_label_names(dataset)
    return {"findings": finding_names(dataset)} | ({"other_labels": others} if others else {})


def _columns_of_classes(dataset: "Dataset | DatasetDict", classes: list[str]) -> list[str]:
    splits = dataset.values() if isinstance(dataset, dict) else [dataset]
    features = [item for split in splits for item in split.features.items()]
    return list(dict.fromkeys(name for name, kind in features if getattr(kind, "names", None) == classes))


def read_labels(frame: pd.DataFrame, declared: Sequence[str] | None, problems: Problems) -> dict[str, np.ndarray]:
    """The values (1, 0, -1) of the `declared` columns, or else of each column that holds such values."""
    candidates = [name for name in frame.columns if name not in _NOT_FINDINGS and not name.startswith("Unnamed: ")]
    labels = {}
    for name in candidates if declared is None else declared:
        values = finding_values(frame[name])
        strays, labelled = frame[name][values == STRAY], np.count_nonzero(values >= 0)
        cause = f"the column {name!r} holds values other than 1, 0, -1 and blank"
        remedy = "Correct them, or list the findings in the sidecar or in data.findings."
        if declared is not None:
            problems.error("stray-value", cause, "Correct or blank them.", quoted_cells(strays))
        elif labelled < len(strays) and not is_finding(name):
            continue
        elif len(strays) > max(1, _STRAY_SHARE * labelled):
            problems.warning("stray-value", f"{cause}, so is no finding", remedy, quoted_cells(strays))
            continue
        else:
            problems.warning("stray-value", f"{cause}, read as unknown", remedy, quoted_cells(strays))
        labels[name] = np.maximum(values, UNKNOWN)
    return labels


def label_words(column: pd.Series) -> np.ndarray:
    """Each cell of a finding's column as "present", "absent", "blank" or "uncertain"."""
    values, blank = finding_values(column), column.str.strip().str.lower().isin(MISSING)
    return np.select([values == 1, values == 0, blank], ["present", "absent", "blank"], "uncertain")


def finding_values(column: pd.Series) -> np.ndarray:
    """1, 0 or `UNKNOWN` for each cell, however it is spelled, and `STRAY` for any other text."""
    codes, spellings = pd.factorize(column.str.slice(0, 40))
    text = pd.Series(spellings, dtype=str).str.strip().str.lower().str.replace("[−–]", "-", regex=True)
    values = np.full(len(text), STRAY, dtype=np.int8)
    words, numbers = text.isin(list(_WORDS)).to_numpy(), text.str.fullmatch(_NUMBER).to_numpy(dtype=bool)
    values[words] = [_WORDS[word] for word in text[words]]
    values[numbers] = [int(float(number.replace(",", "."))) for number in text[numbers]]
    return values[codes]
