"""Assigning patients to splits, and finding what lies in two."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ctvlp.data.manifest.columns import UNSPLIT
from ctvlp.data.manifest.identity import lacks_patient, loose_ids, patients_of

_SPELLINGS = {
    **dict.fromkeys(["train", "training", "trn", "tr"], "train"),
    **dict.fromkeys(["validation", "validate", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "tst", "ts"], "test"),
    UNSPLIT: UNSPLIT,
}
_TEST_SHARE = _VALIDATION_SHARE = 0.1


def patient_draws(patients: Iterable[str], seed: int = 0) -> np.ndarray:
    """A number in [0, 1) for each id, which depends on that id and the seed alone."""
    digests = b"".join(hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=4).digest() for name in patients)
    return np.frombuffer(digests, dtype=">u4") / 2**32


def seeded_splits(patients: pd.Series, seed: int) -> pd.Series:
    codes, names = pd.factorize(patients)
    part = np.searchsorted([_TEST_SHARE, _TEST_SHARE + _VALIDATION_SHARE], patient_draws(names.tolist(), seed), "right")
    return pd.Series(["test", "validation", "train"]).take(part[codes]).set_axis(patients.index)


def drawn_splits(ids: pd.DataFrame, seed: int, one_scan_per_patient: bool) -> pd.Series:
    """A split for each row of `identities`, from its patient. A row without one is `UNSPLIT`.

    Ids that may be one person's, such as `P-12` and `p012`, share the draw of the one that sorts first.
    """
    written = pd.Series(ids["patient"][ids["patient"] != ""].unique(), dtype=str)
    keys = loose_ids(written)
    if len(alike := written[keys.duplicated(keep=False)].sort_values()):
        first = alike.groupby(keys).transform("first").set_axis(alike)
        ids = ids.assign(patient=ids["patient"].map(first).fillna(ids["patient"]))
    splits = seeded_splits(patients_of(ids), seed)
    return splits if one_scan_per_patient else splits.mask(lacks_patient(ids), UNSPLIT)


def stated_splits(values: pd.Series) -> pd.Series:
    """The split column in its proper spellings, and "" where it names none."""
    return values.str.lower().map(_SPELLINGS).fillna("").astype(str)


def disagreeing(keys: pd.Series, values: pd.Series) -> np.ndarray:
    """Whether each row shares its key with a row that has another value. Blank keys and values do not count."""
    usable = (keys != "") & (values != "")
    return (usable & (values.where(usable).groupby(keys, sort=False).transform("nunique") > 1)).to_numpy()


def conflicts(
    keys: pd.Series, values: pd.Series, *, names: pd.Series | None = None, shown: pd.Series | None = None
) -> list[str]:
    """Each key that has several values, as "name (value and value)". `names` and `shown` replace them there."""
    rows = disagreeing(keys, values)
    names_of, values_of = defaultdict(list), defaultdict(list)
    columns = keys, keys if names is None else names, values if shown is None else shown
    for key, name, value in zip(*(column[rows].tolist() for column in columns), strict=True):
        names_of[key].append(name)
        values_of[key].append(value)
    return [f"{_first_few(names_of[key], ' = ')} ({_first_few(values_of[key], ' and ')})" for key in names_of]


def _first_few(items: list[str], separator: str) -> str:
    distinct = list(dict.fromkeys(items))
    return separator.join(distinct[:3] + ["..."] * (len(distinct) > 3))
