"""`ctvlp demo`: make phantoms, train the small T3D on them, and score it on phantoms that it never saw."""

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache

from ctvlp.data.tables import read_table
from ctvlp.demo.cohort import write_cohort
from ctvlp.errors import ModelError, OutputError
from ctvlp.evaluation import evaluate
from ctvlp.files import StrPath
from ctvlp.inference.explaining import write_explanations
from ctvlp.progress import Stages, unwatched
from ctvlp.training import load_recipe, train

logger = logging.getLogger(__name__)

EXPLAINED = "Lung nodule"
_TEXT_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


def run_demo(out: StrPath, count: int, assignments: Sequence[str] = (), stages: Stages = unwatched) -> dict[str, Any]:
    """Returns the test metrics. A step whose result is in `out` already is not repeated."""
    folder = Path(out)
    manifest, model, evaluation = folder / "manifest.csv", folder / "model", folder / "evaluation"
    recipe = load_recipe("t3d", "small", assignments)
    if not manifest.exists():
        with stages("Making phantoms") as progress:
            write_cohort(folder, count, progress=progress)
    elif not (folder / "phantoms").is_dir():
        raise OutputError("is not the demo's", "Choose another --out.", source=manifest)
    if (model / "config.json").exists():
        logger.info("%s is trained already. Remove %s to start over.", model, folder)
    else:
        with tempfile.TemporaryDirectory() as downloads:
            towers = {"text": _fetch(recipe.towers["text"], downloads)}
            train(recipe, [manifest], model, stages=stages, local_towers=towers)
    if not evaluation.exists():
        evaluate([model], [manifest], evaluation, stages=stages)
    if not (folder / "explanation").exists():
        write_explanations(model, first_test_scan(folder), EXPLAINED, folder / "explanation", stages=stages)
    return json.loads((evaluation / "metrics.json").read_text(encoding="utf-8"))


def first_test_scan(out: StrPath) -> str:
    """One with the finding that the demo explains, if there is any."""
    table = read_table(Path(out) / "manifest.csv").sort_values(EXPLAINED, ascending=False, kind="stable")
    return str(Path(out) / table["volume"][table["split"] == "test"].iloc[0])


def _fetch(name: str, downloads: str) -> str:
    """A folder that holds the text encoder. The user's Hub cache is read, but never written."""
    if Path(name).is_dir():
        return name
    cached = [try_to_load_from_cache(name, file) for file in _TEXT_FILES]
    if all(isinstance(path, str) for path in cached):
        return str(Path(str(cached[0])).parent)
    try:
        return snapshot_download(name, allow_patterns=[*_TEXT_FILES, "README.md"], cache_dir=downloads)
    except (OSError, ValueError) as error:
        remedy = "Connect to the internet, or give a folder that holds it: --set towers.text=DIR."
        raise ModelError("the demo's text encoder could not be downloaded", remedy, source=name) from error
