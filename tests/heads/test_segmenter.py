"""The model, its training and its commands."""

import json
import math
import re
import shutil
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from transformers import AutoModel, AutoProcessor, Trainer, TrainingArguments, pipeline

import ctvlp
from ctvlp.tasks.segmentation import CTSegmenterConfig, CTSegmenterModel
from ctvlp.tasks.segmentation.evaluation import segmentation_table
from ctvlp.tasks.segmentation.pipeline import Segmenter
from ctvlp.training import load_recipe, train
from tests import tiny
from tests.heads import segmenter_anatomy as balls
from tests.heads import tiny_segmenter

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory, trained, phantom_manifest):
    folder = tmp_path_factory.mktemp("segmenter") / "model"
    recipe = load_recipe("segmenter", "small", tiny_segmenter.assignments()[1::2])
    train(recipe, [phantom_manifest], folder, start=trained)
    return folder


@pytest.mark.parametrize(
    ("backbone", "changes"),
    [
        ("resnet", {}),
        ("resnet", {"depth": 50, "max_pool": True}),
        ("resnet", {"stem_stride": 1}),
        ("vit", {}),
        ("vit", {"patch_size": [1, 14, 32], "num_hidden_layers": 6}),
    ],
)
def test_any_tower_gives_a_logit_for_every_voxel_and_a_gradient_for_every_weight(backbone, changes):
    vision = tiny.BACKBONES[backbone] | changes
    config = CTSegmenterConfig(encoder_config={"vision_config": vision, "text_config": tiny.TEXT}, decoder_width=2)
    model = CTSegmenterModel(config).train()
    output = model(torch.rand(2, 1, 7, 18, 33), torch.randint(2, (2, 7, 18, 33)))
    assert output.logits.shape == (2, 2, 7, 18, 33)
    output.loss.backward()
    assert [name for name, gradient in tiny.gradients(model).items() if gradient is None] == []


@pytest.mark.parametrize("method", tiny.NAMES)
def test_the_tower_is_the_pretrained_one(method):
    encoder = tiny.model(method)
    for scratch in (False, True):
        model = CTSegmenterModel.from_encoder(encoder, {1: "nodule"}, from_scratch=scratch)
        own, pretrained = (side.vision_model.network.conv1.weight for side in (model.encoder, encoder))
        assert torch.equal(own, pretrained) != scratch


def test_the_loss_is_dice_plus_cross_entropy_over_sparse_ids():
    model, labels = tiny_segmenter.model().eval(), torch.randint(9, (2, 8, 8, 8))
    output = model(torch.rand(2, 1, 8, 8, 8), labels)
    truth = torch.stack([(labels != 3) & (labels != 6), labels == 3, labels == 6], dim=1)
    chances, voxels = output.logits.softmax(1), (0, 2, 3, 4)
    dice = 1 - (2 * (chances * truth).sum(voxels) / (chances + truth).sum(voxels))[1:].mean()
    assert math.isclose(output.losses["dice"].item(), dice.item(), rel_tol=1e-4)
    assert math.isclose(output.loss.item(), (dice - chances[truth].log().mean()).item(), rel_tol=1e-4)


@pytest.mark.parametrize("backbone", tiny.BACKBONES)
def test_it_learns_under_a_plain_trainer_and_reloads(backbone, tmp_path):
    rows = Dataset.from_list([balls.saved_row(tmp_path)] * 4)
    model = tiny_segmenter.model(backbone=backbone, labels=balls.LABELS, decoder_width=8)
    processor = balls.processor((8, 8, 8), (2, 2, 2), patches={"flip": 0})
    settings = {"max_steps": 80, "learning_rate": 0.02, "save_strategy": "no", "use_cpu": True, "report_to": "none"}
    args = TrainingArguments(tmp_path / "model", remove_unused_columns=False, disable_tqdm=True, **settings)
    trainer = Trainer(model, args, ctvlp.StudyCollator(processor), rows, processing_class=processor)
    trainer.train()
    trainer.save_model()
    assert segmentation_table(Segmenter(model, processor), rows.select([0]))["dice"].min() > 0.7
    result = pipeline("ct-segmentation", str(tmp_path / "model"))(rows[0])
    assert result["labels"] == balls.LABELS
    assert np.array_equal(result["mask"].array, Segmenter(model, processor).segment(balls.anatomy()[0]).array)


def test_a_run_loads_through_the_auto_classes(segmenter, phantoms):
    model, processor = AutoModel.from_pretrained(segmenter), AutoProcessor.from_pretrained(segmenter)
    named = {int(label): name for label, name in json.loads(phantoms["test"][0]["segmentation_labels"]).items()}
    assert model.config.labels == processor.settings.labels == named
    assert load_recipe(segmenter / "recipe.yaml").model["labels"] == named
    assert model.config.trained_on["only_phantoms"]
    scans = phantoms["test"]["volume"][:2]
    inputs = processor(scans, return_tensors="pt")
    assert inputs.pixel_values.shape[2:] == tuple(np.max([processor.resample(s).voxels.shape for s in scans], 0))
    assert model(**inputs).logits.shape == (2, 8, *inputs.pixel_values.shape[2:])
    results = pipeline("ct-segmentation", str(segmenter))(scans, batch_size=2)
    assert [result["mask"].array.shape for result in results] == [nibabel.load(scan).shape for scan in scans]


def test_segment_writes_the_mask_and_its_volumes(cli, segmenter, phantoms, tmp_path):
    scan, out = shutil.copy(phantoms["test"][0]["volume"], tmp_path), tmp_path / "mask.nii.gz"
    ran = cli("segment", segmenter, scan, "--out", out, "--json")
    mask, image = nibabel.load(out), nibabel.load(scan)
    assert mask.shape == image.shape and np.allclose(mask.affine, image.affine)
    for label, name in ran.json["labels"].items():
        expected = (mask.get_fdata() == int(label)).sum() * np.prod(image.header.get_zooms()) / 1000
        assert ran.json["volumes_ml"][name] == pytest.approx(expected, rel=1e-4)
    assert "Lung nodule" in cli("segment", segmenter, scan, "--out", out, "--overwrite").stdout
    for arguments, message in [
        ([out], "already exists"),
        ([scan, "--overwrite"], "is or holds the input"),
        ([tmp_path / "mask.png"], "NIfTI"),
        ([out, "--overwrite", "--overlap", 1], "less than 1"),
    ]:
        ran = cli("segment", segmenter, scan, "--out", *arguments)
        assert ran.code == 2 and message in ran.stderr


def test_a_model_without_the_head_is_told_the_command(cli, trained, tmp_path):
    (tmp_path / "scan.nii.gz").touch()
    ran = cli("segment", trained, tmp_path / "scan.nii.gz", "--out", tmp_path / "mask.nii.gz")
    assert ran.code == 2 and f"ctvlp train segmenter --from {trained}" in ran.stderr
    with pytest.raises(ctvlp.InputError, match="ctvlp train segmenter --from"):
        pipeline("ct-segmentation", str(trained))


@pytest.fixture
def train_on_balls(cli, trained, tmp_path):
    rows = pd.DataFrame([balls.saved_row(tmp_path, name, patient=name, split="train") for name in "abc"])

    def run(change=lambda table: table, names=None, **more):
        change(rows).to_csv(tmp_path / "manifest.csv", index=False)
        (tmp_path / "manifest.json").write_text(json.dumps({"segmentation_labels": names}))
        settings = {"processor__spacing": balls.axes(2, 2, 2), "training__max_steps": 1} | more
        paths = "--from", trained, "--data", tmp_path / "manifest.csv", "--out", tmp_path / "model"
        return cli("train", "segmenter", *paths, *tiny_segmenter.assignments(**settings))

    return run


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, {7: "label 7", 300: "label 300"}, "No patch is mirrored"),
        ({"names": {0: "background", 7: "stone"}}, {7: "stone"}, "also hold the ids [300]"),
        ({"names": {7: "stone", 8: "cyst"}}, {7: "stone", 8: "cyst"}, "No training mask holds cyst"),
        ({"names": balls.LABELS, "model__labels": {300: "kidney"}}, {300: "kidney"}, "Segmenting kidney (300)"),
    ],
)
def test_where_the_labels_come_from(train_on_balls, tmp_path, options, labels, message):
    warnings.simplefilter("default", ctvlp.InputWarning)
    assert message in train_on_balls(**options).stderr
    assert CTSegmenterConfig.from_pretrained(tmp_path / "model").labels == labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": lambda rows: rows.drop(columns="segmentation")}, "then run: ctvlp train segmenter --from"),
        ({"change": lambda rows: rows.assign(segmentation=rows["volume"])}, "is not a label map"),
        ({"names": {1: "liver"}}, "hold the ids [7, 300]"),
        ({"names": {7: "kidney", 300: "kidney"}}, "several ids are named 'kidney'"),
        ({"processor__spacing": "null"}, "needs a fixed spacing"),
        ({"processor__patches__flips": 1}, "processor.patches.flips"),
        ({"processor__patches__flip": 2}, "Give 0 to 1"),
        ({"processor__augmentation__shift": 0.1}, "processor.patches"),
        ({"model__labels": {"liver": 1}}, "Give names by id"),
    ],
)
def test_bad_training_input(train_on_balls, tmp_path, options, message):
    ran = train_on_balls(**options)
    assert ran.code == 2 and message in ran.stderr
    assert not (tmp_path / "model").exists()


def test_the_manuals_snippets(trained, phantom_manifest, segmenter, phantoms, tmp_path, monkeypatch):
    demo = shutil.copytree(phantom_manifest.parent, tmp_path / "ctvlp-demo")
    for source, target in ((trained, demo / "model"), (segmenter, tmp_path / "segmenter")):
        shutil.copytree(source, target)
    shutil.copy(phantoms["test"][0]["volume"], tmp_path / "scan.nii.gz")
    page = (Path(__file__).parents[2] / "docs" / "how-to" / "segmentation.md").read_text()
    monkeypatch.chdir(tmp_path)
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, {})
    assert (tmp_path / "mask.nii.gz").exists() and (tmp_path / "my-segmenter" / "config.json").exists()


def test_averaging_half_turns_makes_the_answer_turn_with_the_window():
    model, windows = tiny_segmenter.model().eval(), 500 * torch.randn(1, 1, 16, 24, 24)

    def mismatch(**settings):
        predict = Segmenter(model, tiny_segmenter.processor(**settings))._probabilities
        torch.testing.assert_close(predict(windows).sum(1), torch.ones(1, 16, 24, 24))
        return (predict(windows.flip(2, 4)).flip(2, 4) - predict(windows)).abs().max()

    assert mismatch(average_turns=True) < 1e-6 < 1e-4 < mismatch()
    with pytest.raises(ctvlp.InputError, match="left and right"):
        tiny_segmenter.processor(average_turns=True, labels={1: "left kidney", 2: "right kidney"})
