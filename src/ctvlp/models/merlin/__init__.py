"""Merlin, Stanford's model of abdominal CT. `ctvlp convert merlin` gives it its released weights."""

from ctvlp.models.merlin.configuration_merlin import MerlinConfig
from ctvlp.models.merlin.modeling_merlin import MerlinModel
from ctvlp.models.merlin.processing_merlin import MerlinProcessor

__all__ = ["MerlinConfig", "MerlinModel", "MerlinProcessor"]
