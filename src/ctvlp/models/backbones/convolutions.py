"""3D convolutions whose gradients are right in bf16 on a CPU.

On processors with AVX-512 BF16, the oneDNN kernel in torch 2.13 gives a padded convolution a wrong weight gradient
where the input has few slices. It can be finite, so nothing else would notice.
"""

import torch
from torch import Tensor, nn


class GuardedConv3d(nn.Conv3d):
    """With gradients on a CPU it computes bf16 in fp32, and rounds the result. Otherwise it is `nn.Conv3d`."""

    def _conv_forward(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        if not (features.is_cpu and dtype == torch.bfloat16 and torch.is_grad_enabled()):
            return super()._conv_forward(features, weight, bias)
        with torch.autocast("cpu", enabled=False):
            wide = super()._conv_forward(features.float(), weight.float(), None if bias is None else bias.float())
        return wide.to(dtype)


def guard_convolutions(network: nn.Module) -> None:
    """MONAI builds its own layers, so their class is changed in place. The weights keep their names."""
    for layer in network.modules():
        if type(layer) is nn.Conv3d and any(layer.padding):
            layer.__class__ = GuardedConv3d
