"""Whatever can be checked is checked before the first step."""

import shutil

import pytest

from ctvlp.training.loop.trainer import StudyTrainer


@pytest.fixture
def no_step(monkeypatch):
    monkeypatch.setattr(StudyTrainer, "training_step", lambda *_: pytest.fail("a step was taken"))


@pytest.fixture
def large(monkeypatch):
    """Treat a few rows as a cohort that is too large to read ahead."""
    monkeypatch.setattr("ctvlp.data.cache.preparation.DECODE_ALL_UP_TO", 2)
    monkeypatch.setattr("ctvlp.data.cache.preparation.PROBE_SECONDS", -1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("training.metric_for_best_model=zero_shot_auc", "Did you mean 'zero_shot_auroc'"),
        ("training.per_device_eval_batch_size=0", "above 0"),
        ("training.text_learning_rate=-1", "0 or more"),
        ("training.learning_rate=.nan", "0 or more"),
        ("training.seed=-1", "from 0 to"),
        ("training.lr_scheduler_kwargs={cycles: 2}", "training.lr_scheduler_kwargs"),
        ("training.adam_beta1=2", "training.adam_beta1"),
        ("training.optim=adamw_bnb_8bit", "training.optim"),
        ("model.projection_dim=-1", "projection_dim"),
        ("model.text_config.num_attention_heads=7", "text_config"),
        ("processor.vocabulary=nowhere.yaml", "nowhere.yaml"),
        ("data.findings=Emphysema,,", "blank name"),
    ],
)
def test_a_bad_setting(setting, message, train, no_step):
    ran = train("--set", setting)
    assert (ran.code, message in ran.stderr) == (2, True), ran.stderr


@pytest.mark.parametrize("passes", [1, 4])
def test_a_contrastive_batch_of_one(passes, train):
    settings = {"training__global_batch_size": passes, "training__gradient_accumulation_steps": passes}
    ran = train(recipe="clip", model__loss_terms__concepts=0, **settings)
    assert (ran.code, "no negatives, so its loss teaches nothing" in ran.stderr) == (2, True)
    ran = train(recipe="clip", training__max_steps=1, **settings)
    assert (ran.code, "Only the added loss terms" in ran.stderr, "eval_loss says nothing" in ran.stderr) == (
        0,
        True,
        True,
    )


def test_a_start_whose_record_of_patients_is_damaged(train, trained, tmp_path, no_step):
    start = shutil.copytree(trained, tmp_path / "start")
    (start / "_patients.json").write_text("{")
    for recipe in ("t3d", "classifier"):
        ran = train("--from", start, recipe=recipe)
        assert (ran.code, "_patients.json: is damaged" in ran.stderr) == (2, True), ran.stderr


@pytest.mark.parametrize(("split", "column"), [("validation", "volume"), ("train", "volume"), ("train", "organ_mask")])
def test_a_bad_file_in_a_large_cohort(split, column, cli, train, table, tmp_path, large, no_step):
    bad = tmp_path / "bad.nii.gz"
    table.loc[table.index[table["split"] == split][-1], column] = str(bad)
    if column == "volume":
        bad.write_text("no scan")
    if (split, column) == ("train", "volume"):
        table.tail(3).to_csv(tmp_path / "part.csv", index=False)
        assert cli("prepare", "t3d", "--preset", "small", "--data", tmp_path / "part.csv").code == 2
    ran = train(recipe="spectrum", frame=table)
    assert (ran.code, "bad.nii.gz" in ran.stderr) == (2, True), ran.stderr


def test_a_failure_after_the_last_step_keeps_the_work(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StudyTrainer, "prediction_step", lambda *_, **__: bytearray(2**60))
        assert "ran out of memory" in train().stderr
    monkeypatch.setattr(StudyTrainer, "training_step", None)
    assert train("--json").json["steps"] == 3


@pytest.mark.parametrize("head", ["reporter", "classifier", "segmenter"])
def test_prepare_takes_a_head_with_a_grid(head, cli, table, tmp_path, monkeypatch):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))
    table.head(2).assign(segmentation=table["organ_mask"]).to_csv(tmp_path / "m.csv", index=False)
    size = "processor.size={depth: 16, height: 32, width: 32}"
    ran = cli("prepare", head, "--preset", "small", "--data", tmp_path / "m.csv", "--set", size, "--json")
    assert (ran.code, ran.json["written"]) == (0, 2)


def test_prepare_refuses_a_bad_model_setting_before_it_reads_a_scan(cli, phantom_manifest, tmp_path, monkeypatch):
    monkeypatch.setenv("CTVLP_CACHE", str(tmp_path / "cache"))
    ran = cli("prepare", "t3d", "--preset", "small", "--data", phantom_manifest, "--set", "model.temperature=0")
    assert (ran.code, (tmp_path / "cache").exists()) == (2, False)


def test_a_share_whose_only_scan_is_bad_is_skipped(train, table, tmp_path, large):
    (tmp_path / "bad.nii.gz").write_text("no scan")
    table = table[table["split"] == "train"].head(4).reset_index(drop=True)
    table.loc[0, "volume"] = str(tmp_path / "bad.nii.gz")
    settings = {"training__global_batch_size": 4, "training__gradient_accumulation_steps": 4}
    ran = train("--json", frame=table, data__skip_bad_scans=True, **settings)
    assert (ran.json["steps"], ran.json["skipped_scans"]) == (3, 1)


def test_coverage_is_judged_once_on_all_rows_and_not_on_the_batches_so_far(train, table, monkeypatch):
    table = table[table["split"] == "train"].head(20).assign(report=["Emphysema."] * 11 + ["The liver is normal."] * 9)
    # Steps that meet only the silent reports, 210 of them in all.
    monkeypatch.setattr(StudyTrainer, "default_sampler", lambda _: list(range(11, 20)) * 24)
    ran = train(recipe="clip", frame=table, training__global_batch_size=70, model__statement_weight=1)
    assert ran.code == 0, ran.stderr
    table.loc[table.index[:2], "report"] = "The liver is normal."
    monkeypatch.setattr(StudyTrainer, "training_step", None)
    assert "only 9 of 20 reports" in train(recipe="clip", frame=table, out="other", model__statement_weight=1).stderr
