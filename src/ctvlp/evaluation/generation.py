"""Generated reports, measured beside those that the same model writes for other patients' scans."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ctvlp.core.progress import Stages
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.metrics.bootstrap import Floats, Key, Metrics, Sample
from ctvlp.evaluation.predictions import Predictions
from ctvlp.evaluation.text import DEFAULT_METRICS, score_reports
from ctvlp.evaluation.text.bertscore import as_scorer
from ctvlp.evaluation.text.meteor import find_wordnet
from ctvlp.evaluation.text.pairs import is_empty
from ctvlp.evaluation.text.scores import chosen_metrics
from ctvlp.labellers import load_labeller


class ReportJudge:
    """Measures every system against the same references and findings: those of the first reporter, if there is one."""

    def __init__(self, cohort: Cohort, stages: Stages) -> None:
        options = cohort.options
        # What cannot be loaded should fail now, not after the reports are written.
        metrics = chosen_metrics([*DEFAULT_METRICS, *options.report_metrics], options.bertscore_model)
        if cohort.reports:
            find_wordnet()
        self.labeller = labeller = load_labeller(options.labeller)
        scorer = as_scorer(options.bertscore_model) if "bertscore" in metrics else None
        self.score = partial(score_reports, labeller=labeller, bertscore_model=scorer, metrics=metrics, stages=stages)

    def add_scores(self, system: Predictions, systems: Sequence[Predictions], cohort: Cohort) -> None:
        """Score the system's reports, at the top and under `templated`, each also `shuffled`; and under `papers`."""
        if system.reports is None:
            return
        system.references = whole = cohort.reports
        findings = list(dict.fromkeys(label for name in cohort.findings for label in cohort.labels[name]))
        for reporter in systems:
            if trim := reporter.target_text:
                # A report that trimming would empty stays whole, or its pair would drop out of the clinical scores.
                system.references = [report if is_empty(text := trim(report)) else text for report in whole]
                findings = findings or reporter.facts["generation"]["findings"]
                break
        asked = findings if findings and self.labeller.takes_any_finding else None
        self.labeller.check(asked or self.labeller.default_findings)
        score, scores = partial(self.score, clinical_references=whole, findings=asked), system.report_scores
        drafts: dict[Key, list[str]] = {(): system.reports}
        if system.templated:
            drafts["templated",] = system.templated
        scores |= {path: score(texts, system.references) for path, texts in drafts.items()}
        system.notes += scores[()].notes
        # A report depends on its scan alone, so another patient's report is what the model writes for that scan.
        if (others := other_patients(cohort.table["patient"].iloc[cohort.reported], cohort.options.seed)) is not None:
            for path, texts in drafts.items():
                scores[*path, "shuffled"] = score([texts[row] for row in others], system.references)
        else:
            system.notes.append("There is no baseline from other patients' scans: only one patient has a report.")
        if changed := sum(a.split() != b.split() for a, b in zip(system.references, whole, strict=True)):
            scores["papers",] = score(system.reports, whole)
            system.notes.append(
                f"For the scores of wording, {changed:,} true reports are trimmed as in training; CT-CLIP's protocol "
                "keeps them whole. Clinical scores always take the findings of the whole report."
            )


def generation_metrics(system: Predictions, cohort: Cohort, sample: Sample) -> Metrics:
    """The figures of `report_scores`, and under `above_shuffled` their lead over another patient's scan."""

    def statistic(weights: Floats) -> Metrics:
        everyone = np.zeros((len(sample.patients), weights.shape[1]))
        everyone[sample.rows] = weights
        figures: Metrics = {}
        for path, scores in system.report_scores.items():
            draws = [scores.metrics(counts) for counts in everyone[cohort.reported].T]
            figures |= {(*path, name): np.array([draw[name] for draw in draws], np.float64) for name in draws[0]}
        return figures

    figures = sample.metrics(statistic)
    shuffled = {key[1]: values for key, values in figures.items() if key[0] == "shuffled"}
    return figures | {("above_shuffled", name): figures[name,] - values for name, values in shuffled.items()}


def other_patients(patients: pd.Series, seed: int) -> NDArray[np.integer] | None:
    """For each row, a row of another patient. None if there is only one patient."""
    codes, distinct = pd.factorize(patients)
    if len(distinct) < 2:
        return None
    rng = np.random.default_rng(seed)
    others = rng.permutation(len(codes))
    while (same := np.flatnonzero(codes[others] == codes)).size:
        others[same] = rng.integers(len(codes), size=len(same))
    return others
