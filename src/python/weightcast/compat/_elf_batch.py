"""ELF's `Batch`: tensors or arrays by key, which share a batch dimension."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from weightcast import MismatchError


def tensor_slice(t: Any, dim: int, b: int, e: int | None = None) -> Any:
    """A view of indices `b` up to `e` of one dimension; by default of `b` alone, which it keeps."""
    end = (b + 1 or None) if e is None else e
    return t[(slice(None),) * (dim % t.ndim) + (slice(b, end),)]


def _fitted(key: str, value: Any, target: torch.Tensor) -> torch.Tensor:
    """A scalar, or else the value in the target's shape, from which it may differ by 1s."""
    if isinstance(value, torch.Tensor):
        source = value.detach()
    elif isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
        source = torch.stack(list(value)).detach()
    else:
        source = torch.from_numpy(np.array(value))
    if source.ndim == 0 or source.shape == target.shape:
        return source
    if source.squeeze().shape != target.squeeze().shape:
        raise MismatchError(
            f"{key!r} has shape {tuple(source.shape)}, and must have {tuple(target.shape)}"
        )
    return source.reshape(target.shape)


class Batch:
    """Keeps its tensors in `batch`. The one that a callback gets has the other attributes too."""

    batchsize: int
    max_batchsize: int
    smem: Any

    def __init__(
        self, _GC: Any = None, _batchdim: int = 0, _histdim: int | None = None, **tensors: Any
    ) -> None:
        self.GC = _GC
        self.batchdim = _batchdim
        self.histdim = _histdim
        self.batch = tensors

    def __getitem__(self, key: str) -> Any:
        """The tensor, or else that of `last_` + key from its second row on."""
        if key in self.batch:
            return self.batch[key]
        if key in self:
            return self.batch[f"last_{key}"][1:]
        raise KeyError(f"the batch has neither {key!r} nor 'last_{key}'")

    def __contains__(self, key: str) -> bool:
        return key in self.batch or f"last_{key}" in self.batch

    def empty_copy(self) -> Batch:
        return Batch(self.GC, self.batchdim, self.histdim)

    def _map(self, change: Callable[[Any], Any]) -> Batch:
        changed = self.empty_copy()
        changed.batch = {key: change(tensor) for key, tensor in self.batch.items()}
        return changed

    def first_k(self, batchsize: int) -> Batch:
        """Views of the first rows."""
        return self._map(lambda tensor: tensor_slice(tensor, self.batchdim, 0, batchsize))

    def add(self, key: str, value: Any) -> Batch:
        self.batch[key] = value
        return self

    def setzero(self) -> None:
        for tensor in self.batch.values():
            tensor[...] = 0

    def copy_from(self, src: Batch | Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Copies tensors, arrays, lists and scalars in. Returns the extra and the missing keys.

        A value of None is passed over. One of the wrong shape raises before anything is written.
        """
        values = src.batch if isinstance(src, Batch) else src
        targets = {
            key: torch.as_tensor(tensor)
            for key, tensor in self.batch.items()
            if values.get(key) is not None
        }
        sources = {key: _fitted(key, values[key], target) for key, target in targets.items()}
        for key, target in targets.items():
            target.copy_(sources[key])
        extra = [key for key in values if key not in self.batch]
        return extra, [key for key in self.batch if key not in values]

    def hist(self, s: int, key: str | None = None) -> Any:
        """One step of the history dimension, which stays: of one tensor, or of all as a batch."""
        if (dim := self.histdim) is None:
            raise ValueError("the batch has no history dimension")
        if key is None:
            return self._map(lambda tensor: tensor_slice(tensor, dim, s))
        return tensor_slice(self[key], dim, s)

    def half(self) -> Batch:
        return self._map(lambda tensor: tensor.half())

    def cpu2gpu(self, gpu: int | None, non_blocking: bool = True) -> Batch:
        return self._map(lambda tensor: tensor.cuda(gpu, non_blocking=non_blocking))

    def cpu2cpu(self, gpu: int | None = None, non_blocking: bool = True) -> Batch:
        """A copy. The arguments are those of `cpu2gpu`, and have no effect."""
        return self._map(lambda t: t.copy() if isinstance(t, np.ndarray) else t.clone())

    def transfer_cpu2gpu(self, batch_gpu: Batch, non_blocking: bool = True) -> None:
        for key, tensor in self.batch.items():
            batch_gpu[key].copy_(tensor, non_blocking=non_blocking)

    def transfer_cpu2cpu(self, batch_dst: Batch, non_blocking: bool = True) -> None:
        for key, tensor in self.batch.items():
            batch_dst[key][...] = tensor

    def pin_clone(self) -> Batch:
        return self._map(lambda tensor: tensor.clone().pin_memory())

    def to_numpy(self) -> dict[str, Any]:
        return self._map(lambda t: t if isinstance(t, np.ndarray) else t.numpy(force=True)).batch
