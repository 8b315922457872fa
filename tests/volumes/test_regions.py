"""The body regions that the pixels show, and the series and the grid that follow from them."""

import numpy as np
import pytest

from ctvlp.data.importers import import_dataset
from ctvlp.demo.cohort import make_phantom
from ctvlp.volumes import Volume, organ_masks
from ctvlp.volumes.io.hounsfield import hu_slices
from ctvlp.volumes.io.reading import open_scan
from ctvlp.volumes.regions import BodySample
from tests.volumes import anatomy
from tests.volumes.anatomy import long_abdomen, real, stacked, volume_of
from tests.volumes.builders import ORIENTATIONS, processor_of, stored_as
from tests.volumes.dicom_builders import write_series

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")


def regions(scan):
    sample = BodySample(stream := open_scan(scan))
    list(sample.taken_from(hu_slices(stream)))
    return tuple(sample.regions())


@pytest.fixture
def chest(real_data):
    return real(real_data / "chests/LIDC-IDRI-0005.nii.gz")


@pytest.fixture
def body(real_data):
    return real(real_data / "scans/body.nii.gz")


@pytest.fixture
def head(real_data):
    return real(real_data / "scans/head_tilted")


def test_the_real_scans(real_data):
    expected = {f"chests/{path.name}": ("chest",) for path in (real_data / "chests").iterdir()}
    expected |= {f"scans/chest_{name}": ("chest",) for name in ("64.nrrd", "padded", "two_series")}
    expected |= {"scans/body.nii.gz": ("abdomen",), "scans/body_jpeg2000": ("abdomen",), "scans/head_tilted": ("head",)}
    assert {name: regions(real_data / name) for name in expected} == expected


def test_their_variants(chest, body, head):
    for variants, expected in (
        (anatomy.chest_variants(chest), ("chest",)),
        (anatomy.abdomen_variants(body, chest), ("abdomen",)),
        (anatomy.head_variants(head), ("head",)),
        (anatomy.other_variants(chest), ()),
    ):
        found = {name: regions(volume) for name, volume in variants}
        assert found == dict.fromkeys(found, expected)
    whole = stacked(anatomy.limbs(200, 70, 90), long_abdomen(body), chest, anatomy.neck(), head)
    assert regions(volume_of(whole)) == ("head", "chest", "abdomen")


def test_a_phantom_is_a_chest_in_every_orientation_and_a_crop_of_it_is_nothing():
    for seed, orientation in enumerate(ORIENTATIONS[::4]):
        scan = make_phantom(np.random.default_rng(seed)).scan
        assert regions(stored_as(Volume(np.asarray(scan.dataobj), scan.affine), orientation)) == ("chest",)
    assert regions(scan.slicer[10:20, 10:20, 10:20]) == ()


@pytest.mark.parametrize("settings", [{}, {"alignment": "inside", "pad_value": "minimum"}, {"alignment": "corner"}])
def test_a_fixed_grid_is_centred_on_the_models_region(chest, body, settings):
    grid, abdomen = processor_of((45, 40, 40), (8, 10, 10), **settings), long_abdomen(body)
    both, alone = volume_of(stacked(abdomen, chest)), volume_of(chest)
    lungs = Volume(stacked(0 * abdomen, anatomy.lungs_of(chest)).astype(np.uint8), both.affine)

    def lung_seen(*wanted):
        scan = grid.replace(regions=wanted).read(both)
        (mask,) = organ_masks(lungs, ["lung"], scan, {"lung": [1]})
        assert "chest" not in wanted or np.median(scan.voxels.numpy()[mask]) < -500  # the affine moved with the voxels
        return mask.sum()

    every = organ_masks(lungs, ["lung"], processor_of((90, 40, 40), (8, 10, 10)).read(both), {"lung": [1]}).sum()
    assert lung_seen("chest") > 0.95 * every > 1.5 * lung_seen() > 3 * lung_seen("abdomen")
    assert lung_seen("chest", "abdomen") == lung_seen()
    short = processor_of((21, 40, 40), (8, 10, 10), **settings)
    before, after = short.read(alone), short.replace(regions=["chest"]).read(alone)
    assert before.voxels.equal(after.voxels) and np.array_equal(before.affine, after.affine)


def write_dicom(folder, hu, step, **tags):
    slices = np.ascontiguousarray(hu[::2, ::2, ::step].T)
    write_series(folder, slices, [(0, 0, 2.5 * step * k) for k in range(len(slices))], PixelSpacing=[5, 5], **tags)


@pytest.fixture
def study(tmp_path, chest, head):
    """The head has more slices, and both are tagged wrongly."""
    write_dicom(tmp_path / "ct/1", head, 2, SeriesNumber=1, BodyPartExamined="CHEST", AccessionNumber="A1")
    write_dicom(tmp_path / "ct/2", chest, 4, SeriesNumber=2, BodyPartExamined="ABDOMEN", AccessionNumber="A1")
    return tmp_path / "ct"


@pytest.mark.parametrize(
    ("wanted", "number", "shown"), [(["head"], 1, "head"), (["chest"], 2, "chest"), ([], 2, "chest")]
)
def test_the_series_that_fits_is_read_and_named(study, wanted, number, shown):
    scan = processor_of((8, 8, 8), regions=wanted).read(study)
    assert (scan.series, scan.regions) == (f"1.2.3.{number}", (shown,))
    assert [doubt.severity for doubt in scan.doubts] == ["note"]


@pytest.mark.parametrize(
    ("report", "series"),
    [("Small left pleural effusion.", ["1.2.3.2"]), ("No intracranial haemorrhage.", ["1.2.3.1"]), ("Normal.", [])],
)
def test_import_pairs_a_report_with_the_region_that_it_describes(study, chest, report, series):
    write_dicom(study / "3", chest, 8, StudyInstanceUID="1.9", PatientID="8", AccessionNumber="A2")
    (study / "reports.csv").write_text(f"accession,report\nA1,{report}\nA2,Normal.\n")
    assert sorted(import_dataset("folder", study).frame["series"]) == [*series, "1.9.1"]


def test_body_part_on_import_goes_by_the_pixels(study, chest, body):
    volume_of(chest[::2, ::2, ::4], (5, 5, 10)).save(study / "a.nii")
    volume_of(body).save(study / "b.nii")
    rows = import_dataset("folder", study, body_part="Thorax").frame
    assert sorted(path.rpartition("/")[2] for path in rows["volume"]) == ["2", "a.nii"]
