"""Where bf16 autocast is the default, for scoring and for training."""

import os

import torch


def prefers_bf16(device: torch.device) -> bool:
    """Whether the device computes in bf16 natively. `CTVLP_BF16`, if it is 0 or 1, overrides that."""
    if (forced := os.environ.get("CTVLP_BF16")) in ("0", "1"):
        return forced == "1"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
