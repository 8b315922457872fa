"""Other people's released models, as ordinary ctvlp folders."""

from ctvlp.conversion.converting import RELEASES, convert, default_model, hub_files

__all__ = ["RELEASES", "convert", "default_model", "hub_files"]
