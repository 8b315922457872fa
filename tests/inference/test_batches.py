"""`classify`, `report` and `segment` on folders and manifests, into tables and DICOM."""

import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import torch

import ctvlp
from ctvlp.data.tables.io import read_table
from ctvlp.inference.journal import Journal
from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.volumes import load_mask
from tests import tiny
from tests.inference.builders import dicom, nifti
from tests.volumes.dicom_builders import body, write_series

pytestmark = pytest.mark.filterwarnings("always::ctvlp.InputWarning")
ALONE = ("--workers", 1, "--batch-size", 1)
RUNS = {
    "t3d": ("classify", "out.csv"),
    "classifier": ("classify", "out.csv"),
    "reporter": ("report", "out.csv", "--max-new-tokens", 3),
    "segmenter": ("segment", "masks"),
}


@pytest.fixture
def scans(tmp_path):
    return [nifti(tmp_path / "in" / f"{name}.nii", seed) for seed, name in enumerate("abcd")]


@pytest.fixture
def passes(monkeypatch):
    """The size of each batch that the model is given. It is interrupted once there are `limit`."""

    class Passes(list):
        limit = None

    sizes, run = Passes(), ScanPipeline.run_batch

    def counted(self, batch, **options):
        if len(sizes) == sizes.limit:
            raise KeyboardInterrupt
        sizes.append(len(batch))
        return run(self, batch, **options)

    monkeypatch.setattr(ScanPipeline, "run_batch", counted)
    return sizes


def interrupted(cli, passes, *args):
    passes.limit = 2
    assert cli(*args).code == 130
    passes.limit = None
    passes.clear()


def test_a_mixed_folder_gives_each_scan_its_own_scores_or_its_error(cli, models, tmp_path):
    root, out = tmp_path / "in", tmp_path / "scores.csv"
    good = [nifti(root / "a.nii.gz", 0), dicom(root / "export/p1/ct", 1), dicom(root / "export/p2/ct", 2)]
    good += [nifti(root / "more/a.nii", 3), Path(shutil.make_archive(root / "z", "zip", dicom(tmp_path / "z", 4)))]
    for junk in ("notes.txt", "Thumbs.db", "._a.nii.gz", "shots/1.png", "shots/2.png"):
        (root / junk).parent.mkdir(exist_ok=True)
        (root / junk).write_text("junk")
    (root / "cut.nii.gz").write_bytes(good[0].read_bytes()[:300])
    (root / "cut.zip").write_bytes(good[-1].read_bytes()[:300])
    (root / "gone.nii").symlink_to("nowhere")
    for file in dicom(root / "torn", 5).iterdir():
        file.write_bytes(file.read_bytes()[:-50])
    labels = ("--label", "Emphysema", "--label", "=cmd(), x")
    ran = cli("classify", models / "t3d", root, "--out", out, "--workers", 2, *labels)
    assert (ran.code, ran.stdout) == (2, ""), ran.stderr
    assert out.read_text().startswith('volume,patient,accession,date,series,Emphysema,"\'=cmd(), x",notes,error\n')
    table = read_table(out).set_index("volume")
    bad = table[table["error"] != ""]
    assert [Path(name).name for name in bad.index] == ["cut.nii.gz", "cut.zip", "gone.nii", "torn"]
    assert all(name in error for name, error in bad["error"].items()) and set(bad["Emphysema"]) == {""}
    assert len(table) == len(good) + len(bad) and table["Emphysema"].nunique() == len(good) + 1
    for one in cli("classify", models / "t3d", *good, "--json", *labels).json:
        for entry in one["scores"]:
            assert float(table.loc[one["volume"], entry["label"]]) == pytest.approx(entry["score"], abs=1e-5)


def test_a_dicom_study_is_one_scan(cli, models, tmp_path):
    folder = dicom(tmp_path / "study/thin", 0).parent
    write_series(
        folder / "thick", body(4), PatientID="p0", StudyInstanceUID="1.2.1", StudyDate="20200101", SeriesNumber=2
    )
    for more in ((), ("--out", tmp_path / "scores.csv")):
        ran = cli("classify", models / "t3d", folder, "--json", *more)
        assert [one["volume"] for one in ran.json] == [str(folder)] and "2 series" in str(ran.json[0]["notes"])
    dicom(folder / "later", 1, PatientID="p0")
    assert len(cli("classify", models / "t3d", folder, "--json").json) == 2
    assert len(cli("classify", models / "t3d", folder, "--json", "--out", tmp_path / "both.csv").json) == 2


def test_studies_that_share_a_folder_are_told_apart(cli, models, tmp_path):
    for seed in (0, 1):
        dicom(tmp_path / "in", seed, prefix=str(seed))
    first, second = cli("classify", models / "classifier", tmp_path / "in", "--json", "--out", tmp_path / "s.csv").json
    assert first["series"] != second["series"] and not first["error"] + second["error"]


def test_a_manifest_keeps_its_order_and_its_reading_options(cli, models, scans, tmp_path):
    rows = {"volume": ["in/b.nii", "in/a.nii", "in/none.nii", "in/a.nii"], "intercept": ["", "", "", -200]}
    pd.DataFrame(rows | {"patient": "1", "split": ["train", "test"] * 2}).to_csv(tmp_path / "m.csv", index=False)
    command = "classify", models / "t3d", "--data", tmp_path / "m.csv", "--label", "Emphysema", "--burden", "--json"
    lines = cli(*command, "--out", tmp_path / "scores.csv", *ALONE).json
    assert [line["volume"] for line in lines] == [str(tmp_path / name) for name in rows["volume"]]
    assert [bool(line["error"]) for line in lines] == [False, False, True, False]
    assert lines[1]["Emphysema"] != lines[3]["Emphysema"] and 0 < lines[0]["Emphysema burden"] < 1
    assert "is or holds the input" in cli(*command, "--out", tmp_path / "m.csv", "--overwrite").stderr


@pytest.mark.parametrize("kind", RUNS)
def test_an_interrupted_run_resumes_to_the_same_table(cli, models, scans, passes, tmp_path, kind):
    name, out, *more = RUNS[kind]
    command = name, models / kind, tmp_path / "in", "--out", tmp_path / out, "--json", *ALONE, *more
    interrupted(cli, passes, *command)
    assert not list(tmp_path.rglob("*.csv"))
    resumed = cli(*command)
    assert (resumed.code, passes) == (0, [1, 1]), resumed.stderr
    assert not list(tmp_path.rglob(".partial*"))
    assert "already exists" in cli(*command).stderr
    assert cli(*command, "--overwrite").json == resumed.json and len(passes) == 6


@pytest.mark.parametrize("change", ["weights", "processor", "label", "prompts", "reading", "dtype", "file"])
def test_a_row_is_reused_only_if_nothing_behind_it_has_changed(cli, models, scans, passes, tmp_path, change):
    model = shutil.copytree(models / "t3d", tmp_path / "model")
    command = "classify", model, tmp_path / "in", "--out", tmp_path / "scores.csv", *ALONE
    interrupted(cli, passes, *command)
    if change == "weights":
        other = tiny.model()
        torch.nn.init.normal_(next(other.parameters()))
        other.save_pretrained(model)
    elif change == "processor":
        tiny.processor(prompts=["{}", "no {}"]).save_pretrained(model)
    elif change == "file":
        before = scans[0].stat()
        scans[0].write_bytes(scans[3].read_bytes())
        os.utime(scans[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    more = {
        "label": ("--label", "Nodule"),
        "prompts": ("--prompts", "{}", "no {}"),
        "reading": ("--intercept", -100),
        "dtype": ("--dtype", "bf16"),
    }
    ran = cli(*command, *more.get(change, ()))
    assert (ran.code, len(passes)) == (0, 3 if change == "file" else 4), ran.stderr


def test_after_a_failure_only_the_mended_scan_is_read(cli, models, scans, passes, tmp_path):
    scans[1].write_text("broken")
    command = "classify", models / "t3d", tmp_path / "in", "--out", tmp_path / "scores.csv", "--workers", 1
    assert cli(*command).code == 2
    nifti(scans[1], 9)
    assert (cli(*command, "--overwrite").code, passes) == (0, [3, 1])


def test_a_line_that_a_kill_cut_short_costs_only_itself(tmp_path):
    journal = Journal(tmp_path, "model")
    for key, value in {"a": torch.tensor([0.1, 1 / 3]), "tuple": (1, 2), "b": "text"}.items():
        journal.add(key, value)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-4])
    ((key, value),) = Journal(tmp_path, "model").found.items()
    assert key == "a" and value.equal(torch.tensor([0.1, 1 / 3])) and not Journal(tmp_path, "other").found


def test_masks_of_one_name_stay_apart_and_are_never_taken_for_scans(cli, models, passes, tmp_path):
    scans = [nifti(tmp_path / "in" / name / "ct.nii.gz", seed) for seed, name in enumerate("abc")]
    command = "segment", models / "segmenter", tmp_path / "in", "--out", tmp_path / "in/masks", "--json", *ALONE
    interrupted(cli, passes, *command)
    next((tmp_path / "in/masks").glob("*.gz")).unlink()
    lines = cli(*command).json
    assert len({line["file"] for line in lines}) == 3 and len(passes) == 2
    alone = cli("segment", models / "segmenter", scans[1], "--out", tmp_path / "b.nii", "--json").json
    assert np.array_equal(nibabel.load(lines[1]["file"]).dataobj, nibabel.load(tmp_path / "b.nii").dataobj)
    assert all(lines[1][f"{name} (mL)"] == volume for name, volume in alone["volumes_ml"].items())
    assert "is or holds" in cli(*command[:4], tmp_path / "in", "--overwrite").stderr


def test_an_unfinished_run_s_masks_are_not_taken_for_segs(cli, models, tmp_path):
    dicom(tmp_path / "in/a", 0), dicom(tmp_path / "in/air", None)
    command = "segment", models / "segmenter", tmp_path / "in", "--out", tmp_path / "out", "--json", *ALONE
    assert cli(*command).json[0]["file"].endswith("a_mask.nii.gz")
    assert pydicom.dcmread(cli(*command, "--dicom", "--overwrite").json[0]["file"]).Modality == "SEG"


@pytest.mark.parametrize("kind", ["t3d", "reporter", "segmenter"])
def test_results_are_written_as_dicom_of_their_own_study(cli, models, scans, tmp_path, kind):
    name, _, *more = RUNS[kind]
    series = [dicom(tmp_path / "export" / f"p{seed}", seed) for seed in (0, 1)]
    one = cli(name, models / kind, series[0], "--out", tmp_path / "one.dcm", *more)
    assert one.code == 0, one.stderr
    many = cli(name, models / kind, tmp_path / "export", scans[0], "--dicom", "--out", tmp_path / "o", "--json", *more)
    assert many.code == 2 and "needs the DICOM scan" in many.json[2]["error"]
    files = [tmp_path / "one.dcm", *(Path(line["file"]) for line in many.json[:2])]
    for file, study in zip(files, ["1.2.1", "1.2.1", "1.2.2"], strict=True):
        saved = pydicom.dcmread(file)
        assert (saved.StudyInstanceUID, saved.Modality) == (study, "SEG" if name == "segment" else "SR")
        assert saved.ManufacturerModelName == kind and str(models.parent).encode() not in file.read_bytes()
    saved = list(pydicom.dcmread(files[2]).iterall())
    if name == "segment":
        cli(name, models / kind, series[1], "--out", tmp_path / "mask.nii")
        expected = nibabel.load(tmp_path / "mask.nii").dataobj
        assert np.any(expected)
        assert np.array_equal(load_mask(files[2], like=ctvlp.load_volume(series[1])).array, expected)
    elif name == "report":
        draft = many.json[1]["generated_text"].split()
        assert any(item.keyword == "TextValue" and item.value.split() == draft for item in saved)
    else:
        scores = sorted(value for value in many.json[1].values() if isinstance(value, float))
        written = sorted(float(item.value) for item in saved if item.keyword == "NumericValue")
        assert written == pytest.approx(scores, abs=1e-6)


@pytest.mark.parametrize("name", ["classify", "segment"])
def test_dicom_for_a_nifti_is_refused_before_the_model_is_read(cli, scans, tmp_path, name):
    (tmp_path / "config.json").touch()
    for arguments in ((scans[0], "--out", tmp_path / "a.dcm"), (tmp_path / "in", "--dicom", "--out", tmp_path / "o")):
        ran = cli(name, tmp_path, *arguments)
        assert ran.code == 2 and "needs the DICOM scan" in ran.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--label", "error"), "two columns"),
        (("--label", " "), "Name one or more"),
        (("--device", "cuda:99"), "no device"),
        (("--dtype", "int8"), "bfloat16"),
        (("--spacing", "wide"), "not understood"),
        (("--dicom",), "must be a folder"),
    ],
)
def test_a_bad_option_writes_nothing(cli, models, scans, tmp_path, arguments, message):
    ran = cli("classify", models / "t3d", scans[0], "--out", tmp_path / "s.csv", *arguments)
    assert ran.code == 2 and message in ran.stderr and [path.name for path in tmp_path.iterdir()] == ["in"]
