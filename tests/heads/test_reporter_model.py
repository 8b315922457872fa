"""The reporter's loss, its `generate`, and the ways to save it."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoProcessor,
    TextIteratorStreamer,
    Trainer,
    TrainingArguments,
    pipeline,
)

import ctvlp
from ctvlp.errors import ManifestError, ModelError
from ctvlp.tasks.reporting import CTReporterModel
from tests import tiny
from tests.heads import tiny_reporter

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
architectures = pytest.mark.parametrize("architecture", tiny_reporter.ARCHITECTURES)
PROMPTS = ["Report.", "Describe this scan at length.", "?"]


def batch_of(phantoms, processor, *reports):
    rows = phantoms["validation"].to_list() * len(reports)
    return ctvlp.StudyCollator(processor)([row | {"report": text} for row, text in zip(rows, reports, strict=False)])


def moved(model):
    """As if trained: each weight that can change has, and the scan speaks loudly."""
    torch.manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) * (1 if name.startswith("projector") else 0.05)
    return model.eval()


def inputs_for(processor, prompts=PROMPTS):
    scans = 4 * torch.randn(len(prompts), 1, 16, 24, 24, generator=torch.Generator().manual_seed(0))
    scans += torch.tensor([-20.0, 0, 20])[: len(prompts), None, None, None, None]
    return {"pixel_values": scans, **processor.prompts(len(prompts), prompts)}


@architectures
def test_the_loss_is_the_language_models_own_over_the_report_and_its_end(architecture, phantoms):
    processor, model = tiny_reporter.processor(architecture), tiny_reporter.model(architecture=architecture)
    batch = batch_of(phantoms, processor, "No effusion. Signed by Dr. Who.", "A </s> nodule is seen.")
    targets = [row[row != -100].tolist() for row in batch["labels"]]
    assert [processor.tokenizer.decode(ids) for ids in targets] == ["No effusion.</s>", "A </s> nodule is seen.</s>"]
    assert [ids.count(processor.tokenizer.eos_token_id) for ids in targets] == [1, 1]

    original = AutoModelForCausalLM.from_pretrained(tiny_reporter.language_model(architecture))
    embeds = original.get_input_embeddings()(batch["input_ids"]).detach()
    embeds[:, batch["scan_positions"][0]] = model.read_scans(batch["pixel_values"])[0]
    expected = original(inputs_embeds=embeds, attention_mask=batch["attention_mask"], labels=batch["labels"]).loss
    shapes = []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: shapes.append(logits.shape[:-1]))
    torch.testing.assert_close(model(**batch).loss, expected)
    assert shapes == [(sum(map(len, targets)),)]


def test_a_cut_report_does_not_teach_an_early_end(phantoms):
    processor = tiny_reporter.processor(max_report_tokens=5)
    labels = batch_of(phantoms, processor, "No effusion.", "Fine")["labels"]
    assert [processor.tokenizer.decode(row[row != -100]) for row in labels] == ["No ef", "Fine</s>"]


def test_rows_with_nothing_left_to_learn(phantoms):
    processor = tiny_reporter.processor()
    with pytest.raises(ManifestError, match=r"ctvlp\.prepare"):
        batch_of(phantoms, processor, "Unchanged.")
    rows = phantoms["train"].select(range(3)).remove_columns("report")
    with pytest.warns(ctvlp.InputWarning, match="1 reports hold only comparisons"):
        kept = processor.prepare(rows.add_column("report", ["No effusion.", "Unchanged.", "Emphysema."]))
    assert kept["report"][:] == ["No effusion.", "Emphysema."]
    assert tiny_reporter.processor(drop_comparisons=False).target_text("Unchanged.") == "Unchanged."


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("llama", "<s>system\nBe brief.</s><s>user\n***\nReport.</s><s>assistant\n"),
        ("gpt2", "<s>Be brief.\n***\nReport.\n"),
    ],
)
def test_the_prompt_uses_the_chat_template_if_there_is_one(architecture, expected, phantoms):
    processor = tiny_reporter.processor(architecture, system_prompt="Be brief.")
    inputs = processor(images=phantoms["test"][0]["volume"], return_tensors="pt")
    inputs["input_ids"][0, inputs["scan_positions"][0]] = processor.tokenizer.convert_tokens_to_ids("*")
    assert processor.tokenizer.decode(inputs["input_ids"][0]) == expected


@pytest.mark.parametrize(
    ("method", "backbone", "settings"),
    [
        *((name, "resnet", {"freeze_vision": False}) for name in tiny.NAMES),
        ("scale_vlp", "vit", {"freeze_vision": False, "embedding_token": False, "token_grid": [1, 1, 3]}),
        ("t3d", "vit", {"lora_rank": 0, "embedding_stage": 2, "embedding_offset": True}),
    ],
)
def test_every_weight_that_trains_gets_a_gradient(method, backbone, settings, phantoms):
    model = tiny_reporter.model(method, backbone, **settings)
    model(**batch_of(phantoms, tiny_reporter.processor(), "No effusion.", "Emphysema.")).loss.backward()
    gradients = tiny.gradients(model)
    assert [name for name, gradient in gradients.items() if gradient is None] == []
    assert any(name.startswith("encoder.") for name in gradients) == ("freeze_vision" in settings)


@architectures
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_a_padded_batch_equals_single_runs_with_or_without_a_cache(architecture, options):
    processor = tiny_reporter.processor(architecture)
    model = moved(tiny_reporter.model(architecture=architecture, embedding_offset=architecture == "qwen2"))
    inputs, options = inputs_for(processor), options | {"min_new_tokens": 6, "max_new_tokens": 6}
    together = model.generate(**inputs, **options)[:, -6:]
    assert not inputs["attention_mask"].all()
    for index, prompt in enumerate(PROMPTS):
        alone = {"pixel_values": inputs["pixel_values"][[index]], **processor.prompts(1, prompt)}
        assert torch.equal(model.generate(**alone, **options)[0, -6:], together[index])
    assert torch.equal(model.generate(**inputs, **options, use_cache=False)[:, -6:], together)
    swapped = inputs | {"pixel_values": inputs["pixel_values"].flip(0)}
    assert not torch.equal(model.generate(**swapped, **options)[:, -6:], together)


@pytest.mark.parametrize("offset", [False, True])
def test_each_sample_is_drawn_from_its_own_scan_which_is_read_once(offset):
    processor, model = tiny_reporter.processor(), moved(tiny_reporter.model(embedding_offset=offset))
    inputs, read = inputs_for(processor, ["Report."] * 3), []
    model.encoder.vision_model.register_forward_hook(lambda _, args, __: read.append(len(args[0])))
    options = {"do_sample": True, "num_return_sequences": 2, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**inputs, **options, min_new_tokens=4, max_new_tokens=4)
    assert read == [3]
    scans = {name: inputs[name].repeat_interleave(2, 0) for name in ("pixel_values", "scan_positions")}
    expected = model(output.sequences, **scans).logits[:, -5:-1]
    torch.testing.assert_close(torch.stack(output.logits, 1), expected, atol=1e-4, rtol=1e-4)


def test_streaming():
    processor, model = tiny_reporter.processor(), moved(tiny_reporter.model())
    inputs, streamer = inputs_for(processor, ["Report."]), TextIteratorStreamer(processor.tokenizer, skip_prompt=True)
    written = model.generate(**inputs, streamer=streamer)[0, inputs["input_ids"].shape[1] :]
    assert "".join(streamer) == processor.tokenizer.decode(written)


def test_no_report_is_written_without_its_scan():
    model, inputs = tiny_reporter.model(), inputs_for(tiny_reporter.processor())
    for name in ("pixel_values", "scan_positions"):
        with pytest.raises(ModelError, match="needs a scan"):
            model.generate(**{key: value for key, value in inputs.items() if key != name})
    with pytest.raises(ModelError, match="have room for"):
        model.generate(**inputs_for(tiny_reporter.processor(embedding_token=False)))


def test_a_limited_vocabulary_is_the_whole_one_restricted(phantoms):
    processor = tiny_reporter.processor("qwen2")
    tokens = processor.tokens_in(["No effusion."])
    limited, whole = (tiny_reporter.model(architecture="qwen2", output_tokens=given) for given in (tokens, None))
    limited.projector.load_state_dict(whole.projector.state_dict())
    batch = batch_of(phantoms, processor, "No effusion.", "No zone.")
    labels = batch.pop("labels")
    expected = whole(**batch).logits
    expected[..., [token not in tokens for token in range(expected.shape[-1])]] = -torch.inf
    torch.testing.assert_close(limited(**batch).logits, expected)
    known = labels.where(labels != processor.tokenizer.convert_tokens_to_ids("z"), -100)
    loss = F.cross_entropy(expected[:, :-1].transpose(1, 2), known[:, 1:])
    torch.testing.assert_close(limited(**batch, labels=labels).loss, loss)
    assert set(limited.generate(**inputs_for(processor), num_beams=2)[:, -1].tolist()) <= tokens


@pytest.fixture
def named(tmp_path, monkeypatch):
    """The name `tiny/ARCHITECTURE` finds each language model."""
    for architecture in tiny_reporter.ARCHITECTURES:
        shutil.copytree(tiny_reporter.language_model(architecture), tmp_path / "tiny" / architecture)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("named")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("gpt2", {}), ("qwen2", {"embedding_stage": 1}), ("qwen2", {"output_tokens": range(1, 99)})],
)
def test_whole_merged_and_adapter_give_the_same(architecture, settings, tmp_path, phantoms):
    processor = tiny_reporter.processor(architecture)
    model = moved(tiny_reporter.model(architecture=architecture, language_model_id=f"tiny/{architecture}", **settings))
    inputs, scan = inputs_for(processor), phantoms["test"][0]["volume"]
    expected, report = model(**inputs).logits, pipeline("ct-report-generation", model, processor=processor)(scan)
    for name, options in {"whole": {}, "merged": {"merge": True}, "adapter": {"adapter_only": True}}.items():
        model.save_pretrained(name, **options)
        processor.save_pretrained(name)
        loaded = AutoModel.from_pretrained(name)
        torch.testing.assert_close(loaded(**inputs).logits, expected, atol=1e-3, rtol=1e-3)
        assert pipeline("ct-report-generation", name)(scan) == report
        assert (tiny.gradients(loaded).keys() == tiny.gradients(model).keys()) == (name != "merged")
        weights = load_file(f"{name}/model.safetensors")
        assert any("lora_" in key for key in weights) == (name != "merged")
        assert any(".base_layer." in key for key in weights) == (name == "whole")
        for file in (tmp_path / name).glob("*.json"):
            assert str(tmp_path) not in file.read_text()
            assert tiny_reporter.language_model(architecture) not in file.read_text()
    resumed = tiny_reporter.model(architecture=architecture, **settings).eval()
    resumed.load_state_dict(load_file("adapter/model.safetensors"))
    torch.testing.assert_close(resumed(**inputs).logits, expected)
    assert AutoProcessor.from_pretrained("adapter").settings == processor.settings
    assert model.config.lora_rank == 2 and not model.config.adapter_only


@pytest.mark.usefixtures("named")
def test_an_adapter_refuses_another_language_model(tmp_path):
    model = moved(tiny_reporter.model(language_model_id="tiny/llama"))
    model.save_pretrained("adapter", adapter_only=True)
    shutil.move("tiny/llama", "elsewhere")
    tiny_reporter.save_language_model("tiny/llama", seed=1)
    with pytest.raises(ModelError, match="other weights than tiny/llama"):
        AutoModel.from_pretrained("adapter")
    (tmp_path / "tiny/llama/model.safetensors").unlink()
    with pytest.raises(ModelError, match="language_model_path"):
        AutoModel.from_pretrained("adapter")
    loaded = CTReporterModel.from_pretrained("adapter", language_model_path="elsewhere", dtype="bfloat16")
    assert {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}
    assert loaded.generate(**inputs_for(tiny_reporter.processor())).ndim == 2
    loaded.save_pretrained("again")
    assert json.loads((tmp_path / "again/config.json").read_text())["adapter_only"]


def test_saves_and_loads_that_would_lose_weights_are_refused(tmp_path):
    model = tiny_reporter.model()
    with pytest.raises(ModelError, match="language_model_id"):
        model.save_pretrained(tmp_path, adapter_only=True)
    model.save_pretrained(tmp_path, merge=True)
    with pytest.raises(ModelError, match="has no weight for"):
        AutoModel.from_pretrained(tmp_path, lora_rank=2)


def test_both_stages_under_a_plain_trainer(tmp_path, phantoms):
    processor, model = tiny_reporter.processor(), tiny_reporter.model(freeze_language_model=True)
    args = TrainingArguments(tmp_path, max_steps=2, remove_unused_columns=False, report_to="none", use_cpu=True)
    changed = []
    for _ in range(2):
        before = copy.deepcopy(model.state_dict())
        trainer = Trainer(model, args, ctvlp.StudyCollator(processor), phantoms["train"], processing_class=processor)
        trainer.train()
        names = [name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])]
        changed.append({"lora" if ".lora_" in name else name.partition(".")[0] for name in names})
        trainer.save_model()
        model = AutoModel.from_pretrained(tmp_path, freeze_language_model=False)
    assert changed == [{"projector"}, {"projector", "lora"}]
    assert trainer.evaluate(phantoms["validation"])["eval_loss"] > 0
    assert model.config.trained_on["only_phantoms"]
