"""Checkpoint tensors that are blocks of a model's tensor, as an expert is of the fused experts.

They need no copy before the publish, and those of a DTensor stay sharded.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from ._models import on_mesh_device


class Slice(NamedTuple):
    """A block of a source tensor, perhaps transposed.

    Attributes:
        start: The source's index of its first element.
        dims: The source's dimension for each of its own, or None where its size is 1.
    """

    start: tuple[int, ...]
    dims: tuple[int | None, ...]
    shape: tuple[int, ...]

    def of(self, source: torch.Tensor) -> torch.Tensor:
        strides = source.stride()
        offset = source.storage_offset() + sum(map(operator.mul, self.start, strides))
        own_strides = [1 if dim is None else strides[dim] for dim in self.dims]
        return source.as_strided(self.shape, own_strides, offset)

    def spans(self, dim: int, size: int) -> bool:
        return dim in self.dims and self.shape[self.dims.index(dim)] == size


def slice_of(view: torch.Tensor, source: torch.Tensor) -> Slice | None:
    """Which block of a dense source the view is, or None if it is no block of it."""
    if view.untyped_storage() is not source.untyped_storage():
        return None
    if view.dtype != source.dtype or not view.numel():
        return None
    offset, extents = int(view.storage_offset()), [*zip(source.shape, source.stride(), strict=True)]
    start = tuple(offset // stride % size for size, stride in extents)
    by_stride = {stride: dim for dim, (size, stride) in enumerate(extents) if size > 1}
    dims: list[int | None] = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        dim = by_stride.pop(stride, None) if size > 1 else None
        if size > 1 and (dim is None or start[dim] + size > source.shape[dim]):
            return None
        dims.append(dim)
    return Slice(start, tuple(dims), tuple(view.shape))


def sharded_like(local: torch.Tensor, mesh: Any, placements: Any, shape: Any) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def cut(source: torch.Tensor, slices: Mapping[str, Slice]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each slice of the source. For a DTensor this is collective."""
    if not isinstance(source, DTensor):
        source = source.detach()
        for name, block in slices.items():
            yield name, block.of(source)
        return
    # The ranks exchange their shards if those lie along a dimension that the slices cut, as FSDP2's
    # shards of fused experts do. Each rank then holds a part of every expert.
    sizes = enumerate(source.shape)
    uncut = [dim for dim, size in sizes if all(s.spans(dim, size) for s in slices.values())]
    fitting = [Replicate(), *map(Shard, uncut)]
    placements = [p if p.is_replicate() or p in fitting else fitting[-1] for p in source.placements]
    local = on_mesh_device(source).redistribute(placements=placements).to_local()
    sharded = {p.dim for p in placements if isinstance(p, Shard)}
    for name, block in slices.items():
        pairs = zip(block.dims, block.shape, strict=True)
        shape = tuple(local.shape[dim] if dim in sharded else size for dim, size in pairs)
        own = [Shard(block.dims.index(p.dim)) if isinstance(p, Shard) else p for p in placements]
        part = block._replace(shape=shape).of(local)
        yield name, sharded_like(part, source.device_mesh, own, block.shape)
