import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from huggingface_hub import ModelCard

import ctvlp
from ctvlp.core.formatting import as_text
from ctvlp.data.manifest.io import read_manifest, write_manifest
from ctvlp.hub import terms
from ctvlp.hub.cards import new_card, public_recipe
from ctvlp.hub.uploading import publish
from tests import tiny
from tests.heads import tiny_classifier, tiny_reporter
from tests.stored.outputs import FOLDER

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")

CLIP = FOLDER / "ct_clip"


def copy_of(manifest, path, **sidecar):
    write_manifest(read_manifest(manifest), path, sidecar={"findings": tiny.FINDINGS, **sidecar})
    return path


def figures(card):
    return {(found.dataset_split, found.metric_type): found.metric_value for found in card.data.eval_results}


def test_a_runs_card_is_written_from_the_run(trained, phantoms, tmp_path, monkeypatch):
    card = ModelCard.load(trained / "README.md")
    logged = json.loads((trained / "trainer_state.json").read_text())["log_history"]
    loss = [entry["eval_loss"] for entry in logged if "eval_loss" in entry][-1]
    assert figures(card)["validation", "loss"] == pytest.approx(loss, abs=1e-4)
    assert not any("runtime" in name for _, name in figures(card))
    count = len(phantoms["train"])
    for said in (
        f"| train | {count} | {count} | {count} |",
        "not a medical device",
        "synthetic phantoms",
        "2312.01529",
    ):
        assert said in card.text
    shown = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card.text, re.DOTALL)[1])
    saved = yaml.safe_load((trained / "recipe.yaml").read_text())
    assert shown["towers"]["text"] == "(local)"
    assert all(shown[name] == saved[name] for name in ("model", "processor", "data", "training"))

    shutil.copytree(trained, tmp_path / "path/to/this/folder")
    shutil.copy(phantoms["test"][0]["volume"], tmp_path / "scan.nii.gz")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], scope := {})
    assert len(scope["result"]) == 2


def test_nothing_of_the_machine_or_the_patients_is_uploaded(
    cli, hub, phantom_manifest, text_encoder, tmp_path, monkeypatch
):
    """Each private thing has the word SECRET in it. Relative paths of two parts look like repo ids."""
    site = tmp_path / "SECRET-site"
    for name in ("SECRET/text", "SECRET/knowledge"):
        shutil.copytree(text_encoder, site / name)
    shutil.copytree(FOLDER / "ct_clip", site / "SECRET-vision")
    (site / "SECRET.yaml").write_text("extends: default\n")
    rows = read_manifest(phantom_manifest)
    rows = rows.assign(**{name: "SECRET-" + rows[name] for name in ("patient", "study")})
    rows["report"] += " Discussed with Dr SECRET."
    write_manifest(rows, site / "SECRET.csv", sidecar={"cohort": "SECRET ward", "findings": tiny.FINDINGS})
    monkeypatch.chdir(site)
    vit = {"model_type": "ct_vit", "patch_size": [4, 4, 4], "num_hidden_layers": 1}
    sets = ["--set", f"model.vision_config={vit}", "--set", "processor.size={depth: 8, height: 12, width: 12}"]
    for assignment in (
        *(
            "towers.text=SECRET/text",
            f"towers.vision={site / 'SECRET-vision'}",
            "model.text_config.num_hidden_layers=1",
        ),
        *("processor.knowledge_model=SECRET/knowledge", "processor.vocabulary=SECRET.yaml", "training.run_name=SECRET"),
        *("training.max_steps=1", "training.per_device_train_batch_size=4", "model.allow_random_frozen_tower=true"),
    ):
        sets += ["--set", assignment]
    ran = cli("train", "scale-vlp", "--preset", "small", "--data", "SECRET.csv", "--out", "SECRET/run", *sets)
    assert ran.code == 0, ran.stderr
    sets = tiny_classifier.assignments(training__max_steps=1)
    ran = cli("train", "classifier", "--from", "SECRET/run", "--data", "SECRET.csv", "--out", "SECRET/head", *sets)
    assert ran.code == 0, ran.stderr
    assert cli("evaluate", "SECRET/head", "--data", "SECRET.csv", "--out", "SECRET/measured").code == 0
    publish("SECRET/run", "me/method")
    publish("SECRET/head", "me/head", metrics="SECRET/measured")

    assert b"SECRET" in Path("SECRET/run/recipe.yaml").read_bytes()
    for repo in hub.repos.values():
        for name, content in repo.files().items():
            assert b"secret" not in content.lower(), name
            assert str(tmp_path).encode() not in content, name
    measured = json.loads(Path("SECRET/measured/metrics.json").read_text())["classification"]["macro"]["auroc"]
    assert figures(ModelCard.load("me/head"))["test", "macro.auroc"] == pytest.approx(measured, abs=1e-4)


def test_a_new_setting_that_takes_text_is_withheld():
    training = {"hub_token": "hf_abc", "deepspeed": {"nvme_path": "/scratch", "stage": 3}, "optim": "sgd", "seed": 1}
    sections = {"towers": {"text": "owner/bert"}, "model": {"new": ["a/b", 2], "pooling": "mean"}, "processor": {}}
    shown = public_recipe({"method": "t3d", "preset": "paper", "data": {}, "training": training, **sections}, ["mean"])
    assert shown["towers"] == {"text": "owner/bert"}
    assert shown["model"] == {"new": ["(local)", 2], "pooling": "mean"}
    assert shown["training"] == {"deepspeed": {"nvme_path": "(local)", "stage": 3}, "optim": "sgd", "seed": 1}


def test_terms_pass_from_data_and_towers_through_the_hub_to_a_head(cli, hub, phantom_manifest, text_encoder, tmp_path):
    hub.host("maker/bert", text_encoder, **{"README.md": "---\nlicense: mit\n---\n"})
    first = copy_of(phantom_manifest, tmp_path / "first.csv", cohort="CT-RATE")
    sets = tiny.assignments("maker/bert", training__max_steps=1)
    assert cli("train", "clip", "--preset", "small", "--data", first, "--out", tmp_path / "clip", *sets).code == 0
    card = ModelCard.load(tmp_path / "clip" / "README.md")
    assert (card.data.license, card.data.datasets) == ("cc-by-nc-sa-4.0", ["ibrahimhamamci/CT-RATE"])
    assert card.data.base_model == ["maker/bert"]
    publish(tmp_path / "clip", "me/clip")

    second = copy_of(phantom_manifest, tmp_path / "second.csv")
    sets = ["--preset", "small", *tiny_classifier.assignments(training__max_steps=1)]
    assert (
        cli("train", "classifier", "--from", "me/clip", "--data", second, "--out", tmp_path / "head", *sets).code == 0
    )
    card = ModelCard.load(tmp_path / "head" / "README.md")
    assert card.data.license == "cc-by-nc-sa-4.0"
    assert "**Non-commercial use only.**" in card.text
    assert {source["name"]: source["licence"] for source in card.data.ctvlp["sources"]} == {
        "undisclosed data": "unknown",
        "CT-RATE": "cc-by-nc-sa-4.0",
        "maker/bert": "mit",
        "me/clip": "none",
    }


def test_a_language_model_in_a_folder_passes_on_its_terms(cli, trained, phantom_manifest, tmp_path):
    language = tiny_reporter.save_language_model(tmp_path / "SECRET")
    (tmp_path / "SECRET" / "README.md").write_text("---\nlicense: llama2\n---\n")
    sets = tiny_reporter.assignments(language, training__max_steps=1)
    assert (
        cli("train", "reporter", "--from", trained, "--data", phantom_manifest, "--out", tmp_path / "run", *sets).code
        == 0
    )
    assert ModelCard.load(tmp_path / "run" / "README.md").data.license == "llama2"
    snapshot = publish(tmp_path / "run", "me/reporter", local=True)["snapshot"]
    assert not [path.name for path in snapshot.iterdir() if b"SECRET" in path.read_bytes()]


def test_an_export_keeps_its_datas_terms(cli, phantom_manifest, tmp_path):
    write_manifest(read_manifest(phantom_manifest)[:3], tmp_path / "m.csv", sidecar={"cohort": "CT-RATE"})
    options = ["--data", tmp_path / "m.csv", "--export", tmp_path / "export", "--workers", 1]
    assert cli("prepare", "t3d", "--preset", "small", *options).code == 0
    assert terms.data_sources([tmp_path / "export" / "manifest.csv"]) == [terms.COHORTS["CT-RATE"]]


@pytest.mark.parametrize(
    ("sidecar", "name", "licence"),
    [
        ({"cohort": "INSPECT"}, "INSPECT", "non-commercial, under its data use agreement"),
        ({"cohort": "BIMCV-R"}, "BIMCV-R", "unknown"),
        ({"cohort": "Ward 7"}, "undisclosed data", "unknown"),
        ({"cohort": "LIDC-IDRI", "licence": "CC BY 3.0"}, "LIDC-IDRI", "cc-by-3.0"),
        ({"license": "Internal use"}, "undisclosed data", "Internal use"),
    ],
)
def test_a_manifests_terms(sidecar, name, licence, tmp_path):
    write_manifest(pd.DataFrame({"volume": ["a.nii"]}), tmp_path / "m.csv", sidecar=sidecar)
    assert [(source.name, source.licence) for source in terms.data_sources([tmp_path / "m.csv"])] == [(name, licence)]


@pytest.mark.parametrize(
    ("front_matter", "licence"),
    [
        (None, "unknown"),
        ("license: [mit]", "mit"),
        ("license: other\nlicense_name: public-domain", "public-domain"),
        ("license: [unclosed", "unknown"),
        ("ctvlp: {sources: [3]}", "unknown"),
    ],
)
def test_a_base_models_terms(front_matter, licence, tmp_path):
    if front_matter:
        (tmp_path / "README.md").write_bytes(f"---\n{front_matter}\n---\n".replace("\n", "\r\n").encode())
    assert terms.model_sources("text model", tmp_path) == [terms.Source("text model", "a local copy", licence)]


def test_the_hub_is_not_asked_for_the_card_of_a_local_file(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tower.safetensors").touch()
    assert terms.model_sources("vision model", "tower.safetensors") == [terms.Source("vision model", "a local copy")]
    assert not hub.requests


@pytest.mark.parametrize(
    ("licences", "stated"),
    [
        (["none"], None),
        (["none", "mit"], "mit"),
        (["mit", "unknown"], "unknown"),
        (["cc-by-nc-sa-4.0", "apache-2.0", "unknown"], "cc-by-nc-sa-4.0"),
        (["cc-by-nc-sa-4.0", "llama2"], "other"),
        (["Internal use"], "other"),
    ],
)
def test_the_strictest_terms_are_the_cards(licences, stated):
    assert terms.licence_metadata([terms.Source("", "", licence) for licence in licences]).get("license") == stated


def test_metrics_join_the_card_and_its_owners_edits_stay(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "README.md").write_text((trained / "README.md").read_text() + "\nAsk us for the protocol.\n")
    own = {"data": {"split": "test", "scans": 9}, "zero_shot": {"macro": {"auroc": 0.81234, "f1": None}}}
    own["patients_seen_in_training"], own["data"]["labelled_by_ctvlp"] = 2, ["Emphysema"]
    own["retrieval"] = {"text_to_volume": {"recall_at_10": 0.5}}
    (tmp_path / "metrics.json").write_text(json.dumps({"format_version": 1, "models": {"other": {}, "run": own}}))
    card = ModelCard(publish(folder, "me/t3d", metrics=tmp_path, dataset="A|<b>", dry_run=True)["card"])
    tested = {name: value for (split, name), value in figures(card).items() if split == "test"}
    assert tested == {"macro.auroc": 0.8123, "text_to_volume.recall_at_10": 0.5}
    assert ("validation", "loss") in figures(card)
    assert card.data.model_name == "me/t3d"
    caveats = "scans: 9; patients seen in training: 2; findings labelled by ctvlp: 1"
    assert rf"| A\|&lt;b>; {caveats} | test | macro.auroc | 0.8123 |" in card.text
    assert card.text.endswith("Ask us for the protocol.\n")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("{", "cannot be read"),
        ("[]", "not an evaluation's"),
        ('{"format_version": 2}', "Upgrade"),
        ('{"format_version": 1, "models": {"a": {}}}', "compares a"),
        ('{"format_version": 1, "segmentation": {"macro": {"dice": 1}}}', "no results of a ct-zero-shot"),
    ],
)
def test_wrong_metrics_are_refused(content, said, tmp_path):
    (tmp_path / "metrics.json").write_text(content)
    with pytest.raises(ctvlp.InputError, match=said):
        publish(CLIP, "me/model", metrics=tmp_path / "metrics.json", dry_run=True)


def test_a_newer_card_is_refused_and_a_hand_written_one_kept(tmp_path):
    folder = shutil.copytree(CLIP, tmp_path / "model")
    (folder / "README.md").write_text("# Ours\n")
    assert ModelCard(publish(folder, "me/model", dry_run=True)["card"]).text.strip() == "# Ours"
    (folder / "README.md").write_text("---\nctvlp: {format_version: 2}\n---\n")
    with pytest.raises(ctvlp.InputError, match="Upgrade"):
        publish(folder, "me/model", dry_run=True)


def test_new_results_replace_their_like_and_leave_a_namesake(tmp_path):
    folder = shutil.copytree(CLIP, tmp_path / "model")
    for dataset, figures in (("北京", {"auroc": 0.6, "f1": 0.1}), ("上海", {"auroc": 0.7}), ("北京", {"auroc": 0.8})):
        (tmp_path / "metrics.json").write_text(json.dumps({"format_version": 1, "zero_shot": {"macro": figures}}))
        card = publish(folder, "me/model", metrics=tmp_path, dataset=dataset, dry_run=True)["card"]
        (folder / "README.md").write_text(card, encoding="utf-8")
    found = [(result.dataset_name, result.metric_value) for result in ModelCard(card).data.eval_results]
    assert found == [("北京", 0.8), ("上海", 0.7)]


def test_words_stay_text():
    assert as_text("<img src=x>\n# [a](b) [c]: d [0, 1]") == r"&lt;img src=x> \# [a]\(b) [c]\: d [0, 1]"


@pytest.mark.parametrize(
    ("settings", "claims_organs"), [({}, True), ({"untrained_terms": ["organ"]}, False), ({"organ_weight": 0.0}, False)]
)
def test_a_card_claims_only_what_was_trained(settings, claims_organs):
    text = new_card(tiny.model("spectrum", **settings).config, tiny.processor("spectrum"), []).text
    assert ("aligns organs" in text) == claims_organs
    assert ("taught it nothing: organ" in text) == ("untrained_terms" in settings)


def test_the_results_of_other_weights_are_refused(trained, phantom_manifest, cli, tmp_path):
    assert cli("evaluate", trained, "--data", phantom_manifest, "--resamples", 0, "--out", tmp_path / "e").code == 0
    assert "auroc" in publish(trained, "me/model", dry_run=True, metrics=tmp_path / "e")["card"]
    with pytest.raises(ctvlp.InputError, match="other weights"):
        publish(FOLDER / "t3d", "me/model", dry_run=True, metrics=tmp_path / "e")
