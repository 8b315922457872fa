"""The model that every method extends: `forward`, the way from a batch to its loss, and what a method supplies."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import ModelOutput, can_return_tuple

from ctvlp.core.distributed import gather_rows, row_counts
from ctvlp.data.dataset.packed import Packed, unpack
from ctvlp.errors import InputWarning, ModelError, warn
from ctvlp.models.backbones import VisionFeatures
from ctvlp.models.backbones.base import fixed_statistics
from ctvlp.models.base.modeling_base import USE_THE_COLLATOR
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.layers import unit
from ctvlp.models.contrastive.towers import TextFeatures, TwoTowers, mask_for
from ctvlp.models.losses import LossTerm, build_terms
from ctvlp.models.losses.base import Rows, add_new

RANDOM_TOWER = (
    "the vision tower is frozen but was never trained, so the model would learn from random features",
    "Start it from a checkpoint (towers.vision), or set model.freeze_vision=false. "
    "For a control experiment, set model.allow_random_frozen_tower=true.",
)
_PASSED_TO_LOSSES = ("study_ids", "patient_ids", "geometry")


@dataclass
class ContrastiveOutput(ModelOutput):
    """What a method's `forward` returns.

    Args:
        loss: With `return_loss`, the sum of the weighted terms in `losses`.
        logits_per_image, logits_per_text: Cosines over the temperature: (scans, texts), and its transpose.
        text_embeds, image_embeds: Unit vectors (texts, projection_dim) and (scans, projection_dim).
        statistics: Counts worth logging.
        text_model_output, vision_model_output: With `output_hidden_states` or `output_attentions`, what
            `get_text_features` and `get_image_features` return.
    """

    loss: Tensor | None = None
    logits_per_image: Tensor | None = None
    logits_per_text: Tensor | None = None
    text_embeds: Tensor | None = None
    image_embeds: Tensor | None = None
    losses: dict[str, Tensor] | None = None
    statistics: dict[str, Tensor] | None = None
    text_model_output: BaseModelOutputWithPooling | None = None
    vision_model_output: BaseModelOutputWithPooling | None = None


class ContrastiveModel(TwoTowers):
    """Two towers, their projections and the one `forward` that all methods share.

    A method supplies `losses`. Where those need more than the two embeddings, it also extends `encode`, and creates
    its layers in `build_heads`. `pool_image` decides how a feature map becomes one vector.

    Args:
        config: The method's config. The towers start at random; `from_towers` starts them from checkpoints.

    Example:
        >>> class MyModel(ContrastiveModel):
        ...     config_class = MyConfig
        ...     def losses(self, rows):
        ...         return {"pull": 1 - (rows["image_embeds"] * rows["text_embeds"]).sum(1).mean()}
    """

    loss_spans_processes = True
    accepts_packed: ClassVar[bool] = True
    """Whether `forward` takes scans and masks `Packed`. One that is overridden to read them sets this to false."""

    def __init__(self, config: ContrastiveConfig) -> None:
        self.statistics: dict[str, Tensor] = {}
        self._terms: tuple[dict[str, Any], list[LossTerm]] = {}, []
        self._modes_met: set[bool] = set()
        self._untrained_terms: list[str] | None = None
        super().__init__(config)  # last, since it calls the method's `build_heads`

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_loss: bool = False,
        **kwargs: Any,
    ) -> ContrastiveOutput:
        """Embed scans and texts, and compare each with each.

        Args:
            input_ids, attention_mask: (texts, tokens), or (texts, chunks, tokens) for long ones.
            pixel_values: (scans, channels, depth, height, width).
            return_loss: Take scans and texts as pairs, and compute the loss.
            kwargs: What the loss terms need, from `StudyCollator`. Also `output_hidden_states`, `output_attentions`
                and `return_dict`, as in transformers.

        Returns:
            A `ContrastiveOutput`.

        Example:
            >>> inputs = processor(images="scan.nii.gz", text=["Emphysema.", "No emphysema."], return_tensors="pt")
            >>> model(**inputs).logits_per_image.softmax(-1)
        """
        if input_ids is None or pixel_values is None:
            remedy = f"For one of them alone, call get_image_features or get_text_features. {USE_THE_COLLATOR}"
            raise ModelError("the model needs both pixel_values and input_ids", remedy)
        if getattr(self, "_is_replica", False):
            remedy = (
                "Start one process for each GPU, with torchrun or accelerate launch, or set CUDA_VISIBLE_DEVICES=0."
            )
            raise ModelError("under DataParallel each GPU would see only its share of the negatives", remedy)
        mask, flags = mask_for(input_ids, attention_mask), self._output_flags(kwargs)
        if return_loss:
            batch = {name: value for name, value in kwargs.items() if isinstance(value, Tensor | Packed)}
            batch |= {"pixel_values": pixel_values, "input_ids": input_ids, "attention_mask": mask}
            return self._forward_with_loss(batch, flags)

        self.warn_if_only_phantoms()
        vision, image_output, text_output = self._run_towers(pixel_values, input_ids, mask, flags)
        output = self._output(
            unit(image_output.pooler_output),
            unit(text_output.pooler_output),
            vision_model_output=image_output if flags else None,
            text_model_output=text_output if flags else None,
        )
        return self.extend_output(output, vision, kwargs)

    def _forward_with_loss(self, batch: Mapping[str, Any], flags: Mapping[str, bool]) -> ContrastiveOutput:
        """Encode this process's studies in micro-batches, gather all processes' rows, and sum the loss terms."""
        rows = self.encode_batch(batch)
        terms = self._all_losses(Rows(gather_rows(rows)))
        images, texts = rows["image_embeds"], rows["text_embeds"]
        # The zero reaches whatever shared parameter an ablation leaves out, as DDP requires.
        loss = torch.stack(list(terms.values())).sum() + 0 * self.scale * (images * texts).sum()
        towers = {}
        if flags:  # micro-batches keep no hidden states, so these take another pass
            with fixed_statistics(self):
                _, towers["vision_model_output"], towers["text_model_output"] = self._run_towers(
                    unpack(batch)["pixel_values"], batch["input_ids"], batch["attention_mask"], flags
                )
        return self._output(images, texts, loss=loss, losses=terms, statistics=self.statistics, **towers)

    def encode_batch(self, batch: Mapping[str, Any]) -> Rows:
        """Everything the losses need from this process's studies."""
        if len(batch["input_ids"]) != (count := len(batch["pixel_values"])):
            cause = f"a loss needs one report per scan, and got {len(batch['input_ids'])} for {count}"
            raise ModelError(cause, "Pass pairs, or leave out return_loss.")
        rows = self._encode_in_micro_batches(batch)
        rows.update({name: batch[name] for name in _PASSED_TO_LOSSES if name in batch})
        for term in self.loss_terms:
            add_new(rows, term.encode(Rows(unpack(batch) if term.reads_scans else batch), rows, self), term.name)
        return rows

    def _encode_in_micro_batches(self, batch: Mapping[str, Any]) -> Rows:
        """Encode `micro_batch_size` studies at a time. The backward pass repeats each, so the gradient is exact."""
        size, count = self.config.micro_batch_size, len(batch["input_ids"])
        longest = max(row_counts(batch["input_ids"])) if size and torch.is_grad_enabled() else count
        if size is None or longest <= size:
            return self._encode_studies(list(batch), None, *batch.values())
        is_frozen = not any(weight.requires_grad for weight in self.vision_model.parameters())

        def encode_part(start: int, stop: int) -> Rows:
            part = {name: rows[start:stop] for name, rows in batch.items()}
            # A frozen tower needs no second pass, so it runs outside the checkpoint.
            vision = self.encode_image(unpack({"scans": part["pixel_values"]})["scans"]) if is_frozen else None
            return checkpoint(
                partial(self._encode_studies, list(part), vision),
                *part.values(),  # `checkpoint` finds the device whose dropout it must replay by these arguments
                use_reentrant=False,
                context_fn=lambda: (nullcontext(), fixed_statistics(self)),
            )

        parts = [encode_part(start, start + size) for start in range(0, count, size)]
        # ZeRO-3 has all processes fetch each layer together, so one with fewer studies must still make as many passes.
        for _ in range(len(parts) * size, longest, size):
            with fixed_statistics(self):
                parts.append(Rows({name: rows[:0] for name, rows in encode_part(0, 1).items()}))
        return Rows({name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def _encode_studies(self, names: list[str], vision: VisionFeatures | None, *inputs: Tensor | Packed) -> Rows:
        """Unpack a micro-batch, run the towers, and add the method's `encode`."""
        batch = Rows(unpack(dict(zip(names, inputs, strict=True))))
        vision = self.encode_image(batch["pixel_values"]) if vision is None else vision
        text = self.encode_text(batch["input_ids"], batch["attention_mask"])
        image_embeds = unit(self.project_image(vision))
        return Rows(image_embeds=image_embeds, text_embeds=unit(text.projected), **self.encode(batch, vision, text))

    def _all_losses(self, rows: Rows) -> dict[str, Tensor]:
        distinct = torch.arange(len(rows["image_embeds"]), device=rows["image_embeds"].device)
        rows.setdefault("study_ids", distinct)
        rows.setdefault("patient_ids", rows["study_ids"])
        if self.training not in self._modes_met and len(rows["study_ids"].unique()) == 1:  # a last batch may be short
            warn(
                "A contrastive batch of one study has no negatives, so that loss is meaningless. Raise "
                f"per_device_{'train' if self.training else 'eval'}_batch_size: gradient accumulation adds none."
            )
        self._modes_met.add(self.training)
        self.statistics = {}
        with torch.autocast(distinct.device.type, enabled=False):
            terms = self.losses(rows)
            for term in self.loss_terms:
                add_new(terms, term.weighted(rows, self), term.name)
        if not terms:
            raise ModelError("every loss is switched off", "Give at least one of them a weight above 0.")
        if self.training:
            self._note_training(rows, terms)
        return terms

    def _note_training(self, rows: Rows, terms: Mapping[str, Tensor]) -> None:
        if self._untrained_terms is None:
            self._untrained_terms = self.config.untrained_terms if self.trained_on else list(terms)
        self._untrained_terms = [name for name in self._untrained_terms if name not in terms or not terms[name]]
        if not self.config.freeze_vision:
            self.vision_model.is_trained.fill_(True)
        elif self.has_random_frozen_tower:
            warnings.warn(". ".join(RANDOM_TOWER), InputWarning, stacklevel=1)
        self.update_training_stats(rows)

    def _run_towers(
        self, pixel_values: Tensor, input_ids: Tensor, mask: Tensor, flags: Mapping[str, bool]
    ) -> tuple[VisionFeatures, BaseModelOutputWithPooling, BaseModelOutputWithPooling]:
        vision, layers = self.trace_volumes(pixel_values, flags, needs_attention=False)
        image_output = BaseModelOutputWithPooling(vision.tokens, self.project_image(vision), **layers)
        return vision, image_output, self._text_output(input_ids, mask, flags)

    def _output(self, images: Tensor, texts: Tensor, **more: Any) -> ContrastiveOutput:
        with torch.autocast(images.device.type, enabled=False):
            logits = self.pair_logits(images, texts)
        return ContrastiveOutput(
            logits_per_image=logits, logits_per_text=logits.T, text_embeds=texts, image_embeds=images, **more
        )

    def encode(self, batch: Rows, vision: VisionFeatures, text: TextFeatures) -> dict[str, Tensor]:
        """Compute what `losses` needs beyond the embeddings and ids, for one micro-batch.

        Args:
            batch: The collator's tensors, each (batch, ...).
            vision, text: The towers' features of these studies.

        Returns:
            Tensors (batch, ...), whose other axes no batch changes.
        """
        return {}

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        """The weighted terms, from the rows of the whole batch. Every process runs this, so nothing may be random.

        Args:
            rows: The unit vectors `image_embeds` and `text_embeds` (batch, projection_dim), `study_ids` and
                `patient_ids` (batch,), and whatever `encode` returned.

        Returns:
            A scalar for each term, by its name.
        """
        raise NotImplementedError

    def extend_output(
        self, output: ContrastiveOutput, vision: VisionFeatures, inputs: Mapping[str, Any]
    ) -> ContrastiveOutput:
        """Add the method's fields to the output of a `forward` without a loss."""
        return output

    def similarity(self, image_embeds: Tensor, text_embeds: Tensor) -> Tensor:
        """How well each text fits each scan. Every zero-shot score is the difference of two of these, times `scale`.

        A method that overrides this sets its config's `has_shared_space` to false.

        Args:
            image_embeds, text_embeds: (scans, ...) and (texts, ...), as in `forward`'s output, on any one device.

        Returns:
            Cosines (scans, texts), on that device and in that dtype.
        """
        return image_embeds @ text_embeds.T

    def as_embeds(self, pooler_output: Tensor) -> Tensor:
        """What `similarity` takes, from `get_image_features` or `get_text_features`."""
        return unit(pooler_output) if self.config.has_shared_space else pooler_output.float()

    def pair_logits(self, image_embeds: Tensor, text_embeds: Tensor) -> Tensor:
        return self.scale * self.similarity(image_embeds, text_embeds)

    def grade(self, image_embeds: Tensor, finding: str) -> Tensor | None:
        """Each scan's burden of a finding in 0…1, if the method learned a scale for it. Otherwise prompts are used."""
        return None

    def order_encoded(self, rows: Rows, finding: str) -> Tensor:
        """Each encoded study's place in the order of a finding's burden, (batch,), if the method learns one."""
        raise ModelError("this method learns no burden order")

    @property
    def loss_terms(self) -> list[LossTerm]:
        """The registered terms that the config switches on. Only training needs their packages."""
        if self._terms[0] != (settings := self.config.loss_terms):
            self._terms = copy.deepcopy(settings), build_terms(settings)
        return self._terms[1]

    def check_data(self, dataset: Any, processor: Any) -> None:
        """Before training, let each loss term refuse rows that cannot teach it. `ctvlp train` calls this.

        Args:
            dataset: The training split, from `load_studies`.
            processor: The model's processor.

        Example:
            >>> model.check_data(data["train"], processor)
        """
        for term in self.loss_terms:
            term.check_data(dataset, processor)

    @property
    def has_random_frozen_tower(self) -> bool:
        return self.config.freeze_vision and not (self.config.allow_random_frozen_tower or self.vision_model.is_trained)

    def update_config(self) -> None:
        super().update_config()
        if self._untrained_terms is not None:
            self.config.untrained_terms = self._untrained_terms


def contrastive_loss(images: Tensor, texts: Tensor, scale: Tensor, study_ids: Tensor, symmetric: bool = True) -> Tensor:
    """Cross-entropy of each volume picking its text and, if `symmetric`, of each text picking its volume."""
    logits = (scale * images @ texts.T).masked_fill(twins(study_ids), -torch.inf)
    pairs = torch.arange(len(logits), device=logits.device)
    volume_to_text = F.cross_entropy(logits, pairs)
    return (volume_to_text + F.cross_entropy(logits.T, pairs)) / 2 if symmetric else volume_to_text


def twins(study_ids: Tensor) -> Tensor:
    """(batch, batch): true where two different rows come from one study, and so are not each other's negatives."""
    same = study_ids[:, None] == study_ids[None]
    return same & ~torch.eye(len(same), dtype=torch.bool, device=same.device)
