import json
import re

import nibabel as nib
import pytest
from huggingface_hub import ModelCard
from transformers import AutoConfig

from ctvlp.hub.uploading import publish
from tests.hub.planned import REPORTERS, ROOT, planned_files
from tests.stored.outputs import FOLDER, scan

NAMES = [*REPORTERS, *(f"{name}-reporter" for name in REPORTERS)]


def test_the_configs_and_cards_equal_the_paper_recipes():
    """After changing a recipe, a config or the card's template: python -m tests.hub.planned"""
    expected = planned_files()
    paths = [*ROOT.glob("hub_configs/repos/*/*"), *ROOT.glob("model_cards/*")]
    assert {path.relative_to(ROOT).as_posix() for path in paths} == expected.keys()
    for name, text in expected.items():
        if name.endswith("/config.json"):  # as loaded, since a new transformers may add defaults to a tower's
            stored = AutoConfig.from_pretrained((ROOT / name).parent)
            assert stored.to_diff_dict() == type(stored)(**json.loads(text)).to_diff_dict(), name
        else:
            assert (ROOT / name).read_text(encoding="utf-8") == text, name


@pytest.mark.filterwarnings("ignore:A report reached the token limit")
@pytest.mark.parametrize("name", NAMES)
def test_a_cards_snippet_runs_on_a_model_of_its_type(name, tmp_path, monkeypatch):
    card = ModelCard.load(ROOT / "model_cards" / f"{name}.md")
    assert card.data.datasets == ["ibrahimhamamci/CT-RATE"]
    assert "**Non-commercial use only.**" in card.text
    model_type = AutoConfig.from_pretrained(ROOT / "hub_configs" / "repos" / name).model_type
    publish(FOLDER / model_type, f"ctvlp/{name}", local=True)
    monkeypatch.chdir(tmp_path)
    nib.save(nib.Nifti1Image(scan().array, scan().affine), "scan.nii.gz")
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], scope := {})
    assert scope["run"].model.config.model_type == model_type
    assert scope["result"]
