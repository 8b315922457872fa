import torch
from torch import Tensor, nn
from transformers import initialization as init

from ctvlp.models.contrastive.batches import Rows
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.initialization import standard_init
from ctvlp.models.losses.contrastive import contrastive_loss
from ctvlp.models.methods.baselines.configuration_baselines import CTCLIPConfig, CTSigLIPConfig
from ctvlp.models.methods.baselines.losses import sigmoid_loss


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
