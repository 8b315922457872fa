"""Spectrum: "Learning How Much, Not Just What". See docs/methods/spectrum.md.

`global` and `organ` are CLIP's loss over whole studies, and over each organ with its sentences. For patients a and b,
where b has more of a finding, d_I and d_T are the unit directions from a to b in image and in text space (burden.py):

    delta       = 1 − d_I(a→b) · d_T(a→b)
    direction   = max(0, μ − (d_I(a→b) − d_I(b→a)) · d_T(a→b))
    endpoint    = MSE(Ψ([û_a; u_b − û_a]), u_b)
    composition = MSE(d_I(a→c), unit(d_I(a→b) + d_I(b→c)))

Each is taken at two scopes: the whole `study`, and the finding's `organ`. Grading one scan is ctvlp's (grading.py).
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from ctvlp.errors import InputWarning, ModelError
from ctvlp.models.backbones import VisionFeatures
from ctvlp.models.contrastive.layers import adaptive_pool, unit
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel, ContrastiveOutput, contrastive_loss
from ctvlp.models.contrastive.towers import TextFeatures, as_scale
from ctvlp.models.initialization import standard_init
from ctvlp.models.losses.base import Rows
from ctvlp.models.methods.spectrum import grading
from ctvlp.models.methods.spectrum.burden import BurdenHead
from ctvlp.models.methods.spectrum.configuration_spectrum import SpectrumConfig, layout_id
from ctvlp.models.methods.spectrum.losses import (
    Relations,
    Scope,
    burden_losses,
    fit_burden_order,
    heaviest_pairs,
    heaviest_triples,
    mean_gaps,
    organ_loss,
    relation_weights,
)

PATIENCE = 50
"""Training warns after this many batches in a row without a relation."""


@dataclass
class SpectrumOutput(ContrastiveOutput):
    """With `organ_masks` and no loss: unit `organ_embeds` (batch, organs, dim), zero where not `organ_valid`."""

    organ_embeds: Tensor | None = None
    organ_valid: Tensor | None = None


class AttentionPool(nn.Module):
    """Learned queries that each take a weighted mean of a feature map's tokens. At first that is the plain mean."""

    def __init__(self, queries: int, width: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.zeros(queries, width))
        self.key = nn.Sequential(nn.LayerNorm(width, bias=False), nn.Linear(width, width, bias=False))

    def forward(self, tokens: Tensor, visible: Tensor | None = None) -> Tensor:
        """(batch, queries, width). `visible` is (batch, queries, tokens), and must leave each query a token."""
        return F.scaled_dot_product_attention(
            self.queries.expand(tokens.shape[0], -1, -1), self.key(tokens), tokens, visible
        )


class SpectrumModel(ContrastiveModel):
    """Spectrum. Its loss terms are `global`, `organ`, and `SCOPE_TERM` for each scope and burden term.

    Args:
        config: A `SpectrumConfig`. The towers start at random; `from_towers` starts them from checkpoints.

    Example:
        >>> model = SpectrumModel.from_pretrained("runs/model")
        >>> model(**processor("scan.nii.gz", ["Emphysema.", "No emphysema."], return_tensors="pt")).logits_per_image
    """

    config_class = SpectrumConfig
    image_parts = (*ContrastiveModel.image_parts, "study_pool")

    def build_heads(self) -> None:
        config, channels = self.config, self.vision_model.channels
        self.findings = sorted(config.finding_organs)
        self.study_pool = standard_init(AttentionPool(1, channels))
        self.has_organs = bool(config.organ_terms)
        if self.has_organs:
            self.organ_pool = standard_init(AttentionPool(len(config.organs), channels))
            self.organ_projection = standard_init(nn.Linear(channels, config.projection_dim, bias=False))
        if config.organ_weight:
            self.organ_logit_scale = nn.Parameter(torch.zeros(()))
            standard_init(self, "organ_logit_scale")
        self.burden = standard_init(BurdenHead(config)) if config.burden_scopes else None
        self._batches_without_relations = 0

    def pool_image(self, features: VisionFeatures) -> Tensor:
        return self.study_pool(features.tokens)[:, 0]

    def extend_output(
        self, output: ContrastiveOutput, vision: VisionFeatures, inputs: Mapping[str, Any]
    ) -> ContrastiveOutput:
        masks = inputs.get("organ_masks")
        return output if masks is None else SpectrumOutput(**output, **self._organ_features(vision, masks))

    @can_return_tuple
    def get_organ_features(self, pixel_values: Tensor, organ_masks: Tensor, **options: Any) -> SpectrumOutput:
        """Embed each organ of each scan.

        Args:
            pixel_values: (batch, channels, depth, height, width).
            organ_masks: Booleans (batch, organs, depth, height, width), from the processor's `masks=`.
            options: `output_hidden_states` and `output_attentions` add `vision_model_output`.

        Returns:
            Unit `organ_embeds` (batch, organs, projection_dim) in the order of `config.organs`, and `organ_valid`
            (batch, organs), false where a mask is empty.

        Example:
            >>> model.get_organ_features(**processor(images="scan.nii.gz", masks="organs/", return_tensors="pt"))
        """
        vision, layers = self.trace_volumes(pixel_values, self._output_flags(options))
        tower = BaseModelOutputWithPooling(vision.tokens, **layers) if layers else None
        return SpectrumOutput(vision_model_output=tower, **self._organ_features(vision, organ_masks))

    def _organ_features(self, vision: VisionFeatures, organ_masks: Tensor) -> SpectrumOutput:
        if set(self.config.organ_terms) <= set(self.config.untrained_terms):
            remedy = "Train it with model.organ_weight=1, on a manifest with an `organ_mask` column."
            raise ModelError("this model was trained without organ features", remedy)
        embeds, valid = self._pool_organs(vision, organ_masks)
        return SpectrumOutput(organ_embeds=embeds * valid[..., None], organ_valid=valid)

    def encode(self, batch: Rows, vision: VisionFeatures, text: TextFeatures) -> dict[str, Tensor]:
        rows = {}
        if self.has_organs:
            rows["organ_embeds"], rows["organ_valid"] = self._pool_organs(vision, batch["organ_masks"])
            rows["snippet_embeds"] = self.embed_distinct(batch["snippet_ids"], batch["snippet_mask"])
        if self.burden:
            rows["burden_scores"] = batch["burden_scores"].float()
        expected = layout_id(self.config.organs, self.config.finding_organs)
        if rows and "layout_id" in batch and (batch["layout_id"] != expected).any():
            raise ModelError(
                "the processor's organs or finding_organs differ from the model's",
                "Build it with organs=config.organs and finding_organs=config.finding_organs.",
            )
        return rows

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        config, studies, terms = self.config, rows["study_ids"], {}
        if config.global_weight:
            loss = contrastive_loss(rows["image_embeds"], rows["text_embeds"], self.scale, studies)
            terms["global"] = config.global_weight * loss
        if self.has_organs:
            self.statistics["studies_with_organs"] = rows["organ_valid"].any(1).sum()
        if config.organ_weight:
            vectors = rows["organ_embeds"], rows["snippet_embeds"], rows["organ_valid"]
            terms["organ"] = config.organ_weight * organ_loss(*vectors, as_scale(self.organ_logit_scale), studies)
        if self.burden:
            weights = self._relation_weights(rows)
            pairs = heaviest_pairs(weights, config.max_relations)
            triples = heaviest_triples(weights, pairs, config.max_triples)
            self.statistics |= {"relations": (pairs.weight > 0).sum(), "triples": (triples.weight > 0).sum()}
            for name, scope_weight in config.burden_scopes.items():
                scope = self._scope(rows, name)
                each = burden_losses(self.burden, scope, pairs, triples, config.burden_terms, config.direction_margin)
                terms |= {f"{name}_{term}": scope_weight * config.burden_terms[term] * each[term] for term in each}
            if self.training:
                self._note_relations(self.burden, rows, pairs)
        return terms

    def grade(self, image_embeds: Tensor, finding: str) -> Tensor | None:
        names, head = [name.casefold() for name in self.findings], self.burden
        if not head or not head.reads_text or finding.casefold() not in names:
            return None
        return grading.grade(head, image_embeds, names.index(finding.casefold()))

    def burden_order(self, batch: Mapping[str, Any], finding: str) -> Tensor:
        """The paper's burden order for a collated batch: 0…1 per study, NaN for one that is in no relation.

        It reads the reports and takes pairs that are already in order, so it does not show that a scan can be graded.

        Args:
            batch: From `StudyCollator`.
            finding: One of `config.finding_organs`.

        Returns:
            (batch,).

        Example:
            >>> model.burden_order(StudyCollator(processor)(data["test"].to_list()), "Pleural effusion")
        """
        tensors = {name: value.to(self.device) for name, value in batch.items() if isinstance(value, Tensor)}
        with self.evaluating():
            return self.order_encoded(self.encode_batch(tensors), finding)

    @torch.no_grad()
    def order_encoded(self, rows: Rows, finding: str) -> Tensor:
        """`burden_order` for studies that are encoded already. Without organ embeddings it uses the whole study's."""
        scopes = [name for name in self.config.burden_scopes if name == "study" or "organ_embeds" in rows]
        if not (head := self.burden) or not head.reads_text or not scopes:
            raise ModelError("this model has no burden directions", "Train it with model.delta_weight=1.")
        if finding not in self.findings:
            raise ModelError(f"{finding!r} has no burden order", f"Use one of: {', '.join(self.findings)}.")
        weights = self._relation_weights(rows)
        pairs = heaviest_pairs(weights, weights.numel())
        pairs = pairs.where(pairs.finding == self.findings.index(finding))
        mean = mean_gaps(head, [self._scope(rows, name) for name in scopes], pairs)
        low, high, mean = (column[mean.isfinite()].cpu() for column in (pairs.low, pairs.high, mean))
        return torch.from_numpy(fit_burden_order(low, high, mean, len(rows["image_embeds"])))

    def _pool_organs(self, vision: VisionFeatures, masks: Tensor) -> tuple[Tensor, Tensor]:
        if masks.ndim != 5 or masks.shape[1] != len(self.config.organs):
            remedy = f"It must be (batch, {len(self.config.organs)}, depth, height, width): use the processor."
            raise ModelError(f"organ_masks is {tuple(masks.shape)}", remedy)
        # A cell that the organ touches at all belongs to it, so a thin organ survives.
        marked = masks.view(torch.uint8) if masks.dtype == torch.bool else masks
        inside = adaptive_pool(marked, vision.feature_map.shape[2:], torch.amax).flatten(2) > 0
        valid = inside.any(-1)
        return unit(self.organ_projection(self.organ_pool(vision.tokens, inside | ~valid[..., None]))), valid

    def _relation_weights(self, rows: Rows) -> Tensor:
        config, (burden, confidence) = self.config, rows["burden_scores"].unbind(-1)
        thresholds = config.min_gap, config.min_burden, config.min_confidence
        return relation_weights(burden, confidence, rows["patient_ids"], *thresholds)

    def _scope(self, rows: Rows, name: str) -> Scope:
        if name == "study":
            images, texts = rows["image_embeds"][:, None], rows["text_embeds"][:, None]
            valid, places = torch.ones_like(images[..., 0], dtype=torch.bool), [0] * len(self.findings)
        else:
            images, texts, valid = rows["organ_embeds"], rows["snippet_embeds"], rows["organ_valid"]
            places = [self.config.organs.index(self.config.finding_organs[finding]) for finding in self.findings]
        place = torch.tensor(places, device=images.device)
        return Scope(images, texts, place, valid[:, place])

    def _note_relations(self, head: BurdenHead, rows: Rows, pairs: Relations) -> None:
        self._batches_without_relations = 0 if len(pairs.weight) else self._batches_without_relations + 1
        if self._batches_without_relations == PATIENCE:
            warnings.warn(
                f"No two patients could be ordered by burden in {PATIENCE} batches, so the burden terms train nothing. "
                "Use a larger batch or data.sampler=shared_finding, and check that reports grade their findings.",
                InputWarning,
                stacklevel=1,
            )
        if head.reads_text and "study" in self.config.burden_scopes and not self.has_adapter:
            gap = grading.update_running_means(head, rows["image_embeds"], rows["text_embeds"], pairs)
            self.statistics["burden_gap"] = gap
