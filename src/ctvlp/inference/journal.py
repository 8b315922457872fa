"""The results of a long run so far, kept on disk so that a run that was killed can go on from there."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ctvlp.core.files import writing
from ctvlp.data.cache.stamps import source_of
from ctvlp.data.dataset.rows import Row, reading_options
from ctvlp.errors import OutputError, warn
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor

FORMAT_VERSION = 1
_TENSOR = "__tensor__"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def model_digest(model: ScanModel, processor: ScanProcessor) -> str:
    """Changes with the weights, their precision, the config, the processor, the tokenizer and ctvlp's version."""
    weights = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        weights.update(f"{name}{tensor.shape}{tensor.dtype}".encode())
        weights.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    tokenizer = processor.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return digest(
        version("ctvlp"),
        weights.hexdigest(),
        model.config.to_json_string(),
        getattr(model, "generation_config", None),
        processor.saved_settings(),
        processor.feature_extractor.settings(),
        backend.to_str() if backend else getattr(tokenizer, "get_vocab", dict)(),
        getattr(tokenizer, "chat_template", None),
    )


def row_key(row: Row, *more: Any) -> str | None:
    """Changes with a row's scan, how it is read, and `more`. None if it has no file. Take it before reading."""
    source = source_of(row, "volume")
    return source and digest(source, reading_options(row), more)


class Journal:
    """Results by key, in JSON Lines. Each process appends to a file of its own, and reads those of all.

    Args:
        folder: It is made when the first result is added.
        identity: All that decides a result, apart from its key. What was added under another is never seen.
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
        with writing(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps([key, result], default=_to_json) + "\n")

    def resumed(
        self, run: Callable[[Sequence[int]], Sequence[Any]], key_of: Callable[[int], str | None]
    ) -> Callable[[Sequence[int]], list[Any]]:
        """`run`, which gives a result for each index, with earlier results reused and new ones kept if they can be."""

        def run_rest(indices: Sequence[int]) -> list[Any]:
            keys = {index: key_of(index) for index in indices}
            rest = [index for index in indices if keys[index] not in self.found]
            new = dict(zip(rest, run(rest) if rest else (), strict=True))
            try:
                for index, result in new.items():
                    self.add(keys[index], result)
            except OutputError as error:
                warn(f"This run cannot resume if it is cut short. {error}")
            return [new[index] if index in new else self.found[keys[index]] for index in indices]

        return run_rest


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
    return {_TENSOR: str(tensor.dtype).removeprefix("torch."), "values": tensor.tolist()}


def _from_json(value: dict[str, Any]) -> Any:
    return torch.tensor(value["values"], dtype=getattr(torch, value[_TENSOR])) if _TENSOR in value else value
