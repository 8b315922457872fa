"""A language model's labels beside the parser's, on CT-RATE's labelled reports.

    python benchmarks/language_labeller.py CT-CLIP/text_classifier/data/val.csv MODEL_OR_URL --reports 60

The prompt was chosen on CT-CLIP's train.csv. A hedge counts as present, and an unknown label as not found.
"""

import argparse
import os
import tempfile
import time

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from ctvlp.labellers import Assertion, load_labeller
from ctvlp.reports import CT_RATE_FINDINGS


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("table", help="train.csv or val.csv of CT-CLIP's text classifier")
    options.add_argument("labellers", nargs="+", metavar="MODEL_OR_URL")
    options.add_argument("--reports", type=int, help="use only the first ones")
    args = options.parse_args()
    table = pd.read_csv(args.table, nrows=args.reports)
    texts, truth = table["report_text"].tolist(), table[list(CT_RATE_FINDINGS)].to_numpy() == 1
    print(f"{len(texts)} reports\n{'':56} macro F1  micro F1  unknown  CPU seconds a report")

    def show(name: str, said: np.ndarray, seconds: float) -> None:
        found = np.isin(said, [Assertion.PRESENT, Assertion.UNCERTAIN])
        macro, micro = (f1_score(truth, found, average=mean, zero_division=np.nan) for mean in ("macro", "micro"))
        print(f"{name:56} {macro:8.3f} {micro:9.3f} {np.mean(said == Assertion.UNREAD):8.1%} {seconds:12.4f}")

    show("present everywhere", np.full(truth.shape, Assertion.PRESENT), 0)
    with tempfile.TemporaryDirectory() as os.environ["CTVLP_CACHE"]:
        for labeller in map(load_labeller, ["rules", *args.labellers]):
            labeller.read(["The lungs are clear."], CT_RATE_FINDINGS[:1])  # loads it
            start = time.process_time()
            said = labeller.read(texts, CT_RATE_FINDINGS)
            show(labeller.description, said, (time.process_time() - start) / len(texts))


if __name__ == "__main__":
    main()
