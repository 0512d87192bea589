"""Moves shards to rank 0 through one buffer of a fixed size on each rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .. import _native
from .._torch.dtensors import pack
from .._torch.tensors import loaded_torch
from .._weights.arguments import dtype_name
from .group import Group

BUCKET_BYTES = 16 << 20
_ALIGNMENT = 64


class Region(NamedTuple):
    """A PyTorch tensor that is a box of one of the channel's."""

    name: str
    values: Any
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]


def _cut(region: Region, limit_bytes: int) -> Iterator[Region]:
    """Into boxes that fit the limit, across the first dimensions that it takes."""
    values = region.values
    if values.nbytes <= limit_bytes:
        yield region
        return
    axis = next(axis for axis, length in enumerate(values.shape) if length > 1)
    length = values.shape[axis]
    stride = max(1, limit_bytes // (values.nbytes // length))
    for start in range(0, length, stride):
        offset = tuple(at + start * (i == axis) for i, at in enumerate(region.offset))
        part = values.narrow(axis, start, min(stride, length - start))
        yield from _cut(region._replace(values=part, offset=offset), limit_bytes)


class Bucket:
    """Each filling travels as a list of its boxes and then their bytes. An empty list ends."""

    def __init__(self, group: Group) -> None:
        self._group, self._torch = group, loaded_torch()
        self._bytes = self._torch.frombuffer(bytearray(BUCKET_BYTES), dtype=self._torch.uint8)

    def _view(self, start: int, dtype: str, shape: list[int]) -> Any:
        kind = getattr(self._torch, dtype)
        return self._bytes[start : start + math.prod(shape) * kind.itemsize].view(kind).view(shape)

    def _flush(self, boxes: list[Any], used: int) -> None:
        self._group.send_value([boxes, used], 0)
        if boxes:
            self._group.send(self._bytes[:used], 0)

    def send(self, regions: Iterable[Region]) -> None:
        """For every rank but 0. No region may be empty."""
        boxes: list[Any] = []
        used = 0
        for region in regions:
            for name, values, whole_shape, offset in _cut(region, len(self._bytes)):
                if used + values.nbytes > len(self._bytes):
                    self._flush(boxes, used)
                    boxes, used = [], 0
                place = used, str(dtype_name(values.dtype)), list(values.shape)
                self._view(*place).copy_(values.detach())
                boxes.append([name, place, whole_shape, offset])
                used += math.ceil(values.nbytes / _ALIGNMENT) * _ALIGNMENT
        if boxes:
            self._flush(boxes, used)
        self._flush([], 0)

    def receive(self, write: Callable[[_native.Tensors], None]) -> None:
        """For rank 0. The others take turns, so that each refills while the rest send."""
        senders = list(range(1, self._group.size))
        while senders:
            senders = [rank for rank in senders if self._receive_from(rank, write)]

    def _receive_from(self, rank: int, write: Callable[[_native.Tensors], None]) -> bool:
        boxes, used = self._group.receive_value(rank)
        if not boxes:
            return False
        self._group.receive(self._bytes[:used], rank)
        names, places, whole_shapes, offsets = zip(*boxes, strict=True)
        values = tuple(self._view(*place) for place in places)
        shards = b"".join(map(pack, whole_shapes, offsets))
        write(_native.Tensors(names, values, None, False, (), shards))
        return True
