"""From a recipe to a processor and a model, new or continued."""

import logging
from collections.abc import Sequence
from dataclasses import fields

import torch
from transformers import BertTokenizer

from ctvlp.core.files import StrPath
from ctvlp.data.manifest.columns import column_key
from ctvlp.errors import ModelError, RecipeError
from ctvlp.inference import load_config, load_model, load_processor
from ctvlp.models import ContrastiveModel, ContrastiveProcessor
from ctvlp.models.backbones import backbone_class
from ctvlp.models.backbones.text import load_text_config, token_limit
from ctvlp.models.contrastive.configuration_contrastive import ContrastiveConfig
from ctvlp.models.contrastive.modeling_contrastive import RANDOM_TOWER
from ctvlp.models.losses.base import settings_of
from ctvlp.models.pretrained import load_tokenizer
from ctvlp.training.recipes import Recipe, Settings, merge
from ctvlp.volumes import CTVolumeProcessor
from ctvlp.volumes.processor import SETTING_TYPES

logger = logging.getLogger(__name__)

_FROM_THE_RECIPE = ("freeze_vision", "freeze_text", "micro_batch_size")
"""A continued run takes these from the recipe, not from the checkpoint: they describe a run, not a model."""
_LOCAL_PATHS = ("labeller", "knowledge_model")
"""A saved processor leaves these out if they name a folder, so a resumed run takes them from the recipe."""


def build_grid(recipe: Recipe) -> CTVolumeProcessor:
    return CTVolumeProcessor(**_only(recipe.processor, list(SETTING_TYPES)))


def continued_grid(saved: ContrastiveProcessor, changes: Settings) -> CTVolumeProcessor:
    settings = merge(saved.feature_extractor.settings(), _only(changes, list(SETTING_TYPES)))
    grid = CTVolumeProcessor(**settings, regions=saved.feature_extractor.regions)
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


def plan_model(
    recipe: Recipe, findings: Sequence[str], start: StrPath | None = None
) -> tuple[ContrastiveConfig, ContrastiveProcessor]:
    """The config and the processor that a run would have, without loading a tower. New towers keep default configs."""
    if start is not None:
        return _continued(recipe, findings, start)
    processor = build_processor(recipe, findings, needs_text=False)
    settings = {name: value for name, value in recipe.model.items() if name not in recipe.classes.config.sub_configs}
    config = recipe.classes.config(**settings | _shared(processor))
    return config, processor.use_loss_terms(config)


def build_new(recipe: Recipe, findings: Sequence[str]) -> tuple[ContrastiveModel, ContrastiveProcessor]:
    processor = build_processor(recipe, findings)
    settings = recipe.model | _shared(processor)
    vision = recipe.classes.config.vision_settings(settings.get("vision_config"))
    grid = processor.feature_extractor
    settings["vision_config"] = backbone_class(vision["model_type"]).for_grid(grid.shape, grid.num_channels) | vision
    model = recipe.classes.model.from_towers(recipe.towers["text"], recipe.towers.get("vision"), **settings)
    return _checked(model), processor.use_loss_terms(model.config)


def build_continued(
    recipe: Recipe, findings: Sequence[str], source: StrPath
) -> tuple[ContrastiveModel, ContrastiveProcessor]:
    config, processor = _continued(recipe, findings, source)
    if recipe.user_settings.get("towers"):
        logger.warning("`towers` is not used with --from: both towers come from the checkpoint.")
    return _checked(load_model(source, config, dtype=torch.float32)), processor


def build_resumed(
    recipe: Recipe, checkpoint: StrPath, start: StrPath | None
) -> tuple[ContrastiveModel, ContrastiveProcessor]:
    """An unfinished run keeps the config, processor and concepts of its checkpoint, whatever today's defaults are.

    With `start`, the weights are that model's until `Trainer` loads the checkpoint, so that it can be measured.
    """
    config = load_config(checkpoint)
    config.update(_run_settings(recipe, config))
    processor = load_processor(checkpoint, **_only(recipe.processor, _LOCAL_PATHS))
    # Saving sorts the loss terms by name, and their order decides the random draws.
    user_model = recipe.user_settings.get("model", {})
    stated = recipe.model if start is None else merge(load_config(start).to_dict(), user_model)
    for holder in (config, processor.settings):
        holder.loss_terms = _only(holder.loss_terms, [*stated.get("loss_terms", ()), *holder.loss_terms])
    # Scans are read as at the first step, not for the regions that training has recorded since.
    processor.feature_extractor.regions = () if start is None else load_processor(start).feature_extractor.regions
    dtypes = {name: getattr(config, name).dtype for name in config.sub_configs}
    model = load_model(checkpoint if start is None else start, config, dtype=torch.float32)
    for name, dtype in dtypes.items():  # loading stamps them, and the saved config should equal an unbroken run's
        getattr(model.config, name).dtype = dtype
    return model, processor


def _continued(
    recipe: Recipe, findings: Sequence[str], source: StrPath
) -> tuple[ContrastiveConfig, ContrastiveProcessor]:
    """A model keeps its config, processor and findings. It gains `findings`, and what the user set."""
    config, saved = load_config(source, ContrastiveModel), load_processor(source)
    if config.model_type != recipe.method:
        remedy = "Continue it with that method's recipe, or borrow its vision tower with --set towers.vision=MODEL."
        cause = f"is a {config.model_type} model, and the recipe trains {recipe.method}"
        raise ModelError(cause, remedy, source=source)
    user_model, user_processor = recipe.user_settings.get("model", {}), recipe.user_settings.get("processor", {})
    kept = dict(vars(saved.settings))
    spellings = {column_key(name): name for name in (*findings, *kept["findings"])}
    findings = [spellings[column_key(name)] for name in findings]
    if (all_findings := list(dict.fromkeys([*kept["findings"], *findings]))) != kept["findings"]:
        for name in saved.derived_from_findings:
            del kept[name]
    settings = merge(kept, _processor_settings(recipe, user_processor, user_model, all_findings))
    processor = type(saved)(continued_grid(saved, user_processor), saved.tokenizer, **settings)
    processor.concepts = saved.concepts
    changes = _run_settings(recipe, config) | user_model
    config.update({name: changes.pop(name) for name in config.shorthands if name in changes})
    config = type(config)(**merge(config.to_dict(), changes) | _shared(processor))
    if findings and (labels := config.loss_terms.get("labels")):  # only this run's findings have columns
        config.loss_terms["labels"] = settings_of(labels) | {"findings": findings}
    return config, processor.use_loss_terms(config)


def _run_settings(recipe: Recipe, config: ContrastiveConfig) -> Settings:
    return _only({item.name: item.default for item in fields(config)} | recipe.model, _FROM_THE_RECIPE)


def _processor_settings(recipe: Recipe, processor: Settings, model: Settings, findings: Sequence[str]) -> Settings:
    settings = {"whole_report": recipe.saved_with_whole_reports}
    settings |= {name: value for name, value in processor.items() if name not in SETTING_TYPES}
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
