"""Exact search over random unit vectors, read from an index on disk, as a ratio to scikit-learn's brute force.

    python benchmarks/search_speed.py [--vectors 1000000] [--dimension 768]

Times are the process's CPU time. The index lies in a temporary folder, which needs twice its size.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors

from ctvlp.inference.index.folder import IndexFolder
from ctvlp.inference.index.search import ScanIndex

PART, TOP, QUERIES = 16384, 10, 3


def unit_vectors(rng: np.random.Generator, count: int, dimension: int) -> np.ndarray:
    vectors = rng.random((count, dimension), np.float32) - np.float32(0.5)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    began = time.process_time()
    return work(*arguments), time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vectors", type=int, default=1_000_000)
    parser.add_argument("--dimension", type=int, default=768)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as path:
        folder = IndexFolder(path)
        folder.write_record({"weights": "none"}, [], args.dimension)
        for start in range(0, args.vectors, PART):
            names = [str(number) for number in range(start, min(start + PART, args.vectors))]
            text = {"volume": names, "series": [""] * len(names), "id": names, "state": names}
            folder.add(text, unit_vectors(rng, len(names), args.dimension))
        _, merging = timed(folder.merge)
        print(f"Merging: {merging:.1f} s, for {folder.table_path.stat().st_size / 1e9:.2f} GB on disk")
        index, loading = timed(ScanIndex, path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"Loading: {loading:.1f} s; the process has peaked at {peak:.2f} GB")
    peer, own_times, peer_times = NearestNeighbors(n_neighbors=TOP, algorithm="brute").fit(index.vectors), [], []
    for query in unit_vectors(rng, QUERIES, args.dimension):
        hits, own_time = timed(index.nearest, query, TOP)
        (_, rows), peer_time = timed(peer.kneighbors, query[None])
        if {int(hit["volume"]) for hit in hits} != set(rows[0].tolist()):
            raise SystemExit("The two disagree about the best matches.")
        own_times.append(own_time)
        peer_times.append(peer_time)
    own, other = np.median(own_times), np.median(peer_times)
    print(f"A query: {own:.3f} s (slowest {max(own_times):.3f} s), {own / other:.2f} of scikit-learn's {other:.2f} s")
