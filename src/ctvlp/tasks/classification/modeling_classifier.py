"""The classifier and its loss. A target below 0 is unknown, and adds neither to the loss's sum nor to its count."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.utils import can_return_tuple

from ctvlp.core.files import StrPath
from ctvlp.errors import InputWarning, ModelError
from ctvlp.inference.zero_shot import prompt_pairs
from ctvlp.models.base.modeling_base import USE_THE_COLLATOR
from ctvlp.models.contrastive.layers import unit
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.contrastive.processing_contrastive import ContrastiveProcessor
from ctvlp.models.head import HeadModel, HeadOutput, layout_id, pretrained_model, pretrained_processor
from ctvlp.models.initialization import standard_init
from ctvlp.models.losses.phrasings import fill
from ctvlp.tasks.classification.configuration_classifier import CTClassifierConfig
from ctvlp.tasks.classification.processing_classifier import labels_for


class CTClassifierModel(HeadModel):
    """A linear layer on a method's unit image vector. Its loss term is `classification`.

    Args:
        config: A `CTClassifierConfig`. `from_encoder` starts from trained weights.

    Example:
        >>> model = CTClassifierModel.from_pretrained("runs/classifier")
        >>> model(**processor("scan.nii.gz", return_tensors="pt")).logits
    """

    config_class = CTClassifierConfig
    required_parts = ("encoder", "classifier")
    pools_image = True

    def __init__(self, config: CTClassifierConfig) -> None:
        super().__init__(config)
        config.require("labels", bool(config.labels), "one or more findings, or two or more classes")
        self.classifier = standard_init(nn.Linear(config.encoder_config.projection_dim, len(config.labels)))
        self._stale: dict[str, Any] = {}
        self.post_init()
        if config.lora_rank:  # on every convolution and linear layer of the tower
            from peft import LoraConfig, inject_adapter_in_model  # takes seconds to import

            tower = self.encoder.vision_model
            layers = [name for name, layer in tower.named_modules() if isinstance(layer, nn.Conv3d | nn.Linear)]
            lora = LoraConfig(r=self.config.lora_rank, lora_alpha=self.config.lora_alpha, target_modules=layers)
            inject_adapter_in_model(lora, tower)
        self._freeze()

    @classmethod
    def from_encoder(
        cls,
        source: StrPath | ContrastiveModel,
        labels: Sequence[str] | None = None,
        *,
        processor: ContrastiveProcessor | None = None,
        prompts: Sequence[str] | None = None,
        **settings: Any,
    ) -> Self:
        """A classifier that starts out with a pretrained model's zero-shot scores, if they are cosines of two vectors.

        Args:
            source: Any method's model, or its folder or repo id.
            labels: Findings or classes in words. By default, the pretrained model's findings.
            processor: The pretrained model's, if that was never saved.
            prompts: The "present" and the "absent" sentence. By default, the saved prompts.
            settings: Fields of `CTClassifierConfig`.

        Returns:
            The model, in training mode.

        Example:
            >>> probe = CTClassifierModel.from_encoder("runs/t3d", ["Emphysema", "Lung nodule"], freeze_vision=True)
        """
        pretrained = pretrained_model(source)
        if processor is None and not pretrained.name_or_path:
            raise ModelError("a model that was never saved has no processor to load", "Pass processor=... as well.")
        processor = pretrained_processor(processor or pretrained.name_or_path)
        names = labels_for(processor, labels)
        settings.setdefault("scale", pretrained.scale.item())
        model = cls.on_encoder(pretrained, labels=names, **settings)
        if not model.config.from_scratch and pretrained.config.has_shared_space:
            pairs, embeds = prompt_pairs(processor.settings.prompts if prompts is None else prompts), {}
            with pretrained.evaluating():
                for template in dict.fromkeys(template for pair in pairs for template in pair):
                    text = processor(text=[fill(template, name) for name in names], return_tensors="pt")
                    features = pretrained.get_text_features(**text.to(pretrained.device), return_dict=True)
                    embeds[template] = unit(features.pooler_output)
                directions = [embeds[present] - embeds[absent] for present, absent in pairs]
                model.classifier.weight.copy_(torch.stack(directions).mean(0))
        return model

    def embed(self, pixel_values: Tensor) -> Tensor:
        """What the linear layer reads: unit vectors (batch, projection_dim)."""
        return unit(self.encoder.project_image(self.encoder.encode_image(pixel_values)))

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        image_embeds: Tensor | None = None,
        **inputs: Any,
    ) -> HeadOutput:
        """Score scans.

        Args:
            pixel_values: (batch, channels, depth, height, width).
            labels: (batch, findings) of 1 and 0, or (batch,) of class indices. Below 0 is unknown.
            image_embeds: For a probe, in place of the scans: what `embed` gave earlier. They have no hidden states.
            inputs: Also `output_hidden_states`, `output_attentions` and `return_dict`.

        Returns:
            A `HeadOutput`, with `logits` (batch, labels) before calibration.

        Example:
            >>> model(**processor("scan.nii.gz", return_tensors="pt")).logits.sigmoid()
        """
        layers: dict[str, Any] = {}
        if image_embeds is None:
            if pixel_values is None:
                remedy = f"Pass pixel_values from the processor. {USE_THE_COLLATOR}"
                raise ModelError("the classifier was given no scan", remedy)
            features, layers = self.encoder.trace_volumes(pixel_values, self._output_flags(inputs))
            image_embeds = unit(self.encoder.project_image(features))
        elif self.training and not self.config.freeze_vision:
            remedy = "Set freeze_vision=True for a probe, or train on the scans."
            raise ModelError("stored features cannot train the vision tower", remedy)
        with torch.autocast(image_embeds.device.type, enabled=False):
            logits = self.config.scale * self.classifier(image_embeds.to(self.dtype)).float()
            if labels is None:
                self.warn_if_only_phantoms()
                return HeadOutput(logits=logits, **layers)
            loss = self._loss(logits, labels, inputs.get("layout_id"))
        if self.training and torch.is_grad_enabled():
            self.update_training_stats(inputs)
            self._mark_calibration_stale()
            if not self.config.freeze_vision:
                self.encoder.vision_model.is_trained.fill_(True)
        return HeadOutput(loss=loss, logits=logits, losses={"classification": loss}, statistics={}, **layers)

    def _loss(self, logits: Tensor, labels: Tensor, layout: Tensor | None) -> Tensor:
        config = self.config
        if layout is not None and (layout != layout_id(config.labels, config.exclusive)).any():
            remedy = "Build it with labels=model.config.labels and exclusive=model.config.exclusive."
            raise ModelError("the processor's labels, or their order, differ from the model's", remedy)
        shape, highest = (logits.shape[:1], logits.shape[1] - 1) if config.exclusive else (logits.shape, 1)
        if labels.shape != shape or (labels > highest).any():
            remedy = f"It must be {tuple(shape)}, of 0 to {highest}, with -1 for unknown."
            raise ModelError(f"`labels` is {tuple(labels.shape)}, with values up to {labels.max().item()}", remedy)
        if isinstance(config.class_weights, str):
            remedy = 'In Python, give class_weights=processor.balanced_weights(data["train"]).'
            raise ModelError("balanced weights need the training data", remedy, source="model.class_weights")
        weights = logits.new_tensor([(config.class_weights or {}).get(name, 1.0) for name in config.labels])
        known = labels >= 0  # false for NaN too
        truth = torch.where(known, labels, 0)
        if config.exclusive:  # torch's mean divides by the batch's weights, which cancels them in a small batch
            each = F.cross_entropy(logits, truth.long(), weights, reduction="none")
        else:
            each = F.binary_cross_entropy_with_logits(logits, truth.to(logits), pos_weight=weights, reduction="none")
        return (each * known).sum() / known.sum().clamp(min=1)

    def update_config(self) -> None:
        super().update_config()
        self.config.update({name: {} for name, stale in self._stale.items() if getattr(self.config, name) is stale})
        self._stale = {}

    def _on_adapter(self) -> None:
        super()._on_adapter()
        self._mark_calibration_stale()
        self.update_config()

    def _mark_calibration_stale(self) -> None:
        was_stale = any(self._stale.values())
        self._stale = {name: getattr(self.config, name) for name in ("calibration", "thresholds")}
        if any(self._stale.values()) and not was_stale:
            message = "Training makes the calibration and thresholds stale, so they are dropped."
            warnings.warn(f"{message} Fit them again with Classifier.calibrate.", InputWarning, stacklevel=1)

    def _freeze(self) -> None:
        super()._freeze()
        if self.config.lora_rank:
            for name, parameter in self.encoder.vision_model.named_parameters():
                parameter.requires_grad_(".lora_" in name)
