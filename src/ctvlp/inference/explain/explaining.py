"""A scan's heat maps as files, and as pictures in three planes, with the patient's right on the viewer's left."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from ctvlp.core.files import StrPath, atomic_path, locked, require_free
from ctvlp.core.progress import Stages, unwatched
from ctvlp.errors import InputError
from ctvlp.inference.explain.heat_maps import Explainer, Explanation
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.base.modeling_base import PHANTOM_WARNING
from ctvlp.volumes import Scan, Volume, load_volume
from ctvlp.volumes.io.hounsfield import hu_slices
from ctvlp.volumes.io.reading import open_scan
from ctvlp.volumes.spatial.geometry import DIRECTIONS
from ctvlp.volumes.views import VIEWS, mark_sides

FORMAT_VERSION = 1


def write_explanations(
    model: StrPath | Explainer,
    scan: Scan,
    labels: str | Sequence[str],
    out: StrPath,
    *,
    prompts: Prompts | None = None,
    window: tuple[float, float] | None = None,
    force: bool = False,
    stages: Stages = unwatched,
    **reading: Any,
) -> list[dict[str, Any]]:
    """Write a NIfTI heat map and a PNG for each label, and `explanation.json`, into the new folder `out`.

    The scan is read, and each map is written, a slice at a time. So memory does not grow with the scan.

    Args:
        model: A folder, a repo id or an `Explainer`.
        scan: A path, or anything else that `load_volume` takes.
        labels: Findings in words, or a classifier's labels.
        out: A new or empty folder.
        prompts: Other wording, with {} for the label.
        window: The HU from black to white in the picture. By default the model's.
        force: Explain an unfit scan, or a label that the model did not learn, with the reason in `notes`.
        stages: Opens a progress callback for each label.
        **reading: The keywords of `load_volume`.

    Returns:
        For each label: `label`, `score`, `peak_voxel`, `peak_ras_mm`, `notes`, and the paths `heat_map` and `picture`.

    Example:
        ```python
        write_explanations("ctvlp-demo/model", "scan.nii.gz", ["Emphysema"], "explained")[0]["picture"]
        ```
    """
    require_free(out)
    if window is not None and not float("-inf") < window[0] < window[1] < float("inf"):
        raise InputError(f"cannot be {window}", "Give two HU values, the lower first.", source="window")
    explainer = model if isinstance(model, Explainer) else Explainer.from_pretrained(model)
    given = [labels] if isinstance(labels, str) else labels
    if not (names := list(dict.fromkeys(explainer.label(label, prompts) for label in given))):
        raise InputError("there is no label to explain", "Name a finding in words.")
    label_notes = {label: explainer.label_notes(label, force) for label in names}
    grid = explainer.processor.feature_extractor
    results: list[dict[str, Any]] = []
    phantoms = [PHANTOM_WARNING] if explainer.model.trained_on.get("only_phantoms") else []
    with locked(out), atomic_path(out) as folder:
        folder.mkdir()
        seen, scan_notes = explainer.read(scan, force, names, **reading)
        reading |= {"series": seen.series} if seen.series else {}
        for label, stem in zip(names, _stems(names), strict=True):
            with stages(f"Explaining {label}") as progress:
                stream = open_scan(scan, **reading)
                score, heat = explainer.evidence(seen, stream.shape, stream.affine, label, prompts, progress)
                cuts = Cuts(stream.shape, stream.affine, heat.peak)
                hu = cuts.sample_slices(hu_slices(stream), stream.axes)
            files = {"heat_map": f"{stem}.nii.gz", "picture": f"{stem}.png"}
            heat.save(folder / files["heat_map"])
            notes = [*scan_notes, *label_notes[label]]
            caption = " ".join(["See the notes in explanation.json."] * bool(notes) + phantoms)
            picture = cuts.draw(hu, heat.on_model_grid(), label, score, window or grid.window, caption)
            picture.save(folder / files["picture"], optimize=True)
            peak_mm = heat.peak and tuple(apply_affine(heat.affine, heat.peak).tolist())
            peak = {"peak_voxel": heat.peak, "peak_ras_mm": peak_mm}
            results.append({"label": label, "score": score, **peak, "notes": notes, **files})
        name = os.fspath(scan) if isinstance(scan, str | os.PathLike) else None
        record = {"format_version": FORMAT_VERSION, "volume": name, "series": seen.series, "findings": results}
        (folder / "explanation.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    return [result | {key: str(Path(out) / result[key]) for key in files} for result in results]


def _stems(labels: Sequence[str]) -> list[str]:
    """A safe file name for each label. Those that would clash are numbered."""
    stems = ["-".join(re.findall(r"[^\W_]+", label.casefold()))[:48] or "finding" for label in labels]
    return [stem if stems.count(stem) == 1 else f"{stem}_{number}" for number, stem in enumerate(stems, 1)]


TILE, GAP, HEADER, FOOTER = 300, 6, 34, 44

_COLOURS = {0.0: (190, 20, 20), 0.5: (255, 90, 0), 1.0: (255, 240, 60)}
_OPACITY = {0.1: 0.0, 0.4: 0.6, 1.0: 0.85}
_MARK = (80, 220, 255)
_LEGEND_WIDTH = 120


def draw_planes(
    explanation: Explanation | Scan, window: tuple[float, float] = (-1000, 1000), note: str = ""
) -> Image.Image:
    """Draw axial, coronal and sagittal cuts through a heat map's peak, at one scale.

    Args:
        explanation: From `Explainer.explain`. A scan, as `load_volume` takes it, is cut through its centre instead.
        window: The HU from black to white.
        note: Words to add to the caption.

    Returns:
        An RGB picture.

    Example:
        ```python
        draw_planes(explainer.explain("scan.nii.gz", "Lung nodule"), window=(-1350, 150)).save("nodule.png")
        ```
    """
    scan = explanation.scan if isinstance(explanation, Explanation) else load_volume(explanation)
    cuts = Cuts(scan.array.shape, scan.affine, explanation.peak if isinstance(explanation, Explanation) else None)
    hu = cuts.sample_slices(np.moveaxis(scan.array, 2, 0), (2, 0, 1))
    if not isinstance(explanation, Explanation):
        picture = cuts.draw_views(hu, np.zeros_like(hu), window)
        ImageDraw.Draw(picture).text((GAP, HEADER // 2), note, "white", ImageFont.load_default(17), "lm")
        return picture
    return cuts.draw(hu, explanation.heat, explanation.label, explanation.score, window, note)


class Cuts:
    """Where the pixels of the three views lie, in a scan of this `shape` and `affine`."""

    def __init__(self, shape: tuple[int, ...], affine: np.ndarray, peak: tuple[int, ...] | None) -> None:
        box = apply_affine(affine, list(product(*((-0.5, side - 0.5) for side in shape))))
        centre, step = box.mean(0), np.ptp(box, axis=0).max() / TILE
        focus = centre if peak is None else apply_affine(affine, peak)
        across = (np.arange(TILE) - (TILE - 1) / 2) * step
        points, self._marks = [], []
        for sides in VIEWS.values():
            axes = np.array([DIRECTIONS[sides[1]], DIRECTIONS[sides[3]]])  # rightwards, and downwards
            offset = axes @ (focus - centre)
            points.append(focus + (np.stack(np.meshgrid(across, across), axis=-1) - offset) @ axes)
            self._marks.append(None if peak is None else offset / step + (TILE - 1) / 2)
        self._points, self._has_peak = np.stack(points), peak is not None
        indices, last = apply_affine(np.linalg.inv(affine), self._points), np.array(shape) - 1
        self._inside = ((indices >= -0.501) & (indices <= last + 0.501)).all(-1)
        self._indices = indices.clip(0, last).reshape(-1, 3)

    def sample_slices(self, slices: Iterable[np.ndarray], axes: tuple[int, ...]) -> np.ndarray:
        """(views, rows, columns), from the scan's slices along `axes[0]`, whose axes are the other two."""
        along, within = self._indices[:, axes[0]], self._indices[:, list(axes[1:])]
        values = np.zeros(len(along))
        for number, pixels in enumerate(slices):
            near = np.flatnonzero((along > number - 1) & (along < number + 1))
            found = ndimage.map_coordinates(pixels, within[near].T, np.float32, order=1, mode="nearest")
            values[near] += found * (1 - np.abs(along[near] - number))
        return values.reshape(self._inside.shape)

    def draw(
        self, hu: np.ndarray, heat: Volume, label: str, score: float, window: tuple[float, float], note: str
    ) -> Image.Image:
        """`hu` comes from `sample_slices`. `heat` may lie on any grid."""
        indices = np.moveaxis(apply_affine(np.linalg.inv(heat.affine), self._points), -1, 0)
        warmth = ndimage.map_coordinates(heat.array, indices, np.float32, order=1, mode="grid-constant")
        picture = self.draw_views(hu, warmth, window)
        _caption(picture, label, score, self._has_peak, note)
        return picture

    def draw_views(self, hu: np.ndarray, warmth: np.ndarray, window: tuple[float, float]) -> Image.Image:
        """The three views side by side, without a caption. `warmth` is the heat at each of their pixels."""
        views = _overlay(np.interp(hu, window, (0, 255)) * self._inside, warmth * self._inside)
        picture = Image.new("RGB", (3 * TILE + 4 * GAP, HEADER + TILE + FOOTER), (24, 24, 24))
        for number, (name, sides) in enumerate(VIEWS.items()):
            tile = Image.fromarray(views[number])
            _annotate(tile, name, sides, self._marks[number])
            picture.paste(tile, (GAP + number * (TILE + GAP), HEADER))
        return picture


def _overlay(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    colour = np.stack([np.interp(heat, list(_COLOURS), part) for part in zip(*_COLOURS.values(), strict=True)], axis=-1)
    opacity = np.interp(heat, list(_OPACITY), list(_OPACITY.values()))[..., None]
    return (opacity * colour + (1 - opacity) * grey[..., None]).round().astype(np.uint8)


def _annotate(tile: Image.Image, name: str, sides: str, peak: np.ndarray | None) -> None:
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(13)
    if peak is not None:
        for direction in np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]):
            draw.line([*(peak + 12 * direction).round(), *(peak + 22 * direction).round()], _MARK)
    mark_sides(tile, sides)
    draw.text((5, 9), name, "silver", font, "lm", stroke_width=1, stroke_fill="black")


def _caption(picture: Image.Image, label: str, score: float, has_peak: bool, note: str) -> None:
    draw, font, top = ImageDraw.Draw(picture), ImageFont.load_default(13), HEADER + TILE
    label = " ".join(label.split())
    title = f"{label if len(label) <= 70 else label[:67] + '...'}: score {score:.2f}"
    draw.text((GAP, HEADER // 2), title, "white", ImageFont.load_default(17), "lm")
    meaning = "Colour is evidence for the finding, relative to the marked peak. Even a low score has a peak."
    draw.text((GAP, top + 13), meaning if has_peak else "Nothing raises the score.", "silver", font, "lm")
    draw.text((GAP, top + 31), f"For research only, not for diagnosis. {note}", "silver", font, "lm")
    ramp = np.tile(np.linspace(0, 1, _LEGEND_WIDTH), (10, 1))
    left = picture.width - _LEGEND_WIDTH - 4 * GAP
    picture.paste(Image.fromarray(_overlay(np.full(ramp.shape, 64), ramp)), (left, top + 8))
    for text, x in (("0", left - 9), ("1", left + _LEGEND_WIDTH + 9)):
        draw.text((x, top + 13), text, "silver", font, "mm")
