"""Decides when an engine takes a version, and leads it through the update."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from numbers import Real
from typing import Any, Generic, Literal, Protocol, TypeVar, overload

from weightcast import (
    ClosedError,
    InvalidError,
    InvalidTypeError,
    PeerLostError,
    PublisherLostError,
    TimeoutError,
)

from ._engines import Asynchronous, engine_of
from ._rank import Reply, VersionId, ask, pin_common_version, run_blocking


class _LLM(Protocol):
    """vLLM's `LLM`, for type checkers that have no vLLM."""

    @property
    def collective_rpc(self) -> Callable[..., list[Any]]: ...


class _AsyncLLM(Protocol):
    @property
    def collective_rpc(self) -> Callable[..., Awaitable[Any]]: ...


T = TypeVar("T")
E_co = TypeVar("E_co", bound=_LLM | _AsyncLLM | str, covariant=True)


class Updater(Generic[E_co]):
    """Keeps a vLLM engine on the versions of the channel `name`. An engine has one at a time.

    With an `AsyncLLM`, `update`, `run` and `close` are awaited, and `with` and `for` are `async`.

    Args:
        engine: An `LLM`, an `AsyncLLM` or a server's URL, with the weight-transfer back end
            "weightcast".
        name: The channel, as the engine's hosts know it.
        pause: What becomes of running requests. They finish on the old version with "wait", go
            on with the new one with "keep", and end with "abort". One that vLLM has put back
            in its queue, for want of cache, goes on with the new one even with "wait".
        timeout: Seconds to wait for the channel to exist, or for a lost learner's successor.
        poll: Seconds between looks at the channel while it waits.
    """

    def __init__(
        self,
        engine: E_co,
        name: str,
        *,
        pause: Literal["wait", "keep", "abort"] = "wait",
        timeout: float | None = 600,
        poll: float = 0.1,
    ) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"name must be a channel's name, not {name!r}")
        if pause not in ("wait", "keep", "abort"):
            raise InvalidError(f"pause must be 'wait', 'keep' or 'abort', not {pause!r}")
        self._timeout = math.inf if timeout is None else timeout
        for option, seconds in (("timeout", self._timeout), ("poll", poll)):
            if not (isinstance(seconds, Real) and float(seconds) >= 0):
                raise InvalidError(f"{option} must be a number of seconds, not {seconds!r}")
        self._engine, self._name, self._pause, self._poll = engine_of(engine), name, pause, poll
        self._is_async = isinstance(self._engine, Asynchronous)
        self._thread_lock, self._task_lock = threading.Lock(), asyncio.Lock()
        self._has_asked = self._is_closed = False

    @overload
    def update(self: Updater[_LLM | str]) -> int: ...
    @overload
    def update(self: Updater[_AsyncLLM]) -> Coroutine[Any, Any, int]: ...
    def update(self) -> object:
        """Brings every rank to the newest version, and returns its number.

        It waits only while there is none. If the engine has that version, it is not disturbed.

        Raises:
            MismatchError: The channel does not fit the model. The engine keeps its weights.
            PublisherLostError: There is no version, and no publisher lives.
        """
        return self._result_of(self._update())

    @overload
    def follow(self: Updater[_LLM | str], *, wait: bool = False) -> Iterator[int]: ...
    @overload
    def follow(self: Updater[_AsyncLLM], *, wait: bool = False) -> AsyncIterator[int]: ...
    def follow(self, *, wait: bool = False) -> object:
        """Updates, yields the version's number, and repeats, as `Subscriber.follow` does."""
        return self._follow_async(wait) if self._is_async else self._follow(wait)

    @overload
    def run(self: Updater[_LLM | str]) -> int: ...
    @overload
    def run(self: Updater[_AsyncLLM]) -> Coroutine[Any, Any, int]: ...
    def run(self) -> object:
        """Updates for each new version until the learner has finished, and returns the last.

        Raises:
            PublisherLostError: The learner was lost, and no successor came.
        """
        return self._result_of(self._run())

    @overload
    def close(self: Updater[_LLM | str]) -> None: ...
    @overload
    def close(self: Updater[_AsyncLLM]) -> Coroutine[Any, Any, None]: ...
    def close(self) -> object:
        """Has the ranks let go of the channel. Safe twice; a `run` elsewhere gets `ClosedError`."""
        return self._result_of(self._exclusively(self._close))

    def _result_of(self, work: Coroutine[Any, Any, object]) -> object:
        """The result, or for an `AsyncLLM` the coroutine that the caller awaits."""
        return work if self._is_async else run_blocking(work)

    async def _exclusively(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs one piece of work at a time, and to its end even if the caller is cancelled."""
        if not self._is_async:
            with self._thread_lock:
                return await work()

        async def locked() -> T:
            async with self._task_lock:
                return await work()

        return await asyncio.shield(locked())

    async def _ask(self, request: str, **arguments: object) -> list[Reply]:
        if self._is_closed:
            raise ClosedError(f"the updater of {self._name!r} is closed")
        replies = await ask(self._engine.send, request, **arguments)
        self._has_asked = True
        return replies

    async def _look(self, last: VersionId | None) -> list[Reply]:
        return await self._exclusively(lambda: self._ask("look", channel=self._name, last=last))

    async def _update(self) -> int:
        deadline = time.monotonic() + self._timeout
        while True:
            looks = await self._look(None)
            lacking = {look["learner"] for look in looks if look["newest"] is None}
            if not lacking and (version := await self._load_if_new(looks)):
                return version[0]
            if lacking & {"lost", "finished"}:
                raise PublisherLostError(f"channel {self._name!r} has no version and no publisher")
            if "absent" in lacking and time.monotonic() >= deadline:
                raise self._absent()
            await self._engine.sleep(self._poll)

    async def _next(self, last: VersionId | None, wait: bool) -> VersionId | None:
        """Loads and returns the version that a loop yields next, or None when the loop ends."""
        deadline = math.inf
        while True:
            looks = await self._look(last)
            learners = {look["learner"] for look in looks}
            newest = [look["newest"] for look in looks]
            if learners == {"finished"}:
                return None
            awaits_waking = self._engine.is_shared and any(look["is_asleep"] for look in looks)
            if "running" in learners and all(newest) and not awaits_waking:
                try:
                    version = await self._load_if_new(looks)
                    if version and not (wait and version == last):
                        return version
                except PublisherLostError:  # the version went with its device memory
                    learners = {"lost"}
            now = time.monotonic()
            is_missing = bool(learners & {"lost", "absent"})
            deadline = min(deadline, now + self._timeout) if is_missing else math.inf
            if now >= deadline and "absent" in learners:
                raise self._absent()
            if now >= deadline:
                raise PublisherLostError(
                    f"channel {self._name!r} lost its learner, and no other came within "
                    f"{self._timeout:g} s"
                )
            await self._engine.sleep(self._poll)

    def _absent(self) -> TimeoutError:
        return TimeoutError(
            f"no channel {self._name!r} appeared on the engine's host within {self._timeout:g} s"
        )

    async def _load_if_new(self, looks: list[Reply]) -> VersionId | None:
        newest: VersionId = looks[0]["newest"]
        if all(look["held"] == look["newest"] == newest for look in looks):
            return newest
        try:
            return await self._exclusively(self._load)
        except PublisherLostError:  # if it has finished, the version is now in host memory
            with contextlib.suppress(PublisherLostError):
                return await self._exclusively(self._load)
            raise

    async def _load(self) -> VersionId | None:
        """Pauses, loads and resumes. The ranks pin only after the pause, because a pin ends the
        learner's `wait_for_readers`, and its next request must not meet the older version."""
        engine = self._engine
        replies = await self._ask("begin", pauses=not await engine.is_paused())
        resumes = any(reply["owes_resume"] for reply in replies)
        try:
            await engine.pause(self._pause if resumes else "keep")  # someone else's pause lasts
            if version := await pin_common_version(engine.send, self._name, engine.sleep):
                await engine.load(version)
        finally:
            replies = await self._ask("unpin")
            if resumes and not any(reply["is_loading"] for reply in replies):
                await engine.resume()
                await self._ask("end")
        return version

    def _follow(self, wait: bool) -> Iterator[int]:
        last = None
        while last := run_blocking(self._next(last, wait)):
            yield last[0]

    async def _follow_async(self, wait: bool) -> AsyncIterator[int]:
        last = None
        while last := await self._next(last, wait):
            yield last[0]

    async def _run(self) -> int:
        last = None
        while version := await self._next(last, wait=True):
            last = version
        return last[0] if last else 0

    async def _close(self) -> None:
        try:
            if self._has_asked and not self._is_closed:
                with contextlib.suppress(PeerLostError):  # a server that has gone holds nothing
                    await self._ask("close")
        finally:
            self._is_closed = True

    def __enter__(self) -> Updater[E_co]:
        if self._is_async:
            raise InvalidTypeError("the updater of an AsyncLLM needs `async with`")
        return self

    def __exit__(self, *_: object) -> None:
        run_blocking(self._exclusively(self._close))

    async def __aenter__(self) -> Updater[E_co]:
        if not self._is_async:
            raise InvalidTypeError("only the updater of an AsyncLLM takes `async with`")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exclusively(self._close)
