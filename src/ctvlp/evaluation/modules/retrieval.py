from typing import Any

from ctvlp.evaluation.metrics.functional import retrieval_metrics
from ctvlp.evaluation.modules import base


class Retrieval(base.Module):
    """Recall at K in both directions. A prediction is a scan's embedding, and its reference is its report's."""

    formats = ((base.NUMBERS, base.NUMBERS),)

    def measure(self, predictions: list[Any], references: list[Any], **options: Any) -> dict[str, Any]:
        return retrieval_metrics(predictions, references, **options)
