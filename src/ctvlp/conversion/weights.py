"""The makers' file of weights, and the account of where each of its tensors goes."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from ctvlp.errors import ModelError


class Rule(NamedTuple):
    """Our weight whose name matches `ours` is the makers' tensor `theirs`, after `change`. `theirs` may use groups."""

    ours: str
    theirs: str
    change: Callable[[Tensor], Tensor] = torch.clone


class Weights:
    """A state dict in a safetensors file or a PyTorch pickle. Of a pickle, only tensors are ever loaded.

    Args:
        path: The file.
        remedy: What to tell a user whose file is not the expected one.
    """

    def __init__(self, path: Path, remedy: str) -> None:
        self.path, self._remedy, self._used = path, remedy, set[str]()
        try:
            is_pickle = path.suffix.lower() != ".safetensors"
            loaded: Any = torch.load(path, map_location="cpu", weights_only=True) if is_pickle else load_file(path)
        except UnpicklingError as error:
            raise self.misfit("is no file of tensors alone, and nothing else is ever unpickled") from error
        except Exception as error:  # a damaged file fails in a dozen ways
            raise self.misfit(
                f"cannot be read as weights ({str(error).partition('.')[0] or 'it ends early'})"
            ) from error
        if not isinstance(loaded, Mapping):
            raise self.misfit("holds no state dict")
        if stray := [name for name, item in loaded.items() if not (isinstance(name, str) and torch.is_tensor(item))]:
            raise self.misfit(f"its entry {stray[0]!r} is no tensor")
        self._tensors: Mapping[str, Tensor] = loaded

    def take(self, name: str) -> Tensor:
        """A tensor, which now counts as used."""
        if name not in self._tensors:
            raise self.misfit(f"has no tensor {name}")
        if not self._tensors[name].isfinite().all():
            raise self.misfit(f"its {name} holds values that are not finite")
        self._used.add(name)
        return self._tensors[name]

    def shape(self, name: str, axes: int) -> torch.Size:
        if len(shape := self.take(name).shape) != axes:
            raise self._misshapen(name)
        return shape

    def count(self, template: str) -> int:
        """How many layers there are: for how many of 0, 1, 2… in `template`'s {} there is a tensor."""
        self.take(template.format(0))
        return next(index for index in itertools.count() if template.format(index) not in self._tensors)

    def converted(self, like: Mapping[str, Tensor], rules: Sequence[Rule]) -> dict[str, Tensor]:
        """A tensor for each in `like`, of its shape and type, by the first rule that matches its name."""
        result = {}
        for name, own in like.items():
            match, rule = next((match, rule) for rule in rules if (match := re.fullmatch(rule.ours, name)))
            tensor = self.take(theirs := match.expand(rule.theirs))
            try:
                result[name] = rule.change(tensor.to(own.dtype)).contiguous()
            except (RuntimeError, IndexError) as error:
                raise self._misshapen(theirs) from error
            if result[name].shape != own.shape:
                raise self._misshapen(theirs)
        return result

    def left_over(self, unused: Sequence[str]) -> list[str]:
        """The names of the tensors that were not used. One that matches no pattern in `unused` is an error."""
        left = sorted(self._tensors.keys() - self._used)
        if unknown := [name for name in left if not any(re.fullmatch(pattern, name) for pattern in unused)]:
            more = f", and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            raise self.misfit(f"holds tensors that this model has no place for: {', '.join(unknown[:5])}{more}")
        return left

    def misfit(self, cause: str) -> ModelError:
        return ModelError(cause, self._remedy, source=self.path)

    def _misshapen(self, name: str) -> ModelError:
        return self.misfit(f"its {name} has the shape {tuple(self._tensors[name].shape)}, which does not fit the rest")
