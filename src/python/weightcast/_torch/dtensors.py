"""Finds the part of a DTensor that this rank holds, as the library's regions describe it."""

import functools
import math
import struct
import sys
from collections.abc import Sequence
from typing import Any

from .._errors import InvalidError
from .tensors import loaded_torch

_MAX_DIMENSIONS = 8


def pack(whole_shape: tuple[int, ...], offset: tuple[int, ...]) -> bytes:
    """A wcast_shard."""
    padding = (0,) * (_MAX_DIMENSIONS - len(whole_shape))
    return struct.pack("16q", *whole_shape, *padding, *offset, *padding)


def unpack(shard: bytes, dimensions: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What `pack` was given."""
    words = struct.unpack("16q", shard)
    return words[:dimensions], words[_MAX_DIMENSIONS:][:dimensions]


def _cuts(placements: tuple[Any, ...], sizes: tuple[int, ...]) -> list[int]:
    """The mesh dimensions that cut the tensor, in the order in which they do.

    FSDP2 over tensor parallelism cuts last though it comes first, and says so by a split factor.
    """
    cuts: list[int] = []
    deferred: list[int] = []
    for i, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(f"is placed as {placement!r}, so no rank has its values")
        factor = getattr(placement, "split_factor", 1)
        later = zip(placements[i + 1 :], sizes[i + 1 :], strict=True)
        if factor == 1:
            cuts.append(i)
        elif factor == math.prod(n for p, n in later if getattr(p, "dim", None) == placement.dim):
            deferred.insert(0, i)
        else:
            raise ValueError(f"is placed as {placement!r}, so a rank's shard is not one block")
    return cuts + deferred


@functools.lru_cache(maxsize=4096)
def _locate(
    whole_shape: tuple[int, ...],
    placements: tuple[Any, ...],
    sizes: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> tuple[tuple[int, ...], bytes]:
    """The shape and place of a rank's shard. DTensor cuts as `torch.chunk` does."""
    shape, offset = list(whole_shape), [0] * len(whole_shape)
    for i in _cuts(placements, sizes):
        axis = placements[i].dim
        piece = -(-shape[axis] // sizes[i])
        begin = min(shape[axis], piece * coordinate[i])
        offset[axis] += begin
        shape[axis] = min(piece, shape[axis] - begin)
    return tuple(shape), pack(whole_shape, tuple(offset))


def _split(tensor: Any) -> tuple[Any, bytes]:
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("is on a mesh without this rank")
    if tensor.ndim > _MAX_DIMENSIONS:
        raise ValueError(f"has more than {_MAX_DIMENSIONS} dimensions")
    shape, shard = _locate(
        tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate)
    )
    with loaded_torch().no_grad():
        local = tensor.to_local()
    if hasattr(local, "wait"):  # the result of a collective that may be under way
        local = local.wait()
    if tuple(local.shape) == shape:
        return local, shard
    if local.numel() or math.prod(shape):
        raise ValueError(f"has a shard of {list(local.shape)} where its placement gives {shape}")
    return local.detach().view(shape), shard  # an empty shard may have any empty shape


WHOLE = pack((), ())  # in a pull, the shard of a tensor that is not cut


def is_dtensor_type(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def localise(names: Sequence[str], values: Sequence[Any]) -> tuple[list[Any], dict[str, bytes]]:
    """The values with this rank's shard for each DTensor, and the wcast_shard of each of those."""
    local, shards = list(values), {}
    for i, name in enumerate(names):
        try:
            if is_dtensor_type(type(values[i])):
                local[i], shards[name] = _split(values[i])
        except ValueError as error:
            raise InvalidError(f"tensor {name!r} {error}; redistribute() it") from None
    return local, shards
