"""Metrics laid out for people. The terminal, report.html, Markdown and LaTeX all show these."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ctvlp.core.formatting import as_text, format_number, markdown_table
from ctvlp.evaluation.metrics.bootstrap import INTERVAL_SUFFIX, Key
from ctvlp.evaluation.metrics.retrieval import DIRECTIONS, OVERLAP_KS, RECALL_KS
from ctvlp.evaluation.predictions import OTHER_LABELS
from ctvlp.inference.support import SUPPORTS

Results = dict[str, dict[str, Any]]

PROTOCOLS = (
    "The strict protocol: thresholds come from validation data and F1 is the positive class's; another reconstruction "
    "or an identical report is a hit. The papers' protocol is CT-CLIP's: thresholds are fitted on these very scans and "
    "F1 is weighted over both classes, which flatters."
)
_COLUMNS = {
    "prevalence": "Prevalence",
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "majority_accuracy": "Majority",
    "accuracy": "Accuracy",
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "specificity": "Specificity",
}
_BARE = ("prevalence", "majority_accuracy", "chance", "true_ml", "predicted_ml")
TEXT_METRICS = {
    **{f"bleu_{n}": f"BLEU-{n}" for n in range(1, 5)},
    **{f"rouge_{n}": f"ROUGE-{n.upper()}" for n in "12l"},
    "meteor": "METEOR",
    "cider_d": "CIDEr-D",
    **{f"bertscore_{name.lower()}": f"BERTScore {name}" for name in ("precision", "recall", "F1")},
    **{f"clinical_{name.lower()}": f"Clinical {name}" for name in ("precision", "recall", "F1")},
    "clinical_macro_f1": "Clinical macro F1",
    "crg": "CRG",
    **{f"vlm3d_bleu_{n}": f"VLM3D BLEU-{n}" for n in (1, 2, 3, 4, "mean")},
    "vlm3d_rouge_l": "VLM3D ROUGE-L",
    "vlm3d_cider": "VLM3D CIDEr",
    "green": "GREEN",
    "ratescore": "RaTEScore",
}
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be taken for arguments of the line break before it.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
}


class Table(NamedTuple):
    """`model` is set for a table that is about one model, and too detailed for the terminal."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str = ""
    model: str | None = None

    @property
    def caption(self) -> str:
        return self.title if self.model is None else f"{self.model}: {self.title}"


def result_tables(results: Results) -> list[Table]:
    tables = [_headline(results), *_aurocs(results), _evidence(results), _differences(results)]
    for name, result in results.items():
        tables += [_at_threshold(name, result), _generation(name, result), _segmentation(name, result)]
        tables += _subgroups(name, result)
    for name, result in results.items():
        details = [*_classification(result), *_retrieval(result), _burden(result)]
        tables += [table._replace(model=name) for table in details]
    return [table for table in tables if table.rows]


def result_notes(results: Results) -> list[str]:
    notes = list(dict.fromkeys(note for result in results.values() for note in result.get("notes", [])))
    if resamples := lookup(next(iter(results.values())), ("bootstrap", "resamples")):
        notes.insert(1, f"Brackets hold 95% intervals, from {resamples:,} resamples of the patients.")
    return notes


def write_tables(tables: Sequence[Table], notes: Sequence[str], stem: Path) -> None:
    """As Markdown and LaTeX, in which names stay text."""
    stem.with_suffix(".md").write_text(as_markdown(tables, notes), "utf-8", "replace")
    stem.with_suffix(".tex").write_text(as_latex(tables, notes), "utf-8", "replace")


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    parts = ["\n".join(f"- {as_text(note)}" for note in notes)]
    for table in tables:
        body = markdown_table(table.columns, table.rows, numeric=True)
        parts += [f"## {as_text(table.caption)}", body, as_text(table.note)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def row(cells: Sequence[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    lines = [r"% Needs \usepackage{booktabs,adjustbox}.", *(f"% {_latex(note)}" for note in notes)]
    for table in tables:
        lines += [
            "",
            r"\begin{table}[!htbp]",
            r"\centering",
            rf"\caption{{{_latex(f'{table.caption}. {table.note}')}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
            *(r"\toprule", row(table.columns), r"\midrule", *map(row, table.rows), r"\bottomrule"),
            *(r"\end{tabular}", r"\end{adjustbox}", r"\end{table}"),
        ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def cell(tree: Any, *path: str, signed: bool = False, bare: bool = False) -> str:
    """A count, or a figure with its interval. Baselines have no interval, and what a model lacks is blank."""
    if path[-1] not in (branch := lookup(tree, path[:-1]) or {}):
        return ""
    if not isinstance(value := branch[path[-1]], float):
        return "undefined" if value is None else str(value)
    number = partial(format_number, like=value, signed=signed)
    interval = None if bare or any(step in _BARE for step in path) else branch.get(path[-1] + INTERVAL_SUFFIX)
    return number(value) + (f" [{number(interval[0])}, {number(interval[1])}]" if interval else "")


def _table(title: str, heading: str, rows: Iterable[tuple[str, Any]], columns: dict[str, str], note: str = "") -> Table:
    """A row for each name and branch of a result. `columns` gives the heading of each key in those branches."""
    cells = [[name, *(cell(branch, key) for key in columns)] for name, branch in rows]
    return Table(title, [heading, *columns.values()], cells, note)


def _headline(results: Results) -> Table:
    measures = {name: headline_of(result) for name, result in results.items()}
    rows = []
    for label in dict.fromkeys(label for by_label in measures.values() for label in by_label):
        having = {name: by_label[label] for name, by_label in measures.items() if label in by_label}
        baselines = [
            measure.baseline if isinstance(measure.baseline, str) else cell(results[name], *measure.baseline, bare=True)
            for name, measure in having.items()
        ]
        cells = [cell(result, *having[name].path) if name in having else "" for name, result in results.items()]
        rows.append([label, " / ".join(dict.fromkeys(baselines)), *cells])
    kinds = [result.get("kind", "") for result in results.values()]
    if len(set(kinds)) > 1:
        rows.insert(0, ["Kind", "", *kinds])
    note = (
        "Means over findings, under the strict protocol unless named. The baseline is chance, the prevalence, the "
        "majority class, or for reports the same model given another patient's scan."
    )
    return Table("Headline", ["Measure", "Baseline", *results], rows, note)


def _aurocs(results: Results) -> Iterator[Table]:
    means: dict[str, Key] = {"Macro": ("macro",), "Macro, with the findings": ("macro_all",)}
    means |= {f"Macro, {words}": ("by_support", kind) for kind, words in SUPPORTS.items()}
    means |= {"Macro, held-out prompts": ("held_out_prompts",)}
    for heading, keys in (
        ("Finding", {name: scored_tasks(result).get(False, "") for name, result in results.items()}),
        ("Class", {name: scored_tasks(result).get(True, "") for name, result in results.items()}),
        ("Other label", dict.fromkeys(results, OTHER_LABELS)),
    ):
        tasks = {name: results[name][key] for name, key in keys.items() if key in results[name]}
        counts = {name: counted for task in tasks.values() for name, counted in task["findings"].items()}
        labels = [[name, cell(counted, "present"), cell(counted, "absent")] for name, counted in counts.items()]
        rows = [[*row, *(cell(task, "findings", row[0], "auroc") for task in tasks.values())] for row in labels]
        for label, path in means.items():
            rows.append([label, "", "", *(cell(task, *path, "auroc") for task in tasks.values())])
        title = "Zero-shot AUROC" if all(keys[name].startswith("zero_shot") for name in tasks) else "AUROC"
        columns = [heading, "Present", "Absent", *tasks]
        yield Table(f"{title} by {heading.lower()}", columns, [row for row in rows if any(row[3:])])


def _evidence(results: Results) -> Table:
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for model, result in results.items():
        for title, branch, metric, count, unit in (
            ("Matched-pair AUROC", (scored_tasks(result).get(False, ""),), "matched_auroc", "matched_pairs", "pairs"),
            ("Lesion erasure", ("erasure", "lesion"), "hit_rate", "present", "scans"),
            ("Organ erasure", ("erasure", "organ"), "hit_rate", "present", "scans"),
        ):
            for name, figures in (lookup(result, (*branch, "findings")) or {}).items():
                if metric in figures:
                    key = title, name, f"{figures[count]:,} {unit}"
                    rows.setdefault(key, {})[model] = cell(figures, metric)
        if "side" in result:
            key = "Side accuracy", "", f"{result['side']['sentences']:,} sentences"
            rows.setdefault(key, {})[model] = cell(result, "side", "accuracy")
    note = (
        "Chance is 0.5. A matched pair of scans differs in this finding and agrees on the others; a finding without "
        "pairs is out of the mean. Erasure is how often filling the lesion or organ lowers the score more than the "
        "same edit elsewhere. Side is how often a report's sentence beats itself with left and right swapped, as the "
        "mean of the two sides."
    )
    lines = [[*key, *(cells.get(model, "") for model in results)] for key, cells in rows.items()]
    return Table("Does the score come from the finding?", ["Measure", "Finding", "From", *results], lines, note)


def _differences(results: Results) -> Table:
    rows = [
        [f"{name} minus {other}", label, text]
        for name, result in results.items()
        for other, differences in result.get("differences", {}).items()
        for label, measure in headline_of(result).items()
        if (text := cell(differences, *measure.path, signed=True))
    ]
    note = "Both are measured on the same resamples, and on the findings that both score."
    return Table("Paired differences", ["Models", "Measure", "Difference"], rows, note)


def _at_threshold(name: str, result: dict[str, Any]) -> Table:
    rows = []
    for finding, row in (lookup(result, (scored_tasks(result).get(False, ""), "findings")) or {}).items():
        missed, alarms = f"{row['missed']:,} of {row['present']:,}", f"{row['false_alarms']:,} of {row['absent']:,}"
        threshold = f"{row['threshold']:.4g} ({row.get('threshold_from', 'default')})"
        rows.append([finding, threshold, cell(row, "sensitivity"), missed, cell(row, "specificity"), alarms])
    note = (
        "A score at or above the threshold answers present. A threshold is the saved one, the one with the best F1 "
        "on the validation patients, or the default. Counts are of scans. With no error in a class, resampling cannot "
        "widen the interval: go by the count."
    )
    columns = ["Finding", "Threshold", "Sensitivity", "Missed", "Specificity", "False alarms"]
    return Table(f"Sensitivity and specificity of {name}", columns, rows, note)


def _generation(name: str, result: dict[str, Any]) -> Table:
    scores = result.get("generation", {})
    paths = {"Own scan": (), "Another patient's scan": ("shuffled",), "Difference": ("above_shuffled",)}
    paths |= {"Template": ("templated",), "Template, another's scan": ("templated", "shuffled")}
    paths |= {"Papers' protocol": ("papers",)}
    parts = {title: part for title, path in paths.items() if (part := lookup(scores, path))}
    rows = [
        [TEXT_METRICS.get(key, key), *(cell(part, key, signed=title == "Difference") for title, part in parts.items())]
        for key, value in scores.items()
        if isinstance(value, float | None) and not key.endswith(INTERVAL_SUFFIX)
    ]
    note = "A model that does not look at the scan does as well with another patient's. CIDEr-D runs from 0 to 10."
    note += " The template states the model's findings, without its language model." if "templated" in scores else ""
    return Table(f"Reports by {name}", ["Measure", *parts], rows, note)


def _segmentation(name: str, result: dict[str, Any]) -> Table:
    masks = result.get("segmentation")
    rows = [*masks["classes"].items(), ("Macro", masks.get("macro"))] if masks else []
    columns = {"scans": "Scans", "dice": "Dice"}
    columns |= {"true_ml": "True mL", "predicted_ml": "Found mL", "volume_error_ml": "Error mL"}
    note = "Means over the scans where either mask has the class, on each scan's original grid. The error is absolute."
    return _table(f"Masks by {name}", "Class", rows, columns, note)


def _subgroups(name: str, result: dict[str, Any]) -> Iterator[Table]:
    measures = {label: measure for label, measure in headline_of(result).items() if measure.is_main}
    for column, groups in result.get("by", {}).items():
        rows = [
            [value, str(group["data"]["patients"]), *(cell(group, *measure.path) for measure in measures.values())]
            for value, group in groups.items()
        ]
        yield Table(f"{name} by {column}", [column, "Patients", *measures], rows)


def _classification(result: dict[str, Any]) -> Iterator[Table]:
    for exclusive, key in scored_tasks(result).items():
        task, heading = result[key], "Class" if exclusive else "Finding"
        what = f"{'Zero-shot' if key.startswith('zero_shot') else 'Scored'} {'classes' if exclusive else 'findings'}"
        protocols = {"strict": task} if exclusive else {"strict": task, "papers'": task["papers"]}
        for protocol, figures in protocols.items():
            rows = [*figures["findings"].items(), ("Macro", figures["macro"])]
            yield _table(f"{what}, {protocol} protocol", heading, rows, _COLUMNS)
        for (protocol, figures), kind in product(protocols.items(), ("organ", "group")):
            note = " ".join(f"{name}: {', '.join(one['findings'])}." for name, one in task.get(f"{kind}s", {}).items())
            title = f"{what} by {kind}, {protocol} protocol"
            yield _table(title, kind.capitalize(), figures.get(f"{kind}s", {}).items(), _COLUMNS, note)


def _retrieval(result: dict[str, Any]) -> Iterator[Table]:
    figures = result.get("retrieval", {})
    pools = {f"{int(size):,} studies": pool for size, pool in figures.get("pools", {}).items()}
    pools |= {f"all {figures['volumes']:,} scans": figures} if "volumes" in figures else {}
    keys = {f"recall_at_{k}": f"R@{k}" for k in RECALL_KS} | {"sum_r": "SumR"}
    protocols = {"strict protocol": (), "papers' protocol": ("papers",), "chance": ("chance",)}
    for title, path in protocols.items():
        rows = [
            [f"{direction.replace('_', ' ').capitalize()}, {size}", *(cell(pool, *path, direction, k) for k in keys)]
            for direction, (size, pool) in product(DIRECTIONS, pools.items())
        ]
        note = "" if path else "SumR adds the recalls whose K is below the pool's size."
        yield Table(f"Retrieval, {title}", ["Direction and pool", *keys.values()], rows, note)
    rows = [
        [title.capitalize(), *(cell(figures, *path, "volume_to_volume", f"map_at_{k}") for k in OVERLAP_KS)]
        for title, path in protocols.items()
        if "volume_to_volume" in figures
    ]
    note = (
        "The mean overlap of the findings of the K nearest scans with the query's. The papers leave the query among "
        "them, and average each K with the smaller ones. Strictly, the query's patient is left out."
    )
    yield Table("Volume to volume", ["", *(f"mAP@{k}" for k in OVERLAP_KS)], rows, note)


def _burden(result: dict[str, Any]) -> Table:
    columns = {"studies": "Studies", "order_spearman": "Burden order", "scan_spearman": "Scan alone"}
    note = (
        "Spearman's rho with the burden that the report states. The burden order reads the reports and takes pairs "
        "that are in order already; only the last column shows whether a scan can be graded."
    )
    return _table("Burden", "Finding", result.get("burden", {}).items(), columns, note)


class Measure(NamedTuple):
    """`baseline` is a path too, or the figure itself. The main measures are those that subgroups show."""

    path: Key
    baseline: Key | str = ""
    is_main: bool = False


def lookup(tree: Any, path: Key) -> Any:
    for step in path:
        tree = tree.get(step) if isinstance(tree, dict) else None
    return tree


def scored_tasks(result: dict[str, Any]) -> dict[bool, str]:
    """The key of the task with findings (False), and of that with exclusive classes (True)."""
    keys = [key for key in result if key.startswith(("zero_shot", "classification"))]
    return {result[key].get("exclusive", False): key for key in keys}


def headline_of(result: dict[str, Any]) -> dict[str, Measure]:
    measures: dict[str, Measure] = {}
    for exclusive, task in scored_tasks(result).items():
        suffix, macro = ", classes" if exclusive else "", (task, "macro")
        measures |= {
            f"AUROC{suffix}": Measure((*macro, "auroc"), "0.500", True),
            f"Matched-pair AUROC{suffix}": Measure((*macro, "matched_auroc"), "0.500"),
            f"AUPRC{suffix}": Measure((*macro, "auprc"), (*macro, "prevalence")),
            f"Accuracy{suffix}": Measure((*macro, "accuracy"), (*macro, "majority_accuracy")),
            f"Sensitivity{suffix}": Measure((*macro, "sensitivity"), "", not exclusive),
            f"Specificity{suffix}": Measure((*macro, "specificity"), "", not exclusive),
            f"F1{suffix}": Measure((*macro, "f1"), "", True),
            f"F1{suffix}, papers' protocol": Measure((task, "papers", "macro", "f1")),
        }
    measures |= {
        "Side accuracy": Measure(("side", "accuracy"), "0.500"),
        "Lesion erasure": Measure(("erasure", "lesion", "macro", "hit_rate"), "0.500"),
        "Organ erasure": Measure(("erasure", "organ", "macro", "hit_rate"), "0.500"),
        "Organ erasure, AUROC lost": Measure(("erasure", "organ", "macro", "auroc_drop"), "0.000"),
    }
    for label, path in (
        ("Text to volume R@10", ("text_to_volume", "recall_at_10")),
        ("Volume to text R@10", ("volume_to_text", "recall_at_10")),
        ("Volume to volume mAP@5", ("volume_to_volume", "map_at_5")),
    ):
        measures[label] = Measure(("retrieval", *path), ("retrieval", "chance", *path), path[0] == "text_to_volume")
    for key in ("bleu_4", "rouge_l", "clinical_f1"):
        measures[TEXT_METRICS[key]] = Measure(("generation", key), ("generation", "shuffled", key), key != "rouge_l")
    measures["Dice"] = Measure(("segmentation", "macro", "dice"), "", True)
    for name in result.get("means", {}):
        if not name.endswith(INTERVAL_SUFFIX):
            measures[name] = Measure(("means", name), "", True)
    return {label: one for label, one in measures.items() if one.path[-1] in (lookup(result, one.path[:-1]) or {})}
