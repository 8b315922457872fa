"""How `load_studies` grows with a manifest's rows, beside `pandas.read_csv` on the same file.

    python benchmarks/manifest_scale.py [--rows 125000 250000 500000] [--words 236]

The table is shaped like CT-RATE's: 18 findings, two reconstructions a scan, reports of its median length. It has no
`study` or `split` column, so both are derived, which is the slowest case.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from ctvlp.data import load_studies
from ctvlp.reports import CT_RATE_FINDINGS

WORDS = ["no", "nodule", "was", "observed,", "in", "the", "lung.", "pleural", "effusion", "mm", "minimal", "both"]


def write(path: Path, rows: int, words: int) -> None:
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, words)) for _ in range(1000)]
    labels = rng.integers(0, 2, (1000, len(CT_RATE_FINDINGS))).tolist()
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["volume", "report", "patient", *CT_RATE_FINDINGS])
        for row in range(rows):
            patient, scan = row // 4, row // 2
            volume = f"train/train_{patient}/scan_{scan}/volume_{row}.nii.gz"
            writer.writerow([volume, f"Scan {scan}: {texts[scan % 1000]}", patient, *labels[scan % 1000]])


def seconds(read: Callable[[Path], object], path: Path) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    read(path)
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[125_000, 250_000, 500_000])
    parser.add_argument("--words", type=int, default=236, help="in each report")
    arguments = parser.parse_args()
    print(f"{'rows':>8} {'MB':>6} {'wall s':>7} {'CPU s':>6} {'CPU µs a row':>13} {'CPU / read_csv':>15}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "manifest.csv")
        write(path, 100, arguments.words)
        load_studies(path)
        for rows in arguments.rows:
            write(path, rows, arguments.words)
            (wall, cpu), (_, peer) = seconds(load_studies, path), seconds(pd.read_csv, path)
            size = path.stat().st_size / 1e6
            print(f"{rows:8} {size:6.0f} {wall:7.1f} {cpu:6.1f} {1e6 * cpu / rows:13.1f} {cpu / peer:15.2f}")


if __name__ == "__main__":
    main()
