"""Real DICOM and NRRD scans, against facts read with other libraries."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.ndimage import map_coordinates

from ctvlp.errors import InputWarning
from ctvlp.volumes import CTVolumeProcessor, load_mask, load_volume

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")


@pytest.fixture
def scans(real_data):
    return real_data / "scans"


def mean(volume):
    return np.clip(volume.array, -1000, 1000).mean(dtype=np.float64)


def test_two_kernels_are_two_series(scans):
    with pytest.warns(InputWarning, match=r"2 series; reading series 2 .*B70f"):
        sharp = load_volume(scans / "chest_two_series")
    soft = load_volume(scans / "chest_two_series", series="B40f")
    assert sharp.array.shape == soft.array.shape == (512, 512, 30)
    assert sharp.spacing[2] == soft.spacing[2] == 8
    assert (mean(sharp), mean(soft)) == pytest.approx((-533.7, -534.8), abs=0.06)


def test_nested_and_padded(scans):
    volume = load_volume(scans / "chest_padded")
    assert (volume.array.shape[2], volume.spacing[2]) == (11, 2.5)
    assert mean(volume) == pytest.approx(-625.3, abs=0.06)


def test_a_tilted_head_has_each_slice_at_its_true_position(scans):
    volume = load_volume(scans / "head_tilted")
    rows, columns = np.mgrid[100:400:7, 100:400:7].reshape(2, -1)
    slices = [pydicom.dcmread(path) for path in (scans / "head_tilted").iterdir()]
    pixels = np.array([image.pixel_array[rows, columns] for image in slices], dtype=float)
    assert len(slices) == 28
    for index, image in enumerate(slices):
        across, down = np.reshape(image.ImageOrientationPatient, (2, 3)) * float(image.PixelSpacing[0])
        points = (image.ImagePositionPatient + np.outer(columns, across) + np.outer(rows, down)) * [-1, -1, 1]
        voxels = np.linalg.solve(volume.affine[:3, :3], (points - volume.affine[:3, 3]).T)
        np.testing.assert_allclose(voxels[:2], [columns, rows], atol=0.01)
        errors = np.abs(pixels - map_coordinates(volume.array, voxels, order=1, mode="nearest")).mean(axis=1)
        assert errors.argmin() == index
        assert errors[index] < 20


def test_jpeg_2000_meets_its_flipped_mask(scans):
    volume = load_volume(scans / "body_jpeg2000")
    organs = load_mask(scans / "body_jpeg2000_organs.nii.gz", volume)
    assert volume.array[organs.array == 5].mean() == pytest.approx(89, abs=1)


def test_one_chest_in_two_formats_is_one_tensor(scans):
    nrrd, dicom = load_volume(scans / "chest_64.nrrd"), load_volume(scans / "chest_64_dicom")
    assert nrrd.array.shape == (64, 64, 79)
    assert mean(nrrd) == pytest.approx(-465.6, abs=0.06)
    np.testing.assert_array_equal(nrrd.array, dicom.array)
    np.testing.assert_allclose(nrrd.affine, dicom.affine, atol=1e-3)
    lungs = load_mask(scans / "chest_64_lungs.nrrd", dicom)
    assert dicom.array[lungs.array > 0].mean() == pytest.approx(-874, abs=1)
    processor = CTVolumeProcessor(size={"depth": 40, "height": 48, "width": 56})
    a, b = (processor.resample(scans / name).voxels for name in ("chest_64.nrrd", "chest_64_dicom"))
    assert np.abs(np.asarray(a) - np.asarray(b)).max() <= 1


@pytest.mark.parametrize("name", ["chest_two_series/3*", "chest_padded/*", "chest_64_dicom"])
def test_agrees_with_simpleitk(scans, name):
    folder = next(path for path in next(scans.glob(name)).rglob("*") if path.is_file()).parent
    theirs = load_volume(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder)))
    ours = load_volume(folder)
    np.testing.assert_array_equal(ours.array, theirs.array)
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-3)
