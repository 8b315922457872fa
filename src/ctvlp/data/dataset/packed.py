"""Scans and masks on their way to the device: kept small, and augmented only when they are unpacked there."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

DEPTH, HEIGHT, WIDTH = -3, -2, -1


@dataclass(frozen=True)
class Change:
    """One draw of an `Augmentation`, which can be carried out later and on any device. By default, none."""

    flips: tuple[int, ...] = ()
    transpose: bool = False
    shifts: tuple[int, ...] = (0, 0, 0)
    offset: float | None = None

    def of_voxels(self, voxels: Tensor) -> Tensor:
        return self.move(voxels) if self.offset is None else self.move(voxels) + self.offset

    def move(self, volume: Tensor) -> Tensor:
        """Flip, turn and shift the last three axes. The edge is repeated: rolling would bring in the other side."""
        volume = volume.flip(self.flips) if self.flips else volume
        volume = volume.transpose(HEIGHT, WIDTH) if self.transpose else volume
        if not any(self.shifts):
            return volume
        inside = moved = volume.new_empty(volume.shape)
        edges = []
        for axis, shift in zip((DEPTH, HEIGHT, WIDTH), self.shifts, strict=True):
            gap = min(abs(shift), volume.shape[axis] - 1)
            kept, is_forward = volume.shape[axis] - gap, shift > 0
            empty = inside.narrow(axis, 0 if is_forward else kept, gap)
            inside = inside.narrow(axis, gap if is_forward else 0, kept)
            volume = volume.narrow(axis, 0 if is_forward else gap, kept)
            edges.append((empty, inside.narrow(axis, 0 if is_forward else kept - 1, 1)))
        inside.copy_(volume)
        for empty, edge in reversed(edges):
            empty.copy_(edge.clone())
        return moved


@dataclass(frozen=True)
class Packed:
    """Scans as 16-bit HU, or masks as bits, not yet augmented or scaled.

    It has a row for each study. It stays on the host, and only the rows that are unpacked go to the device.

    Attributes:
        data: HU (rows, depth, height, width), or each row's masks as one string of bits.
        changes: Each row's augmentation.
        mask_shape: (organs, depth, height, width), if `data` holds bits.
        scale: Turns a row's HU (1, depth, height, width) into a model's channels.
        device, dtype: Those of the unpacked tensor. Masks are always booleans.
    """

    data: Tensor
    changes: tuple[Change, ...] = (Change(),)
    mask_shape: tuple[int, ...] | None = None
    scale: Callable[[Tensor], Tensor] | None = None
    device: torch.device | str = "cpu"
    dtype: torch.dtype | None = None

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """In a loader's worker, the result is written straight into shared memory."""
        rows = [row for part in parts for row in part.data]
        data = default_collate(rows if len({row.dtype for row in rows}) == 1 else [row.float() for row in rows])
        return replace(parts[0], data=data, changes=tuple(change for part in parts for change in part.changes))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, data=self.data[rows], changes=self.changes[rows])

    def numel(self) -> int:
        """`Trainer` counts operations by this."""
        return self.data.numel()

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None, **_: Any) -> Self:
        return replace(self, device=device, dtype=dtype)

    def pin_memory(self) -> Self:
        """A `DataLoader` pins only what has this method."""
        return replace(self, data=self.data.pin_memory())

    def unpack(self) -> Tensor:
        rows = map(self._unpack_row, self.data.to(self.device, non_blocking=self.data.is_pinned()), self.changes)
        first = next(rows)
        whole = first.new_empty((len(self), *first.shape), dtype=self.dtype)
        whole[0] = first
        for index, row in enumerate(rows, 1):
            whole[index] = row
        return whole

    def _unpack_row(self, row: Tensor, change: Change) -> Tensor:
        if self.mask_shape is None:
            return change.of_voxels(row) if self.scale is None else self.scale(change.of_voxels(row)[None])
        if row.device.type == "cpu":
            bits = torch.from_numpy(np.unpackbits(row.numpy()).view(bool))
        else:
            bits = (row[:, None] & row.new_tensor([128, 64, 32, 16, 8, 4, 2, 1])).bool().flatten()
        return change.move(bits[: math.prod(self.mask_shape)].view(self.mask_shape))


def unpack(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch with a tensor in place of each `Packed`."""
    return {name: value.unpack() if isinstance(value, Packed) else value for name, value in batch.items()}


def stack_organ_masks(masks: Sequence[Packed | None], organs: int) -> Any:
    """The studies' masks, which unpack to booleans (studies, organs, depth, height, width). A None gives empty ones."""
    if not (present := [one for one in masks if one is not None]):
        return torch.zeros(len(masks), organs, 1, 1, 1, dtype=torch.bool)
    empty = Packed(torch.zeros_like(present[0].data), mask_shape=present[0].mask_shape)
    return Packed.join([empty if one is None else one for one in masks])
