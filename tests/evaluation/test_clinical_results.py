"""From an archive's export to figures by subgroup, and to masks that are matched by name."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score, roc_auc_score

from ctvlp.data import load_studies, read_manifest
from ctvlp.errors import ManifestError, VolumeError
from ctvlp.evaluation import evaluate
from ctvlp.evaluation.cohort import MAX_BANDS, MAX_SUBGROUPS, groups_of
from ctvlp.tasks.segmentation.evaluation import segmentation_table
from ctvlp.tasks.segmentation.pipeline import Segmenter
from tests.evaluation.builders import cohort, predictions, saved
from tests.heads import tiny_segmenter
from tests.volumes.dicom_builders import body, write_series
from tests.volumes.test_mask_formats import LABELS, scan_in, seg

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")

AGES = np.arange(24) * 2 + 31


def members(column, values):
    return {name: np.flatnonzero(chosen).tolist() for name, chosen in groups_of(column, values).items()}


def test_an_export_is_imported_and_evaluated_by_what_its_headers_say(tmp_path, cli):
    for number, age in enumerate(AGES):
        tags = {"PatientID": f"P{number}", "StudyInstanceUID": f"1.2.{number}", "AccessionNumber": f"00{number}"}
        tags |= {"Manufacturer": "AB"[number % 2], "ConvolutionKernel": ["B31f", "B70f"][number // 12]}
        tags |= {"SliceThickness": [0.625, 10, 2][number % 3], "PatientSex": "FM"[number // 6 % 2]}
        write_series(tmp_path / "export" / str(number), body(3), PatientAge=f"{age:03}Y", **tags)
    ris = {"Accession No": [f"00{number}" for number in range(24)], "Report": "Seen.", "Emphysema": [0, 1, 1, 0] * 6}
    reports, manifest = saved(pd.DataFrame(ris), tmp_path / "ris.csv"), tmp_path / "m.csv"
    assert cli("import", "folder", tmp_path / "export", "--reports", reports, "--out", manifest).code == 0
    rows = read_manifest(manifest).astype({"Emphysema": int, "age": int})
    scores = predictions(rows, ["Emphysema"], skill=0.1)
    by = [part for name in ("scanner", "kernel", "thickness", "sex", "age") for part in ("--by", name)]
    given = ["--data", manifest, "--predictions", saved(scores, tmp_path / "p.csv"), "--split", "all", *by]
    ran = cli("evaluate", *given, "--resamples", 20, "--out", tmp_path / "out", "--json")
    assert {column: list(groups) for column, groups in ran.json["by"].items()} == {
        "scanner": ["A", "B"],
        "kernel": ["B31f", "B70f"],
        "thickness": ["0.625", "2", "10"],
        "sex": ["F", "M"],
        "age": ["under 40", "40 to under 50", "50 to under 60", "60 to under 70", "70 and over"],
    }
    fifties, found = rows["age"].between(50, 59), ran.json["by"]["age"]["50 to under 60"]["classification"]
    assert found["macro"]["auroc"] == pytest.approx(roc_auc_score(*(t["Emphysema"][fifties] for t in (rows, scores))))
    page = (tmp_path / "out" / "report.html").read_text()
    assert "accession 00" in page and "data:image/png" in page
    assert cli("evaluate", *given, "--resamples", 0, "--out", tmp_path / "bare", "--no-patients").code == 0
    page = (tmp_path / "bare" / "report.html").read_text()
    assert "Sensitivity and specificity" in page and "accession" not in page and "data:image" not in page


def test_sensitivity_and_specificity_are_at_the_threshold_shown(tmp_path):
    rows = cohort().assign(note=lambda rows: "seen in " + rows["patient"])
    scores = predictions(rows, ["Emphysema"])
    data, options = saved(rows, tmp_path / "m.csv"), {"predictions": saved(scores, tmp_path / "p.csv"), "resamples": 50}
    evaluate([], data, tmp_path / "out", by="Emphysema", **options)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    found, tested = metrics["classification"]["findings"]["Emphysema"], rows["split"] == "test"
    truth, said = rows["Emphysema"][tested], (scores["Emphysema"][tested] >= found["threshold"]).astype(int)
    for name, label, errors in (("sensitivity", 1, "missed"), ("specificity", 0, "false_alarms")):
        assert found[name] == pytest.approx(recall_score(truth, said, pos_label=label))
        assert found[f"{name}_ci"][0] < found[name] < found[f"{name}_ci"][1]
        assert found[errors] == ((truth == label) & (said != label)).sum()
        assert f"{found[name]:.3f} [" in (tmp_path / "out" / "tables.md").read_text().partition("## Sensitivity")[2]
    present = metrics["by"]["Emphysema"]["1"]["classification"]["findings"]["Emphysema"]
    assert (present["sensitivity"], present["specificity"]) == (found["sensitivity"], None)
    with pytest.raises(ManifestError, match="tells individuals apart"):
        evaluate([], data, tmp_path / "again", by="note", **options)


def test_numbers_as_people_write_them():
    assert members("thickness", ["1,25", "1.25 mm", "10", "5.0", "5", "NA", None]) == {
        "1,25": [0, 1],
        "5.0": [3, 4],
        "10": [2],
        "(blank)": [5, 6],
    }
    bands = members("PatientAge", [*(f"{age:03}Y" for age in AGES), "unknown", ">79"])
    assert (bands["under 40"], bands["70 and over"], bands["unknown"]) == ([0, 1, 2, 3, 4], [20, 21, 22, 23, 25], [24])


def test_codes_stay_apart_and_the_rarest_of_very_many_are_pooled():
    assert list(members("site", range(20))) == list(map(str, range(20)))
    groups = members("scanner", [*(f"model {number}" for number in range(70)), "model 69"])
    assert (len(groups), groups["model 69"], len(groups["(other)"])) == (MAX_SUBGROUPS, [69, 70], 21)


@given(st.lists(st.floats(-1e4, 1e4).map(lambda value: round(value, 3)), min_size=9, max_size=60, unique=True))
def test_each_number_is_in_the_one_band_that_names_it(values):
    groups = members("weight", values)
    assert 1 < len(groups) <= MAX_BANDS + 1
    assert sorted(row for rows in groups.values() for row in rows) == list(range(len(values)))
    for name, rows in groups.items():
        words = name.split()
        low, high = "-inf" if words[0] == "under" else words[0], "inf" if words[-1] == "over" else words[-1]
        assert all(float(low) <= values[row] < float(high) for row in rows)


def test_a_segmenter_is_scored_against_a_dicom_seg_by_name(tmp_path):
    _, images = scan_in(tmp_path)
    seg(tmp_path / "seg.dcm", images, names={1: "pleural_effusion", 2: "EMPHYSEMA"})
    for image in images:
        image.FrameOfReferenceUID = "1.9"
    seg(tmp_path / "other.dcm", images, names={1: "pleural_effusion", 2: "EMPHYSEMA"})
    segmenter = Segmenter(tiny_segmenter.model(), tiny_segmenter.processor())

    def table(mask):
        row = {"volume": [str(tmp_path / "ct")], "segmentation": str(tmp_path / mask), "split": "test"}
        return segmentation_table(segmenter, load_studies(pd.DataFrame(row))["test"]).set_index("label")

    voxel = 0.8 * 0.6 * 2 / 1000
    expected = {"Pleural effusion": voxel * (LABELS == 1).sum(), "Emphysema": voxel * (LABELS == 2).sum()}
    assert table("seg.dcm")["true_ml"].to_dict() == pytest.approx(expected)
    with pytest.raises(VolumeError, match="frame of reference"):
        table("other.dcm")
