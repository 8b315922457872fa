"""The DICOM receiver's folder. Whatever it has acknowledged is on the disk, so that a restart can finish the work.

images/STUDY/        what has arrived, kept for a while in case more does
pending/STUDY        exists until the study is scored, and holds a byte for each attempt
outbox/STUDY-*.dcm   results that the destination has not yet taken
results/STUDY.json   the table's rows, with the reason for a withheld result
"""

import hashlib
import json
import os
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctvlp.core.files import atomic_path, contents, make_private
from ctvlp.errors import OutputError

FORMAT_FILE = "ctvlp-spool-format-1"


class Spool:
    """Only the folder's owner can read it, and no name in it identifies a patient. Its methods are thread-safe."""

    def __init__(self, path: Path) -> None:
        if contents(path) and not (path / FORMAT_FILE).exists():
            raise OutputError("is not a spool of this release", "Give a new or empty folder.", source=path)
        make_private(make_private(path, is_folder=True) / FORMAT_FILE)
        shutil.rmtree(path / "partial", ignore_errors=True)
        self.images, self.pending, self.outbox, self.results, self.partial = (
            make_private(path.absolute() / name, is_folder=True)
            for name in ("images", "pending", "outbox", "results", "partial")
        )
        _sync(path)
        self._lock = threading.Lock()
        # A sender that was cut off gets a whole quiet period to go on.
        self.last_change = {marker.name: time.monotonic() for marker in self.pending.iterdir()}

    def store(self, study_uid: str, series_uid: str, instance_uid: str, data: bytes) -> None:
        """Add an image. One that is here already changes nothing, since archives resend a study when it gets an SR."""
        study = _hashed(study_uid)
        path = self.images / study / f"{_hashed(series_uid)}-{_hashed(instance_uid)}.dcm"
        with self._lock:
            if path.exists() and path.read_bytes() == data:
                if study in self.last_change:
                    self.last_change[study] = time.monotonic()
                return
            if study not in self.last_change:
                path.parent.mkdir(0o700, exist_ok=True)
                _sync(self.images)
                self._write(self.pending / study, b"")
            self.last_change[study] = time.monotonic()
            self._write(path, data)

    def is_due(self, study: str, quiet_seconds: float) -> bool:
        """Whether a pending study is to be scored now. After each failed attempt it waits longer, up to 68 min."""
        delay = 4 ** min((self.pending / study).stat().st_size, 6) - 1
        return time.monotonic() - self.last_change[study] >= quiet_seconds + delay

    def begin(self, study: str) -> float:
        """Count an attempt, before it can crash the process. Gives the stamp to pass to `finish`."""
        with self._lock, (self.pending / study).open("ab") as marker:
            marker.write(b".")
            self.last_change[study] = time.monotonic()
            return self.last_change[study]

    def finish(self, study: str, stamp: float, rows: Sequence[dict[str, Any]], files: Sequence[Path]) -> bool:
        """Record a study's rows and queue its DICOM results, unless an image has arrived since `begin`."""
        with self._lock:
            if self.last_change[study] != stamp:
                (self.pending / study).write_bytes(b"")
                return False
            for outdated in self.outbox.glob(f"{study}-*"):
                outdated.unlink(missing_ok=True)
            for file in files:
                self._write(self.outbox / f"{study}-{time.time_ns()}-{file.name}", file.read_bytes())
            record = {"rows": rows, "images": sorted(self._image_names(study) | self.scored_images(study))}
            self._write(self.results / f"{study}.json", json.dumps(record, indent=2).encode())
            (self.pending / study).unlink()
            del self.last_change[study]
        return True

    def scored_images(self, study: str) -> set[str]:
        """The images that earlier results were made from, as SERIES-INSTANCE. A new study has none."""
        record = self.results / f"{study}.json"
        return set(json.loads(record.read_bytes())["images"] if record.exists() else ())

    def lacks_removed_images(self, study: str) -> bool:
        """Whether part of a series came after `remove_old` had taken the rest."""
        here = self._image_names(study)
        series = tuple({name.partition("-")[0] for name in here})
        return any(name.startswith(series) for name in self.scored_images(study) - here)

    def remove_old(self, keep_seconds: float) -> None:
        """Remove the images of the studies that were scored longer ago than this."""
        for folder in self.images.iterdir():
            with self._lock:
                record = self.results / f"{folder.name}.json"
                age = time.time() - record.stat().st_mtime if record.exists() else keep_seconds
                if folder.name not in self.last_change and age >= keep_seconds:
                    shutil.rmtree(folder)

    def _image_names(self, study: str) -> set[str]:
        return {path.stem for path in (self.images / study).iterdir()}

    def _write(self, path: Path, data: bytes) -> None:
        """The file appears whole, and outlasts a power cut."""
        with atomic_path(path, overwrite=True, staging=self.partial, private=True) as partial:
            partial.write_bytes(data)
            _sync(partial)
        _sync(path.parent)


def _hashed(uid: str) -> str:
    return hashlib.sha256(uid.encode()).hexdigest()[:16]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
