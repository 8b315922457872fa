"""The segmenter's Dice beside two baselines, and its peak memory on a whole scan.

    python benchmarks/segmentation.py dice MANIFEST --from MODEL --out DIR     lesion crops: pretrained, from scratch,
                                                                               and an ellipsoid that needs no training
    python benchmarks/segmentation.py memory SCAN [--model SEGMENTER]          by default the paper's sizes, untrained

Runs that DIR already holds are scored, not trained again. Times are this process's CPU time.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import Dataset

import ctvlp
from ctvlp.data import scan_of
from ctvlp.inference import load_model, load_processor
from ctvlp.tasks.segmentation import CTSegmenterConfig, CTSegmenterModel, CTSegmenterProcessor
from ctvlp.tasks.segmentation.evaluation import dice, segmentation_table
from ctvlp.tasks.segmentation.predictor import Segmenter
from ctvlp.training import load_recipe, train

DENSER_THAN_LUNG = -700
RESAMPLES = 2000


def ellipsoid_dice(rows: Dataset, margin: float) -> np.ndarray:
    """Whatever is denser than lung, within an ellipsoid that fills the crop but for `margin` mm in plane."""
    scores = []
    for row in rows:
        scan = ctvlp.load_volume(scan_of(row))
        sides = np.array(scan.array.shape)
        radii = (sides / 2 - np.array([margin, margin, 0]) / scan.spacing).clip(min=1)
        inside = np.linalg.norm((np.moveaxis(np.indices(sides), 0, -1) - (sides - 1) / 2) / radii, axis=-1) <= 1
        truth = ctvlp.load_mask(row["segmentation"], scan).array > 0
        scores.append(dice(truth, inside & (scan.array > DENSER_THAN_LUNG)))
    return np.array(scores)


def with_interval(scores: np.ndarray, patients: list[str]) -> str:
    """The mean, and its 95% interval over resampled patients."""
    sums = pd.Series(scores).groupby(patients).agg(["sum", "count"]).to_numpy()
    draws = sums[np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))].sum(1)
    low, high = np.percentile(draws[:, 0] / draws[:, 1], [2.5, 97.5])
    return f"{np.nanmean(scores):.3f} ({low:.3f} to {high:.3f})"


def compare(args: argparse.Namespace) -> None:
    studies = ctvlp.load_studies(args.manifest)
    rows, scores = studies[args.split], {}
    for name in args.runs:
        folder, began = args.out / name, time.process_time()
        if not (folder / "config.json").exists():
            recipe = load_recipe("segmenter", "nodules", [f"model.from_scratch={name == 'scratch'}", *args.set])
            train(recipe, [args.manifest], folder, start=args.start)
            print(f"{name}: trained in {(time.process_time() - began) / 60:.1f} CPU minutes", flush=True)
        table = segmentation_table(Segmenter(load_model(folder), load_processor(folder)), rows)
        scores[name] = table.groupby("row")["dice"].mean().to_numpy()
    margin = max(range(13), key=lambda margin: ellipsoid_dice(studies["validation"], margin).mean())
    scores["ellipsoid that fills the crop"] = ellipsoid_dice(rows, 0)
    scores[f"ellipsoid {margin} mm inside it, chosen on validation"] = ellipsoid_dice(rows, margin)
    print(f"Mean Dice of {len(rows)} {args.split} crops, and how far {args.runs[0]} is ahead:")
    for name, values in scores.items():
        lead = with_interval(scores[args.runs[0]] - values, rows["patient"][:])
        print(f"  {name}: {with_interval(values, rows['patient'][:])}; {lead}")


def memory(args: argparse.Namespace) -> None:
    if args.model:
        segmenter = Segmenter(load_model(args.model), load_processor(args.model))
    else:
        labels, grid = {label: f"organ {label}" for label in range(1, args.classes)}, load_recipe("segmenter").processor
        config = CTSegmenterConfig(encoder_config=load_recipe("t3d").model, labels=labels)
        processor = CTSegmenterProcessor(ctvlp.CTVolumeProcessor(grid["size"], grid["spacing"]), labels=labels)
        segmenter = Segmenter(CTSegmenterModel(config), processor)
    began = time.process_time()
    scan = segmenter.read(args.scan)
    mask, classes = segmenter.segment(scan, args.overlap), len(segmenter.labels) + 1
    peak, whole = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 4 * classes * scan.voxels.numel()
    print(f"{mask}, {classes} classes: {time.process_time() - began:.0f} CPU seconds")
    print(f"The process peaked at {peak / 1e9:.2f} GB. Whole-scan logits alone would take {whole / 1e9:.2f} GB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = parser.add_subparsers(required=True)
    job = jobs.add_parser("dice")
    job.set_defaults(run=compare)
    job.add_argument("manifest")
    job.add_argument("--from", dest="start", required=True)
    job.add_argument("--out", type=Path, required=True)
    job.add_argument("--split", default="test")
    job.add_argument("--runs", nargs="+", choices=["pretrained", "scratch"], default=["pretrained", "scratch"])
    job.add_argument("--set", action="append", default=[])
    job = jobs.add_parser("memory")
    job.set_defaults(run=memory)
    job.add_argument("scan")
    job.add_argument("--model")
    job.add_argument("--classes", type=int, default=16, help="Of the untrained model, with the background.")
    job.add_argument("--overlap", type=float)
    arguments = parser.parse_args()
    arguments.run(arguments)
