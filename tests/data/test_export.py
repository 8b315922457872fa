import shutil

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from ctvlp.data import VolumeCache, export_int8, load_studies, scan_of
from ctvlp.errors import OutputError
from ctvlp.volumes import load_volume
from tests.data.builders import column, hounsfield, processor, save, scan, table

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")


@pytest.fixture
def data(tmp_path):
    save(tmp_path / "in/a/ct.nii.gz", hounsfield(0) + 1024, spacing=(-0.8, -0.9, 2))
    scan(tmp_path / "in/b/ct.nii.gz", 1)
    rows = ["a/ct.nii.gz", "- Clear.", "007", "train", -1024, 1], ["b/ct.nii.gz", "Mass.", "8", "test", "", ""]
    return load_studies(table(tmp_path / "in/m.csv", "volume,report,patient,split,intercept,Mass", *rows))


@pytest.fixture
def cache(tmp_path):
    return VolumeCache(processor(), tmp_path / "cache")


def contents(folder):
    return sorted(path.read_bytes() for path in (folder / "volumes").iterdir())


@pytest.mark.parametrize("window", [(-1000, 1000), (-160, 240)])
def test_an_export_reads_back_as_hu_in_its_true_place(tmp_path, data, window):
    grid = processor(window=window)
    exported = load_studies(export_int8(data, VolumeCache(grid, tmp_path / "cache"), tmp_path / "out").manifest)
    for name in ("report", "patient", "study", "split", "Mass"):
        assert column(exported, name) == column(data, name)
    half_step = (window[1] - window[0]) / 510 + 1e-3
    for split in data:
        expected, row = grid.resample(scan_of(data[split][0])), exported[split][0]
        image = nib.load(row["volume"])
        assert image.get_data_dtype() == np.int8
        assert np.allclose(image.affine, expected.affine) and np.allclose(image.get_qform(), expected.affine, atol=1e-4)
        by_itk = sitk.GetArrayFromImage(sitk.ReadImage(row["volume"]))
        for values in (image.get_fdata().T, load_volume(scan_of(row)).array.T, by_itk):
            assert np.abs(values - expected.voxels.numpy()).max() <= half_step


def test_the_same_input_gives_the_same_bytes(tmp_path, data, cache):
    export_int8(data, cache, tmp_path / "one", workers=1)
    copied = load_studies(shutil.copytree(tmp_path / "in", tmp_path / "copy") / "m.csv")
    export_int8(copied, cache, tmp_path / "two", workers=2)
    assert len(set(contents(tmp_path / "one"))) == 2 and contents(tmp_path / "one") == contents(tmp_path / "two")
    assert all(file[3:8] == bytes(5) for file in contents(tmp_path / "one"))  # gzip's flags and time


def test_an_export_goes_past_a_bad_scan_and_continues_later(tmp_path, data, cache):
    hidden = (tmp_path / "in/b/ct.nii.gz").rename(tmp_path / "hidden")
    report = export_int8(data, cache, tmp_path / "out", workers=1)
    assert [failure.row for failure in report.failures] == [1] and list(load_studies(report.manifest)) == ["train"]
    hidden.rename(tmp_path / "in/b/ct.nii.gz")
    report = export_int8(data, cache, tmp_path / "out", workers=1)
    assert (report.written, report.reused, list(load_studies(report.manifest))) == (1, 1, ["train", "test"])
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["manifest.csv", "manifest.json", "volumes"]


def test_nothing_is_overwritten_unasked(tmp_path, data, cache):
    out = tmp_path / "out"
    export_int8(data, cache, out, workers=1)
    before = contents(out)
    for rows, other, folder in [
        (data, cache, tmp_path / "mine"),
        (data["test"], cache, out),
        (data, VolumeCache(processor(6)), out),
    ]:
        table(tmp_path / "mine/manifest.csv", "volume", ["a"])
        with pytest.raises(OutputError, match=r"manifest\.csv: already exists"):
            export_int8(rows, other, folder)
    scan(tmp_path / "in/b/ct.nii.gz", 2)
    assert "other content" in export_int8(data, cache, out, workers=1).failures[0].message and contents(out) == before
    assert export_int8(data, cache, out, workers=1, overwrite=True).written == 1 and contents(out) != before
