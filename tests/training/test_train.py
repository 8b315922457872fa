import json
import os
import subprocess
import sys
import tomllib

import nibabel as nib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor, Trainer, TrainingArguments

import ctvlp
from ctvlp.data import finding_names
from ctvlp.training import load_recipe
from ctvlp.training.job import job_for
from ctvlp.training.loop.trainer import StudyTrainer
from tests import tiny


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_a_run_leaves_a_model_its_recipe_its_log_and_what_it_saw(trained, phantoms):
    assert {path.suffix for path in trained.iterdir()} - {".md", ".py"} == {".json", ".safetensors", ".yaml"}
    log = json.loads((trained / "trainer_state.json").read_text())["log_history"]
    assert log[0]["loss"] == pytest.approx(
        sum(log[0][f"loss/{term}"] for term in ("global", "multi_view", "concepts", "concept_overlap")), rel=1e-3
    )
    assert "eval_loss" in log[-1]
    seen = AutoModel.from_pretrained(trained).config.trained_on
    scans = [tiny.processor().feature_extractor.resample(path) for path in phantoms["train"]["volume"]]
    for name, values in (
        ("spacing", [s.source_spacing for s in scans]),
        ("field_of_view", [s.source_extent for s in scans]),
    ):
        assert (np.min(values, 0) - 1e-3 <= seen[name]["min"]).all()
        assert (np.less(seen[name]["min"], seen[name]["max"]) & (seen[name]["max"] <= np.max(values, 0) + 1e-3)).all()


def test_training_reads_no_label_values_and_no_test_scan(train, table, trained, phantoms, tmp_path):
    blanked = table.assign(**dict.fromkeys(finding_names(phantoms), ""))
    blanked.loc[blanked["split"] == "test", "volume"] += ".gone"
    assert train("--json", frame=blanked).json["steps"] == 3
    torch.testing.assert_close(weights(tmp_path / "out"), weights(trained), rtol=0, atol=0)


@pytest.mark.parametrize("recipe", ["spectrum", "scale-vlp", "clip", "siglip"])
def test_each_recipe_trains_and_continues(recipe, train, text_encoder, trained, tmp_path):
    own = {"processor__knowledge_model": text_encoder, "towers__vision": trained} if recipe == "scale-vlp" else {}
    ran = train(recipe=recipe, data__sampler="shared_finding", **own)
    assert ran.code == 0, ran.stderr
    assert ("relations" in ran.stderr) == (recipe == "spectrum")
    sets = ["--set", "training.max_steps=2", "--set", "data.findings=[emphysema, Spiculation]"]
    sets += ["--set", "model.statement_weight=1"]
    sets += ["--set", f"processor.knowledge_model={text_encoder}"] if own else []
    ran = train("--from", tmp_path / "out", *sets, recipe=recipe, out="more")
    assert ran.code == 0, ran.stderr
    assert "reports affirms Spiculation" in ran.stderr
    before, after = (AutoProcessor.from_pretrained(tmp_path / name).settings.findings for name in ("out", "more"))
    assert after == [*before, "Spiculation"]


@pytest.mark.parametrize(("frozen", "other"), [("vision", "text"), ("text", "vision")])
def test_continuing_with_a_frozen_tower(frozen, other, train, table, trained, tmp_path):
    sets = ["--set", "training.max_steps=3", "--set", f"model.freeze_{frozen}=true"]
    assert train("--from", trained, *sets, frame=table.drop(columns="source")).code == 0
    before, after = weights(trained), weights(tmp_path / "out")
    changed = {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert f"{other}_model" in changed
    assert f"{frozen}_model" not in changed
    assert not AutoModel.from_pretrained(tmp_path / "out").config.trained_on["only_phantoms"]


@pytest.mark.parametrize(
    ("recipe", "setting", "message"),
    [
        ("spectrum", "training.seed=1", "is a t3d model"),
        ("t3d", "model.vision_config.depth=34", "its weights and the config disagree"),
        ("t3d", "model.projection_dim=8", "no size was changed"),
    ],
)
def test_continuing_as_another_model_is_refused(recipe, setting, message, train, trained):
    ran = train("--from", trained, "--set", setting, recipe=recipe)
    assert (ran.code, message in ran.stderr) == (2, True)


def test_a_plain_trainer_gets_the_same_loss_from_a_checkpoint(trained, phantoms, tmp_path):
    model, processor = AutoModel.from_pretrained(trained), AutoProcessor.from_pretrained(trained)
    args = TrainingArguments(
        tmp_path, remove_unused_columns=False, use_cpu=True, per_device_eval_batch_size=4, max_steps=1
    )
    trainer = Trainer(model, args, ctvlp.StudyCollator(processor), phantoms["train"], phantoms["validation"])
    logged = json.loads((trained / "trainer_state.json").read_text())["log_history"][-1]["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(logged)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] != pytest.approx(logged)


def test_the_text_tower_has_its_own_rate_and_the_temperature_does_not_decay(tmp_path):
    model = tiny.model("ct_clip")
    args = TrainingArguments(tmp_path, learning_rate=0.1, weight_decay=0.5, use_cpu=True)
    groups = StudyTrainer(model, args, text_learning_rate=0.01).create_optimizer().param_groups
    settings = {
        id(parameter): (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]
    }
    assert len(settings) == len(tiny.gradients(model))
    assert settings[id(model.text_model.get_input_embeddings().weight)] == (0.01, 0.5)
    assert settings[id(model.text_projection.weight)] == (0.1, 0.5)
    assert settings[id(model.logit_scale)] == (0.1, 0)


@pytest.mark.parametrize(
    "fault", ["missing", "truncated", "2D", "leak", "key", "text key", "finished", "healthy", "tower"]
)
def test_bad_input_stops_the_command_before_any_training(fault, train, table, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(StudyTrainer, "train", None)
    bad, options, expected = tmp_path / "bad.nii.gz", {}, "bad.nii.gz"
    if fault == "truncated":
        bad.write_bytes(open(table["volume"][0], "rb").read()[:20_000])  # noqa: PTH123, SIM115
    elif fault == "2D":
        nib.save(nib.Nifti1Image(np.full((8, 8), -1000, np.int16), np.eye(4)), bad)
    elif fault == "leak":
        table.loc[1, "patient"] = expected = table["patient"][0]
    elif fault == "healthy":
        table["report"], expected = "The liver is normal.", "everyone is healthy"
        options = {"model__statement_weight": 1}
    elif fault != "missing":
        options, expected = {
            "key": ({"model__crops": 2}, "model.crops"),
            "text key": ({"model__text_config__layers": 2}, "layers"),
            "finished": ({"out": trained}, "finished model"),
            "tower": ({"model__freeze_vision": True}, "never trained"),
        }[fault]
    if expected == bad.name:
        table.loc[0, "volume"] = str(bad)
    ran = train(frame=table, **options)
    assert (ran.code, ran.stdout) == (2, "")
    assert expected in ran.stderr
    assert not (tmp_path / "out").exists()


def test_rows_without_a_report_are_left_out_and_an_endless_one_is_named(train, table):
    table.loc[[0, 3], "report"] = ["", " \n"]
    ran = train(frame=table)
    assert "2 rows of the train split have no report" in ran.stderr
    assert "Training on 19 scans" in ran.stderr
    table.loc[4, "report"] = "Emphysema. " * 10_000
    assert f"{table['volume'][4]}: its report has" in train(frame=table, out="other").stderr


def test_skipped_scans_are_counted(train, table):
    table.loc[0, "volume"] += ".gone"
    assert train("--json", frame=table, data__skip_bad_scans=True).json["skipped_scans"] == 1


def test_naming_a_metric_keeps_the_best_checkpoint(train, table, tmp_path):
    settings = {"training__metric_for_best_model": "zero_shot_auroc", "training__save_steps": 1}
    table["split"] = table["split"].replace("test", "validation")
    result = train("--json", training__greater_is_better=False, **settings).json
    state = json.loads((tmp_path / "out" / "trainer_state.json").read_text())
    *during, final = [entry for entry in state["log_history"] if "eval_loss" in entry]
    best = min(during, key=lambda entry: entry["eval_zero_shot_auroc"])
    assert (len(during), state["best_model_checkpoint"]) == (3, None)
    assert result["eval_loss"] == final["eval_loss"] == best["eval_loss"]
    assert result["eval_zero_shot_auroc"] == best["eval_zero_shot_auroc"]
    assert "no rows to evaluate on" in train(frame=table.assign(split="train"), out="other", **settings).stderr


def test_gradient_accumulation_warns_that_it_adds_no_negatives(train):
    ran = train(training__global_batch_size=6, training__gradient_accumulation_steps=2, training__max_steps=1)
    assert "Gradient accumulation adds no negatives: a loss sees 3 of a step's 6 studies" in ran.stderr


def test_a_fraction_is_whole_patients_and_part_of_every_larger_one(phantom_manifest):
    jobs = (job_for(load_recipe("t3d", None, [f"data.fraction={share}"]), None) for share in (0.3, 0.8))
    third, most = (set(job.studies([phantom_manifest], 0)["train"]["patient"]) for job in jobs)
    assert (len(third), len(most)) == (7, 17)
    assert third < most


def test_prepare_fills_the_cache_past_a_bad_scan_and_exports(cli, table, tmp_path, monkeypatch):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))
    table.loc[0, "volume"] += ".gone"
    table.to_csv(tmp_path / "m.csv", index=False)
    command = ["prepare", "spectrum", "--preset", "small", "--data", tmp_path / "m.csv", "--json"]
    first, second = cli(*command), cli(*command, "--export", tmp_path / "int8")
    assert (first.code, first.json["written"], second.json["written"], second.json["reused"]) == (2, 29, 0, 29)
    assert [failure["volume"] for failure in first.json["failures"]] == [table["volume"][0]]
    assert len(list((tmp_path / "int8").rglob("*.nii.gz"))) == 29


def test_a_method_from_another_package_trains_by_name(request, phantom_manifest, text_encoder, tmp_path):
    example = request.config.rootpath / "examples" / "margin_method"
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    installed = tmp_path / "site" / "margin_method-0.1.0.dist-info"  # what pip would write
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    for group, entries in project["entry-points"].items():
        (installed / "entry_points.txt").write_text(
            f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
        )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(example), str(installed.parent)])}
    command = ["train", "margin", "--preset", "small", "--data", phantom_manifest, "--out", tmp_path / "out"]
    command += tiny.assignments(text_encoder, model__margin=0.3)
    subprocess.run([sys.executable, "-m", "ctvlp_cli", *command], env=environment, check=True)
    assert json.loads((tmp_path / "out" / "config.json").read_text())["margin"] == 0.3
    assert json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"][0]["loss/margin"] > 0


def test_continuing_keeps_every_setting_of_the_grid(train, tmp_path):
    assert train(processor__window=[[-1350, 150], [-160, 240]], processor__antialias=False).code == 0
    assert train("--from", tmp_path / "out", "--set", "training.max_steps=1", out="more").code == 0
    first, more = (AutoProcessor.from_pretrained(tmp_path / name).feature_extractor for name in ("out", "more"))
    assert first.settings() == more.settings()
    assert (more.num_channels, more.antialias) == (2, False)
