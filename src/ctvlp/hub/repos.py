"""A model repo's files, its card, and the Hub's failures as messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import CardData, RepoCard
from huggingface_hub.errors import HTTPError, OfflineModeIsEnabled

from ctvlp.core.files import StrPath
from ctvlp.core.validation import require_format, validate
from ctvlp.data.cache.downloads import Failure
from ctvlp.errors import InputError, ModelError
from ctvlp.models.base.auto_map import SHIM_FILE
from ctvlp.models.contrastive.corpus import LEARNED_FILE
from ctvlp.models.pretrained import find_file, is_on_hub

CARD_FILE = "README.md"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
SETTINGS = (
    *("config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json", SHIM_FILE),
    LEARNED_FILE,
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "bpe.codes", "*.model"),
)
"""The configs and tokenizer files of any model."""
FORMAT_VERSION = 1
METADATA_KEY = "ctvlp"
"""The key of the metadata under which a card keeps what later runs inherit."""


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a file at the top of a repo has one of these names."""
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)


@contextmanager
def hub_errors(kind: type[InputError], repo_id: str, *, failed: str, refused: str = "") -> Iterator[None]:
    """Raise a failed request as `kind`, with its cause. `refused` is the remedy for an upload that is refused."""
    try:
        yield
    except InputError:
        raise
    except OfflineModeIsEnabled as error:
        raise kind("cannot be reached while HF_HUB_OFFLINE is set", "Unset it.", source=repo_id) from error
    except (HTTPError, OSError, RuntimeError, ValueError) as error:
        failure = Failure.of(error)
        if failure.status in (401, 403, 404):
            cause = f"the Hub refused the request (HTTP {failure.status}: {failure.cause})"
            raise kind(cause, refused or failure.remedy(failed), source=repo_id) from error
        raise kind(f"the transfer did not finish ({failure.cause})", failure.remedy(failed), source=repo_id) from error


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
        record = validate(card.data.get(METADATA_KEY, {}), dict, path, name=METADATA_KEY, error=ModelError)
        require_format(record.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path, ModelError)
        return cls(card.data.to_dict(), card.text)

    def __str__(self) -> str:
        return f"---\n{CardData(**self.metadata).to_yaml()}\n---\n\n{self.text.strip()}\n"


def find_card(source: StrPath) -> Path | None:
    """The README.md of a folder or a repo. None if there is none, or if the Hub cannot be reached."""
    found = find_file(source, CARD_FILE, local_files_only=True)
    return found or (find_file(source, CARD_FILE) if is_on_hub(source) else None)
