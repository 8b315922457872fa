"""Opening a ctvlp model by folder or repo id, with errors that say what to do."""

import shlex
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel, AutoProcessor

from ctvlp.core.arguments import HOW_TO_GET_A_MODEL, NO_SUCH_MODEL, require_finished_model
from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError
from ctvlp.models.base.adapters import holder_of
from ctvlp.models.base.configuration_base import ScanConfig
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import NO_PROCESSOR, ScanProcessor
from ctvlp.models.pretrained import load

_CHECK_FILES = "Check that its files are whole, that no size was changed, and that its method's package is installed."


def load_config(source: StrPath, kind: type[ScanModel] = ScanModel) -> Any:
    """The config of a ctvlp model, or of the one beneath an adapter. It must be that of a `kind`."""
    config = _load(AutoConfig, holder_of("config.json", source))
    require_kind(config, kind, source)
    return config


def load_processor(source: StrPath, **settings: Any) -> Any:
    """A model's processor. `settings` replace its saved ones."""
    processor = _load(AutoProcessor, holder_of("processor_config.json", source), **settings)
    if not isinstance(processor, ScanProcessor):
        raise ModelError(*NO_PROCESSOR, source=source)
    return processor


def load_model(source: StrPath, config: ScanConfig | None = None, **options: Any) -> Any:
    """A model, as `ScanModel.from_pretrained` checks it. `config` replaces its saved one."""
    return _load(AutoModel, source, config=config or load_config(source), **options)


def require_kind(config: Any, model_class: type[ScanModel], source: StrPath | None = None) -> None:
    """Refuse a model that is not a `model_class`, with the command that makes one."""
    if not isinstance(config, ScanConfig):
        raise ModelError(f"a {config.model_type} model is not one of ctvlp's", HOW_TO_GET_A_MODEL, source=source)
    if isinstance(config, model_class.config_class):
        return
    source = source or config.name_or_path or None
    is_head = config.recipe is not None
    if recipe := model_class.config_class.recipe:
        start = "PRETRAINED_MODEL" if is_head or source is None else shlex.quote(str(source))
        remedy = f"Train one: ctvlp train {recipe} --from {start} --data manifest.csv --out DIR"
        raise ModelError(f"is a {config.model_type} model, not a {recipe}", remedy, source=source)
    remedy = f"Use the pretrained model that it was built on, or the {config.pipeline} pipeline."
    raise ModelError(f"is a {config.recipe}, which cannot compare scans with text", remedy, source=source)


def _load(auto_class: Any, source: StrPath, **options: Any) -> Any:
    if not Path(source).is_dir():
        try:
            return load(auto_class, source, _CHECK_FILES, **options)
        except ModelError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            raise ModelError(*NO_SUCH_MODEL, source=source) from error
    require_finished_model(source)
    return load(auto_class, source, _CHECK_FILES, **options)
