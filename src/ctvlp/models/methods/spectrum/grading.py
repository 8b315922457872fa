"""ctvlp's addition to Spectrum: grading one scan, with no report and no second scan to compare it with.

Training keeps running means for each finding: of the related scans' vectors, of d_T, and of s_forward − s_reverse.
"""

import torch
from torch import Tensor

from ctvlp.models.contrastive.layers import unit
from ctvlp.models.methods.spectrum.burden import BurdenHead
from ctvlp.models.methods.spectrum.losses import Relations

MIN_GAP = 0.1
"""Below this mean gap, a finding's order was not learned: a constant direction also satisfies `delta`."""


@torch.no_grad()
def update_running_means(head: BurdenHead, images: Tensor, texts: Tensor, pairs: Relations) -> Tensor:
    """Update them from a batch's whole-study vectors (batch, dim). Returns the batch's mean gap."""
    d_text = head.text_direction(texts[pairs.low], texts[pairs.high], pairs.finding)
    low, high = (head.condition(images[studies], pairs.finding) for studies in (pairs.low, pairs.high))
    gaps = head.gap(low, high, d_text)
    head.typical_scan.follow(pairs.finding, (images[pairs.low] + images[pairs.high]) / 2)
    head.typical_direction.follow(pairs.finding, d_text)
    head.typical_gap.follow(pairs.finding, gaps[:, None])
    return gaps.sum() / max(len(gaps), 1)


def grade(head: BurdenHead, images: Tensor, finding: int) -> Tensor | None:
    """The gap from training's typical scan with this finding to each scan, in 0…1. None if it was not learned."""
    index = torch.full((len(images),), finding, device=images.device)
    if head.typical_gap(index).max() < MIN_GAP:
        return None
    source, target = head.condition(unit(head.typical_scan(index)), index), head.condition(images, index)
    return 0.5 + head.gap(source, target, unit(head.typical_direction(index))) / 4
