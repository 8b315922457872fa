"""A method from outside ctvlp: each scan must be closer to its report than to any other, by a margin."""

from pathlib import Path

from torch import Tensor

import ctvlp


class MarginConfig(ctvlp.ContrastiveConfig):
    model_type = "ct_margin"

    margin: float = 0.2


class MarginModel(ctvlp.ContrastiveModel):
    config_class = MarginConfig

    def losses(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        similarity = rows["image_embeds"] @ rows["text_embeds"].T
        is_negative = rows["study_ids"][:, None] != rows["study_ids"]
        shortfall = (self.config.margin + similarity - similarity.diagonal()[:, None]).clamp(min=0)
        return {"margin": (shortfall * is_negative).sum(1).mean()}


ctvlp.register_method(MarginModel, recipe=Path(__file__).with_name("margin.yaml"))
