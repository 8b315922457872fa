"""From a recipe to a processor and a model, new or continued."""

import logging
from collections.abc import Sequence
from dataclasses import fields

import torch
from transformers import BertTokenizer

from ctvlp.core.files import StrPath
from ctvlp.errors import ModelError, RecipeError
from ctvlp.inference import load_config, load_model, load_processor
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.backbones import backbone_class
from ctvlp.models.backbones.text import load_text_config, load_tokenizer, token_limit
from ctvlp.models.contrastive.modeling_contrastive import RANDOM_TOWER
from ctvlp.training.recipes import Recipe, asks_for_statements
from ctvlp.training.settings import Settings, merge
from ctvlp.volumes import CTVolumeProcessor
from ctvlp.volumes.processor import SETTING_TYPES

logger = logging.getLogger(__name__)

_FROM_THE_RECIPE = ("freeze_vision", "freeze_text", "micro_batch_size")
"""A continued run takes these from the recipe, not from the checkpoint: they describe a run, not a model."""


def build_grid(recipe: Recipe) -> CTVolumeProcessor:
    return CTVolumeProcessor(**_only(recipe.processor, list(SETTING_TYPES)))


def continued_grid(saved: ContrastiveProcessor, changes: Settings) -> CTVolumeProcessor:
    grid = CTVolumeProcessor(**merge(saved.feature_extractor.settings(), _only(changes, list(SETTING_TYPES))))
    if grid.num_channels != (channels := saved.feature_extractor.num_channels):
        remedy = "Leave it out, or train a new model on that one's tower, with --set towers.vision=MODEL."
        cause = f"has {grid.num_channels} windows, and the model of --from takes {channels}"
        raise RecipeError(cause, remedy, source="processor.window")
    return grid


def build_processor(recipe: Recipe, findings: Sequence[str], needs_text: bool = True) -> ContrastiveProcessor:
    """Without `needs_text` it has an empty tokenizer, so that scans can be prepared where nothing can be downloaded."""
    settings = _processor_settings(recipe, recipe.processor, recipe.model, findings)
    settings = recipe.classes.processor.recipe_defaults | settings
    if not needs_text:
        return recipe.classes.processor(build_grid(recipe), BertTokenizer(), **settings)
    if not (text := recipe.towers.get("text")):
        raise RecipeError("names no text encoder", "Set it to a repo id or a folder.", source="towers.text")
    tokenizer = load_tokenizer(text)
    limit = token_limit(tokenizer, load_text_config(text))
    settings["max_text_length"] = min(settings.get("max_text_length") or limit, limit)
    return recipe.classes.processor(build_grid(recipe), tokenizer, **settings)


def model_settings(recipe: Recipe, processor: ContrastiveProcessor) -> Settings:
    """The recipe's `model` section, with what the processor has worked out."""
    return recipe.model | _shared(processor)


def build_new(recipe: Recipe, findings: Sequence[str]) -> tuple[ContrastiveModel, ContrastiveProcessor]:
    processor = build_processor(recipe, findings)
    settings = model_settings(recipe, processor)
    vision = recipe.classes.config.vision_settings(settings.get("vision_config"))
    grid = processor.feature_extractor
    settings["vision_config"] = backbone_class(vision["model_type"]).for_grid(grid.shape, grid.num_channels) | vision
    model = recipe.classes.model.from_towers(recipe.towers["text"], recipe.towers.get("vision"), **settings)
    return _checked(model), processor


def build_continued(
    recipe: Recipe, findings: Sequence[str], source: StrPath
) -> tuple[ContrastiveModel, ContrastiveProcessor]:
    """A checkpoint keeps its config and processor, but for the new findings and what the user set."""
    config, saved = load_config(source, ContrastiveModel), load_processor(source)
    if config.model_type != recipe.method:
        remedy = "Continue it with its own method's recipe, or borrow its vision tower with --set towers.vision=MODEL."
        raise ModelError(
            f"is a {config.model_type} model, and the recipe trains {recipe.method}", remedy, source=source
        )
    own_model, own_processor = recipe.own.get("model", {}), recipe.own.get("processor", {})
    if recipe.own.get("towers"):
        logger.warning("`towers` is not used with --from: both towers come from the checkpoint.")
    if config.loss_terms.get("concepts") and asks_for_statements(recipe.own) and "statement_weight" in recipe.model:
        named = _only(recipe.model, ("statement_weight", "overlap_weight"))  # as for a new model
        own_model = merge(named | {"loss_terms": {"concepts": 0}}, own_model)

    kept = dict(vars(saved.settings))
    if findings and list(findings) != kept["findings"]:
        for name in saved.derived_from_findings:
            del kept[name]
    settings = merge(kept, _processor_settings(recipe, own_processor, own_model, findings))
    processor = type(saved)(continued_grid(saved, own_processor), saved.tokenizer, **settings)
    processor.concepts = saved.concepts

    defaults = {item.name: item.default for item in fields(config)}
    run = _only(defaults | recipe.model, _FROM_THE_RECIPE)
    config = type(config)(**merge(config.to_dict(), run, own_model) | _shared(processor))
    return _checked(load_model(source, config, dtype=torch.float32)), processor


def _processor_settings(recipe: Recipe, processor: Settings, model: Settings, findings: Sequence[str]) -> Settings:
    settings = {name: value for name, value in processor.items() if name not in SETTING_TYPES}
    settings |= _only(model, recipe.classes.processor.shared_with_config)
    return settings | ({"findings": list(findings)} if findings else {})


def _shared(processor: ContrastiveProcessor) -> Settings:
    return _only(vars(processor.settings), processor.shared_with_config)


def _only(settings: Settings, names: Sequence[str]) -> Settings:
    return {name: settings[name] for name in names if name in settings}


def _checked(model: ContrastiveModel) -> ContrastiveModel:
    if model.has_random_frozen_tower:
        raise RecipeError(*RANDOM_TOWER)
    return model
