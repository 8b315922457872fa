"""A model card as its two parts, the Hub's metadata and the text, to and from README.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import CardData, RepoCard, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HTTPError

from ctvlp.core.files import StrPath
from ctvlp.core.validation import require_format, validate
from ctvlp.errors import ModelError
from ctvlp.hub.repos import CARD_FILE
from ctvlp.models.base.repo_ids import is_on_hub

FORMAT_VERSION = 1
OWN_KEY = "ctvlp"
"""The key of the metadata under which a card keeps what later runs inherit."""


@dataclass
class Card:
    """Not a `ModelCard`, which refuses a base model's card for a `model-index` that is never used here."""

    metadata: dict[str, Any]
    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            card = RepoCard(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            cause = f"cannot be read as a model card ({' '.join(str(error).split())})"
            raise ModelError(cause, "Correct or remove it.", source=path) from error
        own = validate(card.data.get(OWN_KEY, {}), dict, path, name=OWN_KEY, error=ModelError)
        require_format(own.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path, ModelError)
        return cls(card.data.to_dict(), card.text)

    def __str__(self) -> str:
        return f"---\n{CardData(**self.metadata).to_yaml()}\n---\n\n{self.text.strip()}\n"


def find_card(source: StrPath) -> Path | None:
    """The README.md of a folder or a repo. None if there is none, or if the Hub cannot be reached."""
    if not is_on_hub(source):
        path = Path(source) / CARD_FILE
        return path if path.is_file() else None
    if cached := try_to_load_from_cache(str(source), CARD_FILE):
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(str(source), CARD_FILE))
    except (HTTPError, OSError, ValueError):
        return None
