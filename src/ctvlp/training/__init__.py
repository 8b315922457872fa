"""Recipes, and training from them."""

from ctvlp.training.recipes import Recipe, load_recipe
from ctvlp.training.run import prepare_cache, train

__all__ = ["Recipe", "load_recipe", "prepare_cache", "train"]
