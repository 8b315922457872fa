"""The grid about a region's organs, against a naive transcription of ORGANIC-3D's steps."""

import nibabel
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ctvlp.data import VolumeCache
from ctvlp.errors import InputError
from ctvlp.volumes import Volume, load_volume
from tests.volumes.builders import processor_of, stored_as

SHAPE, SPACING = (45, 37, 31), (2.13, 1.87, 2.53)
BOXES = {  # TotalSegmentator's label, and its voxels towards the right, the front and the head
    10: np.s_[8:18, 8:25, 18:28],
    13: np.s_[27:38, 10:28, 16:27],
    51: np.s_[20:25, 14:20, 18:23],
    5: np.s_[25:38, 8:20, 10:15],
    3: np.s_[9:13, 8:12, 7:11],
    21: np.s_[20:25, 18:24, 1:4],
}


def grid_for(region):
    settings = {"axes": "scan", "alignment": "organs", "antialias": False, "clip": "after"}
    return processor_of((32, 40, 48), (2, 2, 2), regions=[region], **settings)


@pytest.fixture(scope="module")
def patient():
    """A block of tissue with two lungs, a small bubble and a table; and its organs."""
    hu, organs = np.full(SHAPE, -1024.0), np.zeros(SHAPE, np.uint8)
    hu[5:42, 5:32], hu[:, :2], hu[20:24, 6:12, 20:24] = 40, 1500, 1800
    for label, box in BOXES.items():
        organs[box], hu[box] = label, -850 if label in (10, 13) else 80
    hu[10:13, 20:23, 3:6] = -1000
    hu += np.random.default_rng(0).normal(0, 20, SHAPE)
    affine = nibabel.affines.from_matvec(np.diag(SPACING), (-30, 12, 200))
    return Volume(hu.round().astype(np.int16), affine), Volume(organs, affine)


def at_one_mm(array, mode):
    size = [round(side * step) for side, step in zip(SHAPE, SPACING, strict=True)]
    return F.interpolate(torch.tensor(array).double()[None, None], size, mode=mode)[0, 0].round().numpy()


def naive_centre(scan, organs, region, has_mask):
    hu, labels = (
        at_one_mm(scan.array, "trilinear")[::4, ::4, ::4],
        at_one_mm(organs.array, "nearest-exact")[::4, ::4, ::4],
    )
    if has_mask and region == "chest":
        return 4 * np.argwhere(np.isin(labels, [10, 13, 51])).mean(0)
    if has_mask:
        heights = np.argwhere(np.isin(labels, [5, 21]))[:, 2]
        return np.append(4 * np.argwhere(np.isin(labels, [5, 3])).mean(0)[:2], 2 * (heights.min() + heights.max()) + 2)
    tissue = np.argwhere(hu[:, 2:] > -500) + np.array([0, 2, 0])  # without the table
    body = np.zeros(hu.shape, bool)
    body[tuple(map(slice, tissue.min(0), tissue.max(0) + 1))] = True
    if region == "abdomen":
        return 4 * np.argwhere(body).mean(0) + (32.8, 15.8, 16.4)
    air = np.argwhere(body & (hu < -400))
    return 4 * air[air[:, 2] > 6].mean(0) + (-3.6, 3.1, -4.7)  # without the bubble


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(("region", "orientation"), [("chest", "LPS"), ("abdomen", "PIR")])
def test_the_voxels_and_their_places(patient, region, orientation, has_mask):
    scan, organs = patient
    x, y, z = (
        round(one - half) + 99 for one, half in zip(naive_centre(*patient, region, has_mask), (48, 40, 32), strict=True)
    )
    cube = np.pad(at_one_mm(scan.array, "trilinear"), 99, constant_values=-1000)[x : x + 96, y : y + 80, z : z + 64]
    expected = cube.reshape(48, 2, 40, 2, 32, 2).mean((1, 3, 5)).clip(-1000, 1000)
    found = grid_for(region).read(stored_as(scan, orientation), organ_mask=organs if has_mask else None)
    error = np.abs(found.voxels.numpy().T[::-1, ::-1] - expected)
    assert (error.max() <= 0.5, error.mean() < 0.01) == (True, True)  # a tie at 1 mm may be rounded the other way
    lung = nibabel.affines.apply_affine(np.linalg.solve(found.affine, scan.affine), (35, 25, 19)).round().astype(int)
    assert found.voxels[*lung[::-1]] < -700  # three voxels inside the right lung's corner


def test_a_mask_with_other_ids_or_too_few_organs(patient):
    (scan, organs), grid = patient, grid_for("chest")
    own = Volume(
        np.select([organs.array == 51, np.isin(organs.array, [10, 13])], [2, 1]).astype(np.uint8), organs.affine
    )
    declared = grid.read(scan, organ_mask=own, organ_labels={"lung": [1], "heart": 2})
    assert declared.voxels.equal(grid.read(scan, organ_mask=organs).voxels)
    undeclared = grid.read(scan, organ_mask=own)
    assert undeclared.voxels.equal(grid.read(scan).voxels)
    assert "centre is estimated" in undeclared.doubts[-1].message
    with pytest.raises(InputError, match="organ_labels is 'v3'"):
        grid.read(scan, organ_mask=organs, organ_labels="v3")
    with pytest.raises(InputError, match="not a reading option"):
        grid.replace(alignment="center").read(scan, organ_mask=organs)


def test_the_cache_follows_the_mask_and_keeps_fractions(patient, tmp_path):
    (scan, organs), grid = patient, grid_for("chest")
    row, cache = {"volume": tmp_path / "a.nii", "organ_mask": tmp_path / "m.nii"}, VolumeCache(grid, tmp_path / "cache")
    scan.save(row["volume"])
    seen = [cache.load({"volume": row["volume"]}).voxels]
    for mask in (organs, Volume(np.roll(organs.array, 3, 0), organs.affine)):
        mask.save(row["organ_mask"], overwrite=True)
        cache.load(row)
        seen.append(cache.load(row).voxels)
        assert seen[-1].equal(grid.read(load_volume(row["volume"]), organ_mask=row["organ_mask"]).voxels)
    assert not (seen[0].equal(seen[1]) or seen[1].equal(seen[2]))
    row["organ_mask"].unlink()
    with pytest.raises(InputError, match=r"m\.nii"):
        cache.load(row)
