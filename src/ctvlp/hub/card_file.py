"""A model card as its two parts, the Hub's metadata and the text, to and from README.md."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HTTPError

from ctvlp.errors import ModelError
from ctvlp.files import StrPath
from ctvlp.hub.repos import CARD_FILE
from ctvlp.models.base.repo_ids import is_on_hub

FORMAT_VERSION = 1
OWN_KEY = "ctvlp"
"""The key of the metadata under which a card keeps what later runs inherit."""

_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)


@dataclass
class Card:
    metadata: dict[str, Any]
    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = path.read_text(encoding="utf-8-sig")
            found = _FRONT_MATTER.match(content)
            metadata = (yaml.safe_load(found[1]) if found else None) or {}
        except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
            cause = f"cannot be read as a model card ({' '.join(str(error).split())})"
            raise ModelError(cause, "Correct or remove it.", source=path) from error
        if not isinstance(metadata, dict) or not isinstance(own := metadata.get(OWN_KEY, {}), dict):
            raise ModelError("its metadata is no YAML mapping", "Correct or remove it.", source=path)
        if not isinstance(version := own.get("format_version", FORMAT_VERSION), int) or version > FORMAT_VERSION:
            raise ModelError("was written by a newer ctvlp", "Upgrade ctvlp.", source=path)
        return cls(metadata, content[found.end() if found else 0 :])

    def __str__(self) -> str:
        return f"---\n{yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True)}---\n\n{self.text.strip()}\n"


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


def as_text(value: object) -> str:
    """Someone's words on one line, with nothing that Markdown or HTML would act on."""
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(str(value).split()))
