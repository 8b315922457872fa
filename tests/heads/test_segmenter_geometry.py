"""The mask lands on the anatomy, and the windows blend as MONAI's do."""

import json
import math

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference
from scipy import ndimage
from scipy.spatial.transform import Rotation

import ctvlp
from ctvlp.tasks.segmentation import windows
from ctvlp.tasks.segmentation.evaluation import dice, segmentation_table
from ctvlp.tasks.segmentation.pipeline import millilitres
from tests.heads import segmenter_anatomy as balls
from tests.volumes.builders import ORIENTATIONS, lps_affine, positions, stored_as
from tests.volumes.dicom_builders import write_series

BALL_ML = 4 / 3 * math.pi * balls.RADIUS**3 / 1000


@pytest.fixture(scope="module")
def oracle():
    return balls.oracle()


def assert_on_the_balls(mask, scan):
    assert mask.array.shape == scan.array.shape
    assert np.array_equal(mask.affine, scan.affine)
    places = positions(mask.array.shape, mask.affine)
    for label, centre in balls.CENTRES.items():
        assert dice(scan.array == balls.HU[label], mask.array == label) > 0.9
        assert np.linalg.norm(places[mask.array == label].mean(0) - centre) < 0.35
    assert millilitres(mask, balls.LABELS) == pytest.approx([BALL_ML] * 2, rel=0.12)


def test_every_stored_orientation_gives_the_same_mask(oracle):
    scan, _ = balls.anatomy()
    expected = oracle.segment(scan)
    assert_on_the_balls(expected, scan)
    for orientation in ORIENTATIONS:
        stored = stored_as(scan, orientation)
        mask = oracle.segment(oracle.read(stored, intensity="hu"))
        assert np.array_equal(mask.affine, stored.affine)
        assert np.array_equal(mask.array, stored_as(expected, orientation).array), orientation


@settings(max_examples=15)
@given(
    angles=st.tuples(*[st.floats(-180, 180)] * 3),
    spacing=st.tuples(*[st.floats(0.9, 1.5)] * 3),
    shear=st.floats(-0.3, 0.3),
    mirrored=st.booleans(),
)
def test_oblique_and_sheared_scans(oracle, angles, spacing, shear, mirrored):
    turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    turn = turn @ [[-1 if mirrored else 1, 0, 0], [0, 1, shear], [0, 0, 1]]
    scan, _ = balls.anatomy((39, 40, 38), balls.centred((39, 40, 38), spacing, turn))
    assert_on_the_balls(oracle.segment(scan), scan)


@pytest.mark.parametrize("angles", [(0, 0, 0), (0, 0, 180), (180, 0, 0), (90, 0, 0), (15, 0, 25)])
def test_dicom(oracle, tmp_path, angles):
    shape, spacing = (40, 38, 26), (0.9, 1.0, 1.5)
    scan, _ = balls.anatomy(shape, balls.centred(shape, spacing, Rotation.from_euler("xyz", angles, True).as_matrix()))
    lps = np.diag([-1, -1, 1, 1]) @ scan.affine
    write_series(
        tmp_path / "series",
        np.ascontiguousarray(scan.array.T),
        [lps[:3] @ (0, 0, k, 1) for k in range(shape[2])],
        ImageOrientationPatient=(lps[:3, :2] / spacing[:2]).T.ravel().round(8).tolist(),
        PixelSpacing=[spacing[1], spacing[0]],
    )
    mask = oracle.segment(oracle.read(tmp_path / "series", intensity="hu"))
    assert_on_the_balls(mask, ctvlp.load_volume(tmp_path / "series", intensity="hu"))
    mask.save(tmp_path / "mask.nii.gz")
    image = sitk.ReadImage(tmp_path / "mask.nii.gz")  # as a viewer would
    for label, (right, front, up) in balls.CENTRES.items():
        assert image[image.TransformPhysicalPointToIndex((-right, -front, up))] == label


def test_a_scan_smaller_than_a_window_and_two_slices():
    segmenter = balls.oracle(size=(41, 48, 33))
    scan, _ = balls.anatomy()
    assert_on_the_balls(segmenter.segment(scan), scan)
    thin = ctvlp.Volume(scan.array[:, :, 13:15], scan.affine, trusted=True)
    assert dice(thin.array == balls.HU[7], segmenter.segment(thin).array == 7) > 0.9


def test_a_wrong_spacing_is_refused_before_it_fills_the_memory(oracle):
    with pytest.raises(ctvlp.InputError, match="too many voxels"):
        oracle.segment(ctvlp.Volume(np.zeros((64, 64, 64), np.int16), lps_affine((39, 39, 39)), trusted=True))


@given(
    shape=st.tuples(*[st.integers(1, 17)] * 3),
    size=st.tuples(*[st.integers(4, 8)] * 3),
    overlap=st.sampled_from([0, 0.25, 0.5]),
    most_scores=st.sampled_from([600, 10**6]),
)
def test_windows_blend_as_monais(shape, size, overlap, most_scores):
    torch.manual_seed(0)
    voxels, by_place = torch.randint(-1000, 1000, shape, dtype=torch.int16), torch.randn(4, *size)

    def predict(batch):
        return (torch.sin(batch * torch.arange(1, 5).view(4, 1, 1, 1)) + by_place).softmax(1)

    whole = sliding_window_inference(voxels[None, None].float(), size, 4, predict, overlap, "gaussian", cval=-1000)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "MOST_SCORES", most_scores)
        found = windows.slide(predict, voxels, size, overlap, 4, lambda *_: None)
    assert np.allclose(found.probabilities, whole.topk(2, dim=0).values, atol=1e-3)
    assert np.allclose(found.probabilities, whole.gather(0, torch.tensor(found.classes).long()), atol=1e-3)


def test_the_way_back_interpolates_probabilities():
    inside = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(9, 10, 11)), 1) * 2 + 0.5
    found = windows.Likeliest(
        np.stack([inside > 0.5, inside <= 0.5]).astype(np.uint8),
        0.5 + np.stack([abs(inside - 0.5), -abs(inside - 0.5)]),
    )
    affine = lps_affine((0.4, 0.7, 0.3), (0.3, 0.2, -0.4))
    indices = positions((28, 15, 30), np.linalg.inv(lps_affine()) @ affine)
    expected = ndimage.map_coordinates(inside.T, np.moveaxis(indices, -1, 0), order=1, mode="nearest") > 0.5
    assert np.array_equal(windows.on_grid(found, lps_affine(), [0, 9], (28, 15, 30), affine), 9 * expected)


def test_the_table_scores_on_the_scans_own_grid(oracle, tmp_path):
    _, mask = balls.anatomy()
    rows = [balls.saved_row(tmp_path, name) for name in "abc"]
    rows[0]["segmentation"] = ""
    stored_as(mask, "SAR").save(rows[1]["segmentation"], overwrite=True)
    ctvlp.Volume(0 * mask.array, mask.affine, trusted=True).save(rows[2]["volume"], overwrite=True)
    ctvlp.Volume(mask.array * (mask.array == 7), mask.affine).save(rows[2]["segmentation"], overwrite=True)
    with pytest.warns(ctvlp.InputWarning, match="1 of 3 rows have no segmentation"):
        table = segmentation_table(oracle, Dataset.from_list(rows))
    assert table["row"].tolist() == [1, 1, 2, 2]
    assert table["label"].tolist() == 2 * list(balls.LABELS.values())
    assert table["dice"].tolist() == pytest.approx([1, 1, 0, math.nan], abs=0.08, nan_ok=True)
    assert table["true_ml"][0] == pytest.approx((mask.array == 7).sum() * 1.1 * 1.4 / 1000)
    assert table["predicted_ml"].tolist() == pytest.approx([BALL_ML, BALL_ML, 0, 0], rel=0.12)
    with pytest.raises(ctvlp.InputError, match="`segmentation` column"):
        segmentation_table(oracle, Dataset.from_list(rows[:1]))


def test_the_table_matches_labels_by_name(oracle, tmp_path):
    row, (_, mask) = balls.saved_row(tmp_path), balls.anatomy()
    renumbered = (mask.array == 7) * 300 + (mask.array == 300) * 7
    ctvlp.Volume(renumbered.astype(np.int16), mask.affine).save(row["segmentation"], overwrite=True)

    def table(names):
        return segmentation_table(oracle, Dataset.from_list([row | {"segmentation_labels": json.dumps(names)}]))

    assert table({7: "Kidney_R", 300: "Kidney_L"})["dice"].min() > 0.9
    with pytest.warns(ctvlp.InputWarning, match="do not name them: left kidney"):
        assert table({7: "right kidney"})["label"].tolist() == ["right kidney"]
    with pytest.raises(ctvlp.InputError, match="its mask holds liver"):
        table({7: "liver"})
