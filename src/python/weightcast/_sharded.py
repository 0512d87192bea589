"""Turns one rank's DTensors into the shards that the library takes."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import _native
from ._errors import Error, InvalidError, InvalidTypeError, MismatchError
from ._regions import dtensor_types, pack, split
from ._replicas import Replicas, is_statistic
from ._spec import Rows
from ._streams import Source, Terms, send, withdrawing
from ._weights import Binding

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

    def open(
        self,
        weights: Binding | Rows,
        create: Callable[[_native.Tensors | Rows, Sharding | None], _native.Publisher],
    ) -> _native.Publisher:
        """Meets the other ranks, and creates the channel with them."""
        local: _native.Tensors | Rows
        try:
            if isinstance(weights, Binding):
                local, self._places = _localise(weights.tensors, weights.is_buffer)
                shapes = {n: tuple(v.shape) for n, v in zip(local.names, local.values, strict=True)}
            else:
                local, shapes = weights, {name: shape for name, shape, _ in weights}
            _host()
        except (Error, OSError) as error:
            self._meet(str(error))
            raise
        shards = b"".join(self._places.get(n) or pack(s, (0,) * len(s)) for n, s in shapes.items())
        group_id = self._meet(None)
        are_buffers = getattr(weights, "is_buffer", None) or map(is_statistic, shapes)
        parameters = {n for n, is_buffer in zip(shapes, are_buffers, strict=True) if not is_buffer}
        self._replicas = Replicas(self._group, group_id, parameters - self._places.keys())
        return create(local, (shards, self._group.rank(), self._group.size(), group_id))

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
        self, handle: _native.Publisher, prepare: Callable[[], tuple[Source, Terms]]
    ) -> int:
        """Every rank raises the mismatch of replicas that one of them has found."""
        self._calls += 1
        try:
            with withdrawing(handle):
                source, terms = prepare()
                source = self._own_part(source)
            version = send(handle, source, terms)
        except (InvalidError, TimeoutError):  # the finder withdrew, and may be calls ahead by now
            if self._replicas is not None:
                self._replicas.compare(self._calls)
            raise
        self._replicas = None
        return version
