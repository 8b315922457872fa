"""What is saved is what is loaded, by every loader."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

import ctvlp
from ctvlp.models.loading import load_model, load_processor
from ctvlp.models.text_reader import Reader
from tests import tiny
from tests.heads import tiny_classifier, tiny_reporter

pytestmark = pytest.mark.filterwarnings("ignore:This model was trained only on synthetic")
STORED = Path(__file__).parents[1] / "stored"
SCANS = torch.rand(2, 1, 16, 24, 24, generator=torch.Generator().manual_seed(0))
VIT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def copy_of(name, tmp_path):
    return Path(shutil.copytree(STORED / name, tmp_path / name))


def rewrite(file, drop=None, add=None):
    weights = {name: tensor for name, tensor in load_file(file).items() if not (drop and drop in name)}
    save_file(weights | ({add: torch.ones(16)} if add else {}), file, {"format": "pt"})


def embeds(model):
    return model.eval().get_image_features(SCANS).pooler_output


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("t3d", "crop_encoder.norm"),
        ("ct_siglip", "logit_bias"),
        ("scale_vlp", "vision_head.norm"),
        ("ct_classifier", "classifier.bias"),
        ("ct_segmenter", "decoder.output"),
        ("ct_reporter", "projector.cells.0"),
    ],
)
@pytest.mark.parametrize("damage", ["has no weight", "has a spare weight"])
def test_a_missing_or_spare_weight_is_refused(name, part, damage, tmp_path):
    folder = copy_of(name, tmp_path)
    own = type(hf.AutoModel.from_pretrained(folder))
    rewrite(folder / "model.safetensors", **({"drop": part} if damage == "has no weight" else {"add": "extra.weight"}))
    loaders = [hf.AutoModel.from_pretrained, own.from_pretrained, load_model]
    for load in [*loaders, ctvlp.CTClassifierModel.from_encoder]:
        with pytest.raises(ctvlp.InputError, match=damage):
            load(folder)
    with pytest.raises(ValueError, match=damage):
        hf.pipeline(own.config_class.pipeline, str(folder))


def test_a_changed_config_may_drop_a_loss_s_layers_but_not_a_tower_s(tmp_path):
    assert not hasattr(hf.AutoModel.from_pretrained(STORED / "t3d", multi_view_weight=0.0), "crop_encoder")
    with pytest.raises(ctvlp.InputError, match="no weight for text_model"):
        hf.AutoModel.from_pretrained(STORED / "t3d", text_config={"num_hidden_layers": 3})


@pytest.mark.parametrize("name", ["t3d", "ct_reporter"])
@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "processor_config.json"])
def test_a_missing_part_of_the_processor_is_refused(name, file, tmp_path):
    folder = copy_of(name, tmp_path)
    own = type(load_processor(folder))
    (folder / file).unlink()
    for load in (hf.AutoProcessor.from_pretrained, own.from_pretrained, load_processor):
        with pytest.raises(ctvlp.InputError, match=f"holds no.*{file.split('.')[0].split('_')[0]}"):
            load(folder)
    with pytest.raises(ctvlp.InputError, match="holds no"):
        hf.pipeline(hf.AutoConfig.from_pretrained(folder).pipeline, str(folder))


def test_a_reporter_needs_its_chat_template_and_its_generation_config(tmp_path):
    folder = copy_of("ct_reporter", tmp_path)
    processor = load_processor(folder)
    processor.tokenizer.chat_template = "{{ messages[0].content }}"
    processor.save_pretrained(folder)
    for file, load in (("chat_template.jinja", load_processor), ("generation_config.json", load_model)):
        load(folder)
        (folder / file).unlink()
        with pytest.raises(ctvlp.InputError, match=f"holds no {file}"):
            load(folder)


def test_a_text_model_without_a_vocabulary_is_refused(text_encoder, tmp_path):
    shutil.copytree(text_encoder, tmp_path / "text")
    (tmp_path / "text" / "tokenizer.json").unlink()
    with pytest.raises(ctvlp.InputError, match="holds no tokenizer"):
        Reader(hf.AutoModel, tmp_path / "text")


def test_no_model_uses_hub_kernels(text_encoder):
    reporter = ctvlp.CTReporterModel.from_encoder(STORED / "t3d", tiny_reporter.language_model())
    models = [reporter, Reader(hf.AutoModel, text_encoder).model, hf.AutoModel.from_pretrained(STORED / "ct_reporter")]
    assert not any(getattr(part, "use_kernels", False) for model in models for part in model.modules())


def adapted(model, batch, targets):
    wrapped = get_peft_model(model.train(), LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    optimizer = torch.optim.SGD([weight for weight in wrapped.parameters() if weight.requires_grad], 0.01)
    for _ in range(2):
        wrapped(**batch).loss.backward()
        optimizer.step()
    return wrapped


@pytest.mark.parametrize("name", ["spectrum", "scale_vlp"])
def test_lora_reloads_to_the_same_model(name, phantoms, text_encoder, tmp_path):
    more = {"standardize_tokens": True} if name == "scale_vlp" else {}
    tiny.model(name, freeze_vision=False, standardize_features=True, **more).save_pretrained(tmp_path / "base")
    tiny.processor(name).save_pretrained(tmp_path / "base")
    batch = tiny.batch(name, phantoms["train"].select(range(12)), text_encoder)
    trained = adapted(load_model(tmp_path / "base"), batch, ["conv2", "query", "visual_projection"])
    trained.save_pretrained(folder := tmp_path / "adapter")
    again = PeftModel.from_pretrained(load_model(tmp_path / "base"), folder)
    torch.testing.assert_close(again.state_dict(), trained.state_dict() | flags_of(again))
    expected = embeds(trained)
    assert not torch.allclose(expected, embeds(load_model(tmp_path / "base")), atol=1e-3)
    pipeline = hf.pipeline("ct-zero-shot", str(folder))
    for model in (load_model(folder), type(pipeline.model).from_pretrained(folder), pipeline.model):
        torch.testing.assert_close(embeds(model), expected, rtol=1e-3, atol=1e-4)
    assert load_processor(folder).settings.findings == tiny.FINDINGS
    assert tiny.gradients(load_model(folder)).keys() == tiny.gradients(load_model(tmp_path / "base")).keys()

    head = ctvlp.CTClassifierModel.from_encoder(folder).eval()
    torch.testing.assert_close(head.embed(SCANS), nn.functional.normalize(expected), rtol=1e-3, atol=1e-4)
    borrowed = ctvlp.T3DModel.from_towers(text_encoder, folder).vision_model.eval()
    torch.testing.assert_close(borrowed(SCANS), trained.vision_model(SCANS), rtol=1e-3, atol=1e-4)


def flags_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if tensor.dtype == torch.bool}


def test_statistics_move_again_once_an_adapter_is_merged():
    model = get_peft_model(tiny.model(), LoraConfig(target_modules=["conv2"])).merge_and_unload().train()
    model.get_image_features(SCANS)
    assert model.vision_model.network.bn1.running_mean.any()


def test_an_adapter_on_a_head_loads_without_the_old_calibration(phantoms, tmp_path):
    model = tiny_classifier.model()
    model.config.thresholds = {"Emphysema": 0.3}
    model.save_pretrained(tmp_path / "base")
    batch = ctvlp.StudyCollator(tiny_classifier.processor())(phantoms["train"].to_list()[:4])
    with pytest.warns(ctvlp.InputWarning, match="stale"):
        trained = adapted(load_model(tmp_path / "base"), batch, ["conv2"])
        trained.save_pretrained(tmp_path / "adapter")
        loaded = load_model(tmp_path / "adapter")
    torch.testing.assert_close(loaded(SCANS).logits, trained.eval()(SCANS).logits, rtol=1e-3, atol=1e-4)
    assert loaded.config.thresholds == {}


def test_commands_take_an_adapter_and_refuse_a_damaged_one(cli, phantoms, tmp_path):
    base, folder, scan = copy_of("t3d", tmp_path), tmp_path / "adapter", phantoms["test"][0]["volume"]
    model = get_peft_model(load_model(base), LoraConfig(target_modules=["visual_projection"], init_lora_weights=False))
    model.save_pretrained(folder)
    model.merge_and_unload().save_pretrained(copy_of("t3d", tmp_path / "merged"))
    scores = [cli("classify", source, scan, "--json").json for source in (folder, tmp_path / "merged/t3d", base)]
    assert scores[0] == scores[1] != scores[2]

    rewrite(folder / "adapter_model.safetensors", drop="lora_B")
    with pytest.raises(ctvlp.InputError, match=r"disagree about .*lora_B"):
        load_model(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(ctvlp.InputError, match="pickles"):
        hf.AutoModel.from_pretrained(folder)
    shutil.rmtree(base)
    ran = cli("classify", folder, scan)
    assert ran.code == 2
    assert "base_model_name_or_path" in ran.stderr


def test_training_goes_on_from_an_adapter(cli, trained, phantom_manifest, tmp_path):
    model = get_peft_model(
        load_model(trained), LoraConfig(target_modules=["visual_projection"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    settings = ["--set", "training.max_steps=1", "--set", "training.learning_rate=1e-9", "--preset", "small"]
    ran = cli(
        "train", "t3d", "--from", tmp_path / "adapter", "--data", phantom_manifest, "--out", tmp_path / "out", *settings
    )
    assert ran.code == 0, ran.stderr
    continued = load_model(tmp_path / "out").visual_projection.weight
    torch.testing.assert_close(continued, model.merge_and_unload().visual_projection.weight)


def test_an_adapter_on_a_reporter_is_merged(tmp_path):
    model = get_peft_model(
        load_model(STORED / "ct_reporter"), LoraConfig(target_modules=["cells.0"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    inputs = {"pixel_values": SCANS, **load_processor(tmp_path / "adapter").prompts(2)}
    ctvlp.CTReporterModel.from_pretrained(tmp_path / "adapter").save_pretrained(tmp_path / "merged")
    logits = [one(**inputs).logits for one in (model.eval(), load_model(tmp_path / "merged"))]
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-4)


class OwnLayers(ctvlp.T3DModel):
    def build_heads(self):
        super().build_heads()
        self.own = nn.Sequential(nn.GroupNorm(2, 4), nn.RMSNorm(4), nn.PReLU(), nn.Linear(4, 4, bias=False))
        nn.init.eye_(self.own[3].weight)
        self.gain = nn.Parameter(torch.full((2,), 3.0))
        self.register_buffer("ones", torch.ones(3))
        self.register_buffer("steps", torch.arange(5), persistent=False)


def test_a_user_s_layers_keep_their_start_values_and_are_not_dropped_on_loading(tmp_path):
    new = OwnLayers(tiny.model().config)
    new.save_pretrained(tmp_path)
    for model in (new, OwnLayers.from_pretrained(STORED / "t3d"), OwnLayers.from_pretrained(tmp_path)):
        found = [weight.tolist() for weight in (*model.own.parameters(), model.gain, model.ones, model.steps)]
        assert found == [[1] * 4, [0] * 4, [1] * 4, [0.25], torch.eye(4).tolist(), [3, 3], [1] * 3, [0, 1, 2, 3, 4]]
    with pytest.raises(ctvlp.InputError, match="spare weight"):
        hf.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("spare", ["norm_pre.weight", "blocks.0.attn.q_norm.weight", "dist_token", "hidden_act", None])
def test_a_vit_with_more_than_the_tower_has_is_refused(spare, text_encoder, tmp_path):
    hf.ViTModel(hf.ViTConfig(image_size=24, patch_size=8, **VIT)).save_pretrained(tmp_path)
    settings = {"model_type": "ct_vit", "num_hidden_layers": 1}
    ctvlp.T3DModel.from_towers(text_encoder, tmp_path, vision_config=settings)
    if spare is None:
        hf.DeiTModel(hf.DeiTConfig(image_size=24, patch_size=8, **VIT)).save_pretrained(tmp_path)
    elif spare == "hidden_act":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {spare: "quick_gelu"}))
    else:
        rewrite(tmp_path / "model.safetensors", add=spare)
    with pytest.raises(ctvlp.InputError, match=spare or "distillation_token"):
        ctvlp.T3DModel.from_towers(text_encoder, tmp_path, vision_config=settings)
