import gzip
import threading
import tracemalloc
import warnings

import datasets
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctvlp.errors import InputWarning, OutputError, VolumeError
from ctvlp.volumes import ScanFile, Volume, load_volume
from tests.volumes.builders import lps_affine, noise_volume, processor_of, write_nifti

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")

SCAN = noise_volume()
both_paths = pytest.mark.parametrize("read", [load_volume, processor_of((4, 4, 4))], ids=["load", "stream"])


def assert_is_scan(volume):
    assert volume.array.dtype == np.float32
    np.testing.assert_array_equal(volume.array, SCAN.array)
    np.testing.assert_allclose(volume.affine, SCAN.affine, atol=1e-3)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.img", "a.hdr"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", ">f4", "<f8", ">i4"])
def test_every_encoding_gives_the_same_scan(tmp_path, name, kind, dtype):
    header = kind.header_class(endianness=dtype[0])
    nibabel.save(kind(SCAN.array[..., None].astype(dtype), SCAN.affine, header, dtype=dtype), tmp_path / name)
    assert_is_scan(load_volume(tmp_path / name))


@pytest.mark.parametrize("slices", [1, 2, 5])
def test_reading_ahead_gives_the_same_scan_and_errors_and_leaves_no_thread(tmp_path, monkeypatch, slices):
    path, threads = write_nifti(tmp_path / "a.nii.gz", SCAN), threading.active_count()
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr(
        "ctvlp.volumes.io.stream.BLOCK_BYTES", slices * np.asarray(nibabel.load(path).dataobj)[..., 0].nbytes
    )
    assert_is_scan(load_volume(path))
    packed = path.read_bytes()
    for damaged in (
        packed[: len(packed) * 2 // 3],
        gzip.compress(gzip.decompress(packed)[:-2]),
        packed[:-8] + bytes(8),
    ):
        path.write_bytes(damaged)
        with pytest.raises(VolumeError, match=r"cut short|corrupt"):
            load_volume(path)
    assert threading.active_count() == threads


def test_content_decides_whether_it_is_compressed(tmp_path):
    plain = write_nifti(tmp_path / "a.nii", SCAN).read_bytes()
    (tmp_path / "plain.nii.gz").write_bytes(plain)
    (tmp_path / "PACKED.NII").write_bytes(gzip.compress(plain[:999]) + gzip.compress(plain[999:]))
    assert_is_scan(load_volume(tmp_path / "plain.nii.gz"))
    assert_is_scan(load_volume(tmp_path / "PACKED.NII"))


@pytest.mark.parametrize("opened", [str, nibabel.load])
def test_rescaling_is_applied_once_and_declared_values_replace_it(tmp_path, opened):
    raw = Volume((SCAN.array + 1100) * 2, SCAN.affine)
    right = write_nifti(tmp_path / "right.nii", raw, scl_slope=0.5, scl_inter=-1100)
    wrong = write_nifti(tmp_path / "wrong.nii", raw, scl_slope=3, scl_inter=7)
    assert_is_scan(load_volume(opened(right)))
    assert_is_scan(load_volume(opened(right), intercept=-1100))
    assert_is_scan(load_volume(opened(wrong), slope="0.5", intercept="-1100"))


@pytest.mark.parametrize("slope", [0, np.nan])
def test_no_slope_means_no_rescaling(tmp_path, slope):
    assert_is_scan(load_volume(write_nifti(tmp_path / "a.nii", SCAN, scl_slope=slope, scl_inter=-1024)))


@pytest.mark.parametrize("opened", [str, nibabel.load])
@pytest.mark.parametrize(("code", "mm"), [(1, 1000), (3 + 8, 0.001), (0, 1)])
def test_units_become_mm(tmp_path, opened, code, mm):
    stored = Volume(SCAN.array, np.diag([1 / mm, 1 / mm, 1 / mm, 1]) @ SCAN.affine)
    assert_is_scan(load_volume(opened(write_nifti(tmp_path / "a.nii", stored, xyzt_units=code))))


def test_sform_wins_a_conflict_with_a_warning(tmp_path):
    path = write_nifti(tmp_path / "a.nii", SCAN, quatern_d=0)
    with pytest.warns(InputWarning, match=r"sform \(LPS.*qform \(RAS"):
        assert_is_scan(load_volume(path))


def test_qform_stands_in_for_an_absent_or_broken_sform(tmp_path):
    assert_is_scan(load_volume(write_nifti(tmp_path / "a.nii", SCAN, sform_code=0, srow_x=[9, 0, 0, 0])))
    with pytest.warns(InputWarning, match="sform is invalid"):
        assert_is_scan(load_volume(write_nifti(tmp_path / "b.nii", SCAN, srow_x=0)))


def test_an_unknown_orientation_is_not_guessed(tmp_path):
    path = write_nifti(tmp_path / "a.nii", SCAN, sform_code=0, qform_code=0)
    for scan in (path, nibabel.load(path)):
        with pytest.raises(VolumeError, match="no valid orientation"):
            load_volume(scan)
    volume = load_volume(path, orientation="RPI")
    assert (volume.orientation, volume.spacing) == ("RPI", SCAN.spacing)


def test_declared_geometry_replaces_the_headers(tmp_path):
    path = write_nifti(tmp_path / "a.nii", Volume(SCAN.array, lps_affine((1, 1, 250))))
    with pytest.warns(InputWarning, match="250 mm is not plausible"):
        load_volume(path)
    volume = load_volume(ScanFile(path, spacing="[0.7, 0.8, 2.5]"))
    assert (volume.orientation, volume.spacing) == ("LPS", (0.7, 0.8, 2.5))
    assert load_volume(ScanFile(path, spacing="1 2 3"), orientation="sar").affine[2, 0] == 1


@pytest.mark.parametrize(
    "option",
    [
        {"spacing": "1 2"},
        {"spacing": "1 1 0"},
        {"spacing": (1, 1, np.nan)},
        {"spacing": 1.5},
        {"orientation": "LRS"},
        {"orientation": "xyz"},
        {"slope": 0},
        {"intercept": "low"},
        {"intensity": "400:-1000"},
        {"intensity": "lung"},
    ],
)
def test_a_bad_declaration_is_named(option):
    with pytest.raises(VolumeError, match=f"a.nii: {next(iter(option))} "):
        ScanFile("a.nii", **option)


def test_blank_cells_declare_nothing():
    assert ScanFile("a.nii", "", np.nan, " ", "", None, "") == ScanFile("a.nii")


def test_nan_is_air():
    array = SCAN.array.astype(np.float32)
    array[:, :, 0], array[3, 3, 3] = np.nan, np.inf
    with pytest.warns(InputWarning, match="121 voxels"):
        volume = load_volume(Volume(array, SCAN.affine))
    np.testing.assert_array_equal(volume.array, np.where(np.isfinite(array), array, -1000))
    assert np.isnan(array[0, 0, 0])
    with pytest.raises(VolumeError, match="nothing but NaN"):
        load_volume(Volume(array * np.nan, SCAN.affine))


def test_scans_in_memory(tmp_path):
    SCAN.save(path := tmp_path / "a.nii.gz")
    rows = [{"path": str(path), "bytes": None}, {"path": None, "bytes": path.read_bytes()}]
    decoded = datasets.Dataset.from_dict({"volume": rows}).cast_column("volume", datasets.Nifti())["volume"]
    for scan in (*decoded, nibabel.Nifti1Image(SCAN.array, SCAN.affine), nibabel.MGHImage(SCAN.array, SCAN.affine)):
        assert_is_scan(load_volume(scan))
    assert load_volume(SCAN.array, spacing=(1, 2, 3), orientation="IPL").orientation == "IPL"
    with pytest.raises(VolumeError, match="no valid spacing or orientation"):
        load_volume(SCAN.array)
    with pytest.raises(VolumeError, match="NoneType is not a scan"):
        load_volume(None)


@both_paths
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: gzip.compress(data[:-1]), "cut short"),
        (lambda data: gzip.compress(data)[:-300], "cut short"),
        (lambda data: gzip.compress(data)[:-4], "cut short"),
        (lambda data: (packed := gzip.compress(data))[:-8] + bytes(4) + packed[-4:], "corrupt"),
        (lambda data: gzip.compress(data)[:10] + b"\xff" * 999, "corrupt"),
        (lambda data: b"<html>Sign in</html>", "not a NIfTI"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ],
)
def test_damaged_files_are_named(tmp_path, read, damage, message):
    path = write_nifti(tmp_path / "a.nii", noise_volume((64, 64, 20)))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(VolumeError, match=f"a.nii: .*{message}"):
        read(path)


def test_the_checksum_is_verified_even_if_the_crop_ends_early(tmp_path):
    noise_volume((64, 64, 80)).save(path := tmp_path / "a.nii.gz")
    path.write_bytes((data := path.read_bytes())[:-8] + bytes(4) + data[-4:])
    with pytest.raises(VolumeError, match="corrupt"):
        processor_of((2, 2, 2), (1, 1, 1))(path)


@both_paths
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": [2, 12, 10, 1, 1, 1, 1, 1]}, "2D"),
        ({"dim": [3, 12, 10, 1, 1, 1, 1, 1]}, "2D"),
        ({"dim": [4, 12, 10, 4, 2, 1, 1, 1]}, "4D"),
        ({"dim": [3, 12, 0, 8, 1, 1, 1, 1]}, "no voxels"),
        ({"dim": [3, 2048, 2048, 2000, 1, 1, 1, 1]}, "over the limit"),
        ({"dim": [3, 1024, 1024, 2000, 1, 1, 1, 1]}, "cut short"),
        ({"dim": [3, 4, 4, 4, 1, 1, 1, 1], "datatype": 128}, "not plain numbers"),
        ({"datatype": 77}, "damaged"),
    ],
)
def test_headers_that_are_no_scan(tmp_path, read, fields, message):
    with pytest.raises(VolumeError, match=message):
        read(write_nifti(tmp_path / "a.nii", SCAN, **fields))


@both_paths
def test_a_missing_file(tmp_path, read):
    with pytest.raises(VolumeError, match=r"gone\.nii\.gz: does not exist"):
        read(tmp_path / "gone.nii.gz")


def test_a_file_that_holds_more_than_its_header_says(tmp_path):
    path = write_nifti(tmp_path / "a.nii", noise_volume((32, 32, 8)), dim=[3, 32, 32, 4, 1, 1, 1, 1])
    with pytest.warns(InputWarning, match="8192 bytes more"):
        load_volume(path)


@both_paths
def test_a_false_claim_is_not_allocated(tmp_path, read):
    path = write_nifti(tmp_path / "a.nii", noise_volume((1024, 1024, 3)), dim=[3, 1024, 1024, 2000, 1, 1, 1, 1])
    path.write_bytes(gzip.compress(path.read_bytes(), 0))
    tracemalloc.start()
    try:
        with pytest.raises(VolumeError, match="cut short"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


@given(st.dictionaries(st.integers(0, 351), st.sampled_from([0, 1, 127, 128, 255]), min_size=5, max_size=40))
def test_a_scrambled_header_is_read_or_refused(tmp_path_factory, changes):
    path = write_nifti(tmp_path_factory.mktemp("scrambled") / "a.nii", SCAN)
    path.write_bytes(bytes(changes.get(index, byte) for index, byte in enumerate(path.read_bytes())))
    with warnings.catch_warnings(action="ignore"):
        try:
            assert np.isfinite(processor_of((3, 4, 5), (2, 1, 1))(path).pixel_values).all()
        except VolumeError as error:
            assert str(path) in str(error)


def test_saving_keeps_a_shear_and_overwrites_nothing(tmp_path):
    affine = SCAN.affine.copy()
    affine[1, 2] = 0.75
    Volume(SCAN.array, affine).save(path := tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(load_volume(path).affine, affine)
    with pytest.raises(OutputError, match="already exists"):
        SCAN.save(path)


def test_the_real_chest(real_data):
    volume = load_volume(real_data / "scans/chest_thin.nii.gz")
    assert (volume.array.shape, volume.orientation) == ((512, 512, 275), "LPS")
    assert volume.spacing == pytest.approx((0.781, 0.781, 1), abs=1e-3)
    assert volume.array.clip(-1000, 1000, out=volume.array).mean(dtype=float) == pytest.approx(-620.8, abs=0.05)
