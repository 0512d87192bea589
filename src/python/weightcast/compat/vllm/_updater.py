"""Decides when an engine takes a version."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
import os
import threading
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from numbers import Integral, Real
from types import EllipsisType
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar, overload

from weightcast import (
    InvalidError,
    InvalidTypeError,
    NotFoundError,
    PeerLostError,
    PublisherLostError,
    Status,
    TimeoutError,
    Version,
)

from ._engines import ADAPTER_PATH, Asynchronous, engine_of, has_timed_out
from ._protocol import Reply, Source, VersionId, run_blocking
from ._session import Rename, Session

_SEARCH_SECONDS = 60.0  # the longest that ranks hold a version for one that lags
_STATES = "lost", "unreachable", "running", "finished"  # the first that any rank sees is reported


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
        adapter: Serve each version as the LoRA adapter of this name, and leave the base weights.
        prefix: See only the tensors whose names begin with this, and see them without it.
        rename: Gives the channel's name for each of the model's own, or None to leave it alone.
        subset: Let the channel hold tensors that the model lacks.
        pause: What becomes of running requests. They finish on the old version with "wait", go
            on with the new one with "keep", and end with "abort". With "wait", one that vLLM has
            put back in its queue for want of cache is aborted.
        min_interval: The least number of seconds from the end of one update to the next.
        timeout: Seconds to wait for the channel to exist, for a lost learner's successor, or for a
            server to answer.
        poll: Seconds between looks at the channel while it waits.
    """

    def __init__(
        self,
        engine: E_co,
        name: str,
        *,
        remote: str | os.PathLike[str] | None = None,
        adapter: str | None = None,
        prefix: str = "",
        rename: Rename | None = None,
        subset: bool = False,
        pause: Literal["wait", "keep", "abort"] = "wait",
        min_interval: float = 0,
        timeout: float | None = 600,
        poll: float = 0.1,
    ) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"name must be a channel's name, not {name!r}")
        if not isinstance(remote, str | os.PathLike | None):
            raise InvalidTypeError(f"remote must be a str or a path, not {type(remote)}")
        if adapter is not None and not (isinstance(adapter, str) and adapter):
            raise InvalidTypeError(f"adapter must be the name to serve it under, not {adapter!r}")
        if not isinstance(prefix, str):
            raise InvalidTypeError(f"prefix must be a str, not {prefix!r}")
        if rename is not None and not callable(rename):
            raise InvalidTypeError(f"rename must be a function, not a {type(rename).__name__}")
        if pause not in ("wait", "keep", "abort"):
            raise InvalidError(f"pause must be 'wait', 'keep' or 'abort', not {pause!r}")
        self._timeout, self._poll = _seconds("timeout", timeout), _seconds("poll", poll)
        self._min_interval = _seconds("min_interval", min_interval)
        self._engine, self._name, self._adapter = engine_of(engine), name, adapter
        address = None if remote is None else os.fsdecode(remote)
        source = Source(name, address, prefix, bool(subset), adapter)
        self._session = Session(self._engine, source, rename, pause)
        self._is_async = isinstance(self._engine, Asynchronous)
        self._thread_lock, self._task_lock = threading.Lock(), asyncio.Lock()
        self._missing_since: float | None = None  # when a loop first found no learner
        self._warned: str | None = None  # the state of the learner that was last logged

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
            PeerLostError: A server has not answered for `timeout` seconds.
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
    def status(self: Updater[_LLM | str]) -> Status: ...
    @overload
    def status(self: Updater[_AsyncLLM]) -> Coroutine[Any, Any, Status]: ...
    def status(self) -> object:
        """The channel as the rank that is furthest behind sees it. It loads nothing.

        Raises:
            NotFoundError: A rank's host does not have the channel.
        """
        return self._result_of(self._status())

    @property
    def held(self) -> Version:
        """The version that the engine answered with at this updater's last call; 0 if unknown."""
        return self._session.held

    @property
    def lora_request(self) -> Any:
        """The `LoRARequest` that asks an `LLM` or an `AsyncLLM` for the adapter's held version."""
        if self._adapter is None or not self.held.number:
            raise InvalidError("lora_request needs an Updater with adapter= that has been updated")
        from vllm.lora.request import LoRARequest

        # The id is the same for every updater, and far from the small ones that callers choose.
        number = 1 << 30 | zlib.crc32(self._adapter.encode()) >> 2
        return LoRARequest(self._adapter, number, ADAPTER_PATH)

    @overload
    def close(self: Updater[_LLM | str]) -> None: ...
    @overload
    def close(self: Updater[_AsyncLLM]) -> Coroutine[Any, Any, None]: ...
    def close(self) -> object:
        """Has the ranks let go of the channel. Safe twice; a `run` elsewhere gets `ClosedError`."""
        return self._result_of(self._close())

    def _result_of(self, work: Coroutine[Any, Any, object]) -> object:
        """The result, or for an `AsyncLLM` the coroutine that the caller awaits."""
        return work if self._is_async else run_blocking(work)

    async def _exclusively(self, work: Callable[[], Awaitable[T]], timeout: float) -> T:
        """Runs one piece of work at a time, and to its end even if the caller is cancelled."""
        if not self._is_async:
            with self._thread_lock:
                self._engine.timeout = timeout
                return await work()

        async def locked() -> T:
            async with self._task_lock:
                return await work()

        return await asyncio.shield(locked())

    async def _looks(self, timeout: float) -> list[Reply]:
        """Asks the ranks about the channel, and waits for a server that is starting."""
        deadline, has_warned = time.monotonic() + timeout, False
        while True:
            try:
                return await self._exclusively(self._session.look, deadline - time.monotonic())
            except PeerLostError as error:
                if time.monotonic() >= deadline:
                    raise
                if not has_warned:
                    has_warned = True
                    logging.getLogger("weightcast").warning("%s; waiting for it", error)
            await self._engine.sleep(self._poll)

    async def _load_if_new(self, looks: list[Reply], timeout: float) -> VersionId | None:
        """Returns None if the update must be tried again."""
        newest: VersionId = looks[0]["newest"]
        if all(look["held"] == look["newest"] == newest for look in looks):
            return newest
        update = functools.partial(self._session.update, min(timeout, _SEARCH_SECONDS))
        try:
            return await self._exclusively(update, timeout)
        except PublisherLostError:  # if it has finished, the version is now in host memory
            with contextlib.suppress(PublisherLostError):
                return await self._exclusively(update, timeout)
            raise
        except PeerLostError as error:
            if has_timed_out(error):
                raise
            return None

    def _resting(self) -> VersionId | None:
        """The held version, if it is too early for another update."""
        session = self._session
        if session.updated_at is None or session.time - session.updated_at >= self._min_interval:
            return None
        return [session.held.number, session.held.run] if session.held.number else None

    async def _status(self) -> Status:
        looks = await self._exclusively(self._session.look, self._timeout)
        if any(look["learner"] == "absent" for look in looks):
            raise NotFoundError(f"there is no channel {self._name!r} on the engine's host")
        states = [Status(*look["status"]) for look in looks]
        newest, run, _, age = min(states, key=lambda status: status.newest)
        return Status(newest, run, min((s.learner for s in states), key=_STATES.index), age)

    async def _update(self, at_least: int | None, timeout: float) -> int:
        run, deadline = getattr(at_least, "run", 0), None

        def will_do(version: VersionId | None) -> bool:
            return version is not None and version[0] >= (at_least or 0) and run in (0, version[1])

        while True:
            looks = await self._looks(timeout)
            deadline = self._session.time + timeout if deadline is None else deadline
            self._warn({look["status"][2] for look in looks if "status" in look})
            lacking, resting = [lk for lk in looks if not will_do(lk["newest"])], self._resting()
            if not lacking:
                version = resting or await self._load_if_new(looks, timeout)
                if version and will_do(version):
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
            is_patient = (at_least is None and learners == {"running"}) or (resting and not lacking)
            if self._session.time >= deadline and not is_patient:
                if "absent" in learners:
                    raise self._absent(timeout)
                states = " or ".join(sorted({look["learner"] for look in lacking or looks}))
                raise TimeoutError(
                    f"channel {self._name!r}: version {at_least or looks[0]['status'][0] or 1} did "
                    f"not reach every rank within {timeout:g} s; the learner is {states}"
                )
            await self._engine.sleep(self._poll)

    async def _next(self, last: VersionId | None, wait: bool) -> VersionId | None:
        """Loads and returns the version that a loop yields next, or None when the loop ends."""
        if last is None:
            self._missing_since = None
        while True:
            looks = await self._looks(self._timeout)
            learners = {_learner_for_loop(look, last) for look in looks}
            newest = [look["newest"] for look in looks]
            awaits_waking = self._awaits_waking(looks)
            if learners == {"finished"}:
                return None
            # An engine that was restarted needs the version again, even if its learner is lost.
            lacks_last = last and all(newest) and not all(look["held"] for look in looks)
            if (lacks_last or "running" in learners) and all(newest) and not awaits_waking:
                try:
                    version = self._resting() or await self._load_if_new(looks, self._timeout)
                    if version and "running" in learners and not (wait and version == last):
                        self._missing_since = self._warned = None
                        return version
                except PublisherLostError:  # the version went with its device memory
                    learners, wait = {"lost"}, True
                except InvalidError:  # the engine may have been put to sleep just now
                    if self._awaits_waking(await self._looks(self._timeout)):
                        continue
                    raise
            self._bear_absence(learners)
            repeats = not wait and not awaits_waking and all(look["held"] == last for look in looks)
            if last and repeats:
                return last
            await self._engine.sleep(self._poll)

    def _awaits_waking(self, looks: list[Reply]) -> bool:
        return self._engine.is_shared and any(look["is_asleep"] for look in looks)

    def _warn(self, learners: set[str]) -> None:
        """Logs a learner that is lost or unreachable, once for as long as that lasts."""
        state = next((state for state in ("unreachable", "lost") if state in learners), None)
        if state not in (None, self._warned):
            logger = logging.getLogger("weightcast")
            logger.warning("the learner of channel %r is %s", self._name, state)
        self._warned = state

    def _bear_absence(self, learners: set[str]) -> None:
        """Raises once a learner has been missing for too long."""
        self._warn(learners)
        missing, now = learners & {"lost", "unreachable", "absent"}, self._session.time
        if not missing:
            self._missing_since = None
            return
        if self._missing_since is None:
            self._missing_since = now
        if now - self._missing_since < self._timeout:
            return
        if "absent" in missing:
            raise self._absent(self._timeout)
        raise PublisherLostError(
            f"the learner of channel {self._name!r} is {self._warned}, and no other came within "
            f"{self._timeout:g} s"
        )

    def _absent(self, timeout: float) -> TimeoutError:
        return TimeoutError(
            f"no channel {self._name!r} appeared on the engine's host within {timeout:g} s"
        )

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
        await self._exclusively(self._session.close, 0)

    def __enter__(self) -> Updater[E_co]:
        if self._is_async:
            raise InvalidTypeError("the updater of an AsyncLLM needs `async with`")
        return self

    def __exit__(self, *_: object) -> None:
        run_blocking(self._close())

    async def __aenter__(self) -> Updater[E_co]:
        if not self._is_async:
            raise InvalidTypeError("only the updater of an AsyncLLM takes `async with`")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()
