"""The names that mean something in a manifest."""

import re
import unicodedata

MASK_COLUMNS = ("organ_mask", "segmentation")
PATH_COLUMNS = ("volume", *MASK_COLUMNS)
READING_COLUMNS = ("series", "slope", "intercept", "spacing", "orientation", "intensity")
LABEL_COLUMNS = ("organ_labels", "segmentation_labels")
"""What the masks' values mean, as JSON. They come from the sidecar and travel in each row."""
KNOWN_COLUMNS = ("report", "patient", "study", "split", "class", *PATH_COLUMNS, *READING_COLUMNS, *LABEL_COLUMNS)
SPLITS = ("train", "validation", "test")

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
"""How programs spell an empty cell, in lower case."""


def bytes_column(column: str) -> str:
    """Where the file itself lies, for a `datasets` dataset that embeds what a path column would point to."""
    return f"{column}_bytes"


def tidy_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", re.sub("[\ufeff\u200b]", "", str(name))).split())


def column_key(name: str) -> str:
    """What two spellings of one column's name share: case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]", "", tidy_name(name)).casefold()
