"""One rank's hold on a channel, and how the ranks of an engine settle on one version.

Only ranks open the channel, since an updater may be on another host. A rank never waits, which
would stop its engine. It sends an error as a reply and does not raise it: after one rank of several
has raised, vLLM 0.32 takes the others' replies for answers to later requests.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Awaitable, Callable, Coroutine
from types import EllipsisType
from typing import Any, TypeVar

from ... import _errors
from ..._channel.snapshot import Snapshot
from ..._channel.subscriber import Subscriber
from ..._errors import (
    Error,
    InvalidError,
    MismatchError,
    NotFoundError,
    PublisherLostError,
    TimeoutError,
    UnavailableError,
)

T = TypeVar("T")

# [number, channel id]: numbers compare only under one id. A list, as it is after JSON.
VersionId = list[int]
Reply = dict[str, Any]
# Sends a request to every rank, and returns their replies.
Send = Callable[[str], Awaitable[list[Reply]]]

# The name of the workers' method that leads to `Rank.answer`.
METHOD = "weightcast_request"

_SETTLE_TRIES, _TRIES_PER_VERSION = 3000, 50
_SETTLE_PAUSE = 0.02  # seconds


def subscribe(channel: str, device: Any, timeout: float | EllipsisType | None) -> Subscriber:
    """On the model's GPU if weightcast can use it. vLLM loads from the host's memory too."""
    if str(device).startswith("cuda"):
        with contextlib.suppress(UnavailableError):
            return Subscriber(channel, device=device, timeout=timeout)
    return Subscriber(channel, device="cpu", timeout=timeout)


def _is_on_gpu(snapshot: Snapshot) -> bool:
    return next(iter(snapshot.values())).device != "cpu"


class Rank:
    """The methods that return a `Reply` are the requests.

    Args:
        check: Raises `MismatchError` unless the model can load a snapshot.
        device: Where the model is.

    Attributes:
        pinned: The version that is to be loaded, and its snapshot.
        held: The version that the model holds, if that is known.
        is_loading: A load began and did not finish, so the engine must not run.
        failure: Why, until that has been reported.
        is_asleep: The model's memory is unmapped, so that a load would crash the engine.
        owes_resume: An updater paused the engine and has not resumed it, perhaps having died.
    """

    def __init__(self, check: Callable[[Snapshot], object], device: Any) -> None:
        self._check, self._device = check, device
        self._subscriber: Subscriber | None = None
        self.pinned: tuple[VersionId, Snapshot] | None = None
        self.held: VersionId | None = None
        self.failure: Error | None = None
        self.is_loading = self.is_asleep = self.owes_resume = False

    def answer(self, request: str) -> Reply:
        """Carries out what `ask` sent."""
        name, arguments = json.loads(request)
        methods = self.look, self.begin, self.pin, self.unpin, self.end, self.close
        requests: dict[str, Callable[..., Reply]] = {method.__name__: method for method in methods}
        try:
            return requests[name](**arguments)
        except Error as error:
            return {"error": type(error).__name__, "message": str(error)}

    def _open(self, channel: str) -> Subscriber:
        """Also after a learner with other tensors has taken the name over."""
        old = self._subscriber
        if old is not None and old.name == channel:
            with contextlib.suppress(MismatchError):
                old._handle.newest()
                return old
        self._subscriber = subscribe(channel, self._device, timeout=0)
        if old is not None:
            old.close()  # only now, so that the channel's count of versions goes on
        return self._subscriber

    def look(self, channel: str, last: VersionId | None) -> Reply:
        """The newest version, and whether a loop that last had `last` goes on, as in `follow`."""
        held = None if self.is_loading or self.owes_resume else self.held
        reply = {"held": held, "is_asleep": self.is_asleep}
        # With no version behind it `follow` would wait for the first, so it is given a foreign one.
        number, channel_id = last or (1, 0)
        try:
            handle = self._open(channel)._handle
            try:
                more = handle.follow((number, 0, channel_id), False, 0)
                learner = "running" if more else "finished"
            except PublisherLostError:
                learner = "lost"
            number, _, channel_id = handle.newest()
        except (NotFoundError, TimeoutError, MismatchError):  # the next look opens it anew
            return reply | {"learner": "absent", "newest": None}
        return reply | {"learner": learner, "newest": [number, channel_id] if number else None}

    def begin(self, pauses: bool) -> Reply:
        """Goes before a pause."""
        self.pinned = self.failure = None
        self.owes_resume |= pauses
        return {"owes_resume": self.owes_resume}

    def pin(self, channel: str, number: int | None) -> Reply:
        """Pins and checks that version or the newest. If it cannot be had, the old pin stays."""
        if self.is_asleep:
            raise InvalidError("the engine's weights are asleep: wake them before an update")
        with contextlib.suppress(NotFoundError, TimeoutError):
            if self.pinned is None or self.pinned[0][0] != number:
                self._pin(self._open(channel), number)
        return {"pinned": self.pinned and self.pinned[0]}

    def _pin(self, subscriber: Subscriber, number: int | None) -> None:
        try:
            channel_id = subscriber._handle.newest()[2]
            snapshot = subscriber.snapshot(version=number)
            if subscriber._handle.newest()[2] != channel_id:
                return
        except MismatchError:  # taken over just now
            return
        try:
            self._check(snapshot)
        except MismatchError as error:
            snapshot.close()
            raise MismatchError(f"channel {subscriber.name!r}: {error}") from error
        self.pinned = [snapshot.version, channel_id], snapshot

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
        """Goes before a resume, which an error rules out."""
        self.pinned, failure, self.failure = None, self.failure, None
        if failure is not None:
            raise failure
        return {"is_loading": self.is_loading}

    def end(self) -> Reply:
        """Goes after a resume."""
        self.owes_resume = False
        return {}

    def close(self) -> Reply:
        """Lets go of the channel. A later request opens it again."""
        if self._subscriber is not None:
            self._subscriber.close()
        self._subscriber = self.pinned = None
        return {}


async def ask(send: Send, name: str, **arguments: object) -> list[Reply]:
    """Calls that method of every rank, and raises the first error among them."""
    replies = await send(json.dumps([name, arguments]))
    for reply in replies:
        if not isinstance(reply, dict):
            raise Error("vLLM's ranks answer out of turn since an earlier error: restart it")
        if "error" in reply:
            raise getattr(_errors, reply["error"])(reply["message"])
    return replies


async def pin_common_version(
    send: Send, channel: str, sleep: Callable[[float], Awaitable[None]]
) -> VersionId | None:
    """Has all ranks pin one version, none older than what was the newest at the call.

    Each pins its newest, and then all ask for the highest of those. On one host that succeeds,
    since a rank has it pinned. Another host's mirror may get it later, or skip it. Returns None
    if no rank has a version, as when a new learner has just taken the name over.
    """
    pins: list[VersionId] = []
    for attempt in range(_SETTLE_TRIES):
        # Now and then they start over, in case the highest was skipped.
        number = max(pins)[0] if pins and attempt % _TRIES_PER_VERSION else None
        replies = await ask(send, "pin", channel=channel, number=number)
        pins = [reply["pinned"] for reply in replies if reply["pinned"]]
        if not pins:
            return None
        # Asking by number even when all agree reaches data-parallel replicas, whose replies vLLM
        # drops.
        if number and pins == pins[:1] * len(replies):
            return pins[0]
        if attempt:
            await sleep(_SETTLE_PAUSE)
    raise TimeoutError(f"channel {channel!r}: the engine's ranks found no version in common")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends. One text then serves blocking and asyncio engines."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("it suspended")
