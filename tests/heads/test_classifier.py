import math
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModel, AutoProcessor, Trainer, TrainingArguments, pipeline

import ctvlp
from ctvlp.data import VolumeCache
from ctvlp.inference import Embedder, ZeroShotScorer
from ctvlp.tasks.classification import CTClassifierModel, CTClassifierProcessor
from ctvlp.tasks.classification.pipeline import Classifier
from ctvlp.tasks.classification.processing_classifier import names_a_side
from tests import tiny
from tests.heads import tiny_classifier

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")

WAYS = {"full": {}, "probe": {"freeze_vision": True}, "lora": {"lora_rank": 2}}


@pytest.fixture(scope="module")
def scans(phantoms):
    cache = VolumeCache(tiny.processor().feature_extractor)
    return [cache.load(phantoms["train"][index]) for index in range(3)]


@pytest.fixture(scope="module")
def batch(phantoms):
    return ctvlp.StudyCollator(tiny_classifier.processor())(phantoms["train"].select(range(4)).to_list())


def arguments(folder, **more):
    settings = {"max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "save_strategy": "no"}
    return TrainingArguments(folder, remove_unused_columns=False, use_cpu=True, report_to="none", **settings | more)


@pytest.mark.parametrize("method", tiny.NAMES)
@pytest.mark.parametrize(("backbone", "exclusive"), [("resnet", False), ("vit", True)])
def test_starts_at_the_zero_shot_scores_and_loads_back(method, backbone, exclusive, scans, tmp_path):
    pretrained, processor = tiny.model(method, backbone, standardize_features=True), tiny.processor(method)
    pretrained.logit_scale.data.fill_(3.0)
    pretrained.feature_norm.running_mean.normal_()
    labels, prompts = ["Lung nodule", "Emphysema"], ("There is {}.", "There is no {}.")
    embedder = Embedder(pretrained, processor)
    expected = ZeroShotScorer(embedder).scores(embedder.scans(scans), labels, prompts, exclusive)

    model = CTClassifierModel.from_encoder(
        pretrained, labels, processor=processor, prompts=prompts, exclusive=exclusive
    )
    model.save_pretrained(tmp_path)
    loaded, info = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert loaded.config.id2label == {0: "Lung nodule", 1: "Emphysema"}
    assert (expected - 0.5).abs().max() > 1e-3
    torch.testing.assert_close(
        Classifier(loaded, tiny_classifier.processor()).scores(scans), expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("method", tiny.NAMES)
@pytest.mark.parametrize("way", WAYS)
def test_every_trainable_parameter_has_a_gradient(method, way, batch):
    model = tiny_classifier.model(method, "vit", **WAYS[way]).train()
    model(**batch).loss.backward()
    assert [name for name, gradient in tiny.gradients(model).items() if gradient is None] == []


@pytest.mark.parametrize("backbone", tiny.BACKBONES)
@pytest.mark.parametrize("way", WAYS)
def test_plain_trainer_changes_only_what_it_should(way, backbone, phantoms, scans, tmp_path):
    model, processor = tiny_classifier.model("t3d", backbone, **WAYS[way]), tiny_classifier.processor()
    start = Classifier(tiny_classifier.model("t3d", backbone), processor).scores(scans)
    torch.testing.assert_close(Classifier(model, processor).scores(scans), start)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    collator = ctvlp.StudyCollator(processor)
    trainer = Trainer(model, arguments(tmp_path), collator, phantoms["train"], processing_class=processor)
    trainer.train()
    assert math.isfinite(trainer.evaluate(phantoms["validation"])["eval_loss"])

    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    weights = {name for name, _ in model.named_parameters()}
    in_tower = {name for name in changed & weights if ".vision_model." in name}
    if way == "probe":
        assert changed == {"classifier.weight", "classifier.bias"}
    else:
        assert in_tower
        assert all(("lora_" in name) == (way == "lora") for name in in_tower)

    trainer.save_model(tmp_path / "model")
    loaded = AutoModel.from_pretrained(tmp_path / "model")
    scores = Classifier(loaded, AutoProcessor.from_pretrained(tmp_path / "model")).scores(scans)
    torch.testing.assert_close(scores, Classifier(model, processor).scores(scans))
    assert not torch.allclose(scores, start)
    assert tiny.gradients(loaded).keys() == tiny.gradients(model).keys()
    assert loaded.config.trained_on["only_phantoms"]


def test_from_scratch_takes_no_weight():
    pretrained = tiny.model()
    model = CTClassifierModel.from_encoder(pretrained, processor=tiny.processor(), from_scratch=True)
    for name, weight in model.encoder.named_parameters():
        assert weight.ndim == 1 or not torch.equal(weight, pretrained.get_parameter(name)), name


def test_findings_loss_masks_unknowns_and_weights_positives(batch):
    model = tiny_classifier.model(class_weights={"Cardiomegaly": 3.0}).eval()
    labels = torch.tensor([[1, 1, -1], [0, 0, -1], [-1, -1, -1], [-1, 1, 0]])
    output = model(batch["pixel_values"], labels)
    p = output.logits.sigmoid()
    terms = [p[0, 0].log(), 3 * p[0, 1].log(), (1 - p[1, 0]).log(), (1 - p[1, 1]).log()]
    terms += [3 * p[3, 1].log(), (1 - p[3, 2]).log()]
    torch.testing.assert_close(output.loss, -sum(terms) / 6)
    torch.testing.assert_close(model(batch["pixel_values"], labels.where(labels >= 0, torch.nan)).loss, output.loss)
    assert model(batch["pixel_values"], torch.full((4, 3), -1)).loss == 0


def test_class_loss_masks_unknowns_and_weights_classes(batch):
    model = tiny_classifier.model(exclusive=True, class_weights={"Emphysema": 4.0}).eval()
    output = model(batch["pixel_values"], torch.tensor([2, -100, 0, -1]))
    p = output.logits.log_softmax(1)
    torch.testing.assert_close(output.loss, -(4 * p[0, 2] + p[2, 0]) / 2)
    assert model(batch["pixel_values"], torch.full((4,), -100)).loss == 0


def test_targets_and_balanced_weights():
    columns = {"emphysema": [1, 0, 0, 0, -1], "pleural_effusion": [0, 0, 0, None, 0], "Cardiomegaly": [1, 1, 0, 0, 1]}
    rows = Dataset.from_dict({"volume": list("abcde"), "class": ["b", "a", "", "b", "b"], **columns})
    findings, classes = tiny_classifier.processor(), tiny_classifier.processor(labels=["b", "a"], exclusive=True)
    assert findings.targets(rows).tolist() == [[0, 1, 1], [0, 1, 0], [0, 0, 0], [-1, 0, 0], [0, 1, -1]]
    assert findings.balanced_weights(rows) == {"Cardiomegaly": 2 / 3, "Emphysema": 3.0}
    assert classes.targets(rows).tolist() == [0, 1, -100, 0, 0]
    assert classes.balanced_weights(rows) == {"b": 2 / 3, "a": 2.0}
    with pytest.raises(ctvlp.InputError, match=r"no column 'Emphysema'.*ctvlp label"):
        findings.targets(rows.remove_columns("emphysema"))
    with pytest.raises(ctvlp.InputError, match="has the class 'b'"):
        tiny_classifier.processor(labels=["a", "c"], exclusive=True).targets(rows)


@pytest.mark.parametrize(
    "label", ["Left effusion", "effusion_right", "RightEffusion", "Effusion (L)", "RUL nodule", "Middle lobe collapse"]
)
def test_sided_names(label):
    assert names_a_side(label)


@pytest.mark.parametrize(("label", "is_mirrored"), [("Left pleural effusion", False), ("Bright cleft", True)])
def test_a_sided_label_is_never_mirrored(label, is_mirrored, phantoms):
    augmentation = {"flip_left_right": 1.0, "reorient": float(not is_mirrored)}
    processor = tiny_classifier.processor(labels=["Emphysema", label], augmentation=augmentation)
    cache, row = VolumeCache(processor.feature_extractor), phantoms["train"][0] | {"report": "The liver is normal."}
    for seed in range(4):
        study = processor.load_study(row, cache, np.random.default_rng(seed))
        assert torch.equal(study.voxels, study.scan.voxels.flip(-1) if is_mirrored else study.scan.voxels)


def test_a_probe_trains_on_stored_features(phantoms, tmp_path):
    model = tiny_classifier.model(freeze_vision=True)
    processor = tiny_classifier.processor(augmentation={"shift": 0.3})
    classifier, rows = Classifier(model, processor), phantoms["train"]
    features = classifier.features(rows)
    plain = [VolumeCache(processor.feature_extractor).load(row) for row in rows]
    torch.testing.assert_close(model(image_embeds=features[:]["image_embeds"]).logits, classifier.logits(plain))
    assert torch.equal(features[:]["labels"], processor.targets(rows))

    trainer = Trainer(model, arguments(tmp_path, max_steps=20), train_dataset=features, eval_dataset=features)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    with pytest.raises(ctvlp.InputError, match="stored features cannot train"):
        tiny_classifier.model().train()(**features[:4])


def test_calibration_is_saved_used_and_dropped_by_training(phantoms, scans, batch, tmp_path):
    model, processor = tiny_classifier.model(), tiny_classifier.processor()
    classifier = Classifier(model, processor)
    classifier.calibrate(phantoms["train"])
    name = next(iter(model.config.thresholds))  # random weights rank only some findings better than chance
    slope, offset = model.config.calibration[name]
    expected = (slope * classifier.logits(scans)[0, tiny.FINDINGS.index(name)].double() + offset).sigmoid().item()
    pipeline("ct-classification", model=model, processor=processor).save_pretrained(tmp_path)

    classify, scan = pipeline("ct-classification", model=str(tmp_path)), phantoms["train"][0]["volume"]
    present = expected >= classifier.thresholds[name]
    assert classify(scan, name.lower(), decisions=True) == [
        {"label": name, "score": pytest.approx(expected, abs=1e-6), "present": present, "notes": ANY}
    ]
    first, _ = classify([scan, phantoms["train"][1]], batch_size=2)
    assert [list(entry) for entry in first] == [["label", "score", "notes"]] * 3
    assert [entry["score"] for entry in first] == sorted((entry["score"] for entry in first), reverse=True)

    with pytest.warns(ctvlp.InputWarning, match="stale"):
        model.train()(**batch)
    assert model.eval().config.calibration == model.config.thresholds == {}


def test_decisions():
    findings = Classifier(tiny_classifier.model(thresholds={"Cardiomegaly": 0.2}), tiny_classifier.processor())
    classes = Classifier(tiny_classifier.model(exclusive=True), tiny_classifier.processor())
    scores = torch.tensor([[0.45, 0.2, 0.35], [0.1, 0.15, 0.75]], dtype=torch.float64)
    with pytest.raises(ctvlp.InputError, match="no threshold"):
        findings.decisions(scores)
    assert findings.decisions(scores, default=0.5).tolist() == [[False, True, False], [False, False, True]]
    assert classes.decisions(scores).tolist() == [[True, False, False], [False, False, True]]


def test_a_processor_with_other_labels_is_refused(phantoms):
    processor = tiny_classifier.processor(labels=tiny.FINDINGS[::-1])
    with pytest.raises(ctvlp.InputError, match="or their order, differ"):
        tiny_classifier.model()(**ctvlp.StudyCollator(processor)([phantoms["train"][0]]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labels": []}, "one or more findings"),
        ({"labels": ["a", "a"]}, "different names"),
        ({"labels": ["a"], "exclusive": True}, "two or more classes"),
        ({"lora_rank": 2, "freeze_vision": True}, "0 in a probe"),
        ({"lora_rank": -1}, "0 or more"),
        ({"class_weights": {"Emphysem": 2.0}}, "labels out of"),
        ({"class_weights": {"Emphysema": 0.0}}, "above 0"),
        ({"class_weights": "auto"}, "balanced, null"),
        ({"calibration": {"Emphysema": [-1.0, 0.0]}}, "slope above 0"),
        ({"freeze": True}, "no setting 'freeze'"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ctvlp.InputError, match=message):
        tiny_classifier.model(**settings)


def test_bad_labels_and_encoders(batch):
    for model, labels in [
        (tiny_classifier.model(), torch.zeros(4)),
        (tiny_classifier.model(), torch.full((4, 3), 2)),
        (tiny_classifier.model(exclusive=True), torch.full((4,), 3)),
    ]:
        with pytest.raises(ctvlp.InputError, match="`labels` is"):
            model(batch["pixel_values"], labels)
    with pytest.raises(ctvlp.InputError, match="balanced_weights"):
        tiny_classifier.model(class_weights="balanced")(**batch)
    with pytest.raises(ctvlp.InputError, match="cannot be built on a ct_classifier"):
        CTClassifierModel.from_encoder(tiny_classifier.model())


def test_from_a_folder(trained, tmp_path):
    model, processor = CTClassifierModel.from_encoder(trained), CTClassifierProcessor.from_encoder(trained)
    assert model.config.labels == processor.settings.labels == AutoProcessor.from_pretrained(trained).settings.findings
    model.save_pretrained(tmp_path)
    assert str(trained.parents[1]) not in (tmp_path / "config.json").read_text()
    with pytest.raises(ctvlp.InputError, match=f"ctvlp train classifier --from {trained}"):
        pipeline("ct-classification", model=str(trained))
