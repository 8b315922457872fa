"""A cached scan against decoding it, on one thread; and a pass of `fill_cache` that finds everything there.

    python benchmarks/cache_speed.py $CTVLP_TEST_DATA/scans/chest_thin.nii.gz

Both the scan and its entry are in the operating system's file cache, so this measures the processor and not the disk.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
from threadpoolctl import threadpool_limits

from ctvlp.data import VolumeCache, fill_cache
from ctvlp.volumes import CTVolumeProcessor


def median_cpu_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan")
    row = {"volume": parser.parse_args().scan}
    torch.set_num_threads(1)
    threadpool_limits(1)
    processor = CTVolumeProcessor(size={"depth": 128, "height": 256, "width": 256})
    with tempfile.TemporaryDirectory() as folder:
        cache = VolumeCache(processor, folder)
        voxels = cache.load(row).voxels
        assert cache.load(row).voxels.equal(voxels)
        (entry,) = cache.directory.rglob("*.scan")
        decoding = median_cpu_seconds(lambda: processor.resample(row["volume"]), 5)
        loading = median_cpu_seconds(lambda: [cache.load(row).affine for _ in range(10)], 5) / 10
        looking = median_cpu_seconds(lambda: fill_cache([row] * 2000, cache), 3) / 2000
        print(f"decoding        {1e3 * decoding:7.1f} ms")
        print(f"cached          {1e3 * loading:7.1f} ms, {decoding / loading:.0f} times faster")
        print(f"entry           2 bytes a voxel and {entry.stat().st_size - 2 * voxels.numel()} more")
        print(f"warm fill_cache {1e3 * looking:7.2f} ms a row")


if __name__ == "__main__":
    main()
