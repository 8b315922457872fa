"""The concept miner on CT-RATE's reports: how well it reads them, and what a large corpus costs.

    python benchmarks/concept_mining.py CT-CLIP/text_classifier/data --reports 25000

It mines `train.csv`, and scores the concepts that bear a label's name against the labels of `val.csv`. The large corpus
is made of `train.csv`'s sentences, drawn at random, with new numbers, so it repeats more than a real one would. To
bound that, the time for the 800 real reports is also scaled up. The peer is ctvlp's parser on the same reports.
"""

import argparse
import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import f1_score

from ctvlp.reports import CT_RATE_FINDINGS, parse_report, split_sentences
from ctvlp.reports.concepts import Statement, mine_concepts
from ctvlp.reports.concepts.concepts import PRESENT, UNKNOWN
from ctvlp.reports.concepts.phrases import label_parts


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reports", type=int, default=25_000)
    args = parser.parse_args()
    reports, held_out = pd.read_csv(args.folder / "train.csv")["report_text"], pd.read_csv(args.folder / "val.csv")
    mine_concepts(["Warm up."]), parse_report("Warm up.")
    concepts, seconds = timed(lambda: mine_concepts(reports))
    _, parsing = timed(lambda: list(map(parse_report, reports)))
    print(
        f"{len(reports)} reports: {len(concepts)} concepts, {len(concepts.statements)} statements, in {seconds:.1f} s,"
    )
    print(f"{seconds / parsing:.1f} times the parser's, or {seconds * args.reports / len(reports):.0f} s scaled up.")

    readings = list(map(concepts.read, held_out["report_text"]))
    for finding in CT_RATE_FINDINGS:
        if (stems := label_parts(finding)[0]) not in concepts.keys:
            print(f"{finding}: no concept of that name; supported: {concepts.supports(finding)}")
            continue
        said = np.array([one.target(Statement(concepts.keys.index(stems))) for one in readings])
        f1 = f1_score(held_out[finding][said != UNKNOWN], said[said != UNKNOWN] == PRESENT)
        print(f"{finding}: F1 {f1:.2f}, with {np.mean(said == UNKNOWN):.0%} left unknown")

    rng, split = np.random.default_rng(0), list(map(split_sentences, reports))
    pool = [sentence for sentences in split for sentence in sentences]
    drawn = (
        " ".join(pool[at] for at in rng.integers(len(pool), size=len(split[n % len(split)])))
        for n in range(args.reports)
    )
    large = [re.sub(r"\d+", lambda _: str(rng.integers(1, 99)), text) for text in drawn]
    concepts, seconds = timed(lambda: mine_concepts(large))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{len(large):,} reports: {len(concepts):,} concepts in {seconds:.0f} CPU seconds, peaking at {peak:.2f} GB.")


if __name__ == "__main__":
    main()
