"""Time one NIfTI scan to a 256 × 256 × 128 tensor, beside MONAI, TorchIO and plain nibabel + torch.

    python benchmarks/read_speed.py chest_thin.nii.gz

Needs the `bench` extra, and Linux for the memory figures. Each reader runs in a process of its own, after the imports.
All also read copies of the scan stored in other orientations. ctvlp is compared with a plain float64 resampler.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1")

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import nibabel
import numpy as np
import torch
import torchio
from isal import igzip
from monai import transforms
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from ctvlp.volumes import CTVolumeProcessor

WIDTH, HEIGHT, DEPTH = SIZE = (256, 256, 128)
ORIENTATIONS = ("RAI", "LIP", "PIR", "SAL")  # flipped, coronal, and sagittal both ways
PROCESSOR = CTVolumeProcessor(size={"depth": DEPTH, "height": HEIGHT, "width": WIDTH})


def with_ctvlp(path: Path) -> Any:
    return PROCESSOR(path, return_tensors="pt").pixel_values


def with_monai(path: Path) -> Any:
    steps = [
        transforms.LoadImage(ensure_channel_first=True),
        transforms.Orientation("LPS", labels=None),
        transforms.ScaleIntensityRange(-1000, 1000, 0, 1, clip=True),
        transforms.Resize(SIZE, mode="area"),
    ]
    return transforms.Compose(steps)(path)


def with_torchio(path: Path) -> Any:
    steps = [torchio.ToCanonical(), torchio.Clamp(-1000, 1000), torchio.Resize(SIZE)]
    return (torchio.Compose(steps)(torchio.ScalarImage(path)).data + 1000) / 2000


def with_nibabel(path: Path) -> Any:
    hu = nibabel.as_closest_canonical(nibabel.load(path)).get_fdata(dtype=np.float32)
    clipped = torch.from_numpy(np.ascontiguousarray(hu)).clamp(-1000, 1000)[None, None]
    return (torch.nn.functional.interpolate(clipped, SIZE, mode="area") + 1000) / 2000


def with_shortcuts(path: Path) -> Any:
    """What is left of that script with no reorienting and no antialiasing: little more than zlib's time."""
    hu = nibabel.load(path).get_fdata(dtype=np.float32)
    clipped = torch.from_numpy(hu.T.clip(-1000, 1000))[None, None]
    return (torch.nn.functional.interpolate(clipped, SIZE[::-1], mode="trilinear") + 1000) / 2000


def only_decompress(path: Path) -> None:
    """With the library that ctvlp uses, keeping nothing."""
    with igzip.open(path) as file:
        while file.read(1 << 19):
            pass


def turned(path: Path, orientation: str) -> Any:
    image = nibabel.load(path)
    return image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(orientation)))


def save_turned(path: Path, orientation: str, copy: Path) -> None:
    turned(path, orientation).to_filename(copy)


def largest_error(path: Path, copies: list[Path]) -> tuple[float, bool]:
    """In HU, against torch's antialiased resize in float64; and whether every copy gives the same voxels."""
    exact = torch.from_numpy(turned(path, "LPS").get_fdata().T.clip(-1000, 1000))
    resize = torch.nn.functional.interpolate
    exact = resize(exact[None], (HEIGHT, WIDTH), mode="bilinear", antialias=True)
    exact = resize(exact.transpose(1, 2), (DEPTH, WIDTH), mode="bilinear", antialias=True).transpose(1, 2)[0]
    voxels = PROCESSOR.resample(path).voxels
    same = all(torch.equal(PROCESSOR.resample(copy).voxels, voxels) for copy in copies)
    return float((voxels - exact).abs().max()), same


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(read: Callable[[Path], Any], path: Path, repeats: int, clock: Callable[[], float]) -> tuple[float, float]:
    """The best seconds, and the peak MB above what the process held before."""
    before, seconds = megabytes("VmRSS"), []
    for _ in range(repeats):
        start = clock()
        read(path)
        seconds.append(clock() - start)
    return min(seconds), megabytes("VmHWM") - before


def beside_decompression(path: Path, repeats: int, clock: Callable[[], float]) -> tuple[float, float]:
    """Median seconds of decompression, and median ratio of ctvlp's to it. The two take turns, so both meet one load."""
    pairs = [[measure(read, path, 1, clock)[0] for read in (only_decompress, with_ctvlp)] for _ in range(3 * repeats)]
    return median(bare for bare, _ in pairs), median(own / bare for bare, own in pairs)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scan", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a busy machine")
    parser.add_argument("--threads", type=int, default=1, help="that torch may use, in every reader")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    timing = args.repeats, time.process_time if args.cpu_time else time.perf_counter
    peers = {"MONAI": with_monai, "TorchIO": with_torchio, "nibabel + torch": with_nibabel}
    readers = peers | {"ctvlp": with_ctvlp}
    print(f"{'stored':<10}{''.join(f'{name:>20}' for name in readers)}  ctvlp's speed over the fastest peer's")
    with tempfile.TemporaryDirectory() as folder:
        copies = {orientation: Path(folder, f"{orientation}.nii.gz") for orientation in ORIENTATIONS}
        for orientation, copy in copies.items():
            apart(save_turned, args.scan, orientation, copy)
        for stored, path in ({"as given": args.scan} | copies).items():
            results = [apart(measure, read, path, *timing) for read in readers.values()]
            cells = "".join(f"{seconds:>10.2f} s{peak:>5.0f} MB" for seconds, peak in results)
            print(f"{stored:<10}{cells}  {min(results[:-1])[0] / results[-1][0]:.1f}", flush=True)
        error, same = apart(largest_error, args.scan, list(copies.values()))
    seconds, peak = apart(measure, with_shortcuts, args.scan, *timing)
    print(f"nibabel + torch with no reorienting and no antialiasing: {seconds:.2f} s, {peak:.0f} MB")
    if args.scan.suffix == ".gz":
        bare, ratio = apart(beside_decompression, args.scan, *timing)
        print(f"Decompression alone: {bare:.2f} s. ctvlp takes {ratio:.2f} times that.")
    print(f"Largest difference from a float64 resampler: {error:.2f} HU. Identical in every orientation: {same}.")


if __name__ == "__main__":
    main()
