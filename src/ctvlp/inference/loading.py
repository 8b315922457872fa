"""Opening a checkpoint by folder or repo id, with errors that say what to do."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoProcessor

from ctvlp.errors import InputError, ModelError
from ctvlp.files import StrPath
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig

HOW_TO_GET_A_MODEL = (
    "ctvlp has no trained weights on the Hub. Train a model with `ctvlp train t3d --data manifest.csv --out DIR`, or "
    "a toy one with `ctvlp demo`, and give its folder. `ctvlp publish DIR ctvlp/t3d --local` lets it load by name."
)


def load_config(source: StrPath) -> ContrastiveConfig:
    config = _load(AutoConfig, source)
    if not isinstance(config, ContrastiveConfig):
        raise ModelError(f"is a {config.model_type} model, not one of ctvlp's", HOW_TO_GET_A_MODEL, source=source)
    return config


def load_processor(source: StrPath, **settings: Any) -> ContrastiveProcessor:
    processor = _load(AutoProcessor, source, **settings)
    if not isinstance(processor, ContrastiveProcessor):
        raise ModelError("holds no ctvlp processor", "Add it with processor.save_pretrained(folder).", source=source)
    return processor


def load_model(source: StrPath, config: ContrastiveConfig | None = None, **options: Any) -> ContrastiveModel:
    """A weight that the checkpoint lacks is an error, unless a changed `config` adds a head."""
    model, loaded = _load(AutoModel, source, config=config or load_config(source), output_loading_info=True, **options)
    unmatched = sorted({*loaded["missing_keys"], *loaded["unexpected_keys"]})
    if config is not None:
        unmatched = [name for name in unmatched if name.startswith(("vision_model.", "text_model."))]
    if unmatched:
        remedy = "Keep the architecture that it was trained with."
        raise ModelError(f"its weights and the config disagree about {unmatched[0]}", remedy, source=source)
    return model


def _load(auto_class: Any, source: StrPath, **options: Any) -> Any:
    name = str(source)
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        remedy = "Give the --out folder of a finished run. If training was cut short, run the same command again."
        raise ModelError("holds no finished model", remedy, source=name)
    try:
        try:
            return auto_class.from_pretrained(name, trust_remote_code=False, **options)
        except OSError:  # a model laid into the cache by `publish --local` is unknown to the Hub
            return auto_class.from_pretrained(name, trust_remote_code=False, local_files_only=True, **options)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if isinstance(error, OSError) and not Path(name).is_dir():
            raise ModelError(
                "is neither a folder nor a model that can be fetched", HOW_TO_GET_A_MODEL, source=name
            ) from error
        remedy = "Check that its files are whole, that no size was changed, and that its method's package is installed."
        raise ModelError(f"cannot be loaded ({str(error).splitlines()[0]})", remedy, source=name) from error
