from typing import ClassVar

from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig


class ScaleVLPConfig(ContrastiveConfig):
    """SCALE-VLP's settings, beside those of `ContrastiveConfig`.

    Args:
        use_spatial, use_knowledge: which soft weights there are. With neither, they come from the embeddings alone.
        alpha: the spatial term's share, when both are on.
        beta: how sharply the weights follow cosine similarity.
        kappa_mean, kappa_covariance: the spatial kernel's widths. By default, the batch's median distances.
        saliency: a patch counts by its feature's "norm", or all are "uniform".
        standardize_tokens: scale each of the tower's channels to zero mean and unit variance before the head.

    Example:
        >>> model = ScaleVLPModel(ScaleVLPConfig(use_knowledge=False))
    """

    model_type = "scale_vlp"
    default_backbone: ClassVar[str] = "ct_vit"

    freeze_vision: bool = True
    use_spatial: bool = True
    use_knowledge: bool = True
    alpha: float = 0.5
    beta: float = 1.0
    kappa_mean: float | None = None
    kappa_covariance: float | None = None
    saliency: str = "norm"
    standardize_tokens: bool = False

    @property
    def term_weights(self) -> dict[str, float]:
        if self.use_spatial and self.use_knowledge:
            shares = {"spatial": self.alpha, "knowledge": 1 - self.alpha}
            return {name: share for name, share in shares.items() if share}
        return {"spatial" if self.use_spatial else "knowledge" if self.use_knowledge else "plain": 1.0}

    def check(self) -> None:
        super().check()
        self.require("alpha", 0 <= self.alpha <= 1, "0 to 1")
        self.require("saliency", self.saliency in ("norm", "uniform"), "norm or uniform")
        for name in ("kappa_mean", "kappa_covariance"):
            self.require(name, getattr(self, name) is None or getattr(self, name) > 0, "above 0, or null")
