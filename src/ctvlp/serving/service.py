"""The loaded models of a service, and the jobs that they can do."""

from collections.abc import Mapping
from typing import Any

from ctvlp.errors import ModelError
from ctvlp.inference.batch.jobs import classify_jobs, embed_job, report_job, segment_job
from ctvlp.inference.batch.table import Job
from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.inference.task import scoring_pipeline, task_of
from ctvlp.models import ContrastiveModel
from ctvlp.tasks.pretraining.pipeline import CTFeatureExtractionPipeline
from ctvlp.tasks.reporting.pipeline import CTReportGenerationPipeline
from ctvlp.tasks.segmentation.pipeline import CTSegmentationPipeline


class Service:
    """Keeps a pipeline for each thing that each model can do. Its methods take the options of the commands.

    Args:
        models: Loaded models, by their folders or repo ids.
    """

    def __init__(self, models: Mapping[str, Any]) -> None:
        self.pipelines: dict[str, dict[str, ScanPipeline]] = {"classify": {}, "report": {}, "embed": {}, "segment": {}}
        classifiers, reporters, embedders, segmenters = self.pipelines.values()
        for name, model in models.items():
            if task_of(model.config).target:
                scorer = classifiers[name] = scoring_pipeline(model)
                reporters[name] = CTReportGenerationPipeline(model, scorer.processor, device=model.device)
                if isinstance(model, ContrastiveModel) and model.config.has_shared_space:
                    embedders[name] = CTFeatureExtractionPipeline(model, scorer.processor, device=model.device)
            elif isinstance(model, CTReportGenerationPipeline.model_class):
                reporters[name] = CTReportGenerationPipeline(model, device=model.device)
            elif isinstance(model, CTSegmentationPipeline.model_class):
                segmenters[name] = CTSegmentationPipeline(model, device=model.device)
            else:
                raise ModelError("cannot classify, report, embed or segment", "Leave it out.", source=name)
        self.trained_reporters = reporters.keys() - classifiers.keys()

    def classify(self, model: str | None = None, **options: Any) -> list[Job]:
        return classify_jobs(self._chosen("classify", model), workers=1, **options)

    def report(self, model: str | None = None, **options: Any) -> list[Job]:
        """By default, the jobs of the trained reporters. If there is none, other models fill in a template."""
        chosen = self._chosen("report", model)
        names = [name for name in chosen if name in self.trained_reporters] or chosen
        return [report_job(name, chosen[name], workers=1, **options) for name in names]

    def embed(self, model: str | None = None, **options: Any) -> list[Job]:
        return [embed_job(name, one, workers=1, **options) for name, one in self._chosen("embed", model).items()]

    def dicom_jobs(self, **options: Any) -> list[Job]:
        """A job for each model, which saves an SR or a SEG. The `options` are for those that classify."""
        jobs = self.classify(**options) if self.pipelines["classify"] or options else []
        jobs += self.report() if self.trained_reporters else []
        jobs += [segment_job(name, one, as_seg=True, workers=1) for name, one in self.pipelines["segment"].items()]
        return jobs

    def _chosen(self, action: str, model: str | None) -> dict[str, ScanPipeline]:
        able = self.pipelines[action]
        if not able:
            raise ModelError(f"no model of this service can {action}", "Start `ctvlp serve` with one that can.")
        if model and model not in able:
            raise ModelError(f"cannot be {model!r}", f"To {action}, give {' or '.join(able)}.", source="model")
        return {model: able[model]} if model else able
