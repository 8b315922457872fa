"""Start-up, in CPU time, against importing transformers' model and pipeline classes.

python benchmarks/start_up.py
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PEER = "from transformers import AutoModel, Pipeline, PreTrainedModel, pipeline"
LABEL = ["-m", "ctvlp_cli", "label", "reports.csv", "--out", "labelled.csv", "--overwrite"]
CASES = {
    "transformers' classes": ["-c", PEER],
    "import ctvlp": ["-c", "import ctvlp"],
    "both, with every model and pipeline registered": ["-c", f"import ctvlp; {PEER}"],
    "ctvlp label, ten reports": LABEL,
}


def cpu_seconds(arguments: list[str], folder: str) -> float:
    before = os.times()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--repeats", type=int, default=5)
    repeats = options.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        rows = (f"scan-{index}.nii.gz,Mild emphysema. No pleural effusion.\n" for index in range(10))
        Path(folder, "reports.csv").write_text("volume,report\n" + "".join(rows))
        rounds = [[cpu_seconds(arguments, folder) for arguments in CASES.values()] for _ in range(repeats)]
    medians = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
    for name, seconds in zip(CASES, medians, strict=True):
        print(f"{name:48}{seconds:6.2f} s{seconds / medians[0]:7.2f}×")


if __name__ == "__main__":
    main()
