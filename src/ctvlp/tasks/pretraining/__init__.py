"""Aligning scans with reports, by any method: zero-shot scores and retrieval."""

from ctvlp.inference.task import Task, register_pipeline, register_task
from ctvlp.tasks.pretraining.pipeline import CTFeatureExtractionPipeline, CTZeroShotPipeline, ZeroShotTarget


def _default_model() -> str | None:
    from ctvlp.conversion import default_model  # slow to import, and rarely needed

    return default_model()


register_task(
    Task(
        pipeline=CTZeroShotPipeline,
        processor=None,
        job=f"{__name__}.job:PretrainingJob",
        evaluator=f"{__name__}.evaluation:ZeroShotEvaluator",
        target=ZeroShotTarget,
        default_model=_default_model,
        hub_task="zero-shot-image-classification",
        purpose="This model scores findings named in words, and maps scans and English text into one space.",
        limits=("A score is not a calibrated probability, and changes with the wording of the prompt.",),
        card_metrics={
            "zero_shot": r"macro\.(auroc|auprc|f1)|by_support\.\w+\.auroc",
            "retrieval": r"(text_to_volume|volume_to_text)\.recall_at_(1|5|10)",
        },
    )
)
register_pipeline("ct-feature-extraction", CTFeatureExtractionPipeline, _default_model)
