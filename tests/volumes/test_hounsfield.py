import numpy as np
import pytest
from scipy import ndimage

from ctvlp.errors import InputWarning, VolumeError
from ctvlp.volumes import Volume, load_volume
from tests.volumes.builders import lps_affine, processor_of

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")

RADIUS = np.hypot(*(np.indices((64, 64, 6))[:2] - 31.5))
NOISE = np.random.default_rng(0).normal(0, 15, RADIUS.shape)
TISSUES = np.select([RADIUS < 3, RADIUS < 12, RADIUS < 20, RADIUS < 23], [600.0, -850, 40, -100], -1000)
HU = (ndimage.gaussian_filter(TISSUES, 0.7) + NOISE).round()
UNIT = (HU.clip(-1000, 400) + 1000) / 1400


def body(array, spacing=5):
    return Volume(array, lps_affine([spacing] * 3))


def padded(array, value):
    return np.where(RADIUS > 32, value, array)


@pytest.mark.parametrize("read", [load_volume, processor_of((2, 4, 4), (1, 1, 1))], ids=["load", "stream"])
@pytest.mark.parametrize("spacing", [5, 0.5], ids=["whole", "crop"])
@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (UNIT, "0…1"),
        (UNIT * 2 - 1, "-1…1"),
        ((HU - HU.mean()) / HU.std(), "standardised"),
        (UNIT * 255, "8 bits"),
        ((UNIT * 255).astype(np.uint8), "8 bits"),
        ((UNIT * 255 - 128).astype(np.int8), "8 bits"),
        ((HU + 1024).clip(0).astype(np.uint16), "raw unsigned"),
        (NOISE + 1064, "raw unsigned"),
        (HU + 8192, "raw unsigned"),
        (padded(HU + 1024, -2000), "raw unsigned"),
        (padded(HU, -2048) + 1024, "raw unsigned"),
        (np.abs(NOISE + 500 * (RADIUS < 20)), "MRI"),
        (HU - 1024, "applied twice"),
        (padded(HU, -2048) - 1024, "applied twice"),
        (HU - 8192, "applied twice"),
        (HU * 0, "blank"),
    ],
)
def test_values_that_are_not_hu_are_refused(read, spacing, array, cause):
    with pytest.raises(VolumeError, match=f"not HU.*{cause}"):
        read(body(array, spacing))


@pytest.mark.parametrize("padding", [-1024, -2000, -2048, -3024, -8192, -32768])
def test_scanner_padding_is_not_mistaken_for_bad_values(padding):
    assert load_volume(body(padded(HU, padding))).array.min() <= padding
    blurred = ndimage.gaussian_filter(padded(HU, padding), 0.5)
    assert load_volume(body(blurred)).array.max() > 400


@pytest.mark.parametrize("crop", [NOISE + 100, NOISE + 30, NOISE, NOISE - 100, NOISE - 850, NOISE * 0 + 40])
def test_a_crop_of_one_tissue_is_accepted(crop):
    np.testing.assert_array_equal(load_volume(body(crop.round(), 0.7)).array, crop.round())


@pytest.mark.parametrize("array", [HU + 1024, padded(HU, -1500) + 1024])
def test_raw_values_with_negative_noise_are_refused_in_a_whole_scan_and_doubted_in_a_crop(array):
    with pytest.raises(VolumeError, match="raw unsigned"):
        load_volume(body(array))
    with pytest.warns(InputWarning, match="show no air"):
        load_volume(body(array, 0.5))


def test_doubtful_values_draw_a_warning():
    with pytest.warns(InputWarning, match="show no air"):
        load_volume(body(NOISE + 300, 0.7))
    with pytest.warns(InputWarning, match="narrow window"):
        load_volume(body(HU.clip(-175, 250)))


@pytest.mark.parametrize(
    ("array", "intensity"),
    [
        (UNIT, "-1000:400"),
        ((UNIT * 255).round().astype(np.uint8), "-1000:400"),
        ((UNIT * 255 - 128).round().astype(np.int8), "-1000:400"),
        (UNIT * 255, "0:255 = -1000:400"),
        (UNIT * 2 - 1, "-1:1=-1000:400"),
    ],
)
def test_a_declared_scale_restores_hu(array, intensity):
    np.testing.assert_allclose(load_volume(body(array), intensity=intensity).array, HU.clip(-1000, 400), atol=2.8)


@pytest.mark.parametrize(("array", "intensity"), [(UNIT * 255, "0:80"), (HU, "0:80"), (UNIT, "0:255=0:80")])
def test_a_declared_scale_must_fit_the_values(array, intensity):
    with pytest.raises(VolumeError, match="not stored in the range assumed"):
        load_volume(body(array), intensity=intensity)


def test_a_declared_intercept_is_checked_too():
    with pytest.raises(VolumeError, match="applied twice"):
        load_volume(body(HU), intercept=-1024)


def test_trusted_values_stay_trusted():
    volume = load_volume(body(HU + 1024), intensity="HU")
    assert processor_of((2, 4, 4)).resample(volume).voxels.min() > -100


def test_every_real_nodule_is_accepted_once_and_refused_if_rescaled_again(real_data):
    paths = sorted((real_data / "lidc/volumes").iterdir())
    assert len(paths) == 864
    for path in paths:
        volume = load_volume(path)
        with pytest.raises(VolumeError, match="applied twice"):
            load_volume(volume, intercept=-1024)


def test_real_crops_of_brain_and_skull_are_accepted(real_data):
    scan = load_volume(real_data / "scans/head_tilted")
    crops = np.lib.stride_tricks.sliding_window_view(scan.array, (40, 40, 10))[80:400:32, 80:400:32, ::20]
    with pytest.warns(InputWarning, match="show no air"):
        accepted = [load_volume(Volume(crop, scan.affine)) for crop in crops.reshape(-1, 40, 40, 10)]
    assert sum(crop.array.min() >= 0 for crop in accepted) > 100


def test_real_soft_tissue_crops_are_accepted(real_data):
    scan = load_volume(real_data / "scans/body.nii.gz")
    crops = np.lib.stride_tricks.sliding_window_view(scan.array, (10, 10, 6))[::3, ::3, ::3].reshape(-1, 10, 10, 6)
    crops = crops[(crops.min(axis=(1, 2, 3)) >= 0) & (crops.max(axis=(1, 2, 3)) <= 255)]
    assert len(crops) > 100
    for crop in crops:
        load_volume(Volume(crop, scan.affine))
