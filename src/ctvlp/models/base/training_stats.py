"""The record of what a model was trained on, and the warnings that follow from it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 2.0
"""A scan is far outside the trained range when it is beyond it by more than this factor."""

COARSEST, SHORTEST, LONGEST = 3.0, 0.25, 2.0
"""Where there is no record: the limits of a scan's spacing, sides and length, as multiples of its model's grid's."""

PHANTOM_WARNING = "This model was trained only on synthetic phantoms. It knows nothing of real patients."

_MEASURES = {"spacing": "voxel spacing", "field_of_view": "field of view"}
_AXES = ("head to feet", "front to back", "left to right")


def updated(record: dict[str, Any], geometry: Tensor, is_phantom: Tensor) -> dict[str, Any]:
    """Widen a record by a batch. `geometry` is (batch, 2, 3): spacing and field of view, in micrometres."""
    record = dict(record)
    for name, values in zip(_MEASURES, (geometry.cpu().double() / 1000).unbind(1), strict=True):
        if name in record:
            values = torch.cat([values, values.new_tensor([record[name]["min"], record[name]["max"]])])
        record[name] = {"min": values.amin(0).tolist(), "max": values.amax(0).tolist()}
    record["only_phantoms"] = record.get("only_phantoms", True) and bool(is_phantom.all())
    return record


def unfamiliar(record: dict[str, Any], spacing: Sequence[float], field_of_view: Sequence[float]) -> str | None:
    """How a scan lies far outside the trained range, or None. Both measures are (depth, height, width) in mm."""
    for (name, words), values in zip(_MEASURES.items(), (spacing, field_of_view), strict=True):
        if name in record:
            for axis, value, low, high in zip(_AXES, values, record[name]["min"], record[name]["max"], strict=True):
                if not low / TOLERANCE <= value <= high * TOLERANCE:
                    return f"its {words} is {value:.4g} mm {axis}, and training saw {low:.4g} to {high:.4g} mm"
    return None


def unsuited(
    grid_spacing: Sequence[float], grid_size: Sequence[float], spacing: Sequence[float], field_of_view: Sequence[float]
) -> str | None:
    """`unfamiliar` for a model with no record, such as a converted one: its fixed grid was chosen to suit its scans."""
    for axis, step, side, own_step, own_side in zip(
        _AXES, grid_spacing, grid_size, spacing, field_of_view, strict=True
    ):
        if own_side < SHORTEST * side or (axis == _AXES[0] and own_side > LONGEST * side):
            return f"its field of view is {own_side:.4g} mm {axis}, and the model's grid spans {side:.4g} mm"
        if own_step > COARSEST * step * 1.001:
            return f"its voxel spacing is {own_step:.4g} mm {axis}, and the model's is {step:.4g} mm"
    return None
