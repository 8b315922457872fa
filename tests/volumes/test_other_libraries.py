"""The processor's settings reproduce TorchIO's and MONAI's resampling, from the file on disk."""

import nibabel
import numpy as np
import pytest
from monai import transforms

from ctvlp.volumes import Volume
from tests.volumes.builders import ORIENTATIONS, lps_affine, processor_of, stored_as
from tests.volumes.test_processor import tilted

PLAIN = {"antialias": False, "clip": "after"}
LIKE_MONAI = PLAIN | {"axes": "orthogonal", "alignment": "corner", "odd_voxel": "RAS"}
LIKE_TORCHIO = PLAIN | {
    "axes": "scan",
    "alignment": "inside",
    "odd_voxel": "LPI",
    "pad_value": "minimum",
    "rounding": "truncate",
}


def random_file(path, seed, shear, stretch=1):
    """Noise of a random shape, spacing, orientation and type. Every third is oblique, and some have no air."""
    rng = np.random.default_rng(seed)
    array = rng.uniform(rng.choice([-1300, -600]), 1400, rng.integers(9, 30, 3)).astype(["i2", "f4"][seed % 2])
    affine = lps_affine(rng.choice([0.5, 0.7, 0.703125, 1, 1.25, 1.5, 2, 2.5, 3, 5], 3), rng.uniform(-300, 300, 3))
    if seed % 3 == 0:
        affine = tilted(affine, rng.uniform(-20, 20, 3), rng.choice([0, shear, -shear])) * stretch
        affine[3, 3] = 1
    scan = stored_as(Volume(array, affine), rng.choice(ORIENTATIONS))
    nibabel.save(nibabel.Nifti1Image(scan.array.astype(array.dtype), scan.affine), path)
    return array.dtype, rng


def assert_same(found, hu, affine, tolerance):
    """`hu` and `affine` are RAS."""
    ours = nibabel.as_closest_canonical(nibabel.Nifti1Image(found.voxels.numpy().T, found.affine))
    np.testing.assert_allclose(ours.affine, affine, atol=1e-3)
    difference = np.abs(np.asarray(ours.dataobj) - np.asarray(hu, float))
    assert difference.max() <= tolerance
    return difference


@pytest.mark.parametrize("seed", range(90))
def test_corner_alignment_is_monai(tmp_path, seed):
    _, rng = random_file(path := tmp_path / "scan.nii", seed, shear=0.25)
    size = (2 * rng.integers(3, 12, 3)).tolist()
    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Orientation("RAS", labels=None),
        transforms.Spacing((1.5, 1.5, 3), mode="bilinear"),
        transforms.ScaleIntensityRange(-1000, 1000, 0, 1, clip=True),
        transforms.SpatialPad(size),
        transforms.CenterSpatialCrop(size),
    ]
    theirs = transforms.Compose(steps)(path)
    found = processor_of(size[::-1], (3, 1.5, 1.5), **LIKE_MONAI).resample(path)
    assert_same(found, theirs[0].numpy() * 2000 - 1000, theirs.affine, 0.52 if seed % 3 else 1.02)


@pytest.mark.parametrize("seed", range(90))
def test_inside_alignment_is_torchio(tmp_path, seed):
    tio = pytest.importorskip("torchio")
    # An oblique scan that is a whole number of voxels long loses one or not by TorchIO's own rounding errors.
    dtype, rng = random_file(path := tmp_path / "scan.nii", seed, shear=0, stretch=1.001)
    size = rng.integers(5, 24, 3).tolist()
    steps = [tio.ToOrientation("RAS"), tio.Resample(2), tio.Clamp(-1000, 1000), tio.CropOrPad(size, "minimum")]
    theirs = tio.Compose(steps)(tio.ScalarImage(path))
    found = processor_of(size[::-1], (2, 2, 2), **LIKE_TORCHIO).resample(path)
    difference = assert_same(found, theirs.data[0], theirs.affine, 0.52 if dtype.kind == "f" else 1)
    assert dtype.kind == "f" or difference.mean() < 0.1  # rounding to the nearest would give nearly 0.5
