"""The base of every model: frozen towers, initialisation, and the record of its training."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from ctvlp.errors import InputWarning
from ctvlp.models.backbones.partitioning import whole_weights
from ctvlp.models.base import experience
from ctvlp.models.base.auto_map import InstalledCode
from ctvlp.models.base.configuration_base import ScanConfig


class ScanModel(InstalledCode, PreTrainedModel):
    config_class = ScanConfig
    main_input_name = "pixel_values"
    accepts_loss_kwargs = False  # the loss is a mean already, so Trainer must not rescale it by a token count
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: ScanConfig) -> None:
        config.check()  # from_pretrained sets overrides on a config that is already built
        super().__init__(config)

    def note_experience(self, batch: Mapping[str, Any]) -> None:
        """Record the spacing and field of view of a training batch from `StudyCollator`."""
        if "geometry" in batch:
            self.config.trained_on = experience.updated(self.config.trained_on, batch["geometry"], batch["is_phantom"])

    def warn_if_only_phantoms(self) -> None:
        if self.config.trained_on.get("only_phantoms"):
            warnings.warn(experience.PHANTOM_WARNING, InputWarning, stacklevel=1)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A model fresh from `Trainer` is still in training mode, where dropout and BatchNorm would change results."""
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.train(was_training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for tower in self._frozen_towers():
            tower.eval()  # or its BatchNorm statistics would still drift
        return self

    @classmethod
    @whole_weights()
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(*args, **{**kwargs, "use_safetensors": True})
        (loaded[0] if isinstance(loaded, tuple) else loaded)._freeze()  # loading forgets what was frozen
        return loaded

    def _frozen_towers(self) -> list[nn.Module]:
        return []

    def _freeze(self) -> None:
        for tower in self._frozen_towers():
            tower.requires_grad_(False).eval()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Also runs for whatever a checkpoint lacks, which would otherwise be uninitialised memory."""
        if isinstance(module, nn.Conv3d) and module.bias is None:
            init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, nn.Linear | nn.Conv3d):
            init.kaiming_uniform_(module.weight, a=math.sqrt(5))
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.LayerNorm | nn.modules.batchnorm._BatchNorm | nn.Embedding):
            super()._init_weights(module)
        else:
            for parameter in module.parameters(recurse=False):
                init.normal_(parameter, std=0.02)
            for buffer in module.buffers(recurse=False):
                init.zeros_(buffer)
