"""Time and peak memory of the `paper` presets, with random weights and BERT-base in place of the text encoder.

    python benchmarks/paper_size.py step t3d clip --batch 2      steps on phantoms, as a ratio to the last recipe
    python benchmarks/paper_size.py score t3d --scan SCAN        the zero-shot pipeline on one scan

It uses a GPU, in bf16, if there is one. Memory is then the GPU's; otherwise it is the peak of the whole process.
"""

import argparse
import resource
import tempfile
import time

import numpy as np
import torch
from transformers import pipeline

import ctvlp
from ctvlp.demo.cohort import write_cohort
from ctvlp.models.methods.scale_vlp.processing_scale_vlp import COLUMN
from ctvlp.training import load_recipe
from ctvlp.training.assembly import build_processor

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
REPORT_TOKENS = 384
KNOWLEDGE_SIZE = 3584


def build(name: str, micro_batch: int | None) -> tuple[ctvlp.ContrastiveModel, ctvlp.ContrastiveProcessor]:
    recipe = load_recipe(name)
    config = recipe.classes.config(
        **recipe.model | {"allow_random_frozen_tower": True, "micro_batch_size": micro_batch}
    )
    return recipe.classes.model(config).to(DEVICE), build_processor(recipe, [], needs_text=False)


def peak_gigabytes() -> float:
    return (
        torch.cuda.max_memory_allocated() if ON_GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    ) / 1e9


def pairs_per_second(name: str, size: int, micro_batch: int | None) -> float:
    model, processor = build(name, micro_batch)
    with tempfile.TemporaryDirectory() as folder:
        rows = ctvlp.load_studies(write_cohort(folder, 10))["train"].to_list()
        rows = [
            row | {COLUMN: np.random.default_rng(i).normal(size=KNOWLEDGE_SIZE)} for i, row in enumerate(rows[:size])
        ]
        batch = ctvlp.StudyCollator(processor, folder)(rows)
    index = torch.arange(size) % len(rows)
    batch = {key: value.to(DEVICE)[index] for key, value in batch.items() if torch.is_tensor(value)}
    batch["study_ids"] = batch["patient_ids"] = torch.arange(size, device=DEVICE)
    batch["input_ids"] = torch.randint(1000, (size, REPORT_TOKENS), device=DEVICE)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    optimizer, times = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True), []
    for _ in range(6 if ON_GPU else 1):
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = model(**batch, return_loss=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():
            raise SystemExit(f"{name}: the loss is not finite")
        times.append(time.perf_counter() - start)
    return size / float(np.median(times[-4:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["step", "score"])
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--batch", type=int, help="By default, each recipe's batch for one device.")
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--scan")
    parser.add_argument("--only-on-gpu", action="store_true")
    args = parser.parse_args()
    if args.only_on_gpu and not ON_GPU:
        parser.exit(message="Skipped: there is no CUDA device.\n")
    print(torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads")
    reference = None
    for recipe_name in reversed(args.recipes):
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        if args.job == "score":
            built = build(recipe_name, None)
            began = time.perf_counter()
            pipeline("ct-zero-shot", built[0], processor=built[1])(args.scan)
            print(f"{recipe_name}: {time.perf_counter() - began:.1f} s, {peak_gigabytes():.2f} GB")
        else:
            batch_size = args.batch or load_recipe(recipe_name).model["micro_batch_size"]
            rate = pairs_per_second(recipe_name, batch_size, args.micro_batch)
            reference = reference or rate
            ratio = f"{rate / reference:.2f} times {args.recipes[-1]}"
            print(f"{recipe_name}, batch {batch_size}: {rate:.3g} pairs/s ({ratio}), {peak_gigabytes():.1f} GB")
