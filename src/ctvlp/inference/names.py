"""Names of classes and groups, where letter case does not count."""

import re
from collections.abc import Iterable

from ctvlp.data.manifest.columns import plain_id, tidy_name
from ctvlp.errors import InputError


def class_key(name: object) -> str:
    """What two spellings of one class share. Unlike in a column's name, signs count: `ER-` is not `ER`."""
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])", "", plain_id(tidy_name(name))).casefold()


def require_one_spelling(names: Iterable[str], error: type[InputError], source: str) -> None:
    """Refuse two names of one class."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(class_key(name), name)) != name:
            raise error(f"has both the classes {first!r} and {name!r}", "Spell each class one way.", source=source)
