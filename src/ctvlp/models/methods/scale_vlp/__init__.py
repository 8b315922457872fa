"""SCALE-VLP (arXiv 2511.02996): a frozen 3D tower, and a sigmoid loss weighted by spatial and medical likeness."""

from ctvlp.models.methods.scale_vlp.configuration_scale_vlp import ScaleVLPConfig
from ctvlp.models.methods.scale_vlp.modeling_scale_vlp import ScaleVLPModel
from ctvlp.models.methods.scale_vlp.processing_scale_vlp import ScaleVLPProcessor

__all__ = ["ScaleVLPConfig", "ScaleVLPModel", "ScaleVLPProcessor"]
