"""Patches keep each label on its anatomy, and scans are decoded once."""

from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset

import ctvlp
from ctvlp.data.manifest.segmentation_labels import common_labels, mirror_images
from ctvlp.tasks.segmentation import cache as whole_scans
from ctvlp.tasks.segmentation.evaluation import dice
from tests.heads import segmenter_anatomy as balls
from tests.volumes.builders import ORIENTATIONS, stored_as

STILL = dict.fromkeys(["flip", "rotate", "scale_intensity", "shift_intensity"], 0)
WHOLE = (28, 44, 36)


@pytest.fixture
def row(tmp_path):
    return balls.saved_row(tmp_path)


def patches(row, count=20, size=(12, 16, 16), labels=balls.LABELS, **chances):
    """HU and ids."""
    torch.manual_seed(0)
    batch = ctvlp.StudyCollator(balls.processor(size, labels=labels, patches=STILL | chances))([row] * count)
    return (batch["pixel_values"][:, 0] * 2000 - 1000).numpy(), batch["labels"].numpy()


@pytest.mark.parametrize("orientation", ORIENTATIONS[::11])
def test_labels_follow_the_voxels(row, orientation):
    stored_as(balls.anatomy()[1], orientation).save(row["segmentation"], overwrite=True)
    hu, ids = patches(row, foreground=1, rotate=0.5, degrees=180, turn_over=0.5)
    assert dice(hu > 400, ids == 7) > 0.85
    assert hu[ids == 300].mean() < -320


def test_a_turn_is_rigid_in_millimetres(row):
    for ids in patches(row, size=WHOLE, rotate=1, degrees=180)[1]:
        places = np.argwhere(ids == 7) * (1.2, 0.9, 1.3)
        assert np.linalg.eigvalsh(np.cov(places.T)) == pytest.approx([balls.RADIUS**2 / 5] * 3, rel=0.3)


def test_left_stays_on_the_patients_left_in_a_mirror(row):
    hu, ids = patches(row, size=WHOLE, flip=0.5, rotate=0.5, turn_over=0.5)
    for patch in ids:  # width runs to the patient's left
        assert np.argwhere(patch == 7)[:, 2].mean() > np.argwhere(patch == 300)[:, 2].mean()
    assert {bool(voxels[patch == 7].mean() > 0) for voxels, patch in zip(hu, ids, strict=True)} == {True, False}


def test_a_side_without_its_twin_is_never_mirrored(row):
    hu, ids = patches(row, size=WHOLE, labels={7: "left kidney", 300: "liver"}, flip=1)
    assert np.array_equal(hu, patches(row, size=WHOLE)[0])
    assert hu[ids == 7].mean() > 600


@pytest.mark.parametrize(
    ("names", "images"),
    [
        (["spleen", "right kidney", "left kidney"], [1, 3, 2]),
        (["Lung_L", "lungRight", "vertebrae_L1"], [2, 1, 3]),
        (["rib_left_1", "rib_left_2", "rib_right_2", "rib_right_1"], [4, 3, 2, 1]),
        (["label 1"], [1]),
        (["label 1", "label 2"], None),
        (["lung_middle_lobe_right"], None),
        (["heart_atrium_left", "heart_atrium_right"], None),
        (["LUL", "RUL", "RML"], None),
        ([], None),
    ],
)
def test_mirror_images(names, images):
    assert mirror_images(dict(enumerate(names, 1))) == (images and dict(enumerate(images, 1)))


def test_manifests_must_agree_on_their_ids():
    assert common_labels([{1: "liver"}, {}, {1: "Liver", 2: "spleen"}]) == {1: "liver", 2: "spleen"}
    for other in ({1: "spleen"}, {2: "liver"}):
        with pytest.raises(ctvlp.InputError, match="both"):
            common_labels([{1: "liver"}, other])


def test_patches_favour_the_wanted_labels(row):
    def share(label, **settings):
        return (patches(row, 60, (4, 4, 4), **settings)[1] == label).any((1, 2, 3)).mean()

    assert share(7, foreground=1, labels={7: "stone"}) == 1
    assert 0.3 < share(300, foreground=1) < 0.7
    assert share(7, foreground=0) < 0.25


@pytest.mark.parametrize("change", ["scale_intensity", "shift_intensity"])
def test_only_training_rows_change_intensity(row, change):
    def brightest(split):
        return patches(row | {"split": split}, size=WHOLE, **{change: 1})[0].max((1, 2, 3))

    assert brightest("validation") == pytest.approx(800, abs=0.01)
    assert brightest("train").std() > 20 and abs(brightest("train") - 800).max() <= 200


def test_a_scan_is_decoded_once_until_it_or_its_mask_changes(row, tmp_path, monkeypatch):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))  # the shared one knows copies of this scan
    reads, resample = [], whole_scans.resample_full_fov
    monkeypatch.setattr(whole_scans, "resample_full_fov", lambda *args: reads.append(1) or resample(*args))
    first, again = patches(row, 1), patches(row, 1)
    patches(row, size=WHOLE)
    assert len(reads) == 1 and np.array_equal(first, again)
    _, mask = balls.anatomy()
    ctvlp.Volume(0 * mask.array, mask.affine).save(row["segmentation"], overwrite=True)
    assert not patches(row, foreground=1)[1].any()
    assert len(reads) == 2


def test_prepare_fills_the_cache_that_the_collator_reads(row, tmp_path, monkeypatch):
    processor = balls.processor(patches={"foreground": 1})
    rows = ctvlp.prepare(Dataset.from_list([row]), processor, cache_dir=tmp_path / "cache", workers=1)
    monkeypatch.delattr(whole_scans, "resample_full_fov")
    assert ctvlp.StudyCollator(processor, tmp_path / "cache")(rows.to_list())["labels"].any()


def test_filling_mends_a_damaged_entry_and_lists_bad_masks(row, tmp_path):
    cache = whole_scans.FullFovCache(balls.processor().feature_extractor, tmp_path / "cache")
    rows = [row, row | {"segmentation": row["volume"]}]
    report = cache.fill(rows, workers=1)
    assert (report.written, report.label_ids) == (1, {7, 300})
    assert [(failure.row, "is not a label map" in failure.message) for failure in report.failures] == [(1, True)]
    assert cache.fill(rows, workers=1).reused == 1
    (entry,) = Path(tmp_path / "cache").rglob("*.labelled")
    entry.write_bytes(entry.read_bytes()[:-2] + b"\x07\x07")
    assert cache.fill(rows, workers=1).written == 1
    assert cache.load(row).labels[-1, -1, -1] == 0
