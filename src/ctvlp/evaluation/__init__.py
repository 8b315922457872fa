"""Measuring models on a manifest."""

from ctvlp.evaluation.run import evaluate
from ctvlp.evaluation.tasks import HELD_OUT_PROMPTS

__all__ = ["HELD_OUT_PROMPTS", "evaluate"]
