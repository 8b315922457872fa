"""CLIP and SigLIP on the same towers and data, as baselines."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel, contrastive_loss, twins
from ctvlp.models.initialization import standard_init
from ctvlp.models.losses.base import Rows


class CTCLIPConfig(ContrastiveConfig):
    """CLIP's objective. It has no settings beyond those of `ContrastiveConfig`.

    Example:
        >>> model = CTCLIPModel(CTCLIPConfig(projection_dim=256))
    """

    model_type = "ct_clip"


class CTSigLIPConfig(ContrastiveConfig):
    """SigLIP's objective. `temperature` and `initial_bias` start where its authors start them.

    Args:
        initial_bias: The starting value of the learned bias that is added to every logit.

    Example:
        >>> model = CTSigLIPModel(CTSigLIPConfig(initial_bias=-5.0))
    """

    model_type = "ct_siglip"

    temperature: float = 0.1
    initial_bias: float = -10.0


def sigmoid_loss(logits: Tensor, study_ids: Tensor) -> Tensor:
    """SigLIP: every volume and report is a yes-or-no question, summed and divided by the batch size."""
    signs = 2 * torch.eye(len(logits), device=logits.device) - 1
    return -F.logsigmoid(signs * logits).masked_fill(twins(study_ids), 0).sum() / len(logits)


class CTCLIPModel(ContrastiveModel):
    """CLIP. Its loss term is `global`.

    Args:
        config: A `CTCLIPConfig`. The towers start at random; `from_towers` starts them from checkpoints.

    Example:
        >>> model = CTCLIPModel.from_pretrained("runs/model")
        >>> model(**processor("scan.nii.gz", ["Emphysema.", "No emphysema."], return_tensors="pt")).logits_per_image
    """

    config_class = CTCLIPConfig

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        return {"global": contrastive_loss(rows["image_embeds"], rows["text_embeds"], self.scale, rows["study_ids"])}


class CTSigLIPModel(ContrastiveModel):
    """SigLIP. Its loss term is `sigmoid`.

    Args:
        config: A `CTSigLIPConfig`. The towers start at random; `from_towers` starts them from checkpoints.

    Example:
        >>> model = CTSigLIPModel.from_pretrained("runs/model")
        >>> model(**processor("scan.nii.gz", ["Emphysema.", "No emphysema."], return_tensors="pt")).logits_per_image
    """

    config_class = CTSigLIPConfig

    def build_heads(self) -> None:
        self.logit_bias = nn.Parameter(torch.zeros(()))
        standard_init(self, "logit_bias")

    def pair_logits(self, image_embeds: Tensor, text_embeds: Tensor) -> Tensor:
        return super().pair_logits(image_embeds, text_embeds) + self.logit_bias

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        return {"sigmoid": sigmoid_loss(self.pair_logits(rows["image_embeds"], rows["text_embeds"]), rows["study_ids"])}

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self:
            init.constant_(self.logit_bias, self.config.initial_bias)
