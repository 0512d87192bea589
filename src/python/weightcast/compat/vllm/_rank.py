"""One rank's subscription to a channel, and the requests by which an updater directs it.

Only ranks open the channel, since the updater may be on another host. A rank never waits, because
that would stop its engine. It sends an error as a reply and does not raise it: after one rank of
several has raised, vLLM 0.32 takes the others' replies for answers to later requests.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Awaitable, Callable, Coroutine
from types import EllipsisType
from typing import Any, TypeVar

import weightcast
from weightcast import (
    Error,
    Fetcher,
    InvalidError,
    MismatchError,
    NotFoundError,
    PublisherLostError,
    Snapshot,
    Subscriber,
    TimeoutError,
    UnavailableError,
    VersionSearch,
)

T = TypeVar("T")

VersionId = list[int]  # a version's number and its run; a list, since it travels as JSON
Reply = dict[str, Any]
Send = Callable[[str], Awaitable[list[Reply]]]  # gives a request to every rank

# The name of the workers' method that leads to `Rank.answer`.
METHOD = "weightcast_request"

_MOST_ROUNDS, _ROUND_PAUSE_SECONDS = 3000, 0.02

# What a subscriber that never waits raises while its channel is absent or being replaced.
_NOT_NOW = NotFoundError, TimeoutError, MismatchError


def subscribe(
    channel: str, device: Any, timeout: float | EllipsisType | None, remote: str | None = None
) -> Subscriber:
    """Reads on the model's GPU if weightcast can use it. vLLM loads from host memory too."""
    if str(device).startswith("cuda"):
        with contextlib.suppress(UnavailableError):
            return Subscriber(channel, device=device, remote=remote, timeout=timeout)
    return Subscriber(channel, device="cpu", remote=remote, timeout=timeout)


def id_of(snapshot: Snapshot) -> VersionId:
    return [snapshot.version, snapshot.run]


def _is_on_gpu(snapshot: Snapshot) -> bool:
    return next(iter(snapshot.values())).device != "cpu"


class Rank:
    """The methods that return a `Reply` are the requests.

    An update sends `begin`, `pin` one or more times, `choose`, `unpin` and `end`. The engine is
    paused after `begin`, loads after `choose`, and is resumed after `unpin`.

    Args:
        check: Raises `MismatchError` unless the model can load a snapshot.
        device: Where the model is.

    Attributes:
        chosen: The snapshot that is to be loaded.
        held: The version that the model holds, if that is known.
        is_loading: A load began and did not finish, so the engine must not run.
        failure: Why the load did not finish, until that has been reported.
        is_asleep: The model's memory is unmapped, so a load would crash the engine.
        owes_resume: An updater paused the engine and has not resumed it, perhaps having died.
    """

    def __init__(self, check: Callable[[Snapshot], object], device: Any) -> None:
        self._check, self._device = check, device
        self._subscriber: Subscriber | None = None
        self._fetcher: Fetcher | None = None
        self._fetched: tuple[str, str | None] | None = None  # its channel and remote
        self._leftover: VersionId | None = None  # of a learner that went before that was opened
        self._pins: list[Snapshot] = []
        self.chosen: Snapshot | None = None
        self.held: VersionId | None = None
        self.failure: Error | None = None
        self.is_loading = self.is_asleep = self.owes_resume = False

    def answer(self, request: str) -> Reply:
        """Carries out what `ask` sent."""
        name, arguments = json.loads(request)
        methods = self.look, self.begin, self.pin, self.choose, self.unpin, self.end, self.close
        requests: dict[str, Callable[..., Reply]] = {method.__name__: method for method in methods}
        try:
            return requests[name](**arguments)
        except Error as error:
            return {"error": type(error).__name__, "message": str(error)}

    def _open(self, channel: str) -> Subscriber:
        """The subscriber, which is replaced once a learner with other tensors has the name."""
        old = self._subscriber
        if old is not None and old.name == channel:
            with contextlib.suppress(MismatchError):
                old.status()
                return old
        self._subscriber, self._leftover = subscribe(channel, self._device, timeout=0), None
        if old is not None:
            old.close()  # only now, so that the channel and its count of versions last
        if (status := self._subscriber.status()).learner in ("lost", "finished"):
            self._leftover = [status.newest, status.run]
        return self._subscriber

    def _fetch(self, channel: str, remote: str | None) -> None:
        """A subscriber that never waits would be gone before it had fetched anything, so a rank has
        a fetcher of its own."""
        if self._fetched != (channel, remote):
            self._stop_fetching()
            self._fetcher = None if remote is None else Fetcher(channel, remote)
            self._fetched = channel, remote
        if self._fetcher is not None:
            with contextlib.suppress(TimeoutError):
                self._fetcher.wait(0)  # for its warnings and errors

    def _stop_fetching(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close()
        self._fetcher = self._fetched = None

    def look(self, channel: str, remote: str | None = None) -> Reply:
        """The newest version and the learner's state. As in `Subscriber.follow`, a learner that had
        gone before this rank opened the channel counts as lost, and its version as left over."""
        held = None if self.is_loading or self.owes_resume else self.held
        reply = {"held": held, "is_asleep": self.is_asleep}
        self._fetch(channel, remote)
        try:
            status = self._open(channel).status()
        except _NOT_NOW:
            return reply | {"learner": "absent", "newest": None, "is_leftover": False}
        newest = [status.newest, status.run]
        is_leftover = newest == self._leftover
        return reply | {
            "learner": "lost" if is_leftover and status.learner == "finished" else status.learner,
            "newest": newest if status.newest else None,
            "is_leftover": is_leftover,
        }

    def begin(self, pauses: bool) -> Reply:
        """Forgets what an earlier updater left, except for a pause that it did not undo."""
        self._pins, self.chosen, self.failure = [], None, None
        self.owes_resume |= pauses
        return {"owes_resume": self.owes_resume}

    def pin(self, channel: str, candidates: list[VersionId], and_newest: bool) -> Reply:
        """One round of a `VersionSearch`."""
        if self.is_asleep:
            raise InvalidError("the engine's weights are asleep: wake them before an update")
        self._pins = [snapshot for snapshot in self._pins if id_of(snapshot) in candidates]
        pinned, newest = list(map(id_of, self._pins)), [0, 0]
        numbers = [version[0] for version in candidates if version not in pinned]
        with contextlib.suppress(*_NOT_NOW):
            subscriber = self._open(channel)
            newest = [(status := subscriber.status()).newest, status.run]
            for number in (*numbers, None) if and_newest else numbers:
                with contextlib.suppress(*_NOT_NOW):
                    self._pins.append(subscriber.snapshot(version=number))
        return {"pinned": list(map(id_of, self._pins)), "newest": newest}

    def choose(self, channel: str, version: VersionId) -> Reply:
        """Keeps only that version pinned, and checks it against the model.

        vLLM drops the replies of all data-parallel replicas but the first. The others took no part
        in the search, so they may have yet to pin it.
        """
        self.pin(channel, [version], and_newest=False)
        pins, self._pins = self._pins, []
        if pins:
            try:
                self._check(pins[0])
            except MismatchError as error:
                pins[0].close()  # the error's traceback would keep its slot pinned
                raise MismatchError(f"channel {channel!r}: {error}") from error
            self.chosen = pins[0]
        return {}

    def confirm(self, snapshot: Snapshot) -> None:
        """Raises if the snapshot was in the device memory of a learner that has ended since."""
        if self._subscriber is None or not _is_on_gpu(snapshot):
            return
        with contextlib.suppress(Error), self._subscriber.snapshot(version=snapshot.version) as now:
            if _is_on_gpu(now):  # a learner that finishes moves it to the host
                return
        raise PublisherLostError(
            f"channel {self._subscriber.name!r} lost its learner, and with it the GPU memory of "
            f"version {snapshot.version}, while that was being loaded"
        )

    def unpin(self) -> Reply:
        """Lets go of every version, and raises if the load failed. The engine then stays paused."""
        self._pins, self.chosen, failure, self.failure = [], None, self.failure, None
        if failure is not None:
            raise failure
        return {"is_loading": self.is_loading}

    def end(self) -> Reply:
        """Notes that the engine has been resumed."""
        self.owes_resume = False
        return {}

    def close(self) -> Reply:
        """Lets go of the channel. A later request opens it again."""
        if self._subscriber is not None:
            self._subscriber.close()
        self._subscriber, self._pins, self.chosen = None, [], None
        self._stop_fetching()
        return {}


async def ask(send: Send, name: str, **arguments: object) -> list[Reply]:
    """Calls that method of every rank, and raises the first error among them."""
    replies = await send(json.dumps([name, arguments]))
    for reply in replies:
        if not isinstance(reply, dict):
            raise Error("vLLM's ranks answer out of turn since an earlier error: restart it")
        if "error" in reply:
            raise getattr(weightcast, reply["error"])(reply["message"])
    return replies


async def pin_common_version(
    send: Send, channel: str, sleep: Callable[[float], Awaitable[None]]
) -> VersionId | None:
    """Has all ranks choose one version, no older than the newest that any had at the call.

    Returns None if no rank has a version, as when a new learner has just taken the name over.
    """
    search = VersionSearch()
    for earlier_rounds in range(_MOST_ROUNDS):
        and_newest = search.leader is not None  # ranks never wait, so every one may lead
        replies = await ask(
            send, "pin", channel=channel, candidates=search.candidates, and_newest=and_newest
        )
        pinned = [reply["pinned"] for reply in replies]
        if and_newest and not any(pinned):
            return None
        if found := search.advance(pinned, [reply["newest"] for reply in replies]):
            await ask(send, "choose", channel=channel, version=found)
            return list(found)
        if earlier_rounds:
            await sleep(_ROUND_PAUSE_SECONDS)
    raise TimeoutError(f"channel {channel!r}: the engine's ranks found no version in common")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, so the same code serves engines with and without
    asyncio."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("it suspended")
