"""Models that score labels: their pipeline, and a score as a function of the voxels, which a heat map explains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ctvlp.core.files import StrPath
from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.inference.task import Task, task_of
from ctvlp.inference.zero_shot import Prompts
from ctvlp.models.contrastive.modeling_contrastive import ContrastiveModel
from ctvlp.models.loading import require_kind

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
    task = scoring_task(model.config)
    options = {"decisions": True} if "decisions" in task.pipeline.options else {}
    return task.pipeline(model, processor, task=task.name, device=model.device, **options)
