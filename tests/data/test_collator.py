import numpy as np
import pytest
import torch
from transformers import Trainer, TrainingArguments

import ctvlp
from ctvlp.data.cache import preparation
from ctvlp.data.dataset.collator import Augmentation
from ctvlp.data.manifest.segmentation_labels import mirror_images
from ctvlp.training.loop.loader import SharedFindingSampler
from tests import tiny
from tests.data.builders import scan, table

EVERYTHING = {"flip_left_right": 0.5, "reorient": 1.0, "shift": 0.1, "intensity_shift": 30, "sentence_dropout": 0.3}


def test_training_and_inference_see_the_same_pixels(phantoms):
    processor = tiny.processor(augmentation=EVERYTHING)
    plain = processor(images=phantoms["test"]["volume"][:], return_tensors="pt").pixel_values
    rows = phantoms["test"].to_list()
    assert torch.equal(ctvlp.StudyCollator(processor)(rows)["pixel_values"], plain)
    training = ctvlp.StudyCollator(processor)([row | {"split": "train"} for row in rows])["pixel_values"]
    assert all(not torch.equal(changed, kept) for changed, kept in zip(training, plain, strict=True))


def test_a_report_s_side_stays_true_under_any_augmentation():
    voxels = torch.zeros(10, 20, 20)
    voxels[5, 10, 16] = 500  # width runs to the patient's left
    rng, reports = np.random.default_rng(0), set()
    for _ in range(100):
        moved, masks, report = tiny.augmented(
            Augmentation(**EVERYTHING), voxels, voxels[None] > 0, "A left lung nodule.", rng
        )
        assert torch.equal(masks[0], moved > 250)
        assert report == ("A left lung nodule." if masks.nonzero()[0, 3] >= 10 else "A right lung nodule.")
        reports.add(report)
    assert len(reports) == 2


@pytest.mark.parametrize(
    "report",
    [
        "Atelectasis in the right middle lobe.",
        "Cholelithiasis.",
        "A mass in the descending colon.",
        "A large ventricle.",
    ],
)
def test_anatomy_that_has_no_mirror_image_is_not_mirrored(report):
    voxels = torch.rand(2, 3, 4)
    moved, _, after = tiny.augmented(Augmentation(flip_left_right=1.0), voxels, None, report, np.random.default_rng(0))
    assert torch.equal(moved, voxels)
    assert after == report


UNREAD_SIDES = """Rundherd im linken Oberlappen.|L upper lobe nodule.|Effusion, R > L.
The node at 4R is large.|RLZ opacity.
Leftsided effusion.|Nodule in the LPA.|Erguss re.|Nodule pulmonaire droit.|Derrame pleural izquierdo.|Nodulo al LSD.
Versamento a dx.|Nodul i venstre overlapp.|Sağ akciğerde nodül.|Guzek w płucu lewym.|Узел в правом лёгком.|右上葉に結節
우상엽 결절|Uvimbe katika pafu upande wa kushoto.|Nodule (l).|Nodule in the R 4 mm wide.|Emphysema, rechts."""


@pytest.mark.parametrize("report", UNREAD_SIDES.replace("\n", "|").split("|"))
def test_a_report_whose_sides_cannot_be_read_keeps_its_scan_s_sides(report):
    voxels, rng = torch.arange(4).expand(2, 4, 4), np.random.default_rng(0)
    with pytest.warns(ctvlp.InputWarning, match="not mirrored"):
        results = [
            tiny.augmented(Augmentation(flip_left_right=1, reorient=1), voxels, None, report, rng) for _ in range(12)
        ]
    assert all(torch.equal(moved, voxels) and after == report for moved, _, after in results)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "report",
    [
        "",
        "No nodule.",
        "Blood in the left lateral ventricle. The ventricles and sulci are wide.",
        "In the portal venous phase there is fluid in the RLQ.",
        "A solid 5 mm nodule at the level of the left hilum, re-demonstrated; r/o infection.",
        "Fracture of L1 and the L-spine. A bright cleft of 300 µm. On 2 L of oxygen, lactate 2 mmol/l.",
        "Levoscoliosis and destruction of the Rt. rib, linked to the lesion.",
    ],
)
def test_plain_english_is_mirrored(report):
    voxels = torch.rand(2, 3, 4)
    moved, _, _ = tiny.augmented(Augmentation(flip_left_right=1), voxels, None, report, np.random.default_rng(0))
    assert torch.equal(moved, voxels.flip(-1))


def test_labels_whose_sides_cannot_be_read_have_no_mirror_image():
    assert mirror_images({1: "Kidney_L", 2: "Kidney_R", 3: "vertebrae_L1"}) == {1: 2, 2: 1, 3: 3}
    for names in (["Niere_links", "Niere_rechts"], ["rein gauche", "rein droit"], ["左肾", "右肾"], ["LV", "RV"]):
        assert mirror_images(dict(enumerate(names, 1))) is None


def test_a_batch_of_bad_scans_alone_takes_a_stand_in(phantoms):
    good, held_out = phantoms["train"][0], phantoms["test"][0]
    bad = phantoms["train"][1] | {"volume": "/nowhere/gone.nii.gz"}
    expected = ctvlp.StudyCollator(tiny.processor())([good])["study_ids"]
    batch = ctvlp.StudyCollator(tiny.processor(), skip_bad_scans=True, spare_rows=[bad, held_out, good])([bad])
    assert torch.equal(batch["study_ids"], expected) and "gone.nii.gz" in batch["skipped"][0]

    collator = ctvlp.StudyCollator(tiny.processor(), skip_bad_scans=True)
    collator([held_out])
    with pytest.raises(ctvlp.InputError, match=r"gone\.nii\.gz.*No other scan"):
        collator([bad])
    collator([good])
    assert torch.equal(collator([bad])["study_ids"], expected)


def test_a_trainer_that_drops_columns_says_what_to_set(phantoms, tmp_path):
    for rows in (phantoms["train"], phantoms["train"].to_list()):
        trainer = Trainer(
            tiny.model(), TrainingArguments(tmp_path, use_cpu=True), ctvlp.StudyCollator(tiny.processor()), rows
        )
        with pytest.raises(ValueError, match="remove_unused_columns=False"):
            trainer.train()


def test_a_bad_scan_is_named_or_skipped_and_listed(phantoms):
    rows = [phantoms["train"][0], phantoms["train"][1] | {"volume": "/nowhere/gone.nii.gz"}]
    with pytest.raises(ctvlp.InputError, match=r"gone\.nii\.gz"):
        ctvlp.StudyCollator(tiny.processor())(rows)
    batch = ctvlp.StudyCollator(tiny.processor(), skip_bad_scans=True)(rows)
    assert len(batch["pixel_values"]) == len(batch["study_ids"]) == len(batch["skipped"]) == 1


@pytest.mark.parametrize("read_whole_up_to", [0, 100])
def test_missing_and_truncated_scans_are_found_in_cohorts_of_any_size(read_whole_up_to, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "DECODE_ALL_UP_TO", read_whole_up_to)
    for name in "ac":
        scan(tmp_path / f"{name}.nii.gz")
    (tmp_path / "c.nii.gz").write_bytes((tmp_path / "c.nii.gz").read_bytes()[:-300])
    manifest = table(tmp_path / "m.csv", "volume,split", *([f"{name}.nii.gz", "train"] for name in "abc"))
    rows, processor = ctvlp.load_studies(manifest)["train"], tiny.processor()
    failures = preparation.find_bad_scans(rows, ctvlp.StudyCollator(processor).cache, (), None)
    assert [failure.row for failure in failures] == [1, 2]
    with pytest.raises(ctvlp.InputError, match=r"(?s)2 of 3.*b\.nii\.gz.*c\.nii\.gz"):
        ctvlp.prepare(rows, processor)
    with pytest.warns(ctvlp.InputWarning, match="skipped"):
        assert len(ctvlp.prepare(rows, processor, skip_bad_scans=True)) == 1


def test_the_sampler_visits_each_row_once_and_brings_rare_findings_together():
    findings = [["rare", "common"]] * 8 + [["common"]] * 200 + [[]] * 192
    sampler = SharedFindingSampler(findings)
    epochs = [list(sampler) for _ in range(5)]
    assert all(sorted(epoch) == list(range(400)) for epoch in epochs)
    assert epochs[0] != epochs[1]
    sampler.set_epoch(1)
    assert list(sampler) == epochs[1]
    rare_per_batch = (np.array(epochs).reshape(-1, 8) < 8).sum(1)
    assert rare_per_batch[rare_per_batch >= 2].sum() >= 0.75 * 40  # at random, about an eighth have company
