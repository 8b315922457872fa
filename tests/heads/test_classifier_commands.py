import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoModel, AutoProcessor

import ctvlp
from ctvlp.data import finding_names
from ctvlp.tasks.classification import CTClassifierModel
from ctvlp.tasks.classification.pipeline import Classifier
from tests.heads import tiny_classifier

pytestmark = pytest.mark.filterwarnings("default::ctvlp.InputWarning")


@pytest.fixture
def table(phantom_manifest, phantoms):
    """Phantoms without reports, with a third of them for validation."""
    table = pd.read_csv(phantom_manifest)[["volume", "patient", "source", *finding_names(phantoms)]]
    table["volume"] = [str(phantom_manifest.parent / path) for path in table["volume"]]
    return table.assign(split=["train", "train", "validation"] * 10)


@pytest.fixture
def train(cli, trained, tmp_path):
    def run(table, recipe="classifier", **settings):
        table.to_csv(tmp_path / "manifest.csv", index=False)
        paths = "--from", trained, "--data", tmp_path / "manifest.csv", "--out", tmp_path / "model"
        return cli("train", recipe, *paths, *tiny_classifier.assignments(**settings), "--json")

    return run


def saved(folder):
    return json.loads((folder / "model" / "config.json").read_text())


@pytest.mark.parametrize("recipe", ["classifier", "classifier-probe", "classifier-lora"])
def test_train_calibrates_on_validation_and_classify_uses_the_head(recipe, train, table, cli, tmp_path):
    table.loc[:5, "Emphysema"] = -1
    ran = train(table, recipe, model__class_weights="balanced")
    assert ran.code == 0, ran.stderr
    assert ran.json["eval_loss"] > 0
    config, labels = saved(tmp_path), table[table["split"] == "train"]["Emphysema"]
    assert config["class_weights"]["Emphysema"] == (labels == 0).sum() / (labels == 1).sum()
    assert config["trained_on"]["only_phantoms"]

    folder = tmp_path / "model"
    classifier = Classifier(AutoModel.from_pretrained(folder), AutoProcessor.from_pretrained(folder))
    classifier.calibrate(ctvlp.load_studies(tmp_path / "manifest.csv")["validation"])
    assert config["thresholds"]
    assert config["thresholds"] == pytest.approx(classifier.thresholds, abs=1e-3)

    scan = table["volume"][0]
    scores = classifier.scores([classifier.processor.feature_extractor.resample(scan)])[0].tolist()
    (result,) = cli("classify", folder, scan, "--json").json
    assert {entry["label"]: entry["score"] for entry in result["scores"]} == pytest.approx(
        dict(zip(classifier.labels, scores, strict=True)), abs=1e-3
    )
    assert all(
        entry.get("present") == (entry["score"] >= cut if (cut := config["thresholds"].get(entry["label"])) else None)
        for entry in result["scores"]
    )


def test_a_probe_encodes_each_scan_once(train, table, monkeypatch):
    encoded, embed = [], CTClassifierModel.embed
    monkeypatch.setattr(
        CTClassifierModel, "embed", lambda self, scans: encoded.append(len(scans)) or embed(self, scans)
    )
    assert train(table, "classifier-probe", training__max_steps=20).code == 0
    assert sum(encoded) == len(table)


@pytest.mark.parametrize("recipe", ["classifier", "classifier-probe"])
def test_a_large_cohort_skips_a_bad_validation_scan(recipe, train, table, tmp_path, monkeypatch):
    monkeypatch.setattr("ctvlp.data.cache.preparation.DECODE_ALL_UP_TO", 0)
    (tmp_path / "cut.nii.gz").write_bytes(Path(table["volume"][2]).read_bytes()[:5000])
    table.loc[2, "volume"] = str(tmp_path / "cut.nii.gz")
    ran = train(table, recipe, data__skip_bad_scans="true")
    assert ran.json["skipped_scans"] == 1
    assert saved(tmp_path)["thresholds"]


def test_classes(train, table, cli, tmp_path):
    table["class"] = ["Normal", "Common pneumonia", "COVID-19", "Normal", ""] * 6
    ran = train(table, data__fraction=0.2)
    assert ran.code == 0, ran.stderr
    assert "4 rows of the train split have no label" in ran.stderr
    assert "Training on 4 scans" in ran.stderr
    assert saved(tmp_path)["labels"] == ["COVID-19", "Common pneumonia", "Normal"]
    assert saved(tmp_path)["problem_type"] == "single_label_classification"
    assert len(saved(tmp_path)["calibration"]) == 3

    model, scan = tmp_path / "model", table["volume"][0]
    scores = cli("classify", model, scan, "--json").json[0]["scores"]
    assert sum(entry["score"] for entry in scores) == pytest.approx(1)
    assert [entry["present"] for entry in scores] == [True, False, False]
    for options, message in [(["--label", "Emphysema"], "has no label 'Emphysema'"), (["--burden"], "does not apply")]:
        ran = cli("classify", model, scan, *options)
        assert ran.code == 2
        assert message in ran.stderr


def test_chosen_findings_without_validation(train, table, tmp_path):
    ran = train(table.assign(split="train", **{"class": "x"}), data__findings="emphysema,Cardiomegaly")
    assert ran.code == 0, ran.stderr
    assert "uncalibrated" in ran.stderr
    assert saved(tmp_path)["labels"] == ["emphysema", "Cardiomegaly"]
    assert not saved(tmp_path).get("thresholds")


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        (None, {}, r"has no finding columns or classes.*ctvlp label \S+manifest.csv --out labelled.csv"),
        ({}, {"data__findings": "Mosaic pattern"}, r"ctvlp label \S+ --out labelled.csv --finding 'Mosaic pattern'"),
        ({}, {"data__findings": "Emphysemma"}, "Did you mean 'Emphysema'"),
        ({}, {"model__exclusive": "true"}, "has no `class` column"),
        ({"class": "a"}, {}, "has only the class 'a'"),
        ({"class": ["Normal", "normal"] * 15}, {}, "Spell each class one way"),
        ({"class": ["a", "b", "c"] * 10}, {"model__labels": "[a, b]"}, "has the class 'c'"),
        ({"Emphysema": -1}, {"data__findings": "Emphysema"}, "too little to train on"),
        ({}, {"data__sampler": "shared_finding"}, "does not apply"),
        ({}, {"model__thresholds": "{Emphysema: 0.2}"}, "is fitted on the validation split"),
    ],
)
def test_bad_input(columns, settings, message, train, table, tmp_path):
    ran = train(table[["volume", "patient", "split"]] if columns is None else table.assign(**columns), **settings)
    assert ran.code == 2
    assert re.search(message, ran.stderr), ran.stderr
    assert not (tmp_path / "model").exists()


@pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
def test_the_manual(trained, phantom_manifest, phantoms, tmp_path, monkeypatch):
    shutil.copytree(phantom_manifest.parent, tmp_path / "ctvlp-demo")
    shutil.copytree(trained, tmp_path / "ctvlp-demo" / "model")
    shutil.copy(phantoms["test"][0]["volume"], tmp_path / "scan.nii.gz")
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "classification.md").read_text()
    monkeypatch.chdir(tmp_path)
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, {})
    assert (tmp_path / "classifier" / "config.json").exists()
