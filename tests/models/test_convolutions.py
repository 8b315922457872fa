from copy import deepcopy

import pytest
import torch
from torch import nn

from tests import tiny
from tests.heads import tiny_classifier, tiny_segmenter

MODELS = {
    **{f"{name} segmenter": lambda name=name: tiny_segmenter.model(backbone=name) for name in tiny.BACKBONES},
    "classifier with adapters": lambda: tiny_classifier.model(lora_rank=2),
}


def weight_gradient(layer, features, autocast=False):
    layer = deepcopy(layer).to(features.dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = layer(features)
    assert output.dtype == (torch.bfloat16 if autocast else features.dtype)
    (output.float() - 1).square().sum().backward()
    return layer.weight.grad.float()


@pytest.mark.parametrize("name", MODELS)
def test_bf16_gradients_follow_fp32_on_few_slices(name):
    """With plain `nn.Conv3d` this fails on processors that have AVX-512 BF16."""
    layers = [layer for layer in MODELS[name]().modules() if isinstance(layer, nn.Conv3d | nn.ConvTranspose3d)]
    assert layers
    for layer in layers:
        for size in ((1, 2, 2), (2, 2, 2), (2, 4, 4)):
            features = torch.randn(2, layer.in_channels, *(n * s for n, s in zip(size, layer.stride, strict=True)))
            expected = weight_gradient(layer, features)
            for found in (weight_gradient(layer, features, autocast=True), weight_gradient(layer, features.bfloat16())):
                assert (found - expected).norm() < 0.05 * expected.norm(), (layer, size)
