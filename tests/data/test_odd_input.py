"""`import`, `label` and `check` end in a result or a message, whatever is on the disk."""

import os

import pandas as pd
import pytest

from ctvlp.data import load_studies, read_manifest, write_manifest
from ctvlp.data.importers import LAYOUTS, import_dataset
from ctvlp.errors import ManifestError
from tests.data.builders import column, scan, table

LATIN_1 = os.fsdecode(b"m\xfcller")


def litter(root):
    root.mkdir(exist_ok=True)
    (root / f"{LATIN_1}.nii.gz").touch()
    (root / LATIN_1).mkdir()
    for name, target in {"loop": "loop", "loop.nii": "loop.nii", "dead.txt": "gone", "up": "."}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe.dcm")


def test_what_cannot_be_followed_or_named_is_left_out_and_listed(cli, tmp_path):
    litter(tmp_path)
    good = [scan(tmp_path / name) for name in ("a.nii", " b.nii", "=c.nii", "~/d.nii", 'e,"\n.nii')]
    scan(tmp_path / "back\\slash.nii")
    ran = cli("import", "folder", tmp_path, "--out", tmp_path / "m.csv", "--json")
    assert sorted(read_manifest(tmp_path / "m.csv")["volume"]) == sorted(map(str, good))
    assert sorted(ran.json["left_out"].values()) == [
        ["back\\slash.nii"],
        ["dead.txt", "loop", "loop.nii"],
        ["m\\udcfcller", "m\\udcfcller.nii.gz"],
        ["pipe.dcm"],
        ["up"],
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_names_what_it_could_not_use(cli, tmp_path, layout):
    litter(tmp_path / "data")
    for root, told in [
        ("", "not UTF-8"),
        ("loop", "not a folder"),
        (LATIN_1, "not UTF-8"),
        ("x" * 300, "not a folder"),
    ]:
        with pytest.raises(ManifestError, match=told):
            import_dataset(layout, tmp_path / "data" / root, tmp_path / "m.csv")


def test_a_folder_named_like_an_empty_cell_survives(tmp_path):
    write_manifest(pd.DataFrame({"volume": [str(tmp_path / "NA")], "patient": "1"}), tmp_path / "m.csv")
    assert column(load_studies(tmp_path / "m.csv"), "volume") == [str(tmp_path / "NA")]


def test_a_report_finds_its_scan_however_its_id_was_saved(tmp_path):
    for name in ("12", "13", "e\u0301"):
        scan(tmp_path / f"{name}.nii")
    table(tmp_path / "r.csv", "id,report", ["12.0", "A."], ["1.3E+01", "B."], ["É", "C."])
    assert import_dataset("folder", tmp_path).frame["report"].tolist() == ["A.", "B.", "C."]
    table(tmp_path / "r.csv", "id,report,Report", ["12", "A.", "B."])
    with pytest.raises(ManifestError, match="two columns for one name"):
        import_dataset("folder", tmp_path)


def test_a_dataset_s_tables_join_however_their_ids_were_saved(tmp_path):
    scan(tmp_path / "PE1.nii.gz"), scan(tmp_path / "PE2.nii.gz")
    table(tmp_path / "study_mapping.csv", "impression_id,image_id,person_id", [1, "pe1", "7.0"], [2, "PE2", 7])
    table(tmp_path / "splits.csv", "impression_id,split", ["1.0", "test"], ["2.0", "train"])
    table(tmp_path / "impressions.csv", "impression_id,impressions", [1, "A."], [2, "B."])
    table(tmp_path / "labels.csv", "impression_id,pe_positive", ["1.0", 1])
    imported = import_dataset("inspect", tmp_path)
    assert imported.frame[["report", "patient", "Pulmonary embolism"]].to_numpy().tolist() == [["A.", "7", "1"]]
    assert imported.left_out == {"its patient is in a later split": ["PE2"]}


GOOD = "volume,report\na.nii,Small effusion.\n"
BAD = {
    "deep": {"m.jsonl": "[" * 100_000},
    "half a character": {"m.jsonl": '{"volume": "a", "report": "\\ud800"}'},
    "endless number": {"m.jsonl": '{"volume": ' + "9" * 5000 + "}"},
    "deep sidecar": {"m.csv": GOOD, "m.json": "[" * 100_000},
    "half a character in the sidecar": {"m.csv": GOOD, "m.json": '{"cohort": "\\ud800"}'},
    "odd folder": {f"{LATIN_1}/m.csv": GOOD},
    "no such user": {"~$m.xlsx": "lock"},
    "header alone": {"m.csv": "volume,report\n"},
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_table_exits_2(cli, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    for name, content in BAD[case].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    manifest = next(iter(BAD[case]))
    assert cli("label", manifest, "--out", "out.csv").code == cli("check", manifest).code == 2
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("out", ["loop/m.csv", "a.nii/m.csv", "x" * 300 + ".csv", "folder.csv"])
def test_an_out_that_cannot_be_written_exits_2(cli, tmp_path, out):
    (tmp_path / "loop").symlink_to("loop")
    scan(tmp_path / "a.nii"), scan(tmp_path / "folder.csv/b.nii")
    manifest = table(tmp_path / "in.csv", "volume,report", ["a.nii", "Small effusion."])
    assert cli("label", manifest, "--out", tmp_path / out, "--overwrite").code == 2
    assert cli("import", "folder", tmp_path, "--out", tmp_path / out, "--overwrite").code == 2
    assert not (tmp_path / "folder.json").exists()
