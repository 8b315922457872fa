"""A task from outside the package goes through training, evaluation, a pipeline and a card."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from transformers import pipeline

import ctvlp
from ctvlp.inference.task import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


def test_the_example(cli, trained, phantoms, phantom_manifest, tmp_path):
    recipe = Path(import_module("examples.task").__file__).with_suffix(".yaml")
    table = pd.concat([rows.to_pandas() for rows in phantoms.values()])[["volume", "patient", "split"]]
    table.assign(age=80).to_csv(data := tmp_path / "ages.csv", index=False)

    settings = ("--set", "training.max_steps=15", "--set", "training.learning_rate=0.01")
    ran = cli("train", recipe, "--from", trained, "--data", data, "--out", tmp_path / "age", *settings)
    assert ran.code == 0, ran.stderr

    errors = abs(np.array(pipeline("ct-age", tmp_path / "age")(phantoms["test"]["volume"])) - 80)
    assert errors.mean() < 10  # it starts at about 60 years
    ran = cli("evaluate", tmp_path / "age", "--data", data, "--out", tmp_path / "results", "--json")
    assert ran.json["means"]["Error in years"] == pytest.approx(errors.mean(), abs=1e-3)
    assert "Error in years" in (tmp_path / "results" / "report.html").read_text()

    card = ctvlp.publish(tmp_path / "age", "owner/age", metrics=tmp_path / "results", dry_run=True)["card"]
    assert 'pipeline("ct-age"' in card and "Error in years" in card
    ran = cli("evaluate", tmp_path / "age", "--data", phantom_manifest, "--out", tmp_path / "none")
    assert (ran.code, "no ages" in ran.stderr) == (2, True)


def test_a_head_must_name_a_task_of_its_own():
    class Nameless(ctvlp.ScanPipeline):
        model_class = ctvlp.HeadModel

    with pytest.raises(ctvlp.InputError, match="no task of its own"):
        ctvlp.register_task(ctvlp.Task(pipeline=Nameless, processor=None, job="", evaluator=""))
    assert TASKS["ct-zero-shot"].pipeline is not Nameless
