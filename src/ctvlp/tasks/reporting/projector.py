"""From a scan's features to vectors that a language model reads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctvlp.models.contrastive.batches import adaptive_pool
from ctvlp.models.contrastive.layers import two_layers
from ctvlp.tasks.reporting.configuration_reporter import CTReporterConfig


class Projector(nn.Module):
    def __init__(self, config: CTReporterConfig, channels: int, width: int) -> None:
        super().__init__()
        embedding_size = config.encoder_config.projection_dim
        depth, height, across = config.token_grid
        self.grid = depth, height, across
        self.cells = two_layers(channels, width, width)
        self.whole = two_layers(embedding_size, width, width) if config.embedding_token else None
        self.offset = nn.Linear(embedding_size, width, bias=False) if config.embedding_offset else None

    def forward(self, feature_map: Tensor, embedding: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The scan's tokens (batch, tokens, width), and what is added to each word (batch, 1, width), if anything."""
        cells = adaptive_pool(feature_map.float(), self.grid, torch.mean).flatten(2).transpose(1, 2)
        tokens = self.cells(F.layer_norm(cells, cells.shape[-1:]).to(feature_map.dtype))
        if self.whole is None or embedding is None:
            return tokens, None
        embedding = embedding[:, None]
        tokens = torch.cat([tokens, self.whole(F.layer_norm(embedding, embedding.shape[-1:]))], dim=1)
        return tokens, None if self.offset is None else self.offset(F.normalize(embedding, dim=-1))
