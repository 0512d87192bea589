"""One rank of `Publisher(group=)`. It turns DTensors into the shards that the library takes.

Ranks on one host write straight into the slot. Ranks on several go through a `ShardGather`.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _native
from .._errors import InvalidError, MismatchError, TimeoutError
from .._torch.dtensors import localise, pack
from .._weights.streams import Source, Terms, send, withdrawing
from .gather import ShardGather, by_name
from .group import Group
from .replicas import Replicas, is_statistic


def _localise(
    tensors: _native.Tensors, is_buffer: bytes | None = None
) -> tuple[_native.Tensors, dict[str, bytes]]:
    """The tensors with this rank's part in place of each DTensor, and those parts' wcast_shards."""
    values, shards = localise(tensors.names, tensors.values)
    local = _native.Tensors(tensors.names, tuple(values), is_buffer, False)
    local.device()  # raises for an unusable tensor now, while the other ranks can still be told
    return local, shards


def _host() -> tuple[str, int, int]:
    """Equal in processes that share a kernel and a shared-memory folder."""
    folder = os.stat(os.environ.get("WEIGHTCAST_DIR") or "/dev/shm")
    return Path("/proc/sys/kernel/random/boot_id").read_text(), folder.st_dev, folder.st_ino


class Shards:
    """This rank's share of a sharded learner. `open` and `publish` are collective."""

    def __init__(self, process_group: Any) -> None:
        self._group = Group(process_group, "publisher")
        self._gather: ShardGather | None = None
        self._shards: dict[str, bytes] = {}
        self._calls = 0

    def agree(self, action: Callable[[], object]) -> list[Any]:
        """Each rank's result of its action. If any action raises, every rank raises."""
        return self._group.agree(action)

    def open(
        self,
        bind: Callable[[], tuple[_native.Tensors, bytes | None]],
        create: Callable[..., _native.Publisher],
    ) -> _native.Publisher:
        """Meets the other ranks and creates the channel. If `bind` raises on one, all raise."""

        def describe() -> tuple[_native.Tensors, bytes | None, dict[str, Any], object]:
            local, is_buffer = bind()
            if local.is_spec:
                return local, None, {n: v[0] for n, v in by_name(local).items()}, _host()
            local, self._shards = _localise(local, is_buffer)
            return local, is_buffer, {n: v.shape for n, v in by_name(local).items()}, _host()

        group = self._group
        local, is_buffer, shapes, host = group.do(describe)
        hosts, ids = zip(*group.gather((host, secrets.randbits(63))), strict=True)
        flags = zip(shapes, is_buffer or map(is_statistic, shapes), strict=True)
        self._replicas = Replicas(group, {n for n, flag in flags if not flag} - self._shards.keys())
        if any(other != hosts[0] for other in hosts):
            self._gather = ShardGather(group, self._shards)
            return self._gather.open(local, is_buffer, create)
        shards = b"".join(self._shards.get(n) or pack(s, (0,) * len(s)) for n, s in shapes.items())
        # The library cannot tell the other ranks of a failure that leaves no channel to meet in.
        with group.watching_first_rank("creation") as check:
            return create(local, shards, group.rank, group.size, ids[0], check)

    def _local(self, tensors: _native.Tensors) -> _native.Tensors:
        """The library checks shapes and dtypes, but could not see that a shard has moved."""
        local, shards = _localise(tensors)
        if shards != self._shards:
            for name in local.names:
                if shards.get(name) != self._shards.get(name):
                    raise MismatchError(
                        f"tensor {name!r} is not sharded as it was when the publisher was made"
                    )
        if self._replicas.names:
            self._replicas.add(by_name(local).items())
        return local

    def _each_local(self, batches: Iterator[_native.Tensors]) -> Iterator[_native.Tensors]:
        yield from map(self._local, batches)
        self._replicas.post(self._calls)

    def publish(
        self,
        handle: _native.Publisher,
        prepare: Callable[[], tuple[Source, Terms]],
        timeout: float | None,
    ) -> int:
        def prepare_local() -> tuple[Source, Terms]:
            source, terms = prepare()
            if not isinstance(source, _native.Tensors):
                return self._each_local(source), terms
            local = self._local(source)
            self._replicas.post(self._calls)
            return local, terms

        handle.require_open()
        self._calls += 1
        if self._gather is not None:
            version = self._gather.publish(handle, prepare_local, timeout)
        else:
            try:
                with withdrawing(handle):
                    source, terms = prepare_local()
                version = send(handle, source, terms)
            except (InvalidError, TimeoutError):
                # If another rank withdrew because replicas differ, this one says so too.
                self._replicas.compare(self._calls)
                raise
        self._replicas.names.clear()  # one publish has shown that they are replicas
        return version

    def wait_for_readers(
        self, handle: _native.Publisher, count: int, role: str, timeout: float | None
    ) -> None:
        if self._gather is None:
            handle.wait_for_readers(count, role, timeout)
        else:
            self._gather.wait_for_readers(handle, count, role, timeout)

    def close(self) -> None:
        self._group.close()
        self._gather = None
