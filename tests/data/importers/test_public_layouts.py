import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ctvlp.data import finding_names, load_studies, scan_of
from ctvlp.data.importers import import_dataset
from ctvlp.errors import InputWarning, ManifestError
from ctvlp.evaluation.cohort import load_cohort
from ctvlp.evaluation.options import Options
from ctvlp.volumes import CTVolumeProcessor, Volume, load_volume
from tests.volumes.dicom_builders import body

pytestmark = pytest.mark.filterwarnings("error::ctvlp.errors.InputWarning")

GREY = ((body(12) + 1000) // 8).astype(np.uint8)


def on_grid_of(array, row):
    size = dict(zip(("depth", "height", "width"), array.shape, strict=True))
    return CTVolumeProcessor(size=size, window=(-2000, 1000)).resample(scan_of(row))


def nifti(path, gap=2):
    Volume(body().T, np.diag([-0.7, -0.7, gap, 1])).save(path)


def table(path, /, sep=",", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False, sep=sep)


def imported(layout, root, **options):
    result = import_dataset(layout, root, root / "out" / "m.csv", overwrite=True, **options)
    return result, load_studies(root / "out" / "m.csv")


def test_rad_chestct(tmp_path):
    for name in ("trn00001", "trn00002", "tst00003"):
        np.savez_compressed(tmp_path / f"{name}.npz", ct=body()[::-1])
    labels = {
        "nodule*left_lung": [0.0, 0.0, 1.0],
        "nodule*right_lung": [0.0, 1.0, 0.0],
        "nodulegr1cm*lung": [0.0, 0.0, 0.0],
        "scattered_nod*lung": [1.0, 1.0, 1.0],
        "stent*heart": [1.0, 0.0, 0.0],
        "calcification*aorta": [0.0, 1.0, 0.0],
    }
    for part, prefix in (("train", "trn"), ("test", "tst")):
        ids = [f"{prefix}0000{number}" for number in (1, 2, 3)]
        table(tmp_path / f"img{part}_Abnormality_and_Location_Labels.csv", NoteAcc_DEID=ids, **labels)
    result, data = imported("rad-chestct", tmp_path)
    assert finding_names(data) == ["Medical material", "Calcification", "Lung nodule"]
    assert result.frame[finding_names(data)].to_numpy().tolist() == [["0", "0", "1"], ["1", "0", "0"], ["0", "1", "1"]]
    assert result.frame["split"].tolist() == ["test", "train", "train"]
    assert len(result.left_out["listed, but not downloaded"]) == 3
    resampled = on_grid_of(body(), data["test"][0])
    np.testing.assert_array_equal(resampled.voxels, body())
    assert resampled.source_spacing == pytest.approx((0.8, 0.8, 0.8))
    assert list(imported("rad-chestct", tmp_path, split="test")[1]) == ["test"]


def test_bimcv_r(tmp_path):
    patients = [f"sub-S{number}" for number in (0, 1, 2, 3, 4, 5, 6, 8, 8, 9)]
    names = [f"{patient}_ses-E{index}_ct.nii.gz" for index, patient in enumerate(patients)]
    names[3] = "sub-S77_ses-E77_ct.nii.gz"
    reports = ["Something wrong with the data" if index == 1 else f"Report {index}." for index in range(10)]
    sessions = [f"ses-E{index}" for index in range(10)]
    columns = {"path": names, "Report_en": reports, "PatientID": patients, "ReportID": sessions, "Labels": "['normal']"}
    table(tmp_path / "meta/curated_ct_report_path_En.csv", **columns)
    for index in (0, 1, 2, 3, 7, 9):
        nifti(tmp_path / f"CT{index % 2}/ct" / names[index], gap=250 if index == 2 else 2)
    result, data = imported("bimcv-r", tmp_path, validation=0)
    assert list(data["train"]["report"]) == ["Report 0.", "Report 2."]
    assert list(data["test"]["report"]) == ["Report 9."]
    assert [load_volume(scan_of(row)).spacing[2] for row in data["train"]] == pytest.approx([2, 2.5])
    assert result.left_out["its patient is also in the test split"] == ["sub-S8_ses-E7_ct"]
    assert sum(map(len, result.left_out.values())) == 7
    assert "Report 3." in import_dataset("bimcv-r", tmp_path, keep_mismatched=True).frame["report"].tolist()


def test_inspect(tmp_path):
    def write(kind, **columns):
        table(tmp_path / f"full/{kind}.tsv", "\t", **{name: values[::-1] for name, values in columns.items()})

    ids = [1, 2, 3, 4, 5]
    write("study_mapping_20250611", impression_id=ids, image_id=[f"PE{n}" for n in ids], person_id=[10, 20, 30, 40, 30])
    write("splits_20250611", impression_id=[*ids, 1], split=["train", "valid", "test", "train", "train", "train"])
    write("impressions_20230101", impression_id=ids, impressions=["Old."] * 5)
    write("impressions_20250611", impression_id=ids[::-1], impressions=[f"Impression {n}." for n in ids[::-1]])
    write("labels_20250611", impression_id=ids, pe_positive=[1, 0, 1, 0, 0], Atelectasis=["TRUE"] * 5)
    for number in (1, 2, 3, 5):
        nifti(tmp_path / f"full/CTPA/PE{number}.nii.gz")
    result, data = imported("inspect", tmp_path)
    assert {split: list(rows["report"]) for split, rows in data.items()} == {
        "train": ["Impression 1."],
        "validation": ["Impression 2."],
        "test": ["Impression 3."],
    }
    assert finding_names(data) == ["Pulmonary embolism"]
    assert (data["test"][0]["Pulmonary embolism"], data["validation"][0]["Pulmonary embolism"]) == (1, 0)
    assert result.left_out == {"listed, but not downloaded": ["PE4"], "its patient is in a later split": ["PE5"]}


def cc_ccii_pictures(root):
    for scan in ("NCP/1/11", "CP/2/22", "Normal/3/33"):
        (root / scan).mkdir(parents=True)
        for index, values in enumerate(GREY):
            Image.fromarray(values).save(root / scan / f"{index:04}.png")


def test_cc_ccii_pictures(tmp_path):
    cc_ccii_pictures(tmp_path)
    table(tmp_path / "unzip_filenames.csv", patient_id=[1, 2, 3, 4], scan_id=[11, 22, 33, 44], n_slice=[12, 12, 19, 12])
    result, _ = imported("cc-ccii", tmp_path)
    assert dict(result.frame[["patient", "class"]].to_numpy()) == {"1": "COVID-19 pneumonia", "2": "Common pneumonia"}
    assert list(result.left_out.values()) == [["p4-s44"], ["p3-s33"]]


def test_cc_ccii_arrays_and_pictures_give_the_same_voxels_and_folds(tmp_path):
    cc_ccii_pictures(tmp_path / "pictures")
    for root in (tmp_path / "arrays", tmp_path / "pictures"):
        table(root / "csv/CC_CCII_fold1_train.csv", target=[2, 1], patient_id=[1, 2], scan_id=[11, 22])
        table(root / "csv/CC_CCII_fold1_valid.csv", target=[0], patient_id=[3], scan_id=[33])
        for name in ("p1-s11", "p2-s22", "p3-s33") if root.name == "arrays" else ():
            np.save(root / f"{name}.npy", GREY)
        _, data = imported("cc-ccii", root, fold=1, validation=0)
        assert list(data["train"]["class"]) == ["COVID-19 pneumonia", "Common pneumonia"]
        assert list(data["test"]["class"]) == ["Normal"]
        resampled = on_grid_of(GREY, data["test"][0])
        np.testing.assert_allclose(resampled.voxels, GREY[::-1] / 255 * 1500 - 1350, atol=0.51)
        assert resampled.source_spacing == pytest.approx((25, 35, 35))


def decathlon(root, training, absent=(), **others):
    def cases(names):
        for name in set(names) - set(absent):
            nifti(root / f"imagesTr/{name}.nii.gz")
            nifti(root / f"labelsTr/{name}.nii.gz")
        return [{"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"} for name in names]

    description = {
        "labels": {"0": "background", "1": "spleen"},
        "test": ["./imagesTs/x.nii.gz"],
        "modality": {"0": "CT"},
    }
    lists = {"training": cases(training), "validation": cases(others.pop("validation", []))}
    (root / "dataset.json").write_text(json.dumps({**description, **lists, **others}))


def test_amos(tmp_path):
    decathlon(tmp_path, ["amos_0001", "amos_0002", "amos_0507", "_amos_0003"], ["amos_0002"], validation=["amos_0008"])
    result, data = imported("decathlon", tmp_path, validation=0)
    assert {split: list(rows["patient"]) for split, rows in data.items()} == {
        "train": ["amos_0001"],
        "test": ["amos_0008"],
    }
    assert data["test"][0]["segmentation"] == str(tmp_path / "labelsTr/amos_0008.nii.gz")
    assert result.sidecar["segmentation_labels"] == {"1": "spleen"}
    assert list(result.left_out.values()) == [["_amos_0003"], ["amos_0507"], ["x"], ["amos_0002"]]


def test_a_decathlon_task_is_split_and_an_mri_task_is_refused(tmp_path):
    decathlon(tmp_path / "lung", [f"lung_{number:03}" for number in range(40)])
    assert set(imported("decathlon", tmp_path / "lung")[1]) == {"train", "validation", "test"}
    decathlon(tmp_path / "heart", ["la_003"], modality={"0": "MRI"})
    with pytest.raises(ManifestError, match="MRI"):
        import_dataset("decathlon", tmp_path / "heart")
    with pytest.raises(ManifestError, match="2 datasets"):
        import_dataset("decathlon", tmp_path)


@pytest.mark.parametrize("layout", ["rad-chestct", "bimcv-r", "inspect", "cc-ccii", "decathlon", "folder"])
def test_the_wrong_folder_says_what_was_expected(tmp_path, cli, layout):
    ran = cli("import", layout, tmp_path, "--out", tmp_path / "m.csv")
    assert ran.code == 2
    assert f"{tmp_path}: has no " in ran.stderr or "holds no scans" in ran.stderr
    assert not list(tmp_path.iterdir())


def test_merlin(tmp_path):
    (tmp_path / "merlin_data").mkdir()
    for name in ("AC1.nii.gz", "AC2.nii", "AC3.nii.gz", "AC4.nii.gz", "AC6.nii.gz"):
        nifti(tmp_path / "merlin_data" / name)
    reports = [
        ("AC1", "Ascites.", "train"),
        ("AC2", "A renal cyst.", "val"),
        ("AC3", "Normal.", "train"),
        ("AC3", "Normal.", "test"),
        ("AC4", "One.", "train"),
        ("AC4", "Another.", "train"),
        ("AC5", "Normal.", "test"),
    ]
    pd.DataFrame(reports, columns=["study id", "Findings", "Split"]).to_excel(tmp_path / "reports_final.xlsx")
    assert finding_names(imported("merlin", tmp_path)[1]) == []

    table(tmp_path / "zero_shot_findings_disease_cls.csv", study_id=["AC2", "AC1"], renal_cyst=[1, -1], ascites=[0, 1])
    table(tmp_path / "metadata.csv", **{"study id": ["AC1", "AC3"]}, contrast=[1, 0])
    result, data = imported("merlin", tmp_path)
    assert finding_names(data) == ["Renal cyst", "Ascites"]
    columns = ("study", "report", "Renal cyst", "Ascites", "contrast")
    assert {split: [[row[name] for name in columns] for row in rows] for split, rows in data.items()} == {
        "train": [["AC1", "Ascites.", -1, 1, "1"]],
        "validation": [["AC2", "A renal cyst.", 1, 0, ""]],
        "test": [["AC3", "Normal.", -1, -1, "0"]],
    }
    assert result.left_out["has several different reports"] == ["AC4", "AC4"]
    assert result.left_out["listed, but not downloaded"] == ["AC5"]
    assert load_volume(scan_of(data["validation"][0])).array.shape == body().T.shape


def test_rad_chestct_takes_another_mapping(tmp_path):
    for name in ("tst00001", "tst00002"):
        np.savez_compressed(tmp_path / f"{name}.npz", ct=body())
    labels = {"calcification*aorta": [0, 1], "calcification*left_lung": [1, 0], "stent*heart": [1, 0]}
    table(tmp_path / "imgtest_Abnormality_and_Location_Labels.csv", NoteAcc_DEID=["tst00001", "tst00002"], **labels)
    assert imported("rad-chestct", tmp_path)[0].frame["Calcification"].tolist() == ["1", "1"]
    mapping = tmp_path / "mapping.yaml"
    mapping.write_text("calcification: [Calcification*Aorta]\nMedical material: []\nStent: stent")
    result, data = imported("rad-chestct", tmp_path, mapping=mapping)
    assert result.frame[finding_names(data)].to_dict("list") == {"Calcification": ["0", "1"], "Stent": ["1", "0"]}
    assert "ctvlp's own" in load_cohort([tmp_path / "out" / "m.csv"], Options()).notes[-1]
    for text, cause in (("Stent: stent*hart", "Did you mean 'stent.heart'"), ("Stent:", "no list"), ("- a", "maps no")):
        mapping.write_text(text)
        with pytest.raises(ManifestError, match=cause):
            import_dataset("rad-chestct", tmp_path, mapping=mapping)


def test_bimcv_r_says_when_its_test_rows_carry_other_reports(tmp_path):
    patients = [f"sub-S{number // 2}" for number in range(100)]
    names = [f"{patient}_ses-E{index}_ct.nii.gz" for index, patient in enumerate(patients)]
    columns = {"Report_en": "Seen.", "PatientID": patients, "ReportID": [f"ses-E{index}" for index in range(100)]}
    table(tmp_path / "meta/curated_ct_report_path_En.csv", path=names[:84] + names[85:] + names[84:85], **columns)
    for name in names:
        nifti(tmp_path / "CT1/ct" / name)
    with pytest.warns(InputWarning, match="80% of the test pairs are wrong"):
        import_dataset("bimcv-r", tmp_path, keep_mismatched=True)
    with pytest.warns(InputWarning, match="16 of the 20 test rows.*Only 4 are left.*--resplit"):
        assert len(imported("bimcv-r", tmp_path)[1]["test"]) == 4
    assert "does not compare" in load_cohort([tmp_path / "out" / "m.csv"], Options()).notes[-1]
    rows = imported("bimcv-r", tmp_path, resplit=True)[0].frame
    assert len(rows) == 84 and rows.groupby("patient")["split"].nunique().max() == 1
    assert 0.1 < (rows["split"] == "test").mean() < 0.3
