"""DICOM as archives send it: several scans under one UID, zip files, DICOMDIRs, and maps that are not HU."""

import re
import shutil
import warnings
import zipfile
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from ctvlp.errors import InputWarning, VolumeError
from ctvlp.inference.batch.inputs import dicom_details
from ctvlp.volumes import Volume, load_volume
from ctvlp.volumes.io.dicom import files
from ctvlp.volumes.io.dicom.frames import read_frames
from ctvlp.volumes.io.dicom.series import sort_files
from tests.volumes.dicom_builders import body, enhanced, image, item, save, write_series

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")

COUNT = 16
HU = body(COUNT)
WHOLE = range(COUNT)


def write_phases(folder, slices, tags, shift=0.0):
    """A file for each (phase, slice), numbered in that order. Each phase is 1000 HU above the last."""
    for number, (phase, k) in enumerate(slices, 1):
        own = {"InstanceNumber": number, **tags(phase, k, number)}
        save(
            image(HU[k] + np.int16(1000 * phase), (0, 0, 2 * k + shift * phase), **own), folder / str(number * 7 % 101)
        )


def in_turn(*ranges):
    return [(phase, k) for phase, covered in enumerate(ranges) for k in covered]


def scans_in(folder):
    """Each scan's voxels, read by the id that a manifest would hold."""
    keys = [series.key for series in sort_files(folder.iterdir()).series if not series.flaw]
    return sorted((load_volume(folder, series=key, intensity="hu").array.T for key in keys), key=np.min)


def assert_phases(folder, *ranges):
    for phase, (found, covered) in enumerate(zip(scans_in(folder), ranges, strict=True)):
        np.testing.assert_array_equal(found, HU[sorted(covered)] + 1000 * phase)


class TestPhases:
    @pytest.mark.parametrize("shift", [0, 1])
    @pytest.mark.parametrize(
        "tags",
        [
            {"NominalPercentageOfCardiacPhase": (40.0, 75.0)},
            {"ScanOptions": (["TP40PC0400", "OSC"], ["TP75PC0700", "OSC"])},
            {"TemporalPositionIdentifier": (1, 2)},
            {"TriggerTime": (0, 400)},
            {"KVP": (80, 140)},
            {"ContrastBolusAgent": (None, "Iohexol")},
            {"ConvolutionKernel": ("B30f", "B70f")},
            {"ImageComments": ("arterial", "venous")},
            {"AcquisitionTime": ("101500", "101540")},
        ],
        ids=lambda tags: next(iter(tags)),
    )
    def test_any_tag_that_differs_tells_them_apart(self, tmp_path, tags, shift):
        def own(phase, k, _):
            return {"InstanceNumber": k, **{name: values[phase] for name, values in tags.items()}}

        write_phases(tmp_path, in_turn(range(5), range(5)), own, shift)
        assert_phases(tmp_path, range(5), range(5))

    @pytest.mark.parametrize("shift", [0, 1])
    @pytest.mark.parametrize(
        "ranges",
        [(WHOLE, WHOLE), (WHOLE, WHOLE[::-1]), (WHOLE, range(4, 8)), (range(8), WHOLE), (range(8), range(4, 16))],
    )
    @pytest.mark.parametrize(
        "tags",
        [
            lambda phase, k, number: {"AcquisitionNumber": phase},
            lambda phase, k, number: {"AcquisitionNumber": (number - 1) // 4},
            lambda phase, k, number: {"AcquisitionNumber": number},
            lambda phase, k, number: {"AcquisitionTime": f"1015{number:02}.5"},
        ],
        ids=["by phase", "by table step", "by slice", "by time"],
    )
    def test_phases_of_any_extent(self, tmp_path, ranges, tags, shift):
        write_phases(tmp_path, in_turn(*ranges), tags, shift)
        assert_phases(tmp_path, *ranges)

    @pytest.mark.parametrize("step", [1, 4])
    @pytest.mark.parametrize("counted", [True, False])
    def test_a_table_that_waits_for_each_phase(self, tmp_path, step, counted):
        slices = [(phase, k) for start in WHOLE[::step] for phase in range(3) for k in range(start, start + step)]
        write_phases(tmp_path, slices, lambda _, k, number: {"AcquisitionNumber": counted * ((number - 1) // step)})
        assert_phases(tmp_path, WHOLE, WHOLE, WHOLE)

    @pytest.mark.parametrize(("second", "shift"), [(WHOLE, 0), (range(5, 9), 0), (range(5, 9), 1), (WHOLE, 0.6)])
    def test_instance_numbers_alone(self, tmp_path, second, shift):
        write_phases(tmp_path, in_turn(WHOLE, second), lambda *_: {}, shift)
        assert_phases(tmp_path, WHOLE, second)
        with pytest.warns(InputWarning, match="holds 2 series"):
            np.testing.assert_array_equal(load_volume(tmp_path).array.T, HU)

    def test_an_even_stack_that_is_numbered_in_two_passes_draws_a_warning(self, tmp_path):
        write_phases(tmp_path, in_turn(WHOLE, WHOLE), lambda *_: {}, shift=1)
        with pytest.warns(InputWarning, match="may alternate between two scans"):
            load_volume(tmp_path, intensity="hu")

    def test_the_frames_of_one_enhanced_file(self, tmp_path):
        stored = np.concatenate([HU, HU + 1000])
        dataset = enhanced(stored, [(0, 0, 2 * k + phase) for phase, k in in_turn(WHOLE, WHOLE)], [0] * 2 * COUNT)
        for index, group in enumerate(dataset.PerFrameFunctionalGroupsSequence):
            group.CardiacSynchronizationSequence = [item(NominalPercentageOfCardiacPhase=40.0 + 35 * (index // COUNT))]
        save(dataset, tmp_path / "E")
        assert_phases(tmp_path, WHOLE, WHOLE)

    @pytest.mark.parametrize(
        "tags",
        [
            lambda _, k, number: {"AcquisitionNumber": k // 4, "AcquisitionTime": f"1015{k // 2:02}"},
            lambda _, k, number: {"AcquisitionNumber": 1 + (6 <= k < 9), "SliceThickness": 1 + (k == 12)},
            lambda _, k, number: {"TriggerTime": 700 + k // 4 % 2, "ImageComments": f"slice {k}"},
            lambda _, k, number: {"InstanceNumber": k * 7 % COUNT},
        ],
    )
    def test_tags_that_change_along_the_patient_part_nothing(self, tmp_path, tags):
        write_phases(tmp_path, in_turn(WHOLE), tags)
        np.testing.assert_array_equal(load_volume(tmp_path).array.T, HU)

    def test_acquisitions_that_overlap_a_little_are_joined_without_interleaving(self, tmp_path):
        write_phases(tmp_path, in_turn(range(9), range(7, 16)), lambda phase, *_: {"AcquisitionNumber": phase}, 1)
        with pytest.warns(InputWarning, match="1 slice.* of the later are left out"):
            volume = load_volume(tmp_path, intensity="hu")
        assert (np.diff(volume.array[0, 0]) >= 0).all() and np.ptp(volume.array[0, 0]) == 1000

    def test_a_manifest_may_name_one_table_step(self, tmp_path):
        write_phases(tmp_path, in_turn(WHOLE, WHOLE), lambda _, k, number: {"AcquisitionNumber": (number - 1) // 4})
        step = next(series for series in sort_files(tmp_path.iterdir()).series if len(series.frames) == COUNT)
        assert load_volume(tmp_path, series=step.acquisitions()[0].key, intensity="hu").array.shape[2] == 4


@pytest.mark.parametrize("renewed", [[], ["SeriesNumber"], ["SeriesNumber", "StudyInstanceUID"]])
def test_a_new_series_uid_on_each_slice(tmp_path, renewed):
    for scan, hu in enumerate([body(12), body(seed=2)]):
        for k, values in enumerate(hu):
            new = {"SeriesNumber": 50 * scan + k, "StudyInstanceUID": uid.generate_uid()}
            tags = {"SeriesInstanceUID": uid.generate_uid(), **{name: new[name] for name in renewed}}
            save(image(values, (0, 0, 2 * k), SeriesDescription=f"scan {scan}", **tags), tmp_path / f"{scan}-{k}")
    with pytest.warns(InputWarning, match="Each of its 6 slices has its own series UID"):
        np.testing.assert_array_equal(load_volume(tmp_path, series="scan 1").array.T, body(seed=2))


def zipped(path, sources, name="study/{}", **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for source in sources:
            archive.writestr(name.format(source.name), source.read_bytes())
    return path


class TestZip:
    @pytest.mark.parametrize(
        "syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless]
    )
    @pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    def test_it_reads_as_its_folder_does(self, tmp_path, syntax, compression):
        paths = write_series(tmp_path / "s", syntax=syntax, ICCProfile=bytes(40_000))
        found = load_volume(zipped(tmp_path / "a.ZIP", paths, "A\\{}", compression=compression))
        np.testing.assert_array_equal(found.array.T, body())
        np.testing.assert_array_equal(found.affine, load_volume(tmp_path / "s").affine)

    @pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
    def test_members_are_found_behind_a_prefix_and_extra_fields(self, tmp_path, compression):
        (path := tmp_path / "a.zip").write_bytes(b"a self-extracting program")
        with zipfile.ZipFile(path, "a", compression) as archive:
            for source in write_series(tmp_path / "s"):
                with archive.open(f"Übersicht/{source.name}", "w", force_zip64=True) as member:
                    member.write(source.read_bytes())
        np.testing.assert_array_equal(load_volume(path).array.T, body())

    @pytest.mark.parametrize("name", ["../{}", "/{}", "a/../../{}", "..\\{}", "C:\\{}"])
    def test_a_path_that_leaves_it_is_refused(self, tmp_path, name):
        with pytest.raises(VolumeError, match="leaves the archive"):
            load_volume(zipped(tmp_path / "a.zip", write_series(tmp_path / "s"), name))

    @pytest.mark.parametrize("limit", ["MAX_ZIP_FILES", "MAX_ZIP_BYTES", "MAX_MEMBER_BYTES"])
    def test_its_limits(self, tmp_path, monkeypatch, limit):
        monkeypatch.setattr(files, limit, 5)
        with pytest.raises(VolumeError, match="over the limit"):
            load_volume(zipped(tmp_path / "a.zip", write_series(tmp_path / "s")))

    def test_damage_is_named(self, tmp_path):
        path = zipped(tmp_path / "a.zip", write_series(tmp_path / "s", body(3, 200, 200)))
        data = bytearray(path.read_bytes())
        data[60_000] ^= 1
        for content, cause in ((data, "CRC"), (data[:-50], "cannot be read as a zip")):
            path.write_bytes(content)
            with pytest.raises(VolumeError, match=cause):
                load_volume(path)

    def test_its_studies_share_one_sorting_until_it_changes(self, tmp_path, monkeypatch):
        def write(seeds):
            studies = (
                write_series(tmp_path / "s", body(seed=seed), prefix=str(at), PatientID=str(at), SeriesNumber=at)
                for at, seed in enumerate(seeds, 1)
            )
            return zipped(
                tmp_path / "a.zip", [path for paths in studies for path in paths], compression=zipfile.ZIP_DEFLATED
            )

        monkeypatch.setattr("ctvlp.volumes.io.dicom.series.read_frames", read := Mock(wraps=read_frames))
        for seeds in ((1, 2, 3), (4, 5, 6)):
            path = write(seeds)
            for number, seed in enumerate(seeds, 1):
                np.testing.assert_array_equal(load_volume(path, series=number).array.T, body(seed=seed))
                assert dicom_details(str(path), f"1.2.3.{number}")["patient"] == str(number)
        assert read.call_count == 2 * 3 * len(body())
        assert str(path) not in [file.path for file in psutil.Process().open_files()]

    def test_a_damaged_deflate_stream_is_named(self, tmp_path):
        paths = write_series(tmp_path / "s", body(3, 400, 400))
        data = (path := zipped(tmp_path / "a.zip", paths, compression=zipfile.ZIP_DEFLATED)).read_bytes()
        path.write_bytes(data[:100_000] + b"\xff" * 50_000 + data[150_000:])
        with pytest.raises(VolumeError, match="cannot be decoded"):
            load_volume(path)

    def test_other_formats_must_be_unpacked(self, tmp_path):
        Volume(body(), np.eye(4)).save(tmp_path / "a.nii")
        with pytest.raises(VolumeError, match="Unpack"):
            load_volume(zipped(tmp_path / "a.zip", [tmp_path / "a.nii"]))


def test_a_dicomdir_stands_for_the_files_that_it_lists(tmp_path):
    disc, study = FileSet(), {"StudyDate": "20200101", "StudyTime": "1200", "StudyID": "1"}
    with warnings.catch_warnings(action="ignore"):
        for path in write_series(tmp_path / "s", **study):
            disc.add(path)
        disc.write(tmp_path / "cd")
    write_series(tmp_path / "cd" / "other", body(12), PatientID="8")
    for folder in (tmp_path / "cd").glob("PT*"):
        folder.rename(folder.with_name(folder.name.lower()))
    np.testing.assert_array_equal(load_volume(tmp_path / "cd" / "DICOMDIR").array.T, body())
    max((tmp_path / "cd").glob("pt*/*/*/*")).unlink()
    with pytest.warns(InputWarning, match="1 of the 6 files"):
        load_volume(tmp_path / "cd" / "DICOMDIR")


class TestOtherUnits:
    @pytest.mark.parametrize(
        "tags",
        [
            {"RescaleType": "MGML"},
            {"RescaleType": "US", "ImageType": ["DERIVED", "SECONDARY", "AXIAL", "IODINE"]},
            {"ImageType": ["DERIVED", "PRIMARY", "PERFUSION", "MTT"]},
        ],
    )
    def test_a_map_draws_a_warning_and_yields_to_the_ct(self, tmp_path, tags):
        write_series(tmp_path, body(12), **tags)
        with pytest.warns(InputWarning, match="may not be HU"):
            load_volume(tmp_path)
        load_volume(tmp_path, intensity="hu")
        write_series(tmp_path, prefix="ct", SeriesNumber=2)
        with pytest.warns(InputWarning, match=re.escape("reading series 2 (")):
            load_volume(tmp_path)

    def test_what_gdcm_writes_on_any_ct_draws_none(self, tmp_path):
        write_series(tmp_path, RescaleType="US", ImageType=["DERIVED", "SECONDARY"])
        np.testing.assert_array_equal(load_volume(tmp_path).array.T, body())

    @pytest.mark.parametrize(("value", "spacing"), [(-1000, "1 1 1"), (40, "20 20 20")])
    def test_one_value_throughout_draws_a_warning(self, value, spacing):
        with pytest.warns(InputWarning, match="all alike"):
            load_volume(np.full_like(HU, value), spacing=spacing, orientation="SPL")

    def test_a_map_without_a_header_is_told_by_its_values(self):
        flow = np.where(HU > -1000, HU.clip(0) / 3, -1024)
        with pytest.warns(InputWarning, match="perfusion"):
            load_volume(flow, spacing="20 20 20", orientation="SPL")


@pytest.mark.parametrize(
    ("tag", "values", "shift"),
    [
        ("MonoenergeticEnergyEquivalent", (40.0, 70.0), 0),
        ("PatientPosition", ("HFS", "HFP"), 0),
        ("FrameOfReferenceUID", ("1.5", "1.6"), 0),
        ("IrradiationEventUID", ("1.5", "1.6"), 0),
        ("AcquisitionDateTime", ("20200101120000", "20200101120040"), 0),
        ("Modality", ("CT", "CT"), 1),
    ],
)
def test_two_scans_that_are_both_numbered_from_one(tmp_path, tag, values, shift):
    for phase, value in enumerate(values):
        positions = [(0, 0, 2 * index + shift * phase) for index in range(12)]
        write_series(tmp_path, body(12) + 200 * phase, positions, str(phase), **{tag: value})
    with pytest.warns(InputWarning, match="holds 2 series"):
        found = load_volume(tmp_path).array.T
    assert any(np.array_equal(found, body(12) + added) for added in (0, 200))


def test_two_scans_numbered_from_opposite_ends_draw_a_warning(tmp_path):
    write_series(tmp_path, body(12), [(0, 0, 2 * index) for index in range(12)], "up")
    write_series(tmp_path, body(12), [(0, 0, 23 - 2 * index) for index in range(12)], "down")
    with pytest.warns(InputWarning, match="alternate between two scans"):
        load_volume(tmp_path)


def test_an_archive_of_another_kind_is_to_be_unpacked(tmp_path):
    write_series(tmp_path / "study")
    with pytest.raises(VolumeError, match="unpack it first"):
        load_volume(shutil.make_archive(tmp_path / "export", "gztar", tmp_path / "study"))
