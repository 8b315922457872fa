"""`ctvlp cache info` and `prune`. Only files named as ctvlp names them are touched, and no link is followed."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ctvlp.core.files import cache_directory, sweep, writing
from ctvlp.data.cache.entries import FORMAT_VERSION, format_of, read_header

_KINDS = {
    "scans": r"volumes/[0-9a-f]{2}/[0-9a-f]{30}\.scan",
    "organ masks": r"volumes/[0-9a-f]{2}/[0-9a-f]{30}\.organs",
    "segmentations": r"volumes/[0-9a-f]{2}/[0-9a-f]{30}\.labelled",
    "notes": r"volumes/(?:[0-9a-f]{2}/[0-9a-f]{30}\.crash|by-content/[0-9a-f]{2}/[0-9a-f]{32})|unreadable/[0-9a-f]{16}",
    "reports": r"(?:knowledge|labels)-v\d+/[0-9a-f]+\.sqlite(?:-wal|-shm|-journal)?",
    "unfinished evaluations": r"evaluations/[0-9a-f]+/.+",  # they may hold drafts
    "models": r"models/colipri/(?:(?:\w*config|tokenizer)\.json|model\.safetensors|README\.md|ctvlp_auto\.py)",
}
_ENTRY_SUFFIXES = (".scan", ".organs", ".labelled", ".crash")
_DAY_S = 86400


class _File(NamedTuple):
    path: Path
    kind: str
    size: int
    age_days: float
    is_prunable: bool


def cache_info() -> dict[str, Any]:
    """The files and bytes of each kind, and how many bytes `prune_cache` would remove by default."""
    folder = cache_directory()
    kinds: dict[str, dict[str, int]] = {}
    for file in _files(folder):
        counts = kinds.setdefault(file.kind, {"files": 0, "bytes": 0, "prunable_bytes": 0})
        counts["files"] += 1
        counts["bytes"] += file.size
        counts["prunable_bytes"] += file.size * file.is_prunable
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    return {"cache": str(folder), "kinds": dict(sorted(kinds.items())), "free_bytes": free}


def prune_cache(
    *, older_than: float | None = None, reports: bool = False, models: bool = False, dry_run: bool = False
) -> dict[str, Any]:
    """Remove damaged entries, those whose source is gone, and what failed evaluations left; and more on request.

    Args:
        older_than: Also the entries of scans and masks that were made more than this many days ago. 0 means all.
        reports: Also what language models made of reports.
        models: Also the converted default model.
        dry_run: Only count.
    """
    folder, asked = cache_directory(), {"reports": reports, "models": models, "other": False}

    def is_old(file: _File) -> bool:
        return older_than is not None and file.age_days >= older_than

    chosen = [file for file in _files(folder) if asked.get(file.kind, file.is_prunable or is_old(file))]
    if not dry_run:
        sweep(folder / "volumes")
        for file in chosen:
            with writing(file.path):
                file.path.unlink(missing_ok=True)
        for file in _files(folder) if chosen else ():  # the pointers to what has just gone
            if file.kind == "notes" and file.is_prunable:
                file.path.unlink(missing_ok=True)
    return {"cache": str(folder), "files": len(chosen), "bytes": sum(file.size for file in chosen), "dry_run": dry_run}


def _files(folder: Path) -> Iterator[_File]:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            name = path.relative_to(folder).as_posix()
            kind = next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), "other")
            try:
                status, is_prunable = path.lstat(), False
                if path.is_symlink() or not path.is_file():
                    kind = "other"
                elif kind != "other" and path.suffix in _ENTRY_SUFFIXES:
                    version = format_of(path) if status.st_size else FORMAT_VERSION
                    kind = kind if version is not None else "other"
                    is_prunable = version == FORMAT_VERSION and _is_prunable(path)
                elif kind == "unfinished evaluations":
                    is_prunable = True
                elif kind == "notes" and name.startswith("volumes"):
                    is_prunable = not os.path.exists(folder / "volumes" / path.read_text(errors="replace"))  # noqa: PTH110
            except OSError:  # another run has replaced it, or it is another user's
                continue
            yield _File(path, kind, status.st_size, max(time.time() - status.st_mtime, 0) / _DAY_S, is_prunable)


def _is_prunable(entry: Path) -> bool:
    header = read_header(entry, None)
    return header is None or not all(map(os.path.exists, header.get("sources", ())))
