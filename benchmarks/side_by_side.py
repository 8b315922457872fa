"""The five methods at an equal budget, and the papers' ablations, over three seeds.

    python benchmarks/side_by_side.py LIDC/manifest.csv --out DIR

It takes about 2.5 hours on two cores. Run it again to resume, or to print the table. Within a cohort, every run has
the same number of steps and the same batch size. Training sees the reports alone: the label columns are blanked.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import argparse
import contextlib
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
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ctvlp
from ctvlp.core.files import atomic_path
from ctvlp.data import finding_names
from ctvlp.data.tables.io import read_table, write_table
from ctvlp.demo.cohort import write_cohort
from ctvlp.evaluation import evaluate
from ctvlp.inference import Embedder, load_model, load_processor
from ctvlp.training import load_recipe, prepare_cache, train

PRESETS = {"LIDC": "nodules", "Phantoms": "small"}
METHODS = {"CLIP": "clip", "SigLIP": "siglip", "T3D": "t3d", "Spectrum": "spectrum", "SCALE-VLP": "scale-vlp"}
NO_BURDEN = ("model.study_burden_weight=0", "model.organ_burden_weight=0")
NO_WEIGHTS = ("model.use_spatial=false", "model.use_knowledge=false")
COLUMNS = {"zero_shot": "Zero-shot AUROC", "probe": "Linear probe AUROC", "recall": "Report → scan R@10"}


class Variant(NamedTuple):
    cohort: str
    name: str
    recipe: str
    statements: bool = False
    settings: tuple[str, ...] = ()

    def key(self, seed: int) -> str:
        return re.sub(r"\W+", "-", f"{self.cohort} {self.name} {'statements' * self.statements} {seed}").lower()


VARIANTS = [
    *(Variant("LIDC", name, recipe, statements) for statements in (False, True) for name, recipe in METHODS.items()),
    Variant("Phantoms", "T3D", "t3d"),
    Variant("Phantoms", "T3D, linear cluster head", "t3d", False, ("model.cluster_head=linear",)),
    Variant("Phantoms", "T3D, no multi-view alignment", "t3d", False, ("model.multi_view_weight=0",)),
    Variant("Phantoms", "Spectrum", "spectrum"),
    Variant("Phantoms", "Spectrum, no burden terms", "spectrum", False, NO_BURDEN),
    Variant("Phantoms", "SCALE-VLP", "scale-vlp"),
    Variant("Phantoms", "SCALE-VLP, no spatial or knowledge weights", "scale-vlp", False, NO_WEIGHTS),
    *(
        Variant("Phantoms", f"CLIP, {share:.0%} of the patients", "clip", True, (f"data.fraction={share}",))
        for share in (0.1, 0.3, 1.0)
    ),
]


def blanked(manifest: Path, copy: Path) -> Path:
    """A copy whose finding columns are empty. Their names stay, since the statement loss needs those."""
    table = read_table(manifest)
    table[finding_names(ctvlp.load_studies(manifest))] = ""
    for column in {"volume", "organ_mask", "segmentation"} & set(table):
        table[column] = [path and str(manifest.resolve().parent / path) for path in table[column]]
    write_table(table, copy, overwrite=True)
    if manifest.with_suffix(".json").exists():
        shutil.copy(manifest.with_suffix(".json"), copy.with_suffix(".json"))
    return copy


def probe(model: Path, manifest: Path) -> float:
    """Test AUROC of logistic regression on the scans' embeddings, which judges the image side without any prompt."""
    studies, embedder = ctvlp.load_studies(manifest), Embedder(load_model(model), load_processor(model))
    embeds = {split: embedder.rows(studies[split]).numpy() for split in ("train", "test")}
    aurocs = []
    for finding in finding_names(studies):
        taught, truth = (np.array(studies[split][finding][:]) for split in embeds)
        fitted = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=2000))
        fitted.fit(embeds["train"][taught >= 0], taught[taught >= 0])
        aurocs.append(roc_auc_score(truth[truth >= 0], fitted.decision_function(embeds["test"][truth >= 0])))
    return float(np.mean(aurocs))


def run(variant: Variant, seed: int, steps: int, unlabelled: Path, labelled: Path, out: Path) -> str:
    warnings.simplefilter("ignore", ctvlp.InputWarning)
    folder, began = out / "runs" / variant.key(seed), time.perf_counter()
    settings = [f"training.max_steps={steps}", f"training.seed={seed}", *variant.settings]
    settings += ["training.dataloader_num_workers=0", "training.bf16=false"]
    settings += [] if variant.statements else ["model.statement_weight=0"]
    with contextlib.redirect_stdout(io.StringIO()):
        if not (folder / "model" / "config.json").exists():
            train(load_recipe(variant.recipe, PRESETS[variant.cohort], settings), [unlabelled], folder / "model")
        shutil.rmtree(folder / "test", ignore_errors=True)
        metrics = evaluate([folder / "model"], [labelled], folder / "test", resamples=0, show_patients=False)["model"]
    result = {
        "zero_shot": metrics["zero_shot"]["macro"]["auroc"],
        "probe": probe(folder / "model", labelled),
        "recall": metrics["retrieval"]["text_to_volume"]["recall_at_10"],
    }
    with atomic_path(result_path(out, variant, seed)) as partial:
        partial.write_text(json.dumps(result))
    shutil.rmtree(folder)
    return f"{variant.key(seed)}: zero-shot {result['zero_shot']:.3f}, in {time.perf_counter() - began:.0f} s"


def attempt(arguments: tuple[Any, ...]) -> str:
    """One run's failure does not stop the others."""
    try:
        return run(*arguments)
    except Exception:
        return traceback.format_exc()


def result_path(out: Path, variant: Variant, seed: int) -> Path:
    return out / "results" / f"{variant.key(seed)}.json"


def print_table(out: Path, seeds: range) -> None:
    header = ["Cohort", "Model", "Statement loss", *COLUMNS.values()]
    lines = [header, ["---"] * len(header)]
    for variant in VARIANTS:
        runs = pd.DataFrame(json.loads(result_path(out, variant, seed).read_text()) for seed in seeds)
        cells = [f"{runs[name].mean():.3f} ± {runs[name].std():.3f}".removesuffix(" ± nan") for name in COLUMNS]
        lines.append([variant.cohort, variant.name, "yes" if variant.statements else "no", *cells])
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")
    print(f"\nTest split; mean ± standard deviation over {len(seeds)} seeds. All reports are templated or generated.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lidc", type=Path, help="the manifest of LIDC-IDRI nodule crops")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="runs at once, on a thread each")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lidc-steps", type=int, default=400, help="of 32 crops")
    parser.add_argument("--phantom-steps", type=int, default=300, help="of 16 phantoms")
    parser.add_argument("--phantoms", type=int, default=800)
    args = parser.parse_args()
    steps, recorded = {"LIDC": args.lidc_steps, "Phantoms": args.phantom_steps}, args.out / "budget.txt"
    budget = f"{args.lidc_steps} steps on LIDC, and {args.phantom_steps} on {args.phantoms} phantoms"
    if recorded.exists() and recorded.read_text() != budget:
        parser.error(f"{args.out} holds runs of {recorded.read_text()}. Choose another --out.")
    with atomic_path(recorded, overwrite=True) as partial:
        partial.write_text(budget)
    seeds = range(args.seeds)
    waiting = [(one, seed) for seed in seeds for one in VARIANTS if not result_path(args.out, one, seed).exists()]
    if waiting:
        labelled = {"LIDC": args.lidc, "Phantoms": args.out / "phantoms" / "manifest.csv"}
        if not labelled["Phantoms"].exists():
            write_cohort(args.out / "phantoms", args.phantoms)
        unlabelled = {name: blanked(path, args.out / f"{name}-blank.csv") for name, path in labelled.items()}
        for cohort, recipe in {(one.cohort, one.recipe) for one, _ in waiting}:
            prepare_cache(load_recipe(recipe, PRESETS[cohort]), [unlabelled[cohort]], workers=args.workers)
        runs = [
            (one, seed, steps[one.cohort], unlabelled[one.cohort], labelled[one.cohort], args.out)
            for one, seed in waiting
        ]
        with multiprocessing.get_context("spawn").Pool(args.workers) as pool:  # unlike an executor, it ends on Ctrl-C
            for line in pool.imap_unordered(attempt, runs):
                print(line, file=sys.stderr, flush=True)
        if not all(result_path(args.out, one, seed).exists() for one, seed in waiting):
            raise SystemExit("Some runs failed. The same command tries them again.")
    print_table(args.out, seeds)


if __name__ == "__main__":
    main()
