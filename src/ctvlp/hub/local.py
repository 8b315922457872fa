"""Laying a model into the local Hub cache, so that it loads by repo id with no network."""

import hashlib
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id

from ctvlp.errors import OutputError
from ctvlp.files import StrPath, atomic_path
from ctvlp.inference import load_model, load_processor


def publish_locally(
    source: StrPath, repo_id: str, *, overwrite: bool = False, cache_dir: StrPath | None = None
) -> Path:
    """Make `source` the cache's `main` revision of `repo_id`, and return its snapshot. Earlier snapshots stay."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise OutputError("is not a repo id", "Use the form owner/name, such as ctvlp/t3d.", source=repo_id) from error
    repo = Path(cache_dir or constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repo_id, repo_type="model")
    with tempfile.TemporaryDirectory() as staging:
        # Saving afresh proves that it loads, and leaves behind whatever else the run's folder holds.
        load_model(source).save_pretrained(staging)
        load_processor(source).save_pretrained(staging)
        revision, ref = _digest(Path(staging)), repo / "refs" / "main"
        if ref.exists() and ref.read_text() != revision and not overwrite:
            raise OutputError("already names another model in the Hub cache", "Pass --overwrite.", source=repo_id)
        snapshot = repo / "snapshots" / revision
        if not snapshot.exists():
            with atomic_path(snapshot) as partial:
                partial.mkdir()
                for file in Path(staging).iterdir():
                    shutil.move(file, partial)
    with atomic_path(ref, overwrite=True) as partial:
        partial.write_text(revision)
    return snapshot


def _digest(folder: Path) -> str:
    """Forty hex digits, like a commit's, that change with any file."""
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
