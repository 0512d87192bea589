"""A sharded learner on several hosts. The channel is rank 0's alone, and each publish is a streamed
one, into which rank 0 writes its own shards and those that the other ranks send it."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from .. import _native
from .._errors import ClosedError, Error, MismatchError, TimeoutError
from .._torch.dtensors import WHOLE, unpack
from .._torch.tensors import view_of
from .._weights.streams import Source, Terms
from .buckets import Bucket, Region
from .group import Group, poll

_GRACE_SECONDS = 1  # for rank 0's own timeout to come before the others'


class _RemoteHandle:
    """Stands for the native handle on the other ranks. It knows what rank 0 last told them."""

    def __init__(self, layout: list[Any], run: int) -> None:
        self._run = run
        self._layout = [(name, tuple(shape), dtype) for name, shape, dtype in layout]
        self.newest, self.still_kept, self.closed = 0, list[int](), False

    def close(self) -> None:
        self.closed = True

    def require_open(self, *_: object) -> None:
        if self.closed:
            raise ClosedError("the publisher is closed")

    abandon = close
    flush = require_open  # a publish returns only once its version is visible

    def release(self, version: int, _timeout: float | None) -> None:
        self.still_kept = [kept for kept in self.kept() if kept != version]

    def kept(self) -> list[int]:
        self.require_open()
        return list(self.still_kept)

    def version(self) -> int:
        self.require_open()
        return self.newest

    def run(self) -> int:
        return self._run

    def layout(self) -> list[Any]:
        self.require_open()
        return self._layout


class ShardGather:
    """`shards` has the wcast_shard of each DTensor. Every other tensor is rank 0's to write."""

    def __init__(self, group: Group, shards: dict[str, bytes]) -> None:
        group.connect()
        self._group, self._shards, self._bucket = group, shards, group.do(Bucket)
        self._own: set[str] = set()  # the shards of which no lower rank has a replica
        self._ties: dict[str, str] = {}  # for each DTensor, the first name that it has on rank 0
        self._is_full_due = True  # `only` cannot leave anything out of the next publish

    def open(
        self,
        local: _native.Tensors,
        is_buffer: bytes | None,
        create: Callable[..., _native.Publisher],
    ) -> _native.Publisher:
        group, values = self._group, by_name(local)
        boxes = {
            n: hash((unpack(s, values[n].ndim), values[n].shape)) for n, s in self._shards.items()
        }
        lower = group.gather(boxes)[: group.rank]
        self._own = {n for n, box in boxes.items() if all(box != theirs.get(n) for theirs in lower)}
        handle = group.do(
            lambda: create(self._wholes(local, is_buffer)) if group.rank == 0 else None
        )
        layout, run, self._ties = group.gather(
            handle and (handle.layout(), handle.run(), self._ties)
        )[0]
        return handle or cast(_native.Publisher, _RemoteHandle(layout, run))

    def _wholes(self, local: _native.Tensors, is_buffer: bytes | None) -> _native.Tensors:
        """Tensors that take no memory, with the shapes of the wholes and the ties of the shards."""
        if not self._shards:
            return local
        values, first = by_name(local), dict[object, str]()
        for name, shard in self._shards.items():
            own = values[name]
            tie = self._ties[name] = first.setdefault((view_of(own), shard), name)
            whole_shape = unpack(shard, own.ndim)[0]
            values[name] = values[tie] if tie != name else own.new_empty(()).expand(whole_shape)
        return _native.Tensors(local.names, tuple(values.values()), is_buffer, False)

    def _select(self, batch: _native.Tensors, only: set[str] | None) -> dict[str, Any]:
        """The batch without the shards that `only` leaves out, and with tied shards just once."""
        values, first = by_name(batch), dict[str, str]()
        for name in filter(self._shards.__contains__, batch.names):
            root = self._ties.get(name, name)
            twin = first.setdefault(root, name)
            if twin != name and (own := values.pop(name)).numel():
                if view_of(own) != view_of(batch.values[batch.names.index(twin)]):
                    raise MismatchError(
                        f"tensors {twin!r} and {name!r} are stored once, but are not tied here"
                    )
            elif only is not None and root not in only:
                values.pop(name, None)
        return values

    def _begin_batch(self, handle: _native.Publisher, values: dict[str, Any]) -> deque[Region]:
        """Rank 0 writes its tensors. Any other rank gets the queue of what it has to send."""
        regions: deque[Region] = deque()
        if self._group.rank == 0:
            shards = b"".join(self._shards.get(name, WHOLE) for name in values)
            handle.write(_native.Tensors((*values,), (*values.values(),), None, False, (), shards))
            return regions
        for name, own in values.items():
            if name in self._own and own.numel():
                regions += self._bucket.cut(
                    Region(name, own, *unpack(self._shards[name], own.ndim))
                )
        return regions

    def _deliver(self, handle: _native.Publisher, fillings: list[Any]) -> None:
        """Rank 0 receives every bucket even after a failed write, since the senders wait for it."""
        group, bucket, failure = self._group, self._bucket, None
        for rank, (contents, used) in enumerate(fillings):
            if contents and rank == group.rank:
                group.send(bucket.bytes[:used], 0)
            elif contents and group.rank == 0:
                group.receive(bucket.bytes[:used], rank)
                try:
                    handle.write(bucket.tensors(contents))
                except Exception as error:
                    failure = failure or error
        if failure:
            raise failure

    def _transfer(self, handle: _native.Publisher, source: Source, only: set[str] | None) -> None:
        """In each round the ranks deliver their buckets, fill them again, and say what is in them.

        They all ask for their next batch in the same round, since the generator that makes it may
        call collectives of its own.
        """
        batches = iter([source]) if isinstance(source, _native.Tensors) else source
        regions: deque[Region] = deque()
        fillings: list[Any] = []
        is_batch_done = True

        def play_round() -> tuple[object, int] | None:
            self._deliver(handle, fillings)
            if is_batch_done:
                if (batch := next(batches, None)) is None:
                    return None
                regions.extend(self._begin_batch(handle, self._select(batch, only)))
            return self._bucket.fill(regions), len(regions)

        while any(reports := self._group.agree(play_round)):
            fillings = [report[0] if report else ([], 0) for report in reports]
            is_batch_done = not any(report and report[1] for report in reports)

    def publish(
        self,
        handle: _native.Publisher,
        prepare: Callable[[], tuple[Source, Terms]],
        timeout: float | None,
    ) -> int:
        def commit() -> tuple[int, list[int]]:
            version = handle.commit()
            handle.flush(None)
            return version, handle.kept()

        group, is_owner = self._group, self._group.rank == 0
        group.timeout = timeout
        source, terms = group.do(prepare)
        asked = group.gather((int(terms.step), bool(terms.keep), sorted(set(terms.only or ()))))
        if odd := [rank for rank, theirs in enumerate(asked) if theirs != asked[0]]:
            raise MismatchError(f"ranks 0 and {odd[0]} differ in `step`, `only` or `keep`")
        is_full = self._is_full_due or terms.only is None
        only = None if is_full else {self._ties.get(name, name) for name in terms.only or ()}
        self._is_full_due = True  # a failure from here on may spoil a channel's only slot
        try:
            group.timeout = None if timeout is None else timeout + _GRACE_SECONDS
            group.agree(lambda: is_owner and handle.publish(None, *terms, None))
            group.timeout = timeout
            self._transfer(handle, source, only)
            version, kept = group.agree(lambda: is_owner and commit())[0]
        except BaseException:
            if is_owner:
                with contextlib.suppress(Error):
                    handle.cancel()
            raise
        self._is_full_due = False
        if isinstance(remote := cast(object, handle), _RemoteHandle):
            remote.newest, remote.still_kept = version, kept
        return int(version)

    def wait_for_readers(
        self, handle: _native.Publisher, count: int, role: str, timeout: float | None
    ) -> None:
        """Only rank 0 can count the readers. It posts what it has seen, and waits for no rank."""
        key, wanted = f"readers in the role {role}", [handle.version(), count]

        def have_read() -> bool:
            handle.require_open()
            return count == 0 or (self._group.peek(key) or []) >= wanted

        if self._group.rank == 0:
            handle.wait_for_readers(count, role, timeout)
            self._group.post(key, max([handle.version(), int(count)], self._group.peek(key) or []))
        elif not poll(have_read, timeout):
            raise TimeoutError(
                f"timed out waiting for {count} readers of version {wanted[0]} in the role "
                f'"{role}"; rank 0 counts them, so it must call wait_for_readers too'
            )


def by_name(tensors: _native.Tensors) -> dict[str, Any]:
    return dict(zip(tensors.names, tensors.values, strict=True))
