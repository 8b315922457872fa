"""Recipes, and training from them."""

from ctvlp.training.caching import prepare_cache
from ctvlp.training.recipes import Recipe, load_recipe
from ctvlp.training.run import train

__all__ = ["Recipe", "load_recipe", "prepare_cache", "train"]
