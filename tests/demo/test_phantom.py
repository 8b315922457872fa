import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from ctvlp.demo.cohort import draw_grades, make_phantom
from ctvlp.demo.findings import FINDINGS, LESION_IDS

LEFT_LUNG, RIGHT_LUNG, ESOPHAGUS, HEART, AORTA = (10, 11), (12, 13, 14), 15, 51, 52
seeds = st.integers(0, 2**32)
any_grades = st.fixed_dictionaries({name: st.integers(0, 3) for name in FINDINGS})


def phantom_of(seed, grades=None):
    return make_phantom(np.random.default_rng(seed), grades)


def mask_of(phantom, finding):
    if finding == "Cardiomegaly":
        return np.asarray(phantom.organ_mask.dataobj) == HEART
    return np.asarray(phantom.segmentation.dataobj) == LESION_IDS[finding]


def organ(phantom, ids):
    return np.isin(phantom.organ_mask.dataobj, ids)


def points(phantom, mask):
    """Where the voxels are in RAS mm, by the stored affine alone."""
    return nib.affines.apply_affine(phantom.scan.affine, np.argwhere(mask))


def hu(phantom, mask):
    return np.asarray(phantom.scan.dataobj)[mask]


def step(phantom):
    """The spacing along x, y and z."""
    return np.abs(phantom.scan.affine[:3, :3]).sum(axis=1)


def midline(phantom):
    return points(phantom, np.ones(phantom.scan.shape, bool))[:, 0].mean()


@given(seeds)
def test_organs_lie_where_they_do_in_a_person(seed):
    phantom = phantom_of(seed)
    heart, esophagus, left, right, upper, lower = (
        points(phantom, organ(phantom, ids)).mean(axis=0)
        for ids in (HEART, ESOPHAGUS, LEFT_LUNG, RIGHT_LUNG, (10, 12), (11, 14))
    )
    assert left[0] < heart[0] < midline(phantom) - 8 < right[0]
    assert heart[1] > esophagus[1] + 30
    assert heart[2] < upper[2] > lower[2]
    assert np.unique(phantom.organ_mask.dataobj).tolist() == [0, 10, 11, 12, 13, 14, 15, 51, 52]


@given(seeds)
def test_a_normal_chest_is_in_hounsfield_units(seed):
    phantom = phantom_of(seed, {})
    assert not phantom.lesions
    assert not np.any(phantom.segmentation.dataobj)
    assert -1024 <= phantom.scan.dataobj[0, 0, 0] < -900
    assert -750 < np.median(hu(phantom, organ(phantom, LEFT_LUNG + RIGHT_LUNG))) < -650
    assert 0 < np.median(hu(phantom, organ(phantom, ESOPHAGUS))) < 80
    assert 200 < np.median(hu(phantom, organ(phantom, AORTA))) < 300
    assert np.max(phantom.scan.dataobj) < 500


def test_grids_and_orientations_vary():
    scans = [phantom_of(seed, {}).scan for seed in range(30)]
    assert len({nib.aff2axcodes(scan.affine) for scan in scans}) >= 5
    assert len({scan.header.get_zooms() for scan in scans}) == 30


@given(seeds, any_grades)
def test_every_finding_shows_on_its_side_whatever_else_is_there(seed, grades):
    phantom = phantom_of(seed, grades)
    assert {name: lesion.grade for name, lesion in phantom.lesions.items()} == {n: g for n, g in grades.items() if g}
    middle = midline(phantom)
    for name in LESION_IDS:
        x = points(phantom, mask_of(phantom, name))[:, 0] - middle
        if not grades[name]:
            assert not len(x), name
            continue
        assert len(x) * step(phantom).prod() > 20_000, name
        if side := phantom.lesions[name].side:
            assert ((x < 0).any(), (x > 0).any()) == (side != "right", side != "left"), name


@pytest.mark.parametrize(
    ("finding", "organs", "low", "high"),
    [
        ("Arterial wall calcification", AORTA, 700, 1200),
        ("Hiatal hernia", ESOPHAGUS, -100, 150),
        ("Emphysema", LEFT_LUNG + RIGHT_LUNG, -1024, -950),
        ("Lung nodule", LEFT_LUNG + RIGHT_LUNG, 0, 450),
        ("Lung opacity", LEFT_LUNG + RIGHT_LUNG, -400, -300),
        ("Consolidation", LEFT_LUNG + RIGHT_LUNG, -20, 70),
        ("Pleural effusion", 0, -20, 30),
    ],
)
def test_a_mild_lesion_has_its_density_and_its_organ(finding, organs, low, high):
    phantom = phantom_of(1, {finding: 1})
    mask = mask_of(phantom, finding)
    assert low <= np.median(hu(phantom, mask)) <= high
    assert organ(phantom, organs)[mask].all()


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_higher_grade_fills_more_of_the_chest(finding):
    for seed in range(3):
        mild, moderate, severe = (mask_of(phantom_of(seed, {finding: grade}), finding).sum() for grade in (1, 2, 3))
        assert 0 < mild < moderate < severe


@given(seeds, any_grades)
def test_sizes_match_the_image(seed, grades):
    phantom = phantom_of(seed, grades)
    axes = {
        "Cardiomegaly": 0,
        "Hiatal hernia": 0,
        "Pleural effusion": 1,
        "Arterial wall calcification": 2,
        "Consolidation": 2,
    }
    for name, axis in axes.items():
        if grades[name]:
            voxel = step(phantom)[axis]
            measured = np.ptp(points(phantom, mask_of(phantom, name))[:, axis]) + voxel
            assert measured == pytest.approx(phantom.lesions[name].size, abs=1.5 * voxel), name


@given(seeds, st.integers(1, 3))
def test_the_largest_nodule_has_the_stated_diameter(seed, grade):
    phantom = phantom_of(seed, {"Lung nodule": grade})
    nodules, _ = ndimage.label(mask_of(phantom, "Lung nodule"))
    volume = np.bincount(nodules.ravel())[1:].max() * step(phantom).prod()
    assert (6 * volume / np.pi) ** (1 / 3) == pytest.approx(phantom.lesions["Lung nodule"].size, abs=3)


@given(seeds)
def test_an_effusion_lies_behind_its_lung(seed):
    phantom = phantom_of(seed, {"Pleural effusion": 2})
    lung = LEFT_LUNG if phantom.lesions["Pleural effusion"].side == "left" else RIGHT_LUNG
    fluid = points(phantom, mask_of(phantom, "Pleural effusion"))
    assert fluid[:, 1].max() < points(phantom, organ(phantom, lung))[:, 1].min()


@given(seeds, st.integers(0, 3))
def test_cardiomegaly_is_a_heart_over_half_the_chests_width(seed, grade):
    phantom = phantom_of(seed, {"Cardiomegaly": grade})
    heart, lungs = (np.ptp(points(phantom, organ(phantom, ids))[:, 0]) for ids in (HEART, LEFT_LUNG + RIGHT_LUNG))
    assert ((heart + step(phantom)[0]) / lungs > 0.5) == (grade > 0)


def test_findings_are_common_and_independent():
    rng = np.random.default_rng(0)
    present = np.array([list(draw_grades(rng).values()) for _ in range(4000)]) > 0
    assert present.mean(axis=0) == pytest.approx(0.3, abs=0.03)
    assert np.abs(np.corrcoef(present.T) - np.eye(len(FINDINGS))).max() < 0.06
