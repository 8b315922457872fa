"""The vision and text towers, and their projections into one space."""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ctvlp.errors import ModelError, warn
from ctvlp.models.backbones import VisionFeatures, backbone_class
from ctvlp.models.backbones.checkpoints import Checkpoint
from ctvlp.models.backbones.layers import BatchNorm1d
from ctvlp.models.backbones.text import (
    build_text_encoder,
    load_text_config,
    load_text_encoder,
    pool,
    read_chunks,
    recording_layers,
)
from ctvlp.models.base.adapters import find_adapter
from ctvlp.models.base.configuration_base import require_fields
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.layers import unit
from ctvlp.models.initialization import marked, standard_init
from ctvlp.models.loading import load_model
from ctvlp.models.pretrained import zero3_disabled

MAX_LOGIT_SCALE = 100.0


class TextFeatures(NamedTuple):
    tokens: Tensor  # (texts, tokens, channels), a long text's chunks end to end
    mask: Tensor  # (texts, tokens), true on real tokens
    projected: Tensor  # (texts, projection_dim), not normalised


def as_scale(logit_scale: Tensor) -> Tensor:
    """What cosines are multiplied by: one over the temperature, capped as in CLIP."""
    return logit_scale.float().exp().clamp(max=MAX_LOGIT_SCALE)


def mask_for(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    return torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()


def _vision_checkpoint(source: str) -> Checkpoint:
    if not find_adapter(source):
        return Checkpoint.read(source)
    model = load_model(source)
    return Checkpoint(source, model.state_dict(), model.config.to_dict())


class TwoTowers(ScanModel):
    """The half of `ContrastiveModel` that embeds scans and texts."""

    config_class = ContrastiveConfig
    input_modalities = ("image", "text")
    required_parts = ("vision_model", "text_model")
    image_parts: ClassVar[tuple[str, ...]] = ("vision_model", "feature_norm", "visual_projection")
    """The layers that `get_image_features` runs. A method adds those of its `pool_image`."""

    def __init__(self, config: ContrastiveConfig) -> None:
        super().__init__(config)
        self.vision_model = backbone_class(config.vision_config.model_type)(config.vision_config)
        try:
            self.text_model = build_text_encoder(config.text_config)
        except ValueError as error:  # transformers' check of the sizes
            raise ModelError(str(error), "Correct it.", source="model.text_config") from error
        channels, size = self.vision_model.channels, config.projection_dim
        self.feature_norm = standard_init(BatchNorm1d(channels)) if config.standardize_features else None
        self.visual_projection = standard_init(nn.Linear(channels, size, bias=False))
        self.text_projection = standard_init(nn.Linear(config.text_config.hidden_size, size, bias=False))
        self.logit_scale = nn.Parameter(torch.zeros(()))
        standard_init(self, "logit_scale")
        self._stale_thresholds: dict[str, float] | None = None
        self.build_heads()
        self.post_init()
        self._freeze()

    def build_heads(self) -> None:
        """Create the method's layers: only those in use, as a parameter without a gradient breaks DDP.

        They keep the values that they are built with.
        """

    def pool_image(self, features: VisionFeatures) -> Tensor:
        """Make one vector of each scan, which is then projected into the shared space.

        Args:
            features: The tower's `feature_map` (batch, channels, depth, height, width), `tokens` and `pooled`.

        Returns:
            (batch, channels).
        """
        return features.pooled

    @property
    def scale(self) -> Tensor:
        return as_scale(self.logit_scale)

    @can_return_tuple
    def get_image_features(self, pixel_values: Tensor, **options: Any) -> BaseModelOutputWithPooling:
        """Embed scans, as in CLIP.

        Args:
            pixel_values: (batch, channels, depth, height, width), from the processor.
            options: `output_hidden_states`, `output_attentions` and `return_dict`, as in transformers.

        Returns:
            `pooler_output` (batch, projection_dim), projected but not normalised, and `last_hidden_state`
            (batch, positions, channels). Each of `hidden_states` is one stage's map in the same layout.

        Example:
            >>> model.get_image_features(**processor(images="scan.nii.gz", return_tensors="pt")).pooler_output
        """
        self.warn_if_only_phantoms()
        features, layers = self.trace_volumes(pixel_values, self._output_flags(options))
        return BaseModelOutputWithPooling(features.tokens, self.project_image(features), **layers)

    @can_return_tuple
    def get_text_features(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> BaseModelOutputWithPooling:
        """Embed texts, as in CLIP.

        Args:
            input_ids, attention_mask: (texts, tokens), or (texts, chunks, tokens) for long ones, from the processor.
            options: `output_hidden_states`, `output_attentions` and `return_dict`, as in transformers.

        Returns:
            `pooler_output` (texts, projection_dim), projected but not normalised, and `last_hidden_state`
            (texts, tokens, channels), a long text's chunks end to end. So are `hidden_states`. Each of `attentions`
            is (texts, heads, tokens, tokens), with an axis of chunks after the first if the ids have one.

        Example:
            >>> model.get_text_features(**processor(text=["No effusion."], return_tensors="pt")).pooler_output
        """
        return self._text_output(input_ids, mask_for(input_ids, attention_mask), self._output_flags(options))

    def _text_output(self, input_ids: Tensor, mask: Tensor, flags: Mapping[str, bool]) -> BaseModelOutputWithPooling:
        with recording_layers(self.text_model, mask, flags) as layers:
            text = self.encode_text(input_ids, mask)
        return BaseModelOutputWithPooling(text.tokens, text.projected, **layers)

    def encode_image(self, pixel_values: Tensor) -> VisionFeatures:
        return self.vision_model(pixel_values)

    def trace_volumes(
        self, pixel_values: Tensor, flags: Mapping[str, bool], needs_attention: bool = True
    ) -> tuple[VisionFeatures, dict[str, Any]]:
        """`encode_image`, and the `hidden_states` and `attentions` that `flags` ask for."""
        if not flags:
            return self.encode_image(pixel_values), {}
        tower = self.vision_model
        states = tower.forward_states(tower.normalised(pixel_values), "output_attentions" in flags)
        if needs_attention and "output_attentions" in flags and not states.attentions:
            warn(f"A {tower.config.model_type} tower gives no attentions, so output_attentions has no effect.")
        names = [flag.removeprefix("output_") for flag in flags]
        return states.features, {name: getattr(states, name) or None for name in names}

    def project_image(self, features: VisionFeatures) -> Tensor:
        self._mark_thresholds_stale()
        pooled = self.pool_image(features)
        if self.feature_norm:
            pooled = self.feature_norm(pooled)
        return self.visual_projection(pooled)

    def encode_text(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> TextFeatures:
        """Encode (texts, tokens), or (texts, chunks, tokens), whose chunks count by their number of tokens."""
        self._mark_thresholds_stale()
        tokens, mask = read_chunks(self.text_model, input_ids, mask_for(input_ids, attention_mask))
        lengths = mask.sum(-1)
        chunks = pool(tokens.flatten(0, 1), mask.flatten(0, 1), self.config.text_pooling).unflatten(0, lengths.shape)
        shares = (lengths / lengths.sum(1, keepdim=True).clamp(min=1)).to(chunks.dtype)
        projected = self.text_projection((chunks * shares[..., None]).sum(1))
        return TextFeatures(tokens.flatten(1, 2), mask.flatten(1, 2).bool(), projected)

    def embed_distinct(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Unit vectors (batch, n, projection_dim) for n texts per study, encoding each distinct text once."""
        texts = torch.stack([input_ids, attention_mask], dim=2).flatten(0, 1)
        distinct, index = torch.unique(texts, dim=0, return_inverse=True)
        embeds = unit(self.encode_text(distinct[:, 0], distinct[:, 1]).projected)
        return embeds.index_select(0, index).unflatten(0, input_ids.shape[:2])

    def _mark_thresholds_stale(self) -> None:
        """Any pass that can train a tower calls this, whatever its loss. Thresholds that are set later are kept."""
        if self.training and torch.is_grad_enabled():
            self._stale_thresholds = self.config.thresholds

    def update_config(self) -> None:
        super().update_config()
        if self.config.thresholds is self._stale_thresholds:
            self.config.thresholds, self.config.threshold_prompts = {}, []

    def _on_adapter(self) -> None:
        super()._on_adapter()
        self.config.thresholds, self.config.threshold_prompts = {}, []

    @classmethod
    @zero3_disabled()
    def from_towers(cls, text: str, vision: str | None = None, **settings: Any) -> Self:
        """A new model on a pretrained text encoder and, optionally, a 2D or 3D vision checkpoint.

        Args:
            text: The text encoder's repo id or folder.
            vision: A repo id, a folder or a .safetensors file. By default the tower starts at random.
            settings: Config fields. `vision_config` and `text_config` are dicts that override what the checkpoints
                say, for instance to keep fewer layers.

        Returns:
            The model, in training mode.

        Example:
            >>> model = T3DModel.from_towers("sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k")
        """
        require_fields(cls.config_class, settings)
        vision_settings = cls.config_class.vision_settings(settings.pop("vision_config", None))
        backbone = backbone_class(vision_settings["model_type"])
        require_fields(backbone.config_class, vision_settings)
        checkpoint = _vision_checkpoint(str(vision)) if vision else None
        if checkpoint:
            vision_settings = backbone.settings_from(checkpoint) | vision_settings
        text_config = load_text_config(str(text), **(settings.pop("text_config", None) or {}))
        model = cls(cls.config_class(vision_config=vision_settings, text_config=text_config, **settings))
        model.text_model.load_state_dict(load_text_encoder(str(text), copy.deepcopy(text_config)).state_dict())
        if checkpoint:
            model.vision_model.load_pretrained(checkpoint)
        return model

    def _frozen_towers(self) -> list[nn.Module]:
        towers = (self.vision_model, self.config.freeze_vision), (self.text_model, self.config.freeze_text)
        return [tower for tower, frozen in towers if frozen]

    def _freeze(self) -> None:
        super()._freeze()
        if self.config.freeze_word_embeddings:
            self.text_model.get_input_embeddings().requires_grad_(False)
        self.logit_scale.requires_grad_(self.config.learn_temperature)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith("logit_scale") and name in marked(module):
                init.constant_(parameter, -math.log(self.config.temperature))
