"""Merlin, Stanford's model of abdominal CT. `ctvlp convert merlin` gives it its released weights."""

from ctvlp.models.methods.merlin.configuration_merlin import MerlinConfig
from ctvlp.models.methods.merlin.modeling_merlin import MerlinModel
from ctvlp.models.methods.merlin.processing_merlin import MerlinProcessor

__all__ = ["MerlinConfig", "MerlinModel", "MerlinProcessor"]
