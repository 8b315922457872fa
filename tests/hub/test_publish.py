import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard, constants
from transformers import AutoModel, AutoProcessor, Trainer, TrainingArguments, pipeline

import ctvlp
from ctvlp.hub.uploading import publish
from ctvlp.inference import load_model, load_processor
from ctvlp.models.registry import HEADS, METHODS
from tests import tiny
from tests.stored.outputs import FOLDER, STORED, expected, outputs

pytestmark = pytest.mark.filterwarnings("ignore:.*(only on synthetic|training saw|token limit)")

CLIP, SIGLIP = FOLDER / "ct_clip", FOLDER / "ct_siglip"
MODEL_FILES = {"config.json", "ctvlp_auto.py", "model.safetensors", "README.md"}
PROCESSOR_FILES = {"processor_config.json", "tokenizer.json", "tokenizer_config.json"}
ALLOWED = MODEL_FILES | PROCESSOR_FILES
TRAINED = ALLOWED | {"learned.json"}

WITHOUT_CTVLP = """
import multiprocessing, sys
import datasets, monai.networks.blocks, transformers.pipelines  # once, for both processes
from transformers import AutoModel, AutoProcessor

def load(first, second, repo_id):
    assert "ctvlp" not in sys.modules
    loaded = {kind: kind.from_pretrained(repo_id, trust_remote_code=True) for kind in (first, second)}
    for part in (loaded[AutoModel].config, loaded[AutoProcessor]):
        part.save_pretrained(sys.argv[1])
    print(*(type(part).__name__ for part in loaded.values()), loaded[AutoModel].is_remote_code(), flush=True)

for order in ((AutoModel, AutoProcessor, "me/classifier"), (AutoProcessor, AutoModel, "me/clip")):
    process = multiprocessing.get_context("fork").Process(target=load, args=order)
    process.start()
    process.join()
"""


def uploaded(hub, repo_id, revision="main"):
    return hub.repos[repo_id].files(revision).keys() - {".gitattributes"}


@pytest.mark.parametrize("name", STORED)
def test_each_model_loads_by_repo_id_and_its_cards_snippet_runs(name, cli, hub, phantoms, tmp_path, monkeypatch):
    sent = cli("publish", FOLDER / name, "me/model", "--json").json
    assert hub.repos["me/model"].private
    assert sent["revision"] == hub.repos["me/model"].sha("main")
    assert MODEL_FILES <= uploaded(hub, "me/model") == sent["files"].keys() <= ALLOWED | {"generation_config.json"}
    assert outputs("me/model") == expected(name)

    shutil.copy(phantoms["test"][0]["volume"], tmp_path / "scan.nii.gz")
    monkeypatch.chdir(tmp_path)
    (snippet,) = re.findall(r"```python\n(.*?)```", ModelCard.load("me/model").text, re.DOTALL)
    forced = snippet.replace('"scan.nii.gz"', '"scan.nii.gz", force=True')  # the scan is a chest
    exec(forced if name == "merlin" else snippet, scope := {})
    assert isinstance(scope["run"].model, {**METHODS, **HEADS}[name].model)
    assert scope["result"]


def test_a_process_that_never_imports_ctvlp_loads_it_and_saves_no_source(hub, hub_cache, tmp_path):
    publish(CLIP, "me/clip")
    publish(FOLDER / "ct_classifier", "me/classifier")
    settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(hub_cache)}
    environment = os.environ | settings | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-c", WITHOUT_CTVLP, tmp_path / "saved"]
    ran = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL, text=True)
    assert ran.stdout == "CTClassifierModel CTClassifierProcessor False\nContrastiveProcessor CTCLIPModel False\n"
    assert [path.name for path in (tmp_path / "saved").glob("*.py")] == ["ctvlp_auto.py"]
    shutil.copy(CLIP / "model.safetensors", tmp_path / "saved")
    assert outputs(tmp_path / "saved") == expected("ct_clip")


def test_a_dry_run_lists_the_allow_list_and_sends_nothing(cli, hub, trained, tmp_path, monkeypatch):
    folder = shutil.copytree(trained, tmp_path / "run")
    for name in ("training_args.bin", "predictions.csv", "_patients.json", "vectors.safetensors", "vocab.csv"):
        (folder / name).write_text("private")
    monkeypatch.delenv("HF_TOKEN")
    assert cli("publish", folder, "me/t3d", "--dry-run", "--json").json["files"].keys() == TRAINED
    shown = cli("publish", folder, "me/t3d", "--dry-run").stdout
    assert all(word in shown for word in (*ALLOWED, "private repo", "Nothing was sent"))
    assert not hub.requests


def test_only_a_report_generator_draws_the_warning(cli):
    assert "can memorise" in cli("publish", FOLDER / "ct_reporter", "me/model", "--dry-run").stderr
    assert "memorise" not in cli("publish", CLIP, "me/model", "--dry-run").stderr


def test_a_revision_leaves_main_as_it_was(cli, hub):
    first = publish(CLIP, "me/model")["revision"]
    assert "--overwrite" in cli("publish", SIGLIP, "me/model").stderr
    assert cli("publish", SIGLIP, "me/model", "--revision", "v2").code == 0
    assert "--overwrite" in cli("publish", CLIP, "me/model", "--revision", "v2").stderr
    assert isinstance(AutoModel.from_pretrained("me/model"), ctvlp.CTCLIPModel)
    assert isinstance(AutoModel.from_pretrained("me/model", revision="v2"), ctvlp.CTSigLIPModel)
    assert cli("publish", FOLDER / "t3d", "me/model", "--overwrite").code == 0
    assert isinstance(AutoProcessor.from_pretrained("me/model"), ctvlp.T3DProcessor)
    assert isinstance(pipeline("ct-zero-shot", "me/model", revision=first).model, ctvlp.CTCLIPModel)


def test_shards_replace_the_single_file_that_would_shadow_them(hub, tmp_path):
    publish(SIGLIP, "me/model")
    load_model(CLIP).save_pretrained(tmp_path / "sharded", max_shard_size=1500)
    load_processor(CLIP).save_pretrained(tmp_path / "sharded")
    publish(tmp_path / "sharded", "me/model", overwrite=True)
    assert "model.safetensors" not in uploaded(hub, "me/model")
    publish("me/model", "me/copy")
    assert 'checkpoint = "me/copy"' in ModelCard.load("me/copy").text
    assert outputs("me/copy") == expected("ct_clip")


def test_nothing_becomes_public_unasked(cli, hub):
    hub.host("me/open")
    ran = cli("publish", CLIP, "me/open")
    assert (ran.code, "exists and is public" in ran.stderr, uploaded(hub, "me/open")) == (2, True, set())
    assert cli("publish", CLIP, "me/open", "--public").code == 0
    assert cli("publish", CLIP, "me/new", "--public", "--json").json["private"] is hub.repos["me/new"].private is False
    hub.host("me/closed", private=True)
    ran = cli("publish", CLIP, "me/closed", "--public")
    assert "stays private" in ran.stderr
    assert "private repo" in ran.stdout


@pytest.mark.parametrize("token", ["hf_wrong", None])
def test_a_refused_or_missing_token_says_how_to_log_in(token, cli, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token) if token else monkeypatch.delenv("HF_TOKEN")
    ran = cli("publish", CLIP, "me/model")
    assert (ran.code, "hf auth login" in ran.stderr, hub.repos) == (2, True, {})
    assert "hf_wrong" not in ran.stderr


@pytest.mark.parametrize(("cut", "resent"), [("PUT /lfs/", True), ("POST .*/commit/", False)])
@pytest.mark.parametrize("revision", ["main", "v2"])
def test_an_interrupted_upload_leaves_no_half_model_and_can_be_run_again(cut, resent, revision, cli, hub):
    hub.cut = cut
    ran = cli("publish", CLIP, "me/model", "--revision", revision)
    assert (ran.code, "again" in ran.stderr, uploaded(hub, "me/model", revision)) == (2, True, set())
    hub.cut, hub.requests = None, []
    assert cli("publish", CLIP, "me/model", "--revision", revision).code == 0
    assert uploaded(hub, "me/model", revision) == ALLOWED
    assert any(request.startswith("PUT") for request in hub.requests) == resent


def test_what_cannot_be_published_is_refused_before_any_request(cli, hub, tmp_path, monkeypatch):
    torn, leaky = (shutil.copytree(CLIP, tmp_path / name) for name in ("torn", "leaky"))
    (torn / "model.safetensors").write_bytes((CLIP / "model.safetensors").read_bytes()[:-8])
    config = json.loads((CLIP / "config.json").read_text())
    (leaky / "config.json").write_text(json.dumps(config | {"cohort": "/mnt/pacs/2024"}))
    for args, said in [
        ((torn, "me/model"), "could not be loaded"),
        ((leaky, "me/model"), "local path /mnt/pacs/2024"),
        ((CLIP, "model"), "owner/name"),
        ((CLIP, "me/model", "--dataset", "LIDC"), "--metrics"),
        ((CLIP, "me/model", "--local", "--public"), "--public"),
    ]:
        ran = cli("publish", *args)
        assert (ran.code, said in ran.stderr) == (2, True), ran.stderr
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in cli("publish", CLIP, "me/model").stderr
    assert not hub.requests


@pytest.mark.parametrize("route", ["push_to_hub", "save_pretrained", "pipeline"])
def test_the_stock_routes(route, hub, tmp_path):
    model, processor = load_model(CLIP), load_processor(CLIP)
    if route == "pipeline":
        pipeline("ct-zero-shot", model, processor=processor).push_to_hub("me/model")
    for part in (processor, model) if route != "pipeline" else ():
        if route == "push_to_hub":
            part.push_to_hub("me/model")
        else:
            part.save_pretrained(str(tmp_path / type(part).__name__), push_to_hub=True, repo_id="me/model")
        assert "ctvlp_auto.py" in uploaded(hub, "me/model")
    assert uploaded(hub, "me/model") == ALLOWED
    assert not hub.repos["me/model"].private
    assert outputs("me/model") == expected("ct_clip")


def test_the_stock_trainer_also_uploads_its_pickle(hub, tmp_path):
    args = TrainingArguments(tmp_path / "run", push_to_hub=True, hub_model_id="me/model", use_cpu=True)
    Trainer(load_model(CLIP), args, processing_class=load_processor(CLIP)).push_to_hub()
    assert uploaded(hub, "me/model") == ALLOWED | {"training_args.bin"}
    assert outputs("me/model") == expected("ct_clip")
    assert "not a medical device" in publish(tmp_path / "run", "me/model", dry_run=True)["card"]


@pytest.fixture
def train_and_push(cli, phantom_manifest, text_encoder, tmp_path):
    def run(**settings):
        training = {f"training__{name}": value for name, value in {"push_to_hub": True, **settings}.items()}
        sets = tiny.assignments(text_encoder, **training)
        return cli("train", "clip", "--preset", "small", "--data", phantom_manifest, "--out", tmp_path / "run", *sets)

    return run


def test_our_trainer_uploads_the_allow_list_once_and_privately(train_and_push, hub, tmp_path):
    assert train_and_push(hub_model_id="me/model", save_strategy="steps", save_steps=1).code == 0
    repo = hub.repos["me/model"]
    assert (repo.private, len(repo.commits), uploaded(hub, "me/model")) == (True, 2, TRAINED)
    assert repo.files()["model.safetensors"] == (tmp_path / "run" / "model.safetensors").read_bytes()
    assert "max_steps: 3" in ModelCard.load("me/model").text


def test_a_failed_upload_does_not_cost_the_trained_model(train_and_push, hub, tmp_path):
    hub.cut = "PUT"
    ran = train_and_push(hub_model_id="me/model", hub_private_repo=False, max_steps=1)
    assert (ran.code, "ctvlp publish" in ran.stderr, hub.repos["me/model"].private) == (2, True, False)
    assert isinstance(load_model(tmp_path / "run"), ctvlp.CTCLIPModel)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "training.hub_model_id"),
        ({"hub_model_id": "me/model", "hub_strategy": "checkpoint"}, "pickles"),
        ({"hub_model_id": "me/open"}, "exists and is public"),
    ],
)
def test_our_trainer_refuses_before_it_trains(settings, said, train_and_push, hub):
    hub.host("me/open")
    ran = train_and_push(**settings)
    assert (ran.code, said in ran.stderr, "Step " in ran.stderr) == (2, True, False)
