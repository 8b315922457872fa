import json
import tracemalloc
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nibabel.orientations import axcodes2ornt, ornt_transform
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation
from transformers import pipeline

import ctvlp
from ctvlp.evaluation.localisation import localisation_table, point
from ctvlp.inference.explain import heat_maps
from ctvlp.inference.explain.explaining import GAP, HEADER, TILE, draw_planes
from ctvlp.inference.explain.heat_maps import Explainer, Explanation, on_scan_grid
from ctvlp.inference.explain.overlays import HeatMap, Overlay
from ctvlp.tasks.classification.pipeline import Classifier
from tests import tiny
from tests.heads import tiny_classifier

ORIENTATIONS = ["".join(axes) for order in permutations(["LR", "AP", "SI"]) for axes in product(*order)]
LESION = (23, 17, 14)  # stored RAS: to the patient's right, front and head


def chest(orientation="RAS"):
    hu = np.random.default_rng(0).normal(-850, 10, (30, 24, 20)).astype(np.int16)
    hu[:3], hu[-3:] = -1000, 40
    hu[tuple(slice(at - 1, at + 2) for at in LESION)] = 900
    image = nib.Nifti1Image(hu, nib.affines.from_matvec(np.diag([8.0, 9, 10]), [-100, 30, 400]))
    return image.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(orientation)))


class Densities(Explainer):
    """Its score comes from the densest voxels alone, so the right map is known."""

    def log_odds(self, label, prompts=None):
        return lambda pixels: (pixels - 0.6).relu().sum((1, 2, 3, 4)) / 10


@pytest.fixture(scope="module")
def densities():
    return Densities(tiny.model(), tiny.processor())


@pytest.mark.parametrize("backbone", tiny.BACKBONES)
@pytest.mark.parametrize("method", tiny.NAMES)
def test_every_model_explains_the_score_that_it_gives(method, backbone):
    model, processor = tiny.model(method, backbone, freeze_vision=True).train(), tiny.processor(method)
    found = Explainer(model, processor, steps=1).explain(chest(), "Emphysema")
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    (scored,) = pipeline("ct-zero-shot", model, processor=processor)(chest(), ["Emphysema"])
    assert found.score == pytest.approx(scored["score"], abs=1e-5)
    assert (found.heat.array.shape, found.heat.array.min(), found.heat.array[found.peak]) == (chest().shape, 0, 1)
    np.testing.assert_array_equal(found.heat.affine, chest().affine)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_classifier(exclusive):
    model = tiny_classifier.model(backbone="vit", exclusive=exclusive)
    explainer = Explainer(model, tiny_classifier.processor(exclusive=exclusive))
    found = explainer.explain(chest(), "cardiomegaly")
    score = Classifier(model, explainer.processor).scores([found.seen])[0, 1].item()
    assert (found.label, found.score) == ("Cardiomegaly", pytest.approx(score))
    pixels = explainer.processor(chest(), return_tensors="pt").pixel_values
    assert explainer.log_odds("Cardiomegaly")(pixels).sigmoid().item() == pytest.approx(score, abs=1e-5)
    with pytest.raises(ctvlp.InputError, match="has no label 'Hernia'"):
        explainer.explain(chest(), "Hernia")


def test_the_shares_sum_to_the_rise_in_the_score():
    explainer = Explainer(tiny.model(backbone="vit").eval(), tiny.processor(), steps=64)
    log_odds, spacing = explainer.log_odds("Emphysema"), np.ones(3)
    pixels = explainer.processor(chest(), return_tensors="pt").pixel_values[0, 0]
    rise = log_odds(pixels[None, None]) - log_odds(explainer.baseline(pixels, spacing)[None, None])
    assert explainer.attribute(log_odds, pixels, spacing, print).sum().item() == pytest.approx(rise.item(), rel=0.02)


@pytest.mark.parametrize("backbone", tiny.BACKBONES)
def test_the_map_depends_on_the_label_but_not_on_how_memory_is_spared(backbone, monkeypatch):
    explainer = Explainer(tiny.model(backbone=backbone), tiny.processor(), steps=2)
    plain = explainer.explain(chest(), "Emphysema").heat.array
    assert np.abs(plain - explainer.explain(chest(), "Pleural effusion").heat.array).max() > 0.1
    monkeypatch.setattr(heat_maps, "VOXELS_AT_ONCE", 1)
    with torch.inference_mode():
        np.testing.assert_allclose(explainer.explain(chest(), "Emphysema").heat.array, plain, atol=5e-3)
    assert "run" not in vars(explainer.model.vision_model)


def test_the_map_lands_on_the_same_anatomy_in_every_stored_orientation(densities):
    upright = densities.explain(chest(), "Density")
    assert np.abs(np.subtract(upright.peak, LESION)).max() <= 1
    for orientation in ORIENTATIONS:
        found = densities.explain(chest(orientation), "Density")
        turned = nib.as_closest_canonical(nib.Nifti1Image(found.heat.array, found.heat.affine))
        np.testing.assert_allclose(turned.get_fdata(), upright.heat.array, atol=1e-5, err_msg=orientation)
        assert found.peak_mm == pytest.approx(upright.peak_mm)


@given(st.tuples(*[st.floats(-180, 180)] * 3), st.sampled_from([None, 12.0, 16.0]))
def test_a_tilted_cropped_or_padded_scan_is_mapped_back(angles, spacing):
    affine = nib.affines.from_matvec(Rotation.from_euler("xyz", angles, degrees=True).as_matrix()) @ chest().affine
    scan = ctvlp.load_volume(ctvlp.Volume(np.asarray(chest().dataobj), affine))
    size = dict.fromkeys(("depth", "height", "width"), 20)
    seen = ctvlp.CTVolumeProcessor(size, spacing and dict.fromkeys(size, spacing)).resample(scan)
    back = on_scan_grid(seen.voxels.numpy() + 1000.0, seen, scan).array[:-5]
    assert np.abs(np.subtract(np.unravel_index(back.argmax(), back.shape), LESION)).max() <= 1


def test_what_the_model_never_saw_is_cold():
    processor = tiny.processor()
    processor.feature_extractor = ctvlp.CTVolumeProcessor(tiny.SIZE, {"depth": 10, "height": 9, "width": 4})
    heat = Explainer(tiny.model(), processor).explain(chest(), "Emphysema", force=True).heat.array
    assert np.flatnonzero(heat.any((1, 2))).tolist() == list(range(9, 21))


@pytest.mark.parametrize("orientation", ["RAS", "LPS", "LPI", "PIR", "SLA"])
def test_the_patient_s_right_is_on_the_viewer_s_left(densities, orientation):
    found = densities.explain(chest(orientation), "Density")
    picture = np.asarray(draw_planes(found)).astype(int)
    right, front, head = (np.array(LESION) - (14.5, 11.5, 9.5)) * (8, 9, 10) / 240 * TILE
    for number, (leftwards, upwards) in enumerate([(right, front), (right, head), (front, head)]):
        tile = picture[HEADER : HEADER + TILE, GAP + number * (TILE + GAP) :][:, :TILE]
        rows, columns = np.nonzero(tile[..., 0] - tile[..., 2] > 60)
        assert (TILE / 2 - columns.mean(), TILE / 2 - rows.mean()) == pytest.approx((leftwards, upwards), abs=8)
        if number < 2:  # the scan under it: tissue on the patient's right, air on their left
            assert (tile[200, 15, 0], tile[200, -15, 0]) == pytest.approx((133, 0), abs=2)


def test_nothing_raises_the_score(densities):
    with pytest.warns(ctvlp.InputWarning, match="Nothing in the scan"):
        found = densities.explain(ctvlp.Volume(np.asarray(chest().dataobj).clip(max=40), chest().affine), "Density")
    assert (found.peak, found.heat.array.any()) == (None, False)
    picture = np.asarray(draw_planes(found))[HEADER : HEADER + TILE]
    assert (picture[..., 0] == picture[..., 2]).all()


@pytest.mark.filterwarnings("always::ctvlp.InputWarning")
def test_the_command(cli, trained, phantoms, tmp_path):
    scan, out = phantoms["test"][0]["volume"], tmp_path / "out"
    labels = [part for label in ("Lung nodule", "../lung nodule", "Emphysema") for part in ("--label", label)]
    ran = cli("explain", trained, scan, *labels, "--out", out, "--json", "--steps", 1, "--force")
    stems = ["lung-nodule_1", "lung-nodule_2", "emphysema"]
    files = {f"{stem}{suffix}" for stem in stems for suffix in (".png", ".nii.gz")}
    assert {path.name for path in out.iterdir()} == {*files, "explanation.json"}
    result, own = ran.json[2], nib.load(scan)
    heat = nib.load(result["heat_map"])
    assert (heat.shape, heat.get_fdata()[tuple(result["peak_voxel"])]) == (own.shape, 1)
    np.testing.assert_allclose(heat.affine, own.affine, atol=1e-4)
    assert Image.open(result["picture"]).width > 3 * TILE
    assert result["score"] == pytest.approx(
        pipeline("ct-zero-shot", trained)(scan, ["Emphysema"], force=True)[0]["score"], abs=1e-5
    )
    assert json.loads((out / "explanation.json").read_text())["findings"][2]["picture"] == "emphysema.png"
    assert "phantoms" in ran.stderr and "did not learn" in ran.json[1]["notes"][0]
    for arguments, cause in [
        ((scan, "--label", "a", "--out", out), "already exists"),
        ((scan, "--label", " ", "--out", tmp_path / "new"), "Name a finding"),
        ((scan, "--label", "a", "--window", 400, -100, "--out", tmp_path / "new"), "lower first"),
        ((scan, "--label", "a", "--prompts", "yes", "no", "--out", tmp_path / "new"), "{}"),
        ((tmp_path / "none.nii", "--label", "a", "--out", tmp_path / "new"), "none.nii"),
    ]:
        refused = cli("explain", trained, *arguments, "--force")
        assert refused.code == 2
        assert cause in refused.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("orientation", ["RAS", "PIR"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_files_hold_what_explain_returns(densities, orientation, order, tmp_path):
    tilt = nib.affines.from_matvec(Rotation.from_euler("x", 20, degrees=True).as_matrix())
    scan = ctvlp.Volume(np.array(chest(orientation).dataobj, order=order), tilt @ chest(orientation).affine)
    found, (written,) = densities.explain(scan, "a"), ctvlp.write_explanations(densities, scan, "a", tmp_path)
    heat = nib.load(written["heat_map"])
    np.testing.assert_array_equal(heat.get_fdata(), found.heat.array)
    np.testing.assert_allclose(heat.affine, scan.affine, atol=1e-4)
    assert (written["peak_voxel"], written["peak_ras_mm"]) == (found.peak, pytest.approx(found.peak_mm))
    difference = np.asarray(Image.open(written["picture"])).astype(int) - np.asarray(draw_planes(found))
    assert (difference != 0).any(-1).mean() < 0.03  # the colour is interpolated once and not twice


@given(st.integers(0, 1000), st.floats(0.4, 3), st.floats(-180, 180), st.floats(-1, 2.5))
def test_the_peak_is_the_highest_voxel(seed, step, angle, sunk):
    values = np.random.default_rng(seed).normal(-sunk, size=(7, 6, 5)).astype(np.float32)
    affine = nib.affines.from_matvec(step * Rotation.from_euler("y", angle, degrees=True).as_matrix(), [1.3, 0.2, 2.1])
    plain, heat = (kind(values, np.eye(4), (5, 4, 9), affine) for kind in (Overlay, HeatMap))
    expected = ndimage.affine_transform(values.T, affine, output_shape=(5, 4, 9), order=1, mode="grid-constant")
    np.testing.assert_allclose(plain.array(), expected, atol=1e-6)
    assert heat.peak == (np.unravel_index(expected.argmax(), expected.shape) if expected.max() > 0 else None)


def test_memory_does_not_grow_with_the_scan(densities, tmp_path):
    def peak_bytes(slices):
        hu = np.asarray(chest().dataobj).repeat(4, 0).repeat(4, 1).repeat(slices // 20, 2)
        ctvlp.Volume(hu, np.diag([2, 2, 200 / slices, 1])).save(tmp_path / f"{slices}.nii")
        tracemalloc.start()
        ctvlp.write_explanations(densities, tmp_path / f"{slices}.nii", "a", tmp_path / str(slices))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, hu.size

    (small, few), (large, many) = peak_bytes(20), peak_bytes(400)
    assert (large - small) / (many - few) < 0.5


def test_each_window_s_share_counts():
    processor = tiny.processor()
    processor.feature_extractor = ctvlp.CTVolumeProcessor(tiny.SIZE, window=[(950, 1000), (-1000, 1000)])
    found = Densities(tiny.model(), processor).explain(chest(), "Density")
    assert np.abs(np.subtract(found.peak, LESION)).max() <= 1


def test_pointing(densities):
    found = densities.explain(chest(), "Density")
    lesion = np.zeros(chest().shape, bool)
    lesion[15:18, 10:14, 8:12] = True  # it holds half of the eight voxels around the centre

    def at(peak):
        return point(Explanation("", 0, found.scan, found.heat, peak, found.seen), lesion)

    assert at((16, 11, 9)) == (True, pytest.approx(lesion.mean()), 0.5, 0)
    assert at((16, 11, 13))[::3] == (False, 20)
    assert at(None)[::3] == (False, np.inf)


def test_each_finding_is_judged_on_its_own_lesion(phantoms):
    rows = phantoms["train"].filter(lambda row: row["Arterial wall calcification"] and row["Emphysema"]).take(1)
    processor = tiny.processor()
    processor.feature_extractor = ctvlp.CTVolumeProcessor({"depth": 32, "height": 48, "width": 48})
    explainer = Densities(tiny.model(), processor)
    table = localisation_table(explainer, rows).set_index("finding")
    marked = nib.load(rows[0]["segmentation"]).get_fdata()
    assert table.loc["Emphysema", "chance"] == pytest.approx((marked == 3).mean(), rel=0.05)
    assert not table.loc["Emphysema", "hit"]
    assert "Cardiomegaly" not in table.index
    unnamed = localisation_table(explainer, rows.remove_columns("segmentation_labels"))
    assert unnamed["chance"].to_numpy() == pytest.approx((marked > 0).mean(), rel=0.05)
