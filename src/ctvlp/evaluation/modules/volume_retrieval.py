from typing import Any

from ctvlp.evaluation.metrics.functional import volume_retrieval_metrics
from ctvlp.evaluation.modules import base


class VolumeRetrieval(base.Module):
    """Volume-to-volume mAP at K. A prediction is a scan's embedding, and its reference is its labels."""

    formats = ((base.NUMBERS, base.NUMBERS),)

    def measure(self, predictions: list[Any], references: list[Any], **options: Any) -> dict[str, Any]:
        return volume_retrieval_metrics(predictions, references, **options)
