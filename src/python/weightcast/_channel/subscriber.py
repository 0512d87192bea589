"""An actor's end of a channel."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import _meta, _native
from .._errors import InvalidError, InvalidTypeError, NotFoundError, PublisherLostError
from .._imports import importing
from .._lifetime import Attached
from .._types import Device, Location
from .._waiting import EXISTENCE_TIMEOUT
from .._weights import rebuild
from .._weights.arguments import AUTO, device_number
from .._weights.flatten import Weights, describe
from .._weights.names import Names, Rename
from .._weights.trees import TensorInfo
from .destination import Destination
from .remote import address_of
from .snapshot import Snapshot
from .versions import Status, Version, run_of

if TYPE_CHECKING:
    from .._ranks.readers import Readers

T = TypeVar("T")

_AT_LEAST_TIMEOUT = 600.0  # seconds
_NO_VERSION = 0, 0, 0  # its number, step and run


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


def _require_number(number: object, argument: str) -> None:
    if number is not None and not hasattr(number, "__index__"):
        raise InvalidTypeError(
            f"{argument} must be the number of a version, not {number!r}; to limit the wait, pass "
            "the seconds as timeout="
        )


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
        remote: Where a learner on another host stores its versions: a folder, or an address that
            begins with "s3://", "https://" or "http://". One process fetches them for its host.
        timeout: Seconds to wait for the channel, and in each read for a first version. By default
            ten minutes for the former, and for the latter as long as a publisher lives. With a
            group it also bounds each wait for the other ranks, by default to ten minutes.

    Raises:
        MismatchError: The weights are not the channel's.
    """

    _options: dict[str, Any]  # what an unpickled copy opens with
    _readers: Readers | None = None
    _resumes = False  # whether it reads what an earlier learner left, for `Publisher(resume=True)`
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
        remote: Location | None = None,
        timeout: float | EllipsisType | None = ...,
    ) -> None:
        to_open, to_read = (EXISTENCE_TIMEOUT, None) if timeout is ... else (timeout, timeout)
        self._options = {"prefix": prefix, "rename": rename, "role": role, "subset": subset}
        self._options |= {"copy": copy, "device": device, "timeout": timeout}

        def open_own() -> None:
            names, address = Names(None, rename), address_of(remote)
            self._options["remote"] = None if address is None else os.fsdecode(address)
            self._destination = destination = Destination(name, weights, names, copies=copy)
            where = device_number(device, destination.device)
            where = destination.device if where == AUTO else where
            waits = to_open, to_read
            self._arguments = name, prefix, role, subset, where, *waits, self._resumes, address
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
            with importing:
                from .._ranks.readers import Readers
            self._readers = Readers(group, to_open, open_own, super().close)

    def pull(
        self,
        weights: Weights | None = None,
        *,
        version: int | None = None,
        at_least: int | None = None,
        timeout: float | EllipsisType | None = ...,
    ) -> int:
        """Brings weights to the newest version or the one named, in place, and returns its number.

        A module then computes what it would after `load_state_dict`. The subscriber's own weights
        get only what changed since its last pull, unless PyTorch has recorded a write to them or
        a replacement. Weights passed here always get a full copy. Tensors on a GPU are written on
        the current stream. By default it waits only while there is no version at all.

        Args:
            version: The number of the version to pull, instead of the newest.
            at_least: First wait until this version or a later one is here. If the number is one
                that `publish` returned, only a version of the same run will do.
            timeout: Seconds to wait for `at_least`, by default 600, or else for a first version.

        Raises:
            PublisherLostError: There is no version, and no publisher lives. Or the learner's GPU
                memory went before the last pull was done, so that no version is held.
            NotFoundError: The version named is not the newest, kept, or pinned by anyone.
        """
        if self._readers is None and version is None and at_least is None and timeout is ...:
            return self._destination.pull(self._handle, weights, None)
        due = self._await_version(version, at_least, timeout, is_own=weights is None)
        return self._require_due(self._pull(weights, version, waits=False), *due)

    def _await_version(
        self,
        version: int | None,
        at_least: int | None,
        timeout: float | EllipsisType | None,
        *,
        is_own: bool = False,
    ) -> tuple[int, int]:
        """Carries out the options that `pull`, `read` and `snapshot` share.

        Returns:
            The lowest number that the read may give, and the run that it must have or else 0.
        """
        handle, readers = self._handle, self._readers
        if version is not None:
            if at_least is not None or timeout is not ...:
                raise InvalidError("pass either version, or at_least and timeout, but not both")
            if run := run_of(version):
                check = functools.partial(self._require_run, version)
                if readers:
                    readers.check(check)
                else:
                    check()
            return 0, run
        if at_least is None and timeout is ...:
            return 0, 0
        _require_number(at_least, "at_least")
        due = (1, 0) if at_least is None else (max(int(at_least), 1), run_of(at_least))
        seconds = _AT_LEAST_TIMEOUT if timeout is ... else timeout
        held, _, held_run, _ = handle.held()  # its slot may have gone since
        if readers:
            readers.wait_for(handle, *due, seconds)
        elif not (is_own and held >= due[0] and due[1] in (0, held_run)):
            handle.wait_for(*due, seconds)
        return due

    def _require_run(self, version: int) -> None:
        if self._handle.newest()[2] not in (0, run_of(version)):
            raise NotFoundError(f"channel {self._name!r} has another run than version {version}'s")

    def _require_due(self, number: int, lowest: int, run: int) -> int:
        """Between the wait and the read, the version may go with its GPU memory or its run."""
        if number < lowest or (run and run != self._handle.last_read()[2]):
            raise PublisherLostError(
                f"channel {self._name!r} lost its learner just before the read, which gave version "
                f"{number} instead of the one that was asked for"
            )
        return number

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

    def read(
        self,
        like: T,
        *,
        version: int | None = None,
        at_least: int | None = None,
        timeout: float | EllipsisType | None = ...,
    ) -> T:
        """The version that `pull` would bring with these options, in new tensors.

        They have the structure, framework, dtypes and devices of `like`, which is left as it is.
        No slot is held afterwards, and `held` says which version it was.
        """
        due = self._await_version(version, at_least, timeout)

        def fill_copy(weights: Weights) -> int:
            return self._require_due(self._pull(weights, version, waits=True), *due)

        made: T = rebuild.read(like, self._destination.names, fill_copy)
        return made

    def follow(self, *, wait: bool = False, timeout: float | None = 600) -> Iterator[int]:
        """Pulls, yields the version's number, and repeats until the learner has finished.

        While the learner is lost or unreachable, it logs one warning and goes on yielding the held
        version. On a GPU it waits for each copy, so it never yields a version that failed to
        arrive. A subscriber without weights pulls nothing, and only yields the numbers.

        Args:
            wait: Sleep until there is a newer version, so that none is yielded twice.
            timeout: Seconds for which the learner may be lost or unreachable.

        Raises:
            PublisherLostError: No learner was back in time.
        """
        walk = self._follow_pulls if self._destination.has_weights else self._follow_numbers
        return walk(wait, timeout)

    def _follow_pulls(self, wait: bool, timeout: float | None) -> Iterator[int]:
        seen = yielded = _NO_VERSION
        if not (wait or self._readers) and self.status().learner in ("lost", "unreachable"):
            seen = self._handle.held()[:3]  # from before the loop, or from before a fork
        loss: PublisherLostError | None = None
        while newest := self._next(seen, wait or loss is not None, timeout):
            try:
                number = self._pull(None, None, waits=True)
            except PublisherLostError as error:
                # The version went with its device memory just now. A learner that finished has left
                # it on the host, so there is one more try before the wait for a newer one.
                seen, loss = (newest if loss else _NO_VERSION), error
                continue
            seen, loss = self._handle.held()[:3], None
            if not wait or seen != yielded:
                yielded = seen
                yield number
        if loss:
            raise loss

    def _follow_numbers(self, wait: bool, timeout: float | None) -> Iterator[int]:
        seen = _NO_VERSION
        while newest := self._next(seen, wait, timeout):
            yield newest[0]
            read = self._handle.last_read()  # the loop's body may have got a later version
            seen = max(read, newest) if read[2] == newest[2] else newest

    def _next(
        self, seen: tuple[int, int, int], wait: bool, timeout: float | None
    ) -> tuple[int, int, int] | None:
        """The newest version once the loop should take another turn, or None if it should end."""
        is_copy = self._destination.outlives_slots
        if self._readers is None:
            return self._handle.follow(seen, is_copy, wait, timeout)
        return self._readers.follow(self._handle, seen, is_copy, wait, timeout)

    def wait(self, newer_than: int | None = None, timeout: float | None = None) -> int:
        """Sleeps until there is a newer version, by default than the last read, and returns it.

        Raises:
            PublisherLostError: There is none, and the last publisher has died or closed.
        """
        _require_number(newer_than, "newer_than")
        return self._handle.wait(newer_than, timeout)

    async def wait_async(self, newer_than: int | None = None, timeout: float | None = None) -> int:
        """`wait` for asyncio. It can be cancelled, and other tasks may pull meanwhile."""
        with importing:
            from . import waiters  # asyncio is slow to import, and this caller has done so

        _require_number(newer_than, "newer_than")
        return await waiters.wait(self._handle, self._name, newer_than, timeout)

    def snapshot(
        self,
        *,
        version: int | None = None,
        at_least: int | None = None,
        timeout: float | EllipsisType | None = ...,
        used: bool = True,
    ) -> Snapshot:
        """Pins the version that `pull` would bring with these options, and gives views of it.

        Args:
            used: With False, the learner counts this reader only at the snapshot's `mark_used`.
        """
        due = self._await_version(version, at_least, timeout)
        handle, readers = self._handle, self._readers
        pin = functools.partial(Snapshot, handle)
        snapshot = readers.read(handle, version, pin) if readers else pin(version)
        self._require_due(snapshot.version, *due)
        if used:
            snapshot.mark_used()
        return snapshot

    def status(self) -> Status:
        """The newest version and the state of the learner. It waits for neither."""
        return Status(*self._handle.status())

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
        number, step, run, text = self._handle.held()
        parsed = self._parsed
        if text is not parsed[0]:
            parsed = self._parsed = text, _meta.decode(text)
        held = Version(number, step, parsed[1])
        held.run = run
        return held

    @property
    def step(self) -> int:
        """The publisher's tag on the version last read."""
        self._require_open()
        return self._handle.last_read()[1]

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
        """Whether the learner is running and can be reached."""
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
