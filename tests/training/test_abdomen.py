"""Spectrum with abdominal organs."""

import json
import shutil

import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoProcessor

import ctvlp
from ctvlp.models.methods.spectrum import SpectrumProcessor
from ctvlp.models.methods.spectrum.configuration_spectrum import ORGANS
from ctvlp.reports.vocabulary import MERLIN_FINDINGS
from ctvlp.training.loop.trainer import StudyTrainer
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
FINDINGS = ["Hepatic steatosis", "Splenomegaly", "Hydronephrosis"]
REPORTS = [
    "Mild hepatic steatosis. The spleen is normal. Severe left hydronephrosis. No free air.",
    "Severe hepatic steatosis. Mild splenomegaly. The kidneys are unremarkable. No ascites.",
    "The liver is normal. Massive splenomegaly. Mild right hydronephrosis. The bowel is normal.",
    "The liver, spleen and kidneys are normal. No ascites.",
]


@pytest.mark.parametrize(
    ("settings", "organs"),
    [
        ({"findings": ["Emphysema"]}, list(ORGANS)),
        ({"findings": ["Ascites", "Subdural hemorrhage"]}, ["brain"]),
        ({"findings": FINDINGS}, ["kidney", "liver", "spleen"]),
        ({"findings": ["gallstones", "Atelectasis"]}, ["gallbladder", "lung"]),
        ({"findings": FINDINGS, "finding_organs": {"Splenomegaly": "spleen"}}, ["spleen"]),
    ],
)
def test_organs_follow_from_the_findings(settings, organs):
    processor = tiny.processor("spectrum", organs=None, **settings)
    assert processor.organs == organs
    assert set(processor.settings.finding_organs.values()) == set(organs)


def test_every_organ_of_merlins_findings_has_a_mask(real_data):
    processor = tiny.processor("spectrum", organs=None, findings=MERLIN_FINDINGS)
    scan, mask = (real_data / "scans" / name for name in ("body.nii.gz", "body_organs.nii.gz"))
    shown = dict(zip(processor.organs, processor(scan, masks=mask)["organ_masks"][0].sum((1, 2, 3)), strict=True))
    assert shown["liver"] > shown["spleen"] > shown["gallbladder"] > 0
    assert all(shown[organ] for organ in ("kidney", "bowel", "pancreas", "aorta", "lung"))


def test_it_trains_from_a_recipe(real_data, train, cli, text_encoder, tmp_path):
    scans = [shutil.copy(real_data / "scans" / "body.nii.gz", tmp_path / f"{row}.nii.gz") for row in range(4)]
    mask = real_data / "scans" / "body_organs.nii.gz"
    frame = pd.DataFrame({"volume": scans, "report": REPORTS, "organ_mask": mask, "split": "train"})
    ran = train(recipe="spectrum", frame=frame, data__findings=FINDINGS, training__logging_steps=1)
    assert ran.code == 0, ran.stderr
    model, processor = AutoModel.from_pretrained(tmp_path / "out"), AutoProcessor.from_pretrained(tmp_path / "out")
    assert model.config.organs == processor.organs == ["kidney", "liver", "spleen"]
    first = json.loads((tmp_path / "out" / "trainer_state.json").read_text())["log_history"][0]
    assert (first["batch/studies_with_organs"], first["batch/relations"]) == (4, 3)
    assert first["loss/organ"] > 0 and first["loss/organ_direction"] > 0
    assert processor.parse(REPORTS[0]).organs == {
        "kidney": "Severe left hydronephrosis.",
        "liver": "Mild hepatic steatosis.",
        "spleen": "The spleen is normal.",
    }
    with torch.no_grad():
        assert model.get_organ_features(**processor(scans[0], masks=mask, return_tensors="pt")).organ_valid.all()
    settings = tiny.assignments(text_encoder, data__findings=FINDINGS)
    prepared = cli("prepare", "spectrum", "--preset", "small", "--data", tmp_path / "manifest.csv", *settings, "--json")
    assert (prepared.json["written"], prepared.json["reused"]) == (0, 4)


def test_a_run_that_began_with_the_chests_organs_resumes_with_them(train, tmp_path, monkeypatch):
    findings = ["Emphysema", "Gallstones"]
    settings = {"data__findings": findings, "training__save_strategy": "steps", "training__save_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(SpectrumProcessor, "recipe_defaults", {})
        patch.setattr(StudyTrainer, "evaluate", lambda self: (_ for _ in ()).throw(ctvlp.InputError("stopped")))
        assert train(recipe="spectrum", **settings).code == 2
    ran = train(recipe="spectrum", **settings)
    assert ran.code == 0 and "Resuming" in ran.stderr
    assert AutoModel.from_pretrained(tmp_path / "out").config.organs == list(ORGANS)
