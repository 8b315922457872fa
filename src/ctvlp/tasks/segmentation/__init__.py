"""The segmenter."""

from ctvlp.inference.task import Task, register_task
from ctvlp.tasks.segmentation.configuration_segmenter import CTSegmenterConfig
from ctvlp.tasks.segmentation.modeling_segmenter import CTSegmenterModel
from ctvlp.tasks.segmentation.pipeline import CTSegmentationPipeline
from ctvlp.tasks.segmentation.processing_segmenter import CTSegmenterProcessor

register_task(
    Task(
        pipeline=CTSegmentationPipeline,
        processor=CTSegmenterProcessor,
        job=f"{__name__}.job:SegmenterJob",
        evaluator=f"{__name__}.evaluation:SegmenterEvaluator",
        hub_task="image-segmentation",
        purpose="This model is a segmenter on its image side.",
        card_metrics={"segmentation": r"macro\.dice"},
    )
)

__all__ = ["CTSegmenterConfig", "CTSegmenterModel", "CTSegmenterProcessor"]
