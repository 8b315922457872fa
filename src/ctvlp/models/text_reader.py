"""A Hugging Face text model that reads the whole of a report, however long."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ctvlp.core.files import StrPath
from ctvlp.models.backbones.text import token_limit
from ctvlp.models.contrastive.chunking import Chunker
from ctvlp.models.pretrained import load_tokenizer, load_weights

Device = str | torch.device | None
_TOKENS_AT_ONCE = 4096


class Reader:
    """`unused` names the parts of the model whose weights the checkpoint need not hold."""

    def __init__(self, auto_class: Any, source: StrPath, device: Device = None, unused: tuple[str, ...] = ()) -> None:
        name = str(source)
        remedy = "Give the folder or repo id of a text model with a tokenizer and safetensors weights."
        model = load_weights(auto_class, name, remedy, lambda _: unused, dtype=torch.float32)
        self.tokenizer = load_tokenizer(name, remedy)
        self.name = Path(name).resolve().name if Path(name).is_dir() else name
        self.model = model.eval().to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.limit = token_limit(self.tokenizer, model.config)

    def pieces(self, text: str, prefix: str = "") -> list[list[int]]:
        """The token ids of `text`, in as many chunks as the model needs. `prefix` goes before each."""
        text = text.strip()
        return Chunker(self.tokenizer, self.limit, prefix).chunks([text])[text]

    def run(self, pieces: Sequence[list[int]], **options: Any) -> Iterator[tuple[list[int], Any]]:
        """Batches of like length, padded on the right: which pieces each holds, and the model's output."""
        waiting = sorted(range(len(pieces)), key=lambda index: -len(pieces[index]))
        pad = getattr(self.model.config, "pad_token_id", None)
        while waiting:
            longest = len(pieces[waiting[0]])
            size = 1 if pad is None else max(_TOKENS_AT_ONCE // longest, 1)
            batch, waiting = waiting[:size], waiting[size:]
            ids = torch.tensor([pieces[index] + [pad] * (longest - len(pieces[index])) for index in batch])
            mask = torch.arange(longest) < torch.tensor([len(pieces[index]) for index in batch])[:, None]
            device = self.model.device
            with torch.inference_mode():
                output = self.model(input_ids=ids.to(device), attention_mask=mask.long().to(device), **options)
            yield batch, output

    def notes_on_length(self, split: int) -> list[str]:
        note = f"Reports above the {self.limit:,} tokens of {self.name}, read whole but in pieces: {split:,}."
        return [note] if split else []
