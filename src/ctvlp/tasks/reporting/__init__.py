"""Report generation: a causal language model that reads a scan."""

from ctvlp.inference.pipeline import if_found
from ctvlp.inference.task import Task, register_task
from ctvlp.tasks.reporting.configuration_reporter import CTReporterConfig
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.pipeline import CTReportGenerationPipeline
from ctvlp.tasks.reporting.processing_reporter import CTReporterProcessor

_MEMORISING = "A report generator can memorise its training text and write it out again, patients' details included."

register_task(
    Task(
        pipeline=CTReportGenerationPipeline,
        processor=CTReporterProcessor,
        job=f"{__name__}.job:ReporterJob",
        evaluator=f"{__name__}.evaluation:ReporterEvaluator",
        default_model=lambda: if_found("ctvlp/t3d-reporter"),
        hub_task="image-to-text",
        purpose="This model drafts reports, with a language model on its image side.",
        limits=(
            "Its reports are machine drafts: they can state findings that are absent and omit those that are present.",
            _MEMORISING,
        ),
        card_metrics={"generation": "bleu_4|rouge_l|meteor|cider_d|bertscore_f1|clinical_f1|crg"},
        privacy_warning=f"{_MEMORISING} Share it only with people who may read the reports that it was trained on.",
        needs_wordnet=True,
    )
)

__all__ = ["CTReporterConfig", "CTReporterModel", "CTReporterProcessor"]
