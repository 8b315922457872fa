"""COLIPRI (arXiv 2510.15042), Microsoft's model of chest CT. `ctvlp convert colipri` gives it its released weights."""

from ctvlp.models.methods.colipri.configuration_colipri import ColipriConfig
from ctvlp.models.methods.colipri.modeling_colipri import ColipriModel
from ctvlp.models.methods.colipri.processing_colipri import ColipriProcessor

__all__ = ["ColipriConfig", "ColipriModel", "ColipriProcessor"]
