from collections import defaultdict
from typing import Any

import numpy as np

from ctvlp.errors import InputError
from ctvlp.evaluation.metrics.functional import dice, macro
from ctvlp.evaluation.modules import base
from ctvlp.volumes import Volume, load_mask


class Dice(base.Module):
    """Each class's mean Dice over the scans where either mask has it, and the mean over classes.

    A prediction and its reference are label maps of one shape, with 0 for background. If the prediction is a `Volume`,
    the reference is any mask that knows its place, and is laid onto that grid. `labels` is ``{id: name}``.
    """

    formats = ((base.NUMBERS, base.NUMBERS),)

    def prepare(self, predictions: Any, references: Any) -> tuple[list[list[int]], list[list[float]]]:
        """Masks are too large to keep, so a pair is stored as its classes and their Dice."""
        if len(predictions) != len(references):
            cause = f"there are {len(predictions)} predictions and {len(references)} references"
            raise InputError(cause, "Give one reference for each prediction.", source=self.name)
        scans = [_by_class(*pair) for pair in zip(predictions, references, strict=True)]
        return [list(scan) for scan in scans], [list(scan.values()) for scan in scans]

    def measure(self, predictions: list[Any], references: list[Any], **options: Any) -> dict[str, Any]:
        scores = defaultdict(list)
        for classes, values in zip(predictions, references, strict=True):
            for label, value in zip(classes, values, strict=True):
                scores[int(label)].append(value)
        names = options.get("labels") or {label: str(label) for label in sorted(scores)}
        means = {name: macro(scores[int(label)]) for label, name in names.items() if int(label)}
        return {"macro": {"dice": macro(means.values())}, "classes": {name: {"dice": means[name]} for name in means}}


def _by_class(prediction: Any, reference: Any) -> dict[int, float]:
    if isinstance(prediction, Volume):
        prediction, reference = prediction.array, load_mask(reference, prediction).array
    elif isinstance(reference, Volume):
        raise InputError("the reference is a Volume and the prediction is not", "Give both as Volumes, or as arrays.")
    predicted, truth = (np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask) for mask in (prediction, reference))
    if predicted.shape != truth.shape or predicted.ndim < 2:
        cause = f"a prediction has the shape {predicted.shape} and its reference {truth.shape}"
        raise InputError(cause, "Give a list of label maps, each pair on one grid.")
    ids = np.union1d(predicted[predicted != 0], truth[truth != 0])
    if ids.dtype.kind not in "biuf" or not (np.isfinite(ids) & (ids >= 0) & (ids % 1 == 0)).all():
        raise InputError("a mask holds values that are not class ids", "Give label maps, not logits or probabilities.")
    return {int(label): dice(truth == label, predicted == label) for label in ids}
