"""What a run must share with the unfinished one that it resumes: its settings, texts, labels and files' contents."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from datasets import Dataset, DatasetDict

from ctvlp.core.files import StrPath
from ctvlp.data import finding_names
from ctvlp.data.cache.stamps import source_files
from ctvlp.data.manifest.columns import LABEL_COLUMNS, PATH_COLUMNS, READING_COLUMNS, bytes_column
from ctvlp.errors import InputError, warn
from ctvlp.training.loop.arguments import StudyArguments, global_batch_size
from ctvlp.training.loop.zero import stage_of
from ctvlp.training.recipes import SECTIONS, DataSettings, Recipe, Settings

FORMAT_VERSION = 3
"""A run of an earlier format keeps that format's rules for splits and finding columns."""
READ_ALL_UP_TO = 4 * 2**30
"""Bytes. Of files that hold more than this in all, only the sizes and evenly spaced blocks are compared."""
OPEN_ALL_UP_TO = 100_000
"""Of more scans and masks than this, 10,000 are opened. Other files are compared by size, and folders not at all."""
_BLOCK, _BLOCKS = 4096, 8

# Prefixes of the settings that may change on resuming, since they do not affect what is learned.
_FREE_IN_FORMAT_1 = (
    *("activation_checkpointing", "dataloader_", "ddp_", "deepspeed", "global_batch_size", "gradient_", "logging_"),
    *("per_device_", "report_to", "save_"),
)
_FREE = (
    *(f"training.{name}" for name in (*_FREE_IN_FORMAT_1, "hub_", "push_to_hub", "run_name", "torch_compile")),
    *("model.micro_batch_size", "data.skip_bad_scans"),
)
_NAMING_FILES = (
    "--from",
    "towers.",
    "processor.vocabulary",
    "processor.knowledge_model",
    "processor.labeller",
    "processor.question_table",
)
_COLUMNS = ("report", "class", "patient", "study", *PATH_COLUMNS, *READING_COLUMNS, *LABEL_COLUMNS)
_MODEL_FILES = ("*config.json", "tokenizer*", "vocab*", "*.jinja", "*.safetensors")


@dataclass
class Identity:
    """Digests of what a run learns from. None depends on where a file lies, so a dataset may be moved.

    Attributes:
        parts: A digest for each setting and column, under the name that a message gives it.
        files: A digest of each scan and mask, in the order of the rows.
        paths: Where each of `files` lies now.
        format_1: The one digest that a run of format 1 recorded. It covers paths, but no content or reading option.
    """

    parts: dict[str, str]
    files: list[str | None]
    paths: list[str]
    format_1: str

    def differences(self, record: Settings) -> list[str]:
        """The names of the settings, columns or files that are not as in a `RunFolder`'s record."""
        if "format_1" in record:
            if record["format_1"] != self.format_1:
                return ["a setting, a row, or the data's folder (an earlier ctvlp began it, and recorded that)"]
            if any(f"the {name} column" in self.parts for name in READING_COLUMNS):
                cause = "was begun by a ctvlp that did not record slope, intercept and the other reading options"
                warn(f"This run {cause}. If they have changed since, start again with another --out.")
            return []
        names = dict.fromkeys([*self.parts, *(name for name in record["parts"] if not name.startswith(_FREE))])
        if changed := [name for name in names if self.parts.get(name) != record["parts"].get(name)]:
            return changed
        files = zip(self.paths, self.files, record["files"], strict=True)
        return [path for path, now, then in files if then is not None and now != then]

    def allow_replacing(self, error: InputError) -> set[str]:
        """Let the files that `error` names be replaced before the run is resumed. Returns their paths."""
        named = {path for path in self.paths if f"{path}: " in str(error)}
        self.files = [None if path in named else digest for path, digest in zip(self.paths, self.files, strict=True)]
        return named


def identify(recipe: Recipe, args: StudyArguments, studies: DatasetDict, start: StrPath | None) -> Identity:
    """The validation rows count only if they choose the best checkpoint."""
    parts = {name: _digest(value) for name, value in _settings(recipe, args, start).items()}
    splits = list(studies.values()) if args.metric_for_best_model else [studies["train"]]
    names = [name for name in (*_COLUMNS, *finding_names(splits[0])) if name in splits[0].column_names]
    columns = {name: [cell for rows in splits for cell in rows[name][:]] for name in names}
    paths = [path for name in PATH_COLUMNS for path in columns.get(name, ()) if path]
    parts["the number of rows"] = _digest([len(rows) for rows in splits])
    for name, cells in columns.items():
        if name in ("patient", "study"):  # ids may be made from paths, so only who shares one counts
            parts[f"the {name} column"] = _digest(pd.factorize(pd.Series(cells))[0].tolist())
        elif any(cell not in ("", None) for cell in cells):
            parts[f"the {name} column"] = _digest([bool(cell) for cell in cells] if name in PATH_COLUMNS else cells)
    parts["the order of the findings"] = _digest(finding_names(splits[0]))
    for name in set(map(bytes_column, PATH_COLUMNS)).intersection(splits[0].column_names):
        embedded = (row[name] or b"" for rows in splits for row in rows.select_columns(name))
        parts[f"the {name} column"] = _digest([hashlib.sha256(content).hexdigest() for content in embedded])
    return Identity(parts, _source_digests(paths), paths, format_1(recipe, args, studies["train"], start))


def began_in_format_1(record: Settings, today: Recipe, earlier: Recipe) -> bool:
    """Whether the run of `record` has the recipe as format 1 resolved it, `earlier`."""

    def is_recorded(recipe: Recipe) -> bool:
        model = {f"model.{name}": _digest(value) for name, value in recipe.model.items() if name != "micro_batch_size"}
        return model == {name: digest for name, digest in record["parts"].items() if name.startswith("model.")}

    if record.get("began_in_format_1"):
        return True
    # Format 2 gave format 1's presets to a recipe that named findings or the statement loss, and did not record that.
    return record["format_version"] == 2 and is_recorded(earlier) and not is_recorded(today)


def format_1(recipe: Recipe, args: StudyArguments, rows: Dataset, start: StrPath | None) -> str:
    """The digest in the record of a format 1 run. It must stay exactly as it is, for those runs to resume."""
    sections = asdict(recipe)
    settings = {
        "format_version": 1,
        **{name: sections[name] for name in ("method", "preset", "towers")},
        "model": {name: value for name, value in sections["model"].items() if name != "micro_batch_size"},
        "processor": sections["processor"],
        "data": {name: getattr(recipe.data, name) for name in ("findings", "fraction", "sampler", "skip_bad_scans")},
        "training": {
            key: value for key, value in sorted(recipe.training.items()) if not key.startswith(_FREE_IN_FORMAT_1)
        },
    }
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    digest = hashlib.sha256("\0".join(map(str, [text, start, *_batching(recipe, args).values()])).encode())
    for column in ("volume", "report", "class", "segmentation", "organ_mask", *finding_names(rows)):
        if column in rows.column_names:
            digest.update(repr(rows[column][:]).encode())
    return digest.hexdigest()


def _batching(recipe: Recipe, args: StudyArguments) -> Settings:
    return {
        "the global batch size": global_batch_size(args),
        # For a loss over pairs, accumulation changes the negatives.
        "gradient accumulation": hasattr(recipe.classes.config, "micro_batch_size")
        and args.gradient_accumulation_steps,
        # DeepSpeed's checkpoints hold one part for each process.
        "DeepSpeed's stage or number of processes": args.deepspeed and (stage_of(args.deepspeed), args.world_size),
    }


def _settings(recipe: Recipe, args: StudyArguments, start: StrPath | None) -> Settings:
    """Each setting under its dotted name. One that names a local file or model stands for the content."""
    sections, defaults = asdict(recipe), asdict(DataSettings())
    sections["data"] = {name: value for name, value in sections["data"].items() if value != defaults[name]}
    settings = {f"{section}.{name}": value for section in SECTIONS for name, value in sections[section].items()}
    settings |= {"method": recipe.method, "--from": start and str(start)}
    for name, value in settings.items():
        if name.startswith(_NAMING_FILES) and value and isinstance(value, str):
            settings[name] = _contents([files]) if (files := _named_files(Path(value))) else value
    return {name: value for name, value in settings.items() if not name.startswith(_FREE)} | _batching(recipe, args)


def _named_files(path: Path) -> list[Path]:
    try:
        return [path] if path.is_file() else sorted({file for pattern in _MODEL_FILES for file in path.glob(pattern)})
    except OSError:
        return []


def _source_digests(paths: list[str]) -> list[str | None]:
    distinct = list(dict.fromkeys(paths))
    opened = distinct if len(distinct) <= OPEN_ALL_UP_TO else distinct[:: -(-len(distinct) // 10_000)]
    read = dict(zip(opened, _contents(list(map(_source_files, opened))), strict=True))
    return [read.get(path) or (str(os.path.getsize(path)) if os.path.isfile(path) else None) for path in paths]  # noqa: PTH113, PTH202


def _source_files(path: str) -> list[Path]:
    try:
        return list(source_files(Path(path)))
    except (OSError, ValueError):  # the reader will say what is wrong
        return []


def _contents(sources: Sequence[list[Path]]) -> list[str]:
    """A digest of each source's files. The last block counts, and in a gzip file it holds a checksum of the rest."""

    def sampled(files: list[Path], sizes: list[int]) -> str:
        first_middle_last = sorted({0, len(files) // 2, len(files) - 1})
        chosen = range(len(files)) if read_all or not files else first_middle_last
        return _digest([sizes, [_read(files[index], sizes[index], read_all) for index in chosen]])

    with ThreadPool(16) as pool:  # mostly waiting, on a network disk
        all_sizes = pool.map(lambda files: [_size(file) for file in files], sources)
        read_all = sum(map(sum, all_sizes)) <= READ_ALL_UP_TO
        return pool.starmap(sampled, zip(sources, all_sizes, strict=True))


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except (OSError, ValueError):
        return 0


def _read(path: Path, size: int, read_all: bool) -> str | None:
    try:
        with path.open("rb") as file:
            if read_all:
                return hashlib.file_digest(file, "sha256").hexdigest()
            digest = hashlib.sha256()
            for index in range(_BLOCKS):
                file.seek(max(size - _BLOCK, 0) * index // (_BLOCKS - 1))
                digest.update(file.read(_BLOCK))
            return digest.hexdigest()
    except (OSError, ValueError):
        return None


def _digest(value: Any) -> str:
    text = yaml.dump(value) if isinstance(value, dict) else repr(value)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
