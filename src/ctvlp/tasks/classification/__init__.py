"""The classifier: findings or exclusive classes, from a method's image vector."""

from ctvlp.inference.task import Task, register_task
from ctvlp.tasks.classification.configuration_classifier import CTClassifierConfig
from ctvlp.tasks.classification.modeling_classifier import CTClassifierModel
from ctvlp.tasks.classification.pipeline import ClassifierTarget, CTClassificationPipeline
from ctvlp.tasks.classification.processing_classifier import CTClassifierProcessor

register_task(
    Task(
        pipeline=CTClassificationPipeline,
        processor=CTClassifierProcessor,
        job=f"{__name__}.job:ClassifierJob",
        evaluator=f"{__name__}.evaluation:ClassifierEvaluator",
        target=ClassifierTarget,
        hub_task="image-classification",
        purpose="This model is a classifier on its image side.",
        card_metrics={"classification": r"macro\.(auroc|auprc|f1)"},
    )
)

__all__ = ["CTClassifierConfig", "CTClassifierModel", "CTClassifierProcessor"]
