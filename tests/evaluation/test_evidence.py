"""Matched pairs, side accuracy and erasure, against naive loops and scorers whose answer is known."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

from ctvlp.core.progress import unwatched
from ctvlp.data import VolumeCache
from ctvlp.data.dataset.rows import segmentation_of
from ctvlp.demo.findings import LESION_IDS
from ctvlp.errors import InputWarning
from ctvlp.evaluation import Sample, erasure_metrics, erasure_table, evaluate
from ctvlp.evaluation.cohort import load_cohort
from ctvlp.evaluation.evidence import share_erasures, side_metrics, side_table, sided_sentences
from ctvlp.evaluation.metrics.classification import MatchedPairs
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions
from ctvlp.inference import Embedder, ZeroShotScorer, load_model, load_processor
from ctvlp.inference.journal import Journal
from ctvlp.volumes import CTVolumeProcessor
from tests.evaluation.builders import cohort, saved

pytestmark = pytest.mark.filterwarnings("ignore::ctvlp.InputWarning")


@pytest.mark.parametrize("with_size", [False, True])
def test_matched_pairs_are_those_of_a_double_loop(with_size):
    rng = np.random.default_rng(0)
    truth, other, site, scores = (
        rng.integers(-1, 2, 90),
        rng.integers(-1, 2, 90),
        rng.choice(["a", "b"], 90),
        rng.integers(6, size=90),
    )
    size, weights = rng.choice([4, 5, 6, 8, 10, np.nan], 90), rng.integers(3, size=(90, 2)).astype(float)
    won, pairs = np.zeros((2, 2))
    for i, j in product(np.flatnonzero(truth == 1), np.flatnonzero(truth == 0)):
        is_near = size[i] <= 1.25 * size[j] and size[j] <= 1.25 * size[i]
        if other[i] == other[j] and site[i] == site[j] and (is_near or not with_size):
            won += weights[i] * weights[j] * ((scores[i] > scores[j]) + (scores[i] == scores[j]) / 2)
            pairs += weights[i] * weights[j]
    found = MatchedPairs(truth, scores, [other, site], [size] * with_size).measure(weights)
    assert np.array(found) == pytest.approx(np.array([won / pairs, pairs]))
    assert np.isnan(MatchedPairs(0 * truth, scores, [], [size]).measure(weights)[0]).all()


def test_a_shortcut_scores_chance_among_matched_pairs(cli, tmp_path):
    rows = cohort(findings=("Emphysema",)).assign(split="test")
    noise = np.repeat(np.random.default_rng(3).random((120, 2)) < 0.15, 2, axis=0)
    rows["Cardiomegaly"] = (rows["Emphysema"] != noise[:, 0]) * 1
    rows["size"] = np.where(rows["Cardiomegaly"] != noise[:, 1], "20 mm", "5")
    rows.loc[:1, "size"] = ""
    scores = rows[["volume"]].assign(Emphysema=rows["Cardiomegaly"], Cardiomegaly=(rows["size"] == "20 mm") * 1)
    common = ["evaluate", "--data", saved(rows, tmp_path / "m.csv"), "--predictions", saved(scores, tmp_path / "p.csv")]
    plain = cli(*common, "--out", tmp_path / "plain", "--resamples", 0, "--json").json["classification"]["findings"]
    assert plain["Emphysema"]["auroc"] > 0.7
    assert (plain["Emphysema"]["matched_auroc"], plain["Cardiomegaly"]["matched_auroc"] > 0.7) == (0.5, True)
    ran = cli(*common, "--out", tmp_path / "sized", "--resamples", 20, "--match", "Size")
    sized = json.loads((tmp_path / "sized" / "metrics.json").read_text())["classification"]
    assert (sized["macro"]["matched_auroc"], sized["macro"]["matched_auroc_ci"]) == (0.5, [0.5, 0.5])
    assert all(words in ran.stdout for words in ("Matched-pair AUROC", "within 25% in size. 2 scans have no value"))
    assert "to match on" in cli(*common, "--out", tmp_path / "x", "--match", "sise").stderr


def test_only_sentences_with_one_side_and_a_twin_count():
    report = (
        "HISTORY: Left chest pain. FINDINGS: Small left effusion. Nodule in the right middle lobe. Opacity in both "
        "lungs, more on the right. The left lung is clear. The right lung is clear. Bright rim. Right-sided scar."
    )
    assert sided_sentences(report) == {"Small left effusion.": "left", "Right-sided scar.": "right"}


def test_side_accuracy_compares_whole_sentences_and_is_balanced(trained, tmp_path):
    reports = ["Left effusion."] * 5 + ["Right effusion."]
    rows = load_cohort([saved(cohort(6).assign(split="test", report=reports), tmp_path / "m.csv")], Options())
    embedder = Embedder(load_model(trained), load_processor(trained))
    left, right = embedder.texts(["Left effusion.", "Right effusion."])

    def accuracy(signs):
        scans = torch.tensor(signs)[:, None] * (left - right) / (left - right).norm()
        table = side_table(ZeroShotScorer(embedder).logits, scans, rows, unwatched)
        return side_metrics(table, Sample.of(range(6)))["accuracy",][0]

    assert [accuracy(signs) for signs in ([1] * 5 + [-1], [-1] * 5 + [1], [1] * 6, [0] * 6)] == [1, 0, 0.5, 0.5]


@pytest.fixture(scope="module")
def cache():
    return VolumeCache(CTVolumeProcessor({"depth": 32, "height": 40, "width": 40}))


def test_erasure_tells_a_scorer_that_reads_the_lesion_from_one_that_does_not(phantoms, cache):
    findings, rows = ["Consolidation", "Cardiomegaly"], phantoms["train"]
    row = next(row for row in rows if row["Consolidation"] == 1)
    scan, rows = cache.load(row), rows.filter(lambda other: other["volume"] == row["volume"])
    lesion, given = torch.from_numpy(segmentation_of(row, scan) == LESION_IDS["Consolidation"]), []

    def rate(sign):
        def score(scans):
            given.extend(scans)
            return torch.stack([sign * one.voxels[lesion].double().mean().repeat(2) for one in scans])

        table = erasure_table(score, rows, findings, cache, batch_size=3)
        assert set(table["finding"]) == {"Consolidation"}  # a filled heart is as large as before
        return erasure_metrics(table, Sample.of([0]), fewest=1)["lesion", "macro", "hit_rate"][0]

    assert [rate(1), rate(-1), rate(0)] == [1, 0, 0.5]
    untouched, erased, control, *organs = (one.voxels != scan.voxels for one in given[:7])
    assert not untouched.any() and not (control & torch.from_numpy(segmentation_of(row, scan) > 0)).any()
    assert control.sum() == pytest.approx(erased.sum().item(), rel=0.05)
    assert given[1].voxels[erased].unique() == given[2].voxels[control].unique()
    for changed, mask in zip(organs, cache.load_organs(row, ["lung", "heart", "aorta", "esophagus"]), strict=True):
        assert (changed.numpy() == (mask & (scan.voxels.numpy() != -100))).all()


def test_erasure_resumes(phantoms, cache, tmp_path):
    def table(score):
        return erasure_table(score, phantoms["test"], ["Emphysema"], cache, limit=2, journal=Journal(tmp_path))

    first = table(lambda scans: torch.rand(len(scans), 1))
    assert len(first) >= 8 and table(lambda scans: 1 / 0).equals(first)


def test_organ_erasure_s_figures_and_the_cases_that_models_share():
    after = {"lung": [1, 1, 2, 2], "heart": [3, 3, 2, 2], "aorta": [3, 0, 2, 2]}
    lines = [
        [row, "organ", "A", int(row < 2), organ, organ == "lung", 0, scores[row]]
        for organ, scores in after.items()
        for row in range(4)
    ]
    table = pd.DataFrame(lines, columns=["row", "kind", "finding", "truth", "erased", "is_target", "before", "after"])
    assert ("organ", "macro", "hit_rate") not in erasure_metrics(table, Sample.of(range(5)))
    found = erasure_metrics(table, Sample.of(range(5)), fewest=2)
    assert (found["organ", "macro", "hit_rate"][0], found["organ", "macro", "auroc_drop"][0]) == (0.75, (1 + 0.5) / 2)
    lacking = table.assign(after=table["after"].where(table["row"] != 1))[table["row"] != 2]
    systems = [Predictions("a", "", erasures=table), Predictions("b", "", erasures=lacking)]
    share_erasures(systems)
    assert [set(system.erasures["row"]) for system in systems] == [{0, 3}] * 2


def test_evaluate_shows_all_three_and_survives_a_bad_mask(trained, phantom_manifest, tmp_path):
    rows = pd.read_csv(phantom_manifest)
    for column in ("volume", "organ_mask", "segmentation"):
        rows[column] = f"{phantom_manifest.parent}/" + rows[column]
    rows.loc[0, "organ_mask"] = "absent.nii.gz"
    (tmp_path / "m.json").write_text(phantom_manifest.with_suffix(".json").read_text())
    with pytest.warns(InputWarning, match="1 masks that cannot be read"):
        found = evaluate(trained, saved(rows[:12], tmp_path / "m.csv"), tmp_path / "out", split="all", resamples=10)
    erasure, page = found["model"]["erasure"], (tmp_path / "out" / "report.html").read_text()
    assert erasure["organ"]["findings"]["Emphysema"]["present"] == rows["Emphysema"][1:12].sum()
    assert all(len(erasure[kind]["macro"]["hit_rate_ci"]) == 2 for kind in ("lesion", "organ"))
    assert all(name in page for name in ("Matched-pair AUROC", "Side accuracy", "Lesion erasure", "Organ erasure"))
    assert "1 masks that cannot be read" in page
