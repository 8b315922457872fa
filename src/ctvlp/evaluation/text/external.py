"""GREEN and RaTEScore, which only their authors' packages compute: in this process, or from exported pairs."""

import json
import shutil
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.evaluation.text import run_package
from ctvlp.evaluation.text.pairs import Measure, Pair, as_pairs, mean_of, scored_pairs

PACKAGES = {"green": ("GREEN", "green_score"), "ratescore": ("RaTEScore", "RaTEScore")}
"""For each metric, its title and its module."""


def why_not_run(name: str) -> str:
    title, module = PACKAGES[name]
    reason = "it was not asked for" if find_spec(module) else f"{module} is not installed"
    return f"{title} was not run: {reason}. It can be run on exported pairs."


def external(name: str, pairs: Sequence[Pair]) -> Measure:
    sent, arguments = _arguments(pairs)
    return mean_of({name: np.array(run_package.score(name, arguments[name], sent, len(pairs)))})


def export_pairs(candidates: Iterable[str], references: Iterable[str], folder: StrPath) -> Path:
    """Write a new folder with each package's arguments as JSON, and a script that runs either. It holds report text.

    Args:
        candidates: The generated reports.
        references: The true ones, in the same order.
        folder: A new or empty folder.

    Returns:
        The folder.

    Example:
        ```python
        export_pairs(["No emphysema."], ["Mild emphysema."], "pairs")
        ```
    """
    pairs = scored_pairs(*as_pairs(candidates, references))
    sent, arguments = _arguments(list(pairs.values()))
    index = {"format_version": run_package.FORMAT_VERSION, "pairs": list(pairs), "sent": sent}
    with atomic_path(folder) as partial:
        partial.mkdir()
        (partial / "index.json").write_text(json.dumps(index))
        for name in PACKAGES:
            (partial / f"{name}.json").write_text(json.dumps(arguments[name], indent=1))
        shutil.copyfile(run_package.__file__, partial / "run_package.py")
    return Path(folder)


def _arguments(pairs: Sequence[Pair]) -> tuple[list[int], dict[str, dict[str, list[str]]]]:
    """The rows to send, and those pairs as each package's keyword arguments.

    RaTEScore gives 0.5 to a text without entities, and loses its place in the list at one under 3 characters.
    """
    sent = [row for row, (candidate, _) in enumerate(pairs) if len(candidate.strip()) > 2]
    written, true = [pairs[row][0] for row in sent], [pairs[row][1] for row in sent]
    green, ratescore = {"hyps": written, "refs": true}, {"candidate_list": written, "reference_list": true}
    return sent, {"green": green, "ratescore": ratescore}
