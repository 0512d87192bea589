"""A sharded learner on several hosts: rank 0 streams in what the others send it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from .. import _native
from .._errors import ClosedError, Error, MismatchError
from .._torch.dtensors import WHOLE, unpack
from .._torch.tensors import view_of
from .._weights.spec import Rows
from .._weights.streams import Source, Terms
from .buckets import Bucket, Region
from .group import Group

_GRACE_SECONDS = 1  # for rank 0's own timeout to come before the others'


class _RemoteHandle:
    """The handle of a rank that has not opened the channel. It knows what rank 0 last told it."""

    def __init__(self, layout: list[Any]) -> None:
        self._layout = [(name, tuple(shape), dtype) for name, shape, dtype in layout]
        self.newest, self.still_kept = 0, list[int]()
        self.closed = False

    def close(self) -> None:
        self.closed = True

    def require_open(self, *_: object) -> None:
        if self.closed:
            raise ClosedError("the publisher is closed")

    abandon = close
    flush = wait_for_readers = withdraw = publish = require_open

    def release(self, version: int, _timeout: float | None) -> None:
        self.still_kept = [kept for kept in self.kept() if kept != version]

    def kept(self) -> list[int]:
        self.require_open()
        return list(self.still_kept)

    def version(self) -> int:
        self.require_open()
        return self.newest

    def layout(self) -> list[Any]:
        self.require_open()
        return self._layout


class ShardGather:
    """`places` has the wcast_shard of each DTensor. Every other tensor is rank 0's to write."""

    def __init__(self, group: Group, places: dict[str, bytes]) -> None:
        group.connect()
        self._group, self._places, self._bucket = group, places, Bucket(group)
        self._own: set[str] = set()  # the shards of which no lower rank has a replica
        self._ties: dict[str, str] = {}  # for each name of a DTensor, the first on rank 0
        self._is_full_due = True

    def open(
        self,
        local: _native.Tensors | Rows,
        exact: bytes | None,
        create: Callable[[_native.Tensors | Rows], _native.Publisher],
    ) -> _native.Publisher:
        values = {} if isinstance(local, tuple) else _by_name(local)
        boxes = {
            n: hash((unpack(p, values[n].ndim), values[n].shape)) for n, p in self._places.items()
        }
        lower = self._group.gather(boxes)[: self._group.rank]
        self._own = {n for n, box in boxes.items() if all(box != theirs.get(n) for theirs in lower)}

        def lead() -> _native.Publisher:
            return create(local if isinstance(local, tuple) else self._wholes(local, exact))

        handle = self._group.do(lambda: lead() if self._group.rank == 0 else None)
        layout, self._ties = self._group.gather(handle and (handle.layout(), self._ties))[0]
        return handle or cast(_native.Publisher, _RemoteHandle(layout))

    def _wholes(self, local: _native.Tensors, exact: bytes | None) -> _native.Tensors:
        """Stand-ins that take no memory, with the wholes' shapes and the shards' ties."""
        values, first = _by_name(local), dict[object, str]()
        for name, place in self._places.items():
            shard = values[name]
            tie = self._ties[name] = first.setdefault((view_of(shard), place), name)
            whole_shape = unpack(place, shard.ndim)[0]
            values[name] = values[tie] if tie != name else shard.new_empty(()).expand(whole_shape)
        return _native.Tensors(local.names, tuple(values.values()), exact, False)

    def _to_write(self, batch: _native.Tensors, only: set[str] | None) -> dict[str, Any]:
        """Leaves out what `only` does, and all but one name of a tie."""
        values, first = _by_name(batch), dict[str, str]()
        for name in batch.names:
            if name not in self._places:
                continue
            root = self._ties.get(name, name)
            twin = first.setdefault(root, name)
            if twin != name and (shard := values.pop(name)).numel():
                if view_of(shard) != view_of(batch.values[batch.names.index(twin)]):
                    raise MismatchError(
                        f"tensors {twin!r} and {name!r} are stored once, but are not tied here"
                    )
            elif only is not None and root not in only:
                values.pop(name, None)
        return values

    def _regions(self, values: dict[str, Any]) -> Iterator[Region]:
        for name, shard in values.items():
            if name in self._own and shard.numel():
                yield Region(name, shard, *unpack(self._places[name], shard.ndim))

    def _move(self, handle: _native.Publisher, values: dict[str, Any]) -> Error | None:
        """Rank 0 hears the others out even after a failed write, and returns the first failure."""
        failures: list[Error] = []

        def write(tensors: _native.Tensors) -> None:
            try:
                handle.write(tensors)
            except Error as error:
                failures.append(error)

        with self._group.guarded():
            if self._group.rank != 0:
                self._bucket.send(self._regions(values))
                return None
            shards = b"".join(self._places.get(name, WHOLE) for name in values)
            write(_native.Tensors(tuple(values), tuple(values.values()), None, False, (), shards))
            self._bucket.receive(write)
        return failures[0] if failures else None

    def _fill(self, handle: _native.Publisher, source: Source, only: set[str] | None) -> None:
        batches = iter([source]) if isinstance(source, _native.Tensors) else source
        values: dict[str, Any] = {}
        failure: Error | None = None

        def take_next() -> bool:
            values.clear()
            if failure is not None:
                raise failure
            if (batch := next(batches, None)) is not None:
                values.update(self._to_write(batch, only))
            return batch is not None

        while any(self._group.agree(take_next)):
            failure = self._move(handle, values)

    def _check_terms(self, terms: Terms) -> None:
        own = int(terms.step), bool(terms.keep), terms.only and sorted(set(terms.only))
        answers = self._group.gather(own)
        for rank, answer in enumerate(answers):
            if answer != answers[0]:
                raise MismatchError(f"ranks 0 and {rank} differ in `step`, `only` or `keep`")

    def publish(
        self,
        handle: _native.Publisher,
        prepare: Callable[[], tuple[Source, Terms]],
        timeout: float | None,
    ) -> int:
        handle.require_open()
        group, leads = self._group, self._group.rank == 0
        group.timeout = timeout
        source, terms = group.do(prepare)
        self._check_terms(terms)
        is_full = self._is_full_due or terms.only is None
        only = None if is_full else {self._ties.get(name, name) for name in terms.only or ()}
        self._is_full_due = True  # as it is after a failure in a single slot
        try:
            group.timeout = None if timeout is None else timeout + _GRACE_SECONDS
            group.agree(lambda: leads and handle.publish(None, *terms))
            group.timeout = timeout
            self._fill(handle, source, only)
            version, kept = group.agree(lambda: leads and (handle.commit(), handle.kept()))[0]
        except BaseException:
            if leads:
                with contextlib.suppress(Error):
                    handle.cancel()
            raise
        self._is_full_due = False
        if isinstance(remote := cast(object, handle), _RemoteHandle):
            remote.newest, remote.still_kept = version, kept
        return int(version)


def _by_name(tensors: _native.Tensors) -> dict[str, Any]:
    return dict(zip(tensors.names, tensors.values, strict=True))
