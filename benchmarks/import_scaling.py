"""Time `ctvlp import` at two sizes, on empty files in CT-RATE's layout. Linear growth is a ratio near 1.

    python benchmarks/import_scaling.py [--rows 50000 500000]

The same files are imported as `ct-rate`, in the original edition, and as a `folder` with a table of reports.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd

from ctvlp.data.importers import import_dataset
from ctvlp.reports import CT_RATE_FINDINGS


def build(root: Path, rows: int) -> None:
    names = [f"train_{row // 4}_a_{row % 4 + 1}.nii.gz" for row in range(rows)]
    for name in names:
        folder = root / "train" / name.rsplit("_", 2)[0] / name.rsplit("_", 1)[0]
        if name.endswith("_1.nii.gz"):
            folder.mkdir(parents=True)
        (folder / name).touch()
    table = pd.DataFrame({"VolumeName": names})
    reports = [f"Scan {row // 4}. " + "No pleural effusion was detected. " * 6 for row in range(rows)]
    table.assign(Findings_EN=reports).to_csv(root / "train_reports.csv", index=False)
    table.assign(**dict.fromkeys(CT_RATE_FINDINGS, 0)).to_csv(root / "train_predicted_labels.csv", index=False)
    geometry = {"XYSpacing": "[0.7, 0.7]", "ZSpacing": 1.5, "ImageOrientationPatient": "[1, 0, 0, 0, 1, 0]"}
    table.assign(RescaleSlope=1, RescaleIntercept=-1024, **geometry).to_csv(root / "train_metadata.csv", index=False)
    (root / "no_chest_train.txt").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 500_000])
    first: dict[str, float] = {}
    print(f"{'layout':8} {'rows':>8} {'CPU s':>7}  time a row, against the first size")
    for rows in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as scratch:
            build(root := Path(scratch), rows)
            folder = {"reports": root / "train_reports.csv", "report_column": "Findings_EN"}
            for layout, options in (("ct-rate", {}), ("folder", folder)):
                start = time.process_time()
                imported = len(import_dataset(layout, root, root / f"{layout}.csv", **options).frame)
                seconds = time.process_time() - start
                ratio = seconds / rows / first.setdefault(layout, seconds / rows)
                print(f"{layout:8} {imported:8} {seconds:7.1f}  {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
