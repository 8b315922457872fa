"""`ctvlp doctor`: what is installed, which device is in use, and whether that device computes what the CPU does."""

import copy
import os
import platform
import shutil
import subprocess
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from ctvlp.inference.placement import choose_device
from ctvlp.models.methods.baselines import CTCLIPConfig, CTCLIPModel

PACKAGES = ("ctvlp", "torch", "transformers", "accelerate", "monai")
LEAST_COSINE = {"float32": 0.95, "bfloat16": 0.8}
"""Between a device's gradient and the CPU's. In float32, cuDNN rounds a convolution's operands to 10 bits."""


def diagnose() -> dict[str, Any]:
    """The `versions`, `driver` and `device`; `why_no_gpu`; and a tiny model's `checks` against the CPU in float32."""
    device, driver = choose_device(), nvidia_driver()
    has_bf16 = device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        "driver": driver,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "why_no_gpu": why_no_gpu(driver) if device.type == "cpu" else None,
        "checks": compare_with_cpu(device, ["float32", "bfloat16"] if has_bf16 else ["float32"]),
    }


def nvidia_driver() -> str | None:
    """The first card's name and the driver's version, if `nvidia-smi` finds a card."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return answer.stdout.partition("\n")[0] if answer.returncode == 0 else None


def why_no_gpu(driver: str | None) -> str:
    if torch.accelerator.is_available():
        return "`ACCELERATE_USE_CPU` is set. Unset it."
    if driver is None:
        return "`nvidia-smi` finds no GPU. Install NVIDIA's driver, or start the container with --gpus all."
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Get a CUDA build: https://pytorch.org/get-started"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        return f"`CUDA_VISIBLE_DEVICES` is {visible!r}, which hides every GPU. Unset it."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"torch, built for CUDA {torch.version.cuda}, cannot start it: {error}"
    return "torch finds no CUDA device. Check `CUDA_VISIBLE_DEVICES`."


def compare_with_cpu(device: torch.device, precisions: list[str]) -> dict[str, dict[str, Any]]:
    """For each precision, how one training step of a tiny CLIP on `device` agrees with the CPU's in float32."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        text = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
        text |= {"num_attention_heads": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        vision = {"depth": 18, "width": 0.125, "max_pool": False}
        model = CTCLIPModel(CTCLIPConfig(vision_config=vision, text_config=text, projection_dim=16)).train()
        levels = torch.linspace(0.2, 1, 4).view(-1, 1, 1, 1, 1)
        batch = {"pixel_values": levels * torch.rand(4, 1, 32, 32, 32), "input_ids": torch.randint(32, (4, 8))}
    expected, checks = _gradient(model, batch, torch.device("cpu"), "float32"), {}
    for precision in precisions:
        gradient = _gradient(model, batch, device, precision)
        cosine = torch.cosine_similarity(gradient, expected, dim=0).nan_to_num().item()
        checks[precision] = {"gradient_cosine": round(cosine, 5), "passed": cosine > LEAST_COSINE[precision]}
    return checks


def _gradient(model: CTCLIPModel, batch: dict[str, Tensor], device: torch.device, precision: str) -> Tensor:
    model = copy.deepcopy(model).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}, return_loss=True).loss
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]).cpu().double()
