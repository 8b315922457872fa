"""From the makers' files to a ctvlp folder."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HTTPError
from transformers import PreTrainedTokenizerBase

from ctvlp.conversion.colipri import COLIPRI
from ctvlp.conversion.merlin import MERLIN
from ctvlp.conversion.organic3d import ORGANIC3D
from ctvlp.conversion.release import Release, Weights
from ctvlp.core.files import StrPath, atomic_path, require_free
from ctvlp.core.registry import Registry
from ctvlp.data.cache.downloads import retried
from ctvlp.data.cache.store import cache_directory
from ctvlp.errors import ModelError, OutputError
from ctvlp.hub.bundles import Selection, sha256
from ctvlp.hub.cards import new_card
from ctvlp.hub.repos import CARD_FILE, hub_errors
from ctvlp.models import ContrastiveModel
from ctvlp.models.backbones.text import token_limit
from ctvlp.models.pretrained import is_on_hub
from ctvlp.volumes import CTVolumeProcessor

logger = logging.getLogger(__name__)

RELEASES: Registry[Release] = Registry("released model", {"colipri": COLIPRI, "merlin": MERLIN, "organic3d": ORGANIC3D})
DEFAULT_MODEL = "ctvlp/t3d"
_TOKENIZER_FILES = ("config.json", "tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt")
_LEAST_SHARE = 0.99  # of the embedding's rows that have a token: the rest may be padding
_FORCED = (
    "**It was converted with `--force`, and with a tokenizer that is not that of {makers}** ({known:,} tokens, for "
    "{rows:,} rows). Unless the weights were trained with it, the scores mean nothing."
)


def convert(
    name: str,
    out: StrPath | None = None,
    *,
    weights: StrPath | None = None,
    tokenizer: StrPath | None = None,
    region: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Write a released model as a ctvlp folder: safetensors, config, processor and card.

    Args:
        name: "colipri", "merlin" or "organic3d".
        out: The folder to write. By default, `name` in the current one.
        weights: The makers' file of weights, for ORGANIC-3D beside their config.json. By default it is downloaded.
        tokenizer: The repo id or folder of the makers' text encoder. Only its tokenizer and its config are read.
        region: For a model of several body regions, the only one that this copy is to look at.
        force: Take a tokenizer that is not the makers'. The card then says so.

    Returns:
        `model`, the folder `out`, the count of `parameters`, and the names of the file's `unused` tensors.

    Example:
        >>> folder = ctvlp.convert("colipri")["out"]
        >>> pipeline("ct-zero-shot", folder)("scan.nii.gz", ["Emphysema"])
    """
    release, out = RELEASES.find(name := name.lower()), Path(out or name)
    require_free(out)
    if region not in (None, *(covered := release.model.config_class.released_regions)):
        raise ModelError(f"cannot be {region!r}", f"For {name}, give {' or '.join(covered)}.", source="region")
    if weights is not None and not Path(weights).is_file():
        raise ModelError("is not a file", f"Give the makers' {release.filename}.", source=weights)
    tokenizer = str(tokenizer or release.tokenizer_id)
    text_tokenizer, text_config = _read_tokenizer(release, tokenizer, name)
    is_makers = tokenizer == release.tokenizer_id or _is_copy(text_tokenizer, release)
    if not (is_makers or force):
        cause = f"is not the tokenizer of {release.tokenizer_id}, and with another the scores mean nothing"
        remedy = "Leave out --tokenizer, or give a copy of theirs. If the weights were trained with it, add --force."
        raise ModelError(cause, remedy, source=tokenizer)
    files = [release.filename, *release.other_files]
    path = Path(weights or _download(release.repo_id, None, files, name, "--weights") / release.filename)
    tensors = Weights(path, f"Give {release.filename} of {release.repo_id}, or a state dict with the same layers.")
    model = _model(release, tensors, text_config)
    unused = tensors.left_over(release.unused)

    known, rows = len(text_tokenizer), model.config.text_config.vocab_size
    if known > rows or (known < _LEAST_SHARE * rows and not force):
        cause = f"has {known} tokens, and the weights know {rows}"
        raise ModelError(cause, f"Give the tokenizer of {release.tokenizer_id}.", source=tokenizer)
    text_tokenizer.model_max_length = release.max_text_length(tensors)
    limit = token_limit(text_tokenizer, model.config.text_config)
    grid = CTVolumeProcessor(**release.volume_settings)
    processor = release.processor(grid, text_tokenizer, max_text_length=limit, **release.processor_settings)
    if region:
        model.config.trained_on = {"regions": [region]}
        processor.settings.findings = list(model.config.released_findings.get(region, processor.settings.findings))
    origin = "a file that was given to it" if weights else f"their `{release.filename}`"
    notice = f"{release.notice}\n\n`ctvlp convert` made this copy from {origin}, whose SHA-256 is `{sha256(path)}`."
    if not is_makers or known < _LEAST_SHARE * rows:
        notice += f"\n\n{_FORCED.format(known=known, rows=rows, makers=release.tokenizer_id)}"
    with atomic_path(out) as folder:
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        card = new_card(model.config, processor, release.sources, notice=notice)
        (folder / CARD_FILE).write_text(str(card), encoding="utf-8")
    return {"model": name, "out": out, "parameters": model.num_parameters(), "unused": unused}


def default_model() -> str:
    """The model of a pipeline that is given none: `ctvlp/t3d` where that resolves, or else COLIPRI, converted once."""
    cached = try_to_load_from_cache(DEFAULT_MODEL, "config.json")
    try:
        resolves = file_exists(DEFAULT_MODEL, "config.json")
    except (OSError, HTTPError):  # with no Hub to ask, loading by name reads the cache
        resolves = isinstance(cached, str)
    if resolves:
        return DEFAULT_MODEL
    if isinstance(cached, str):  # the Hub does not know a model that `publish --local` laid into the cache
        return str(Path(cached).parent)
    folder = cache_directory() / "models" / "colipri"
    logger.warning(
        "No model was given and %s was not found, so this is COLIPRI, for chest CT: %s", DEFAULT_MODEL, folder
    )
    if not (folder / "config.json").is_file():
        try:
            convert("colipri", folder)
        except OutputError:
            if not (folder / "config.json").is_file():  # unless another process got there first
                raise
    return str(folder)


def hub_files(names: Iterable[str]) -> dict[str, Selection]:
    """What converting these models downloads: for each repo id, a revision and patterns of file names."""
    files: dict[str, Selection] = {}
    for release in map(RELEASES.find, names):
        files[release.repo_id] = None, [release.filename, *release.other_files]
        files[release.tokenizer_id] = release.tokenizer_revision, _TOKENIZER_FILES
    return files


def _model(release: Release, weights: Weights, text_config: dict[str, Any]) -> ContrastiveModel:
    config = release.config(weights, text_config)
    try:
        with torch.device("meta"):
            model = release.model(config)
    except ValueError as error:
        raise weights.misfit(f"its sizes make no model ({error})") from error
    constants = {
        "vision_model.is_trained": torch.tensor(True),
        "logit_scale": torch.tensor(-math.log(config.temperature)),
    }
    rest = {name: tensor for name, tensor in model.state_dict().items() if name not in constants}
    model.load_state_dict(constants | weights.converted(rest, release.rules), assign=True)
    return model


def _is_copy(tokenizer: PreTrainedTokenizerBase, release: Release) -> bool:
    return len(tokenizer) == release.tokenizer_size and tokenizer.get_vocab().keys() >= set(release.tokenizer_words)


def _read_tokenizer(release: Release, source: str, name: str) -> tuple[PreTrainedTokenizerBase, dict[str, Any]]:
    """The tokenizer, and the `config.json` beside it if there is one."""
    folder, remedy = Path(source), f"Give a folder with the tokenizer files of {release.tokenizer_id}."
    if is_on_hub(source):
        revision = release.tokenizer_revision if source == release.tokenizer_id else None
        folder = _download(source, revision, _TOKENIZER_FILES, name, "--tokenizer")
    if not any((folder / file).is_file() for file in ("tokenizer.json", "vocab.txt", "vocab.json")):
        raise ModelError("holds no tokenizer", remedy, source=source)
    try:
        tokenizer = release.load_tokenizer(folder)
        config = dict(json.loads(path.read_bytes())) if (path := folder / "config.json").is_file() else {}
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise ModelError(f"its tokenizer cannot be read ({error})", remedy, source=source) from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ModelError("holds another kind of tokenizer", remedy, source=source)
    tokenizer.init_kwargs.pop("auto_map", None)  # it would name the makers' remote code
    return tokenizer, config


def _download(repo_id: str, revision: str | None, patterns: Sequence[str], name: str, option: str) -> Path:
    """The folder in the Hub cache that holds a repo's matching files."""
    logger.info("Fetching %s…", repo_id)
    remedy = (
        f"Check the connection. Without one, run `ctvlp fetch {name} --out BUNDLE` on another machine, "
        f"or give a copy to `ctvlp convert {name} {option}`."
    )
    with hub_errors(ModelError, repo_id, failed=remedy):
        return Path(retried(lambda: snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns))))
