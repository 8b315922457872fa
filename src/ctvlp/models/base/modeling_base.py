"""The base of every model: loading, frozen towers, initialisation, and the record of its training."""

import copy
import inspect
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoConfig, PreTrainedModel

from ctvlp.core.files import StrPath
from ctvlp.core.precision import prefers_bf16
from ctvlp.errors import InputWarning, ModelError, warn
from ctvlp.models import keywords
from ctvlp.models.backbones.base import in_bf16
from ctvlp.models.base.adapters import find_adapter, hold_statistics
from ctvlp.models.base.auto_map import InstalledCode
from ctvlp.models.base.configuration_base import ScanConfig
from ctvlp.models.initialization import initialize, marked
from ctvlp.models.pretrained import weight_options, zero3_disabled
from ctvlp.volumes.regions import REGIONS

USE_THE_COLLATOR = (
    "To train, give Trainer data_collator=ctvlp.StudyCollator(processor), and set remove_unused_columns=False."
)
_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions")


class ScanModel(InstalledCode, PreTrainedModel):
    """The base of every method's model and every head."""

    config_class = ScanConfig
    main_input_name = "pixel_values"
    accepts_loss_kwargs = False  # the loss is a mean already, so Trainer must not rescale it by a token count
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    loss_spans_processes = False
    """Whether the loss compares studies with each other, so that `forward` gathers the batch from every process."""
    required_parts: ClassVar[tuple[str, ...]] = ()
    """The parts in which a checkpoint must match weight for weight, even if the caller changes its config."""
    may_autocast = False
    """Whether the model was loaded with no `dtype`, which lets `evaluating` choose the precision."""

    def __init__(self, config: ScanConfig) -> None:
        config.check()  # from_pretrained sets overrides on a config that is already built
        super().__init__(config)
        self._stats: TrainingStats | None = None
        self._unsaved: dict[str, Any] = {}

    @property
    def trained_on(self) -> dict[str, Any]:
        """The spacings, fields of view and body regions that training has seen, up to the latest batch."""
        return self._unsaved or self.config.trained_on

    @property
    def regions(self) -> tuple[str, ...]:
        """Those of "head", "chest" and "abdomen" that the model covers. Empty with no record, or one of crops."""
        return tuple(self.trained_on.get("regions", self.config.released_regions))

    def update_training_stats(self, batch: Mapping[str, Any]) -> None:
        """Widen `trained_on` by a training batch from `StudyCollator`."""
        if "geometry" in batch:
            if self._stats is None or self._stats.record != self.trained_on:
                self._stats = TrainingStats(self.trained_on, self.regions)
            self._stats.update(batch["geometry"])
            self._unsaved = self._stats.record

    def update_config(self) -> None:
        """Write what training has changed into the config. Saving does this, as does `eval()`; `forward` never does."""
        self.config.trained_on, self._unsaved = self.trained_on, {}

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        self.update_config()
        super().save_pretrained(*args, **options)

    def warn_if_only_phantoms(self) -> None:
        if self.trained_on.get("only_phantoms"):
            warnings.warn(PHANTOM_WARNING, InputWarning, stacklevel=1)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A model fresh from `Trainer` is still in training mode, where dropout and BatchNorm would change results.

        Where the device has bf16, the vision tower of a float32 model runs under autocast. Text, projections, scores
        and gradients stay in float32.
        """
        was_training = self.training
        token = in_bf16.set(self.may_autocast and self.dtype == torch.float32 and prefers_bf16(self.device))
        self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            in_bf16.reset(token)
            self.train(was_training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if not mode:
            self.update_config()
        for tower in self._frozen_towers():
            tower.eval()  # or its BatchNorm statistics would still drift
        return self

    @classmethod
    @zero3_disabled()
    def from_pretrained(cls, pretrained_model_name_or_path: StrPath | None = None, *args: Any, **options: Any) -> Any:
        """Load a saved model, or a peft adapter merged into the model that it names.

        A checkpoint that lacks a weight of its saved config, or holds a spare one, is refused. A changed config, or a
        subclass, may add or drop layers outside `required_parts`. Hub kernels are off unless `use_kernels=True`.

        Args:
            pretrained_model_name_or_path: A folder or a repo id.
            options: Those of transformers, and config fields that replace the saved ones.

        Returns:
            The model, in eval mode.

        Example:
            >>> model = T3DModel.from_pretrained("runs/t3d", dtype="bfloat16", freeze_text=True)
        """
        source, wants_info = pretrained_model_name_or_path, options.get("output_loading_info")
        takers = PreTrainedModel.from_pretrained, cls.from_pretrained, cls
        arguments = {name for taker in takers for name in inspect.signature(taker).parameters}
        known = keywords.field_names(cls.config_class)
        for name in keywords.warn_of_misspelt(cls.__name__, options.keys() - arguments, known):
            del options[name]
        of_adapter = options.get("adapter_kwargs") or {}  # where AutoModel has already gone on to the adapter's model
        if adapter := find_adapter(of_adapter.get("_adapter_model_path", source), **options | of_adapter):
            rest = {name: options[name] for name in options.keys() - {"adapter_kwargs", "revision", "subfolder"}}
            model, info = cls.from_pretrained(adapter.base, *args, **rest | {"output_loading_info": True})
            model = adapter.merged_into(model)
        else:
            model, info = super().from_pretrained(source, *args, **weight_options(options))
            model._require_weights(info, source, options)
            model._restore_start_values({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
        model.may_autocast = all(options.get(name) in (None, "auto") for name in ("dtype", "torch_dtype"))
        model._freeze()  # loading forgets what was frozen
        return (model, info) if wants_info else model

    @property
    def has_adapter(self) -> bool:
        """Whether peft has wrapped this model. Only what peft trains is then saved, so nothing else may change."""
        return hasattr(self, "peft_config")

    @property
    def peft_config(self) -> Any:
        """peft sets this when it adds an adapter, and deletes it on unloading. It offers no other hook."""
        return self._peft_config

    @peft_config.setter
    def peft_config(self, config: Any) -> None:
        if not self.has_adapter:
            self._on_adapter()
        self._peft_config = config

    @peft_config.deleter
    def peft_config(self) -> None:
        del self._peft_config
        self._on_unload()

    def _on_adapter(self) -> None:
        norms = [layer for layer in self.modules() if getattr(layer, "track_running_stats", False)]
        self._norm_hooks = [norm.register_forward_pre_hook(hold_statistics) for norm in norms]

    def _on_unload(self) -> None:
        for hook in self._norm_hooks:
            hook.remove()

    def _output_flags(self, options: Mapping[str, Any]) -> dict[str, bool]:
        """Those of `output_hidden_states` and `output_attentions` that a call, or else the config, switches on."""
        if switches := [name for name, value in options.items() if isinstance(value, bool)]:
            keywords.warn_of_misspelt(type(self).__name__, switches, _OUTPUT_FLAGS)
        for name in keywords.only(options, ("position_ids", "inputs_embeds")):
            warn(f"{type(self).__name__} takes no {name}, so it has no effect.")
        asked = {flag: getattr(self.config, flag) for flag in _OUTPUT_FLAGS} | keywords.only(options, _OUTPUT_FLAGS)
        return {flag: True for flag, is_on in asked.items() if is_on}

    def _require_weights(self, info: Mapping[str, Any], source: StrPath | None, options: dict[str, Any]) -> None:
        missing, spare = set(info["missing_keys"]), set(info["unexpected_keys"])
        required = {name for name in missing | spare if source is None or name.split(".")[0] in self.required_parts}
        if source is not None and (missing or spare) and not required:
            saved = self._saved_weight_names(source, keywords.only(options, keywords.REPO_OPTIONS))
            required = (missing & saved) | (spare - saved)
        if required:
            name = min(required)
            cause = f"has no weight for {name}" if name in missing else f"has a spare weight, {name}"
            remedy = "Load it with the class and the settings that it was saved with, or copy the folder again."
            raise ModelError(f"{cause}: its weights and the config disagree", remedy, source=source)

    @classmethod
    def _saved_weight_names(cls, source: StrPath, repo: dict[str, Any]) -> set[str]:
        """The weights that a checkpoint should hold, by its saved config and class."""
        config = cls.config_class.from_pretrained(source, **repo)
        names = config.architectures or [cls.__name__]
        saved_by = next((parent for parent in cls.__mro__ if parent.__name__ in names), None)
        config = AutoConfig.from_pretrained(source, trust_remote_code=False, **repo) if saved_by is None else config
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return set((saved_by or MODEL_MAPPING[type(config)])(config).state_dict())

    @torch.no_grad()
    def _restore_start_values(self, missing: Collection[str]) -> None:
        """Loading builds on the meta device, so a subclass's tensors that the checkpoint lacks are uninitialised."""
        others = [part for part in self.modules() if isinstance(part, PreTrainedModel)]
        foreign = {layer for part in others if not isinstance(part, ScanModel) for layer in part.modules()}
        unset = []
        for name in (*missing, *dict(self.named_non_persistent_buffers())):
            path, _, leaf = name.rpartition(".")
            if (layer := self.get_submodule(path)) not in foreign and leaf not in marked(layer):
                unset.append(name)
        if unset:
            new = type(self)(copy.deepcopy(self.config))
            for name in unset:
                self.get_parameter_or_buffer(name).copy_(new.get_parameter_or_buffer(name))

    def _frozen_towers(self) -> list[nn.Module]:
        return []

    def _freeze(self) -> None:
        for tower in self._frozen_towers():
            tower.requires_grad_(False).eval()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Also runs for whatever a checkpoint lacks, which would otherwise be uninitialised memory."""
        initialize(module)


PHANTOM_WARNING = "This model was trained only on synthetic phantoms. It knows nothing of real patients."

RAREST_REGION = 0.02
"""A region that a smaller share of the training scans shows is not covered: large cohorts hold a few stray scans."""
WEIGHT_OF_LONG_SCANS = 0.1
"""What a scan of several regions counts for each of them, since some chest scans reach far into the abdomen."""


class TrainingStats:
    """Widens a record by each training batch.

    Args:
        record: The record so far.
        regions: The regions that the model covers so far. They are kept.
    """

    def __init__(self, record: dict[str, Any], regions: Sequence[str]) -> None:
        self.record = record
        self.inherited = [*(name in regions for name in REGIONS), bool(record.get("other_regions"))]
        self.counts, self.scans = torch.zeros(len(REGIONS) + 1, dtype=torch.double), 0

    def update(self, geometry: Tensor) -> None:
        """`geometry` is `StudyCollator`'s, of shape (batch, 11)."""
        spacing, extent, regions, is_phantom = geometry.cpu().split([3, 3, len(self.counts), 1], dim=1)
        record = dict(self.record)
        for name, micrometres in (("spacing", spacing), ("field_of_view", extent)):
            values = micrometres.double() / 1000
            if name in record:
                values = torch.cat([values, values.new_tensor([record[name]["min"], record[name]["max"]])])
            record[name] = {"min": values.amin(0).tolist(), "max": values.amax(0).tolist()}
        record["only_phantoms"] = record.get("only_phantoms", True) and bool(is_phantom.all())
        self.counts += (regions * torch.where(regions.sum(dim=1, keepdim=True) > 1, WEIGHT_OF_LONG_SCANS, 1)).sum(dim=0)
        self.scans += len(geometry)
        *covered, other = (torch.tensor(self.inherited) | (self.counts >= RAREST_REGION * self.scans)).tolist()
        names = [name for name, is_covered in zip(REGIONS, covered, strict=True) if is_covered]
        self.record = record | {"regions": names, "other_regions": other}
