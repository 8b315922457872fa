"""From each system's predictions to the content of metrics.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ctvlp.core.progress import Progress
from ctvlp.evaluation.cohort import Cohort
from ctvlp.evaluation.evidence import erasure_metrics, side_metrics
from ctvlp.evaluation.generation import generation_metrics
from ctvlp.evaluation.metrics.bootstrap import Floats, Metrics, Sample, mean_of_defined, nested, under
from ctvlp.evaluation.metrics.classification import (
    BASELINES,
    METRICS,
    RATES,
    MatchedPairs,
    Scored,
    averaged,
    finding_sets,
)
from ctvlp.evaluation.metrics.retrieval import Columns, Pairs, interchangeable, overlaps
from ctvlp.evaluation.predictions import OTHER_LABELS, Predictions
from ctvlp.evaluation.report.tables import Results

FEW_CASES = 10
_NOT_COMPARED = {*BASELINES, "chance", "true_ml"}


def results_of(systems: Sequence[Predictions], cohort: Cohort, progress: Progress) -> Results:
    sample = Sample.of(cohort.table["patient"], cohort.options.resamples, cohort.options.seed)
    bootstrap = {"resamples": sample.counts.shape[1] - 1, "seed": cohort.options.seed}
    results: Results = {}
    earlier: list[tuple[Predictions, Metrics]] = []
    for system in systems:
        progress(len(results), len(systems) + 1)  # the last step is report.html
        result: dict[str, Any] = {"kind": system.kind, "data": cohort.facts(), "bootstrap": dict(bootstrap)}
        columns = under(("retrieval",), _retrieval(system, cohort)) | _per_scan(system, len(cohort.rows))
        metrics = _measure(system, cohort, columns, sample, result)
        _merge(result, system.facts)
        for column, groups in cohort.subgroups.items():
            for value, chosen in groups.items():
                part = sample.within(chosen)
                figures = {"data": {"scans": len(part.rows), "patients": len(set(part.patients[part.rows]))}}
                _measure(system, cohort, columns, part, figures)
                result.setdefault("by", {}).setdefault(column, {})[value] = figures
        nested(under(("differences",), _differences(system, metrics, earlier)), result)
        if system.burdens:
            result["burden"] = {name: _correlations(frame) for name, frame in system.burdens.items()}
        results[system.name] = result | {"notes": [*cohort.notes, *_notes_on_counts(system), *system.notes]}
        earlier.append((system, metrics))
    return results


def _measure(system: Predictions, cohort: Cohort, columns: Columns, sample: Sample, result: dict[str, Any]) -> Metrics:
    """Write the sample's figures and counts into `result`, and return the figures with their resamples.

    `columns` hold a value for each row. They are computed once, and averaged here.
    """
    metrics: Metrics = {}
    for task in system.scored:
        counts, figures = _classification(system, task, cohort, sample)
        result[task] = {"exclusive": system.scored[task].exclusive, "macro": {}} | counts
        metrics |= under((task,), figures)
    if system.sides is not None:
        result["side"] = {"sentences": int(system.sides["row"].isin(sample.rows).sum())}
        metrics |= under(("side",), side_metrics(system.sides, sample))
    if system.erasures is not None:
        lines = system.erasures.dropna().query("is_target and row in @sample.rows")
        for (kind, name), truth in lines.groupby(["kind", "finding"])["truth"]:
            _merge(result, {"erasure": {kind: {"findings": {name: {"present": int((truth == 1).sum())}}}}})
        metrics |= under(("erasure",), erasure_metrics(system.erasures, sample))
    if OTHER_LABELS in system.scored:
        each = {key[1:]: values for key, values in metrics.items() if key[0] in system.published}
        names = [name for scored in system.published.values() for name in scored.names]
        metrics |= under((OTHER_LABELS, "macro_all"), averaged(each, names, METRICS))
    if columns:
        metrics |= sample.means(columns)
    if system.masks is not None:
        scans = system.masks[system.masks["row"].isin(sample.rows)].groupby("label", sort=False)["dice"].count()
        result["segmentation"] = {"classes": {name: {"scans": int(count)} for name, count in scans.items()}}
    if dices := [values for key, values in metrics.items() if key[0] == "segmentation" and key[-1] == "dice"]:
        metrics["segmentation", "macro", "dice"] = mean_of_defined(dices)
    if system.report_scores:
        metrics |= under(("generation",), generation_metrics(system, cohort, sample))
    nested(metrics, result)
    return metrics


def _classification(system: Predictions, task: str, cohort: Cohort, sample: Sample) -> tuple[dict[str, Any], Metrics]:
    """A task's counts and its figures: under both protocols, by group of findings, and among matched pairs."""
    scored, published = system.scored[task], system.published.get(task)
    counts, metrics = scored.counts(sample), scored.metrics(sample)
    if published is None:
        return counts, metrics
    papers, sets = published.metrics(sample), finding_sets({name: cohort.labels[name] for name in scored.names})
    for name in scored.names if system.support else ():
        sets.setdefault("by_support", {}).setdefault(system.support[name], []).append(name)
    for kind, groups in sets.items():
        counts[kind] = {group: {"findings": names} for group, names in groups.items()}
        for group, names in groups.items():
            metrics |= under((kind, group), averaged(metrics, names))
            papers |= under((kind, group), averaged(papers, names))
    counts |= {"at_half": scored.at_half(sample), "papers": published.counts(sample)}
    metrics |= under(("papers",), papers)
    if task == OTHER_LABELS or len(cohort.findings) + len(cohort.match) < 2:
        return counts, metrics

    pairs = _matched_pairs(scored, cohort, sample.rows)
    for name, one in pairs.items():
        counts["findings"][name]["matched_pairs"] = int(one.measure(np.ones((len(sample.rows), 1)))[1][0])

    def matched_aurocs(weights: Floats) -> Metrics:
        each: Metrics = {("findings", name, "matched_auroc"): one.measure(weights)[0] for name, one in pairs.items()}
        return each | {("macro", "matched_auroc"): mean_of_defined(each.values())}

    return counts, metrics | sample.metrics(matched_aurocs)


def _matched_pairs(scored: Scored, cohort: Cohort, rows: np.ndarray) -> dict[str, MatchedPairs]:
    """Each finding's matched pairs. An unknown label agrees only with another unknown one."""
    columns, pairs = [values.iloc[rows] for values in cohort.matched.values()], {}
    categories = [values.to_numpy() for values in columns if values.dtype != float]
    numbers = [values.to_numpy() for values in columns if values.dtype == float]
    is_blank = np.any([values.isna() for values in columns], axis=0)
    for name, truth, scores in zip(scored.names, scored.truth[rows].T, scored.ranked[rows].T, strict=True):
        others = cohort.truth([other for other in cohort.findings if other != name])[rows].T
        pairs[name] = MatchedPairs(np.where(is_blank, -1, truth), scores, [*others, *categories], numbers)
    return pairs


def _retrieval(system: Predictions, cohort: Cohort) -> Columns:
    if system.volumes is None:
        return {}
    columns: Columns = {}
    if system.texts is not None:
        table = cohort.table.iloc[cohort.reported]
        reports = system.encoded_reports or cohort.reports
        distinct = ~table.assign(report=reports).duplicated(["report", "study"]).to_numpy()
        groups = interchangeable(reports, table["study"].tolist())
        pairs = Pairs(system.volumes[cohort.reported], system.texts, groups, distinct)
        found, first_scans = pairs.recalls(), np.flatnonzero(~table["study"].duplicated())
        for size in cohort.pool_sizes:
            found |= under(("pools", str(size)), pairs.pooled_recalls(first_scans, size, cohort.options.seed))
        for key, values in found.items():
            columns[key] = pd.Series(values, cohort.reported).reindex(range(len(cohort.rows))).to_numpy()
        system.facts["retrieval"] = {"volumes": len(table), "reports": int(distinct.sum())}
    if cohort.labels:
        patients, _ = pd.factorize(cohort.table["patient"])
        columns |= overlaps(system.volumes, cohort.truth(cohort.findings), patients)
    return columns


def _per_scan(system: Predictions, count: int) -> Columns:
    columns: Columns = {("means", name): np.asarray(values, np.float64) for name, values in system.per_scan.items()}
    if (masks := system.masks) is not None:
        masks = masks.assign(volume_error_ml=(masks["predicted_ml"] - masks["true_ml"]).abs()).set_index("row")
        for label, lines in masks.groupby("label", sort=False):
            measured = lines.dropna(subset="dice").reindex(range(count))
            for name in ("dice", "true_ml", "predicted_ml", "volume_error_ml"):
                columns["segmentation", "classes", str(label), name] = measured[name].to_numpy(np.float64)
    return columns


def _differences(system: Predictions, metrics: Metrics, earlier: list[tuple[Predictions, Metrics]]) -> Metrics:
    """Each task's figures, less those of the first earlier system that has the task, resample by resample."""
    found: Metrics = {}
    for task in dict.fromkeys(key[0] for key in metrics):
        figures = {key: values for key, values in _of_task(metrics, task).items() if _NOT_COMPARED.isdisjoint(key)}
        for other, other_metrics in earlier:
            other_task = _counterpart(system, task, other)
            baseline = _of_task(other_metrics, other_task)
            shared = {key: values - baseline[key] for key, values in figures.items() if key in baseline}
            # Means over different findings do not compare, so they are dropped, or taken over the shared findings.
            if task == "erasure" and figures.keys() != baseline.keys():
                shared = {key: values for key, values in shared.items() if key[1] == "findings"}
            are_findings = shared and task in system.published
            if are_findings and set(system.scored[task].names) != set(other.scored[other_task].names):
                shared = {key: values for key, values in shared.items() if key[0] == "findings"}
                names = list(dict.fromkeys(key[1] for key in shared))
                shared |= under(("macro",), averaged(shared, names, METRICS + RATES)) if names else {}
            if shared:
                found |= under((other.name, task), shared)
                break
    return found


def _counterpart(system: Predictions, task: str, other: Predictions) -> str:
    """Zero-shot scores, a classifier's and a file's all compare, as long as both are of findings or of classes."""
    if task not in system.scored or task == OTHER_LABELS:
        return task
    return next((key for key, scored in other.scored.items() if scored.exclusive == system.scored[task].exclusive), "")


def _of_task(metrics: Metrics, task: str) -> Metrics:
    return {key[1:]: values for key, values in metrics.items() if key[0] == task}


def _correlations(frame: pd.DataFrame) -> dict[str, Any]:
    def rho(name: str) -> float | None:
        varies = frame[[name, "report"]].nunique().min() > 1
        return float(frame[name].corr(frame["report"], method="spearman")) if varies else None

    return {"studies": len(frame), "order_spearman": rho("order"), "scan_spearman": rho("scan")}


def _notes_on_counts(system: Predictions) -> list[str]:
    rarer = {
        name: min((truth == 1).sum(), (truth == 0).sum())
        for scored in system.scored.values()
        for name, truth in zip(scored.names, scored.truth.T, strict=True)
    }
    notes = []
    if undefined := [name for name, count in rarer.items() if not count]:
        notes.append(f"Undefined, and out of the means, since only one class occurs: {', '.join(undefined)}.")
    if few := [name for name, count in rarer.items() if 0 < count < FEW_CASES]:
        notes.append(f"Fewer than {FEW_CASES} scans of one class, so the intervals are too narrow: {', '.join(few)}.")
    return notes


def _merge(tree: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    for key, value in more.items():
        tree[key] = _merge(tree[key], value) if isinstance(value, dict) and key in tree else value
    return tree
