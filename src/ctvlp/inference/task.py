"""A task is a kind of model, with the ways to train it, run it, measure it and describe it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import Tensor
from transformers import AutoModel
from transformers.pipelines import PIPELINE_REGISTRY

from ctvlp.core.files import StrPath
from ctvlp.core.registry import Registry
from ctvlp.errors import ModelError
from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.base.processing_base import ScanProcessor
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.loading import require_kind
from ctvlp.models.registry import HEADS, RECIPES, register_classes


@dataclass(frozen=True, kw_only=True)
class Task:
    """All that differs between classifying, reporting, segmenting and whatever else a model is trained to do.

    `job`, `evaluator` and `target` may be given as `"module:Class"`, to be imported when they are needed.

    Args:
        pipeline: Runs the model on scans. Its `model_class` is the task's model, whose config names the task
            (`pipeline = "ct-age"`) and its recipe (`recipe = "age"`).
        processor: The model's processor. None if it depends on the method.
        job: A `TrainingJob`, which chooses the rows and builds the model for `ctvlp train`.
        evaluator: An `Evaluator`, which runs the model for `ctvlp evaluate`.
        recipe: A YAML file that `ctvlp train` then finds by its name.
        target: A `Target`, if the model scores labels: `ctvlp classify` and `ctvlp explain` then take it.
        default_model: Names the model for a `pipeline(...)` call that gives none.
        hub_task: The card's `pipeline_tag`.
        purpose: The card's sentence on what the model does.
        limits: The card's sentences on what it does not.
        card_metrics: For each key of metrics.json, a regular expression for the dotted names that the card shows.
        privacy_warning: Shown before such a model is uploaded.
        needs_wordnet: `ctvlp fetch` bundles WordNet, for METEOR.

    Example:
        >>> register_task(Task(pipeline=AgePipeline, processor=AgeProcessor, job=AgeJob, evaluator=AgeEvaluator))
    """

    pipeline: type[ScanPipeline]
    processor: type[ScanProcessor] | None
    job: type | str
    evaluator: type | str
    recipe: StrPath | None = None
    target: type | str | None = None
    default_model: Callable[[], str | None] = lambda: None
    hub_task: str = "other"
    purpose: str = ""
    limits: tuple[str, ...] = ()
    card_metrics: Mapping[str, str] = field(default_factory=lambda: {"means": ".*"})
    privacy_warning: str = ""
    needs_wordnet: bool = False

    @property
    def name(self) -> str:
        """The name that `transformers.pipeline` takes."""
        return self.pipeline.model_class.config_class.pipeline

    def load(self, part: str) -> Any:
        """The class that `job`, `evaluator` or `target` stands for."""
        given = getattr(self, part)
        return resolve_name(given) if isinstance(given, str) else given


TASKS: Registry[Task] = Registry("task")


def register_task(task: Task) -> None:
    """Make a task known to the Auto classes, `pipeline` and the commands.

    Args:
        task: Its parts.

    Example:
        >>> register_task(Task(pipeline=AgePipeline, processor=AgeProcessor, job=AgeJob, evaluator=AgeEvaluator))

        `examples/task.py` has these parts, for a task that estimates a number from a scan.
    """
    model = task.pipeline.model_class
    if task.name in TASKS and TASKS[task.name].pipeline.model_class.__name__ != model.__name__:
        raise ModelError(f"{model.__name__} has no task of its own", 'Set `pipeline = "ct-NAME"` in its config class.')
    if task.processor:
        register_classes(model, task.processor, HEADS)
    if task.recipe:
        RECIPES.add(Path(task.recipe).stem, Path(task.recipe))
    register_pipeline(task.name, task.pipeline, task.default_model)
    TASKS.add(task.name, task)


def task_of(config: Any) -> Task:
    """The task of a config, or of its class."""
    return TASKS.find(config.pipeline)


def register_pipeline(name: str, pipeline: type[ScanPipeline], default_model: Callable[[], str | None]) -> None:
    default = {"model": _DefaultModel(name, default_model)}
    PIPELINE_REGISTRY.register_pipeline(name, pipeline, AutoModel, default, "multimodal")


@dataclass
class _DefaultModel:
    """Stands for a task's (model, revision), which transformers unpacks only when it is given no model."""

    task: str
    find: Callable[[], str | None]

    def __iter__(self) -> Iterator[str]:
        if (name := self.find()) is None:
            remedy = f'Give one: pipeline("{self.task}", model=FOLDER). `ctvlp train` writes such a folder.'
            raise ModelError(f"{self.task} has no default model here", remedy)
        return iter((name, "main"))


DEFAULT_THRESHOLD = 0.5
"""Where metrics such as F1 cut the scores, if no threshold was fitted. No result about a scan is decided by it."""

LogOdds = Callable[[Tensor], Tensor]
"""From `pixel_values` to a value for each scan."""


@dataclass
class Target:
    """A task whose models score labels extends this."""

    model: Any
    processor: Any

    def label(self, label: str, prompts: Prompts | None) -> str:
        """The label as the model spells it. One that it cannot score is refused."""
        raise NotImplementedError

    def notes(self, label: str, force: bool) -> list[str]:
        """The doubts about a label. One that the model did not learn is refused, unless it is forced."""
        return []

    def log_odds(self, label: str, prompts: Prompts | None) -> LogOdds:
        """The label's score before its sigmoid and any calibration, as a function that gradients flow through."""
        raise NotImplementedError

    def score(self, label: str, log_odds: LogOdds, pixel_values: Tensor) -> float:
        """What the task's pipeline gives for one scan."""
        return log_odds(pixel_values).sigmoid().item()


def scores_labels(config: Any) -> bool:
    """Whether a model scores labels, as a zero-shot model or a classifier does."""
    return hasattr(config, "pipeline") and task_of(config).target is not None


def scoring_task(config: Any, source: StrPath | None = None) -> Task:
    """The task of a model that scores labels. Any other model is refused."""
    if not scores_labels(config):
        require_kind(config, ContrastiveModel, source)
    return task_of(config)


def scoring_pipeline(model: Any, processor: Any = None) -> ScanPipeline:
    """The pipeline of a loaded zero-shot model or classifier, which makes calls by the model's thresholds."""
    return pipeline_of(scoring_task(model.config), model, processor)


def pipeline_of(task: Task, model: Any, processor: Any = None, **options: Any) -> ScanPipeline:
    """A task's pipeline on the model's device. If it can make calls by the model's thresholds, it does."""
    options |= {"decisions": True} if "decisions" in task.pipeline.options else {}
    return task.pipeline(model, processor, task=task.name, device=model.device, **options)
