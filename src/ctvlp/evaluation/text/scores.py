"""Every report metric from one call, kept as statistics that can be weighted again."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ctvlp.core.files import StrPath
from ctvlp.core.progress import Stages, unwatched
from ctvlp.errors import InputError, InputWarning
from ctvlp.evaluation.text.bertscore import BertScorer, as_scorer
from ctvlp.evaluation.text.clinical import as_findings, clinical
from ctvlp.evaluation.text.external import PACKAGES, external, why_not_run
from ctvlp.evaluation.text.meteor import meteor
from ctvlp.evaluation.text.overlap import bleu, cider_d, rouge, tokens_13a, vlm3d
from ctvlp.evaluation.text.pairs import Measure, Metrics, as_pairs, scored_pairs
from ctvlp.labellers import LabellerSource, load_labeller
from ctvlp.models.text_reader import Device

DEFAULT_METRICS = ("bleu", "rouge", "meteor", "cider", "clinical", "crg")
"""Those that need no model."""
REPORT_METRICS = (*DEFAULT_METRICS, "vlm3d", "bertscore", *PACKAGES)


@dataclass(eq=False, repr=False)
class TextScores:
    """The result of `score_reports`.

    Attributes:
        per_pair: A row for each pair, in the order given; NaN where a score is undefined.
        per_finding: The clinical scores and counts of each finding.
        notes: How the scores were made, what was left out and what was not run.
    """

    per_pair: pd.DataFrame
    per_finding: pd.DataFrame
    notes: list[str]
    _measures: list[Measure]
    _rows: list[int]  # of the pairs that have a reference

    def metrics(self, weights: ArrayLike | None = None) -> Metrics:
        """Each metric, or None where it is undefined. `weights` counts each pair: a resample, or a subgroup's mask."""
        total = len(self.per_pair)
        counts = np.ones(total) if weights is None else np.asarray(weights, dtype=np.float64)
        if counts.shape != (total,) or not (np.isfinite(counts) & (counts == abs(counts.round()))).all():
            raise InputError("the weights do not fit", f"Give {total:,} whole numbers, none negative.")
        summaries = (measure.summarise(counts[self._rows] @ measure.statistics) for measure in self._measures)
        return {name: value for summary in summaries for name, value in summary.items()}


def score_reports(
    candidates: Iterable[str],
    references: Iterable[str],
    *,
    clinical_references: Iterable[str] | None = None,
    findings: Iterable[str] | None = None,
    labeller: LabellerSource = None,
    bertscore_model: StrPath | BertScorer | None = None,
    bertscore_layer: int | None = None,
    wordnet: StrPath | Literal[False] | None = None,
    metrics: Iterable[str] | None = None,
    device: Device = None,
    stages: Stages = unwatched,
) -> TextScores:
    """Compare generated reports with the true ones, one for one. A pair with an empty reference is left out.

    Args:
        candidates: The generated reports.
        references: The true ones, in the same order.
        clinical_references: The whole true reports, if `references` were trimmed. The true findings come from these.
        findings: What the clinical scores count. By default CT-RATE's 18, or all of a classifier's labels.
        labeller: A labeller's name or instance, a `Vocabulary` or its YAML file, or a text classifier's folder or
            repo id.
        bertscore_model: The folder or repo id of a text encoder. Giving it adds BERTScore.
        bertscore_layer: By default the layer that BERTScore's authors chose for that model, or else the last.
        wordnet: WordNet's folder or zip file, or False for METEOR without synonyms. By default it is looked for.
        metrics: Some of `REPORT_METRICS`, in place of `DEFAULT_METRICS`.
        device: Where a classifier and BERTScore's model run. By default a GPU, if there is one.
        stages: Opens a progress callback for each stage.

    Returns:
        The scores: as a whole, for each pair and for each finding.

    Example:
        ```python
        score_reports(["No emphysema."], ["Mild emphysema."]).metrics()["clinical_f1"]  # 0.0
        ```
    """
    written, true = as_pairs(candidates, references)
    whole = true if clinical_references is None else as_pairs(written, clinical_references)[1]
    names, findings = chosen_metrics(metrics, bertscore_model), as_findings(findings)
    by_row = scored_pairs(written, true)
    rows, pairs, notes = list(by_row), list(by_row.values()), []
    if len(pairs) < len(true):
        notes.append(f"Pairs left out because the reference is empty: {len(true) - len(pairs):,} of {len(true):,}.")
        warnings.warn(notes[0], InputWarning, stacklevel=2)
    if empty := sum(not candidate for candidate, _ in pairs):
        notes.append(f"Empty candidates, which are scored and earn nothing: {empty:,} of {len(pairs):,}.")

    # Whatever may fail to load does so before the slow work.
    reader = load_labeller(labeller, device=device) if names & {"clinical", "crg"} else None
    scorer = as_scorer(bertscore_model, bertscore_layer, device) if "bertscore" in names else None

    tokens = tokens_13a(pairs) if names & {"bleu", "meteor", "cider"} else []
    measures = [bleu(tokens)] if "bleu" in names else []
    measures += [rouge(pairs)] if "rouge" in names else []
    measures += [meteor(tokens, wordnet)] if "meteor" in names else []
    measures += [cider_d(tokens)] if "cider" in names else []
    measures += vlm3d(pairs) if "vlm3d" in names else []
    if scorer:
        with stages("BERTScore") as progress:
            measures.append(scorer.measure(pairs, progress))
    notes += [note for measure in measures for note in measure.notes]
    per_finding = pd.DataFrame()
    if reader:
        texts = [candidate for candidate, _ in pairs] + [whole[row] for row in rows]
        with stages("Labelling reports") as progress:
            by_findings, label_notes, per_finding = clinical(texts, reader, findings, progress)
        measures += [measure for name, measure in by_findings.items() if name in names]
        notes += label_notes
    measures += [external(name, pairs) for name in PACKAGES if name in names]

    if names | {"crg"} >= set(DEFAULT_METRICS):
        notes += [] if scorer else ["BERTScore was not run: no model was given for it."]
        notes += [why_not_run(name) for name in PACKAGES if name not in names]
    columns = {name: values for measure in measures for name, values in measure.per_pair.items()}
    return TextScores(pd.DataFrame(columns, index=rows).reindex(range(len(true))), per_finding, notes, measures, rows)


def chosen_metrics(metrics: Iterable[str] | None, bertscore_model: object) -> set[str]:
    names = set(DEFAULT_METRICS if metrics is None else [metrics] if isinstance(metrics, str) else metrics)
    if bertscore_model is not None:
        names.add("bertscore")
    if not names or not names <= set(REPORT_METRICS):
        unknown = sorted(map(str, names - set(REPORT_METRICS)))
        cause = f"{unknown[0]!r} is not a report metric" if unknown else "no metric was named"
        raise InputError(cause, f"Choose among {', '.join(REPORT_METRICS)}.")
    for title, module in (package for name, package in PACKAGES.items() if name in names):
        if not find_spec(module):
            remedy = "Install it, or write the pairs with export_pairs and score them in an environment that has it."
            raise InputError(f"{title} needs the {module} package", remedy)
    return names
