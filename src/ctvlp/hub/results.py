"""A card's results: the Hub's `model-index`, and the same figures as a table."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctvlp.core.files import StrPath
from ctvlp.core.formatting import markdown_table
from ctvlp.core.validation import require_format, validate
from ctvlp.errors import InputError
from ctvlp.evaluation.run import FORMAT_VERSION as METRICS_FORMAT
from ctvlp.hub.repos import Card
from ctvlp.hub.terms import COHORTS, PHANTOMS, UNNAMED_DATA, Source
from ctvlp.inference.task import Task

Result = dict[str, Any]
"""An entry of a `model-index`: a `task`, a `dataset`, and the `metrics` on it."""

_TIMINGS = re.compile(r"runtime|per_second|_time$")
_START, _END = "<!-- results -->", "<!-- end of results -->"


def validation_results(metrics: Mapping[str, Any], task: Task, data: Sequence[Source]) -> list[Result]:
    """From what `Trainer.evaluate` returned."""
    figures = {
        name.removeprefix("eval_"): value
        for name, value in _figures(metrics)
        if name.startswith("eval_") and not _TIMINGS.search(name)
    }
    dataset = " + ".join(dict.fromkeys(source.name for source in data))
    return [_result(task.hub_task, dataset, "validation", figures, {})] if figures else []


def evaluation_results(path: StrPath, model: StrPath, task: Task, dataset: str | None, weights: str) -> list[Result]:
    """The headline figures of a metrics.json, or of the folder that holds one. `weights` is the model's digest."""
    path = Path(path) / "metrics.json" if Path(path).is_dir() else Path(path)
    metrics = _read_metrics(path, model)
    data = metrics["data"] if isinstance(metrics.get("data"), dict) else {}
    dataset = dataset or (PHANTOMS if data.get("phantoms") else UNNAMED_DATA)
    facts = {
        "scans": data.get("scans"),
        "patients_seen_in_training": metrics.get("patients_seen_in_training"),
        "findings_labelled_by_ctvlp": len(data.get("labelled_by_ctvlp") or ()),
    }
    counts = {name: count for name, count in facts.items() if count and isinstance(count, int)}
    by_task: dict[str, dict[str, float]] = {}
    for key, shown in task.card_metrics.items():
        if figures := {name: value for name, value in _figures(metrics.get(key)) if re.fullmatch(shown, name)}:
            by_task.setdefault("image-text-retrieval" if key == "retrieval" else task.hub_task, {}).update(figures)
    if not by_task:
        raise InputError(f"holds no results of a {task.name} model", "Give this model's metrics.json.", source=path)
    if metrics.get("weights", weights) != weights:
        raise InputError("holds the results of other weights", f"Run `ctvlp evaluate` on {model}.", source=path)
    split = str(data.get("split", "test"))
    return [_result(hub_task, dataset, split, figures, counts) for hub_task, figures in by_task.items()]


def with_results(card: Card, name: str, added: Sequence[Result]) -> Card:
    """The card with its `model-index` under `name`, and its table. New results replace those on the same data."""
    try:
        earlier = [result for entry in card.metadata.get("model-index") or () for result in entry["results"]]
        results = list({_identity(result): result for result in (*earlier, *added)}.values())
        table = f"{_START}\n{_table(results)}\n{_END}"
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError("the card's model-index is not in the Hub's form", "Correct or remove it.") from error
    head, start, rest = card.text.partition(_START)
    if start and _END in rest:
        text = head + table + rest.partition(_END)[2]
    else:
        text = f"{card.text.rstrip()}\n\n## Results\n\n{table}" if added else card.text
    return Card(card.metadata | ({"model-index": [{"name": name, "results": results}]} if results else {}), text)


def _read_metrics(path: Path, model: StrPath) -> dict[str, Any]:
    remedy = "Give the metrics.json that `ctvlp evaluate` wrote."
    try:
        metrics = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read ({error})", remedy, source=path) from error
    if not isinstance(metrics, dict) or not isinstance(metrics.get("format_version"), int):
        raise InputError("is not an evaluation's result", remedy, source=path)
    require_format(metrics["format_version"], METRICS_FORMAT, path)
    if "models" not in metrics:
        return metrics
    models = validate(metrics["models"], dict[str, dict], path, name="models")
    for name in (str(model), Path(model).absolute().name):
        if name in models:
            return models[name]
    raise InputError(f"compares {', '.join(models)}, and not {model}", remedy, source=path)


def _figures(tree: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    """The finite numbers of nested dicts, by their dotted names."""
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            yield f"{prefix}{key}", float(value)
        yield from _figures(value, f"{prefix}{key}.")


def _result(task: str, dataset: str, split: str, figures: Mapping[str, float], counts: Mapping[str, int]) -> Result:
    repo_id = COHORTS[dataset].repo_id if dataset in COHORTS else None
    slug = re.sub(r"[^a-z0-9]+", "-", dataset.lower()).strip("-") or "undisclosed-data"
    data = {"name": dataset, "type": repo_id or slug, "split": split, **({"args": dict(counts)} if counts else {})}
    metrics = [{"type": name, "value": round(value, 4)} for name, value in figures.items()]
    return {"task": {"type": task}, "dataset": data, "metrics": metrics}


def _identity(result: Result) -> tuple[str | None, ...]:
    return result["task"]["type"], *(result["dataset"].get(key) for key in ("name", "split", "config"))


def _table(results: Sequence[Result]) -> str:
    if not results:
        return "None are recorded. `ctvlp publish --metrics metrics.json` adds those of `ctvlp evaluate`."
    rows = []
    for result in results:
        task, name, split, _ = _identity(result)
        facts = (f"{key.replace('_', ' ')}: {count:.0f}" for key, count in _figures(result["dataset"].get("args")))
        data = "; ".join([str(name), *facts])
        rows += [(task, data, split or "", metric["type"], metric["value"]) for metric in result["metrics"]]
    return markdown_table(("Task", "Data", "Split", "Metric", "Value"), rows)
