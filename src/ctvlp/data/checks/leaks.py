"""Patients, studies and files that lie in two splits, within a manifest or across several."""

import hashlib
import os
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa

from ctvlp.data.checks.problems import Problems
from ctvlp.data.manifest.patients import conflicts, disagreeing, loose_ids

LINK_SEARCH_ROWS = 100_000
"""Above this, files are compared by path alone: asking a network disk about each would delay every start."""


def find_leaks(
    rows: pd.DataFrame, embedded: pa.ChunkedArray | None, source: str, *, thorough: bool
) -> tuple[Problems, np.ndarray]:
    """`rows` has volume, series, patient, study and split, and for ids across manifests: id, origin and cohort.

    `drawn_apart` marks the rows whose split was drawn from another spelling of their patient, which `written` holds.
    They keep that split, with a warning. The array says which rows list a file that an earlier row does.
    """
    problems, split = Problems(source), rows["split"]
    shown = split if rows["origin"].nunique() == 1 else split + " of " + rows["origin"]
    firm = split.mask(rows["drawn_apart"], "")
    cases = conflicts(rows["patient"], firm, shown=shown)
    problems.error("patient-leak", "a patient is in two splits", "Keep all of a patient's scans in one split.", cases)
    if shared := conflicts(rows["study"], rows["patient"]):
        remedy = "A study is one scan of one patient: give each a different id."
        problems.error("study-leak", "a study is in two splits", remedy, conflicts(rows["study"], firm, shown=shown))
        problems.error("shared-study", "a study has two patients", remedy, shared)

    files = _file_identities(rows, embedded)
    cases = conflicts(files, split, names=rows["volume"], shown=shown)
    problems.error("volume-leak", "a volume is in two splits", "Keep each scan in one split, under one patient.", cases)
    repeated = (files.duplicated() & (files != "")).to_numpy(dtype=bool)
    remedy = "It will count once for each row; remove the repeats unless you mean that."
    cases = rows["volume"][repeated & ~disagreeing(files, split)].unique().tolist()
    problems.warning("repeated-volume", "a volume is listed more than once", remedy, cases)

    # One table may well mean `007` and `7` as two people. Between tables, a spreadsheet may have dropped the zeros.
    loosely = thorough or rows["origin"].nunique() > 1
    alike = (loose_ids(rows["id"]) if loosely else rows["id"].str.lower()).mask(disagreeing(rows["patient"], firm), "")
    # Ids are compared wherever a manifest names no cohort.
    undeclared = alike.isin(alike[rows["cohort"] == ""].unique()) if (rows["cohort"] != "").any() else True
    keys = alike.where(undeclared | (alike == ""), rows["cohort"] + "/" + alike)
    remedy = (
        "If they are one person, spell the id one way and put them in one split. "
        "Manifests share their ids if their sidecars name the same 'cohort', and are not compared if they name two."
    )
    cases = conflicts(keys, split, names=rows["written"], shown=shown)
    problems.warning("possible-patient-leak", "patients in two splits have similar ids", remedy, cases)
    return problems, repeated


def _file_identities(rows: pd.DataFrame, embedded: pa.ChunkedArray | None) -> pd.Series:
    files = rows["volume"]
    if len(files) <= LINK_SEARCH_ROWS:
        files = pd.Series([_identity(path) for path in files.tolist()], index=files.index, dtype=str)
    if embedded is not None:
        contents = pd.Series(_content_identities(embedded), index=files.index, dtype=str)
        files = files.where(contents == "", contents)
    return files.where((rows["series"] == "") | (files == ""), files + "|" + rows["series"])


def _identity(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (Path costs more than the call)
    except (OSError, ValueError):
        return path
    # Size and time guard against the mounts that invent inode numbers.
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}" if status.st_ino else path


def _content_identities(embedded: pa.ChunkedArray) -> list[str]:
    """Hash a piece of each embedded file, and the whole only where pieces agree."""
    files = [memoryview(value.as_buffer()) if value.is_valid else None for value in embedded]
    pieces = [f"{len(file)}:{_digest(file[len(file) // 2 :][:4096])}" if file else "" for file in files]
    counts = Counter(pieces)
    return [_digest(file) if file and counts[piece] > 1 else piece for file, piece in zip(files, pieces, strict=True)]


def _digest(data: memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
