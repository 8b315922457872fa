"""What holds for every method, on either backbone."""

import json

import pytest
import torch
from transformers import AutoModel, AutoProcessor, Trainer, TrainingArguments, pipeline

import ctvlp
from ctvlp.evaluation import evaluate
from tests import tiny

pytestmark = [
    pytest.mark.parametrize("name", tiny.NAMES),
    pytest.mark.filterwarnings("ignore:This model was trained only on synthetic"),
]
either_backbone = pytest.mark.parametrize("backbone", tiny.BACKBONES)


@pytest.fixture
def batch(name, phantoms, text_encoder):
    return tiny.batch(name, phantoms["train"].select(range(12)), text_encoder)


def first(batch, count):
    return {key: value[:count] if torch.is_tensor(value) else value for key, value in batch.items()}


@either_backbone
def test_from_a_config_through_a_plain_trainer_to_pipelines_and_evaluation(
    name, backbone, phantoms, phantom_manifest, text_encoder, tmp_path
):
    model = tiny.model(name, backbone)
    processor, data = tiny.prepared(name, phantoms, text_encoder)
    args = TrainingArguments(
        tmp_path / "run", max_steps=2, learning_rate=1e-2, remove_unused_columns=False, use_cpu=True, save_strategy="no"
    )
    collator = ctvlp.StudyCollator(processor)
    trainer = Trainer(model, args, collator, data["train"], data["validation"], processing_class=processor)
    before = model.visual_projection.weight.clone()
    trainer.train()
    assert not torch.equal(before, model.visual_projection.weight)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"] > 0
    assert [array.shape for array in trainer.predict(data["test"]).predictions] == [(6, 16), (6, 16)]

    trainer.save_model(tmp_path / "model")
    loaded, loaded_processor = (auto.from_pretrained(tmp_path / "model") for auto in (AutoModel, AutoProcessor))
    assert (type(loaded), type(loaded_processor)) == (type(model), type(processor))
    assert tiny.gradients(loaded).keys() == tiny.gradients(model).keys()
    assert text_encoder not in "".join(path.read_text() for path in (tmp_path / "model").glob("*.json"))
    scans, reports = data["test"]["volume"][:2], data["test"]["report"][:3]
    with torch.no_grad():
        expected = model.eval()(**processor(images=scans, text=reports, return_tensors="pt"))
        out = loaded(**loaded_processor(images=scans, text=reports, return_tensors="pt"))
    torch.testing.assert_close(dict(out), dict(expected))
    assert out.logits_per_image.shape == (2, 3)
    torch.testing.assert_close(out.image_embeds.norm(dim=1), torch.ones(2))

    scores = pipeline("ct-zero-shot", tmp_path / "model")(scans[0], burden=True)
    assert {score["label"] for score in scores} == set(tiny.FINDINGS)
    prompts = processor(
        images=scans[0], text=["Emphysema is present.", "Emphysema is not present."], return_tensors="pt"
    )
    emphysema = next(score["score"] for score in scores if score["label"] == "Emphysema")
    assert emphysema == pytest.approx(model(**prompts).logits_per_image.softmax(1)[0, 0].item(), abs=1e-4)
    embed = pipeline("ct-feature-extraction", tmp_path / "model", return_tensors=True)
    torch.testing.assert_close(embed([scans[0], {"text": reports[0]}]), [out.image_embeds[0], out.text_embeds[0]])
    evaluate([tmp_path / "model"], [phantom_manifest], tmp_path / "evaluation")
    metrics = json.loads((tmp_path / "evaluation" / "metrics.json").read_text())
    every = torch.stack(embed([*data["test"]["volume"][:], *({"text": text} for text in data["test"]["report"][:])]))
    nearest = (every[6:] @ every[:6].T).argmax(1).tolist()
    hits = [
        data["test"]["report"][found] == report
        for found, report in zip(nearest, data["test"]["report"][:], strict=True)
    ]
    assert metrics["retrieval"]["text_to_volume"]["recall_at_1"] == pytest.approx(sum(hits) / 6)


@either_backbone
def test_every_weight_learns_and_the_loss_is_the_sum_of_its_terms(name, backbone, batch):
    model = tiny.model(name, backbone, freeze_vision=False).train()
    out = model(**batch)
    out.loss.backward()
    assert "statement" in out.losses
    torch.testing.assert_close(out.loss, sum(out.losses.values()))
    assert all(term > 0 for term in out.losses.values())
    idle = [key for key, gradient in tiny.gradients(model).items() if gradient is None or not gradient.any()]
    assert [key for key in idle if not key.startswith("burden.findings.")] == []  # of findings that no phantom has


def test_the_loss_falls(name, batch):
    model = tiny.model(name).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(15):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("count", [1, 12])
@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_finite_in_bf16_and_for_a_batch_of_one(name, batch, count, precision):
    model = tiny.model(name, "resnet" if precision == "float32" else "vit").train()
    model.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        loss = model(**first(batch, count)).loss
    loss.backward()
    assert loss.isfinite()
    assert all(gradient is not None and gradient.isfinite().all() for gradient in tiny.gradients(model).values())


def test_micro_batches_give_the_whole_batch_s_loss_and_gradient(name, batch):
    results = []
    for size in (None, 5):
        model = tiny.model(name, freeze_vision=False, micro_batch_size=size).eval()
        loss = model(**batch).loss
        loss.backward()
        results.append((loss, tiny.gradients(model)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_reconstructions_of_one_scan_are_not_each_other_s_negatives(name, phantoms, text_encoder):
    twins = tiny.batch(name, phantoms["test"].select([0, 0]), text_encoder)
    model = tiny.model(name, statement_weight=0.0, **({"initial_bias": 0.0} if name == "ct_siglip" else {})).eval()
    alone = model(**first(twins, 1)).loss
    torch.testing.assert_close(model(**twins).loss, alone)
    assert model(**twins | {"study_ids": torch.tensor([1, 2])}).loss > alone + 0.01


def test_a_term_that_lacks_its_input_is_an_error(name, batch):
    bare = {key: batch[key] for key in ("pixel_values", "input_ids", "attention_mask")}
    with pytest.raises(ctvlp.InputError, match="StudyCollator"):
        tiny.model(name)(**bare, return_loss=True)


@pytest.mark.parametrize("tower", ["vision", "text"])
def test_a_frozen_tower_stays_as_it_was_after_loading(name, tower, batch, tmp_path):
    tiny.model(name, **{"freeze_vision": False, f"freeze_{tower}": True}).save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    model(**batch).loss.backward()
    torch.optim.AdamW(model.parameters(), 0.1).step()
    changed = {key.split(".")[0] for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed & {"vision_model", "text_model"} == {"vision_model", "text_model"} - {f"{tower}_model"}
