"""Spectrum: whole-study and organ alignment, and the order of patients by their burden of a finding."""

from ctvlp.models.spectrum.configuration_spectrum import SpectrumConfig
from ctvlp.models.spectrum.modeling_spectrum import SpectrumModel
from ctvlp.models.spectrum.processing_spectrum import SpectrumProcessor

__all__ = ["SpectrumConfig", "SpectrumModel", "SpectrumProcessor"]
