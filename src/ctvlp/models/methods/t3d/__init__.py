"""T3D (Liu et al., arXiv 2312.01529): global alignment, and text-informed alignment of a volume's crops."""

from ctvlp.models.methods.t3d.configuration_t3d import T3DConfig
from ctvlp.models.methods.t3d.modeling_t3d import T3DModel
from ctvlp.models.methods.t3d.processing_t3d import T3DProcessor

__all__ = ["T3DConfig", "T3DModel", "T3DProcessor"]
