"""The script that builds the LIDC cohort, on a few made-up nodules in the source's layout."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import ctvlp
from scripts import build_lidc

RESERVE = "LIDC-IDRI-9295"  # its hash is 14, modulo 100
NAMES = ["Calcification", "Texture", "Spiculation", "Malignancy", "Lobulation", "Margin", "Sphericity"]
NODULES = [
    ("LIDC-IDRI-0001", 1, 23.36, 6, 5, 5, 5, 3, 4, 3),
    ("LIDC-IDRI-0004", 1, 4.6, 3, 4, 2, 1, 2, 5, 4),
    (RESERVE, 1, 9.0, 6, 5, 1, 2, 1, 5, 5),
    ("LIDC-IDRI-0004", 2, 6.0, 6, 3, 3, 3, 1, 2, 1),
]

# Python reports every file that it opens to an audit hook, which cannot be removed, so this has its own process.
WATCHED = """
import json, runpy, sys
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
print(json.dumps(opened))
"""


@pytest.fixture
def source(tmp_path):
    for folder in build_lidc.FOLDERS.values():
        (tmp_path / "source" / folder).mkdir(parents=True)
        for patient, number, *_ in NODULES:
            (tmp_path / "source" / folder / f"{patient}_R_{number}.nii.gz").write_text(f"{folder} {patient} {number}")
    columns = ["patient_id", "nodule_id", "diameter_mm", *(f"{name}_value" for name in NAMES)]
    pd.DataFrame(NODULES, columns=columns).to_excel(tmp_path / "source" / build_lidc.RATINGS, index=False)
    return tmp_path / "source"


def test_the_reserve_is_never_opened(source, tmp_path):
    command = [sys.executable, "-c", WATCHED, build_lidc.__file__, source, "--out", tmp_path / "lidc"]
    opened = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
    scans = {Path(path) for path in opened if path.startswith(str(source)) and path.endswith(".nii.gz")}
    reserved = set(source.rglob(f"{RESERVE}*"))
    assert len(reserved) == 2
    assert scans == set(source.rglob("*.nii.gz")) - reserved
    assert not any(RESERVE in f"{path}{path.read_text()}" for path in (tmp_path / "lidc").rglob("*.*"))


def test_labels_splits_and_reports_follow_the_ratings(source, tmp_path):
    out = tmp_path / "lidc"
    build_lidc.build(source, out)
    manifest, concepts = (pd.read_csv(out / name).fillna(-1) for name in ("manifest.csv", "concepts.csv"))
    assert manifest.split.tolist() == ["test", "train", "train"]
    assert manifest.diameter_mm.tolist() == [23.4, 4.6, 6.0]
    assert manifest.iloc[:, 6:].to_numpy().tolist() == [[0, 0, 1, 1], [1, 0, 0, 0], [0, 1, 1, -1]]
    assert concepts.iloc[:, 4:].to_numpy().tolist() == [[1, 0, 0, 0, 0, 1], [0, 0, 1, 1, 1, 1], [0, 1, 0, 0, -1, 0]]
    assert (out / manifest.segmentation[2]).read_text() == "data/VOIs/nodule_mask LIDC-IDRI-0004 2"
    names = ["Calcification", "Ground-glass opacity", "Spiculation"]
    for _, row in manifest.iterrows():
        assert [found.present for found in ctvlp.parse_report(row.report, names).findings.values()] == list(row[names])


def test_a_nodule_without_its_crop_is_named_and_changes_no_other_report(source, tmp_path, capsys):
    whole = build_lidc.build(source, tmp_path / "whole")
    (source / "data/VOIs/image/LIDC-IDRI-0001_R_1.nii.gz").unlink()
    assert build_lidc.build(source, tmp_path / "part").equals(whole[1:])
    assert "LIDC-IDRI-0001_R_1" in capsys.readouterr().err


def test_refusals(source, tmp_path):
    with pytest.raises(ctvlp.InputError, match="Give a checkout"):
        build_lidc.build(tmp_path, tmp_path / "lidc")
    with pytest.raises(ctvlp.InputError, match="already exists"):
        build_lidc.build(source, source)


def test_the_splits_are_those_of_the_measured_cohort(real_data):
    measured = pd.read_csv(real_data / "lidc" / "manifest.csv")
    assert measured.patient.map(build_lidc.split_of).tolist() == measured.split.tolist()
