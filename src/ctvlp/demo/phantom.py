"""One made-up patient: a scan, its masks and its report."""

from collections.abc import Mapping
from dataclasses import dataclass

import nibabel as nib
import numpy as np
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, ornt_transform

from ctvlp.demo.anatomy import draw_chest
from ctvlp.demo.findings import FINDINGS, GRADES, Lesion, draw_findings
from ctvlp.demo.reports import write_report
from ctvlp.volumes.io.nifti import PHANTOM_MARK

PREVALENCE = 0.3
_ORIENTATIONS = ("LPS", "LPS", "LPI", "RAS", "LAS", "RPI", "LIP", "PIR")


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
