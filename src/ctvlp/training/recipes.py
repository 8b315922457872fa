"""A recipe: a method, its towers, its sizes and how to train it."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml
from transformers import PreTrainedConfig, TrainingArguments

from ctvlp.core.files import StrPath
from ctvlp.core.validation import MAX_YAML_DEPTH, parse_yaml, read_yaml, record, require_format, validate
from ctvlp.data.dataset.collator import Augmentation
from ctvlp.errors import RecipeError
from ctvlp.models.backbones import backbone_class
from ctvlp.models.registry import HEADS, METHODS, RECIPES, Classes
from ctvlp.volumes.processor import SETTING_TYPES

Settings = dict[str, Any]

FORMAT_VERSION = 3
RECIPE_FILE = "recipe.yaml"
DEFAULT_PRESET = "paper"
PAPER_PRESETS = ("paper", "full")
SECTIONS = ("towers", "model", "processor", "data", "training")
_TRAINING_TYPES = {
    "global_batch_size": int | None,
    "dataloader_memory_gb": float | None,
    "save_minutes": float | None,
    "text_learning_rate": float | None,
    "bf16": bool | str,
}
ADAPT_PRESET = "adapt"
ADAPTING_TYPES = {"freeze_early_layers": float, "freeze_batch_norm": bool, "compare_with_start": bool}
"""The `training` settings of a method that goes on from a trained model. The job reads them, and not the trainer."""
_BATCH_SIZES = ("global_batch_size", "per_device_train_batch_size")
_SECTION_TYPES = dict.fromkeys(SECTIONS, Any)
_FILE_TYPES = {"method": str, "extends": str, "preset": str, "presets": dict, "format_version": int}

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
CONFIGS = _PACKAGE / "hub_configs" if (_PACKAGE / "hub_configs").is_dir() else _PACKAGE.parents[1] / "hub_configs"


@dataclass
class DataSettings:
    """The `data` section.

    Args:
        findings: What the model scores by default and gets thresholds for, and what the statement and label losses
            teach. By default the manifest's finding columns, or else CT-RATE's 18.
        fraction: The share of training patients to use. A smaller share is part of every larger one.
        sampler: "random", or "shared_finding" for batches in which patients have findings in common.
        skip_bad_scans: Go on past a scan that cannot be read, and count it.
    """

    findings: list[str] | str | None = None
    fraction: float = 1.0
    sampler: str = "random"
    skip_bad_scans: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.findings, str):
            self.findings = [name.strip() for name in self.findings.split(",")]
        if not all(name.strip() for name in self.findings or ()):
            raise RecipeError("holds a blank name", "Name each finding, or leave it out.", source="data.findings")
        if not 0 < self.fraction <= 1:
            raise RecipeError(f"cannot be {self.fraction}", "Give more than 0 and at most 1.", source="data.fraction")
        if self.sampler not in ("random", "shared_finding"):
            raise RecipeError(f"cannot be {self.sampler!r}", "Use random or shared_finding.", source="data.sampler")


@dataclass
class Recipe:
    """A recipe with its preset and every override applied."""

    method: str
    preset: str
    towers: Settings
    model: Settings
    processor: Settings
    data: DataSettings
    training: Settings
    user_settings: Settings = field(default_factory=dict, compare=False)
    """What the user gave, as opposed to what ships with the library. Only this may change a checkpoint's config."""
    in_format_1: "Recipe | None" = field(default=None, compare=False, repr=False)
    """This recipe with format 1's presets, if they differ. An unfinished run of that format resumes with it."""
    saved_with_whole_reports: bool = field(default=False, compare=False, repr=False)
    """Whether a run of format 1 or 2 saved this recipe. `processor.whole_report` then defaults to true, as it was."""

    @property
    def classes(self) -> Classes:
        return {**METHODS, **HEADS}[self.method]

    @property
    def trainer_settings(self) -> Settings:
        """Without `push_to_hub`: `train` uploads the finished model, where `Trainer` would upload its whole folder."""
        return {name: value for name, value in self.training.items() if name not in (*ADAPTING_TYPES, "push_to_hub")}

    def to_yaml(self) -> str:
        settings = {name: value for name, value in asdict(self).items() if name in ("method", "preset", *SECTIONS)}
        return yaml.safe_dump({"format_version": FORMAT_VERSION, **settings}, sort_keys=False, allow_unicode=True)


def load_recipe(
    name: StrPath, preset: str | None = None, assignments: Sequence[str] = (), *, fallback_preset: str | None = None
) -> Recipe:
    """Resolve a recipe's name or YAML file at a preset, then apply ``SECTION.NAME=VALUE`` assignments.

    Args:
        name: A shipped recipe, such as "t3d", or a file. One that states format 1 gets that format's presets.
        preset: By default the file's, or else `fallback_preset`, or else "paper".
        assignments: As `--set`.
        fallback_preset: Ignored if the recipe has no such preset.

    Returns:
        The `Recipe`, with every section checked.

    Example:
        >>> load_recipe("t3d", "small", ["model.num_crops=2"]).model["num_crops"]
        2
    """
    path = _locate(str(name), Path())
    files = _lineage(path, as_format_1=False)
    preset = _chosen_preset(list(files.values()), preset, fallback_preset)
    recipe = _resolve(files, preset, assignments, as_format_1=False)
    earlier = _resolve(_lineage(path, as_format_1=True), preset, assignments, as_format_1=True)
    if any(settings.get("format_version") == 1 for settings in files.values()):
        return earlier
    return recipe if earlier == recipe else replace(recipe, in_format_1=earlier)


def _chosen_preset(files: Sequence[Settings], asked: str | None, fallback: str | None) -> str:
    shared = sorted(path.stem for path in CONFIGS.glob("presets/*.yaml"))
    known = [name for name in shared if name != ADAPT_PRESET or files[0].get("method") not in HEADS]
    known += [name for settings in files for name in settings.get("presets", {})]
    stated = [settings["preset"] for settings in files if "preset" in settings]
    if "format_version" in files[0]:  # a resolved recipe holds all that its preset set, whatever that was called
        known += stated[:1]
    default = fallback if fallback and fallback in known else DEFAULT_PRESET
    preset = asked or (stated[-1] if stated else default)
    if preset not in known:
        raise RecipeError(f"there is no preset {preset!r}", f"Use one of {', '.join(map(str, dict.fromkeys(known)))}.")
    return preset


def _resolve(files: dict[Path, Settings], preset: str, assignments: Sequence[str], as_format_1: bool) -> Recipe:
    """Each file and then its block of `presets`, the root first; the shared preset; and the assignments."""
    layers: list[tuple[Settings, bool]] = []  # each with whether the user wrote it
    for path, settings in files.items():
        for block in (settings, settings.get("presets", {}).get(preset) or {}):
            layers.append((_sections(block), path not in _shipped().values()))
    layers += [(_parse_assignment(assignment), True) for assignment in assignments]

    root, shared = next(iter(files.values())), CONFIGS / "presets" / f"{preset}.yaml"
    was_saved = root.keys() >= {"format_version", "preset", *SECTIONS}
    # To a saved run, today's preset would add terms that it did not have.
    is_complete = was_saved and root["towers"] and root["preset"] == preset and not as_format_1
    if shared.is_file() and root.get("method") not in HEADS and not is_complete:
        # The shared preset resizes the root recipe, unless that was written for this preset already.
        layers.insert(0 if root.get("preset") == preset else 1, (_sections(_read(shared, as_format_1)), False))

    settings = merge({section: {} for section in SECTIONS}, *(layer for layer, _ in layers))
    _check(settings, list(files)[-1])
    settings["training"] = _with_one_batch_size(settings["training"], [layer for layer, _ in layers])
    settings["data"] = DataSettings(**settings["data"])
    by_user = merge({}, *(layer for layer, is_users in layers if is_users))
    is_whole = was_saved and root["format_version"] < 3
    return Recipe(preset=preset, user_settings=by_user, saved_with_whole_reports=is_whole, **settings)


def _with_one_batch_size(training: Settings, layers: Sequence[Settings]) -> Settings:
    """Of `global_batch_size` and `per_device_train_batch_size`, keep the one that was set last."""
    stated: list[str] = []
    for section in (layer["training"] for layer in layers if isinstance(layer.get("training"), dict)):
        stated = [name for name in _BATCH_SIZES if section.get(name) is not None] or stated
    if len(stated) > 1:
        raise RecipeError(f"states both {' and '.join(stated)}", "Keep one of them.", source="training")
    return {name: value for name, value in training.items() if name in stated or name not in _BATCH_SIZES}


def _sections(settings: Settings) -> Settings:
    return {key: settings[key] for key in ("method", *SECTIONS) if settings.get(key) is not None}


def _shipped() -> dict[str, Path]:
    return {path.stem: path.resolve() for path in [*sorted((CONFIGS / "recipes").glob("*.yaml")), *RECIPES.values()]}


def _locate(name: str, folder: Path) -> Path:
    if name in _shipped():
        return _shipped()[name]
    if not os.path.isfile(folder / name):  # noqa: PTH113 (unlike Path.is_file, it never raises)
        remedy = f"Use a YAML file, or {', '.join(_shipped())}."
        raise RecipeError("is neither a recipe's name nor a file", remedy, source=name)
    return (folder / name).resolve()


def _lineage(path: Path, as_format_1: bool) -> dict[Path, Settings]:
    """A recipe and those that it extends, the root first."""
    files: dict[Path, Settings] = {}
    while path not in files:
        settings = _read(path, as_format_1)
        _require_types(settings, _FILE_TYPES | dict.fromkeys(SECTIONS, dict | None), source=path)
        require_format(settings.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path, RecipeError)
        for name, block in settings.get("presets", {}).items():
            _require_types(block or {}, _SECTION_TYPES, f"presets.{name}", path)
        files = {path: settings} | files
        if "extends" not in settings:
            return files
        path = _locate(settings["extends"], path.parent)
    raise RecipeError("extends itself", "End the chain at a recipe that names its `method`.", source=path)


def _check(settings: Settings, source: Path) -> None:
    if settings.get("method") not in {**METHODS, **HEADS}:
        remedy = f"Add `extends: t3d`, or a `method` out of {', '.join(METHODS)}; another package's must be installed."
        raise RecipeError(f"the method {settings.get('method')!r} is unknown", remedy, source=source)
    method = {**METHODS, **HEADS}[settings["method"]]
    inherited = {*_field_types(PreTrainedConfig), "trained_on", "untrained_terms", "format_version", "encoder_config"}
    model = _field_types(method.config, inherited) | dict.fromkeys(getattr(method.config, "shorthands", ()), float)
    parts = {name: dict | None for name in method.config.sub_configs if name in model}
    _require_types(settings["towers"], {name.removesuffix("_config"): str | None for name in parts}, "towers")
    _require_types(settings["model"], model | parts, "model")
    if "vision_config" in parts:
        vision = method.config.vision_settings(settings["model"].get("vision_config"))
        backbone = backbone_class(str(vision.pop("model_type")))
        _require_types(vision, _field_types(backbone.config_class, inherited), "model.vision_config")
    elsewhere = ("findings", "loss_terms", *method.processor.shared_with_config)  # given under `data` and `model`
    processor = _field_types(method.processor.settings_class, elsewhere)
    _require_types(settings["processor"], processor | SETTING_TYPES, "processor")
    _require_types(settings["processor"].get("augmentation", {}), _field_types(Augmentation), "processor.augmentation")
    _require_types(settings["data"], _field_types(DataSettings), "data")
    adapting = ADAPTING_TYPES if settings["method"] in METHODS else {}
    _require_types(settings["training"], _field_types(TrainingArguments) | _TRAINING_TYPES | adapting, "training")
    if not 0 <= (share := settings["training"].get("freeze_early_layers", 0)) <= 1:
        raise RecipeError(f"cannot be {share}", "Give a share from 0 to 1.", source="training.freeze_early_layers")
    if settings["training"].get("hub_token"):
        remedy = "Set HF_TOKEN, or run `hf auth login`."
        raise RecipeError("would be saved in the run's recipe, as plain text", remedy, source="training.hub_token")


def saved_preset(model: StrPath | None) -> str | None:
    """The preset that a model was trained with, if its folder says so."""
    path = Path(model or "") / RECIPE_FILE
    return _read(path, as_format_1=False).get("preset") if model and os.path.isfile(path) else None  # noqa: PTH113


def _read(path: Path, as_format_1: bool) -> Settings:
    """With `as_format_1`, a shipped file that has changed since is read as it was then."""
    archived = CONFIGS / "format_1" / path.parent.name / path.name
    is_archived = as_format_1 and path.resolve().parent.parent == CONFIGS.resolve() and archived.exists()
    settings = read_yaml(archived if is_archived else path, RecipeError)
    if not isinstance(settings, dict):
        raise RecipeError("is not a recipe", "Start it with a line such as `extends: t3d`.", source=path)
    return settings


def _parse_assignment(assignment: str) -> Settings:
    """``a.b=1`` as ``{"a": {"b": 1}}``."""
    key, equals, text = assignment.partition("=")
    if not equals or not 0 < key.count(".") < MAX_YAML_DEPTH:
        remedy = "Write SECTION.NAME=VALUE, such as training.learning_rate=1e-4."
        raise RecipeError("is not a setting", remedy, source=f"--set {assignment:.200}")
    value = parse_yaml(text, f"--set {key}", RecipeError)
    for part in reversed(key.strip().split(".")):
        value = {part: value}
    _require_types(value, _SECTION_TYPES)
    return value


def merge(base: Settings, *layers: Mapping[str, Any]) -> Settings:
    """Later layers win, key by key. A tower of another `model_type` replaces the earlier one whole."""
    merged = dict(base)
    for layer in layers:
        for key, value in layer.items():
            old = merged.get(key)
            if isinstance(value, dict) and isinstance(old, dict):
                kinds = {one["model_type"] for one in (old, value) if isinstance(one.get("model_type"), str)}
                value = value if len(kinds) > 1 else merge(old, value)
            merged[key] = value
    return merged


def _field_types(cls: type, left_out: Collection[str] = ()) -> dict[str, Any]:
    return {field.name: field.type for field in fields(cls) if field.init and field.name not in left_out}


def _require_types(settings: Any, types: Mapping[str, Any], name: str = "", source: Path | None = None) -> None:
    """Only the types of the settings that were given are compiled, as `TrainingArguments` has over a hundred."""
    given = {key: kind if isinstance(settings, dict) and key in settings else Any for key, kind in types.items()}
    validate(settings, record(given), source, name=name, error=RecipeError)
