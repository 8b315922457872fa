import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from ctvlp.data.dataset.studies import load_studies
from ctvlp.data.manifest.findings import finding_names
from ctvlp.demo.cohort import write_cohort
from ctvlp.demo.findings import FINDINGS, LESION_IDS
from ctvlp.errors import InputError, OutputError


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"), 20)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*.nii.gz")}


def test_patients_are_split_70_10_20(manifest):
    table = pd.read_csv(manifest)
    assert table.split.value_counts().to_dict() == {"train": 14, "validation": 2, "test": 4}
    assert table.patient.is_unique
    assert table.study.is_unique
    assert set(table.source) == {"phantom"}


def test_each_row_describes_its_own_files(manifest):
    for row in pd.read_csv(manifest).to_dict("records"):
        assert row["volume"].startswith("phantoms/")
        scan, organs, lesions = (nib.load(manifest.parent / row[c]) for c in ("volume", "organ_mask", "segmentation"))
        assert scan.shape == organs.shape == lesions.shape
        assert np.array_equal(scan.affine, organs.affine)
        assert np.array_equal(scan.affine, lesions.affine)
        assert np.median(scan.get_fdata()[organs.get_fdata() == 51]) > 50
        assert set(np.unique(lesions.dataobj)) - {0} == {number for name, number in LESION_IDS.items() if row[name]}
        assert all((row[f"{name} grade"] != "none") == row[name] for name in FINDINGS)


def test_it_loads_as_studies_with_only_the_findings_as_findings(manifest):
    studies = load_studies(manifest)
    assert studies.num_rows == {"train": 14, "validation": 2, "test": 4}
    assert finding_names(studies["train"]) == list(FINDINGS)
    names = json.loads(studies["train"][0]["segmentation_labels"])
    assert {name: int(number) for number, name in names.items()} == LESION_IDS


def test_the_seed_alone_decides_a_patient(manifest, tmp_path):
    same, other = (contents(write_cohort(tmp_path / str(seed), 3, seed=seed).parent) for seed in (0, 1))
    assert len(same) == 9
    assert same.items() <= contents(manifest.parent).items()
    assert not set(other.values()) & set(same.values())
    assert pd.read_csv(tmp_path / "0/manifest.csv").equals(pd.read_csv(manifest).head(3))


def test_progress_counts_the_patients(tmp_path):
    calls = []
    write_cohort(tmp_path, 2, progress=lambda *call: calls.append(call))
    assert calls == [(1, 2), (2, 2)]


def test_an_interrupted_run_leaves_nothing(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_cohort(tmp_path, 2, progress=interrupt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["manifest.csv", "manifest.json", "phantoms"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(OutputError, match="already exists"):
        write_cohort(tmp_path, 1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(("count", "seed", "message"), [(0, 0, "at least one"), (1, -1, "negative")])
def test_impossible_requests_are_refused(tmp_path, count, seed, message):
    with pytest.raises(InputError, match=message):
        write_cohort(tmp_path, count, seed=seed)
