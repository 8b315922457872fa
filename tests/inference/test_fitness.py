"""Which scans a model may be given."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoProcessor

from ctvlp import StudyCollator
from ctvlp.data import load_studies
from ctvlp.inference.fitness import scan_doubts
from ctvlp.models.base.modeling_base import PHANTOM_WARNING, TrainingStats
from ctvlp.volumes import Volume
from tests import tiny
from tests.volumes.anatomy import limbs, long_abdomen, real, stacked, volume_of
from tests.volumes.builders import lps_affine, processor_of

STORED = Path(__file__).parents[1] / "stored"
GRIDS = {"colipri": ((48, 48, 48), (8, 8, 8)), "merlin": ((40, 42, 42), (12, 8, 8))}  # the released fields of view


def judge(model, processor):
    def doubts(scan):
        return scan_doubts(model, processor, processor.feature_extractor.read(scan))

    return doubts


def is_withheld(doubts):
    return any(doubt.severity == "error" for doubt in doubts)


def released(name):
    processor = AutoProcessor.from_pretrained(STORED / name)
    processor.feature_extractor = processor_of(*GRIDS[name], regions=processor.feature_extractor.regions)
    model = AutoModel.from_pretrained(STORED / name)
    model.config.trained_on = {}
    return judge(model, processor)


def test_a_stored_colipri_covers_the_chest_and_a_stored_merlin_the_abdomen(real_data):
    chest, body = real(real_data / "chests/LIDC-IDRI-0005.nii.gz"), real(real_data / "scans/body.nii.gz")
    fits = {
        "chest": (volume_of(chest), ["colipri"]),
        "child": (volume_of(chest, (1.2, 1.2, 1.0)), ["colipri"]),
        "8 mm slices": (real_data / "scans/chest_two_series", ["colipri"]),
        "abdomen": (real_data / "scans/body.nii.gz", ["merlin"]),
        "both": (volume_of(stacked(long_abdomen(body), chest)), ["colipri", "merlin"]),
        "head": (volume_of(real(real_data / "scans/head_tilted")), []),
        "legs": (volume_of(limbs(140, 70, 95)), []),
        "slab": (real_data / "scans/chest_padded", []),
        "crop": (volume_of(chest[60:80, 90:110, 60:80]), []),
        "wrong spacing": (volume_of(chest, (6, 6, 6)), []),
    }
    models = {name: released(name) for name in GRIDS}
    found = {case: [name for name in models if not is_withheld(models[name](scan))] for case, (scan, _) in fits.items()}
    assert found == {case: names for case, (_, names) in fits.items()}
    assert models["colipri"](volume_of(chest)) == []


def test_a_long_scan_that_was_resampled_for_no_region_is_withheld(real_data):
    chest, body = real(real_data / "chests/LIDC-IDRI-0005.nii.gz"), real(real_data / "scans/body.nii.gz")
    prepared = processor_of(*GRIDS["colipri"]).read(volume_of(stacked(long_abdomen(body), chest)))
    assert "without centring" in released("colipri")(prepared)[0].message


def test_a_model_of_phantoms_notes_real_chests_and_withholds_a_head(trained, phantoms, real_data):
    model, processor = AutoModel.from_pretrained(trained), AutoProcessor.from_pretrained(trained)
    doubts = judge(model, processor)
    assert model.regions == processor.feature_extractor.regions == ("chest",)
    assert not any(doubts(path) for path in phantoms["test"]["volume"])
    for path in (real_data / "chests").iterdir():
        assert [tuple(doubt) for doubt in doubts(path)] == [(PHANTOM_WARNING, "note")]
    assert "It shows the head" in doubts(real_data / "scans/head_tilted")[0].message


def test_a_model_with_no_record_has_a_note_and_a_blank_view_is_withheld(phantoms):
    doubts = judge(tiny.model(), tiny.processor())
    assert [(doubt.severity, "no record" in doubt.message) for doubt in doubts(phantoms["test"][0]["volume"])] == [
        ("note", True)
    ]
    assert "blank" in doubts(Volume(np.full((9, 9, 9), 40), lps_affine()))[0].message


@pytest.mark.filterwarnings("ignore::ctvlp.errors.InputWarning")
def test_a_model_of_a_few_crops_takes_every_crop_and_no_chest(real_data):
    model, processor, data = tiny.model(), tiny.processor(), load_studies(real_data / "lidc/manifest.csv")
    processor.feature_extractor = processor_of((16, 32, 32), (1.2, 0.75, 0.75))
    model.update_training_stats(StudyCollator(processor)(list(data["train"].select(range(4)))))
    doubts = judge(model, processor)
    assert not [path for rows in data.values() for path in rows["volume"] if is_withheld(doubts(path))]
    assert is_withheld(doubts(real_data / "scans/chest_64.nrrd"))


def test_the_record_keeps_inherited_regions_and_ignores_strays():
    def batch(count, *flags):
        return torch.tensor([[1000] * 6 + [*flags, 0]] * count)

    stats = TrainingStats({}, ["chest"])
    for part in (batch(1, 1, 0, 0, 0), batch(99, 0, 0, 1, 0)):
        stats.update(part)
    assert (stats.record["regions"], stats.record["other_regions"]) == (["chest", "abdomen"], False)
    for long_scans, expected in ((5, ["chest"]), (50, ["chest", "abdomen"])):
        stats = TrainingStats({}, [])
        stats.update(torch.cat([batch(100 - long_scans, 0, 1, 0, 0), batch(long_scans, 0, 1, 1, 0)]))
        assert stats.record["regions"] == expected
