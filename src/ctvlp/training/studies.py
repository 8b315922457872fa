"""The studies that a run trains on: choosing them, and refusing bad ones before the first step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict

from ctvlp.core.files import StrPath
from ctvlp.data import finding_names
from ctvlp.data.dataset.studies import gather_studies
from ctvlp.data.manifest.columns import tidy_name
from ctvlp.data.manifest.patients import patient_draws
from ctvlp.errors import ManifestError, warn
from ctvlp.reports import MAX_REPORT_LENGTH
from ctvlp.training.recipes import DataSettings


def all_studies(
    manifests: Sequence[StrPath], settings: DataSettings, require: Sequence[str], need_split: bool = True, **rules: Any
) -> DatasetDict:
    """Every split. `rules` go to `gather_studies`. A finding in `data.findings` needs no column."""
    studies = gather_studies(list(manifests), findings=settings.findings, seed=0, require=require, **rules)
    return studies.splits(tolerated=("unknown-finding",), need_split=need_split)


def findings_to_train(studies: DatasetDict, settings: DataSettings) -> list[str]:
    return list(dict.fromkeys(map(tidy_name, settings.findings or finding_names(studies))))


def share_of_patients(rows: Dataset, fraction: float, seed: int) -> Dataset:
    """The rows of this share of the patients, and of two at least. A smaller share is part of every larger one."""
    patients = rows["patient"][:]
    distinct = sorted(set(patients))
    ranked = [distinct[index] for index in patient_draws(distinct, seed).argsort(kind="stable")]
    kept = set(ranked[: max(math.ceil(fraction * len(ranked)), 2)])
    return rows.select([index for index, patient in enumerate(patients) if patient in kept])


def with_reports(rows: Dataset, split: str) -> Dataset:
    reports = rows.with_format("arrow")["report"]
    lengths = pc.utf8_length(reports).to_numpy()
    if lengths.max() > MAX_REPORT_LENGTH:
        cause = f"its report has {lengths.max():,} characters, above the limit of {MAX_REPORT_LENGTH:,}"
        raise ManifestError(cause, "Check that the cell holds one report.", source=rows[lengths.argmax()]["volume"])
    kept = np.flatnonzero((lengths > 0) & ~pc.utf8_is_space(reports).to_numpy())
    if len(kept) == len(rows):
        return rows
    warn(f"{len(rows) - len(kept)} rows of the {split} split have no report, and are left out.")
    return rows.select(kept)
