"""The names that mean something in a manifest."""

import os
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from ctvlp.core.files import StrPath
from ctvlp.errors import InputError, ManifestError

MASK_COLUMNS = ("organ_mask", "segmentation")
PATH_COLUMNS = ("volume", *MASK_COLUMNS)
READING_COLUMNS = ("series", "slope", "intercept", "spacing", "orientation", "intensity")
LABEL_COLUMNS = ("organ_labels", "segmentation_labels")
"""What the masks' values mean, as JSON. They are copied from the sidecar into each row."""
KNOWN_COLUMNS = ("report", "patient", "study", "split", "class", *PATH_COLUMNS, *READING_COLUMNS, *LABEL_COLUMNS)
SPLITS = ("train", "validation", "test")
UNSPLIT = "unsplit"
"""The `split` of a row that states none, and has no patient to draw one from."""
PATIENT_HEADINGS = (
    *("patient", "patient id", "pat id", "person id", "subject id", "participant id", "empi", "enterprise id"),
    *("mrn", "patient mrn", "pat mrn id", "pat mrn", "medical record number", "med rec number", "mr number"),
    *("patient number", "patient identifier", "patient key", "patient code", "pt id", "pid", "subject"),
    *("subject number", "participant", "nhs number", "chi number", "hospital number", "ur number", "urn"),
    *("patienten id", "patientennummer", "personnummer", "ipp", "nhc"),
)
"""The usual headings of a column of patient ids, the preferred first. They are compared by `heading_key`."""
ACCESSION_HEADINGS = (
    *("accession", "accession number", "accession id", "acc", "acc number"),
    *("exam accession number", "accession numbers"),
)
DATE_HEADINGS = (
    *("date", "study date", "exam date", "scan date", "examination date", "date of exam", "study date time"),
    *("exam date time", "exam completed date", "exam started date", "begin exam dttm", "end exam dttm"),
    *("performed date", "performed dt tm", "complete dt tm", "procedure date", "service date", "date of service"),
)
HUB_PREFIX = "hf://"
PREPARED_SUFFIX = ".ctvlp"

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
"""How programs spell an empty cell, in lower case."""
FLOAT_ID = r"[0-9]+[.,]0+|[0-9][.,][0-9]+[eE]\+?[0-9]{1,2}"


def bytes_column(column: str) -> str:
    """The column that holds a path column's files as bytes, for a `datasets` dataset that embeds them."""
    return f"{column}_bytes"


def is_prepared(path: object) -> bool:
    """Whether a path column names the stub that stands for a scan or mask in a prepared folder."""
    return isinstance(path, str | os.PathLike) and os.fspath(path).endswith(PREPARED_SUFFIX)


def is_on_hub(path: object) -> bool:
    return isinstance(path, str) and path.startswith(HUB_PREFIX)


def tidy_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", re.sub("[\ufeff\u200b]", "", str(name))).split())


def column_key(name: str) -> str:
    """A key that is equal for two spellings of one name: case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]", "", tidy_name(name)).casefold()


def spelled_as(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that has the `column_key` of `name`, if any."""
    key = column_key(name)
    return next((other for other in names if column_key(other) == key), None)


def heading_key(name: str) -> str:
    """A looser `column_key`, for other systems' headings: `Accession #`, `AccessionNo.` and `ACCESSION_NBR` agree."""
    return re.sub(r"(?:#|no|nr|nbr|num)\.?$", "number", re.sub(r"[^\w#.]|\.(?!$)", "", column_key(name)))


def columns_headed(columns: Iterable[str], headings: Iterable[str]) -> list[str]:
    """The columns that have one of the headings, in the headings' order."""
    rank = {key: position for position, key in enumerate(dict.fromkeys(map(heading_key, headings)))}
    return sorted((name for name in columns if heading_key(name) in rank), key=lambda name: rank[heading_key(name)])


def require_distinct(names: Iterable[str], source: StrPath, kind: str = "columns") -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (key := column_key(name)) in seen:
            cause = f"has two {kind} for one name, {seen[key]!r} and {name!r}"
            raise ManifestError(cause, "Rename one.", source=source)
        seen[key] = name


def expanded(path: StrPath) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for ~$manifest.xlsx, which names no user)


def printable(text: str) -> str:
    """`text`, with an escape for each byte of a file's name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def plain_id(text: str) -> str:
    """`12` for `12.0`, `12,00` or `1.2e1`, as programs write an id that they took for a number. Zeros in front stay."""
    if not re.fullmatch(FLOAT_ID, text):
        return text
    if "e" not in text.lower():
        return re.split("[.,]", text)[0]
    number = Decimal(text.replace(",", "."))
    return str(int(number)) if number == int(number) else text


def class_key(name: object) -> str:
    """What two spellings of one class share. Unlike in a column's name, signs count: `ER-` is not `ER`."""
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])", "", plain_id(tidy_name(name))).casefold()


def require_one_spelling(names: Iterable[str], error: type[InputError], source: str) -> None:
    """Refuse two names of one class."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(class_key(name), name)) != name:
            raise error(f"has both the classes {first!r} and {name!r}", "Spell each class one way.", source=source)
