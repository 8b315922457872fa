"""Opening a ctvlp model. The heads need this too, so it lives in `ctvlp.models.loading`."""

from ctvlp.models.loading import HOW_TO_GET_A_MODEL, load_config, load_model, load_processor, require_kind

__all__ = ["HOW_TO_GET_A_MODEL", "load_config", "load_model", "load_processor", "require_kind"]
