"""CLIP and SigLIP on the same towers and data, as baselines."""

from ctvlp.models.methods.baselines.configuration_baselines import CTCLIPConfig, CTSigLIPConfig
from ctvlp.models.methods.baselines.modeling_baselines import CTCLIPModel, CTSigLIPModel

__all__ = ["CTCLIPConfig", "CTCLIPModel", "CTSigLIPConfig", "CTSigLIPModel"]
