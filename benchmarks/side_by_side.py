"""The methods at an equal budget, with and without mined concepts: a sweep on validation, then three seeds on test.

    python benchmarks/side_by_side.py --out DIR

Each method reads whole reports, and gets the same two trials: its defaults, and one other setting of its own loss. The
better by validation zero-shot AUROC is trained with the other seeds. The cohort is phantoms, whose grades, organ masks
and small lesions are what the papers' terms feed on; --manifest and --preset choose another. Training sees the reports
alone: the label columns are blanked. Run it again to resume, or to print the tables.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import argparse
import contextlib
import functools
import io
import json
import multiprocessing
import re
import shutil
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ctvlp
from ctvlp.core.files import atomic_path
from ctvlp.core.formatting import markdown_table
from ctvlp.data import finding_names
from ctvlp.data.tables.io import read_table, write_table
from ctvlp.demo.cohort import write_cohort
from ctvlp.evaluation import retrieval_metrics
from ctvlp.evaluation.metrics.functional import auroc, macro
from ctvlp.inference import Embedder, ZeroShotScorer, load_model, load_processor
from ctvlp.training import load_recipe, train

NO_WEIGHTS = ("model.use_spatial=false", "model.use_knowledge=false")
MOSTLY_DIRECTION = ("model.delta_weight=0.1", "model.direction_weight=2", "model.direction_margin=1")
MOSTLY_DELTA = ("model.delta_weight=1", "model.direction_weight=0.1", "model.direction_margin=0.05")
METHODS = {  # the recipe, its fixed settings, and the second trial's
    "CLIP": ("clip", (), ("model.temperature=0.15",)),
    "T3D": ("t3d", (), ("model.multi_view_weight=0.3",)),
    "Spectrum": ("spectrum", MOSTLY_DIRECTION, MOSTLY_DELTA),
    "SCALE-VLP, no weights": ("scale-vlp", NO_WEIGHTS, ("model.beta=5",)),
    "SCALE-VLP": ("scale-vlp", (), ("model.beta=5",)),
}
COLUMNS = {"zero_shot": "Zero-shot AUROC", "probe": "Linear probe AUROC", "recall": "Report → scan R@10"}


class Run(NamedTuple):
    method: str
    concepts: bool
    trial: int
    seed: int = 0

    def result(self, out: Path) -> Path:
        return out / "results" / (re.sub(r"\W+", "-", " ".join(map(str, self))).lower() + ".json")

    def figures(self, out: Path, split: str) -> dict[str, float]:
        return json.loads(self.result(out).read_text())[split]


def blanked(manifest: Path, copy: Path) -> Path:
    """A copy whose finding columns are empty, since Spectrum would read them."""
    table = read_table(manifest)
    table[finding_names(ctvlp.load_studies(manifest))] = ""
    for column in {"volume", "organ_mask", "segmentation"} & set(table):
        table[column] = [path and str(manifest.resolve().parent / path) for path in table[column]]
    write_table(table, copy, overwrite=True)
    if manifest.with_suffix(".json").exists():
        shutil.copy(manifest.with_suffix(".json"), copy.with_suffix(".json"))
    return copy


def measure(model: Path, manifest: Path) -> dict[str, dict[str, float]]:
    """The probe is logistic regression on the scans' embeddings, which judges the image side without any prompt."""
    studies, embedder = ctvlp.load_studies(manifest), Embedder(load_model(model), load_processor(model))
    names, embeds = finding_names(studies), {split: embedder.rows(rows) for split, rows in studies.items()}
    truth = {split: np.array([rows[name][:] for name in names]) for split, rows in studies.items()}
    probes = [
        make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=2000)).fit(
            embeds["train"].numpy()[own >= 0], own[own >= 0]
        )
        for own in truth["train"]
    ]
    figures = {}
    for split in ("validation", "test"):
        scans, texts = embeds[split].numpy(), embedder.texts(studies[split]["report"][:]).numpy()
        zero_shot = ZeroShotScorer(embedder).logits(embeds[split], names).numpy().T
        figures[split] = {
            "zero_shot": macro(map(auroc, truth[split], zero_shot)),
            "probe": macro(map(auroc, truth[split], (probe.decision_function(scans) for probe in probes))),
            "recall": retrieval_metrics(scans, texts)["text_to_volume"]["recall_at_10"],
        }
    return figures


def attempt(run: Run, args: argparse.Namespace) -> str:
    """One run's failure does not stop the others."""
    warnings.simplefilter("ignore", ctvlp.InputWarning)
    recipe, fixed, second = METHODS[run.method]
    folder, began = args.out / "runs" / run.result(args.out).stem, time.process_time()
    settings = [f"training.max_steps={args.steps}", f"training.seed={run.seed}", "training.dataloader_num_workers=0"]
    settings += ["processor.max_text_length=512", *args.settings, *fixed, *second * run.trial]
    settings += [] if run.concepts else ["model.loss_terms.concepts=0"]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            if not (folder / "config.json").exists():
                train(load_recipe(recipe, args.preset, settings), [args.out / "blank.csv"], folder)
        with atomic_path(run.result(args.out)) as partial:
            partial.write_text(json.dumps(measure(folder, args.manifest)))
        shutil.rmtree(folder)
    except Exception:
        return traceback.format_exc()
    return f"{folder.name}: {run.figures(args.out, 'validation')} on validation, in {time.process_time() - began:.0f} s"


def complete(runs: list[Run], args: argparse.Namespace) -> None:
    waiting = [run for run in runs if not run.result(args.out).exists()]
    if waiting:
        with multiprocessing.get_context("spawn").Pool(args.workers) as pool:  # unlike an executor, it ends on Ctrl-C
            for line in pool.imap_unordered(functools.partial(attempt, args=args), waiting):
                print(line, file=sys.stderr, flush=True)
    if not all(run.result(args.out).exists() for run in runs):
        raise SystemExit("Some runs failed. The same command tries them again.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--manifest", type=Path, help="by default 800 phantoms")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="runs at once, on a thread each")
    parser.add_argument("--set", action="append", default=[], dest="settings", help="for every run")
    args = parser.parse_args()
    budget, recorded = repr((args.manifest, args.preset, args.steps, args.settings)), args.out / "budget.txt"
    if recorded.exists() and recorded.read_text() != budget:
        parser.error(f"{args.out} holds runs of {recorded.read_text()}. Choose another --out.")
    with atomic_path(recorded, overwrite=True) as partial:
        partial.write_text(budget)
    if args.manifest is None:
        args.manifest = args.out / "phantoms" / "manifest.csv"
        if not args.manifest.exists():
            write_cohort(args.manifest.parent, 800)
    blanked(args.manifest, args.out / "blank.csv")

    cells = [[Run(method, concepts, trial) for trial in (0, 1)] for concepts in (False, True) for method in METHODS]
    complete([run for cell in cells for run in cell], args)
    swept = [[run.figures(args.out, "validation")["zero_shot"] for run in cell] for cell in cells]
    chosen = [cell[int(np.argmax(scores))] for cell, scores in zip(cells, swept, strict=True)]
    complete([run._replace(seed=seed) for seed in range(args.seeds) for run in chosen], args)
    rows = []
    for run, scores in zip(chosen, swept, strict=True):
        seeds = pd.DataFrame(run._replace(seed=seed).figures(args.out, "test") for seed in range(args.seeds))
        means = [f"{seeds[name].mean():.3f} ± {seeds[name].std():.3f}".removesuffix(" ± nan") for name in COLUMNS]
        rows.append([run.method, "yes" if run.concepts else "no", "{:.3f}, {:.3f}".format(*scores), *means])
    print(markdown_table(("Model", "Concepts", "The two trials, on validation", *COLUMNS.values()), rows))
    print(f"\nTest split; mean ± standard deviation over {args.seeds} seeds.")


if __name__ == "__main__":
    main()
