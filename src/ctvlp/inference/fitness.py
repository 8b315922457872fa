"""Whether a model may be given a scan."""

from collections.abc import Iterator, Sequence

import numpy as np

from ctvlp.errors import Doubt
from ctvlp.inference.support import labels_elsewhere
from ctvlp.models.base.modeling_base import PHANTOM_WARNING, ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.volumes import CTVolumeProcessor, Resampled
from ctvlp.volumes.regions import is_crop
from ctvlp.volumes.spatial.full_fov import FullFovScan
from ctvlp.volumes.spatial.geometry import voxel_spacing
from ctvlp.volumes.spatial.resampling import unpadded

NOTE_BEYOND, ERROR_BEYOND = 2.0, 3.0
"""The factors by which a field of view or a spacing may lie outside the range that training saw."""
NOTE_CROPPED, ERROR_CROPPED = 0.25, 0.5
THICKEST_SLICE_MM = 12.0  # no thinner slice is withheld for its spacing

_AXES = ("head to feet", "front to back", "left to right")


def scan_doubts(model: ScanModel, processor: ScanProcessor, scan: Resampled, labels: Sequence[str] = ()) -> list[Doubt]:
    """Every reason to doubt this model's result for this scan. One with the severity "error" withholds the result.

    Args:
        model: Gives the body regions that it covers, and the sizes of its training scans.
        processor: The model's.
        scan: The scan on the processor's grid.
        labels: The labels to score. A scan is unfit if they all belong to a body region that it does not show.

    Returns:
        The reader's doubts, then the first reason why the scan does not fit the model, or else the notes on its fit.

    Example:
        >>> scan_doubts(model, processor, processor.feature_extractor.read("head.nii.gz"))
        [Doubt(message='It shows the head, and the model covers the chest.', severity='error')]
    """
    grid = processor.feature_extractor
    doubts = [
        *_blankness(scan),
        *_region_doubts(model, grid, scan),
        *_label_doubts(model, scan, labels),
        *_field_of_view_doubts(model, grid, scan),
        *_crop_doubts(model, scan),
        *_spacing_doubts(model, grid, scan),
    ]
    if model.trained_on.get("only_phantoms") and not scan.is_phantom:
        doubts.append(Doubt(PHANTOM_WARNING))
    if any(doubt.severity == "error" for doubt in scan.doubts):  # its fit cannot be judged
        return list(scan.doubts)
    errors = [doubt for doubt in doubts if doubt.severity == "error"]
    return [*scan.doubts, *(errors[:1] or doubts)]


def _blankness(scan: Resampled) -> Iterator[Doubt]:
    voxels = unpadded(np.asarray(scan.voxels), scan.affine, scan.source_extent)
    if voxels.size > 1 and (value := voxels.min()) == voxels.max():
        yield Doubt(f"It is blank, since every voxel that the model sees is {value} HU.", "error")


def _region_doubts(model: ScanModel, grid: CTVolumeProcessor, scan: Resampled) -> Iterator[Doubt]:
    record, covered = model.trained_on, model.regions
    smallest = record.get("field_of_view", {}).get("min")
    knows_crops = smallest is not None and is_crop(smallest) and is_crop(scan.source_extent)
    if not covered and not record.get("other_regions"):
        shown = f" The scan shows {_named(scan.regions)}." if scan.regions else ""
        yield Doubt(f"The model has no record of the body regions that it covers.{shown}")
    elif scan.regions is None:
        yield Doubt("Its body region is not known, since an earlier release prepared it.")
    elif set(scan.regions) & set(covered):
        if (rest := [name for name in scan.regions if name not in covered]) and grid.spacing is None:
            yield Doubt(f"It also shows {_named(rest)}, so {_named(covered)} may look smaller than in training.")
        elif rest and scan.cropped > NOTE_CROPPED and set(scan.chosen_for or ()) != set(covered):
            yield Doubt(f"It was prepared without centring the grid on {_named(covered)}. Give the original.", "error")
    elif scan.regions or not (record.get("other_regions") or knows_crops):
        covers = f"covers {_named(covered)}" if covered else "was trained on crops or on other body parts"
        shown = _named(scan.regions) if scan.regions else "no head, chest or abdomen"
        yield Doubt(f"It shows {shown}, and the model {covers}.", "error")


def _label_doubts(model: ScanModel, scan: Resampled, labels: Sequence[str]) -> Iterator[Doubt]:
    elsewhere = labels_elsewhere(model.config, scan.regions, labels)
    if elsewhere and elsewhere.keys() == set(labels):
        yield Doubt(elsewhere[labels[0]], "error")


def _named(regions: Sequence[str]) -> str:
    return " and ".join(f"the {name}" for name in regions)


def _field_of_view_doubts(model: ScanModel, grid: CTVolumeProcessor, scan: Resampled) -> Iterator[Doubt]:
    if seen := model.trained_on.get("field_of_view"):
        lows, highs = seen["min"], seen["max"]
    elif (steps := grid.geometry.spacing) and not isinstance(scan, FullFovScan):
        # A converted model's grid was chosen to hold its scans. A segmenter's is only a window.
        highs = np.multiply(grid.shape, steps)
        lows = 0.75 * highs
    else:
        return
    # Lesion crops vary widely, and a segmenter works window by window.
    is_tolerant = isinstance(scan, FullFovScan) or (bool(seen) and is_crop(highs) and is_crop(scan.source_extent))
    for axis, side, low, high in zip(_AXES, scan.source_extent, lows, highs, strict=True):
        factor, limit = max(low / side, 0 if grid.spacing else side / high), ERROR_BEYOND  # a fixed grid crops the rest
        if axis == _AXES[0] and side < min(low, 0.45 * max(scan.source_extent)):
            # A slab, where a child's scan is small along every axis. Only the abdomen is often scanned in part.
            limit = 2 * ERROR_BEYOND if scan.regions == ("abdomen",) else NOTE_BEYOND
        if factor > NOTE_BEYOND:
            usual = f"training saw {low:.4g} to {high:.4g} mm" if seen else f"the model's grid spans {high:.4g} mm"
            message = f"Its field of view is {side:.4g} mm {axis}, and {usual}."
            yield Doubt(message, "error" if factor > limit and not is_tolerant else "note")


def _crop_doubts(model: ScanModel, scan: Resampled) -> Iterator[Doubt]:
    # A model that was trained on scans as large as this one is used to the crop.
    largest = model.trained_on.get("field_of_view", {}).get("max")
    factor = np.divide(scan.source_extent, largest).max() if largest else np.inf
    if scan.cropped > NOTE_CROPPED and factor > 1.1:
        is_error = scan.cropped > ERROR_CROPPED and not (largest and is_crop(scan.source_extent))
        message = f"{scan.cropped:.0%} of the body lies outside the model's grid, and is not seen."
        yield Doubt(message, "error" if is_error else "note")


def _spacing_doubts(model: ScanModel, grid: CTVolumeProcessor, scan: Resampled) -> Iterator[Doubt]:
    """Finer voxels than in training do no harm, since they are averaged."""
    steps, seen = voxel_spacing(scan.affine)[::-1], model.trained_on.get("spacing")
    if not (seen or grid.spacing):
        return
    factors = scan.source_spacing / np.maximum(steps, seen["max"] if seen else 1.5 * steps)
    axis = int(factors.argmax())
    if factors[axis] > NOTE_BEYOND * 1.001:
        step = scan.source_spacing[axis]
        usual = f"training saw up to {seen['max'][axis]:.4g}" if seen else f"the model's is {steps[axis]:.4g}"
        is_error = factors[axis] > ERROR_BEYOND and step > THICKEST_SLICE_MM
        message = f"Its voxel spacing is {step:.4g} mm {_AXES[axis]}, and {usual} mm."
        yield Doubt(message, "error" if is_error else "note")
