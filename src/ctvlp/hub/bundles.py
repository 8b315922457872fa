"""A bundle: models laid out as a Hub cache in plain files, to carry to a machine with no network."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from typing_extensions import TypedDict

from ctvlp.core.files import StrPath, atomic_path, locked, require_free, require_writable
from ctvlp.core.progress import Stages, unwatched
from ctvlp.core.validation import require_format, validate
from ctvlp.data.cache.downloads import retried
from ctvlp.errors import ModelError, OutputError, warn
from ctvlp.evaluation.text.meteor import HOW_TO_GET_WORDNET, copy_wordnet
from ctvlp.hub.repos import CARD_FILE, SETTINGS, WEIGHTS, hub_errors, matches
from ctvlp.models.pretrained import cached_repo, no_safetensors

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX_FILE = "bundle.json"
CHECKSUM_FILE = "SHA256SUMS"
_TERMS = (CARD_FILE, "LICENSE*", "USE_POLICY*")
_WORDNET = "wordnet"
_CONVERTER = "SFconvertbot"

Selection = tuple[str | None, Sequence[str]]
"""A revision, or None for the newest, and the patterns of the files to take from it."""
WHOLE_MODEL: Selection = None, WEIGHTS + SETTINGS


class _Entry(TypedDict):
    revision: str
    bytes: int
    sha256: dict[str, str]


def write_bundle(
    repos: Mapping[str, Selection], out: StrPath, *, wordnet: bool = False, stages: Stages = unwatched
) -> dict[str, Any]:
    """Put models into a new bundle, or add those that an existing one lacks. Returns each model's revision and size.

    They come by way of the Hub cache, so after a failure only the unfinished files start again. With `wordnet`,
    this machine's copy of METEOR's synonyms goes along.
    """
    require_writable(out := Path(out))
    with locked(out):
        models, downloads, pending = _read_index(out), {}, list(repos.items())
        while pending:
            name, selection = pending.pop(0)
            if not (name in downloads or _is_complete(out, name, models.get(name), selection)):
                models[name], downloads[name] = _download(name, selection, stages)
                config = json.loads(path.read_bytes()) if (path := downloads[name].get("config.json")) else {}
                if config.get("adapter_only"):  # such a reporter reads its language model by name
                    pending.append((config["language_model_id"], WHOLE_MODEL))
        with nullcontext(out) if (out / INDEX_FILE).exists() else atomic_path(out) as folder:
            folder.mkdir(exist_ok=True)
            if wordnet and not (folder / _WORDNET).exists() and not copy_wordnet(folder / _WORDNET):
                warn(f"WordNet was not found, so METEOR will have no synonyms. {HOW_TO_GET_WORDNET} Then fetch again.")
            _add(folder, models, downloads)
    return {name: {"revision": entry["revision"], "bytes": entry["bytes"]} for name, entry in models.items()}


def _read_index(out: Path) -> dict[str, _Entry]:
    if not (path := out / INDEX_FILE).is_file():
        require_free(out)
        return {}
    try:
        index = json.loads(path.read_text(encoding="utf-8"))
        version, models = index["format_version"], index["models"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OutputError("is not a bundle's index", "Choose another --out.", source=path) from error
    require_format(version, FORMAT_VERSION, path, OutputError)
    return validate(models, dict[str, _Entry], path, name="models", error=OutputError)


def _is_complete(out: Path, repo_id: str, entry: _Entry | None, selection: Selection) -> bool:
    if entry is None or (selection == WHOLE_MODEL and not any(matches(name, WEIGHTS) for name in entry["sha256"])):
        return False
    files = [_snapshot(out, repo_id, entry) / name for name in entry["sha256"]]
    return all(map(Path.is_file, files)) and sum(path.stat().st_size for path in files) == entry["bytes"]


def _snapshot(out: Path, repo_id: str, entry: _Entry) -> Path:
    return cached_repo(out, repo_id) / "snapshots" / entry["revision"]


def _download(repo_id: str, selection: Selection, stages: Stages) -> tuple[_Entry, dict[str, Path]]:
    """The model's entry for the index, and its files in the Hub cache."""
    pinned, patterns = selection
    with hub_errors(ModelError, repo_id, failed="Check the connection, and run the command again."):
        api = HfApi(library_name="ctvlp")
        revision = str(retried(partial(api.model_info, repo_id, revision=pinned)).sha)
        names = retried(partial(api.list_repo_files, repo_id, revision=revision))
        wanted = {name: revision for name in names if matches(name, (*patterns, *_TERMS))}
        if selection == WHOLE_MODEL and not any(matches(name, WEIGHTS) for name in names):
            wanted |= _converted_weights(api, repo_id, revision)
        files: dict[str, Path] = {}
        with stages(f"Fetching {repo_id}") as progress:
            for name, commit in wanted.items():
                progress(len(files), len(wanted))
                files[name] = Path(retried(partial(hf_hub_download, repo_id, name, revision=commit)))
            progress(len(files), len(wanted))
    size, sums = sum(path.stat().st_size for path in files.values()), {name: sha256(files[name]) for name in files}
    return _Entry(revision=revision, bytes=size, sha256=sums), files


def _converted_weights(api: HfApi, repo_id: str, revision: str) -> dict[str, str]:
    """Where a repo has only pickles, transformers reads the Hub's conversion, which waits in a pull request."""
    for request in api.get_repo_discussions(repo_id, author=_CONVERTER, discussion_type="pull_request"):
        commits = api.list_repo_commits(repo_id, revision=request.git_reference) if request.author == _CONVERTER else []
        if len(commits) > 1 and commits[1].commit_id == revision:
            logger.info("%s has no safetensors, so they come from the Hub's conversion.", repo_id)
            names = api.list_repo_files(repo_id, revision=commits[0].commit_id)
            if weights := {name: commits[0].commit_id for name in names if matches(name, WEIGHTS)}:
                return weights
    raise no_safetensors(repo_id)


def _add(out: Path, models: Mapping[str, _Entry], downloads: Mapping[str, Mapping[str, Path]]) -> None:
    for repo_id, files in downloads.items():
        for name, path in files.items():
            with atomic_path(_snapshot(out, repo_id, models[repo_id]) / name, overwrite=True) as staged:
                _link_or_copy(path.resolve(), staged)
        _write(cached_repo(out, repo_id) / "refs" / "main", models[repo_id]["revision"])
    listed = {path.relative_to(out): sha256(path) for path in sorted((out / _WORDNET).glob("*"))}
    for repo_id, entry in models.items():
        listed |= {_snapshot(Path(), repo_id, entry) / name: digest for name, digest in entry["sha256"].items()}
    _write(out / CHECKSUM_FILE, "".join(f"{digest}  {path.as_posix()}\n" for path, digest in listed.items()))
    _write(out / INDEX_FILE, json.dumps({"format_version": FORMAT_VERSION, "models": models}, indent=2))


def _link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no room, and unlike the cache's symbolic links it survives any way of copying the bundle."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _write(path: Path, text: str) -> None:
    with atomic_path(path, overwrite=True) as staged:
        staged.write_text(text, encoding="utf-8", newline="\n")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
