"""Small layers and functions that several methods use."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEAD_SIZE = 64


def unit(vectors: Tensor) -> Tensor:
    """Vectors scaled to length 1, in at least single precision."""
    return F.normalize(vectors.to(torch.promote_types(vectors.dtype, torch.float32)), dim=-1)


def adaptive_pool(volumes: Tensor, grid: Sequence[int], reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """torch's adaptive pooling of the last three axes, which Apple's MPS lacks. `reduce` is `torch.mean` or `amax`."""
    for axis, cells in zip((-3, -2, -1), grid, strict=True):
        length = volumes.shape[axis]
        spans = [(cell * length // cells, -(-(cell + 1) * length // cells)) for cell in range(cells)]
        volumes = torch.stack([reduce(volumes.narrow(axis, start, stop - start), axis) for start, stop in spans], axis)
    return volumes


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Attention(nn.Module):
    """Multi-head attention of (batch, queries, width) over (batch, keys, context_width)."""

    def __init__(self, width: int, context_width: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, max(width // HEAD_SIZE, 1))
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(context_width, 2 * width)
        self.output = nn.Linear(width, width)

    def forward(self, queries: Tensor, context: Tensor, visible: Tensor | None = None) -> Tensor:
        """`visible` is (batch, queries or 1, keys), and must leave every query at least one key."""
        parts = self.query(queries), *self.key_value(context).chunk(2, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mask = None if visible is None else visible[:, None]
        return self.output(F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    """A pre-norm transformer layer whose keys and values come from `context`."""

    def __init__(self, width: int, context_width: int) -> None:
        super().__init__()
        self.query_norm = nn.LayerNorm(width)
        self.context_norm = nn.LayerNorm(context_width)
        self.attention = Attention(width, context_width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = two_layers(width, 4 * width, width)

    def forward(self, tokens: Tensor, context: Tensor, visible: Tensor | None = None) -> Tensor:
        tokens = tokens + self.attention(self.query_norm(tokens), self.context_norm(context), visible)
        return tokens + self.mlp(self.mlp_norm(tokens))
