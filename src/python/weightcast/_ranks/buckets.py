"""The buffer of a fixed size in which a rank's shards cross to rank 0, one filling at a time."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import _native
from .._torch.dtensors import pack
from .._torch.tensors import loaded_torch
from .._weights.arguments import dtype_name
from .group import byte_tensor

BUCKET_BYTES = 16 << 20
_ALIGNMENT = 64


class Region(NamedTuple):
    """A PyTorch tensor that is a box of one of the channel's tensors."""

    name: str
    values: Any
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]


class Bucket:
    """Regions lie in it one after another. A list of them, its contents, travels beside it."""

    def __init__(self) -> None:
        self.bytes = byte_tensor(bytearray(BUCKET_BYTES))

    def _view(self, start: int, dtype: str, shape: list[int]) -> Any:
        kind = getattr(loaded_torch(), dtype)
        return self.bytes[start : start + math.prod(shape) * kind.itemsize].view(kind).view(shape)

    def cut(self, region: Region) -> Iterator[Region]:
        """Cuts a region into ones that fit, along as few of its first dimensions as it can."""
        values = region.values
        if values.nbytes <= len(self.bytes):
            yield region
            return
        axis = next(axis for axis, length in enumerate(values.shape) if length > 1)
        length = values.shape[axis]
        stride = max(1, len(self.bytes) // (values.nbytes // length))
        for start in range(0, length, stride):
            offset = tuple(at + start * (i == axis) for i, at in enumerate(region.offset))
            part = values.narrow(axis, start, min(stride, length - start))
            yield from self.cut(region._replace(values=part, offset=offset))

    def fill(self, regions: deque[Region]) -> tuple[list[Any], int]:
        """Takes regions off the queue while they fit. Returns the contents and the bytes used."""
        contents, used = [], 0
        while regions and used + regions[0].values.nbytes <= len(self.bytes):
            name, values, whole_shape, offset = regions.popleft()
            location = used, str(dtype_name(values.dtype)), list(values.shape)
            self._view(*location).copy_(values.detach())
            contents.append((name, location, whole_shape, offset))
            used += math.ceil(values.nbytes / _ALIGNMENT) * _ALIGNMENT
        return contents, used

    def tensors(self, contents: list[Any]) -> _native.Tensors:
        """The regions that another rank's `fill` has put in."""
        names, locations, whole_shapes, offsets = zip(*contents, strict=True)
        values = tuple(self._view(*location) for location in locations)
        shards = b"".join(map(pack, whole_shapes, offsets))
        return _native.Tensors(names, values, None, False, (), shards)
