"""Two real processes, started as a user would: under DDP, ZeRO-2 and ZeRO-3, and as two nodes of a Slurm job."""

import json
import re

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoProcessor

import ctvlp
from ctvlp.core.files import PARTIAL_PREFIX
from tests.distributed.cases import BACKENDS, HEADS, METHODS, SLURM_RUN, STEPS, Launches
from tests.distributed.steps import expected_step, fixed_model, largest_error

NAMES = {"ddp": "DDP", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}


@pytest.fixture(scope="module")
def launches(tmp_path_factory, phantom_manifest, phantoms, text_encoder, trained):
    return Launches(tmp_path_factory.mktemp("launches"), phantom_manifest, phantoms, text_encoder, trained)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def launch(backend, launches):
    return getattr(launches, backend)


def weights(folder):
    return load_file(folder / "model.safetensors")


def first_loss(folder):
    return json.loads((folder / "trainer_state.json").read_text())["log_history"][0]["loss"]


def assert_trained(launch, name, how):
    """The run says how it ran, prints one result, and leaves a whole model that plain `from_pretrained` loads."""
    ran, other = launch.succeeded(name), launch.ranks(name)[1]
    assert f"over 2 processes under {how}" in ran.stderr
    assert (ran.json["steps"], other.stdout, "Step 1" in other.stderr) == (3, "", False)
    model, loaded = AutoModel.from_pretrained(launch.folder / name, output_loading_info=True)
    assert not any(loaded.values())
    assert all(weight.numel() and weight.isfinite().all() for weight in model.parameters())
    assert not (launch.folder / name / "checkpoints").exists()
    return model


@pytest.mark.parametrize("case", STEPS)
def test_two_processes_give_one_process_s_loss_and_gradients(case, launch, launches):
    launch.succeeded(case)
    expected = expected_step(launches.folder / STEPS[case]["name"], **STEPS[case])
    for rank in (0, 1):
        assert largest_error(load_file(launch.folder / f"{case}.{rank}"), expected) < 1e-5


def test_in_those_steps_only_the_first_process_has_organs_and_relations(launches):
    batch, model = load_file(launches.folder / "spectrum"), fixed_model("spectrum", "resnet")
    first, second = (
        model(**{key: value[part] for key, value in batch.items()}, return_loss=True).statistics
        for part in (slice(0, 4), slice(4, 8))
    )
    assert first["studies_with_organs"] > 0 < first["relations"]
    assert second["studies_with_organs"] == second["relations"] == 0


@pytest.mark.parametrize("name", [*METHODS, *HEADS])
def test_each_script_trains_and_saves(name, launch, backend, launches, trained):
    model = assert_trained(launch, name, NAMES[backend])
    assert "A step takes 5 studies" in launch.succeeded(name).stderr
    assert first_loss(launch.folder / name) == pytest.approx(first_loss(launches.ddp.folder / name), rel=1e-4)
    # Adam turns rounding noise into whole steps, so the weights agree only in bulk.
    own, under_ddp = (
        torch.cat([w.flatten().float() for w in weights(run.folder / name).values()]) for run in (launch, launches.ddp)
    )
    assert ((own - under_ddp).abs() < 1e-4).float().mean() > 0.98
    if name in HEADS:
        before = weights(trained)["vision_model.network.conv1.weight"]
        assert torch.equal(model.encoder.vision_model.network.conv1.weight, before) == model.config.freeze_vision


def test_a_dry_run_foretells_the_run_and_leaves_nothing(launch):
    told = launch.succeeded("dry").json
    assert (told["processes"], told["steps"]) == (2, launch.succeeded("whole").json["steps"])
    size = (launch.folder / "whole" / "model.safetensors").stat().st_size
    assert told["output_bytes"] == 3 * told["checkpoint_bytes"] + size
    assert launch.ranks("dry")[1].stdout == ""
    assert not (launch.folder / "dry").exists() and not list(launch.folder.glob(f"{PARTIAL_PREFIX}*"))


def test_the_reporter_writes_after_the_shipped_zero3(launches, phantoms):
    model = assert_trained(launches.zero3, "shipped", "ZeRO-3")
    inputs = AutoProcessor.from_pretrained(launches.zero3.folder / "shipped")(
        phantoms["test"][0]["volume"], return_tensors="pt"
    )
    with pytest.warns(ctvlp.InputWarning, match="phantoms"):
        assert model.generate(**inputs, min_new_tokens=3, max_new_tokens=3).shape[1] == inputs.input_ids.shape[1] + 3


@pytest.mark.parametrize(("backend", "name"), [("ddp", "probe"), ("zero3", "probe"), ("zero3", "lora")])
def test_a_head_s_other_recipes(name, backend, launch):
    assert assert_trained(launch, name, NAMES[backend]).config.calibration


def test_validation_counts_each_study_once(launch, phantoms):
    folder, rows = launch.folder / "classifier", phantoms["validation"].to_list()
    assert len(rows) % 2
    loss = AutoModel.from_pretrained(folder)(**ctvlp.StudyCollator(AutoProcessor.from_pretrained(folder))(rows)).loss
    assert launch.succeeded("classifier").json["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_offloading_and_bf16(backend, launch, launches):
    assert_trained(launch, "offload", NAMES[backend])
    assert launch.succeeded("offload").json["train_loss"] == pytest.approx(
        launch.succeeded("t3d").json["train_loss"], rel=1e-3
    )
    assert assert_trained(launch, "bf16", NAMES[backend]).dtype == torch.float32
    half, full = first_loss(launch.folder / "bf16"), first_loss(launches.zero2.folder / "fp32")
    assert 1e-5 < abs(half / full - 1) < 0.1


def test_zero3_ends_with_the_best_checkpoint(launches):
    log = json.loads((launches.zero3.folder / "best" / "trainer_state.json").read_text())["log_history"]
    *during, _ = [entry["eval_loss"] for entry in log if "eval_loss" in entry]
    assert launches.zero3.succeeded("best").json["eval_loss"] == pytest.approx(min(during))


def test_the_reporter_comes_split_and_in_bf16_and_checkpoints_no_frozen_weight(launches):
    assert "Frozen: {(torch.bfloat16, 0)}" in launches.zero3.succeeded("reporter-bf16").stderr
    checkpoint = launches.zero3.folder / "reporter-stopped/checkpoints/checkpoint-3"
    assert not any(".base_layer." in name for name in weights(checkpoint))
    first, second = checkpoint.glob("global_step*/*model_states.pt")
    assert b".base_layer." not in first.read_bytes() + second.read_bytes()


def test_a_deepspeed_config_may_not_change_the_batch(launches):
    assert all(ran.code == 2 and "train_batch_size=64" in ran.stderr for ran in launches.zero2.ranks("mismatch"))


def test_16_bit_weights_where_a_config_asks_for_them(launches):
    assert assert_trained(launches.zero2, "native", "ZeRO-2").dtype == torch.bfloat16


def test_a_plain_trainer_gets_its_pretrained_towers_under_zero3(launches, trained, text_encoder):
    launches.zero3.succeeded("plain")
    saved, name = weights(launches.zero3.folder / "plain"), "embeddings.word_embeddings.weight"
    assert torch.equal(saved[f"text_model.{name}"], load_file(f"{text_encoder}/model.safetensors")[name])
    name = "vision_model.network.conv1.weight"
    assert torch.equal(saved[name], weights(trained)[name])


@pytest.mark.parametrize(("backend", "prefix"), [*((name, "") for name in BACKENDS), ("zero3", "reporter-")])
def test_sigterm_to_one_process_saves_in_all_and_nothing_is_lost(prefix, backend, launch):
    assert [ran.code for ran in launch.ranks(f"{prefix}terminated")] == [143, 143]
    assert "Resuming from checkpoint-3" in launch.succeeded(f"{prefix}resumed").stderr
    resumed, whole = (weights(launch.folder / f"{prefix}{name}") for name in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_damaged_part_of_a_checkpoint_takes_both_back_to_the_one_before(launch):
    told = launch.succeeded("damaged").stderr
    assert "checkpoint-3: is damaged" in told
    assert "Resuming from checkpoint-2" in told
    torch.testing.assert_close(weights(launch.folder / "damaged"), weights(launch.folder / "whole"), rtol=0, atol=0)


def test_sigkill_while_one_process_is_still_saving(launches):
    assert "Resuming from checkpoint-2" in launches.zero3.succeeded("killed").stderr
    folder = launches.zero2.folder
    torch.testing.assert_close(weights(folder / "killed"), weights(folder / "whole"), rtol=0, atol=0)


def test_a_slurm_job_on_two_nodes_saves_when_its_time_is_up(launches):
    assert "over 2 processes under DDP" in launches.slurm, launches.slurm
    stopped = re.search(r"resumes from step (\d+)", launches.slurm)
    assert stopped and int(stopped[1]) < SLURM_RUN["training__max_steps"], launches.slurm
    assert f"Resuming from checkpoint-{stopped[1]}" in launches.ddp.succeeded("job").stderr
    whole = weights(launches.ddp.folder / "whole-job")
    torch.testing.assert_close(weights(launches.folder / "job"), whole, rtol=0, atol=0)


def test_one_process_s_nan_loss_stops_both_and_names_the_studies(launch):
    ranks = launch.ranks("nan_scan")
    spoiled = re.search(r"Spoiled (.*)", ranks[1].stderr)[1]
    for ran in ranks:
        assert ran.code == 2
        assert "the loss is not finite at step 3" in ran.stderr
        assert f"The studies:\n  {spoiled}\nThe last good checkpoint is nan_scan/checkpoints/checkpoint-2" in ran.stderr


def test_one_process_s_nan_gradient_stops_both_and_keeps_the_checkpoint(launch):
    for ran in launch.ranks("nan_gradient"):
        assert (ran.code, "the gradient is not finite at step 3" in ran.stderr) == (2, True), ran.stderr
        assert len(set(re.findall(r"\S+\.nii\.gz", ran.stderr))) == 9
    kept = AutoModel.from_pretrained(launch.folder / "nan_gradient" / "checkpoints" / "checkpoint-2")
    assert all(weight.isfinite().all() for weight in kept.parameters())


@pytest.mark.parametrize(
    ("name", "message"),
    [("unreadable_scan", ".nii.gz: is cut short"), ("too-small", "Raise it to 2"), ("taken", "Error: t3d")],
)
def test_bad_input_stops_both_with_its_message(name, message, launches):
    assert [(ran.code, message in ran.stderr) for ran in launches.ddp.ranks(name)] == [(2, True)] * 2


@pytest.mark.parametrize(
    ("name", "table", "read"),
    [("evaluate", "predictions.csv", pd.read_csv), ("embed", "scans.parquet", pd.read_parquet)],
)
def test_inference_on_two_processes_is_that_of_one(name, table, read, launches, cli, tmp_path):
    assert launches.ddp.succeeded(name).json
    assert launches.ddp.ranks(name)[1].stdout == ""
    assert cli(*launches.inference(name, tmp_path / name)).code == 0
    two, one = (read(folder / name / table) for folder in (launches.ddp.folder, tmp_path))
    if name == "embed":
        two, one = (frame.sort_values("volume", ignore_index=True) for frame in (two, one))
    pd.testing.assert_frame_equal(two, one, atol=1e-5)
