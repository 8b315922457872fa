"""Outputs that appear whole or not at all, and overwrite nothing unasked."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ctvlp.errors import OutputError

StrPath = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"


def require_free(path: StrPath, *, overwrite: bool = False) -> None:
    """Refuse a path that holds something. An empty folder is free."""
    path = Path(path)
    if not overwrite and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise OutputError("already exists", "Choose another path, or remove it first.", source=path)


@contextmanager
def atomic_path(path: StrPath, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary sibling of `path`, with the same suffix, to fill as a file or as a folder.

    It takes `path`'s place if the block succeeds, and is removed if not. `overwrite` replaces a file, never a folder.
    """
    path = Path(path).absolute()
    require_free(path, overwrite=overwrite)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        remedy = "Check the free space and your permissions there, or choose another path."
        raise OutputError(f"cannot be written ({error.strerror or error})", remedy, source=path) from error
    finally:
        if os.path.isdir(partial):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
            shutil.rmtree(partial, ignore_errors=True)
        elif os.path.lexists(partial):
            partial.unlink()
