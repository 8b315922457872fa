import socket

import evaluate
import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from ctvlp import InputError, Volume
from ctvlp.evaluation.metrics.functional import retrieval_metrics, volume_retrieval_metrics
from ctvlp.evaluation.modules import OPTIONS, load_metric, metric_path
from ctvlp.evaluation.text import DEFAULT_METRICS, REPORT_METRICS, score_reports
from tests.evaluation.text.builders import CANDIDATES, REFERENCES


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", str(tmp_path / "metrics"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_loads_both_ways(name):
    for module in (load_metric(name), evaluate.load(metric_path(name))):
        assert isinstance(module, evaluate.Metric)
        assert module.name == name


def test_report_modules_combine_into_score_reports(text_encoder, tmp_path):
    assert set(REPORT_METRICS) < set(OPTIONS)
    modules = [*map(load_metric, DEFAULT_METRICS), load_metric("bertscore", bertscore_model=text_encoder)]
    combined = evaluate.combine(modules)
    combined.add(CANDIDATES[0], REFERENCES[0])
    combined.add_batch(CANDIDATES[1:3], REFERENCES[1:3])
    assert not [path for path in (tmp_path / "metrics").rglob("*") if path.is_file()]
    options = {"findings": ["Emphysema"], "wordnet": False}
    found = combined.compute(CANDIDATES[3:], REFERENCES[3:], **options)
    assert "without synonyms" in " ".join(found["meteor_notes"])
    expected = score_reports(CANDIDATES, REFERENCES, bertscore_model=text_encoder, **options).metrics()
    assert {key: value for key, value in found.items() if not key.endswith("_notes")} == expected


def test_paths_combine_and_a_module_starts_afresh():
    combined = evaluate.combine([metric_path("bleu"), metric_path("rouge")])
    assert combined.compute(CANDIDATES, REFERENCES)["bleu_4"] < 0.5
    assert list(combined.compute(REFERENCES, REFERENCES).values()) == pytest.approx([1] * 7)


def test_mistakes_are_named():
    with pytest.raises(InputError, match=r"'blue' is not a metric.*dice"):
        load_metric("blue")
    with pytest.raises(InputError, match="bleu: has no option 'findings'"):
        load_metric("bleu", findings=["Emphysema"])
    with pytest.raises(InputError, match=r"has no option 'labeler'.*labeller"):
        load_metric("clinical").compute(predictions=["a"], references=["a"], labeler="x")
    with pytest.raises(InputError, match="candidate 1 is a float"):
        load_metric("rouge").compute(predictions=["a", np.nan], references=["a", "nan"])


def test_classification_in_batches_equals_scikit_learn(rng):
    truth, scores = rng.integers(-1, 2, (60, 2)), rng.random((60, 2))
    module = load_metric("classification", names=["a", "b"])
    module.add_batch(predictions=torch.tensor(scores[:20]), references=torch.tensor(truth[:20]))
    found = module.compute(predictions=scores[20:], references=truth[20:], thresholds=0.3)["findings"]["b"]
    true, score = truth[truth[:, 1] >= 0, 1], scores[truth[:, 1] >= 0, 1]
    assert (found["auroc"], found["f1"]) == pytest.approx((roc_auc_score(true, score), f1_score(true, score >= 0.3)))


def test_classification_of_classes_and_of_one_finding(rng):
    module, classes, scores = load_metric("classification"), rng.integers(0, 3, 40), rng.dirichlet([1, 1, 1], 40)
    found = module.compute(predictions=scores, references=classes, exclusive=True)
    assert found["macro"]["auroc"] == pytest.approx(roc_auc_score(classes, scores, multi_class="ovr"))
    assert module.compute(predictions=[0.2, 0.6, 0.4], references=[0, 0, 1])["macro"]["auroc"] == 0.5
    with pytest.raises(InputError, match="1, 0 and -1"):
        module.compute(predictions=[0, 1], references=[0.2, 0.7])


def test_retrieval(rng):
    scans, texts, truth = rng.normal(size=(30, 4)), rng.normal(size=(30, 4)), rng.integers(0, 2, (30, 3))
    groups = list(range(15)) * 2
    found = load_metric("retrieval").compute(predictions=scans, references=texts, groups=groups, pool=10, seed=3)
    assert found == retrieval_metrics(scans, texts, groups, pool=10, seed=3)
    found = load_metric("volume_retrieval", patients=groups).compute(predictions=scans, references=truth)
    assert found == volume_retrieval_metrics(scans, truth, groups)


def test_dice_equals_scikit_learns_f1_of_voxels(rng):
    first, second = rng.integers(0, 3, (2, 4, 5, 6)), rng.integers(0, 2, (2, 3, 3, 3))
    module = load_metric("dice", labels={1: "nodule", 2: "effusion", 3: "absent"})
    module.add(prediction=np.zeros((2, 2, 2)), reference=np.zeros((2, 2, 2)))
    found = module.compute(predictions=[first[0], torch.tensor(second[0])], references=[first[1], second[1]])
    _, nodule, effusion = f1_score(*first.reshape(2, -1), average=None)
    nodule = (nodule + f1_score(*second.reshape(2, -1))) / 2
    assert [each["dice"] for each in found["classes"].values()] == pytest.approx([nodule, effusion, None])
    assert found["macro"]["dice"] == pytest.approx((nodule + effusion) / 2)


def test_dice_lays_a_flipped_reference_onto_the_prediction():
    mask = np.zeros((6, 6, 6), np.uint8)
    mask[:2, 1:4, 1:4] = 1
    flipped = np.diag([-1.0, 1, 1, 1])
    flipped[0, 3] = 5
    pair = {"predictions": [Volume(mask, np.eye(4))], "references": [Volume(mask[::-1].copy(), flipped)]}
    assert load_metric("dice").compute(**pair)["macro"]["dice"] == 1
    assert load_metric("dice").compute(predictions=[mask > 0], references=[mask[::-1] > 0])["macro"]["dice"] == 0


@pytest.mark.parametrize(
    ("prediction", "message"), [(np.ones((2, 2, 1)), "on one grid"), (np.full((2, 2, 2), 0.9), "not logits")]
)
def test_dice_refuses_what_is_not_a_matching_label_map(prediction, message):
    with pytest.raises(InputError, match=message):
        load_metric("dice").compute(predictions=[prediction], references=[np.ones((2, 2, 2))])
