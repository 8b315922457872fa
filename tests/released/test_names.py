"""A program written against the release keeps working: every name, argument, flag and import path."""

from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.released.interface import arguments, commands, flags

LINES = [line.split() for line in Path(__file__).with_name("names.txt").read_text().splitlines()]


def breaks(released, today):
    """Why a call that fitted the arguments `released` might not fit `today`."""

    def bare(names):
        return [name.strip("*?") for name in names if not name.startswith(("**", "..."))]

    def positional(names):
        return [name.strip("?") for name in names if not name.startswith(("*", "..."))]

    takes_any = any(name.startswith("**") for name in today)
    required = bare(name for name in released if not name.endswith("?"))
    return [
        *(f"lost {name}" for name in bare(released) if name not in bare(today) and not takes_any),
        *(f"needs {name}" for name in bare(name for name in today if not name.endswith("?")) if name not in required),
        *(["another order"] if positional(today)[: len(positional(released))] != positional(released) else []),
        *(["lost **"] if any(name.startswith("**") for name in released) and not takes_any else []),
    ]


def test_a_break_is_noticed():
    assert breaks(["a", "b?"], ["a", "b?", "c?", "*d?"]) == []
    assert breaks(["a", "b?"], ["b", "a"]) == ["needs b", "another order"]
    assert breaks(["*a?", "**more"], []) == ["lost a", "lost **"]


def test_python_names_and_their_arguments():
    found = {}
    for path, *released in (line for line in LINES if line[0] != "$"):
        try:
            found[path] = breaks(released, arguments(resolve_name(path)))
        except (ImportError, AttributeError):
            found[path] = ["gone"]
    assert {path: why for path, why in found.items() if why} == {}


@pytest.mark.parametrize("line", [line[1:] for line in LINES if line[0] == "$"], ids=lambda line: line[0])
def test_commands_and_their_flags(line):
    assert set(line[1:]) <= set(flags(commands()[line[0]]))
