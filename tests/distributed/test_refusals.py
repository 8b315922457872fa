"""Launches and settings that would silently do less than was asked."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

import ctvlp
from ctvlp.inference import placement
from ctvlp.inference.placement import confirm_joined, join_processes
from ctvlp.training.loop import zero
from ctvlp.training.loop.arguments import training_arguments
from tests.distributed.launching import CONFIGS

BY_ACCELERATE = {"ACCELERATE_DYNAMO_BACKEND": "NO", "ACCELERATE_MIXED_PRECISION": "no"}


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (BY_ACCELERATE | {"MASTER_PORT": "1"}, "Accelerate started only one"),
        ({"SLURM_STEP_NUM_TASKS": "8"}, "SLURM_STEP_NUM_TASKS is 8"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "unset OMPI_COMM_WORLD_SIZE"),
        ({"SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}, "SLURM_STEP_NUM_TASKS is 2"),
    ],
)
def test_a_launch_whose_processes_would_work_alone(variables, message, monkeypatch, tmp_path):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for start in (join_processes, lambda: training_arguments({}, tmp_path)):
        with pytest.raises(ctvlp.InputError, match=message):
            start()


def test_a_process_that_did_not_join_the_others(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ctvlp.InputError, match="WORLD_SIZE is 4, but this process is in a group of 1"):
        confirm_joined(1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ctvlp.InputError, match="--num_processes 2"):
        placement.launched_processes()


def test_deepspeed_that_is_missing_or_did_not_start(monkeypatch):
    with pytest.raises(ctvlp.InputError, match="ZeRO-2 was asked for"):
        zero.require_engine(torch.nn.Linear(1, 1), 2)
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ctvlp.InputError, match=r"ctvlp\[deepspeed\]"):
        zero.requested_config("zero2")


def test_deepspeed_s_reader_runs_no_code_from_a_checkpoint(tmp_path):
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(Touch(), tmp_path / "states.pt")
    with zero.restricted_loading(), pytest.raises(pickle.UnpicklingError):
        TorchCheckpointEngine().load(str(tmp_path / "states.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"deepspeed": "zero4"}, "one of zero2"),
        ({"deepspeed": __file__}, "not valid JSON"),
        ({"deepspeed": {"bf16": {}}}, "no ZeRO stage"),
        ({"deepspeed": {"zero_optimization": {"stage": 2}, "optimizer": {}}}, "section `optimizer`"),
        ({"deepspeed": {"zero_optimization": {"stage": 2, "offload_optimiser": {}}}}, "offload_optimiser"),
        ({"fsdp": "full_shard"}, "ZeRO-3"),
        ({"auto_find_batch_size": True}, "shrink the batch"),
        ({"global_batch_size": 0}, "above 0"),
        ({"global_batch_size": 3, "gradient_accumulation_steps": 4}, "Raise it to 4"),
        ({"report_to": "tensorbored"}, "Use tensorboard"),
    ],
)
def test_a_wrong_setting(settings, message, tmp_path):
    with pytest.raises(ctvlp.InputError, match=message):
        training_arguments(settings, tmp_path)


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.stem)
def test_each_shipped_config_is_what_its_name_says_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config_from_file(str(path))
    asked = zero.requested_config(config.deepspeed_config.get("deepspeed_config_file"))
    assert (config.distributed_type == "DEEPSPEED") == ("zero" in path.stem) == bool(asked)
    assert not asked or f"zero{zero.stage_of(asked)}" in path.stem
    assert ("offload" in json.dumps(asked)) == ("offload" in path.stem)
    assert (config.num_machines > 1) == ("multi-node" in path.stem)
