"""What is particular to each method."""

import logging
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModel, GPT2Config, GPT2Model

import ctvlp
from ctvlp.models.methods.scale_vlp import knowledge
from ctvlp.models.methods.spectrum.modeling_spectrum import PATIENCE
from ctvlp.models.methods.t3d.modeling_t3d import cut_crops
from tests import tiny

NO_BURDEN = {"study_burden_weight": 0, "organ_burden_weight": 0}
TERMS = ("delta", "direction", "endpoint", "composition")


def only(*terms):
    weights = {f"{term}_weight": float(term in terms) for term in TERMS}
    return (
        "spectrum",
        weights,
        {"global", "organ", *(f"{scope}_{term}" for scope in ("study", "organ") for term in terms)},
    )


@pytest.mark.filterwarnings("ignore:Multi-view alignment alone")
@pytest.mark.parametrize(
    ("name", "settings", "terms"),
    [
        ("t3d", {"multi_view_weight": 0}, {"global"}),
        ("t3d", {"text_informed": False}, {"global", "multi_view"}),
        ("t3d", {"cluster_head": "linear"}, {"global", "multi_view"}),
        *(("t3d", {"num_crops": n, "num_refiner_layers": n - 1 or 1}, {"global", "multi_view"}) for n in (1, 2, 4)),
        ("t3d", {"global_weight": 0}, {"multi_view"}),
        ("t3d", {"global_weight": 0, "text_informed": False}, {"multi_view"}),
        ("spectrum", NO_BURDEN, {"global", "organ"}),
        ("spectrum", NO_BURDEN | {"organ_weight": 0}, {"global"}),
        ("spectrum", {"organ_weight": 0, "organ_burden_weight": 0}, {"global", *(f"study_{term}" for term in TERMS)}),
        *(only(*TERMS[:count]) for count in (1, 2, 3)),
        only("endpoint"),
        only("composition"),
        *(("spectrum", {"aligner": aligner}, only(*TERMS)[2]) for aligner in ("blind", "none")),
        ("scale_vlp", {"use_spatial": False}, {"knowledge"}),
        ("scale_vlp", {"use_knowledge": False, "saliency": "uniform", "standardize_tokens": True}, {"spatial"}),
        ("scale_vlp", {"use_spatial": False, "use_knowledge": False}, {"plain"}),
    ],
)
def test_each_ablation_has_its_terms_and_leaves_no_parameter_out(name, settings, terms, phantoms, text_encoder):
    model = tiny.model(name, statement_weight=0.0, **settings).train()
    out = model(**tiny.batch(name, phantoms["train"].select(range(6)), text_encoder))
    out.loss.backward()
    assert set(out.losses) == terms
    assert [key for key, gradient in tiny.gradients(model).items() if gradient is None] == []


def test_multi_view_alignment_alone_warns_that_it_aligns_no_text():
    with pytest.warns(ctvlp.InputWarning, match="chance"):
        tiny.model("t3d", global_weight=0, statement_weight=0)


def test_crops_are_cut_where_they_were_drawn():
    volumes = torch.arange(2 * 4 * 6 * 8.0).view(2, 1, 4, 6, 8)
    positions = torch.tensor([[[0, 0, 0], [0.999, 0.999, 1.0]], [[0.5, 0, 0.5], [0, 0, 0]]])
    expected = [
        volumes[0, :, :2, :3, :4],
        volumes[0, :, 2:, 3:, 4:],
        volumes[1, :, 1:3, :3, 2:6],
        volumes[1, :, :2, :3, :4],
    ]
    assert torch.equal(cut_crops(volumes, positions, 0.5), torch.stack(expected))


def test_crops_read_their_own_report_without_its_padding(phantoms, text_encoder):
    model, batch = tiny.model("t3d").eval(), tiny.batch("t3d", phantoms["train"].select(range(3)), text_encoder)

    def crops(**changes):
        return model.encode_batch({key: value for key, value in (batch | changes).items() if key != "return_loss"})[
            "crops"
        ]

    batch["attention_mask"][:, 20:] = 0
    padded, other = batch["input_ids"].clone(), batch["input_ids"].clone()
    padded[:, 20:], other[0, 1:20] = 7, 7
    torch.testing.assert_close(crops(input_ids=padded), crops())
    assert ((crops(input_ids=other) - crops()).abs().amax((1, 2)) > 1e-4).tolist() == [True, False, False]


@pytest.mark.parametrize("settings", [{}, {"micro_batch_size": 2}])
def test_batchnorm_statistics_come_from_one_pass_over_whole_volumes(settings, phantoms, text_encoder):
    batch = tiny.batch("t3d", phantoms["train"].select(range(4)), text_encoder)
    model, plain = tiny.model("t3d", **settings).train(), tiny.model("t3d").train()
    model(**batch).loss.backward()
    for volumes in batch["pixel_values"].split(settings.get("micro_batch_size", 4)):
        plain.vision_model(volumes)
    torch.testing.assert_close(model.vision_model.network.bn1.running_mean, plain.vision_model.network.bn1.running_mean)


@pytest.mark.parametrize("backbone", tiny.BACKBONES)
def test_micro_batches_change_a_training_step_only_through_batchnorm(backbone, phantoms, text_encoder):
    batch = tiny.batch("ct_clip", phantoms["train"].select(range(6)), text_encoder)

    def step(size, normalised_together):
        model = tiny.model("ct_clip", backbone, micro_batch_size=size).train()
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm3d):
                layer.forward = partial(in_groups, layer.forward, normalised_together)
        (loss := model(**batch).loss).backward()
        return loss, tiny.gradients(model)

    def in_groups(forward, size, features):
        return torch.cat([forward(group) for group in features.split(size)])

    in_micro_batches = step(3, 3)
    torch.testing.assert_close(in_micro_batches, step(None, 3), rtol=1e-3, atol=1e-4)
    assert torch.isclose(in_micro_batches[0], step(None, 6)[0], rtol=1e-4) == (backbone == "vit")


def test_the_linear_head_needs_a_cluster_for_each_pair(phantoms, text_encoder):
    with pytest.raises(ctvlp.InputError, match="num_clusters"):
        tiny.model("t3d", cluster_head="linear", num_clusters=2)(**tiny.batch("t3d", phantoms["test"], text_encoder))


def test_spectrum_without_masks_or_relations_trains_says_so_and_warns(phantoms, text_encoder, caplog):
    rows = phantoms["train"].select(range(2)).select_columns(["volume", "patient", "study"])
    with caplog.at_level(logging.INFO, "ctvlp"):
        batch = tiny.batch("spectrum", rows.add_column("report", ["No pleural effusion."] * 2), text_encoder)
    assert "2 of 2 studies have no organ mask" in caplog.text
    model = tiny.model("spectrum", "vit").train()
    out = model(**batch)
    out.loss.backward()
    assert {name for name, term in out.losses.items() if term != 0} == {"global", "statement", "overlap"}
    assert out.statistics["relations"] == out.statistics["studies_with_organs"] == 0
    assert all(gradient is not None and gradient.isfinite().all() for gradient in tiny.gradients(model).values())
    with pytest.warns(ctvlp.InputWarning, match="shared_finding"):
        for _ in range(PATIENCE):
            model(**batch)


def test_spectrum_takes_labels_where_present_and_the_parser_s_otherwise():
    processor, report = tiny.processor("spectrum"), "Large pleural effusion. Mild emphysema. No cardiomegaly."

    def burdens(**labels):
        return processor.burdens({"report": report} | labels)

    assert burdens()["Pleural effusion"][0] > burdens()["Emphysema"][0] > burdens()["Cardiomegaly"][0] == 0
    assert burdens(Pleural_effusion=-1) == burdens(Pleural_effusion=1) == burdens()
    assert burdens(Pleural_effusion=0)["Pleural effusion"] == (0, 0)
    burden, confidence = burdens(Cardiomegaly=1)["Cardiomegaly"]
    assert burden > 0
    assert 0 < confidence < burdens()["Emphysema"][1]
    assert len(processor.settings.finding_organs) == 16


def test_spectrum_refuses_a_processor_with_other_organs(phantoms, text_encoder):
    batch = tiny.batch("spectrum", phantoms["test"], text_encoder, organs=["heart", "lung", "esophagus", "aorta"])
    with pytest.raises(ctvlp.InputError, match="finding_organs"):
        tiny.model("spectrum")(**batch)


def test_organ_embeddings_see_only_their_organ_however_thin(phantoms):
    model, row = tiny.model("spectrum", "vit").eval(), phantoms["test"][0]
    inputs = tiny.processor("spectrum")(
        images=[row["volume"]], text="x", masks=[row["organ_mask"]], return_tensors="pt"
    )
    out = model(**inputs)
    assert out.organ_valid.all()
    torch.testing.assert_close(out.organ_embeds.norm(dim=-1), torch.ones(1, 4))

    masks = torch.zeros(1, 4, 16, 24, 24, dtype=torch.bool)
    masks[0, 2, 3, 3, 3] = masks[0, 0, 15, 23, 23] = True
    vision = model.encode_image(inputs["pixel_values"])
    changed = vision.feature_map.clone()
    changed[0, 0, -1, -1, -1] += 5
    (before, valid), (after, _) = (model._pool_organs(v, masks) for v in (vision, vision._replace(feature_map=changed)))
    assert valid.tolist() == [[True, False, True, False]]
    assert torch.equal(before[0, 2], after[0, 2])
    assert not torch.allclose(before[0, 0], after[0, 0])


def test_burden_terms_teach_the_order_and_grade_a_scan_alone(phantoms, text_encoder, tmp_path):
    words = ["Trace", "Small", "Moderate", "Large", "No"]
    rows = phantoms["test"].select(range(5)).select_columns(["volume", "patient", "study", "split", "organ_mask"])
    batch = tiny.batch(
        "spectrum", rows.add_column("report", [f"{word} pleural effusion." for word in words]), text_encoder
    )
    model = tiny.model("spectrum", "vit", min_gap=0.1, direction_margin=1.0).train()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)
    order = model.burden_order(batch, "Pleural effusion")
    assert order[:4].argsort().tolist() == [0, 1, 2, 3]
    assert (order[0], order[3], bool(order[4].isnan())) == (0, 1, True)
    embeds = model(**batch).image_embeds
    grades = model.grade(embeds, "pleural effusion")
    assert grades[:2].max() < grades[2:4].min()
    assert model.grade(embeds, "Emphysema") is None


def test_a_collapsed_burden_head_shows_in_the_log_and_grades_nothing(phantoms, text_encoder):
    model = tiny.model("spectrum", "vit").train()
    model.burden.vision_projector[-1].weight.data.zero_()
    model.burden.vision_projector[-1].bias.data.fill_(1)
    batch = tiny.batch("spectrum", phantoms["train"], text_encoder)
    for _ in range(3):
        out = model(**batch)
    assert out.statistics["relations"] > 0
    assert out.statistics["burden_gap"] == 0
    assert all(model.grade(out.image_embeds, finding) is None for finding in model.findings)


def test_a_random_frozen_tower_does_not_pass_in_silence(phantoms, text_encoder):
    model = tiny.model("scale_vlp", "vit", allow_random_frozen_tower=False).train()
    with pytest.warns(ctvlp.InputWarning, match="never trained"):
        model(**tiny.batch("scale_vlp", phantoms["test"], text_encoder))


def test_knowledge_is_the_mean_state_of_any_model_and_is_computed_once(tmp_path, monkeypatch):
    folder, tokenizer = tmp_path / "causal", tiny.tokenizer()
    model = GPT2Model(GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=2, n_positions=96)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    long = "There is emphysema. " * 60
    reports = ["No effusion.", "There is mild emphysema.", long, long + "Severe cardiomegaly.", "No effusion."]
    vectors = knowledge.knowledge_vectors(str(folder), reports)
    for index in (0, 1, 4):
        states = model(tokenizer(reports[index], return_tensors="pt").input_ids).last_hidden_state
        np.testing.assert_allclose(vectors[index], states[0].mean(0).detach(), atol=1e-5)
    assert np.abs(vectors[2] - vectors[3]).max() > 1e-4

    with monkeypatch.context() as patch:
        patch.setattr(knowledge.text_tower, "load_text_encoder", None)
        assert np.array_equal(knowledge.knowledge_vectors(str(folder), reports[::-1]), vectors[::-1])
    shutil.rmtree(folder)
    GPT2Model(model.config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert not np.allclose(knowledge.knowledge_vectors(str(folder), reports), vectors)


def test_scale_vlp_without_prepare_says_to_call_it(phantoms):
    batch = ctvlp.StudyCollator(tiny.processor("scale_vlp"))(phantoms["test"].to_list())
    with pytest.raises(ctvlp.InputError, match=r"`knowledge`.*ctvlp\.prepare"):
        tiny.model("scale_vlp")(**batch)
