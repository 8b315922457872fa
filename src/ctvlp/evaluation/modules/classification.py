from typing import Any

from ctvlp.evaluation.metrics.functional import classification_metrics
from ctvlp.evaluation.modules import base


class Classification(base.Module):
    """AUROC, AUPRC, accuracy, F1, precision and recall, for each finding and as a macro average.

    A prediction is a scan's scores from 0 to 1. A reference is its labels (1, 0, or -1 for unknown) or, with
    `exclusive`, its class number.
    """

    formats = ((base.NUMBERS, base.NUMBERS), (base.NUMBERS, base.NUMBER), (base.NUMBER, base.NUMBER))

    def measure(self, predictions: list[Any], references: list[Any], **options: Any) -> dict[str, Any]:
        return classification_metrics(references, predictions, **options)
