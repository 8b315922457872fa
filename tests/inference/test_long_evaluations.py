"""`--device`, `--dtype` and `--batch-size`; and evaluations that meet bad scans or are cut short."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ctvlp
from ctvlp.inference import Embedder, placement
from ctvlp.tasks.classification.pipeline import Classifier
from ctvlp.tasks.reporting.predictor import ReportWriter
from ctvlp.tasks.segmentation.pipeline import Segmenter
from tests.heads import tiny_classifier
from tests.volumes.dicom_builders import body

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
WORK = {
    "t3d": (Embedder, "scans"),
    "classifier": (Classifier, "scores"),
    "reporter": (ReportWriter, "drafts"),
    "segmenter": (Segmenter, "segment"),
}


@pytest.fixture
def manifest(tmp_path):
    findings = ("Emphysema", *tiny_classifier.model().config.labels)
    rows = []
    for seed in range(4):
        hu, affine = body(12, 14, 16, seed).T, np.diag([3.0, 3, 3, 1])
        ctvlp.Volume(hu, affine).save(tmp_path / f"{seed}.nii")
        ctvlp.Volume((hu > 100).astype(np.uint8), affine).save(tmp_path / f"m{seed}.nii")
        row = {"volume": f"{seed}.nii", "segmentation": f"m{seed}.nii", "patient": seed, "split": "test"}
        rows.append(row | {"report": f"Emphysema of {seed} cm."} | dict.fromkeys(findings, seed % 2))
    pd.DataFrame(rows).to_csv(tmp_path / "m.csv", index=False)
    return tmp_path / "m.csv"


def evaluation(model, manifest, out):
    return (
        "evaluate",
        model,
        "--data",
        manifest,
        "--out",
        manifest.parent / out,
        "--resamples",
        0,
        "--erase",
        0,
        "--json",
    )


@pytest.mark.parametrize("kind", WORK)
def test_an_interrupted_evaluation_resumes_to_the_same_figures(cli, models, manifest, monkeypatch, kind):
    monkeypatch.setenv("CTVLP_CACHE", str(manifest.parent / "cache"))  # other tests leave unfinished evaluations
    monkeypatch.setattr("ctvlp.inference.engine.default_workers", lambda: 1)  # so that 0.nii is done before the cut
    calls, work, limit = [], getattr(*WORK[kind]), 2

    def counted(*args, **options):
        if len(calls) == limit:
            raise KeyboardInterrupt
        calls.append(1)
        return work(*args, **options)

    monkeypatch.setattr(*WORK[kind], counted)
    command = *evaluation(models / kind, manifest, "out"), "--batch-size", 1
    assert cli(*command).code == 130
    limit = None
    (manifest.parent / "0.nii").write_bytes((manifest.parent / "3.nii").read_bytes()[:-2] + b"\0\0")
    resumed = cli(*command)
    assert (resumed.code, len(calls)) == (0, 2 + 3), resumed.stderr
    assert cli(*evaluation(models / kind, manifest, "whole"), "--batch-size", 1).json == resumed.json
    tables = [(manifest.parent / out / "predictions.csv").read_text() for out in ("out", "whole")]
    assert tables[0] == tables[1] and not list(Path(os.environ["CTVLP_CACHE"]).glob("evaluations/*"))


@pytest.mark.parametrize(("kind", "broken"), [("t3d", "1.nii"), ("segmenter", "m1.nii")])
def test_skipped_scans_are_counted_and_leave_the_rest_as_they_were(cli, models, manifest, kind, broken):
    (manifest.parent / broken).write_text("broken")
    command = evaluation(models / kind, manifest, "out")
    refused = cli(*command)
    assert refused.code == 2 and broken in refused.stderr
    assert "--skip-bad-scans" in refused.stderr
    skipped = cli(*command, "--skip-bad-scans").json
    assert (skipped["data"].pop("skipped_scans"), skipped["data"]["scans"]) == (1, 3)
    assert "1 of 4 scans could not be read" in (manifest.parent / "out/tables.md").read_text()
    pd.read_csv(manifest).drop(1).to_csv(manifest, index=False)
    clean = cli(*evaluation(models / kind, manifest, "clean")).json
    assert clean["data"].pop("skipped_scans") == 0
    assert json.dumps(skipped | {"notes": None}) == json.dumps(clean | {"notes": None})


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("t3d", "classify MODEL SCAN"),
        ("classifier", "classify MODEL SCAN"),
        ("reporter", "report MODEL SCAN"),
        ("segmenter", "segment MODEL SCAN --out OUT"),
        ("t3d", "explain MODEL SCAN --label Emphysema --steps 2 --out OUT"),
        ("t3d", "evaluate MODEL --data DATA --resamples 0 --out OUT"),
    ],
)
def test_every_command_runs_in_the_precision_asked_for(cli, models, manifest, monkeypatch, kind, line):
    loaded, load = [], placement.load_model
    monkeypatch.setattr(placement, "load_model", lambda *args, **more: loaded.append(load(*args, **more)) or loaded[-1])
    given = {"MODEL": models / kind, "SCAN": manifest.parent / "0.nii", "OUT": manifest.parent / "o.nii"}
    command = [(given | {"DATA": manifest}).get(word, word) for word in line.split()]
    assert "no device 'tpu'" in cli(*command, "--device", "tpu").stderr
    ran = cli(*command, "--device", "CPU", "--dtype", "bfloat16", "--batch-size", 2)
    assert ran.code == 0, ran.stderr
    assert max(loaded[-1].parameters(), key=torch.numel).dtype == torch.bfloat16
