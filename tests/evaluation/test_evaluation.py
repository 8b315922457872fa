import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ctvlp.evaluation.metrics import auroc, recall_at
from ctvlp.evaluation.tasks import _interchangeable


def test_auroc_leaves_out_unknowns_and_is_undefined_for_one_class():
    scores = np.array([0.1, 0.9, 0.4, 0.3, 0.8])
    assert auroc(np.array([0, -1, 0, 1, 1]), scores) == 0.75
    assert auroc(np.array([0, -1, 0, 0, 0]), scores) is None


def test_recall_equals_sorting_each_query():
    rng = np.random.default_rng(0)
    queries, gallery, groups = rng.normal(size=(600, 4)), rng.normal(size=(40, 4)), np.arange(40) // 2
    wanted = rng.integers(20, size=600)
    ranked = groups[np.argsort(-queries @ gallery.T)]
    expected = {k: (ranked[:, :k] == wanted[:, None]).any(1).mean() for k in (1, 5, 100)}
    assert recall_at(queries, gallery, wanted, groups, (1, 5, 100)) == pytest.approx(expected)


def test_constant_embeddings_score_chance():
    same, groups = np.full((50, 7), 7**-0.5, np.float32), np.arange(50)
    assert recall_at(same, same, groups, groups, (1, 10)) == pytest.approx({1: 0.02, 10: 0.2})


def test_reconstructions_and_identical_reports_count_as_matches():
    groups = _interchangeable(["Normal.", "a", "b", " normal. ", "c"], ["s1", "s2", "s2", "s3", "s4"])
    assert pd.factorize(groups)[0].tolist() == [0, 1, 1, 0, 2]


def test_metrics_follow_from_the_predictions_which_are_the_pipeline_s(cli, trained, phantom_manifest, tmp_path):
    out = tmp_path / "out"
    ran = cli("evaluate", trained, "--data", phantom_manifest, "--out", out, "--split", "train", "--json")
    assert ran.json == json.loads((out / "metrics.json").read_text())
    predictions, truth = pd.read_csv(out / "predictions.csv"), pd.read_csv(phantom_manifest).query("split == 'train'")
    assert predictions["patient"].tolist() == truth["patient"].tolist()
    findings = ran.json["zero_shot"]["findings"]
    expected = {name: roc_auc_score(truth[name], predictions[name]) for name in findings}
    assert len(expected) == 8
    assert {name: result["auroc"] for name, result in findings.items()} == pytest.approx(expected)
    assert ran.json["zero_shot"]["macro"]["auroc"] == pytest.approx(np.mean(list(expected.values())))
    for entry in cli("classify", trained, predictions["volume"][4], "--json").json[0]["scores"]:
        assert predictions[entry["label"]][4] == pytest.approx(entry["score"], abs=1e-5)
    again = cli("evaluate", trained, "--data", phantom_manifest, "--out", out)
    assert (again.code, "already exists" in again.stderr) == (2, True)


def test_several_models_a_merged_finding_and_text_that_stays_text(cli, trained, phantoms, tmp_path):
    rows = pd.DataFrame({"volume": phantoms["test"]["volume"][:], "split": "test", "patient": "=1+1"})
    rows.assign(**{"<script>x</script>": 0, "Either": [0, 1] * 3, "A": 0, "B": 0}).to_csv(
        tmp_path / "m.csv", index=False
    )
    (tmp_path / "m.json").write_text(json.dumps({"scored_as": {"Either": ["A", "B"]}}))
    (tmp_path / "other").symlink_to(trained)
    ran = cli("evaluate", trained, tmp_path / "other", "--data", tmp_path / "m.csv", "--out", tmp_path / "out")
    assert "undefined" in ran.stdout
    assert list(json.loads((tmp_path / "out" / "metrics.json").read_text())["models"]) == ["model", "other"]
    assert "<script>" not in (tmp_path / "out" / "report.html").read_text()
    predictions = pd.read_csv(tmp_path / "out" / "predictions.csv")
    assert not predictions["patient"].str.startswith("=").any()
    assert predictions["Either"].tolist() == pytest.approx(predictions[["A", "B"]].max(axis=1).tolist())
