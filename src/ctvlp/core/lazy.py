"""Importing late, so that a command which reads a table does not wait for torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import lazy_loader

# Each of these can import transformers while it is itself half loaded, and ctvlp's models import it in turn.
_WAITED_FOR = ("transformers", "ctvlp", "accelerate", "datasets", "deepspeed", "evaluate", "monai", "peft")


def lazy_package(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`: the names in its `__init__.pyi`, and its submodules."""
    exported, listed, names = lazy_loader.attach_stub(package, file)

    def find(name: str) -> Any:
        if name not in names and name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        return exported(name)

    return find, listed, names


def after_transformers(callback: Callable[[], object]) -> None:
    """Call `callback` now if transformers is imported, and otherwise as soon as it is. It has no plugin hook."""
    if "transformers" in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _ImportWatcher(callback))


class _ImportWatcher(MetaPathFinder):
    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback, self.under_way = callback, 0

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _WAITED_FOR:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader.exec_module = self._watched(spec.loader.exec_module)  # type: ignore[method-assign, assignment]
        return spec

    def _watched(self, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def watched(module: ModuleType) -> None:
            self.under_way += 1
            try:
                execute(module)
            finally:
                self.under_way -= 1
            if not self.under_way and "transformers" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                self.callback()

        return watched
