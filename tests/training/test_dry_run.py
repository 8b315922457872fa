"""What a user learns before queueing a long run: `--dry-run`, and a tower that cannot be loaded."""

import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ctvlp.core.files import locked
from tests.heads import tiny_classifier, tiny_reporter, tiny_segmenter

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


def test_it_leaves_nothing_and_foretells_the_run(train, tmp_path):
    settings = {"training__max_steps": -1, "training__num_train_epochs": 0.9, "training__save_strategy": "steps"}
    tried = train("--dry-run", "--json", out="runs/out", **settings)
    assert tried.code == 0, tried.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.csv"]
    expected = tried.json
    assert expected["steps"] == train("--json", out="runs/out", **settings).json["steps"] > 2
    weights = (tmp_path / "runs" / "out" / "model.safetensors").stat().st_size
    assert expected["output_bytes"] == 3 * expected["checkpoint_bytes"] + weights
    assert 2 * weights < expected["checkpoint_bytes"] < expected["process_memory_bytes"]
    assert expected["cache_bytes"] == 2 * 16 * 24 * 24 * sum(expected["scans"].values())
    assert expected["training_seconds"] > 0
    again = train("--dry-run", out="runs/out")
    assert again.code == 2 and "finished model" in again.stderr


def test_it_refuses_what_the_run_would(train, table, tmp_path):
    table.loc[table.index[table["split"] == "train"][-1], "volume"] = str(tmp_path / "gone.nii.gz")
    ran = train("--dry-run")
    assert ran.code == 2 and "gone.nii.gz" in ran.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.csv"]
    assert train("--dry-run", "--json", data__skip_bad_scans="true").json["skipped_scans"] == 1


def test_it_refuses_a_folder_that_another_run_holds(train, tmp_path):
    with locked(tmp_path / "out"):
        ran = train("--dry-run")
    assert ran.code == 2 and "another run is writing" in ran.stderr


@pytest.mark.parametrize("recipe", ["t3d", "classifier-probe", "segmenter", "reporter"])
def test_it_tries_a_head_or_an_adaptation(recipe, cli, trained, phantom_manifest, tmp_path):
    settings = {"segmenter": tiny_segmenter, "reporter": tiny_reporter}.get(recipe, tiny_classifier).assignments()
    settings += ["--preset", "adapt"] if recipe == "t3d" else []
    ran = cli("train", recipe, "--from", trained, "--data", phantom_manifest, "--out", tmp_path, "--dry-run", *settings)
    assert ran.code == 0, ran.stderr
    assert all(part in ran.stdout for part in ("Memory:", "Disk:", "for 3 steps"))
    assert not list(tmp_path.iterdir())


def test_it_counts_the_frozen_weights_that_checkpoints_leave_out(cli, trained, phantom_manifest, tmp_path):
    command = ["train", "reporter", "--from", trained, "--data", phantom_manifest, "--out", tmp_path, "--json"]
    command += tiny_reporter.assignments(model__lora_rank=1)
    expected = cli(*command, "--dry-run").json["output_bytes"]
    assert cli(*command).code == 0
    assert expected == pytest.approx((tmp_path / "model.safetensors").stat().st_size, rel=0.02)


def test_the_command_in_the_error_converts_a_pickled_tower(train, text_encoder, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(text_encoder, tmp_path / "pickled"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    ran = train("--dry-run", towers__text=folder)
    assert ran.code == 2
    [(_, _, code, *arguments)] = [shlex.split(line) for line in ran.stderr.splitlines() if "python -c" in line]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    (tmp_path / "command.py").write_text(code)
    runpy.run_path("command.py")
    assert train("--dry-run", towers__text="converted").code == 0
