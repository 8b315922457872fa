"""The few figures that sum a model up, and where metrics.json has them."""

from typing import Any, NamedTuple

from ctvlp.evaluation.metrics.bootstrap import INTERVAL_SUFFIX, Key

TEXT_METRICS = {
    **{f"bleu_{n}": f"BLEU-{n}" for n in range(1, 5)},
    **{f"rouge_{n}": f"ROUGE-{n.upper()}" for n in "12l"},
    "meteor": "METEOR",
    "cider_d": "CIDEr-D",
    **{f"bertscore_{name.lower()}": f"BERTScore {name}" for name in ("precision", "recall", "F1")},
    **{f"clinical_{name.lower()}": f"Clinical {name}" for name in ("precision", "recall", "F1")},
    "clinical_macro_f1": "Clinical macro F1",
    "crg": "CRG",
    "green": "GREEN",
    "ratescore": "RaTEScore",
}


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
            f"AUPRC{suffix}": Measure((*macro, "auprc"), (*macro, "prevalence")),
            f"Accuracy{suffix}": Measure((*macro, "accuracy"), (*macro, "majority_accuracy")),
            f"Sensitivity{suffix}": Measure((*macro, "sensitivity"), "", not exclusive),
            f"Specificity{suffix}": Measure((*macro, "specificity"), "", not exclusive),
            f"F1{suffix}": Measure((*macro, "f1"), "", True),
            f"F1{suffix}, papers' protocol": Measure((task, "papers", "macro", "f1")),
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
    return {label: own for label, own in measures.items() if own.path[-1] in (lookup(result, own.path[:-1]) or {})}
