"""The base of every processor: its settings, and how it is saved and loaded."""

import copy
import inspect
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from transformers import CONFIG_MAPPING, BatchFeature, ProcessorMixin

from ctvlp.core.files import StrPath, atomic_path
from ctvlp.core.validation import require_format
from ctvlp.data.dataset.collator import Augmentation, StudyProcessor
from ctvlp.data.manifest.columns import READING_COLUMNS
from ctvlp.errors import InputError, ModelError
from ctvlp.models import keywords
from ctvlp.models.base.adapters import holder_of
from ctvlp.models.base.auto_map import InstalledCode, auto_map, write_shim
from ctvlp.models.base.configuration_base import FORMAT_VERSION
from ctvlp.models.pretrained import find_file, require_vocabulary
from ctvlp.models.pretrained import reading as loading
from ctvlp.volumes import CTVolumeProcessor, Scan
from ctvlp.volumes.processor import SETTING_TYPES

NO_PROCESSOR = "holds no ctvlp processor", "Add it with processor.save_pretrained(folder)."
_TOKENIZER_OPTIONS = ("use_fast", "backend", "add_prefix_space")
PRIVATE_PREFIX = "_"
"""transformers' `Trainer` uploads no file whose name starts with this, and neither does `ctvlp publish`."""


@dataclass
class ScanSettings:
    """What a processor saves beside its grid. `augmentation` holds the fields of `Augmentation`."""

    augmentation: dict[str, float] = field(default_factory=lambda: asdict(Augmentation()))


class ScanProcessor(InstalledCode, StudyProcessor, ProcessorMixin):
    """Turns scans into a model's inputs.

    Args:
        feature_extractor: The `CTVolumeProcessor` that makes `pixel_values`, (batch, channels, depth, height, width).
        *parts: Further parts, such as a tokenizer.
        **settings: The fields of `settings_class`.

    Example:
        >>> ScanProcessor(CTVolumeProcessor())("scan.nii.gz", return_tensors="pt")["pixel_values"]
    """

    settings_class: ClassVar[type[ScanSettings]] = ScanSettings
    shared_with_config: ClassVar[tuple[str, ...]] = ()
    """Settings that the model's config holds too. A recipe gives them once, under `model`."""
    tokenizer: Any = SimpleNamespace(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    """Stands in where there is no text, since `Trainer` asks every processor's tokenizer for these."""

    def __init__(self, feature_extractor: CTVolumeProcessor, *parts: Any, **settings: Any) -> None:
        super().__init__(feature_extractor, *parts)
        keywords.refuse_unknown("the processor", settings, keywords.field_names(self.settings_class))
        self.settings = self.settings_class(**copy.deepcopy(settings))
        keywords.refuse_unknown("the augmentation", self.settings.augmentation, keywords.field_names(Augmentation))
        self.settings.augmentation = asdict(self.augmentation)

    def __call__(self, images: Scan | Sequence[Scan], return_tensors: str | None = None, **reading: Any) -> Any:
        """Read scans onto the model's grid.

        Args:
            images: A scan or a list of them: paths, or anything else that `load_volume` takes.
            return_tensors: "pt" for torch. By default NumPy.
            reading: How to read them, as for `load_volume`.

        Returns:
            `pixel_values` (scans, channels, depth, height, width).

        Example:
            >>> processor(["a.nii.gz", "b.nii.gz"], return_tensors="pt")
        """
        return BatchFeature(dict(self.feature_extractor(images, return_tensors, **self._reading_options(reading))))

    def _reading_options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Those of a call's spare keywords that say how to read a scan. Any other is warned of."""
        known = [*READING_COLUMNS, *inspect.signature(self).parameters]
        unknown = keywords.warn_of_unknown(f"A call of {type(self).__name__}", given, known)
        return {name: value for name, value in given.items() if name not in unknown}

    @property
    def model_input_names(self) -> list[str]:
        return ["pixel_values"]

    def saved_settings(self) -> dict[str, Any]:
        return copy.copy(vars(self.settings))

    def to_dict(self) -> dict[str, Any]:
        settings = copy.deepcopy(self.saved_settings())
        shim = auto_map(AutoProcessor=type(self).__name__)
        return super().to_dict() | {"settings": settings, "format_version": FORMAT_VERSION, "auto_map": shim}

    def to_json_file(self, json_file_path: StrPath) -> None:
        super().to_json_file(json_file_path)
        write_shim(json_file_path)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: StrPath, *args: Any, **options: Any) -> Any:
        """Load a saved processor. One that lacks a part is refused; an adapter without one has its model's.

        Args:
            pretrained_model_name_or_path: A folder or a repo id.
            options: Those of transformers, and settings that replace the saved ones.

        Example:
            >>> processor = T3DProcessor.from_pretrained("runs/t3d", findings=["Emphysema"])
        """
        source = holder_of("processor_config.json", pretrained_model_name_or_path, **options)
        has_text = "tokenizer" in cls.get_attributes() and options.get("tokenizer") is None
        if any(find_file(source, name, **options) for name in ("config.json", "processor_config.json")):
            if not find_file(source, "processor_config.json", **options):
                raise ModelError(*NO_PROCESSOR, source=source)
            if has_text and not find_file(source, "tokenizer_config.json", **options):
                raise ModelError("holds no tokenizer_config.json", "Copy it back from the original.", source=source)
        try:
            loaded = super().from_pretrained(source, *args, **options)
        except (ValueError, TypeError) as error:
            if isinstance(error, InputError) or not has_text or find_file(source, "tokenizer.json", **options):
                raise
            raise ModelError("holds no tokenizer.json", "Copy it back from the original.", source=source) from error
        processor = loaded[0] if isinstance(loaded, tuple) else loaded
        if has_text:
            require_vocabulary(processor.tokenizer, source, **options)
        processor.feature_extractor.regions = _model_regions(source, **options)
        processor.load_extras(source, **options)
        return loaded

    def load_extras(self, source: StrPath, **options: Any) -> None:
        """Read any further files that a subclass's `save_pretrained` writes."""

    @classmethod
    def from_dict(cls, processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Keywords of `from_pretrained` that name a setting replace the saved one."""
        version = processor_dict.get("format_version", FORMAT_VERSION)
        require_format(version, FORMAT_VERSION, "processor_config.json", ModelError)
        names = keywords.field_names(cls.settings_class)
        given = {name: kwargs.pop(name) for name in names if name in kwargs}
        parts = [processor_dict[name] for name in cls.get_attributes()]
        processor = cls(*parts, **processor_dict.get("settings", {}) | given)
        known = (*keywords.LOADING_OPTIONS, *_TOKENIZER_OPTIONS, *SETTING_TYPES)
        spare = [name for name in kwargs if name not in known and not any(hasattr(part, name) for part in parts)]
        for name in (*given, *spare):  # a tokenizer keeps every keyword, and would save it
            getattr(processor.tokenizer, "init_kwargs", {}).pop(name, None)
        if kwargs.pop("return_unused_kwargs", False):
            return processor, kwargs
        if "_from_pipeline" not in kwargs:  # which passes the model's keywords here too
            keywords.warn_of_unknown(cls.__name__, spare, [*names, *SETTING_TYPES])
        return processor


def _model_regions(source: StrPath, **options: Any) -> tuple[str, ...]:
    """`ScanModel.regions` of the model that is saved beside a processor, if one is."""
    file = find_file(holder_of("config.json", source, **options), "config.json", **options)
    with loading(file or source, "Copy it back from the original."):
        config = json.loads(file.read_bytes()) if file else {}
    kind = config.get("model_type")
    released = getattr(CONFIG_MAPPING[kind], "released_regions", ()) if kind in CONFIG_MAPPING else ()
    return tuple(config.get("trained_on", {}).get("regions", released))


class PrivateFile:
    """Goes before `ScanProcessor` among a class's bases. Only its owner can read the file, and no upload holds it."""

    private_file: ClassVar[str]
    _is_uploading = False

    def private_text(self) -> str:
        """The file's content. If it is empty there is no file."""
        raise NotImplementedError

    def find_private_file(self, source: StrPath, **options: Any) -> Path | None:
        """None also where another user saved the model: it then loads as if it were published."""
        path = find_file(source, self.private_file, **options)
        return path if path and os.access(path, os.R_OK) else None

    def save_pretrained(self, save_directory: StrPath, push_to_hub: bool = False, **options: Any) -> Any:
        """As in transformers. The private file is written after any upload."""
        saved = super().save_pretrained(str(save_directory), push_to_hub, **options)  # type: ignore[misc]
        path = Path(save_directory, self.private_file)
        if not self._is_uploading and (text := self.private_text()):
            with atomic_path(path, overwrite=True, private=True) as partial:
                partial.write_text(text, encoding="utf-8")
        else:
            path.unlink(missing_ok=True)
        return saved

    def push_to_hub(self, *args: Any, **options: Any) -> Any:
        """As in transformers, without the private file."""
        public = copy.copy(self)
        public._is_uploading = True
        return super(PrivateFile, public).push_to_hub(*args, **options)  # type: ignore[misc]
