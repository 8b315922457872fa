"""Where in a scan a finding's score comes from, by integrated gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Progress
from ctvlp.errors import InputError, ModelError, warn
from ctvlp.inference.engine import grid_of, judge_scan, pixel_values_of
from ctvlp.inference.explain.overlays import HeatMap, Overlay
from ctvlp.inference.placement import Device, DType, join_processes, load_on_device, require_batch_size
from ctvlp.inference.support import labels_elsewhere
from ctvlp.inference.task import LogOdds, Target, scoring_task
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.backbones.base import VisionBackbone
from ctvlp.models.loading import load_config, load_processor
from ctvlp.volumes import Resampled, Scan, Volume
from ctvlp.volumes.io.reading import read_volume
from ctvlp.volumes.spatial.geometry import voxel_spacing

STEPS = 3
BASELINE_BLUR = 1 / 4
SMOOTHING = 1 / 64
VOXELS_AT_ONCE = 2**20
"""Smaller scans share a pass. For a larger one, the backward pass computes each block's activations again."""


@dataclass(frozen=True, eq=False)
class Explanation:
    """One finding in one scan.

    Attributes:
        score: What `ctvlp classify` gives.
        heat: On the scan's original grid: the evidence for the finding, from 0 to 1 at the peak, however low the score.
        peak: The peak's index (i, j, k), or None if nothing raises the score.
        seen: The scan on the model's grid.
        notes: Doubts about the scan or the label.
    """

    label: str
    score: float
    scan: Volume
    heat: Volume
    peak: tuple[int, ...] | None
    seen: Resampled
    notes: tuple[str, ...] = ()

    @property
    def peak_mm(self) -> tuple[float, ...] | None:
        """The peak in RAS mm."""
        return None if self.peak is None else tuple((self.heat.affine @ [*self.peak, 1])[:3].tolist())


@dataclass
class Explainer:
    """Heat maps of any method's zero-shot scores, or of a trained classifier's.

    Args:
        model: A contrastive model or a classifier.
        processor: Its processor.
        steps: How many gradients are averaged. Time grows with it, and memory does not.
        batch_size: How many of those are taken at once. By default, as the scan's size allows.

    Example:
        ```python
        found = Explainer.from_pretrained("ctvlp-demo/model").explain("scan.nii.gz", "Lung nodule")
        found.score, found.peak_mm
        ```
    """

    model: Any
    processor: Any
    steps: int = STEPS
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self._target: Target = scoring_task(self.model.config).load("target")(self.model, self.processor)
        if not isinstance(self.steps, Integral) or self.steps < 1:
            raise InputError(f"cannot be {self.steps!r}", "Give 1 or more.", source="steps")
        require_batch_size(self.batch_size)

    @classmethod
    def from_pretrained(
        cls,
        source: StrPath,
        steps: int = STEPS,
        *,
        device: Device = None,
        dtype: DType = None,
        batch_size: int | None = None,
    ) -> Self:
        """Load a model and its processor from a folder or a repo id."""
        scoring_task(load_config(source), source)
        return cls(load_on_device(source, join_processes(device), dtype), load_processor(source), steps, batch_size)

    def explain(
        self,
        scan: Scan,
        label: str,
        prompts: Prompts | None = None,
        progress: Progress = lambda _done, _total: None,
        *,
        force: bool = False,
        **reading: Any,
    ) -> Explanation:
        """One finding's map, in memory. It takes 8 bytes for each voxel of the scan; `write_explanations` does not.

        Args:
            scan: A path, or anything else that `load_volume` takes.
            label: A finding in words, or one of a classifier's labels.
            prompts: Other wording, with {} for the label.
            progress: Called with the steps done and their total.
            force: Explain an unfit scan, or a label that the model did not learn, with the reason in `notes`.
            **reading: The keywords of `load_volume`.

        Returns:
            The score, and the heat map on the scan's original grid.
        """
        label = self.label(label, prompts)
        label_notes = self.label_notes(label, force)
        seen, notes = self.read(scan, force, [label], **reading)
        reading |= {"series": seen.series} if seen.series else {}
        volume = scan if isinstance(scan, Volume) and scan.trusted and not reading else read_volume(scan, **reading)
        score, heat = self.evidence(seen, volume.array.shape, volume.affine, label, prompts, progress)
        return Explanation(label, score, volume, heat.volume(), heat.peak, seen, (*notes, *label_notes))

    def read(
        self, scan: Scan, force: bool = False, labels: Sequence[str] = (), **reading: Any
    ) -> tuple[Resampled, list[str]]:
        """The scan on the model's grid, and the notes on it. One unfit for any label is refused, unless forced."""
        seen = grid_of(self.model, self.processor, labels).read(scan, **reading)
        elsewhere = list(labels_elsewhere(self.model.config, seen.regions, labels))
        result = judge_scan(self.model, self.processor, seen, scan, force, elsewhere)
        result.warn_or_raise(scan)
        return seen, result.notes

    def label_notes(self, label: str, force: bool = False) -> list[str]:
        """The doubts about a label. One that the model did not learn is refused, unless it is forced."""
        for note in (notes := self._target.notes(label, force)):
            warn(note)
        return notes

    def evidence(
        self,
        seen: Resampled,
        shape: tuple[int, ...],
        affine: np.ndarray,
        label: str,
        prompts: Prompts | None,
        progress: Progress,
    ) -> tuple[float, HeatMap]:
        """The score and the map of a label, for a scan that came with this `shape` and `affine`."""
        log_odds, spacing = self.log_odds(label, prompts), voxel_spacing(seen.affine)[::-1]
        with torch.inference_mode(False), self.model.evaluating():
            pixels = pixel_values_of([seen], self.model, self.processor)
            score = self._target.score(label, log_odds, pixels)
            with _checkpointing(self.model, pixels.numel()):
                shares = self.attribute(log_odds, pixels[0].squeeze(0), spacing, progress)
        shares = shares.reshape(pixels.shape[1:]).sum(0)
        if not shares.isfinite().all():
            raise ModelError("its gradients are not finite", "Check its weights, and load it in float32.")
        heat = HeatMap(blurred(shares.cpu(), spacing, SMOOTHING, "constant").numpy(), seen.affine, shape, affine)
        if heat.peak is None:
            warn(f"Nothing in the scan raises the score of {label}.")
        return score, heat

    def attribute(self, log_odds: LogOdds, pixels: Tensor, spacing: np.ndarray, progress: Progress) -> Tensor:
        """Each voxel's share of the log-odds: (scan − baseline) × the mean gradient on the line between the two.

        `pixels` and the result are (depth, height, width), with channels first if there are several. With enough steps,
        the result sums to the rise in `log_odds`.
        """
        baseline, total, steps = self.baseline(pixels, spacing), torch.zeros_like(pixels), self.steps
        size = self.batch_size or max(VOXELS_AT_ONCE // pixels.numel(), 1)
        for start in range(0, steps, size):
            progress(start, steps)
            points = [baseline.lerp(pixels, (step + 0.5) / steps) for step in range(steps)[start : start + size]]
            with torch.enable_grad():
                inputs = torch.stack(points).requires_grad_()
                score = log_odds(inputs.view(len(inputs), -1, *pixels.shape[-3:])).sum()
                total += torch.autograd.grad(score, inputs)[0].sum(0)
        progress(steps, steps)
        return total * (pixels - baseline) / steps

    def baseline(self, pixels: Tensor, spacing: np.ndarray) -> Tensor:
        """The scan, heavily blurred. A voxel that equals the baseline gets no share, so air would hide emphysema."""
        return blurred(pixels, spacing, BASELINE_BLUR, "nearest")

    def label(self, label: str, prompts: Prompts | None = None) -> str:
        """The label as the model spells it. One that it cannot score is refused."""
        if not isinstance(label, str) or not label.strip():
            raise InputError(f"cannot be {label!r}", "Name a finding in words.", source="label")
        return self._target.label(label, prompts)

    def log_odds(self, label: str, prompts: Prompts | None = None) -> LogOdds:
        """The label's score before its sigmoid and any calibration, as a function that gradients flow through."""
        return self._target.log_odds(self.label(label, prompts), prompts)


def on_scan_grid(values: np.ndarray, seen: Resampled, like: Volume) -> Volume:
    """Values on a model's grid, interpolated onto a scan's. They fade to 0 where the model's grid ends."""
    return Volume(Overlay(values, seen.affine, like.array.shape, like.affine).array(), like.affine)


def blurred(values: Tensor, spacing: np.ndarray, share: float, mode: str) -> Tensor:
    """A Gaussian blur, equal in mm along each axis. Its sigma is `share` of the side of a cube as large as the grid."""
    sigmas = share * np.cbrt(np.prod(spacing * values.shape[-3:])) / spacing
    blur = ndimage.gaussian_filter(values.numpy(force=True), [0] * (values.ndim - 3) + list(sigmas), mode=mode)
    return torch.from_numpy(blur).to(values.device)


@contextmanager
def _checkpointing(model: nn.Module, voxels: int) -> Iterator[None]:
    """Checkpoint the vision tower's blocks for a large input."""
    towers = [module for module in model.modules() if isinstance(module, VisionBackbone) and voxels > VOXELS_AT_ONCE]
    for tower in towers:
        tower.recomputes_in_eval = True
    try:
        yield
    finally:
        for tower in towers:
            tower.recomputes_in_eval = False
