"""The tasks, a folder each: its model, training job, pipeline and evaluator. Importing a folder registers it."""

from ctvlp.tasks import classification, pretraining, reporting, segmentation

__all__ = ["classification", "pretraining", "reporting", "segmentation"]
