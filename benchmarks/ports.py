"""COLIPRI and Merlin at full size against their makers' packages, on the same random weights: agreement and speed.

    tests/ports/install.sh
    python -m benchmarks.ports FIRST.nii.gz SECOND.nii.gz [--model colipri|merlin] [--blocks N] [--repeats N]

Agreement runs from the file on disk to the unit vector. Speed is the makers' float32 CPU time over ours, for one scan
that is already preprocessed; benchmarks/preprocessing.py times that step. COLIPRI takes minutes a pass on one core, and
this makes four passes. `--blocks` keeps fewer of its 16 blocks, which all cost the same.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModel, AutoProcessor

from ctvlp.conversion import convert
from tests.ports import makers

TEXTS = ["No pleural effusion.", "A 2.5cm nodule in the LEFT lung.", "There is no pleural effusion. " * 60]


def timed(encode: Callable[[Tensor], Tensor], pixels: Tensor, repeats: int) -> tuple[Tensor, float]:
    """The unit vector, and the least CPU time that it took."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        vector = encode(pixels)
        seconds.append(time.process_time() - start)
    return F.normalize(vector.float()), min(seconds)


@torch.no_grad()
def compare(name: str, scans: list[Path], folder: Path, blocks: int, repeats: int) -> None:
    original = makers.colipri(folder, depth=blocks) if name == "colipri" else makers.merlin(folder)
    out = convert(name, folder / "converted", weights=original.weights, tokenizer=original.tokenizer)["out"]
    processor = AutoProcessor.from_pretrained(out)
    inputs = processor(scans[0], TEXTS, return_tensors="pt")
    (theirs, first), (other, second) = (timed(original.encode_image, original.preprocess(s), repeats) for s in scans)
    their_seconds, their_texts = min(first, second), original.encode_texts(TEXTS)
    print(f"{name}: the makers take {their_seconds:.1f} CPU seconds a scan")
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModel.from_pretrained(out, dtype=dtype)
        ours, seconds = timed(lambda x, m=model: m.get_image_features(x).pooler_output, inputs.pixel_values, repeats)
        texts = F.normalize(model.get_text_features(inputs.input_ids, inputs.attention_mask).pooler_output.float())
        print(
            f"  {dtype}: {their_seconds / seconds:.2f} times as fast; "
            f"scan off by {(ours - theirs).norm() / (theirs - other).norm():.3%} of the distance between the two "
            f"(cosine {(ours * theirs).sum():.6f}); text off by {(texts - their_texts).norm(dim=1).max():.1e} "
            f"(cosine {(texts * their_texts).sum(1).min():.6f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", nargs=2, type=Path)
    parser.add_argument("--model", choices=["colipri", "merlin"])
    parser.add_argument("--blocks", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{torch.get_num_threads()} threads; {torch.backends.cpu.get_cpu_capability()}")
    for name in [arguments.model] if arguments.model else ["merlin", "colipri"]:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments.scans, Path(folder), arguments.blocks, arguments.repeats)


if __name__ == "__main__":
    main()
