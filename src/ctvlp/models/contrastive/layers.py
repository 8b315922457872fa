"""Small layers that several methods use."""

import math

from torch import Tensor, nn
from torch.nn import functional as F

HEAD_SIZE = 64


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
