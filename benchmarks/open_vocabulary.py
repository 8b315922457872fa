"""Zero-shot on what training never named: LIDC's ten labels, and the phantoms' sides, sizes and synonyms.

    python benchmarks/open_vocabulary.py lidc --out open-vocabulary

It trains T3D in the `nodules` and `small` presets, once for each seed, and resumes if stopped. Choose settings with
`--split validation --set NAME=VALUE`, and a new --out for each. The other wordings are in open_vocabulary.yaml.
"""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from datasets import Dataset

import ctvlp
from ctvlp.data import finding_names
from ctvlp.demo.cohort import write_cohort
from ctvlp.demo.phantom import make_phantom
from ctvlp.evaluation import HELD_OUT_PROMPTS, retrieval_metrics
from ctvlp.evaluation.metrics.functional import auroc
from ctvlp.inference import Embedder, ZeroShotScorer, load_model, load_processor
from ctvlp.reports.words import name_key
from ctvlp.training import load_recipe, train

WORDINGS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
SIDED = ("Pleural effusion", "Consolidation")  # the others are nearly always on both sides
Figures = dict[str, float]


class Trial:
    """One model on one split."""

    def __init__(self, model: Path, rows: Dataset, training_reports: Sequence[str]) -> None:
        self.embedder = Embedder(load_model(model), load_processor(model))
        self.scorer, self.rows, self.scans = ZeroShotScorer(self.embedder), rows, self.embedder.rows(rows)
        mined = (wording for concept in self.embedder.processor.concepts for wording in concept.wordings)
        self.seen = " | ".join(map(name_key, [*training_reports, *mined]))

    def score(self, label: str, prompts: Sequence[str] | None = None) -> np.ndarray:
        return self.scorer.logits(self.scans, [label], prompts)[:, 0].numpy()

    def labels(self, title: str, truth: Mapping[str, np.ndarray], others: Mapping[str, list[str]]) -> Figures:
        """By their names; in the prompts that training never uses; and in other words, which it never read."""
        new = {(name, other) for name in others for other in others[name] if name_key(other) not in self.seen}
        met = {(name, other) for name in others for other in others[name]} - new
        groups = {
            title: [auroc(own, self.score(name)) for name, own in truth.items()],
            f"{title}, in held-out prompts": [
                auroc(own, self.score(name, pair)) for name, own in truth.items() for pair in HELD_OUT_PROMPTS
            ],
            f"{title}, in {len(new)} other words": [auroc(truth[name], self.score(other)) for name, other in new],
            **{f"{other!r}, which was mined": [auroc(truth[name], self.score(other))] for name, other in sorted(met)},
        }
        return {name: float(np.mean(each)) for name, each in groups.items() if each}

    def between(self, first: str, second: str, finding: str, truth: Sequence[int]) -> float:
        """Whether the two labels' scores tell two kinds of one finding apart."""
        return auroc(
            np.array(truth), self.score(f"{first} {finding.lower()}") - self.score(f"{second} {finding.lower()}")
        )

    def recall(self) -> Figures:
        texts = self.embedder.texts(self.rows["report"][:]).numpy()
        return {"Report → scan R@10": retrieval_metrics(self.scans.numpy(), texts)["text_to_volume"]["recall_at_10"]}


def truth_of(rows: Dataset) -> dict[str, np.ndarray]:
    return {name: np.array(rows[name][:]) for name in finding_names(rows)}


def on_lidc(trial: Trial, manifest: Path, split: str) -> Figures:
    concepts = ctvlp.load_studies(manifest.with_name("concepts.csv"))[split]
    if concepts["volume"][:] != trial.rows["volume"][:]:
        raise SystemExit("concepts.csv and manifest.csv must list the same scans, in the same order.")
    four, six = truth_of(trial.rows), truth_of(concepts)
    return trial.labels("Four findings", four, {}) | trial.labels("Six concepts", six, WORDINGS["lidc"])


def on_phantoms(trial: Trial, manifest: Path, split: str) -> Figures:
    figures, table = trial.labels("Eight findings", truth_of(trial.rows), WORDINGS["phantoms"]), pd.read_csv(manifest)
    table = table[table["split"] == split]
    lesions = [make_phantom(np.random.default_rng([0, number])).lesions for number in table.index]
    sides, sizes = {}, []
    for name in SIDED:
        truth = [{"left": 1, "right": 0}.get(own[name].side, -1) if name in own else -1 for own in lesions]
        sides[f"Side of {name.lower()}"] = trial.between("Left", "Right", name, truth)
    for name in WORDINGS["phantoms"]:
        truth = [{3: 1, 1: 0}.get(own[name].grade, -1) if name in own else -1 for own in lesions]
        sizes.append(trial.between("Large", "Small", name, truth))
    return figures | {"Side": float(np.mean(list(sides.values()))), **sides, "Size": float(np.mean(sizes))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lidc", type=Path, help="the folder with manifest.csv and concepts.csv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cohort", choices=("lidc", "phantoms"), nargs="+", default=("lidc", "phantoms"))
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1, 2))
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--set", action="append", default=[], dest="settings")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ctvlp.InputWarning)
    cohorts: dict[str, tuple[Path, str, Callable[[Trial, Path, str], Figures]]] = {
        "lidc": (args.lidc / "manifest.csv", "nodules", on_lidc),
        "phantoms": (args.out / "phantoms" / "manifest.csv", "small", on_phantoms),
    }
    for cohort in args.cohort:
        manifest, preset, measure = cohorts[cohort]
        if cohort == "phantoms" and not manifest.exists():
            write_cohort(manifest.parent, 800)
        studies, figures = ctvlp.load_studies(manifest), {}
        for seed in args.seeds:
            if not ((model := args.out / f"{cohort}-{seed}") / "config.json").exists():
                with contextlib.redirect_stdout(sys.stderr):
                    train(load_recipe("t3d", preset, [f"training.seed={seed}", *args.settings]), [manifest], model)
            trial = Trial(model, studies[args.split], studies["train"]["report"][:])
            figures[f"seed {seed}"] = measure(trial, manifest, args.split) | trial.recall()
        table = pd.DataFrame(figures)
        print(f"\n{cohort}, {args.split} split. The reports are templated or generated.")
        print(table.assign(mean=table.mean(axis=1), sd=table.std(axis=1)).round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
