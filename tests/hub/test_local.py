import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import constants
from transformers import pipeline

from ctvlp.hub import publish_locally
from tests import tiny

BY_NAME = """
import json, sys
import ctvlp
from transformers import AutoModel, AutoProcessor, pipeline

classify = pipeline("ct-zero-shot")
model, processor = AutoModel.from_pretrained("ctvlp/t3d"), AutoProcessor.from_pretrained("ctvlp/t3d")
out = model(**processor(images=[sys.argv[1]], text=["No emphysema."], return_tensors="pt"))
print(json.dumps([classify(sys.argv[1], candidate_labels=["Emphysema"])[0]["score"], *out.image_embeds[0].tolist()]))
"""


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def test_a_new_process_loads_it_by_name_offline_with_the_same_outputs(cli, trained, phantoms, hub_cache):
    scan = phantoms["test"][0]["volume"]
    published = cli("publish", trained, "ctvlp/t3d", "--local", "--json").json
    files = {"config.json", "model.safetensors", "processor_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert {
        path.name for path in (hub_cache / "models--ctvlp--t3d/snapshots" / published["revision"]).iterdir()
    } == files
    environment = os.environ | {"HF_HUB_CACHE": str(hub_cache), "HF_HUB_OFFLINE": "1"}
    ran = subprocess.run([sys.executable, "-c", BY_NAME, scan], env=environment, stdout=subprocess.PIPE, check=True)
    score = pipeline("ct-zero-shot", trained)(scan, "Emphysema")[0]["score"]
    assert json.loads(ran.stdout) == pytest.approx([score, *pipeline("ct-feature-extraction", trained)(scan)], abs=1e-6)


def test_another_model_replaces_it_only_when_asked(cli, trained, tmp_path):
    tiny.model().save_pretrained(tmp_path / "other")
    tiny.processor().save_pretrained(tmp_path / "other")
    first = publish_locally(trained, "ctvlp/t3d")
    assert publish_locally(trained, "ctvlp/t3d") == first
    assert "--overwrite" in cli("publish", tmp_path / "other", "ctvlp/t3d", "--local").stderr
    assert publish_locally(tmp_path / "other", "ctvlp/t3d", overwrite=True) != first
    assert cli("publish", trained, "../up", "--local").code == 2


def test_a_model_that_is_not_there_says_how_to_get_one(cli):
    ran = cli("classify", "ctvlp/t3d", "scan.nii.gz")
    assert ran.code == 2
    assert "no trained weights on the Hub" in ran.stderr
    assert "ctvlp demo" in ran.stderr
