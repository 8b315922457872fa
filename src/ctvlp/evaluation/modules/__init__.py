"""Every metric as a local `evaluate` module, a file each. `evaluate` itself is imported only when one is loaded."""

from importlib import import_module
from pathlib import Path
from typing import Any

from ctvlp.errors import InputError

OPTIONS = {
    "bleu": (),
    "rouge": (),
    "meteor": ("wordnet",),
    "cider": (),
    "bertscore": ("bertscore_model", "bertscore_layer", "device"),
    "clinical": ("findings", "labeller", "device"),
    "crg": ("findings", "labeller", "device"),
    "green": (),
    "ratescore": (),
    "classification": ("names", "thresholds", "exclusive", "protocol"),
    "retrieval": ("groups", "pool", "seed", "protocol"),
    "volume_retrieval": ("patients", "protocol"),
    "dice": ("labels",),
}
"""The modules, and what each takes besides predictions and references."""


def load_metric(name: str, **options: Any) -> Any:
    """An `evaluate.Metric`, given its own options and any of `evaluate`'s. Nothing is downloaded.

    In a single process it keeps its inputs in memory, so that no report is left in `evaluate`'s cache.

    Args:
        name: A module, such as "bleu", "clinical" or "dice".
        **options: Its own, and any of `evaluate.load`'s.

    Example:
        >>> load_metric("bleu").compute(predictions=["No nodule."], references=["No nodule is seen."])
    """
    _require_known(name)
    module = getattr(import_module(f"{__name__}.{name}"), name.title().replace("_", ""))
    return module(**{"keep_in_memory": options.get("num_process", 1) == 1, **options})


def metric_path(name: str) -> str:
    """What `evaluate.load` and `evaluate.combine` take in place of a name on the Hub.

    Args:
        name: A module, as for `load_metric`.

    Example:
        >>> evaluate.load(metric_path("classification"))
    """
    _require_known(name)
    return str(Path(__file__).with_name(f"{name}.py"))


def _require_known(name: str) -> None:
    if name not in OPTIONS:
        raise InputError(f"{name!r} is not a metric", f"Choose among {', '.join(OPTIONS)}.")


__all__ = ["load_metric", "metric_path"]
