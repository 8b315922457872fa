"""What the heads share: the image side of any method's model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import ModelOutput

from ctvlp.core.files import StrPath
from ctvlp.data.dataset.collator import stable_id
from ctvlp.errors import ModelError
from ctvlp.models.base.configuration_base import ScanConfig, require_fields
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.loading import load_model, load_processor
from ctvlp.models.pretrained import zero3_disabled
from ctvlp.models.registry import METHODS


@dataclass
class HeadOutput(ModelOutput):
    """What a classifier or a segmenter returns.

    Args:
        loss: The sum of the terms in `losses`, if there were labels.
        logits: (batch, labels) for a classifier; (batch, classes, depth, height, width) for a segmenter.
        losses: Each weighted term, by name.
        statistics: Counts worth logging.
        hidden_states, attentions: The vision tower's, on request, as from `get_image_features`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    losses: dict[str, Tensor] | None = None
    statistics: dict[str, Tensor] | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class HeadConfig(ScanConfig):
    """A head on a method's image side.

    Args:
        encoder_config: the config of the method's model, or a dict of it with its `model_type`.
        freeze_vision: hold the image side fixed, normalisation statistics included.
        from_scratch: take only the architecture from the pretrained model, as a control.

    Example:
        >>> class AgeConfig(HeadConfig):
        ...     model_type = "ct_age"
        ...     recipe: ClassVar = "age"
        ...     pipeline: ClassVar = "ct-age"
    """

    sub_configs: ClassVar = {"encoder_config": AutoConfig}
    keys_to_ignore_at_inference: ClassVar = ["losses", "statistics"]

    encoder_config: Any = None
    freeze_vision: bool = False
    from_scratch: bool = False

    def build_sub_configs(self) -> None:
        if not isinstance(self.encoder_config, PreTrainedConfig):
            settings = {"model_type": "t3d", **(self.encoder_config or {})}
            if (method := settings.pop("model_type")) not in METHODS:
                raise ModelError(f"is built on the method {method!r}, which is unknown", "Install its package.")
            self.encoder_config = METHODS[method].config(**settings)


class HeadModel(ScanModel):
    """`encoder` is the method's model without the text tower and the layers of the pretraining loss.

    The encoder has `vision_model` and `encode_image`; and with `pools_image`, the method's `project_image`.

    Args:
        config: A `HeadConfig`. The image side starts at random; `on_encoder` copies a pretrained model's.

    Example:
        >>> model = AgeModel.on_encoder(AutoModel.from_pretrained("runs/t3d"))
        >>> model.encoder.encode_image(pixel_values).pooled  # (batch, channels)
    """

    config_class = HeadConfig
    required_parts: ClassVar[tuple[str, ...]] = ("encoder",)
    pools_image: ClassVar[bool] = False

    def __init__(self, config: HeadConfig) -> None:
        super().__init__(config)
        self.encoder = _image_side(config.encoder_config, self.pools_image)

    @classmethod
    @zero3_disabled()
    def on_encoder(cls, pretrained: ContrastiveModel, **settings: Any) -> Any:
        """A new head whose image side is a copy of `pretrained`'s. `settings` are config fields."""
        model = cls(cls._config_on(pretrained, **settings))
        model._copy_encoder(pretrained)
        return model

    @classmethod
    def _config_on(cls, pretrained: ContrastiveModel, **settings: Any) -> Any:
        require_fields(cls.config_class, settings)
        pretrained.update_config()
        encoder_config = copy.deepcopy(pretrained.config)
        encoder_config.update({"freeze_vision": False, "freeze_text": False, "freeze_word_embeddings": False})
        encoder_config.update({"thresholds": {}, "threshold_prompts": []})
        return cls.config_class(encoder_config=encoder_config, **settings)

    def _copy_encoder(self, pretrained: ContrastiveModel) -> None:
        if not self.config.from_scratch:
            weights = pretrained.state_dict()  # LoRA adds weights, and moves a wrapped layer's to its `base_layer`
            names = [name for name in self.encoder.state_dict() if ".lora_" not in name]
            copied = {name: weights[name.replace(".base_layer.", ".")] for name in names}
            self.encoder.load_state_dict(copied, strict=False)

    def update_training_stats(self, batch: Mapping[str, Any]) -> None:
        if self.training:
            super().update_training_stats(batch)

    def _on_unload(self) -> None:
        """peft also merges a head's built-in LoRA, and the config must say so."""
        super()._on_unload()
        if not any(".lora_" in name for name, _ in self.named_parameters()):
            merged = {"lora_rank": 0, "adapter_only": False}
            self.config.update({name: value for name, value in merged.items() if hasattr(self.config, name)})

    def _frozen_towers(self) -> list[nn.Module]:
        return [self.encoder] if self.config.freeze_vision else []


def layout_id(labels: Sequence[str], exclusive: bool | None = False) -> int:
    """Each batch carries this, so that a processor with other labels than the model's cannot silently train it."""
    return stable_id(repr([list(labels), bool(exclusive)]))


def pretrained_model(source: StrPath | ContrastiveModel) -> ContrastiveModel:
    """The method's model that a head is built on, loaded if `source` is a folder or a repo id."""
    model: Any = source if isinstance(source, nn.Module) else load_model(source, dtype=torch.float32)
    if hasattr(model, "peft_config"):
        remedy = "Give model.merge_and_unload(), or the adapter's folder."
        raise ModelError("a head cannot be built on an unmerged adapter", remedy)
    if not isinstance(model, ContrastiveModel):
        remedy = "Give a method's model, such as the --out folder of `ctvlp train t3d`."
        raise ModelError(f"a head cannot be built on a {model.config.model_type} model", remedy)
    return model


def pretrained_processor(source: StrPath | ScanProcessor) -> Any:
    """The processor of the model that a head is built on, loaded if `source` is a folder or a repo id."""
    return source if isinstance(source, ScanProcessor) else load_processor(source)


def _image_side(config: PreTrainedConfig, pools_image: bool) -> ContrastiveModel:
    model = METHODS[config.model_type].model(config)
    kept = model.image_parts if pools_image else ("vision_model",)
    members = [*model.named_children(), *model.named_parameters(recurse=False), *model.named_buffers(recurse=False)]
    for name, _ in members:
        if name not in kept:
            setattr(model, name, None)
    return model
