"""A picture of what the model will see: three central slices of each scan."""

from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.data.cache.folder import resampled
from ctvlp.data.cache.workers import file_rows, run_each
from ctvlp.data.dataset.rows import Row, has_organ_mask, name_of, organs_in, organs_of, segmentation_of
from ctvlp.errors import InputError, OutputError
from ctvlp.volumes import CTVolumeProcessor, Resampled

TILE, CAPTION, GAP = 176, 32, 12
_COLUMNS = 3
_OUTLINES = [(255, 214, 10), (86, 180, 233), (255, 90, 60), (0, 200, 130), (220, 130, 220)]
# For each view: the axis of (depth, height, width) that it cuts, and the sides at its top and on its left.
_VIEWS = ((0, "A", "R"), (1, "S", "R"), (2, "S", "A"))


def require_sheet_path(path: StrPath, overwrite: bool) -> None:
    if Path(path).suffix.lower() != ".png":
        raise OutputError("is not a contact sheet's name", "End it in .png.", source=path)
    require_free(path, overwrite=overwrite)


def write_contact_sheet(
    rows: Dataset, processor: CTVolumeProcessor, path: StrPath, *, overwrite: bool = False, workers: int | None = None
) -> None:
    """Axial, coronal and sagittal views of each row on the processor's grid, in its window, with the masks outlined."""
    outcomes = run_each(partial(_panel, processor), enumerate(file_rows(rows)), workers)
    panels = [outcome.value for outcome in sorted(outcomes, key=lambda outcome: outcome.index) if not outcome.failure]
    width, height = 3 * TILE + GAP, TILE + CAPTION + GAP
    columns = max(1, min(_COLUMNS, len(panels)))
    sheet = Image.new("RGB", (columns * width + GAP, -(-len(panels) // columns) * height + GAP), (48, 48, 48))
    for number, panel in enumerate(panels):
        sheet.paste(panel, (GAP + number % columns * width, GAP + number // columns * height))
    with atomic_path(path, overwrite=overwrite) as partial_path:
        sheet.save(partial_path, "PNG")


def _panel(processor: CTVolumeProcessor, row: Row) -> Image.Image:
    scan = resampled(row, processor)
    masks = _masks(row, scan)
    steps = np.linalg.norm(scan.affine[:3, :3], axis=0)[::-1]
    panel = Image.new("RGB", (3 * TILE, TILE + CAPTION), (24, 24, 24))
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(12)
    for number, (axis, top, left) in enumerate(_VIEWS):
        extent = np.delete(steps * scan.voxels.shape, axis)[::-1]
        width, height = np.maximum(1, (TILE - 2) * extent / extent.max()).round().astype(int).tolist()
        low, high = processor.window
        grey = _view(255 * (_slice(scan.voxels.numpy(), axis).astype(np.float32) - low) / (high - low), width, height)
        tile = np.repeat(grey.round().astype(np.uint8)[..., None], 3, axis=2)
        for index, mask in enumerate(masks):
            inside = _view(_slice(mask, axis).astype(np.float32), width, height) > 0.25
            tile[inside & ~ndimage.binary_erosion(inside)] = _OUTLINES[index % len(_OUTLINES)]
        panel.paste(Image.fromarray(tile), (number * TILE + (TILE - width) // 2, (TILE - height) // 2))
        for letter, place in ((top, (TILE // 2, 8)), (left, (7, TILE // 2))):
            draw.text((number * TILE + place[0], place[1]), letter, "white", font, "mm", stroke_width=1, stroke_fill=0)
    spacing, covered = (
        " x ".join(f"{mm:.3g}" for mm in sizes[::-1]) for sizes in (scan.source_spacing, scan.source_extent)
    )
    name = name_of(row) if len(name_of(row)) <= 72 else f"...{name_of(row)[-69:]}"
    draw.text((4, TILE + 1), name, "white", font)
    draw.text((4, TILE + 16), f"stored at {spacing} mm, covering {covered} mm", "silver", font)
    return panel


def _masks(row: Row, scan: Resampled) -> list[np.ndarray]:
    try:
        segmentation = segmentation_of(row, scan)
        organs = list(organs_of(row, organs_in(row), scan)) if has_organ_mask(row) else []
    except InputError:  # it is among the problems; the scan is still worth seeing
        return []
    return [np.zeros(scan.voxels.shape, bool) if segmentation is None else segmentation > 0, *organs]


def _slice(values: np.ndarray, axis: int) -> np.ndarray:
    plane = values.take(values.shape[axis] // 2, axis)
    return plane[::-1] if axis else plane  # depth runs from the feet, and a picture from the top


def _view(plane: np.ndarray, width: int, height: int) -> np.ndarray:
    """Voxels stay blocks when enlarged, so that a coarse grid looks coarse."""
    return np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize((width, height), Image.Resampling.BOX))
