"""SCALE-VLP (arXiv 2511.02996). See docs/methods/scale-vlp.md.

With logits s_ij = τ · v_i · t_j, the identity matrix y, and soft weights w_ij ∝ exp(β cos(z_i, z_j)) for i ≠ j:

    L(w) = (1/B) Σ_ij (w_ij + y_ij) · BCE(sigmoid(s_ij), y_ij), averaged over both directions
    loss = α · L(spatial) + (1 − α) · L(knowledge)

For `spatial`, z is the scan's vector, and w is multiplied by Gaussian kernels on the mean and the covariance of its
salient patches. For `knowledge`, z is a frozen language model's vector of the report.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctvlp.models.backbones import VisionFeatures
from ctvlp.models.contrastive.layers import TransformerLayer, unit
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.contrastive.towers import TextFeatures
from ctvlp.models.initialization import standard_init
from ctvlp.models.losses.base import Rows
from ctvlp.models.methods.scale_vlp.configuration_scale_vlp import ScaleVLPConfig


def swca_loss(logits: Tensor, volume_weights: Tensor, text_weights: Tensor) -> Tensor:
    """Binary cross-entropy in both directions: a pair counts once, and its negatives by their weights."""
    pairs = torch.eye(len(logits), dtype=logits.dtype, device=logits.device)
    errors = F.binary_cross_entropy_with_logits(logits, pairs, reduction="none")
    return ((volume_weights + pairs) * errors + (text_weights + pairs) * errors.T).sum() / (2 * len(logits))


@torch.no_grad()
def soft_weights(vectors: Tensor, others: Tensor, beta: float, log_kernel: Tensor | float = 0.0) -> Tensor:
    """Rows of ``exp(β cos) · kernel`` over the studies that `others` marks, scaled to sum to 1.

    As a softmax this needs no ε, and a narrow kernel cannot underflow. A row with no other study is zero.
    """
    directions = unit(vectors)
    logits = (beta * directions @ directions.T + log_kernel).masked_fill(~others, -torch.inf)
    return logits.softmax(1).masked_fill(~others, 0)


@torch.no_grad()
def spatial_moments(saliency: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (batch, 3) and covariance (batch, 3, 3) of patch centres in the unit cube, weighted by saliency."""
    axes = [(torch.arange(n, device=saliency.device, dtype=saliency.dtype) + 0.5) / n for n in saliency.shape[1:]]
    centres = torch.cartesian_prod(*axes)
    shares = F.normalize(saliency.flatten(1), p=1)[..., None]
    mean = (shares * centres).sum(1)
    offsets = centres - mean[:, None]
    return mean, (shares[..., None] * offsets[..., None] * offsets[..., None, :]).sum(1)


@torch.no_grad()
def log_gaussian(points: Tensor, others: Tensor, kappa: float | None) -> Tensor:
    """``−‖a − b‖² / 2κ²`` for every two rows. Without κ, it is the median distance between different studies."""
    flat = points.flatten(1)
    distances = (flat[:, None] - flat[None]).norm(dim=-1)
    width = kappa or (float(distances[others].quantile(0.5)) if others.any() else 0.0)
    return -0.5 * (distances / width).square() if width > 1e-12 else torch.zeros_like(distances)


class VisionHead(nn.Module):
    """One transformer layer over the tower's tokens. Only the class token's output is used, so only it is computed."""

    def __init__(self, width: int, standardize: bool) -> None:
        super().__init__()
        self.standardize = nn.BatchNorm1d(width, affine=False) if standardize else None
        self.layer = TransformerLayer(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, features: VisionFeatures) -> Tensor:
        tokens = torch.cat([features.pooled[:, None], features.tokens], dim=1)
        if self.standardize:
            tokens = self.standardize(tokens.flatten(0, 1)).view_as(tokens)
        return self.norm(self.layer(tokens[:, :1], tokens))[:, 0]


class ScaleVLPModel(ContrastiveModel):
    """SCALE-VLP. Its loss terms are `spatial` and `knowledge`, or `plain` with neither.

    Args:
        config: A `ScaleVLPConfig`. The towers start at random; `from_towers` starts them from checkpoints.

    Example:
        >>> model = ScaleVLPModel.from_pretrained("runs/model")
        >>> model(**processor("scan.nii.gz", ["Emphysema.", "No emphysema."], return_tensors="pt")).logits_per_image
    """

    config_class = ScaleVLPConfig
    image_parts = (*ContrastiveModel.image_parts, "vision_head")

    def build_heads(self) -> None:
        self.vision_head = standard_init(VisionHead(self.vision_model.channels, self.config.standardize_tokens))

    def pool_image(self, features: VisionFeatures) -> Tensor:
        return self.vision_head(features)

    def encode(self, batch: Rows, vision: VisionFeatures, text: TextFeatures) -> dict[str, Tensor]:
        rows = {}
        if "spatial" in self.config.term_weights:
            norms = vision.feature_map.detach().float().norm(dim=1)
            rows["mean"], rows["covariance"] = spatial_moments(
                norms if self.config.saliency == "norm" else torch.ones_like(norms)
            )
        if "knowledge" in self.config.term_weights:
            rows["knowledge"] = F.normalize(batch["knowledge"].float())
        return rows

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        logits = self.pair_logits(rows["image_embeds"], rows["text_embeds"])
        shares = self.config.term_weights
        return {name: share * swca_loss(logits, *self._weights(rows, name)) for name, share in shares.items()}

    def _weights(self, rows: Rows, term: str) -> tuple[Tensor, Tensor]:
        """A term's weights for volume to text, and for text to volume."""
        config, others = self.config, rows["study_ids"][:, None] != rows["study_ids"]
        if term == "plain":
            volumes, texts = (soft_weights(rows[name], others, config.beta) for name in ("image_embeds", "text_embeds"))
            return volumes, texts
        if term == "knowledge":
            weights = soft_weights(rows["knowledge"], others, config.beta)
        else:
            kernel = log_gaussian(rows["mean"], others, config.kappa_mean)
            kernel += log_gaussian(rows["covariance"], others, config.kappa_covariance)
            weights = soft_weights(rows["image_embeds"], others, config.beta, kernel)
        return weights, weights
