import hashlib
import json

import numpy as np
import pytest
from datasets import Dataset
from transformers import EvalPrediction, Trainer, TrainingArguments

import ctvlp
from ctvlp.data import finding_names
from ctvlp.evaluation.metrics.functional import auroc, macro
from ctvlp.evaluation.monitoring import ClassificationMetrics, ZeroShotMetrics, watch_zero_shot
from ctvlp.evaluation.seen_patients import RECORD_FILE, Record, read_record, record_patients
from ctvlp.inference import Embedder, ZeroShotScorer
from ctvlp.tasks.classification.pipeline import Classifier
from tests import tiny
from tests.heads import tiny_classifier


def plain_trainer(folder, train, validation, **settings):
    model, processor = tiny.model(), tiny.processor()
    args = TrainingArguments(
        folder, remove_unused_columns=False, use_cpu=True, metric_for_best_model="zero_shot_auroc", **settings
    )
    return Trainer(model, args, ctvlp.StudyCollator(processor), train, validation, processing_class=processor)


@pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
def test_a_plain_trainer_logs_zero_shot_auroc_and_keeps_the_best_checkpoint(phantoms, tmp_path):
    rows, every_step = phantoms["train"], {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = plain_trainer(tmp_path, phantoms["test"], rows, max_steps=3, load_best_model_at_end=True, **every_step)
    watch_zero_shot(trainer)
    trainer.train()
    logged = [entry["eval_zero_shot_auroc"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert len(set(logged)) > 1
    scorer, names = ZeroShotScorer(Embedder(trainer.model, trainer.processing_class)), finding_names(rows)
    logits = scorer.logits(scorer.embedder.rows(rows), names).numpy()
    kept = macro(auroc(np.array(rows[name][:]), own) for name, own in zip(names, logits.T, strict=True))
    assert kept == pytest.approx(max(logged), abs=1e-6)


def test_without_labels_the_reports_are_the_truth_and_without_both_classes_it_is_refused(phantoms, tmp_path):
    rows = phantoms["train"]
    truth = ZeroShotMetrics(tiny.model(), tiny.processor(), rows.remove_columns(finding_names(rows))).truth
    assert truth["Emphysema"].tolist() == rows["Emphysema"][:]
    with pytest.raises(ctvlp.InputError, match="undefined on the validation split"):
        watch_zero_shot(plain_trainer(tmp_path, rows, rows.select([0])))


def test_a_classifier_s_compute_metrics():
    found = ClassificationMetrics(["a"])(EvalPrediction(np.array([[2.0], [-1], [1], [9]]), np.array([1, 0, 0, -1])))
    assert (found["auroc"], found["precision"]) == (1, 0.5)


def test_a_plain_trainer_measures_a_classifier(phantoms, tmp_path):
    rows, model, processor = phantoms["train"], tiny_classifier.model(), tiny_classifier.processor()
    args = TrainingArguments(tmp_path, remove_unused_columns=False, use_cpu=True)
    trainer = Trainer(model, args, ctvlp.StudyCollator(processor), compute_metrics=ClassificationMetrics(tiny.FINDINGS))
    scores = Classifier(model, processor).scores([trainer.data_collator.cache.load(row) for row in rows]).numpy()
    expected = macro(auroc(np.array(rows[name][:]), own) for name, own in zip(tiny.FINDINGS, scores.T, strict=True))
    assert trainer.evaluate(rows)["eval_auroc"] == pytest.approx(expected)


def rows_of(*patients, folder="/a"):
    return Dataset.from_dict({"patient": list(patients), "volume": [f"{folder}/{n}" for n in range(len(patients))]})


@pytest.mark.parametrize(("trained_on", "asked"), [("12", "12.0"), ("12.0", "12"), ("m/12.0", "12"), ("AB-1", "ab-1")])
def test_the_record_knows_an_id_in_another_spelling(tmp_path, trained_on, asked):
    record_patients(tmp_path, rows_of(trained_on))
    assert read_record(tmp_path).patients_among(rows_of(asked, "120", "1.2", "ab-10", folder="/b")) == 1
    as_written = hashlib.blake2b(trained_on.removeprefix("m/").encode(), digest_size=8).hexdigest()
    assert Record({as_written}, set(), set(), True).patients_among(rows_of(asked)) == 1


def test_a_row_that_stood_in_for_a_bad_scan_counts_once(phantoms):
    metrics = ZeroShotMetrics(tiny.model(), tiny.processor(), phantoms["train"])
    ids = np.array(metrics.studies)
    embeds, again = np.random.default_rng(0).normal(size=(len(ids), 16)), [*range(len(ids)), 0, 0, 1]
    once = metrics(EvalPrediction((embeds, embeds), ids))
    assert metrics(EvalPrediction((embeds[again], embeds[again]), ids[again])) == once


def test_the_record_knows_patients_by_id_or_file_and_carries_over(tmp_path):
    record_patients(tmp_path / "first", rows_of("alice-007", "bob"))
    record_patients(tmp_path / "second", rows_of("site/carol", folder="/b"), tmp_path / "first")
    record = read_record(tmp_path / "second")
    assert record.is_complete
    assert record.patients_among(rows_of("alice-007", "alice-007", "x/bob", "carol", folder="/c")) == 3
    assert record.patients_among(rows_of("alice-7", "elsewhere/carol", folder="/c")) == 0
    assert record.patients_among(rows_of("renamed")) == 1
    assert "alice" not in (tmp_path / "second" / RECORD_FILE).read_text()
    record_patients(tmp_path / "third", rows_of("dan"), "some/repo")
    assert not read_record(tmp_path / "third").is_complete
    for content, message in ((json.dumps({"format_version": 2}), "newer"), ("[", "damaged")):
        (tmp_path / "third" / RECORD_FILE).write_text(content)
        with pytest.raises(ctvlp.InputError, match=message):
            read_record(tmp_path / "third")
