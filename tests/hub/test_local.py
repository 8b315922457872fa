import pytest
from transformers import AutoModel, AutoProcessor, pipeline

import ctvlp
from ctvlp.hub.uploading import publish
from tests import tiny


@pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")
def test_it_loads_by_name_offline_with_the_same_outputs(cli, trained, phantoms, hub_cache):
    scan = phantoms["test"][0]["volume"]
    published = cli("publish", trained, "ctvlp/t3d", "--local", "--json").json
    snapshot = hub_cache / "models--ctvlp--t3d/snapshots" / published["revision"]
    listed = cli("publish", trained, "ctvlp/t3d", "--dry-run", "--json").json["files"]
    assert {path.name for path in snapshot.iterdir()} == set(listed)
    assert isinstance(AutoModel.from_pretrained("ctvlp/t3d"), ctvlp.T3DModel)
    assert isinstance(AutoProcessor.from_pretrained("ctvlp/t3d"), ctvlp.T3DProcessor)
    assert pipeline("ct-zero-shot")(scan) == pipeline("ct-zero-shot", trained)(scan)


def test_another_model_replaces_it_only_when_asked(cli, trained, tmp_path):
    tiny.model().save_pretrained(tmp_path / "other")
    tiny.processor().save_pretrained(tmp_path / "other")
    first = publish(trained, "ctvlp/t3d", local=True)["snapshot"]
    assert publish(trained, "ctvlp/t3d", local=True)["snapshot"] == first
    assert "--overwrite" in cli("publish", tmp_path / "other", "ctvlp/t3d", "--local").stderr
    assert publish(tmp_path / "other", "ctvlp/t3d", overwrite=True, local=True)["snapshot"] != first
    assert cli("publish", trained, "../up", "--local").code == 2


def test_a_model_that_is_not_there_says_how_to_get_one(cli):
    ran = cli("classify", "ctvlp/t3d", "scan.nii.gz")
    assert ran.code == 2
    assert "no trained weights on the Hub" in ran.stderr
    assert "ctvlp demo" in ran.stderr
