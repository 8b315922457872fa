"""Using a trained model: loading it, embedding scans and text, and scoring findings."""

from ctvlp.inference.embedding import Embedder
from ctvlp.inference.zero_shot import ZeroShotScorer
from ctvlp.models.loading import load_config, load_model, load_processor

__all__ = ["Embedder", "ZeroShotScorer", "load_config", "load_model", "load_processor"]
