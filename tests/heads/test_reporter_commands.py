"""`ctvlp train reporter`, `ctvlp report` and the pipeline."""

import copy
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModel, TrainerCallback, TrainingArguments, pipeline

import ctvlp
from ctvlp import publish
from ctvlp.errors import InputError, ModelError
from ctvlp.inference.drafts import DRAFT_MARK
from ctvlp.tasks.reporting import CTReporterModel, CTReporterProcessor
from ctvlp.tasks.reporting.job import TwoStageTrainer
from ctvlp.training import load_recipe, train
from tests import tiny
from tests.heads import tiny_reporter
from tests.stored.outputs import FOLDER

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def recipe(*args, **more):
    return load_recipe("reporter", "small", tiny_reporter.assignments(*args, **more)[1::2])


@pytest.fixture(scope="module")
def reporter(tmp_path_factory, trained, phantom_manifest):
    folder = tmp_path_factory.mktemp("reporter") / "model"
    train(recipe(), [phantom_manifest], folder, start=trained)
    return folder


@pytest.fixture
def scans(phantoms):
    return phantoms["test"]["volume"][:2]


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ({"embedding_stage": 1}, {"projector", "words"}, {"projector", "words", "lora"}),
        ({"lora_rank": 0, "embedding_stage": 2}, {"projector"}, {"projector", "words", "language_model"}),
    ],
    ids=["scale-vlp", "t3d"],
)
def test_each_stage_trains_its_own_weights_on_its_own_schedule(settings, first, second, tmp_path, phantoms):
    model, changed, rates = tiny_reporter.model(projector_share=0.5, **settings), [], []

    class Watcher(TrainerCallback):
        def on_step_begin(self, *_, optimizer, **__):
            self.before = copy.deepcopy(model.state_dict())
            rates.append({group["stage"]: group["lr"] for group in optimizer.param_groups})

        def on_step_end(self, *_, **__):
            names = [name for name, weight in model.state_dict().items() if not weight.equal(self.before[name])]
            changed.append({"lora" if "lora_" in n else "words" if "embed_" in n else n.split(".")[0] for n in names})

    schedule = {"max_steps": 6, "warmup_steps": 1, "learning_rate": 0.1, "weight_decay": 0.1, "save_strategy": "no"}
    args = TrainingArguments(tmp_path, 2, remove_unused_columns=False, report_to="none", use_cpu=True, **schedule)
    collator = ctvlp.StudyCollator(tiny_reporter.processor())
    TwoStageTrainer(model, args, collator, phantoms["train"], text_learning_rate=0.01, callbacks=[Watcher()]).train()
    assert changed == [set(), first, first, set(), second, second]
    assert [rate[1] for rate in rates] == pytest.approx([0, 0.1, 0.05, 0, 0.01, 0.005])
    assert [rate[2] for rate in rates] == pytest.approx([0, 0, 0, 0, 0.01, 0.005])


def test_the_folder_is_merged_and_names_no_local_path(reporter, trained):
    weights = load_file(reporter / "model.safetensors")
    original = load_file(f"{tiny_reporter.language_model()}/model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    assert not weights[f"language_model.{name}"].equal(original[name])
    for name, weight in load_file(trained / "model.safetensors").items():
        assert not name.startswith("vision_model.") or weights[f"encoder.{name}"].equal(weight)
    for file in reporter.iterdir():
        for path in (tiny_reporter.language_model(), trained.parent, reporter.parent):
            assert str(path).encode() not in file.read_bytes(), file.name


def test_an_adapter_resumes_to_the_same_model_and_loads_by_name(
    reporter, trained, phantom_manifest, scans, tmp_path, monkeypatch
):
    shutil.copytree(tiny_reporter.language_model(), tmp_path / "tiny" / "llama")
    monkeypatch.chdir(tmp_path)
    settings = {"model__adapter_only": True, "model__language_model_id": "tiny/llama", "training__save_steps": 2}
    as_adapter = recipe(training__save_strategy="steps", **settings)
    step = TwoStageTrainer.training_step

    def interrupted(trainer, *args):
        if trainer.state.global_step == 2:
            raise KeyboardInterrupt
        return step(trainer, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TwoStageTrainer, "training_step", interrupted)
        train(as_adapter, [phantom_manifest], "adapter", start=trained)
    assert (tmp_path / "adapter/checkpoints/checkpoint-2").is_dir()
    train(as_adapter, [phantom_manifest], "adapter", start=trained)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    publish("adapter", "ctvlp/t3d-reporter", local=True)
    by_name, merged = pipeline("ct-report-generation"), pipeline("ct-report-generation", str(reporter))
    assert by_name.model.config.adapter_only
    inputs = merged.processor(images=scans, return_tensors="pt")
    torch.testing.assert_close(by_name.model(**inputs).logits, merged.model(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert by_name(scans) == merged(scans)


def test_the_pipeline(reporter, scans):
    write = pipeline("ct-report-generation", str(reporter), max_new_tokens=5)
    with pytest.warns(ctvlp.InputWarning, match="reached the token limit"):
        singles = [write(scan, min_new_tokens=5) for scan in scans]
    assert all(draft["generated_text"].startswith(f"{DRAFT_MARK}\n") for (draft,) in singles)
    assert write(scans, batch_size=2, generate_kwargs={"min_new_tokens": 5}) == singles
    several = write(scans, batch_size=2, num_beams=3, num_return_sequences=3)
    assert several == [write(scan, num_beams=3, num_return_sequences=3) for scan in scans]
    assert [len(drafts) for drafts in several] == [3, 3]
    for wrong in ({"beams": 2}, {"num_return_sequences": 2}, {"prompt": 3}):
        with pytest.raises(InputError):
            write(scans[0], **wrong)


def test_the_command(cli, reporter, scans):
    expected = pipeline("ct-report-generation", str(reporter))(scans)
    results = cli("report", reporter, *scans, "--json")
    for line, scan, (draft,) in zip(results.json, scans, expected, strict=True):
        assert line == line | {"volume": scan, "error": "", **draft}
    plain = cli("report", reporter, *scans).stdout
    lines = [
        [one["volume"], one["generated_text"], *(f"Note: {note}" for note in one["notes"])] for one in results.json
    ]
    assert plain == "\n\n".join(map("\n".join, lines)) + "\n"
    assert cli("report", reporter, *scans, "--stream").stdout.split() == plain.split()
    sampled = [cli("report", reporter, scans[0], "--temperature", 2, "--seed", seed).stdout for seed in (0, 0, 1)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert cli("report", reporter, scans[0], "--stream", "--beams", 2).code == 2


def test_a_model_that_can_write_nothing_gets_the_command_that_trains_a_reporter(cli, scans):
    ran = cli("report", FOLDER / "ct_segmenter", scans[0])
    assert ran.code == 2 and "ctvlp train reporter --from" in ran.stderr
    with pytest.raises(ModelError, match="ctvlp train reporter --from"):
        pipeline("ct-report-generation", str(FOLDER / "ct_segmenter"))


def test_a_manifest_without_reports(cli, trained, scans, tmp_path):
    (tmp_path / "bare.csv").write_text("\n".join(["volume", *scans]))
    ran = cli("train", "reporter", "--from", trained, "--data", tmp_path / "bare.csv", "--out", tmp_path / "out")
    assert ran.code == 2 and "bare.csv" in ran.stderr and "no 'report' column" in ran.stderr
    assert "ctvlp import folder ROOT --reports" in ran.stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("towers.text=TEXT_ENCODER", "causal language model"),
        ("model.adapter_only=true", "language_model_id"),
        ("model.language_model_id=/models/llama", "no path is ever saved"),
        ("model.token_grid=[4, 8]", "three sizes"),
        ("model.text_config.num_hidden_layers=3", "has no weight for"),
        ("processor.max_report_tokens=2000", "reads 1024 tokens"),
        ("training.lr_scheduler_type=reduce_lr_on_plateau", "reduce_lr_on_plateau|two stages"),
    ],
)
def test_bad_settings(setting, message, trained, phantom_manifest, text_encoder, tmp_path):
    assignments = [*tiny_reporter.assignments()[1::2], setting.replace("TEXT_ENCODER", text_encoder)]
    with pytest.raises(InputError, match=message):
        train(load_recipe("reporter", "small", assignments), [phantom_manifest], tmp_path / "out", start=trained)


def test_the_papers_recipes():
    t3d, scale = load_recipe("reporter-t3d"), load_recipe("reporter-scale-vlp")
    assert (t3d.towers["text"], t3d.model["lora_rank"]) == ("Qwen/Qwen2.5-7B-Instruct", 0)
    assert (scale.model["lora_rank"], scale.model["embedding_stage"], scale.training["num_train_epochs"]) == (16, 1, 4)
    assert load_recipe("reporter-scale-vlp", "small").towers["text"] == SMOLLM


def test_the_manuals_python(trained, phantom_manifest, scans, tmp_path, monkeypatch):
    shutil.copytree(phantom_manifest.parent, tmp_path / "ctvlp-demo")
    shutil.copytree(trained, tmp_path / "ctvlp-demo" / "model")
    shutil.copytree(tiny_reporter.language_model(), tmp_path / SMOLLM)
    shutil.copy(scans[0], tmp_path / "scan.nii.gz")
    manual = Path(__file__).parents[2] / "docs" / "how-to"
    page = (manual / "report-generation.md").read_text()
    using, training = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(training.replace("max_steps=100", "max_steps=1, per_device_train_batch_size=2"), {})
    exec(using, {})
    exec(re.findall(r"```python\n(.*?)```", (manual / "questions.md").read_text(), re.DOTALL)[0], {})
    assert not AutoModel.from_pretrained("reporter").config.lora_rank


def test_smollm(scans, phantoms, tmp_path):
    try:
        hf_hub_download(SMOLLM, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{SMOLLM} cannot be downloaded: {error}")
    processor = CTReporterProcessor.from_encoder(tiny.processor(), SMOLLM, **tiny_reporter.TOKENS)
    model = CTReporterModel.from_encoder(tiny.model(), SMOLLM, **tiny_reporter.TOKENS)
    question = "What is the capital of France?"
    [draft] = pipeline("ct-report-generation", model, processor=processor)(scans[0], prompt=question, max_new_tokens=12)
    assert "Paris" in draft["generated_text"]  # its weights and its chat template came through whole

    batch = ctvlp.StudyCollator(processor)([phantoms["test"][0] | {"report": "There is no pleural effusion."}])
    assert processor.tokenizer.decode(batch["labels"][batch["labels"] >= 0]).endswith("effusion.<|im_end|>")
    model.save_pretrained(tmp_path, adapter_only=True)
    assert (tmp_path / "model.safetensors").stat().st_size < 30e6
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(**batch).loss, model(**batch).loss)
