"""An actor's end of a channel."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import Any, Literal, NamedTuple, TypeVar

from .. import _meta, _native
from .._errors import PublisherLostError, TimeoutError
from .._lifetime import Attached
from .._ranks.readers import Readers
from .._types import Device
from .._waiting import EXISTENCE_TIMEOUT
from .._weights import rebuild
from .._weights.arguments import AUTO, device_number
from .._weights.flatten import Weights, describe
from .._weights.names import Names, Rename
from .._weights.trees import TensorInfo
from .destination import Destination
from .snapshot import Snapshot

T = TypeVar("T")


class Transport(NamedTuple):
    """How the bytes reach a subscriber.

    Attributes:
        route: "host", "cuda", "cuda-peer", "host-mirror", "cuda-mirror" or "none".
        device: Where snapshots are, such as "cpu" or "cuda:0".
        reason: Why this route.
    """

    route: str
    device: str
    reason: str


class Status(NamedTuple):
    """The state of a channel, as one subscriber sees it.

    Attributes:
        newest: The number of the version that a pull would bring; 0 if there is none.
        run: The random id of that version's run. A run is one unbroken numbering of versions, so
            two numbers compare only if their runs are the same.
        learner: "running" while more versions may come, "finished" once the learner has closed
            and `newest` is its last version, and otherwise "lost". A learner that had gone before
            the subscriber was opened counts as lost.
    """

    newest: int
    run: int
    learner: Literal["running", "finished", "lost"]


class Version(NamedTuple):
    """One version of a channel.

    Attributes:
        number: From 1; 0 stands for none.
        step: The tag that it was published with.
        meta: The JSON value that it was published with, or None.
    """

    number: int
    step: int
    meta: Any = None


class Subscriber(Attached[_native.Subscriber]):
    """Opens the channel `name`, waiting for it to exist.

    Args:
        name: The publisher's name.
        weights: What `pull` fills: modules and DLPack tensors, nested to any depth, or a function
            that gives them.
        prefix: See only the tensors whose names begin with this, and see them without it.
        rename: Gives the channel's name for each of the weights' own, or None to leave it alone.
        role: What it is to the learner, whose `wait_for_readers` counts one role.
        subset: Let the channel hold tensors that the weights lack.
        copy: With False, a module's parameters point at the channel's memory. On the host they
            keep their addresses, and a write to one crashes the process. On a GPU the addresses
            change, which rules out CUDA graphs, and a write goes undetected.
        device: Where it reads. By default where the weights are, or else where the channel is.
        group: The process group of a reader with several ranks. Opening, `pull`, `snapshot` and
            `follow` are then collective, and give every rank the same version.
        timeout: Seconds to wait for the channel, and in each read for a first version. By default
            ten minutes for the former, and for the latter as long as a publisher lives. With a
            group it also bounds each wait for the other ranks, by default to ten minutes.

    Raises:
        MismatchError: The weights are not the channel's.
    """

    _options: dict[str, Any]  # what an unpickled copy opens with
    _readers: Readers | None = None
    _parsed: tuple[str | None, Any] = None, None  # the last meta, as text and as a value

    def __init__(
        self,
        name: str,
        weights: Weights | None = None,
        *,
        prefix: str = "",
        rename: Rename | None = None,
        role: str = "actor",
        subset: bool = False,
        copy: bool = True,
        device: Device | None = None,
        group: object = None,
        timeout: float | EllipsisType | None = ...,
    ) -> None:
        to_open, to_read = (EXISTENCE_TIMEOUT, None) if timeout is ... else (timeout, timeout)
        self._options = {"prefix": prefix, "rename": rename, "role": role, "subset": subset}
        self._options |= {"copy": copy, "device": device, "timeout": timeout}

        def open_own() -> None:
            names = Names(None, rename)
            self._destination = destination = Destination(name, weights, names, copies=copy)
            where = device_number(device, destination.device)
            where = destination.device if where == AUTO else where
            self._arguments = name, prefix, role, subset, where, to_open, to_read
            handle = _native.Subscriber.open(*self._arguments)
            try:
                destination.open(handle, names.within(describe(handle.layout()), is_subset=subset))
            except BaseException:
                handle.close()  # now, and not when the traceback lets go of it
                raise
            Attached.__init__(self, name, handle)

        if group is None:
            open_own()
        else:
            self._readers = Readers(group, to_open, open_own, super().close)

    def pull(self, weights: Weights | None = None, *, version: int | None = None) -> int:
        """Brings weights to the newest version or the one named, in place, and returns its number.

        A module then computes what it would after `load_state_dict`. The subscriber's own weights
        get only what changed since its last pull, unless PyTorch has recorded a write to them or
        a replacement. Weights passed here always get a full copy. Tensors on a GPU are written on
        the current stream. It waits only while there is no version at all.

        Raises:
            PublisherLostError: There is no version, and no publisher lives. Or the learner's GPU
                memory went before the last pull was done, so that no version is held.
            NotFoundError: The version named is not the newest, kept, or pinned by anyone.
        """
        if self._readers is None:
            return self._destination.pull(self._handle, weights, version)
        return self._pull(weights, version, waits=False)

    def _pull(self, weights: Weights | None, version: int | None, *, waits: bool) -> int:
        """With `waits` it raises, on every rank, unless the copy has ended well."""
        handle, destination = self._handle, self._destination

        def take(wanted: int | None) -> int:
            number = destination.pull(handle, weights, wanted)
            if waits:
                handle.flush(None)
            return number

        if self._readers is None:
            return take(version)
        find_held = functools.partial(destination.find_held, handle) if weights is None else None
        return self._readers.read(handle, version, take, find_held)

    def read(self, like: T, *, version: int | None = None) -> T:
        """The newest version or the one named, in new tensors that the caller owns.

        They have the structure, framework, dtypes and devices of `like`, which is left as it is.
        No slot is held afterwards, and `held` says which version it was.
        """
        fill_copy = functools.partial(self._pull, version=version, waits=True)
        made: T = rebuild.read(like, self._destination.names, fill_copy)
        return made

    def follow(self, *, wait: bool = False, timeout: float | None = 600) -> Iterator[int]:
        """Pulls, yields the version's number, and repeats until the learner has finished.

        On a GPU it waits for each copy, so it never yields a version that failed to arrive.

        Args:
            wait: Sleep until there is a newer version, so that none is yielded twice.
            timeout: Seconds to wait for a successor to a learner that was lost.

        Raises:
            PublisherLostError: None came.
        """
        seen = yielded = 0, 0, 0
        loss: PublisherLostError | None = None
        while self._has_more(seen, wait, timeout):
            try:
                number = self._pull(None, None, waits=True)
            except PublisherLostError as error:
                # The version went with its device memory just now. A learner that finished has left
                # it on the host, so there is one more try before the wait for a newer one.
                seen, loss = (self._handle.newest() if loss else (0, 0, 0)), error
                continue
            seen, loss = self._handle.held()[:3], None
            if not wait or seen != yielded:
                yielded = seen
                yield number
        if loss:
            raise loss

    def _has_more(self, yielded: tuple[int, int, int], wait: bool, timeout: float | None) -> bool:
        if self._readers is None:
            return self._handle.follow(yielded, wait, timeout)
        return self._readers.follow(self._handle, yielded, wait, timeout)

    def wait(self, newer_than: int | None = None, timeout: float | None = None) -> int:
        """Sleeps until there is a newer version, by default than the last read, and returns it.

        Raises:
            PublisherLostError: There is none, and the last publisher has died or closed.
        """
        return self._handle.wait(newer_than, timeout)

    async def wait_async(self, newer_than: int | None = None, timeout: float | None = None) -> int:
        """`wait` for asyncio. It uses no thread, and can be cancelled."""
        from . import waiters  # asyncio is slow to import, and this caller has done so

        return await waiters.wait(self._handle, self._name, newer_than, timeout)

    def snapshot(self, *, version: int | None = None) -> Snapshot:
        """Pins the newest version, or one named as in `pull`, and gives views of it."""
        if (readers := self._readers) is None:
            return self._snapshot(version)
        return readers.read(self._handle, version, self._snapshot)

    def _snapshot(self, version: int | None) -> Snapshot:
        pin, (number, step, run, meta) = self._handle.pin(version)
        return Snapshot(pin, number, step, run, meta)

    def status(self) -> Status:
        """The newest version and the state of the learner. It waits for neither."""
        handle = self._handle
        learner: Literal["running", "finished", "lost"]
        try:  # what would `follow` do next if it had just yielded the newest version?
            learner = "running" if handle.follow(handle.newest(), False, 0, 0) else "finished"
        except TimeoutError:  # it would wait for the learner's first version
            learner = "running"
        except PublisherLostError:
            learner = "lost"
        number, _, run = handle.newest()  # read last, since a learner that has ended adds none
        return Status(number, run, learner)

    @property
    def kept(self) -> list[int]:
        """The versions that the learner keeps, in rising order."""
        return self._handle.kept()

    @property
    def version(self) -> int:
        """The newest version that a pull would bring; 0 if there is none."""
        return self._handle.newest()[0]

    @property
    def held(self) -> Version:
        """The version that the last `pull` or `read` brought. Snapshots leave it alone.

        Its number is 0 while a pull is writing, and after one that was interrupted or has failed.
        """
        number, step, _, text = self._handle.held()
        parsed = self._parsed
        if text is not parsed[0]:
            parsed = self._parsed = text, _meta.decode(text)
        return Version(number, step, parsed[1])

    @property
    def step(self) -> int:
        """The publisher's tag on the version last read."""
        self._require_open()
        return self._handle.step

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        """The tensors that this subscriber sees, as they are stored."""
        return describe(self._handle.layout())

    @property
    def transport(self) -> Transport:
        """How the bytes arrive, and why."""
        return Transport(*self._handle.transport())

    @property
    def publisher_alive(self) -> bool:
        """Whether any publisher has the channel open."""
        return self._handle.publisher_alive()

    def close(self) -> None:
        """Safe twice, and from any thread. The weights keep their values, in private storage."""
        try:
            super().close()
        finally:
            # At exit, a daemon thread that is in a pull would never let go of the weights.
            if not sys.is_finalizing():
                self._destination.close()
            if self._readers is not None:
                self._readers.close()

    def _attach(self) -> _native.Subscriber:
        handle = _native.Subscriber.open(*self._arguments)
        handle.inherit(self._opened)
        return handle

    def _after_fork(self) -> None:
        super()._after_fork()
        self._readers = None  # a child is no rank
        self._destination.after_fork()

    def _unpickler(self) -> Callable[..., object]:
        return functools.partial(type(self), **self._options)
