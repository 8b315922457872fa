"""The methods and heads that are registered, by ctvlp or by other packages."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, AutoFeatureExtractor, AutoModel, AutoProcessor

from ctvlp.core.files import StrPath
from ctvlp.core.registry import Registry
from ctvlp.errors import ModelError
from ctvlp.models.base.auto_map import CLASSES
from ctvlp.models.base.modeling_base import ScanModel
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.contrastive.processing_contrastive import ContrastiveProcessor
from ctvlp.volumes import CTVolumeProcessor


class Classes(NamedTuple):
    config: Any
    model: Any
    processor: Any


METHODS: Registry[Classes] = Registry("method")
HEADS: Registry[Classes] = Registry("head")
RECIPES: Registry[Path] = Registry("recipe")


def register_method(
    model: type[ContrastiveModel],
    processor: type[ContrastiveProcessor] = ContrastiveProcessor,
    recipe: StrPath | None = None,
) -> None:
    """Make a method known to the Auto classes, the pipelines and the commands, under its config's `model_type`.

    Args:
        model: A subclass of `ContrastiveModel`, whose `config_class` has a unique `model_type`.
        processor: Its processor, if its loss needs more inputs.
        recipe: A YAML file that `ctvlp train` then finds by its name.

    Example:
        >>> register_method(MarginModel, recipe=Path(__file__).with_name("margin.yaml"))
    """
    register_classes(model, processor, METHODS)
    if recipe is not None:
        RECIPES.add(Path(recipe).stem, Path(recipe))


def register_classes(model: type[ScanModel], processor: type[ScanProcessor], known: Registry[Classes]) -> None:
    config = model.config_class
    if not config.model_type or known.get(config.model_type, (config,))[0].__name__ != config.__name__:
        raise ModelError(f"{model.__name__} has no unique model_type", "Give its config_class a new one.")
    AutoConfig.register(config.model_type, config, exist_ok=config.model_type in known)
    AutoModel.register(config, model, exist_ok=True)
    AutoProcessor.register(config, processor, exist_ok=True)
    AutoFeatureExtractor.register(config, CTVolumeProcessor, exist_ok=True)
    known.add(config.model_type, Classes(config, model, processor))
    CLASSES.update({part.__name__: part for part in (config, model, processor)})
