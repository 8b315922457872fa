"""ORGANIC-3D (arXiv 2611.23529), a model of chest and abdominal CT. `ctvlp convert organic3d` gives it its weights."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import yaml
from torch import Tensor, nn
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ctvlp.data.manifest.columns import READING_COLUMNS
from ctvlp.errors import ModelError
from ctvlp.models.backbones import VisionFeatures
from ctvlp.models.contrastive.layers import unit
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel, ContrastiveOutput
from ctvlp.models.contrastive.processing_contrastive import TruncatingProcessor, TruncatingSettings, paired_with_masks
from ctvlp.models.contrastive.towers import TextFeatures
from ctvlp.models.methods.colipri import AttentionPool, ColipriConfig, attention_pooled_text

_TABLES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
ORGANS = {organ: re.compile("|".join(keywords)) for organ, keywords in _TABLES["organs"].items()}
FINDINGS: dict[str, list[str]] = _TABLES["findings"]
OCTAVES = 16


class Organic3DConfig(ColipriConfig):
    """ORGANIC-3D: COLIPRI's towers, and learned queries that read the vision tower's tokens.

    Args:
        queries_per_organ, global_queries: How many queries each of the 16 organs has, and how many belong to none.
        num_query_layers, num_query_heads: The blocks of cross-attention, and the heads of each.
        query_positions: Add to each query's vector the place that it attends to.
        route_by_organ: A sentence reads only the queries of the organs that it names, or else the global ones.

    Example:
        >>> config = Organic3DConfig(vision_config={"num_hidden_layers": 4})
    """

    model_type = "organic3d"
    released_regions: ClassVar[tuple[str, ...]] = ("chest", "abdomen")
    released_findings: ClassVar[Mapping[str, Sequence[str]]] = FINDINGS
    tells_sides: ClassVar[bool] = True
    has_shared_space: ClassVar[bool] = False

    queries_per_organ: int = 8
    global_queries: int = 16
    num_query_layers: int = 2
    num_query_heads: int = 12
    query_positions: bool = False
    route_by_organ: bool = True

    def check(self) -> None:
        super().check()
        for name in ("queries_per_organ", "global_queries", "num_query_layers", "num_query_heads"):
            self.require(name, getattr(self, name) > 0, "above 0")
        width = self.text_config.hidden_size
        self.require("projection_dim", self.projection_dim == width, f"the text encoder's width, {width}")
        self.require("num_query_heads", width % self.num_query_heads == 0, f"a divisor of {width}")
        self.require("standardize_features", not self.standardize_features, "false")

    def taught_findings(self, findings: Sequence[str]) -> list[str]:
        """Its makers trained it on these findings' labels."""
        return [name for name in findings if any(name in names for names in FINDINGS.values())]


def named_organs(sentence: str) -> list[bool]:
    """For each of `ORGANS`, whether the sentence names it."""
    text = sentence.lower()
    sides = set(re.findall(r"\b(left|right)\b", text))
    other_side = tuple({"left", "right"} - sides) if sides else ()
    return [bool(keywords.search(text)) and not organ.startswith(other_side) for organ, keywords in ORGANS.items()]


@dataclass
class Organic3DSettings(TruncatingSettings):
    findings: list[str] = field(default_factory=lambda: list(dict.fromkeys(FINDINGS["chest"] + FINDINGS["abdomen"])))
    prompts: list[str] = field(default_factory=lambda: ["There is {}.", "No {}."])


class Organic3DProcessor(TruncatingProcessor):
    """ORGANIC-3D's inputs. Its findings and prompts are worded as its makers word them.

    Example:
        >>> processor = AutoProcessor.from_pretrained("organic3d")
        >>> processor(text=["There is a cyst in the left kidney."], return_tensors="pt")["named_organs"].shape
        torch.Size([1, 16])
    """

    settings_class = Organic3DSettings

    def __call__(  # type: ignore[override]
        self, images: Any = None, text: Any = None, return_tensors: Any = None, *, masks: Any = None, **options: Any
    ) -> BatchFeature:
        """As `ContrastiveProcessor`, with the organs that each text names.

        Args:
            masks: One label map or TotalSegmentator folder for each scan, to centre its grid. By default the centre
                is estimated.

        Returns:
            With `text`, also `named_organs`: booleans (texts, 16).

        Example:
            >>> processor(images="scan.nii.gz", masks="organs.nii.gz", return_tensors="pt")
        """
        if masks is not None:
            scans, masks = paired_with_masks(images, masks)
            reading = {name: options.pop(name) for name in READING_COLUMNS if name in options}
            resample = self.feature_extractor.resample
            images = [resample(scan, organ_mask=mask, **reading) for scan, mask in zip(scans, masks, strict=True)]
        inputs = super().__call__(images, text, **options)
        if text is not None:
            inputs["named_organs"] = np.array(
                [named_organs(one) for one in ([text] if isinstance(text, str) else text)]
            )
        return inputs.convert_to_tensors(return_tensors)

    @property
    def model_input_names(self) -> list[str]:
        return [*super().model_input_names, "named_organs"]


def fourier_features(places: Tensor) -> Tensor:
    """(..., 96) from (..., 3): for each axis, the sines and then the cosines of π 2^k times the place."""
    angles = places[..., None] * (2.0 ** torch.arange(OCTAVES, device=places.device) * torch.pi)
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)


def token_places(grid: Sequence[int], device: torch.device) -> Tensor:
    """(tokens, 3): each token's centre towards the right, the front and the head, from −1 to 1.

    The highest octave magnifies a float32's last digit, so this is rounded as in training: in this order, on a CPU.
    """
    depth, height, width = ((torch.arange(side) + 0.5) / side * 2 - 1 for side in grid)
    return torch.cartesian_prod(depth, height.flip(0), width.flip(0)).flip(1).to(device)


class QueryBlock(nn.Module):
    def __init__(self, width: int, channels: int, heads: int) -> None:
        super().__init__()
        self.query_norm = nn.LayerNorm(width)
        self.token_norm = nn.LayerNorm(channels)
        self.attn = nn.MultiheadAttention(width, heads, kdim=channels, vdim=channels, batch_first=True)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, queries: Tensor, tokens: Tensor, need_weights: bool) -> tuple[Tensor, Tensor]:
        tokens = self.token_norm(tokens)
        read, weights = self.attn(self.query_norm(queries), tokens, tokens, need_weights=need_weights)
        queries = queries + read
        return queries + self.mlp(queries), weights


class OrganQueries(nn.Module):
    """From a feature map to (batch, queries, width): each organ's queries in turn, and then the global ones."""

    def __init__(self, config: Organic3DConfig, channels: int) -> None:
        super().__init__()
        width, count = config.projection_dim, len(ORGANS) * config.queries_per_organ + config.global_queries
        self.queries = nn.Parameter(torch.randn(count, width))
        self.token_position = nn.Linear(6 * OCTAVES, channels)
        blocks = (QueryBlock(width, channels, config.num_query_heads) for _ in range(config.num_query_layers))
        self.blocks = nn.ModuleList(blocks)
        self.query_position = nn.Linear(6 * OCTAVES, width) if config.query_positions else None

    def forward(self, feature_map: Tensor) -> Tensor:
        places, dtype = token_places(feature_map.shape[2:], feature_map.device), self.queries.dtype
        tokens = feature_map.flatten(2).transpose(1, 2) + self.token_position(fourier_features(places).to(dtype))
        queries = self.queries.expand(tokens.shape[0], -1, -1)  # `len` would fix an exported batch size
        for block in self.blocks:
            queries, weights = block(queries, tokens, self.query_position is not None)
        if self.query_position is None:
            return queries
        return queries + self.query_position(fourier_features(weights.float() @ places).to(dtype))


class Organic3DModel(ContrastiveModel):
    """A scan is 144 vectors. A sentence pools those of the organs that it names, and is compared with the result.

    So `image_embeds` is (scans, 144, projection_dim), and `text_embeds` is (texts, projection_dim + 16): the sentence's
    vector, then `named_organs`. Neither is normalised, and only `similarity` compares them. A head reads the mean of a
    scan's vectors. The model itself cannot be trained further.

    Example:
        >>> model = AutoModel.from_pretrained("organic3d")  # the folder that `ctvlp convert organic3d` wrote
        >>> processor = AutoProcessor.from_pretrained("organic3d")
        >>> prompts = ["There is emphysema.", "No emphysema."]
        >>> model(**processor("scan.nii.gz", prompts, return_tensors="pt")).logits_per_image.softmax(-1)
    """

    config_class = Organic3DConfig
    image_parts = (*ContrastiveModel.image_parts, "organ_queries")

    def build_heads(self) -> None:
        config, width = self.config, self.config.projection_dim
        self.organ_queries = OrganQueries(config, self.vision_model.channels)
        self.text_pool = AttentionPool(width, config.num_pooling_heads)
        self.text_projection = nn.Linear(width, width)
        self.sentence_query = nn.Linear(width, width, bias=False)
        self.organ_key = nn.Linear(width, width, bias=False)
        self.visual_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))  # type: ignore[assignment]
        self.sentence_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def similarity(self, image_embeds: Tensor, text_embeds: Tensor) -> Tensor:
        config = self.config
        vectors, texts = (embeds.to(self.dtype).to(self.device) for embeds in (image_embeds, text_embeds))
        sentences, named = texts[:, : -len(ORGANS)], texts[:, -len(ORGANS) :] > 0
        logits = self.sentence_query(sentences) @ self.organ_key(vectors).mT / config.projection_dim**0.5
        if config.route_by_organ:
            names_none = ~named.any(1, keepdim=True).expand(-1, config.global_queries)
            readable = torch.cat([named.repeat_interleave(config.queries_per_organ, 1), names_none], 1)
            logits = logits.masked_fill(~readable, -torch.inf)
        pooled = logits.softmax(-1) @ vectors
        cosines = (unit(self.visual_projection(pooled)) * unit(self.sentence_projection(sentences))).sum(-1)
        return cosines.to(image_embeds.device).to(image_embeds.dtype)

    def pool_image(self, features: VisionFeatures) -> Tensor:
        return self.organ_queries(features.feature_map).mean(1)

    def encode_text(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> TextFeatures:
        return attention_pooled_text(self, input_ids, attention_mask)

    @can_return_tuple
    def get_image_features(self, pixel_values: Tensor, **options: Any) -> BaseModelOutputWithPooling:
        """As in `ContrastiveModel`, but `pooler_output` is (batch, queries, projection_dim)."""
        features, layers = self.trace_volumes(pixel_values, self._output_flags(options))
        return BaseModelOutputWithPooling(features.tokens, self.organ_queries(features.feature_map), **layers)

    @can_return_tuple
    def get_text_features(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        named_organs: Tensor | None = None,
        **options: Any,
    ) -> BaseModelOutputWithPooling:
        """As in `ContrastiveModel`, but `pooler_output` ends in the processor's `named_organs`, (texts, 16)."""
        if named_organs is None:
            raise ModelError("the model needs named_organs", "Make its inputs with the processor, not the tokenizer.")
        output = super().get_text_features(input_ids, attention_mask, return_dict=True, **options)
        output.pooler_output = torch.cat([output.pooler_output, named_organs.to(output.pooler_output)], 1)
        return output

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_loss: bool = False,
        named_organs: Tensor | None = None,
        **kwargs: Any,
    ) -> ContrastiveOutput:
        """As in `ContrastiveModel`, with the processor's `named_organs`, and without a loss."""
        if return_loss:
            self.config.require_shared_space("be trained further")
        if input_ids is None or pixel_values is None:
            return super().forward(input_ids, pixel_values)  # which refuses them
        texts = self.get_text_features(input_ids, attention_mask, named_organs, return_dict=True, **kwargs)
        scans = self.get_image_features(pixel_values, return_dict=True, **kwargs)
        towers = {"vision_model_output": scans, "text_model_output": texts} if self._output_flags(kwargs) else {}
        return self._output(scans.pooler_output.float(), texts.pooler_output.float(), **towers)
