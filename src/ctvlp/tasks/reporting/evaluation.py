"""Measuring a reporter."""

from typing import Any

from ctvlp.core.files import StrPath
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.evaluator import Evaluator
from ctvlp.tasks.reporting.predictor import REPORTS_AT_ONCE, ReportWriter


class ReporterEvaluator(Evaluator):
    default_batch_size = REPORTS_AT_ONCE

    @classmethod
    def missing_truth(cls, config: Any, cohort: Cohort, source: StrPath) -> tuple[str, str] | None:
        return None if cohort.reports else ("no reports", "Add a `report` column.")

    def predict(self) -> None:
        writer, rows = ReportWriter(self.model, self.processor), self.cohort.rows.select(self.cohort.reported)
        # Greedy whatever the checkpoint prefers, so that a report depends on its scan alone.
        self.predictions.reports = self.map_scans(lambda scans: writer.write(scans, do_sample=False), rows)
        self.predictions.target_text = self.processor.target_text
        self.predictions.facts["generation"] = {"findings": list(self.processor.settings.findings)}
