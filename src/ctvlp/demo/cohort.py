"""Made-up patients, each with a scan, its masks and a report; and a cohort of them on disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, ornt_transform

from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.core.progress import Progress
from ctvlp.data.manifest.io import sidecar_path, write_manifest
from ctvlp.demo.anatomy import draw_chest
from ctvlp.demo.findings import FINDINGS, GRADES, LESION_IDS, Lesion, draw_findings
from ctvlp.demo.reports import write_report
from ctvlp.errors import InputError
from ctvlp.volumes.io.nifti import PHANTOM_MARK

PREVALENCE = 0.3
_ORIENTATIONS = ("LPS", "LPS", "LPI", "RAS", "LAS", "RPI", "LIP", "PIR")
_IMAGES = "phantoms"
_SIDECAR = {
    "cohort": "phantoms",  # an id holds its seed, so it names the same patient in every manifest
    "findings": list(FINDINGS),
    "organ_labels": "v2",
    "segmentation_labels": {str(number): name for name, number in LESION_IDS.items()},
}
# Dealt in turn: the patients are random already, and any three of them fill every split.
_SPLITS = ("train", "test", "validation", "train", "train", "train", "test", "train", "train", "train")


@dataclass(frozen=True)
class Phantom:
    """The three images share one grid. `lesions` holds the findings that are present."""

    scan: nib.Nifti1Image
    organ_mask: nib.Nifti1Image
    segmentation: nib.Nifti1Image
    lesions: dict[str, Lesion]
    report: str


def draw_grades(rng: np.random.Generator) -> dict[str, int]:
    """Each finding's grade, independent of the others."""
    return {name: int(rng.integers(1, len(GRADES))) if rng.random() < PREVALENCE else 0 for name in FINDINGS}


def make_phantom(rng: np.random.Generator, grades: Mapping[str, int] | None = None) -> Phantom:
    """A phantom with the given findings at the given grades (1 to 3), or with random ones."""
    grades = draw_grades(rng) if grades is None else grades
    chest = draw_chest(rng)
    lesions = draw_findings(chest, grades, rng)
    canvas = chest.canvas
    noise = rng.standard_normal(canvas.hu.shape, dtype=np.float32) * rng.uniform(5, 25)
    hu = np.rint(canvas.hu + noise).clip(-1024).astype(np.int16)

    storage = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(str(rng.choice(_ORIENTATIONS))))
    affine = canvas.affine @ inv_ornt_aff(storage, hu.shape)
    affine[:3, 3] += rng.uniform((-20, -20, -300), (20, 20, 300))  # where the table stood
    arrays = (hu, canvas.organs, canvas.lesions)
    scan, organs, labels = images = [nib.Nifti1Image(apply_orientation(array, storage), affine) for array in arrays]
    for image in images:
        image.header.set_xyzt_units("mm")
    scan.header["descrip"] = PHANTOM_MARK
    return Phantom(scan, organs, labels, lesions, write_report(lesions, rng))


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
