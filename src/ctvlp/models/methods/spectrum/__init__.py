"""Spectrum: whole-study and organ alignment, and the order of patients by their burden of a finding."""

from ctvlp.models.methods.spectrum.configuration_spectrum import SpectrumConfig
from ctvlp.models.methods.spectrum.modeling_spectrum import SpectrumModel
from ctvlp.models.methods.spectrum.processing_spectrum import SpectrumProcessor

__all__ = ["SpectrumConfig", "SpectrumModel", "SpectrumProcessor"]
