"""Score exported pairs with GREEN or RaTEScore, in an environment that has that package. ctvlp is not needed.

    python run_package.py green
    python run_package.py ratescore

It prints the mean, and writes each pair's score beside this file. An empty candidate scores 0.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

FORMAT_VERSION = 1
GREEN_MODEL = "StanfordAIMI/GREEN-radllama2-7b"


def run(name: str, arguments: dict[str, list[str]]) -> list[float]:
    if name == "green":
        from green_score import GREEN

        with tempfile.TemporaryDirectory() as scratch:  # it may write the reports there
            _mean, _deviation, scores, *_ = GREEN(GREEN_MODEL, output_dir=scratch)(arguments["refs"], arguments["hyps"])
        return scores

    import torch
    from RaTEScore import RaTEScore

    scorer = RaTEScore(use_gpu=torch.cuda.is_available())
    return scorer.compute_score(arguments["candidate_list"], arguments["reference_list"])


def score(name: str, arguments: dict[str, list[str]], rows: list[int], count: int) -> list[float]:
    """The scores of `count` pairs, of which the package is given only `rows`."""
    results = run(name, arguments) if rows else []
    if len(results) != len(rows):
        raise RuntimeError(f"{name} gave {len(results)} scores for {len(rows)} pairs, so they cannot be matched up.")
    given = dict(zip(rows, results))  # noqa: B905 (their environments may have Python 3.9)
    return [float(given.get(row) or 0.0) for row in range(count)]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("name", choices=["green", "ratescore"])
    name, folder = options.parse_args().name, Path(__file__).parent
    index, arguments = (json.loads((folder / f"{stem}.json").read_bytes()) for stem in ("index", name))
    output = folder / f"{name}-scores.json"
    if index["format_version"] > FORMAT_VERSION:
        options.error("these pairs come from a newer ctvlp. Use the script that was exported with them.")
    if output.exists():
        options.error(f"{output} already exists. Remove it first.")
    scores = score(name, arguments, index["sent"], len(index["pairs"]))
    mean = {name: statistics.fmean(scores)}
    output.write_text(json.dumps({"format_version": FORMAT_VERSION, **mean, "pairs": index["pairs"], "scores": scores}))
    print(json.dumps(mean))


if __name__ == "__main__":
    main()
