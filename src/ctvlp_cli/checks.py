"""What every command refuses before it imports torch, which takes seconds: a missing input or a malformed option.

Arguments are known by their names. Whatever passes is checked again, in full, by the code that uses it.
"""

# Unlike those of `Path`, the functions of `os.path` never raise.
# ruff: noqa: PTH110, PTH111, PTH112

import os
from collections.abc import Mapping
from os.path import exists, expanduser, isdir
from typing import Any

from ctvlp.core.arguments import NO_SUCH_MODEL, checked_threshold, dtype_name, require_finished_model
from ctvlp.core.files import require_writable
from ctvlp.errors import InputError, ModelError
from ctvlp_cli.options import READING_OPTIONS

_WITH_OTHER_MODELS = ("convert", "fetch", "label", "review")  # a release, a download or a server
_IF_MISSING = {
    "index": ("does not exist", "Give the --out folder of `ctvlp embed MODEL --data manifest.csv --out INDEX`."),
    "metrics": ("does not exist", "Give the metrics.json that `ctvlp evaluate` wrote."),
    "recipe": ("is neither a recipe's name nor a file", "Use a YAML file, or a name that `ctvlp train --help` lists."),
    "root": ("is not a folder", "Give the folder that the dataset was downloaded to."),
    "weights": ("is not a file", "Give the makers' weights."),
}


def check_arguments(command: str, arguments: Mapping[str, Any]) -> None:
    def given(*names: str) -> list[Any]:
        values = (arguments[name] for name in names if arguments.get(name) is not None)
        return [one for value in values for one in (value if isinstance(value, tuple | list) else [value])]

    def missing(*names: str) -> list[str]:
        paths = map(str, given(*names))
        return [path for path in paths if not path.startswith("hf:") and not exists(expanduser(path))]

    dtype_name(arguments.get("dtype"))
    for threshold in given("threshold"):
        checked_threshold(threshold)
    if command != "import" and given(*READING_OPTIONS):
        from ctvlp.volumes import ScanFile

        ScanFile(".", **{name: arguments.get(name) for name in READING_OPTIONS})
    if os.environ.get("WORLD_SIZE", "1") != "1":  # the nodes may see different files, and must stop together
        return
    for out in given("out"):
        require_writable(out)
    for name, message in _IF_MISSING.items():
        for path in missing(name):
            if name != "recipe" or path.endswith((".yaml", ".yml")):  # any other name may be a plugin's
                raise InputError(*message, source=path)
    checked = [] if arguments.get("as_json") else ["manifests"]  # `check --json` lists it among the problems
    for path in missing("data", "predictions", "table", *checked):
        from ctvlp.data.tables.io import read_table

        read_table(path)  # for its error
    for model in given("model", "models", "also", "start") if command not in _WITH_OTHER_MODELS else ():
        require_model(model)
    has_table = arguments.get("dicom") or (command in ("classify", "report") and given("out"))
    gets_a_row = has_table or arguments.get("as_json") or len(given("scans", "data")) > 1
    for path in missing("scan") if gets_a_row else missing("scan", "scans"):
        from ctvlp.volumes.io.reading import open_scan

        open_scan(path)


def require_model(source: str) -> None:
    if isdir(source):
        require_finished_model(source)
    elif not _may_be_fetched(source):
        raise ModelError(*NO_SUCH_MODEL, source=source)


def _may_be_fetched(name: str) -> bool:
    """False only if the name is no repo id, or neither the cache nor the Hub has it. The loader waits out an outage."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import repo_folder_name

    try:
        if exists(f"{constants.HF_HUB_CACHE}/{repo_folder_name(repo_id=name, repo_type='model')}"):
            return True
        return "/" in name and bool(get_hf_file_metadata(hf_hub_url(name, "config.json")))
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.OfflineModeIsEnabled):
        return False
    except (OSError, errors.HTTPError):
        return True
