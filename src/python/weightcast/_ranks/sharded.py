"""Turns one rank's DTensors into the shards that the library takes."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _native
from .._errors import InvalidError, MismatchError
from .._torch.dtensors import dtensor_types, pack, split
from .._weights.flatten import Binding
from .._weights.spec import Rows
from .._weights.streams import Source, Terms, send, withdrawing
from .gather import ShardGather
from .group import Group
from .replicas import Replicas, is_statistic

# The shards' places, then a wcast_group.
Sharding = tuple[bytes, int, int, int]


def _localise(
    tensors: _native.Tensors, exact: bytes | None = None
) -> tuple[_native.Tensors, dict[str, bytes]]:
    """This rank's tensors, and the places of those that are not whole."""
    values, places = list(tensors.values), {}
    for i, name in enumerate(tensors.names):
        if isinstance(values[i], dtensor_types()):
            values[i], places[name] = split(name, values[i])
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
        self._group = Group(group)
        self._gather: ShardGather | None = None  # for ranks on several hosts
        self._places: dict[str, bytes] = {}
        self._replicas: Replicas | None = None  # until a publish has succeeded
        self._calls = 0

    def _describe(
        self, weights: Binding | Rows
    ) -> tuple[_native.Tensors | Rows, dict[str, tuple[int, ...]], tuple[str, int, int]]:
        if not isinstance(weights, Binding):
            return weights, {name: shape for name, shape, _ in weights}, _host()
        local, self._places = _localise(weights.tensors, weights.is_buffer)
        shapes = {n: tuple(v.shape) for n, v in zip(local.names, local.values, strict=True)}
        return local, shapes, _host()

    def open(
        self,
        weights: Binding | Rows,
        create: Callable[[_native.Tensors | Rows, Sharding | None], _native.Publisher],
    ) -> _native.Publisher:
        """Meets the other ranks, and creates the channel with them."""
        group, exact = self._group, getattr(weights, "is_buffer", None)
        local, shapes, host = group.do(lambda: self._describe(weights))
        hosts, ids = zip(*group.gather((host, secrets.randbits(63))), strict=True)
        are_buffers = exact or map(is_statistic, shapes)
        parameters = {n for n, is_buffer in zip(shapes, are_buffers, strict=True) if not is_buffer}
        self._replicas = Replicas(group, parameters - self._places.keys())
        if any(other != hosts[0] for other in hosts):
            self._gather = ShardGather(group, self._places)
            return self._gather.open(local, exact, lambda wholes: create(wholes, None))
        shards = b"".join(self._places.get(n) or pack(s, (0,) * len(s)) for n, s in shapes.items())
        return create(local, (shards, group.rank, group.size, ids[0]))

    def _local(self, tensors: _native.Tensors) -> _native.Tensors:
        """For a publish. The library checks shapes and dtypes, but cannot see a shard move."""
        local, places = _localise(tensors)
        if places != self._places:
            for name in local.names:
                if places.get(name) != self._places.get(name):
                    raise MismatchError(
                        f"tensor {name!r} is not sharded as it was when the publisher was made"
                    )
        if self._replicas is not None:
            self._replicas.note(zip(local.names, local.values, strict=True))
        return local

    def _compare_replicas(self) -> None:
        if self._replicas is not None:
            self._replicas.post(self._calls)

    def _each_local(self, source: Iterator[_native.Tensors]) -> Iterator[_native.Tensors]:
        yield from map(self._local, source)
        self._compare_replicas()

    def _own_part(self, source: Source) -> Source:
        if not isinstance(source, _native.Tensors):
            return self._each_local(source)
        local = self._local(source)
        self._compare_replicas()
        return local

    def publish(
        self,
        handle: _native.Publisher,
        prepare: Callable[[], tuple[Source, Terms]],
        timeout: float | None,
    ) -> int:
        def prepare_own() -> tuple[Source, Terms]:
            source, terms = prepare()
            return self._own_part(source), terms

        self._calls += 1
        if self._gather is None:
            version = self._write_directly(handle, prepare_own)
        else:
            version = self._gather.publish(handle, prepare_own, timeout)
        self._replicas = None
        return version

    def _write_directly(
        self, handle: _native.Publisher, prepare: Callable[[], tuple[Source, Terms]]
    ) -> int:
        """Every rank raises the mismatch of replicas that one of them has found."""
        try:
            with withdrawing(handle):
                source, terms = prepare()
            return send(handle, source, terms)
        except (InvalidError, TimeoutError):  # the finder withdrew, and may be calls ahead by now
            if self._replicas is not None:
                self._replicas.compare(self._calls)
            raise

    def close(self) -> None:
        self._group.close()
        self._gather = None
