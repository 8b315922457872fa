"""T3D: global alignment, and alignment of a scan's crops after they have attended to the report."""

from ctvlp.models.methods.t3d.modeling_t3d import T3DConfig, T3DModel
from ctvlp.models.methods.t3d.processing_t3d import T3DProcessor

__all__ = ["T3DConfig", "T3DModel", "T3DProcessor"]
