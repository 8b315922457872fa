"""Random changes to a training scan that leave its report true."""

import re
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from ctvlp.errors import ModelError, warn
from ctvlp.reports import MAX_REPORT_LENGTH, has_sided_anatomy, parse_report, swap_sides
from ctvlp.reports.sides import has_unread_sides

_DEPTH, _HEIGHT, _WIDTH = -3, -2, -1
_ENGLISH = re.compile(r"\b(?:the|and|with|without|there|left|right)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Augmentation:
    """All off by default.

    Args:
        flip_left_right: the chance of a mirror image. "Left" and "right" are swapped in the report. A report that no
            swap can mend (a middle lobe, a lingula) is never mirrored. Nor, with a warning, is one whose sides
            cannot be read: in another language, or as in "L hilum".
        reorient: the chance of a random flip head to feet and front to back, and a swap of the two in-plane axes.
            For lesion crops only: it turns a whole chest on its head.
        shift: the largest shift along each axis, as a share of its length.
        intensity_shift: the largest offset, in HU.
        sentence_dropout: the chance that each sentence is left out of the text that the encoder reads.
    """

    flip_left_right: float = 0.0
    reorient: float = 0.0
    shift: float = 0.0
    intensity_shift: float = 0.0
    sentence_dropout: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value, most = getattr(self, field.name), 1000 if field.name == "intensity_shift" else 1
            if not isinstance(value, int | float) or not 0 <= value <= most:
                raise ModelError(f"cannot be {value!r}", f"Give 0 to {most}.", source=f"augmentation.{field.name}")

    def apply(
        self, voxels: Tensor, masks: Tensor | None, report: str, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor | None, str]:
        """Change HU (depth, height, width), masks (organs, depth, height, width) and the report together."""
        flips, transpose = [], False
        if rng.random() < self.flip_left_right and _sides_are_read(report) and not has_sided_anatomy(report):
            flips.append(_WIDTH)
            report = swap_sides(report)
        if rng.random() < self.reorient:
            flips += [axis for axis in (_DEPTH, _HEIGHT) if rng.random() < 0.5]
            is_square = voxels.shape[_HEIGHT] == voxels.shape[_WIDTH]
            transpose = is_square and rng.random() < 0.5 and swap_sides(report) == report and _sides_are_read(report)
        shifts = [round(rng.uniform(-self.shift, self.shift) * length) for length in voxels.shape]

        def move(volume: Tensor) -> Tensor:
            volume = volume.flip(flips) if flips else volume
            volume = volume.transpose(_HEIGHT, _WIDTH) if transpose else volume
            for axis, shift in zip((_DEPTH, _HEIGHT, _WIDTH), shifts, strict=True):
                if shift:  # the edge is repeated: rolling would bring one side in at the other
                    length = volume.shape[axis]
                    volume = volume.index_select(axis, (torch.arange(length) - shift).clamp(0, length - 1))
            return volume

        voxels = move(voxels)
        if self.intensity_shift:
            voxels = voxels + rng.uniform(-self.intensity_shift, self.intensity_shift)
        return voxels, None if masks is None else move(masks), report


def _sides_are_read(report: str) -> bool:
    """No list holds every language's words for left and right, so a report must also be known to be English."""
    if not has_unread_sides(report) and (
        len(report.split()) < 2
        or _ENGLISH.search(report)
        or parse_report(report[:MAX_REPORT_LENGTH], organs=()).recognised
    ):
        return True
    warn(
        'Some reports may name a side in words that cannot be swapped (another language, or "L" for left), so their '
        "scans are not mirrored. Write left and right in English, or set processor.augmentation.flip_left_right=0."
    )
    return False
