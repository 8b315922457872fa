"""Each paper's claim, against the same network without that paper's terms.

    python -m benchmarks.claims lidc --out claims

The runs of one claim and seed start from the same weights and draw the same batches. Intervals are from a bootstrap
over patients, which all runs share. The script resumes if stopped, and keeps the models. Choose settings with
`--split validation --set NAME=VALUE`, and a new --out for each.
"""

import argparse
import contextlib
import json
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from datasets import Dataset, DatasetDict
from sklearn.linear_model import RidgeCV

import ctvlp
from ctvlp.core.files import atomic_path
from ctvlp.core.formatting import markdown_table
from ctvlp.data import VolumeCache, finding_names
from ctvlp.demo.cohort import write_cohort
from ctvlp.demo.findings import GRADES
from ctvlp.evaluation import Sample, erasure_metrics, erasure_table
from ctvlp.evaluation.metrics.bootstrap import mean_of_defined, ratio
from ctvlp.evaluation.metrics.retrieval import DIRECTIONS, Pairs
from ctvlp.inference import Embedder, ZeroShotScorer, load_model, load_processor
from ctvlp.tasks.segmentation.evaluation import segmentation_table
from ctvlp.tasks.segmentation.pipeline import Segmenter
from ctvlp.training import build_run, load_recipe, train, training_arguments

STEPS, RESAMPLES = 150, 2000
POOL, DEALS = 100, 20
PRESETS = {"lidc": "nodules", "phantoms": "small"}
LOGGING = ("training.logging_first_step=true", "training.eval_strategy=steps", "training.eval_steps=0.25")
TOWERS = ("model.text_config.num_hidden_layers=1",)
NO_CONCEPTS = "model.loss_terms.concepts=0"
NO_BURDEN = ("model.study_burden_weight=0", "model.organ_burden_weight=0")
NO_ORGANS = ("model.organ_weight=0", "model.organ_burden_weight=0")
# At the `small` preset's weights the burden terms collapse, and learn no order.
DEFAULT_WEIGHTS = ("model.delta_weight=0.1", "model.direction_weight=2", "model.direction_margin=1")
SEGMENTER = ("data.fraction=0.1", "training.max_steps=400", "processor.average_turns=false")

Figures = dict[str, np.ndarray]
"""Each figure's value on the split, and then on each resample."""


def resampled(rows: Dataset) -> Sample:
    return Sample.of(rows["patient"][:], RESAMPLES)


def mean(values: np.ndarray, sample: Sample) -> np.ndarray:
    return sample.means({(): values})[()]


def concordance(truth: np.ndarray, scores: np.ndarray, sample: Sample) -> np.ndarray:
    """The share of pairs with different truths that the scores put in order. For 1s and 0s it is the AUROC.

    A truth below 0 is left out, and tied scores count half.
    """
    pairs = ((truth[:, None] > truth) & (truth >= 0)).astype(float)
    ordered = pairs * (np.sign(scores[:, None] - scores) + 1) / 2
    return sample.metrics(lambda w: {(): ratio((w * (ordered @ w)).sum(0), (w * (pairs @ w)).sum(0))})[()]


def true_burdens(rows: Dataset) -> dict[str, np.ndarray]:
    """A nodule's diameter, or a phantom's grades. -1 where the finding is absent."""
    if "diameter_mm" in rows.column_names:
        return {"Lung nodule": np.array(rows["diameter_mm"][:], float)}
    return {name: np.array([GRADES.index(g) or -1 for g in rows[f"{name} grade"][:]]) for name in finding_names(rows)}


def dice(model: Path, studies: DatasetDict, split: str) -> Figures:
    table = segmentation_table(Segmenter(load_model(model), load_processor(model)), studies[split])
    return {"Dice": mean(table.groupby("row")["dice"].mean().to_numpy(), resampled(studies[split]))}


def zero_shot_and_burden(model: Path, studies: DatasetDict, split: str) -> Figures:
    """The order of burden is read from scans alone: by `burden=True`, and by a probe that is the same for all runs."""
    rows, embedder = studies[split], Embedder(load_model(model), load_processor(model))
    sample, scorer, scans = resampled(rows), ZeroShotScorer(embedder), embedder.rows(rows)
    names, burdens, training_scans = finding_names(rows), true_burdens(rows), embedder.rows(studies["train"]).numpy()
    probes = [
        RidgeCV(np.logspace(-3, 2, 11)).fit(training_scans[truth > 0], np.log(truth[truth > 0]))
        for truth in true_burdens(studies["train"]).values()
    ]
    readouts = {
        "Zero-shot AUROC": ([np.array(rows[name][:]) for name in names], scorer.logits(scans, names).numpy().T),
        "Burden order": (burdens.values(), scorer.burdens(scans, list(burdens)).numpy().T),
        "Burden order, by a probe": (burdens.values(), [probe.predict(scans.numpy()) for probe in probes]),
    }
    return {
        figure: mean_of_defined(concordance(*finding, sample) for finding in zip(truths, scores, strict=True))
        for figure, (truths, scores) in readouts.items()
    }


def with_erasure(model: Path, studies: DatasetDict, split: str) -> Figures:
    """Also how often filling in a finding's organ lowers its score more than filling in another organ."""
    rows, embedder = studies[split].remove_columns("segmentation"), Embedder(load_model(model), load_processor(model))
    names, scorer = finding_names(rows), ZeroShotScorer(embedder)
    cache = VolumeCache(embedder.processor.feature_extractor)
    table = erasure_table(lambda scans: scorer.logits(embedder.scans(scans), names), rows, names, cache, batch_size=8)
    hit_rate = erasure_metrics(table, resampled(rows))["organ", "macro", "hit_rate"]
    return zero_shot_and_burden(model, studies, split) | {"Organ erasure": hit_rate}


def sum_of_recalls(model: Path, studies: DatasetDict, split: str) -> Figures:
    """R@1 + R@5 + R@10 + R@50 in percent, as the mean of both directions and of several deals into pools."""
    rows, embedder = studies[split], Embedder(load_model(model), load_processor(model))
    each = np.arange(len(rows))
    pairs = Pairs(embedder.rows(rows).numpy(), embedder.texts(rows["report"][:]).numpy(), each, each >= 0)
    deals = [pairs.pooled_recalls(each, min(POOL, len(rows)), seed) for seed in range(DEALS)]
    sums = np.mean([deal["papers", direction, "sum_r"] for deal in deals for direction in DIRECTIONS], axis=0)
    return {"SumR": mean(100 * sums, resampled(rows))}


class Claim(NamedTuple):
    """`arms` are settings beside the shared ones. Each is compared with every arm before it."""

    recipe: str
    cohort: str
    measure: Callable[[Path, DatasetDict, str], Figures]
    arms: dict[str, Sequence[str]]


CLAIMS = {
    "t3d": Claim(
        "t3d",
        "lidc",
        dice,
        {"scratch": (), "global": (NO_CONCEPTS, "model.multi_view_weight=0"), "multi-view": (NO_CONCEPTS,)},
    ),
    "spectrum": Claim(
        "spectrum",
        "lidc",
        zero_shot_and_burden,
        {"without": (NO_CONCEPTS, *NO_ORGANS, *NO_BURDEN), "burden": (NO_CONCEPTS, *NO_ORGANS)},
    ),
    "spectrum-phantoms": Claim(
        "spectrum",
        "phantoms",
        with_erasure,
        {"without": (NO_CONCEPTS, *NO_BURDEN), "burden": (NO_CONCEPTS, *DEFAULT_WEIGHTS), "concepts": NO_BURDEN},
    ),
    "scale-vlp": Claim(
        "scale-vlp",
        "lidc",
        sum_of_recalls,
        {
            "without": (NO_CONCEPTS, "model.use_spatial=false", "model.use_knowledge=false"),
            "knowledge": (NO_CONCEPTS, "model.use_spatial=false"),
            "weights": (NO_CONCEPTS,),
        },
    ),
}


def untrained(claim: Claim, seed: int, manifest: Path, folder: Path) -> Path:
    """All arms start from this model. A seed alone is not enough, since a term's layers use up random numbers."""
    if not folder.exists():
        recipe = load_recipe(claim.recipe, PRESETS[claim.cohort], [*TOWERS, f"training.seed={seed}"])
        with atomic_path(folder) as partial:
            job, _ = build_run(recipe, training_arguments(recipe.trainer_settings, partial), [manifest])
            job.model.save_pretrained(partial)
            job.processor.save_pretrained(partial)
    return folder


def trained(claim: Claim, arm: str, seed: int, manifest: Path, folder: Path, settings: Sequence[str]) -> Path:
    def run(recipe: str, own: Sequence[str], start: Path, out: Path) -> Path:
        if not (out / "config.json").exists():
            assignments = [*LOGGING, f"training.seed={seed}", *own, *settings]
            train(load_recipe(recipe, PRESETS[claim.cohort], assignments), [manifest], out, start=start)
        return out

    model = untrained(claim, seed, manifest, folder / "untrained")
    if arm != "scratch":
        model = run(claim.recipe, [f"training.max_steps={STEPS}", *claim.arms[arm]], model, folder / arm)
    return run("segmenter", SEGMENTER, model, folder / f"{arm}-segmenter") if claim.measure is dice else model


def figures(name: str, arm: str, seed: int, args: argparse.Namespace) -> Figures:
    """A run is trained once, and scored once on each split."""
    claim, folder, began = CLAIMS[name], args.out / name / f"seed-{seed}", time.process_time()
    if not (saved := folder / f"{arm}-{args.split}.npz").exists():
        manifest = (args.lidc if claim.cohort == "lidc" else args.out / "phantoms") / "manifest.csv"
        if claim.cohort == "phantoms" and not manifest.exists():
            write_cohort(manifest.parent, 800)
        with contextlib.redirect_stdout(sys.stderr):
            model = trained(claim, arm, seed, manifest, folder, args.settings)
        with atomic_path(saved) as partial:
            np.savez(partial, **claim.measure(model, ctvlp.load_studies(manifest), args.split))
        print(f"{name}, {arm}, seed {seed}: {time.process_time() - began:.0f} CPU seconds", file=sys.stderr, flush=True)
    return dict(np.load(saved))


def comparisons(runs: dict[str, list[Figures]]) -> list[list[str]]:
    """Each figure of each arm, against each arm before it. Seeds are averaged within a resample."""
    arms, lines = list(runs), []
    for figure in runs[arms[0]][0]:
        for place, arm in enumerate(arms):
            for control in arms[:place]:
                old, new = (np.array([seed[figure] for seed in runs[name]]) for name in (control, arm))
                gains = (new - old).mean(0)
                low, high = np.nanpercentile(gains[1:], [2.5, 97.5])
                means = f"{old[:, 0].mean():.3f} → {new[:, 0].mean():.3f}"
                seeds = ", ".join(f"{gain:+.3f}" for gain in (new - old)[:, 0])
                gain = f"{gains[0]:+.3f} ({low:+.3f} to {high:+.3f})"
                lines.append([figure, f"{control} → {arm}", means, gain, seeds])
    return lines


def training_log(folder: Path) -> str:
    """Each model's terms and validation loss as training went on, as means over the seeds."""
    entries = pd.DataFrame(
        entry | {"model": state.parent.name}
        for state in sorted(folder.glob("seed-*/*/trainer_state.json"))
        for entry in json.loads(state.read_text())["log_history"]
    )
    shown = entries.filter(regex="^(model|step|loss/.*|batch/.*|eval_loss)$")
    return shown.groupby(["model", "step"]).mean().round(3).to_string(na_rep="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lidc", type=Path, help="the folder with manifest.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--claims", choices=CLAIMS, nargs="+", default=list(CLAIMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--set", action="append", default=[], dest="settings", help="for every run")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ctvlp.InputWarning)
    recorded, settings = args.out / "settings.json", json.dumps(args.settings)
    if recorded.exists() and recorded.read_text() != settings:
        parser.error(f"{args.out} holds runs with the settings {recorded.read_text()}. Choose another --out.")
    with atomic_path(recorded, overwrite=True) as partial:
        partial.write_text(settings)

    runs = {name: {arm: [] for arm in CLAIMS[name].arms} for name in args.claims}
    for seed in args.seeds:
        for name, arms in runs.items():
            for arm, seeds in arms.items():
                seeds.append(figures(name, arm, seed, args))
    for name, arms in runs.items():
        print(f"\n{name}, {args.split} split. The reports are templated or generated.\n")
        print(markdown_table(("Figure", "Arms", "Means", "Gain (95% interval)", "By seed"), comparisons(arms)))
        print(f"\n{training_log(args.out / name)}")


if __name__ == "__main__":
    main()
