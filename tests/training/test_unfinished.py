"""An unfinished run: what it may be resumed on, damage to its checkpoints, and disks that fail."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import pandas as pd
import pytest
import torch
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerBase

import ctvlp
from ctvlp.core.files import locked
from ctvlp.demo.cohort import write_cohort
from ctvlp.training import identity, load_recipe, train
from ctvlp.training.checkpoints import CHECKSUMS, damage
from ctvlp.training.loop.trainer import StudyTrainer
from tests import tiny

SETTINGS = {"training__save_strategy": "steps", "training__save_steps": 1}
PLAIN = SimpleNamespace(save_only_model=False, deepspeed=None)


def stop_after_step_2(patch):
    step = StudyTrainer.training_step

    def stopping(self, *args):
        if self.state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
        return step(self, *args)

    patch.setattr(StudyTrainer, "training_step", stopping)


@pytest.fixture(scope="module")
def run(text_encoder):
    def run(root, out="out", **settings):
        recipe = load_recipe("t3d", "small", tiny.assignments(text_encoder, **SETTINGS | settings)[1::2])
        return train(recipe, [root / "data/manifest.csv"], root / out)

    return run


@pytest.fixture(scope="module")
def stopped(run, tmp_path_factory):
    """A folder with `data`, an `unbroken` run on it, and in `out` the same run with checkpoints 1 and 2."""
    root = tmp_path_factory.mktemp("stopped")
    write_cohort(root / "data", 13)
    run(root, "unbroken")
    with pytest.MonkeyPatch.context() as patch:
        stop_after_step_2(patch)
        with pytest.raises(SystemExit):
            run(root)
    return root


@pytest.fixture
def root(stopped, tmp_path):
    """All of it, moved."""
    return shutil.copytree(stopped, tmp_path / "moved", copy_function=shutil.copy)


def assert_ends_unbroken(root):
    torch.testing.assert_close(
        *(load_file(root / name / "model.safetensors") for name in ("out", "unbroken")), rtol=0, atol=0
    )
    assert sorted(os.listdir(root / "out")) == sorted(os.listdir(root / "unbroken"))  # noqa: PTH208


def edit_table(root, change):
    path = root / "data/manifest.csv"
    change(pd.read_csv(path, dtype=str)).to_csv(path, index=False)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_the_middle(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    path.write_bytes(content)


def test_a_moved_dataset_resumes_with_columns_that_change_no_input(run, root, caplog):
    edit_table(root, lambda table: table.assign(slope="", note="seen"))
    with caplog.at_level("INFO", "ctvlp"):
        run(root)
    assert "Resuming from checkpoint-2" in caplog.text
    assert_ends_unbroken(root)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"slope": "2", "intercept": "-100"}, "the slope column, the intercept column"),
        ({"orientation": "LPS"}, "the orientation column"),
        ({"report": "Emphysema."}, "the report column"),
        ({"patient": lambda table: table["patient"].mask(table["split"] == "train", "one")}, "the patient column"),
        ("phantom-0-0003.nii.gz", "phantom-0-0003.nii.gz"),
        ("phantom-0-0003-organs.nii.gz", "phantom-0-0003-organs.nii.gz"),
    ],
)
def test_other_voxels_or_texts_do_not_resume(change, named, run, root):
    if isinstance(change, dict):
        edit_table(root, lambda table: table.assign(**change))
    else:
        image = nib.load(path := root / "data/phantoms" / change)
        nib.save(nib.Nifti1Image(image.get_fdata()[::-1], image.affine, image.header), path)
    with pytest.raises(ctvlp.InputError, match=f"other settings or data. What differs: .*{named}"):
        run(root)
    assert damage(root / "out/checkpoints/checkpoint-2", PLAIN) is None


def test_a_tower_counts_by_its_content_and_not_by_its_path(run, root, text_encoder):
    tower = shutil.copytree(text_encoder, root / "tower")
    words = (tower / "tokenizer.json").read_text()
    (tower / "tokenizer.json").write_text(words.replace('"left"', '"links"'))
    with pytest.raises(ctvlp.InputError, match=r"What differs: towers\.text\."):
        run(root, towers__text=tower)
    (tower / "tokenizer.json").write_text(words)
    assert run(root, towers__text=tower)["steps"] == 3


def test_a_large_cohort_is_compared_by_samples_that_reach_each_file_s_end(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "READ_ALL_UP_TO", 0)
    contents = [bytes(10**5), bytes(10**5), b"x" + bytes(10**5 - 1), bytes(10**5 - 1) + b"x", bytes(10**5 + 1)]
    for index, content in enumerate(contents):
        (tmp_path / str(index)).write_bytes(content)
    same, *others = identity._contents([[tmp_path / str(index)] for index in range(5)])
    assert (same, len(set(others))) == (others[0], 4)


@pytest.mark.parametrize(
    ("name", "digests"),
    {
        "t3d": "ad009f72 8e6738a0 633094ea 178d8b54",
        "spectrum": "34822458 d91082f7 93fc361a 6fb30d15",
        "scale-vlp": "01b6cf2f b1cb126d cfc6b74b f9b59260",
        "clip": "47cf20f2 d1fff686 4675d404 2e07e5cf",
        "siglip": "0647dd13 ed5b1dea c17fe44f be540cc5",
        "classifier": "191b81bd 0068a51f d56f020a 7daa4d80",
        "classifier-probe": "97dd0c2b c53a3e73 29ca345d 38de79d4",
        "reporter": "f1918eb9 0623273b 3a53dcb0 40a3ae27",
        "segmenter": "c1076ef6 7668a997 a0499194 54cde829",
    }.items(),
)
def test_the_shipped_recipes_still_match_the_records_of_format_1(name, digests):
    """The digests are the release's own. A changed recipe would strand the runs that began with it."""
    rows = Dataset.from_dict(
        {"volume": ["/data/a.nii.gz", "/data/b.nii.gz"], "report": ["Emphysema.", "No emphysema."]}
    )
    args = SimpleNamespace(deepspeed=None, gradient_accumulation_steps=1, global_batch_size=16)
    recipes = (load_recipe(name, preset) for preset in ("paper", "full", "small", "nodules"))
    kept = (recipe.in_format_1 or recipe for recipe in recipes)
    assert [identity.format_1(recipe, args, rows, None)[:8] for recipe in kept] == digests.split()


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("spoil", [halve, Path.unlink, zero_the_middle])
def test_damage_to_each_file_is_found(spoil, has_checksums, root):
    checkpoint = root / "out/checkpoints/checkpoint-2"
    needed = {"config.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "trainer_state.json"}
    if not has_checksums:
        (checkpoint / CHECKSUMS).unlink()
        needed -= {"model.safetensors"} if spoil is zero_the_middle else set()
    for name in {*needed, "rng_state.pth", "tokenizer.json"} if has_checksums else needed:
        content = (checkpoint / name).read_bytes()
        assert damage(checkpoint, PLAIN) is None
        spoil(checkpoint / name)
        assert damage(checkpoint, PLAIN).startswith(name)
        (checkpoint / name).write_bytes(content)


@pytest.mark.parametrize(("stage", "prefix"), [(2, ""), (3, "bf16_")])
def test_each_of_deepspeed_s_files_is_needed(stage, prefix, root):
    checkpoint = root / "out/checkpoints/checkpoint-2"
    args = SimpleNamespace(
        save_only_model=False, deepspeed=True, world_size=2, deepspeed_plugin=SimpleNamespace(zero_stage=stage)
    )
    names = [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
    owners = [""] if stage == 2 else ["zero_pp_rank_0_", "zero_pp_rank_1_"]
    names = [f"global_step2/{name}" for name in [*names, *(f"{owner}mp_rank_00_model_states.pt" for owner in owners)]]
    (checkpoint / "global_step2").mkdir()
    for name in names:
        shutil.copy(checkpoint / "optimizer.pt", checkpoint / name)
    (checkpoint / "latest").write_text("global_step2")
    for name in (CHECKSUMS, "optimizer.pt"):
        (checkpoint / name).unlink()
    for name in [*names, "latest"]:
        content = (checkpoint / name).read_bytes()
        assert damage(checkpoint, args) is None
        for spoil in (halve, Path.unlink):
            spoil(checkpoint / name)
            assert damage(checkpoint, args).startswith(name)
        (checkpoint / name).write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "pattern", "then"),
    [(Path.unlink, "*-2/trainer_state.json", "the one before"), (halve, "*/optimizer.pt", "the start")],
)
def test_a_damaged_checkpoint_falls_back(spoil, pattern, then, run, root):
    for path in list((root / "out/checkpoints").glob(pattern)):
        spoil(path)
    with pytest.warns(ctvlp.InputWarning, match=f"is damaged: {path.name} .* from {then}"):
        run(root)
    assert_ends_unbroken(root)


@pytest.mark.parametrize("spoil", [halve, Path.unlink])
def test_a_damaged_record_is_named_and_the_checkpoints_stay(spoil, run, root):
    spoil(root / "out/checkpoints/run-id")
    with pytest.raises(ctvlp.InputError, match=r"run-id: is (damaged|missing)"):
        run(root)
    assert damage(root / "out/checkpoints/checkpoint-2", PLAIN) is None


def test_the_best_checkpoint_is_found_after_a_move_and_replaced_if_damaged(run, root, monkeypatch):
    # The largest validation loss comes first.
    monkeypatch.setattr(StudyTrainer, "evaluate", lambda self, **_: {"eval_loss": 10.0 - self.state.global_step})
    settings = {"training__metric_for_best_model": "loss", "training__greater_is_better": True}
    with monkeypatch.context() as patch:
        stop_after_step_2(patch)
        with pytest.raises(SystemExit):
            run(root, "best", **settings)
    first = load_file(root / "best/checkpoints/checkpoint-1/model.safetensors")
    shutil.copytree(root / "best", root / "spoiled")
    (root / "best").rename(root / "elsewhere")
    run(root, "elsewhere", **settings)
    torch.testing.assert_close(load_file(root / "elsewhere/model.safetensors"), first, rtol=0, atol=0)
    halve(root / "spoiled/checkpoints/checkpoint-1/model.safetensors")
    with pytest.warns(ctvlp.InputWarning, match="was the best"):
        run(root, "spoiled", **settings)
    assert json.loads((root / "spoiled/trainer_state.json").read_text())["best_global_step"] == 3


def test_a_second_run_is_refused_before_it_reads_anything(run, root, monkeypatch):
    step, refusals = StudyTrainer.training_step, []

    def start_another(*args):
        with pytest.raises(ctvlp.InputError, match="another run is writing") as refusal, locked(root / "out"):
            pass
        refusals.append(refusal)
        return step(*args)

    monkeypatch.setattr(StudyTrainer, "training_step", start_another)
    run(root)
    assert refusals
    assert_ends_unbroken(root)
    with locked(root / "new"), pytest.raises(ctvlp.InputError, match="another run is writing"):
        train(load_recipe("clip"), ["no such manifest"], root / "new")


def test_an_out_that_is_a_link_or_a_fresh_disk(run, root):
    shutil.rmtree(root / "out")
    (root / "disk/lost+found").mkdir(parents=True)
    (root / "out").symlink_to(root / "disk")
    run(root)
    (root / "disk/lost+found").rmdir()
    assert (root / "out").is_symlink()
    assert_ends_unbroken(root)


@pytest.mark.parametrize("out", ["data/manifest.csv/model", "x" * 300, "loop"])
def test_an_out_that_cannot_be_written_is_refused(out, run, root):
    (root / "loop").symlink_to("loop")
    with pytest.raises(ctvlp.InputError, match="cannot be written"):
        run(root, out)


def test_a_disk_without_room_for_the_model_is_refused_before_the_first_step(run, root, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=1000))
    monkeypatch.setattr(StudyTrainer, "train", None)
    with pytest.raises(ctvlp.InputError, match="of free space"):
        run(root, "new")
    assert not (root / "new").exists()


@pytest.mark.parametrize(
    ("owner", "name", "where", "error"),
    [
        (torch, "save", "optimizer.pt", RuntimeError("[enforce fail at inline_container.cc:668] . unexpected pos 64")),
        (PreTrainedTokenizerBase, "save_pretrained", "checkpoint-3", Exception("No space left (os error 28)")),
        (StudyTrainer, "_save", ".partial-model", SafetensorError("Error while serializing")),
        (Path, "write_text", "checkpoints/.partial-model/recipe.yaml", OSError(errno.ENOSPC, "No space left")),
    ],
)
def test_a_full_disk_is_an_output_error_and_the_run_resumes(owner, name, where, error, run, root, monkeypatch):
    original = getattr(owner, name)

    def full(*args, **kwargs):
        if any(isinstance(arg, str | Path) and str(arg).endswith(where) for arg in args):
            raise error
        return original(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, full)
        with pytest.raises(ctvlp.InputError, match=r"cannot be written .* free space"):
            run(root)
    left = [path for path in (root / "out").glob("*/*") if path.is_dir()]
    assert [damage(path, PLAIN) for path in left] == [None, None]
    run(root)
    assert_ends_unbroken(root)


def test_the_scan_that_stops_a_large_run_is_refused_next_time_and_may_be_mended(run, root, monkeypatch, caplog):
    monkeypatch.setattr("ctvlp.data.cache.preparation.DECODE_ALL_UP_TO", 2)
    monkeypatch.setattr("ctvlp.data.cache.preparation.PROBE_SECONDS", -1)
    rows = ctvlp.load_studies(root / "data/manifest.csv")["train"]
    second_batch = torch.randperm(len(rows), generator=torch.Generator().manual_seed(42))[4]
    scan = Path(rows[int(second_batch)]["volume"])
    content = scan.read_bytes()
    halve(scan)
    shutil.rmtree(root / "out")
    with pytest.raises(ctvlp.InputError, match=f"^{scan}"):
        run(root)
    with pytest.raises(ctvlp.InputError, match="1 of 8 scans cannot be read"):
        run(root)
    scan.write_bytes(content)
    with caplog.at_level("INFO", "ctvlp"):
        run(root)
    assert "Resuming from checkpoint-1" in caplog.text
    assert_ends_unbroken(root)
