"""Each method learns: from reports alone, it scores findings in phantoms that it never saw."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from transformers import pipeline

import ctvlp
from ctvlp.demo.cohort import write_cohort
from ctvlp.training import load_recipe, train
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("learning"), 250, seed=1)


@pytest.mark.parametrize("name", ["t3d", "spectrum", "scale-vlp", "clip", "siglip"])
def test_zero_shot_beats_chance_on_held_out_phantoms(name, manifest, text_encoder, tmp_path):
    settings = {
        "data__findings": tiny.FINDINGS,
        "model__freeze_word_embeddings": False,  # the tiny encoder's are random
        "training__max_steps": 80,
        "training__global_batch_size": 12,
        "training__learning_rate": 0.005,
        "training__text_learning_rate": 0.005,
    }
    if name == "scale-vlp":
        settings |= {"processor__knowledge_model": text_encoder, "model__freeze_vision": False}
    train(load_recipe(name, "small", tiny.assignments(text_encoder, **settings)[1::2]), [manifest], tmp_path)

    held_out = ctvlp.load_studies(manifest)["test"]
    results = pipeline("ct-zero-shot", str(tmp_path))(held_out["volume"][:], candidate_labels=tiny.FINDINGS)
    scores = [{entry["label"]: entry["score"] for entry in result} for result in results]
    aurocs = [roc_auc_score(held_out[finding][:], [row[finding] for row in scores]) for finding in tiny.FINDINGS]
    # By chance, the mean over these 50 scans is 0.5 with a standard deviation of about 0.05.
    assert np.mean(aurocs) > 0.65
