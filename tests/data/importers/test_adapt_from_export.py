"""The README's Adapt commands, from a hospital's export to an adapted model, on phantoms."""

import json
import random
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ctvlp.data import finding_names, load_studies, other_label_names, read_manifest
from ctvlp.data.manifest.patients import seeded_splits
from ctvlp.volumes import load_volume
from tests.heads.tiny_classifier import assignments
from tests.volumes.dicom_builders import write_series

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
COLIPRI = Path(__file__).parents[2] / "stored" / "colipri"
HEADER = ["Accession #", "PAT_MRN_ID", "Patient Name", "Stat", "Report Status", "LINE", "Narrative", "Impression"]


def write_dicom(path, folder, **tags):
    volume = load_volume(path)
    lps = np.diag([-1, -1, 1, 1]) @ volume.affine
    steps = np.linalg.norm(lps[:3, :2], axis=0)
    positions = [lps[:3, 3] + index * lps[:3, 2] for index in range(volume.array.shape[2])]
    geometry = {"PixelSpacing": steps[::-1].round(4).tolist(), "SliceThickness": None}
    geometry["ImageOrientationPatient"] = (lps[:3, :2] / steps).T.ravel().round(6).tolist()
    write_series(folder, np.ascontiguousarray(volume.array.T, np.int16), positions, **geometry, **tags)


def test_the_adapt_commands_run_on_an_export_as_it_comes(cli, phantom_manifest, tmp_path):
    ids = pd.Series([f"00{number}" for number in range(100, 200)])
    drawn = seeded_splits(ids, 0)
    patients = [*ids[drawn == "test"][:3], *ids[drawn == "validation"][:2], *ids[drawn == "train"][:4]]
    rows = []
    for number, phantom in enumerate(read_manifest(phantom_manifest)[:18].itertuples()):
        tags = {
            "AccessionNumber": f"E{number}",
            "PatientID": patients[number // 2],
            "StudyInstanceUID": f"1.2.{number}",
        }
        write_dicom(phantom.volume, tmp_path / "export" / f"{number}", StudyDate="20200101", **tags)
        facts = [f"E{number}", patients[number // 2], "Doe, Jane", "YN"[number % 2]]
        lines = textwrap.wrap(f"FINDINGS: {phantom.report} Small left pneumothorax.".partition("Impression")[0], 60)
        rows += [[*facts, "Preliminary", 1, "Bronchiectasis.", "To be reviewed."]]
        rows += [
            [*facts, "Final", line, text, "Small pneumothorax." * (line == 1)] for line, text in enumerate(lines, 1)
        ]
        rows += [[*facts, "Addendum", 1, "There is no pneumothorax.", ""]] * (number % 2)
    random.Random(0).shuffle(rows)
    pd.DataFrame(rows, columns=HEADER).to_excel(reports := tmp_path / "reports.xlsx", index=False)
    manifest, labelled, adapted = tmp_path / "manifest.csv", tmp_path / "labelled.csv", tmp_path / "adapted"

    for command in (
        ["import", "folder", tmp_path / "export", "--reports", reports, "--out", manifest],
        ["train", "colipri", "--preset", "adapt", "--from", COLIPRI, "--data", manifest, "--out", adapted],
        ["evaluate", COLIPRI, adapted, "--data", manifest, "--out", tmp_path / "comparison"],
        ["label", manifest, "--out", labelled, "--finding", "Bronchiectasis", "--finding", "Pneumothorax"],
    ):
        ran = cli(*command, *(assignments(training__warmup_steps=0) if command[0] == "train" else ()))
        assert ran.code == 0, ran.stderr

    table = read_manifest(labelled).set_index("accession").loc[[f"E{number}" for number in range(18)]]
    assert set(table["date"]) == {"2020-01-01"} and table["series"].is_unique
    assert set(table["Bronchiectasis"]) == {"0"}  # only the preliminary reports had it
    assert table["report"].str.endswith("ADDENDUM: There is no pneumothorax.").tolist() == [False, True] * 9
    assert (table["Pneumothorax"] == "1").tolist() == [True, False] * 9
    studies = load_studies(manifest)
    assert studies.num_rows == {"train": 8, "validation": 4, "test": 6}
    assert (finding_names(studies), other_label_names(studies)) == ([], ["Stat"])
    settings = [json.loads((folder / "processor_config.json").read_text())["settings"] for folder in (COLIPRI, adapted)]
    assert settings[0]["findings"] == settings[1]["findings"]
    assert "6 scans of 3 patients" in (tmp_path / "comparison" / "report.html").read_text()
