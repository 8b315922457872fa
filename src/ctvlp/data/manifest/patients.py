"""Each row's patient, each patient's split, and the ids that lie in two splits."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ctvlp.data.manifest.columns import (
    FLOAT_ID,
    MISSING,
    PATIENT_HEADINGS,
    UNSPLIT,
    column_key,
    columns_headed,
    plain_id,
)

_NOBODY = r"(?i)#\S+[!?]|[-?]+|unknown|none|anon(?:ymous|ymi[sz]ed)?"
_LOOSENINGS = (
    (r"^([0-9]{1,3})[,.' ]([0-9]{3})(?:[,.' ]([0-9]{3}))?(?:[,.' ]([0-9]{3}))?$", r"\1\2\3\4"),  # 1,234
    (r"[^\pL\pN]+", " "),
    (r"(^|[^0-9])0+([0-9])", r"\1\2"),
    (r"^ | $| ?(\pL) ?", r"\1"),  # only a gap between digits tells ids apart
)


def plain_ids(ids: pd.Series) -> pd.Series:
    floats = ids.str.fullmatch(FLOAT_ID)
    return ids.mask(floats, ids[floats].map(plain_id)) if floats.any() else ids


def in_one_spelling(ids: pd.Series) -> pd.Series:
    """Each id as it is first written, where it is also written another way."""
    keys = plain_ids(ids)
    return ids if keys is ids else ids.groupby(keys, sort=False).transform("first")


def loose_ids(ids: pd.Series) -> pd.Series:
    """A key that is equal for ids that may be one person's: case, punctuation and zeros in front do not count."""
    codes, distinct = pd.factorize(plain_ids(ids))
    keys = pc.utf8_lower(pc.utf8_normalize(pa.array(distinct, pa.large_string()), "NFKC"))
    for pattern, replacement in _LOOSENINGS:
        keys = pc.replace_substring_regex(keys, pattern, replacement)
    return keys.to_pandas().take(codes).set_axis(ids.index)


def spelled_twice(names: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs that are one class or column in two spellings, such as `Benign` and `benign`, or `1` and `1.0`."""
    first: dict[str, str] = {}
    pairs = [(first.setdefault(_name_key(name), name), name) for name in dict.fromkeys(names)]
    return [pair for pair in pairs if pair[0] != pair[1]]


def _name_key(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).strip().rstrip(".")
    return "-" * name.startswith("-") + column_key(plain_id(name.removeprefix("-")))


def without_placeholders(values: pd.Series) -> pd.Series:
    """Cells without outer spaces, and blank where they say NA, NaN or the like."""
    values = values.str.strip()
    return values.mask(values.str.lower().isin(list(MISSING)), "")


def written_paths(values: pd.Series) -> pd.Series:
    """Paths with forward slashes, and without the quotes that Windows' "Copy as path" adds."""
    return without_placeholders(values).str.strip('"').str.replace("\\", "/", regex=False)


def row_numbers(where: pd.Series) -> list[str]:
    return [f"row {row + 1}" for row in np.flatnonzero(where)]


def patient_column(frame: pd.DataFrame, headings: Iterable[str] = PATIENT_HEADINGS) -> str | None:
    """The first column with a patient heading that is not wholly blank."""
    columns = columns_headed(frame.columns, headings)
    return next((name for name in columns if (without_placeholders(frame[name]) != "").any()), None)


def identities(frame: pd.DataFrame, headings: Iterable[str] = PATIENT_HEADINGS) -> pd.DataFrame:
    """Each row's `patient` and `study` as the table gives them, or blank, and a name for its `scan`.

    The name is the path as it is written, so it stays the same when the manifest moves along with its files.
    """
    blank = pd.Series("", index=frame.index, dtype=str)
    patient, study, series, volume = (
        without_placeholders(frame[name]) if name in frame else blank
        for name in (patient_column(frame, headings), "study", "series", "volume")
    )
    scan = written_paths(volume)
    if (series != "").any():
        scan = scan.where(series == "", scan + " series " + series.str.replace(r"^([0-9]+)\.0$", r"\1", regex=True))
    if (unnamed := scan == "").any():
        scan[unnamed] = row_numbers(unnamed)
    return pd.DataFrame({"patient": patient, "study": study, "scan": scan})


def known_patients(ids: pd.Series) -> pd.Series:
    """The ids, blank where one names nobody in particular, as `ANON` and a spreadsheet's `#REF!` do."""
    return ids.mask(ids.str.fullmatch(_NOBODY), "")


def lacks_patient(ids: pd.DataFrame) -> pd.Series:
    """Whether a row of `identities` names no patient, and no other row of its study does."""
    blank = known_patients(ids["patient"]) == ""
    return blank & ((ids["study"] == "") | blank.groupby(ids["study"], sort=False).transform("all"))


def patients_of(ids: pd.DataFrame) -> pd.Series:
    """A row of `identities` without a patient takes its study's; failing that, the study or the scan stands for one."""
    patients, studies = ids["patient"], ids["study"]
    if not (blank := patients == "").any():
        return patients
    of_study = ids.loc[~blank & (studies != ""), ["study", "patient"]].drop_duplicates("study").set_index("study")
    stand_in = ("study " + studies).where(studies != "", ids["scan"])
    return patients.mask(blank, studies.map(of_study["patient"]).astype(str).fillna(stand_in))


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
