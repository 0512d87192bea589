"""Turns one rank's DTensors into the shards that the library takes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import secrets
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import _native
from ._errors import Error, InvalidError, InvalidTypeError, MismatchError
from ._frameworks import loaded_torch
from ._replicas import Replicas, is_statistic
from ._weights import Binding

_MAX_RANK = 8

# The shards' places, then a wcast_group.
Sharding = tuple[bytes, int, int, int]


def _pack(whole_shape: tuple[int, ...], offset: tuple[int, ...]) -> bytes:
    """A wcast_shard."""
    padding = (0,) * (_MAX_RANK - len(whole_shape))
    return struct.pack("16q", *whole_shape, *padding, *offset, *padding)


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
    return tuple(shape), _pack(whole_shape, tuple(offset))


def _split(tensor: Any) -> tuple[Any, bytes]:
    """A DTensor's local tensor, and where that lies."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("is on a mesh without this rank")
    if tensor.ndim > _MAX_RANK:
        raise ValueError(f"has more than {_MAX_RANK} dimensions")
    shape, place = _locate(
        tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), tuple(coordinate)
    )
    local = tensor.to_local()
    if hasattr(local, "wait"):  # the result of a collective that may be under way
        local = local.wait()
    if tuple(local.shape) != shape and (local.numel() or math.prod(shape)):
        raise ValueError(f"has a shard of {list(local.shape)} where its placement gives {shape}")
    return local, place


def _localise(
    tensors: _native.Tensors, exact: bytes | None = None
) -> tuple[_native.Tensors, dict[str, bytes]]:
    """This rank's tensors, and the places of those that are not whole."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    values, places = list(tensors.values), {}
    with loaded_torch().no_grad():
        for i, name in enumerate(tensors.names):
            if isinstance(values[i], dtensor):
                try:
                    values[i], places[name] = _split(values[i])
                except ValueError as error:
                    raise InvalidError(f"tensor {name!r} {error}; redistribute() it") from None
    local = _native.Tensors(tensors.names, tuple(values), exact, False)
    local.device()  # looks at each, so that a call which gets this far reaches the library
    return local, places


def _host() -> tuple[str, int, int]:
    """Alike in processes that share a kernel and a shared-memory folder."""
    folder = os.stat(os.environ.get("WEIGHTCAST_DIR") or "/dev/shm")
    return Path("/proc/sys/kernel/random/boot_id").read_text(), folder.st_dev, folder.st_ino


class Shards:
    """This rank's place in a process group, and its shards' places in their tensors."""

    def __init__(self, group: Any) -> None:
        distributed = sys.modules.get("torch.distributed")
        if distributed is None or not isinstance(group, distributed.ProcessGroup):
            raise InvalidTypeError(
                "group must be a torch.distributed process group that has this rank, such as "
                f"torch.distributed.group.WORLD or mesh.get_group(), not {group!r}"
            )
        self._distributed, self._group = distributed, group
        self._places: dict[str, bytes] = {}
        self._replicas: Replicas | None = None  # until a publish has succeeded
        self._calls = 0

    def _meet(self, complaint: str | None) -> int:
        """The one collective. Gives a number that only this group has."""
        answers: list[Any] = [None] * self._group.size()
        answer = None if complaint else _host(), complaint, secrets.randbits(63)
        self._distributed.all_gather_object(answers, answer, group=self._group)
        for rank, (_, theirs, _) in enumerate(answers):
            if theirs and not complaint:
                raise InvalidError(f"rank {rank} gave up: {theirs}")
        strangers = [rank for rank, (host, *_) in enumerate(answers) if host != answers[0][0]]
        if strangers and not complaint:
            raise InvalidError(
                f"ranks {strangers} do not share rank 0's host and shared-memory folder. If each "
                "host holds a whole copy of the model, pass the group of this host's ranks, such "
                "as mesh.get_group('shard'). Otherwise gather full tensors on one rank, publish "
                "them there without a group, and let a relay take them to the other hosts"
            )
        return int(answers[0][2])

    def open(self, bound: Binding) -> tuple[_native.Tensors, Sharding]:
        """Meets the other ranks, and gives what creates the channel."""
        try:
            local, self._places = _localise(bound.tensors, bound.is_buffer)
            _host()
        except (Error, OSError) as error:
            self._meet(str(error))
            raise
        shards = b"".join(
            self._places.get(name) or _pack(tuple(value.shape), (0,) * len(value.shape))
            for name, value in zip(local.names, local.values, strict=True)
        )
        group_id = self._meet(None)
        are_buffers = bound.is_buffer or map(is_statistic, local.names)
        parameters = {
            n for n, is_buffer in zip(local.names, are_buffers, strict=True) if not is_buffer
        }
        self._replicas = Replicas(self._group, group_id, parameters - self._places.keys())
        return local, (shards, self._group.rank(), self._group.size(), group_id)

    def local(self, tensors: _native.Tensors) -> _native.Tensors:
        """For a publish. The library checks shapes and dtypes, but cannot see a shard move."""
        local, places = _localise(tensors)
        if places != self._places:
            for name in local.names:
                if places.get(name) != self._places.get(name):
                    raise MismatchError(
                        f"tensor {name!r} is not sharded as it was when the publisher was made"
                    )
        if self._replicas is not None:
            self._replicas.post(self._calls, zip(local.names, local.values, strict=True))
        return local

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """Around each publish, so that every rank raises the mismatch that one of them found."""
        self._calls += 1
        try:
            yield
        except (InvalidError, TimeoutError):  # the finder withdrew, and may be calls ahead by now
            if self._replicas is not None:
                self._replicas.compare(self._calls)
            raise
        self._replicas = None


@contextlib.contextmanager
def withdrawing(handle: _native.Publisher) -> Iterator[None]:
    """A publish that fails in this block still counts, and fails at once on the other ranks."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Error):
            handle.withdraw(ascii(error))
        raise
