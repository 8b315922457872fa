from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig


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
