from collections.abc import Sequence
from typing import Any

from transformers import GenerationConfig

from ctvlp.inference.pipeline import ScanPipeline
from ctvlp.tasks.reporting.modeling_reporter import CTReporterModel
from ctvlp.tasks.reporting.predictor import REPORTS_AT_ONCE, ReportWriter, as_draft
from ctvlp.volumes import Resampled

_SETTINGS = [name for name in vars(GenerationConfig()) if not name.startswith(("_", "transformers_"))]


class CTReportGenerationPipeline(ScanPipeline):
    """``[{"generated_text": ...}]`` for each scan. The text's first line marks it as a machine's draft.

    Args:
        prompt: An instruction in place of the one that the model was trained with.
        generate_kwargs: Keywords for `generate`. A `streamer`, and any field of `GenerationConfig` (`num_beams`,
            `do_sample`, `max_new_tokens`, `num_return_sequences`), may also be given directly.

    Example:
        ```python
        pipeline("ct-report-generation", model="reporter")("scan.nii.gz", num_beams=4)[0]["generated_text"]
        ```
    """

    model_class = CTReporterModel
    default_batch_size = REPORTS_AT_ONCE
    options = ("prompt", "generate_kwargs", "generation_config", "streamer", *_SETTINGS)

    def _forward(
        self, scans: Sequence[Resampled], generate_kwargs: dict[str, Any] | None = None, **options: Any
    ) -> list[list[dict[str, str]]]:
        options = {"tokenizer": self.processor.tokenizer} | options | (generate_kwargs or {})  # for stop_strings
        reports = ReportWriter(self.model, self.processor).write(scans, **options)
        drafts, each = [{"generated_text": as_draft(report)} for report in reports], len(reports) // len(scans)
        return [drafts[start : start + each] for start in range(0, len(drafts), each)]
