"""Decides when an engine takes a version, and leads it through the update."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from numbers import Integral, Real
from types import EllipsisType
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, overload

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
_Timeout: TypeAlias = float | EllipsisType | None


def _seconds(option: str, value: float | None) -> float:
    seconds = math.inf if value is None and option == "timeout" else value
    if not (isinstance(seconds, Real) and float(seconds) >= 0):
        raise InvalidError(f"{option} must be a number of seconds, not {value!r}")
    return float(seconds)


def _learner_for_loop(look: Reply, last: VersionId | None) -> str:
    """As in `Subscriber.follow`, a learner counts as running until the loop has had its version."""
    is_news = look["newest"] not in (None, last) and not look["is_leftover"]
    return "running" if is_news else str(look["learner"])


class Updater(Generic[E_co]):
    """Keeps a vLLM engine on the versions of the channel `name`. An engine has one at a time.

    With an `AsyncLLM`, `update`, `run` and `close` are awaited, and `with` and `for` are `async`.

    Args:
        engine: An `LLM`, an `AsyncLLM` or a server's URL, with the weight-transfer back end
            "weightcast".
        name: The channel, as the engine's hosts know it.
        remote: Where a learner on another host stores its versions. The engine's ranks fetch them,
            so a folder is named as their hosts know it.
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
        remote: str | os.PathLike[str] | None = None,
        pause: Literal["wait", "keep", "abort"] = "wait",
        timeout: float | None = 600,
        poll: float = 0.1,
    ) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"name must be a channel's name, not {name!r}")
        if not isinstance(remote, str | os.PathLike | None):
            raise InvalidTypeError(f"remote must be a str or a path, not {type(remote)}")
        if pause not in ("wait", "keep", "abort"):
            raise InvalidError(f"pause must be 'wait', 'keep' or 'abort', not {pause!r}")
        self._timeout, poll = _seconds("timeout", timeout), _seconds("poll", poll)
        self._engine, self._name, self._pause, self._poll = engine_of(engine), name, pause, poll
        self._remote = None if remote is None else os.fsdecode(remote)
        self._is_async = isinstance(self._engine, Asynchronous)
        self._thread_lock, self._task_lock = threading.Lock(), asyncio.Lock()
        self._has_asked = self._is_closed = False
        self._missing_since: float | None = None  # when a loop first found no learner

    @overload
    def update(
        self: Updater[_LLM | str], *, at_least: int | None = None, timeout: _Timeout = ...
    ) -> int: ...
    @overload
    def update(
        self: Updater[_AsyncLLM], *, at_least: int | None = None, timeout: _Timeout = ...
    ) -> Coroutine[Any, Any, int]: ...
    def update(self, *, at_least: int | None = None, timeout: _Timeout = ...) -> object:
        """Brings every rank to the newest version, and returns its number.

        By default it waits only while there is none. If the engine has that version, it is not
        disturbed.

        Args:
            at_least: First wait until every rank has this version or a later one, as
                `Subscriber.pull` does.
            timeout: Seconds to wait for that, or for the channel. By default the updater's.

        Raises:
            MismatchError: The channel does not fit the model. The engine keeps its weights.
            PublisherLostError: There is no version, and no publisher lives. Or `at_least` is a
                plain number that a finished learner has not reached.
        """
        if not isinstance(at_least, Integral | None):
            raise InvalidTypeError(f"at_least must be the number of a version, not {at_least!r}")
        seconds = self._timeout if timeout is ... else _seconds("timeout", timeout)
        return self._result_of(self._update(at_least, seconds))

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

    async def _look(self) -> list[Reply]:
        # Ranks of an earlier release know no remote, so they are told only of one that is given.
        source = {} if self._remote is None else {"remote": self._remote}
        return await self._exclusively(lambda: self._ask("look", channel=self._name, **source))

    async def _update(self, at_least: int | None, timeout: float) -> int:
        deadline, run = time.monotonic() + timeout, getattr(at_least, "run", 0)

        def will_do(version: VersionId | None) -> bool:
            return version is not None and version[0] >= (at_least or 0) and run in (0, version[1])

        while True:
            looks = await self._look()
            lacking = [look for look in looks if not will_do(look["newest"])]
            if not lacking and (version := await self._load_if_new(looks)) and will_do(version):
                return version[0]
            learners = {look["learner"] for look in lacking}
            if at_least is None and learners & {"lost", "finished"}:
                raise PublisherLostError(f"channel {self._name!r} has no version and no publisher")
            if "finished" in learners and not run:
                error = PublisherLostError(
                    f"the learner of channel {self._name!r} has finished before version {at_least}"
                )
                error.finished = True
                raise error
            if "absent" in learners and time.monotonic() >= deadline:
                raise self._absent(timeout)
            if (at_least is not None or "unreachable" in learners) and time.monotonic() >= deadline:
                raise TimeoutError(
                    f"channel {self._name!r}: version {at_least or 1} did not reach every rank "
                    f"within {timeout:g} s; the learner is {' or '.join(sorted(learners))}"
                )
            await self._engine.sleep(self._poll)

    async def _next(self, last: VersionId | None, wait: bool) -> VersionId | None:
        """Loads and returns the version that a loop yields next, or None when the loop ends."""
        if last is None:
            self._missing_since = None
        while True:
            looks = await self._look()
            learners = {_learner_for_loop(look, last) for look in looks}
            newest = [look["newest"] for look in looks]
            if learners == {"finished"}:
                return None
            awaits_waking = self._engine.is_shared and any(look["is_asleep"] for look in looks)
            if "running" in learners and all(newest) and not awaits_waking:
                try:
                    version = await self._load_if_new(looks)
                    if version and not (wait and version == last):
                        self._missing_since = None
                        return version
                except PublisherLostError:  # the version went with its device memory
                    learners, wait = {"lost"}, True
            self._bear_absence(learners)
            repeats = not wait and not awaits_waking and all(look["held"] == last for look in looks)
            if last and repeats:
                return last
            await self._engine.sleep(self._poll)

    def _bear_absence(self, learners: set[str]) -> None:
        """Warns when a learner is first missing, and raises once that has lasted too long."""
        missing, now = learners & {"lost", "unreachable", "absent"}, time.monotonic()
        if not missing:
            self._missing_since = None
            return
        state = "unreachable" if "unreachable" in missing else "lost"
        if self._missing_since is None:
            self._missing_since = now
            if "absent" not in missing:
                logger = logging.getLogger("weightcast")
                logger.warning("the learner of channel %r is %s", self._name, state)
        if now - self._missing_since < self._timeout:
            return
        if "absent" in missing:
            raise self._absent(self._timeout)
        raise PublisherLostError(
            f"the learner of channel {self._name!r} is {state}, and no other came within "
            f"{self._timeout:g} s"
        )

    def _absent(self, timeout: float) -> TimeoutError:
        return TimeoutError(
            f"no channel {self._name!r} appeared on the engine's host within {timeout:g} s"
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
