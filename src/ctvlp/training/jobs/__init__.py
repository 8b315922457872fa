"""What differs between pretraining a method and training each head."""

from ctvlp.files import StrPath
from ctvlp.progress import Stages, unwatched
from ctvlp.training.jobs import classifier, reporter, segmenter  # noqa: F401
from ctvlp.training.jobs.base import HeadJob, Job
from ctvlp.training.jobs.pretraining import Pretraining
from ctvlp.training.recipes import Recipe


def job_for(
    recipe: Recipe, start: StrPath | None, stages: Stages = unwatched, local_towers: dict[str, str] | None = None
) -> Job:
    heads = {job.model_class.config_class.model_type: job for job in HeadJob.__subclasses__()}
    return heads.get(recipe.method, Pretraining)(recipe, start, stages, local_towers or {})


__all__ = ["Job", "job_for"]
