"""Import paths that a released manual showed, forwarded to where the modules are now."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "ctvlp.data.labelling": "ctvlp.data.manifest.labelling",
    "ctvlp.evaluation.segmentation": "ctvlp.tasks.segmentation.evaluation",
}


class Forwarder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
