"""COLIPRI (arXiv 2510.15042), Microsoft's model of chest CT. `ctvlp convert colipri` gives it its released weights."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from ctvlp.models.backbones import VisionFeatures
from ctvlp.models.backbones.layers import BatchNorm1d
from ctvlp.models.backbones.text import pool, read_chunks
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.processing_contrastive import TruncatingProcessor, TruncatingSettings
from ctvlp.models.contrastive.towers import MAX_LOGIT_SCALE, TextFeatures, mask_for
from ctvlp.models.methods.baselines import CTCLIPModel


class ColipriConfig(ContrastiveConfig):
    """COLIPRI: a Primus tower and a BERT, each pooled by attention. `text_pooling` has no effect.

    Args:
        num_pooling_heads: The heads of both attention pools. They must divide `projection_dim` and the text's width.

    Example:
        >>> config = ColipriConfig(vision_config={"num_hidden_layers": 4})
    """

    model_type = "colipri"
    default_backbone: ClassVar[str] = "ct_primus"
    released_regions: ClassVar[tuple[str, ...]] = ("chest",)

    num_pooling_heads: int = 12

    def check(self) -> None:
        super().check()
        heads, widths = self.num_pooling_heads, (self.projection_dim, self.text_config.hidden_size)
        fits = heads > 0 and not any(width % heads for width in widths)
        self.require("num_pooling_heads", fits, f"a divisor of both {widths[0]} and {widths[1]}")


@dataclass
class ColipriSettings(TruncatingSettings):
    prompts: list[str] = field(default_factory=lambda: ["{} present", "No {} present"])


class ColipriProcessor(TruncatingProcessor):
    """COLIPRI's inputs. Its zero-shot prompts are worded as on its makers' card.

    Example:
        >>> processor = AutoProcessor.from_pretrained("colipri")
        >>> processor("scan.nii.gz", return_tensors="pt")["pixel_values"].shape
        torch.Size([1, 1, 192, 192, 192])
    """

    settings_class = ColipriSettings


class AttentionPool(nn.Module):
    """Multi-head attention whose one query is the tokens' mean. The model's projection serves as its output layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """(batch, width), from (batch, tokens, width) and a boolean (batch, tokens) that is false on padding."""
        mean = tokens.mean(1) if mask is None else pool(tokens, mask, "mean")
        parts = self.query(mean[:, None]), self.key(tokens), self.value(tokens)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        visible = None if mask is None else mask[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, visible).flatten(1)


def attention_pooled_text(model: Any, input_ids: Tensor, attention_mask: Tensor | None) -> TextFeatures:
    """The model's `text_pool` reads all of a text's tokens at once, however many chunks they came in."""
    tokens, mask = read_chunks(model.text_model, input_ids, mask_for(input_ids, attention_mask))
    tokens, mask = tokens.flatten(1, 2), mask.flatten(1, 2).bool()
    return TextFeatures(tokens, mask, model.text_projection(model.text_pool(tokens, mask)))


class ColipriModel(CTCLIPModel):
    """COLIPRI's two encoders. Further training uses CLIP's loss, as the term `global`.

    Example:
        >>> model = AutoModel.from_pretrained("colipri")  # the folder that `ctvlp convert colipri` wrote
        >>> processor = AutoProcessor.from_pretrained("colipri")
        >>> prompts = ["No lung nodules present", "Lung nodules present"]
        >>> model(**processor("scan.nii.gz", prompts, return_tensors="pt")).logits_per_image.softmax(-1)
    """

    config_class = ColipriConfig
    image_parts = (*CTCLIPModel.image_parts, "patch_projection", "vision_pool")

    def build_heads(self) -> None:
        config = self.config
        width, text_width = config.projection_dim, config.text_config.hidden_size
        self.patch_projection = nn.Linear(self.vision_model.channels, width)
        self.vision_pool = AttentionPool(width, config.num_pooling_heads)
        self.feature_norm = BatchNorm1d(width) if config.standardize_features else None
        self.visual_projection = nn.Linear(width, width)
        self.text_pool = AttentionPool(text_width, config.num_pooling_heads)
        self.text_projection = nn.Linear(text_width, width)

    def pool_image(self, features: VisionFeatures) -> Tensor:
        return self.vision_pool(self.patch_projection(features.tokens))

    def get_patch_features(self, pixel_values: Tensor) -> Tensor:
        """A vector for each patch, in the space that it shares with text: the pool's layers, without its attention.

        Args:
            pixel_values: The processor's (batch, 1, depth, height, width).

        Returns:
            (batch, projection_dim, depth / 8, height / 8, width / 8), along the same axes, and not normalised.

        Example:
            >>> patches = model.get_patch_features(inputs["pixel_values"])
            >>> likeness = torch.einsum("bcdhw,tc->btdhw", F.normalize(patches, dim=1), text_embeds)
        """
        cells = self.encode_image(pixel_values).feature_map.movedim(1, -1)
        values = self.vision_pool.value(self.patch_projection(cells))
        if self.feature_norm:
            values = self.feature_norm(values.flatten(0, -2)).view_as(values)
        return self.visual_projection(values).movedim(-1, 1)

    def encode_text(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> TextFeatures:
        return attention_pooled_text(self, input_ids, attention_mask)

    @property
    def scale(self) -> Tensor:
        """CLIP's cap gives way to the temperature that the weights came with."""
        return self.logit_scale.float().exp().clamp(max=max(MAX_LOGIT_SCALE, 1 / self.config.temperature))
