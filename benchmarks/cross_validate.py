"""Compare settings by cross-validation over the training and validation patients. The test split is never read.

    python benchmarks/cross_validate.py MANIFEST TRIALS [--folds 4] [--jobs 1]

TRIALS is a text file with a line for each: a recipe, a preset, and any number of KEY=VALUE.
One JSON line is printed for each fold of each trial, as it ends.
"""

import argparse
import json
import multiprocessing
import shlex
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import transformers
from burden_order import burden_correlations, true_burdens

import ctvlp
from ctvlp.data.collator import stable_id
from ctvlp.evaluation import evaluate
from ctvlp.training import load_recipe, train


def run_fold(manifest: str, trial: str, fold: int, folds: int) -> dict[str, Any]:
    warnings.simplefilter("ignore", ctvlp.InputWarning)
    transformers.logging.disable_progress_bar()
    name, preset, *assignments = shlex.split(trial)
    recipe = load_recipe(name, preset, [f"training.seed={fold}", "training.save_strategy=no", *assignments])
    studies = ctvlp.load_studies(manifest)
    with tempfile.TemporaryDirectory() as scratch:
        folder, tables = Path(scratch), []
        for split in ("train", "validation"):
            table = studies[split].to_pandas()
            table["split"] = ["test" if stable_id(patient) % folds == fold else "train" for patient in table["patient"]]
            tables.append(table.to_csv(index=False, header=not tables))
        data = [folder / "fold.csv"]
        data[0].write_text("".join(tables), encoding="utf-8")
        train(recipe, data, folder / "model")
        metrics = evaluate([folder / "model"], data, folder / "evaluation")["model"]
        held_out = ctvlp.load_studies(data)["test"]
        burden = burden_correlations(str(folder / "model"), held_out) if true_burdens(held_out) else {}
    return {
        "trial": trial,
        "fold": fold,
        "auroc": metrics["zero_shot"]["macro"]["auroc"],
        "findings": {name: result["auroc"] for name, result in metrics["zero_shot"]["findings"].items()},
        "held_out_prompts": metrics["zero_shot"]["held_out_prompts"],
        "recall_at_10": metrics["retrieval"]["text_to_volume"]["recall_at_10"],
        "burden_rho": burden,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("trials", type=Path)
    parser.add_argument("--folds", type=int, default=4)
    parser.add_argument("--first", type=int, help="Run only this many of the folds.")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(run_fold, args.manifest, trial, fold, args.folds)
            for trial in filter(str.strip, args.trials.read_text(encoding="utf-8").splitlines())
            for fold in range(args.first or args.folds)
        ]
        for future in as_completed(futures):
            print(
                json.dumps({"error": repr(future.exception())} if future.exception() else future.result()), flush=True
            )
