"""The results of a long run so far, kept on disk so that a killed run can resume."""

import base64
import hashlib
import json
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from ctvlp.core.files import make_private, writing
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.dataset.rows import Row
from ctvlp.errors import OutputError, warn

FORMAT_VERSION = 3
_TENSOR = "__tensor__"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def row_key(row: Row) -> str | None:
    """Changes with a row's files and its other cells. None if it has no file. Take it before reading."""
    volume, *masks = (source_of(row, name) for name in ("volume", "segmentation", "organ_mask"))
    return volume and digest(volume, masks, {name: cell for name, cell in row.items() if not isinstance(cell, bytes)})


class Journal:
    """Results by key, in JSON Lines. Each process appends to a separate file, and reads all the files.

    Args:
        folder: It is made when the first result is added, and only its owner can read it: results may be drafts.
        identity: All that decides a result, apart from its key. Results of another identity are not read.
    """

    def __init__(self, folder: Path, *identity: Any) -> None:
        name = digest(FORMAT_VERSION, identity)
        self._path = folder / f"{name}-{uuid.uuid4().hex[:12]}.jsonl"
        self.found: dict[str | None, Any] = {}
        """What earlier runs added."""
        for path in sorted(folder.glob(f"{name}-*.jsonl"), key=lambda path: path.stat().st_mtime_ns):
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, TypeError):  # a kill may cut a line short
                        key, result = json.loads(line, object_hook=_from_json)
                        self.found[key] = result

    def add(self, key: str | None, result: Any) -> None:
        """Keep a result made of JSON's types and tensors. Any other, or one without a key, is computed again."""
        if key is None or not _is_plain(result):
            return
        try:
            make_private(self._path.parent, is_folder=True)
            with writing(self._path.parent), make_private(self._path).open("a", encoding="utf-8") as file:
                file.write(json.dumps([key, result], default=_to_json) + "\n")
        except OutputError as error:
            warn(f"This run cannot resume if it is cut short. {error}")


def discard(folder: Path) -> None:
    """Remove a finished run's journals."""
    shutil.rmtree(folder, ignore_errors=True)


def _is_plain(value: Any) -> bool:
    """Whether JSON gives it back as it was, which it does not for a tuple or a dict with numbers as keys."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float | torch.Tensor)


def _to_json(tensor: torch.Tensor) -> dict[str, Any]:
    """As bytes, which take a quarter of the room of decimals: one scan of ORGANIC-3D's is 110,592 numbers."""
    return {_TENSOR: base64.b64encode(save({"": tensor.detach().contiguous()})).decode()}


def _from_json(value: dict[str, Any]) -> Any:
    return load(base64.b64decode(value[_TENSOR]))[""] if _TENSOR in value else value
