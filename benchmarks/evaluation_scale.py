"""Time and memory of all that `ctvlp evaluate` does after encoding, on made-up vectors and scores.

    python benchmarks/evaluation_scale.py [--studies 30000] [--resamples 1000]

The peer is scikit-learn's AUROC and average precision on each resample, extrapolated from a few.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

from ctvlp.core.progress import unwatched
from ctvlp.evaluation.cohort import Cohort, load_cohort
from ctvlp.evaluation.generation import ReportJudge
from ctvlp.evaluation.metrics.bootstrap import Sample
from ctvlp.evaluation.metrics.classification import Scored
from ctvlp.evaluation.options import Options
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.run import measure_and_write
from ctvlp.reports import CT_RATE_FINDINGS

PEER_RESAMPLES = 5


def write_manifest(path: Path, studies: int, rng: np.random.Generator) -> None:
    """One scan and one report of CT-RATE's length for each study, and six studies for every five patients."""
    numbers, truth = np.arange(studies), rng.random((studies, 18)) < np.linspace(0.07, 0.45, 18)
    table = pd.DataFrame(truth.astype(int), columns=CT_RATE_FINDINGS)
    reports = [f"Study {number}. " + "No pleural effusion was detected. " * 45 for number in numbers]
    names = {"volume": [f"{number}.nii.gz" for number in numbers], "patient": numbers * 5 // 6, "study": numbers}
    table.assign(**names, report=reports, split="test").to_csv(path, index=False)


def made_up_system(cohort: Cohort, width: int, rng: np.random.Generator) -> Predictions:
    truth, directions = cohort.truth(CT_RATE_FINDINGS), rng.standard_normal((18, width), np.float32)

    def vectors() -> np.ndarray:
        noisy = 0.05 * (truth @ directions) + rng.standard_normal((len(truth), width), np.float32)
        return noisy / np.linalg.norm(noisy, axis=1, keepdims=True)

    system = Predictions("made-up", "zero-shot", volumes=vectors(), texts=vectors())
    logits = pd.DataFrame(system.volumes @ directions.T, columns=CT_RATE_FINDINGS)
    system.add_findings("zero_shot", cohort, logits, are_logits=True)
    return system


def speedup_of_the_bootstrap(scored: Scored, sample: Sample) -> float:
    start = time.process_time()
    scored.metrics(sample)
    ours, start = time.process_time() - start, time.process_time()
    for draw in sample.counts.T[:PEER_RESAMPLES]:
        rows = np.repeat(sample.rows, draw[sample.patients])
        for truth, scores in zip(scored.truth[rows].T, scored.scores[rows].T, strict=True):
            roc_auc_score(truth, scores)
            average_precision_score(truth, scores)
    return (time.process_time() - start) / PEER_RESAMPLES * sample.counts.shape[1] / ours


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=30_000)
    parser.add_argument("--resamples", type=int, default=1000)
    parser.add_argument("--width", type=int, default=768)
    args = parser.parse_args()
    generator, options = np.random.default_rng(0), Options(resamples=args.resamples)
    with tempfile.TemporaryDirectory() as folder:
        write_manifest(Path(folder, "manifest.csv"), args.studies, generator)
        rows = load_cohort([Path(folder, "manifest.csv")], options)
        model = made_up_system(rows, args.width, generator)
        began, began_cpu = time.perf_counter(), time.process_time()
        measure_and_write([model], rows, options, Path(folder, "out"), ReportJudge(rows, options, unwatched), unwatched)
        figures = {
            "seconds": time.perf_counter() - began,
            "cpu_seconds": time.process_time() - began_cpu,
            "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
            "report_mb": Path(folder, "out", "report.html").stat().st_size / 1e6,
        }
    drawn = Sample.of(rows.table["patient"], args.resamples)
    figures["bootstrap_speedup_over_sklearn"] = speedup_of_the_bootstrap(model.scored["zero_shot"], drawn)
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))
