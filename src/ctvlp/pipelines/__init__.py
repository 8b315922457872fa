"""The `ct-*` tasks of `transformers.pipeline`."""

from transformers import AutoModel
from transformers.pipelines import PIPELINE_REGISTRY

from ctvlp.pipelines.feature_extraction import CTFeatureExtractionPipeline
from ctvlp.pipelines.zero_shot import CTZeroShotPipeline

for _task, _pipeline in {
    "ct-zero-shot": CTZeroShotPipeline,
    "ct-feature-extraction": CTFeatureExtractionPipeline,
}.items():
    PIPELINE_REGISTRY.register_pipeline(_task, _pipeline, AutoModel, {"model": ("ctvlp/t3d", "main")}, "multimodal")

__all__ = ["CTFeatureExtractionPipeline", "CTZeroShotPipeline"]
