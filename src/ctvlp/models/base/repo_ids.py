"""Telling a model's name on the Hub from its folder."""

from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ctvlp.core.files import StrPath


def is_repo_id(name: StrPath) -> bool:
    try:
        validate_repo_id(str(name))
    except HFValidationError:
        return False
    return True


def is_on_hub(source: StrPath) -> bool:
    """Whether `from_pretrained` would look for this name on the Hub, and not on the disk."""
    return is_repo_id(source) and not Path(source).exists()


def as_repo_id(source: str) -> str | None:
    """`source`, unless it names something on this machine."""
    return source if is_on_hub(source) else None
