"""Registries of methods, tasks, backbones, loss terms and labellers, which other packages can add to."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, TypeVar

from ctvlp.errors import InputError, ModelError, did_you_mean, warn

T = TypeVar("T")


@cache
def load_plugins() -> None:
    """Import each module that an installed package lists under the entry point `ctvlp.plugins`."""
    for entry in entry_points(group="ctvlp.plugins"):
        try:
            entry.load()
        except Exception as error:  # one broken package must not take the library down
            warn(f"The plugin {entry.name} could not be imported: {error!r}")


class Registry(Mapping[str, T]):
    """Maps names to things. An entry written as `"module:Class"` is imported when it is first asked for.

    Args:
        kind: What the things are called in messages, such as "backbone".
        entries: The built-in ones.
        error: What `find` raises for an unknown name.
    """

    def __init__(self, kind: str, entries: Mapping[str, T | str] = {}, error: type[InputError] = ModelError) -> None:
        self.kind, self._entries, self._error = kind, dict[str, Any](entries), error

    def add(self, name: str, thing: T | str) -> None:
        """Add `thing`. Only a class of the same name may replace an entry, as when a notebook's cell runs again."""
        if not name or (name in self and _class_name(self._entries[name]) != _class_name(thing)):
            cause = f"The {self.kind} name {name!r} is already registered" if name else f"The {self.kind} has no name"
            raise self._error(cause, f"Give {_class_name(thing)} a name of its own.")
        self._entries[name] = thing

    def find(self, name: str, *, source: str | None = None) -> T:
        """The entry for a name that a user gave."""
        if name not in self:
            load_plugins()
        if name not in self:
            remedy = did_you_mean(name, self) or f"Use one of {', '.join(self)}, or import the package that adds it."
            raise self._error(f"{name!r} is no {self.kind}", remedy, source=source)
        return self[name]

    def __getitem__(self, name: str) -> T:
        entry = self._entries[name]
        return resolve_name(entry) if isinstance(entry, str) else entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _class_name(thing: Any) -> str:
    return thing.rpartition(":")[2] if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)
