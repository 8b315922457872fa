"""Reading scans and masks, and putting them on a model's grid."""

from ctvlp.core.lazy import lazy_package

__getattr__, __dir__, __all__ = lazy_package(__name__, __file__)
