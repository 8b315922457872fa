import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from ctvlp.errors import ModelError, VolumeError
from ctvlp.volumes import CTVolumeProcessor, Volume
from tests.volumes.builders import ORIENTATIONS, lps_affine, noise_volume, positions, processor_of, stored_as

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")


def triples(element):
    return st.tuples(element, element, element)


shapes, sizes = triples(st.integers(4, 20)), triples(st.integers(1, 24))
spacings = triples(st.sampled_from([0.3, 0.5, 0.703125, 1.0, 2.0, 2.5, 4.0]))


def tilted(affine, degrees=(0, 0, 0), shear=0.0):
    change = np.eye(4)
    change[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ [
        [1, 0, 0],
        [0, 1, shear],
        [0, 0, 1],
    ]
    return change @ affine


def ramp(points):
    return points @ [5.0, -7.0, 9.0] - 100


def test_axes_run_to_the_head_the_back_and_the_left():
    array = np.full((4, 6, 8), -1000, np.int16)
    array[0, 0, -1] = 1000  # stored RAS: the leftmost, rearmost, topmost voxel
    pixels = processor_of((8, 6, 4))(Volume(array, np.eye(4)), return_tensors="pt").pixel_values
    assert (pixels.shape, pixels.dtype) == ((1, 1, 8, 6, 4), torch.float32)
    assert pixels[0, 0, -1, -1, -1] == pixels.sum() == 1


@pytest.mark.parametrize(
    ("spacing", "tilt"), [(None, 0), ((2.5, 1, 0.75), 0), ((4, 0.3, 2), 0), (None, 20), ((2, 1, 1), 20)]
)
def test_all_48_stored_orientations_give_one_tensor(tmp_path, spacing, tilt):
    scan = noise_volume()
    scan = Volume(scan.array, tilted(scan.affine, (tilt, 0, tilt / 2)).astype(np.float32))
    processor = processor_of((5, 13, 6), spacing)
    expected = processor.resample(scan)
    for orientation in ORIENTATIONS:
        stored_as(scan, orientation).save(path := tmp_path / f"{orientation}.nii")
        found = processor.resample(path)
        assert torch.equal(found.voxels, expected.voxels), orientation
        np.testing.assert_allclose(found.affine, expected.affine, atol=1e-3)
        assert found.source_spacing == pytest.approx((2.5, 1, 0.75))
        assert found.source_extent == pytest.approx((20, 10, 9))


@given(shapes, spacings, sizes, st.none() | spacings, st.sampled_from(ORIENTATIONS))
def test_orientation_never_matters(shape, source_spacing, size, spacing, orientation):
    scan, processor = noise_volume(shape, source_spacing), processor_of(size, spacing)
    assert torch.equal(processor.resample(stored_as(scan, orientation)).voxels, processor.resample(scan).voxels)


@given(shapes, triples(st.integers(2, 24)))
def test_fitting_equals_an_antialiased_float64_resize_of_the_clipped_scan(shape, size):
    scan = noise_volume(shape)
    exact = torch.from_numpy(scan.array.T.clip(-1000, 1000)).double()[None]
    exact = torch.nn.functional.interpolate(exact, size[1:], mode="bilinear", antialias=True).transpose(1, 2)
    exact = torch.nn.functional.interpolate(exact, size[::2], mode="bilinear", antialias=True).transpose(1, 2)
    assert (processor_of(size).resample(scan).voxels - exact[0]).abs().max() < 0.501


def test_slices_larger_than_one_band_are_blended_whole():
    scan = noise_volume((150, 130, 4))
    voxels = processor_of((1, 130, 150)).resample(scan).voxels
    assert np.abs(voxels[0].numpy() - scan.array.clip(-1000, 1000).dot([5, 7, 7, 5]).T / 24).max() < 0.501


@pytest.mark.parametrize("tilt", [0, 15])
def test_fine_stripes_do_not_alias(tilt):
    array = np.broadcast_to(np.where(np.arange(63) % 2, 800, -800)[:, None, None], (63, 63, 63))
    scan = Volume(array, tilted(lps_affine(), (0, 0, tilt)))
    assert processor_of((5, 5, 5), (7, 7, 7)).resample(scan).voxels.abs().max() < 40


def test_at_its_own_spacing_a_scan_is_only_cropped_and_padded():
    scan = noise_volume()
    grid = processor_of((11, 7, 12), (2.5, 1, 0.75), window=(-1200, 1500)).resample(scan)
    expected = np.pad(scan.array.T[:, 1:8], [(1, 2), (0, 0), (0, 0)], constant_values=-1000)
    np.testing.assert_array_equal(grid.voxels, expected)
    np.testing.assert_allclose(grid.affine @ [0, 0, 1, 1], scan.affine @ [0, 1, 0, 1])


def test_a_slab_thinner_than_a_voxel_is_not_lost():
    slab = Volume(np.full((40, 40, 2), 90), lps_affine((0.7, 0.7, 1.25)))
    voxels = processor_of((4, 56, 56), (4, 16 / 56, 16 / 56)).resample(slab).voxels
    assert [plane.unique().tolist() for plane in voxels] == [[-1000], [90], [90], [-1000]]


@given(
    triples(st.sampled_from([0, 0.01, 5, -18.5, 40, 90])),
    st.sampled_from([0, 0.33]),
    st.sampled_from([None, (0.6, 0.6, 0.6), (3, 2, 1)]),
)
def test_voxels_land_at_their_true_positions(degrees, shear, spacing):
    shape = np.array([40, 36, 24])
    affine = tilted(lps_affine((1, 1.2, 2), (20, 20, -25)), degrees, shear)
    grid = processor_of((21, 22, 23), spacing).resample(Volume(ramp(positions(shape, affine)), affine))
    voxels = grid.voxels.numpy().T
    distance = np.abs(positions(voxels.shape, np.linalg.inv(affine) @ grid.affine) - (shape - 1) / 2)
    interior, outside = (distance < shape / 2 - 5).all(axis=-1), (distance > shape / 2 + 0.1).any(axis=-1)
    assert np.abs(voxels - ramp(positions(voxels.shape, grid.affine)))[interior].max() < 3
    assert (voxels[outside] == -1000).all()
    if spacing is None:
        corners = positions(shape, np.linalg.inv(grid.affine) @ affine)
        assert corners.min() > -0.5 and (corners < np.array(voxels.shape) - 0.5).all()


def test_calling_is_resampling_then_scaling():
    processor = processor_of((3, 4, 5), window=(-150, 250), output_range=(-1, 1))
    scans = [noise_volume(seed=1), processor.resample(noise_volume(seed=2))]
    expected = torch.stack([processor.scale(processor.resample(scan).voxels) for scan in scans])[:, None]
    assert torch.equal(processor(scans, return_tensors="pt").pixel_values, expected)
    assert isinstance(processor(scans).pixel_values, np.ndarray)
    assert processor([]).pixel_values.shape == (0, 1, 3, 4, 5)
    assert processor.scale(torch.tensor([-1000, -150, 50, 250])).tolist() == [-1, -1, 0, 1]
    with pytest.raises(VolumeError, match="resampled to"):
        processor_of((3, 4, 6))(scans)


def test_a_bare_array_takes_its_geometry_as_options():
    scan, processor = noise_volume(), processor_of((3, 4, 5), (2, 2, 2))
    found = processor(torch.from_numpy(scan.array.T.copy()), spacing=scan.spacing[::-1], orientation="SPL")
    np.testing.assert_array_equal(found.pixel_values, processor(scan).pixel_values)


def test_every_setting_survives_saving(tmp_path):
    processor = processor_of((3, 4, 5), (2, 1, 0.5), window=(-150, 250), output_range=(-1, 1))
    processor.save_pretrained(tmp_path)
    loaded = CTVolumeProcessor.from_pretrained(tmp_path)
    assert loaded.grid_settings() == json.loads(json.dumps(processor.grid_settings()))
    assert (loaded.window, loaded.output_range, loaded.spacing["width"]) == ((-150, 250), (-1, 1), 0.5)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": (4, 4, 4)},
        {"size": {"depth": 4, "height": 4}},
        {"size": {"depth": 4, "height": 4, "width": 4.5}},
        {"spacing": {"depth": 0, "height": 1, "width": 1}},
        {"window": (400, -1000)},
        {"window": (-1000, 40000)},
        {"output_range": "01"},
        {"format_version": 3},
        {"window": [(-1000, 400), (40, 40)]},
        {"window": [(-1000, 400), 40]},
        {"window": []},
        {"axes": "world"},
        {"alignment": "corner"},
        {"odd_voxel": "LRS"},
        {"antialias": "no"},
        {"clip": True},
        {"pad_value": "min"},
        {"pad_value": 0.5},
        {"rounding": "floor"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ModelError, match=f"{next(iter(settings))}|newer"):
        CTVolumeProcessor(**settings)
