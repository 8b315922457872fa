"""Publishing a model's weights, config, processor and card: to the Hub in one commit, or into the local Hub cache."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.errors import InputError, ModelError, OutputError, warn
from ctvlp.hub.bundles import sha256
from ctvlp.hub.cards import card_to_publish, texts_in
from ctvlp.hub.repos import CARD_FILE, SETTINGS, WEIGHTS, hub_errors, matches
from ctvlp.hub.results import evaluation_results
from ctvlp.inference import load_config, load_model, load_processor
from ctvlp.inference.identity import model_identity
from ctvlp.inference.task import task_of
from ctvlp.models.base.processing_base import PRIVATE_PREFIX
from ctvlp.models.contrastive.corpus import CONCEPTS_FILE
from ctvlp.models.pretrained import cached_repo, find_file, is_repo_id

MAIN = "main"
_LOCAL_PATH = re.compile(r"(?:~|\.{1,2}|[A-Za-z]:|\\)?[/\\][\w. -]+[/\\]\w")
_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write to this repo's owner."


def publish(
    source: StrPath,
    repo_id: str,
    *,
    public: bool = False,
    revision: str = MAIN,
    metrics: StrPath | None = None,
    dataset: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    token: str | None = None,
    with_concepts: bool = False,
    accept_memorisation: bool = False,
    local: bool = False,
    verify: bool = True,
) -> dict[str, Any]:
    """Upload a model's weights, config, processor and card.

    Args:
        source: The model's folder or repo id.
        repo_id: The name to load it by, as owner/name.
        public: Let anyone download it. Without this, a repo that is public already is refused.
        revision: The branch, which is made if need be.
        metrics: A metrics.json from `ctvlp evaluate`, whose figures go into the card.
        dataset: What the card calls the data of `metrics`.
        overwrite: Replace a model that the branch holds. It stays in the repo's history.
        dry_run: Only list the files. Nothing is sent, and no token is needed.
        token: By default that of `hf auth login`.
        with_concepts: Also upload the phrases mined from the training reports, which are patients' text.
        accept_memorisation: Needed with `public` for a reporter, which can write out its training reports.
        local: Upload nothing, and make it the `main` revision in this machine's Hub cache. Earlier snapshots stay.
        verify: First check that the weights load.

    Returns:
        `repo_id`, `private`, the size of each of the `files`, the `card`, and the commit as `revision`. With `local`,
        also the `snapshot` folder.

    Example:
        ```python
        publish("ctvlp-demo/model", "me/model", dry_run=True)["files"]
        ```
    """
    if local and (public or dry_run or revision != MAIN):
        raise InputError("--public, --dry-run and --revision are for uploads, and --local uploads nothing.")
    check_publishing(load_config(source), repo_id, public and not accept_memorisation)
    with _files_to_publish(source, repo_id, metrics, dataset, with_concepts, verify) as files:
        result: dict[str, Any] = {
            "repo_id": repo_id,
            "private": not public,
            "files": {name: path.stat().st_size for name, path in files.items()},
            "card": files[CARD_FILE].read_text(encoding="utf-8"),
            "revision": None,
        }
        if local:
            result["snapshot"] = _copy_into_cache(repo_id, files, overwrite)
            result["revision"] = result["snapshot"].name
        elif not dry_run:
            result["private"] = open_repo(repo_id, public, token)
            result["revision"] = _commit(repo_id, files, revision, overwrite, token)
        return result


def check_publishing(config: Any, repo_id: str, public: bool) -> None:
    """Refuse a bad name, and to make public a model that can write out its training text. Otherwise warn of one."""
    if not is_repo_id(repo_id) or "/" not in repo_id:
        raise OutputError("is not a repo id", "Use the form owner/name, such as ctvlp/t3d.", source=repo_id)
    if (warning := task_of(config).privacy_warning) and public:
        remedy = "If anyone may read them, use `ctvlp publish --public --accept-memorisation`."
        raise OutputError(f"this model is not made public unasked. {warning}", remedy)
    if warning:
        warn(warning)


@contextmanager
def _files_to_publish(
    source: StrPath, repo_id: str, metrics: StrPath | None, dataset: str | None, with_concepts: bool, verify: bool
) -> Iterator[dict[str, Path]]:
    """The files to publish as `repo_id`, by their names in the repo. `verify` first checks that the weights load.

    The config and the processor are saved afresh into an empty folder, so whatever else lies beside them stays behind.
    """
    if dataset and not metrics:
        raise InputError("--dataset names the data of --metrics", "Give both, or neither.")
    config, processor = load_config(source), load_processor(source)
    holds_rare_words = getattr(config, "holds_rare_words", False)
    # An adapter is merged, since it names its model by a local path.
    saves_weights = holds_rare_words or find_file(source, "adapter_config.json", local_files_only=True)
    model: Any = load_model(source) if verify or metrics or saves_weights else None
    results = []
    if metrics:
        digest = model_identity(model, processor)["weights"]
        results = evaluation_results(metrics, source, task_of(config), dataset, digest)
    card = card_to_publish(source, config, processor, repo_id, results)
    if holds_rare_words:
        model.drop_rare_words(processor)
    with tempfile.TemporaryDirectory() as name:
        staging = Path(name)
        (model if saves_weights else config).save_pretrained(staging)
        processor.save_pretrained(staging)
        for path in staging.glob(f"{PRIVATE_PREFIX}*"):
            if not (with_concepts and path.name == CONCEPTS_FILE):
                path.unlink()
        (staging / CARD_FILE).write_text(str(card), encoding="utf-8")
        files = {path.relative_to(staging).as_posix(): path for path in staging.rglob("*") if path.is_file()}
        files |= {} if saves_weights else _weights(source)
        _refuse_local_paths(files, card.metadata, source)
        yield dict(sorted(files.items()))


def _weights(source: StrPath) -> dict[str, Path]:
    if not (config := find_file(source, "config.json", local_files_only=True)):
        raise ModelError("holds no whole model", "Save one with model.save_pretrained(folder).", source=source)
    folder = config.parent
    names, index = ["model.safetensors"], folder / "model.safetensors.index.json"
    if not (folder / names[0]).is_file() and index.is_file():
        shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
        names = [index.name, *(Path(shard).name for shard in shards)]
    if (folder / "generation_config.json").is_file():
        names.append("generation_config.json")
    return {name: folder / name for name in names}


def _refuse_local_paths(files: dict[str, Path], metadata: dict[str, Any], source: StrPath) -> None:
    """ctvlp saves no local path, but a user's or a plugin's settings may hold one."""
    configs = {name: json.loads(path.read_bytes()) for name, path in files.items() if name.endswith("config.json")}
    for name, settings in (configs | {CARD_FILE: metadata}).items():
        if path := next(filter(_LOCAL_PATH.match, texts_in(settings)), None):
            raise ModelError(f"its {name} holds the local path {path}", "Remove it before publishing.", source=source)


def open_repo(repo_id: str, public: bool, token: str | None = None) -> bool:
    """Make the repo unless it exists, and return whether it is private. Its visibility is never changed."""
    with _client(repo_id, token) as api:
        api.create_repo(repo_id, private=not public, exist_ok=True)
        private = bool(api.model_info(repo_id).private)
    if not private and not public:
        remedy = "Choose another name, or ask for a public upload: --public, or training.hub_private_repo=false."
        raise OutputError("exists and is public", remedy, source=repo_id)
    if private and public:
        warn(f"{repo_id} stays private: its settings on the Hub make it public, with all its history.")
    return private


def _commit(repo_id: str, files: dict[str, Path], branch: str, overwrite: bool, token: str | None) -> str:
    """The files arrive together or not at all. An earlier model's go, since they could shadow the new ones."""
    with _client(repo_id, token) as api:
        if branch != MAIN:
            api.create_branch(repo_id, branch=branch, exist_ok=True)
        head = api.model_info(repo_id, revision=branch).sha
        held = api.list_repo_files(repo_id, revision=head)
        is_new_branch = branch != MAIN and head == api.model_info(repo_id).sha
        if any(matches(name, ("config.json", *WEIGHTS)) for name in held) and not (overwrite or is_new_branch):
            remedy = "Pass --overwrite, or --revision with a new branch's name."
            raise OutputError(f"already holds a model on {branch}", remedy, source=repo_id)
        stale = [name for name in held if name not in files and matches(name, WEIGHTS + SETTINGS)]
        changes: list[CommitOperation] = [CommitOperationDelete(name) for name in stale]
        changes += [CommitOperationAdd(name, path) for name, path in files.items()]
        message = "Upload with ctvlp"
        return api.create_commit(repo_id, changes, commit_message=message, revision=branch, parent_commit=head).oid


@contextmanager
def _client(repo_id: str, token: str | None) -> Iterator[HfApi]:
    if not (token or get_token()):
        raise OutputError("there is no token for the Hub", _LOG_IN, source=repo_id)
    failed = "A model is published whole or not at all. Run `ctvlp publish` again: no file is sent twice."
    with hub_errors(OutputError, repo_id, refused=_LOG_IN, failed=failed):
        yield HfApi(token=token, library_name="ctvlp")


def _copy_into_cache(repo_id: str, files: dict[str, Path], overwrite: bool) -> Path:
    """Returns the snapshot. Its name has forty hex digits, like a commit's, and changes with any file."""
    revision = hashlib.sha256("".join(name + sha256(path) for name, path in files.items()).encode()).hexdigest()[:40]
    repo = cached_repo(constants.HF_HUB_CACHE, repo_id)
    ref, snapshot = repo / "refs" / MAIN, repo / "snapshots" / revision
    if ref.exists() and ref.read_text() != revision and not overwrite:
        raise OutputError("already names another model in the Hub cache", "Pass --overwrite.", source=repo_id)
    if not snapshot.exists():
        with atomic_path(snapshot) as partial:
            for name, path in files.items():
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                copy = shutil.copy if name.startswith(PRIVATE_PREFIX) else shutil.copyfile  # keeps it owner-only
                copy(path, partial / name)
    with atomic_path(ref, overwrite=True) as partial:
        partial.write_text(revision)
    return snapshot
