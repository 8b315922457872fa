"""T3D (Liu et al., arXiv 2312.01529). See docs/methods/t3d.md.

With unit vectors v for a scan, t for its report, and c_im for crop m of scan i after it has attended to the report:

    global      (GCA) = CE([v_i · t_j / T for each j], i), in both directions
    multi_view  (TMA) = CE([c_im · p_j / T for each j], i),  p_j = unit(mean of c_jn over n, without c_im itself)

The prototypes p are ctvlp's. The paper has a linear classifier there, which `cluster_head="linear"` gives.
"""

import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ctvlp.errors import InputWarning, ModelError
from ctvlp.models.backbones import VisionFeatures
from ctvlp.models.backbones.base import fixed_statistics
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.layers import TransformerLayer, unit
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel, contrastive_loss, twins
from ctvlp.models.contrastive.towers import TextFeatures
from ctvlp.models.initialization import standard_init
from ctvlp.models.losses.base import Rows

MAX_CROPS = 16


class T3DConfig(ContrastiveConfig):
    """T3D's settings, beside those of `ContrastiveConfig`. All defaults but `cluster_head` are the paper's.

    Args:
        global_weight, multi_view_weight: the weights of global (GCA) and multi-view (TMA) alignment.
        symmetric: align in both directions. The paper prints only volume to report.
        num_crops: how many crops of each volume TMA compares.
        crop_fraction: a crop's share of each axis.
        num_refiner_layers: transformer layers over a crop's tokens.
        text_informed: those layers attend to the report. If not, they attend to the crop itself.
        cluster_head: "prototype" is ctvlp's. "linear" is the paper's, and cannot learn from shuffled batches.
        num_clusters: the linear head's outputs. It must be at least the batch size over all processes.
        cluster_temperature: TMA's temperature.

    Example:
        >>> model = T3DModel(T3DConfig(num_crops=2))
    """

    model_type = "t3d"

    learn_temperature: bool = False
    global_weight: float = 1.0
    multi_view_weight: float = 1.0
    symmetric: bool = True
    num_crops: int = 3
    crop_fraction: float = 0.5
    num_refiner_layers: int = 1
    text_informed: bool = True
    cluster_head: str = "prototype"
    num_clusters: int = 256
    cluster_temperature: float = 0.07

    def check(self) -> None:
        super().check()
        self.require("num_crops", 1 <= self.num_crops <= MAX_CROPS, f"1 to {MAX_CROPS}")
        self.require("crop_fraction", 0 < self.crop_fraction <= 1, "above 0 and at most 1")
        self.require("num_refiner_layers", self.num_refiner_layers >= 1, "1 or more")
        self.require("cluster_head", self.cluster_head in ("prototype", "linear"), "prototype or linear")


def prototype_logits(crops: Tensor, volumes: Tensor) -> Tensor:
    """Cosines (batch, crops, clusters) of unit crop vectors (batch, crops, dim) with each pair's prototype.

    A prototype is the unit mean of a pair's crops, leaving out the one being classified. With a single crop it is the
    whole volume's vector.
    """
    if crops.shape[1] == 1:
        return crops @ volumes.T
    sums = crops.sum(1)
    to_same_pair = (crops * unit(sums[:, None] - crops)).sum(-1, keepdim=True)
    is_same_pair = torch.eye(len(crops), dtype=torch.bool, device=crops.device)[:, None]
    return torch.where(is_same_pair, to_same_pair, crops @ unit(sums).T)


def cluster_loss(logits: Tensor, study_ids: Tensor, temperature: float) -> Tensor:
    """Mean cross-entropy of (batch, crops, clusters) logits, where pair i's cluster is i."""
    batch, crops, _ = logits.shape
    logits = (logits / temperature).masked_fill(twins(study_ids)[:, None], -torch.inf)
    return F.cross_entropy(logits.flatten(0, 1), torch.arange(batch, device=logits.device).repeat_interleave(crops))


def cut_crops(volumes: Tensor, positions: Tensor, fraction: float) -> Tensor:
    """(batch × crops, channels, depth, height, width), study by study. `positions` is (batch, crops, 3), in 0…1."""
    size = [max(round(fraction * length), 1) for length in volumes.shape[2:]]
    room = torch.tensor(volumes.shape[2:]) - torch.tensor(size)
    corners = (positions.cpu().float() * (room + 1)).long().minimum(room).tolist()
    return torch.stack(
        [
            volume[:, z : z + size[0], y : y + size[1], x : x + size[2]]
            for volume, starts in zip(volumes, corners, strict=True)
            for z, y, x in starts
        ]
    )


class CropEncoder(nn.Module):
    """From the tokens of a study's crops to one output per crop: a vector to compare, or the linear head's logits."""

    def __init__(self, config: T3DConfig, channels: int) -> None:
        super().__init__()
        width = config.projection_dim
        context_width = config.text_config.hidden_size if config.text_informed else width
        self.embed = nn.Linear(channels, width)
        self.layers = nn.ModuleList(TransformerLayer(width, context_width) for _ in range(config.num_refiner_layers))
        self.norm = nn.LayerNorm(width)
        if config.cluster_head == "linear":
            self.classifier = nn.Linear(width, config.num_clusters)
        else:
            self.projection = nn.Linear(width, width)
        self.is_linear, self.text_informed = config.cluster_head == "linear", config.text_informed

    def forward(self, tokens: Tensor, text: TextFeatures) -> Tensor:
        studies, positions = len(text.tokens), tokens.shape[1]
        tokens = self.embed(tokens)
        if self.text_informed:
            # Queries never see each other, so a study's crops can share one pass over its report.
            tokens = tokens.unflatten(0, (studies, -1)).flatten(1, 2)
        for layer in self.layers:
            tokens = layer(tokens, text.tokens, text.mask[:, None]) if self.text_informed else layer(tokens, tokens)
        vectors = self.norm(tokens).reshape(studies, -1, positions, tokens.shape[-1]).mean(2)
        return self.classifier(vectors).float() if self.is_linear else unit(self.projection(vectors))


class T3DModel(ContrastiveModel):
    """T3D. Its loss terms are `global` and `multi_view`.

    Args:
        config: A `T3DConfig`. The towers start at random; `from_towers` starts them from checkpoints.

    Example:
        >>> model = T3DModel.from_pretrained("runs/model")
        >>> model(**processor("scan.nii.gz", ["Emphysema.", "No emphysema."], return_tensors="pt")).logits_per_image
    """

    config_class = T3DConfig

    def build_heads(self) -> None:
        if not (self.config.global_weight or self.config.has_loss_terms):
            message = "Multi-view alignment alone never aligns scans with text, so zero-shot scores will be chance."
            warnings.warn(message, InputWarning, stacklevel=1)
        if self.config.multi_view_weight:
            self.crop_encoder = standard_init(CropEncoder(self.config, self.vision_model.channels))

    def encode(self, batch: Rows, vision: VisionFeatures, text: TextFeatures) -> dict[str, Tensor]:
        config = self.config
        if not config.multi_view_weight:
            return {}
        crops = cut_crops(batch["pixel_values"], batch["crop_positions"][:, : config.num_crops], config.crop_fraction)
        with fixed_statistics(self.vision_model):  # inference sees whole volumes, so only they set the statistics
            tokens = self.vision_model(crops).tokens
        return {"crops": self.crop_encoder(tokens, text)}

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        config, images, studies = self.config, rows["image_embeds"], rows["study_ids"]
        terms = {}
        if config.global_weight:
            loss = contrastive_loss(images, rows["text_embeds"], self.scale, studies, config.symmetric)
            terms["global"] = config.global_weight * loss
        if config.multi_view_weight:
            loss = cluster_loss(self._cluster_logits(rows["crops"], images), studies, config.cluster_temperature)
            terms["multi_view"] = config.multi_view_weight * loss
        return terms

    def _cluster_logits(self, crops: Tensor, images: Tensor) -> Tensor:
        if self.config.cluster_head == "prototype":
            return prototype_logits(crops, images)
        if len(crops) > self.config.num_clusters:
            cause = f"a batch of {len(crops)} needs as many clusters, and there are {self.config.num_clusters}"
            raise ModelError(cause, "Raise it to the batch size over all processes.", source="model.num_clusters")
        return crops[..., : len(crops)]
