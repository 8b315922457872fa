"""Turning what a pipeline returns into what the page shows. A result's form decides, so a new task needs no code."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import nibabel
import numpy as np
from nibabel.affines import apply_affine, rescale_affine
from scipy import ndimage

from ctvlp.inference.drafts import with_flags
from ctvlp.inference.engine import HOW_TO_FORCE
from ctvlp.inference.explain.overlays import HeatMap, Overlay
from ctvlp.volumes import Volume
from ctvlp.volumes.spatial.geometry import voxel_spacing

HEAT_MAP_SIDE = 256
"""A heat map is smooth, so it travels on at most this many voxels a side."""

Offer = Callable[[bytes], str]
"""Takes an image, and gives the address that the page fetches it from."""

_REWORDINGS = {
    r"(?:/[^/\n:]+)*/ctvlp-uploads-\w+/upload \d+/": "",
    re.escape(HOW_TO_FORCE): "To see a result all the same, start the viewer with --force.",
    r"For another, set series to .*": "Choose another in the list.",
    r"Give the id with --exclude-patient.*": "Untick “Other patients”.",
    r"Give the model that made the index with --model.*": "Start the viewer with the model that made the index.",
    r" ?For any other, use the pretrained model.*": "",
}
"""The library's messages name an upload by its temporary path, and advise other commands' options."""


def for_the_page(message: str) -> str:
    for pattern, replacement in _REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message


def as_nifti(array: np.ndarray, affine: np.ndarray, *, labels: bool = False) -> bytes:
    """An uncompressed file whose axes run to the right, the front and the head, however the scan was stored."""
    image = nibabel.as_closest_canonical(nibabel.Nifti1Image(array, affine, dtype=array.dtype))
    image.header["cal_max"] = 1  # given any range, NiiVue does not go through the voxels for one
    image.header.set_intent("label" if labels else "none")
    return image.to_bytes()


def shown(result: Any, offer: Offer) -> dict[str, Any]:
    """`findings`, `structures` with their `image`, or `text`."""
    if isinstance(result, Mapping) and isinstance(result.get("mask"), Volume):
        return _structures(result["mask"], result["labels"], result["volumes_ml"], offer)
    entries = result if isinstance(result, list) else [result]
    if all(isinstance(entry, Mapping) and {"label", "score"} <= entry.keys() for entry in entries):
        return {"findings": entries}
    if all(isinstance(entry, Mapping) and "generated_text" in entry for entry in entries):
        notes = [note for entry in entries for note in entry.get("notes", ())]
        return {"title": "Draft report", "text": "\n\n".join(map(with_flags, entries)), "notes": notes}
    return {"title": "Result", "text": json.dumps(result, indent=2, default=str)}


def heat_map(heat: HeatMap, offer: Offer) -> dict[str, Any]:
    """The `image`, from 0 to 255, and its `peak` in RAS mm. Both are None if nothing raises the score."""
    if heat.peak is None:
        return {"image": None, "peak": None}
    shape = np.minimum(heat.shape, HEAT_MAP_SIDE)
    affine = rescale_affine(heat.affine, heat.shape, voxel_spacing(heat.affine) * heat.shape / shape, shape)
    values = Overlay(heat.on_model_grid().array.T, heat.model_affine, tuple(shape), affine).array()
    image = as_nifti((255 * values.clip(0, 1)).round().astype(np.uint8), affine)
    return {"image": offer(image), "peak": apply_affine(heat.affine, heat.peak).tolist()}


def _structures(mask: Volume, labels: Mapping[int, str], volumes: Mapping[str, float], offer: Offer) -> dict[str, Any]:
    """The image numbers the structures from 1, in their order. `inside` is a voxel of each, near its middle."""
    numbers = np.zeros(max(labels) + 1, np.min_scalar_type(len(labels)))
    numbers[list(labels)] = range(1, len(labels) + 1)
    array, structures = numbers[mask.array], []
    for number, (name, box) in enumerate(zip(labels.values(), ndimage.find_objects(array, len(labels)), strict=True)):
        inside = None
        if box is not None:
            voxels = array[box] == number + 1
            fullest = int(voxels.sum((0, 1)).argmax())
            depth = ndimage.distance_transform_edt(np.pad(voxels[..., fullest], 1))[1:-1, 1:-1]
            index = np.add([*np.unravel_index(depth.argmax(), depth.shape), fullest], [side.start for side in box])
            inside = apply_affine(mask.affine, index).tolist()
        structures.append({"name": name, "millilitres": float(volumes[name]), "inside": inside})
    return {"structures": structures, "image": offer(as_nifti(array, mask.affine, labels=True))}
