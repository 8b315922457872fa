"""Two balls at known places in the patient, and a segmenter that knows them by their HU."""

import numpy as np
import torch

from ctvlp import Volume
from ctvlp.models.head import HeadOutput
from ctvlp.tasks.segmentation.pipeline import Segmenter
from tests.heads import tiny_segmenter
from tests.volumes.builders import lps_affine, positions

LABELS = {7: "left kidney", 300: "right kidney"}
CENTRES = {7: (-8.0, 3.0, 4.0), 300: (8.0, -4.0, -3.0)}  # RAS mm
HU = {7: 800, 300: -400}
RADIUS = 5.0


def axes(*values):
    return dict(zip(("depth", "height", "width"), values, strict=True))


def centred(shape, spacing, turn=None):
    affine = lps_affine(spacing)
    affine[:3, :3] = (np.eye(3) if turn is None else turn) @ affine[:3, :3]
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return affine


def anatomy(shape=(36, 30, 22), affine=None):
    """A scan and its mask."""
    affine = centred(shape, (1.0, 1.1, 1.4)) if affine is None else affine
    hu, mask = np.zeros(shape, np.int16), np.zeros(shape, np.uint16)
    for label, centre in CENTRES.items():
        inside = np.linalg.norm(positions(shape, affine) - centre, axis=-1) < RADIUS
        hu[inside], mask[inside] = HU[label], label
    return Volume(hu, affine, trusted=True), Volume(mask, affine)


def saved_row(folder, name="a", **more):
    scan, mask = anatomy()
    scan.save(folder / f"{name}.nii.gz")
    mask.save(folder / f"{name}-mask.nii.gz")
    paths = {"volume": str(folder / f"{name}.nii.gz"), "segmentation": str(folder / f"{name}-mask.nii.gz")}
    return paths | {"intensity": "hu"} | more


def processor(size=(12, 16, 16), spacing=(1.2, 0.9, 1.3), **settings):
    return tiny_segmenter.processor(**{"labels": LABELS, "size": axes(*size), "spacing": axes(*spacing)} | settings)


def by_density(pixel_values):
    hu = pixel_values * 2000 - 1000
    return HeadOutput(logits=torch.cat([0 * hu, hu - 400, torch.minimum(-200 - hu, hu + 700)], dim=1) / 100)


def oracle(**settings):
    model = tiny_segmenter.model(labels=LABELS)
    model.forward = by_density
    return Segmenter(model, processor(**settings))
