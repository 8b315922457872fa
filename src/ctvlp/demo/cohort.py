"""Many phantoms on disk, with their manifest."""

from pathlib import Path

import numpy as np
import pandas as pd
from isal import igzip

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.core.progress import Progress
from ctvlp.data.manifest.io import write_manifest
from ctvlp.data.manifest.sidecar import sidecar_path
from ctvlp.demo.findings import FINDINGS, GRADES, LESION_IDS
from ctvlp.demo.phantom import Phantom, make_phantom
from ctvlp.errors import InputError

_IMAGES = "phantoms"
_SIDECAR = {
    "cohort": "phantoms",  # an id holds its seed, so it names the same patient in every manifest
    "findings": list(FINDINGS),
    "organ_labels": "v2",
    "segmentation_labels": {str(number): name for name, number in LESION_IDS.items()},
}
# Dealt in turn: the patients are random already, and any three of them fill every split.
_SPLITS = ("train", "test", "validation", "train", "train", "train", "test", "train", "train", "train")


def write_cohort(folder: StrPath, count: int, *, seed: int = 0, progress: Progress | None = None) -> Path:
    """Write `count` phantoms under `folder`, one a patient, and return the path of their ``manifest.csv``.

    A patient depends only on `seed` and their number, so a larger cohort starts with the smaller one.
    """
    if count < 1:
        raise InputError(f"cannot make {count} phantoms", "Ask for at least one.")
    if seed < 0:
        raise InputError(f"the seed {seed} is negative", "Choose a seed of 0 or more.")
    manifest = Path(folder) / "manifest.csv"
    require_free(manifest)
    require_free(sidecar_path(manifest))
    rows = []
    with atomic_path(Path(folder) / _IMAGES) as images:
        images.mkdir()
        for number in range(count):
            phantom = make_phantom(np.random.default_rng([seed, number]))
            rows.append(_save(phantom, images, f"phantom-{seed}-{number:04d}", _SPLITS[number % len(_SPLITS)]))
            if progress:
                progress(number + 1, count)
    write_manifest(pd.DataFrame(rows), manifest, sidecar=_SIDECAR)
    return manifest


def _save(phantom: Phantom, images: Path, patient: str, split: str) -> dict[str, str]:
    """Write the three images, and return the manifest's row."""
    row = {}
    for column, suffix, image in (
        ("volume", "", phantom.scan),
        ("organ_mask", "-organs", phantom.organ_mask),
        ("segmentation", "-lesions", phantom.segmentation),
    ):
        name = f"{patient}{suffix}.nii.gz"
        (images / name).write_bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
        row[column] = f"{_IMAGES}/{name}"
    row |= {"report": phantom.report, "patient": patient, "study": f"{patient}-ct", "split": split, "source": "phantom"}
    grades = {name: phantom.lesions[name].grade if name in phantom.lesions else 0 for name in FINDINGS}
    row |= {name: "1" if grade else "0" for name, grade in grades.items()}
    return row | {f"{name} grade": GRADES[grade] for name, grade in grades.items()}
