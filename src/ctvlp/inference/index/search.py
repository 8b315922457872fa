"""Finding indexed scans by words, or by a similar scan."""

import os
import warnings
from collections.abc import Hashable
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ctvlp.core.files import StrPath
from ctvlp.errors import InputError, InputWarning, ModelError
from ctvlp.inference.embedding import Embedder
from ctvlp.inference.index.folder import IndexFolder
from ctvlp.inference.index.identity import as_embedder, identity_of
from ctvlp.inference.scans import warn_if_strange
from ctvlp.inference.sharding import join_processes
from ctvlp.volumes import Scan

Hit = dict[str, Any]

_GIVE_MODEL = "Give the model that made the index with --model (in Python, model=...)."


class ScanIndex:
    """An index from `build_index`, held in memory. Search is exact, and scores are cosines.

    Args:
        path: The folder that `build_index` wrote.
        model: A folder, a repo id or an `Embedder`. By default it is looked for where `build_index` last found it.
            Any other model than the one that made the index is refused.

    Example:
        ```python
        index = ScanIndex("index")
        index.search("A large pleural effusion.", top=5)
        index.search(scan="scan.nii.gz")
        ```
    """

    def __init__(self, path: StrPath, model: StrPath | Embedder | None = None) -> None:
        self.folder = IndexFolder(path)
        self._locations = self.folder.read_record()["locations"]
        remedy = "Let `ctvlp embed` finish; if it was stopped, run it again."
        if not self.folder.table_path.exists():
            raise InputError("holds no scans yet", remedy, source=path)
        if self.folder.parts():
            message = f"{path}: the scans of an unfinished run cannot be found yet. {remedy}"
            warnings.warn(message, InputWarning, stacklevel=2)
        self._given = model if isinstance(model, Embedder) else None
        if model is not None:
            self.embedder = self._checked(model)
        self._names, self.vectors = self.folder.load()

    def __len__(self) -> int:
        return len(self.vectors)

    @cached_property
    def embedder(self) -> Embedder:
        """The model that made the index."""
        errors = []
        for location in self._locations:
            is_folder = location.startswith(".") or Path(location).is_absolute()
            source = os.path.normpath(self.folder.path.resolve() / location) if is_folder else location
            if not is_folder or Path(source).is_dir():
                try:
                    return self._checked(source)
                except ModelError as error:
                    errors.append(error)
        where = f"is no longer at {self._locations[0]}" if self._locations else "had never been saved"
        raise errors[0] if errors else ModelError(f"its model {where}", _GIVE_MODEL, source=self.folder.path)

    def search(self, text: str | None = None, *, scan: Scan | None = None, top: int = 10, **reading: Any) -> list[Hit]:
        """The `top` best matches of a text or of a scan.

        Args:
            text: Words that describe a scan.
            scan: In place of `text`, anything that `load_volume` takes.
            top: How many to list.
            **reading: The keywords of `load_volume`.

        Returns:
            `{"volume": ..., "score": ...}` for each, best first, with `series` where the scan has one.
        """
        require_query(text, scan, top, reading)
        if self._given and self._given.fingerprint() != self._fingerprint:  # its owner may have trained it since
            self._checked(self._given)
        if scan is None:
            self.embedder.model.warn_if_only_phantoms()
            return self.nearest(self.embedder.texts([str(text)])[0].numpy(), top)
        resampled = self.embedder.processor.feature_extractor.resample(scan, **reading)
        warn_if_strange(self.embedder.model, resampled, scan)
        return self.nearest(self.embedder.scans([resampled])[0].numpy(), top)

    def nearest(self, vector: np.ndarray, top: int = 10) -> list[Hit]:
        """`volume`, `score` and any `series`, best first, for a unit vector from `embedder`. Ties keep their order."""
        _require_top(top)
        vector = np.asarray(vector, np.float32)
        if vector.shape != self.vectors.shape[1:] or not np.isfinite(vector).all():
            cause = f"the query is not a vector of {self.vectors.shape[1]} finite numbers"
            raise ModelError(cause, "Embed it with the model that made the index.", source=self.folder.path)
        scores = self.vectors @ vector
        rows = np.flatnonzero(scores >= np.partition(scores, -top)[-top]) if top < len(self) else np.arange(len(self))
        hits = []
        for row in rows[np.argsort(-scores[rows], kind="stable")[:top]].tolist():
            volume, series = (self._names[name][row].as_py() for name in ("volume", "series"))
            hits.append(
                {"volume": volume, "score": float(scores[row].clip(-1, 1))} | ({"series": series} if series else {})
            )
        return hits

    def _checked(self, model: StrPath | Embedder) -> Embedder:
        embedder = as_embedder(model, join_processes())
        self.folder.require_model(identity_of(embedder), embedder.model.name_or_path, _GIVE_MODEL)
        self._fingerprint: Hashable = self._given and self._given.fingerprint()
        return embedder


def require_query(text: str | None, scan: Scan | None, top: int, reading: dict[str, Any]) -> None:
    """Refuse a query that cannot be answered. It needs no index, so it can come before a large one is loaded."""
    if (text is None) == (scan is None):
        raise InputError("a search needs one query", "Give either --text or --scan (in Python, text or scan).")
    if scan is None and not (isinstance(text, str) and text.strip()):
        raise InputError(f"cannot be {text!r}", "Describe the scans in words, or give a scan as scan.", source="text")
    if scan is None and (given := [name for name, value in reading.items() if value is not None]):
        raise InputError(f"{given[0]} is no option of a search by text", "Leave it out.")
    _require_top(top)


def _require_top(top: int) -> None:
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"cannot be {top!r}", "Ask for 1 or more results.", source="top")
