"""Compare the processor with COLIPRI's and Merlin's own preprocessing, from NIfTI files on disk, on one thread.

    pip install --no-deps -r tests/ports/requirements.txt
    python benchmarks/preprocessing.py chest.nii.gz [more.nii.gz ...] [--variants]

Prints the difference in HU, and the best CPU seconds of each. `--variants` adds copies of each scan with odd sizes,
stored in other orientations, oblique, and as floats.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS="1")

import argparse
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import distribution
from pathlib import Path

import nibabel
import numpy as np
import torch
from hydra.utils import instantiate
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from omegaconf import OmegaConf
from scipy.spatial.transform import Rotation
from torchio import Compose, ScalarImage

from ctvlp.volumes import CTVolumeProcessor

COLIPRI = CTVolumeProcessor(
    size={"depth": 192, "height": 192, "width": 192},
    spacing={"depth": 2, "height": 2, "width": 2},
    output_range=(-1, 1),
    axes="scan",
    alignment="inside",
    odd_voxel="LPI",
    antialias=False,
    clip="after",
    pad_value="minimum",
    rounding="truncate",
)
MERLIN = CTVolumeProcessor(
    size={"depth": 160, "height": 224, "width": 224},
    spacing={"depth": 3, "height": 1.5, "width": 1.5},
    axes="orthogonal",
    alignment="corner",
    odd_voxel="RAS",
    antialias=False,
    clip="after",
)

Read = Callable[[Path], torch.Tensor]


def makers() -> dict[str, tuple[CTVolumeProcessor, Read]]:
    """The transforms come from the packages' own files, since importing their models needs torchvision."""
    configs = Path(str(distribution("colipri").locate_file("colipri/configs")))
    config = OmegaConf.load(configs / "config.yaml")
    config.steps = OmegaConf.load(configs / "processor/image_transform/default.yaml").transforms
    colipri = Compose([instantiate(step) for step in config.steps.values()])
    script = distribution("merlin-vlm").locate_file("merlin/data/monai_transforms.py")
    merlin = runpy.run_path(str(script))["ImageTransforms"]
    return {
        "COLIPRI": (COLIPRI, lambda path: colipri(ScalarImage(path)).data),
        "Merlin": (MERLIN, lambda path: merlin({"image": path})["image"].as_tensor()),
    }


def variants(path: Path, folder: Path) -> Iterator[Path]:
    image = nibabel.load(path).slicer[1:, :-3, 1:]
    turn = nibabel.affines.from_matvec(Rotation.from_euler("xyz", (7, -4, 11), degrees=True).as_matrix())
    for name, orientation, dtype, change in [
        ("odd-RAI", "RAI", np.int16, np.eye(4)),
        ("float-PIR", "PIR", np.float32, np.eye(4)),
        ("oblique-LPS", "LPS", np.int16, turn),
    ]:
        copy = image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(orientation)))
        target = folder / f"{name}-{path.name}"
        nibabel.save(nibabel.Nifti1Image(np.asarray(copy.dataobj, dtype), change @ copy.affine), target)
        yield target


def timed(read: Read, path: Path, repeats: int) -> tuple[torch.Tensor, float]:
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = read(path)
        seconds.append(time.process_time() - start)
    return result, min(seconds)


def compare(processor: CTVolumeProcessor, original: Read, path: Path, repeats: int) -> str:
    theirs, their_seconds = timed(original, path, repeats)
    ours, seconds = timed(lambda scan: processor(scan, return_tensors="pt").pixel_values, path, repeats)
    in_ras = ours[0].permute(0, 3, 2, 1).flip(1, 2)
    hu = (in_ras - theirs).abs() * 2000 / np.ptp(processor.output_range)
    return f"{hu.max():>8.2f}{hu.mean():>9.4f}{their_seconds:>8.2f}{seconds:>8.3f}{their_seconds / seconds:>7.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("--variants", action="store_true")
    parser.add_argument("--repeats", type=int, default=2)
    args, originals = parser.parse_args(), makers()
    print(f"{'':<46}{'max HU':>8}{'mean HU':>9}{'theirs':>8}{'ctvlp':>8}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        for scan in args.scans:
            for path in [scan, *(variants(scan, Path(folder)) if args.variants else [])]:
                for name, (processor, original) in originals.items():
                    print(f"{path.name:<38}{name:<8}{compare(processor, original, path, args.repeats)}", flush=True)


if __name__ == "__main__":
    main()
