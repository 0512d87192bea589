"""Lets asyncio tasks wait for a subscriber's next version, with no thread.

An event loop cannot sleep on a futex, so one timer looks at the channel for all of a loop's tasks.
It pauses for a twentieth of the time that the last of them to come has waited, within limits.
"""

from __future__ import annotations

import asyncio
from numbers import Real
from typing import NamedTuple

from .. import _native
from .._errors import Error, InvalidError, TimeoutError

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.005  # seconds


class _Wish(NamedTuple):
    """For a version after this one, or of another channel id unless this one's is 0."""

    number: int
    channel_id: int


def _newer(handle: _native.Subscriber, number: int | None) -> int:
    """As `wait`, but gives 0 where that would sleep."""
    try:
        return handle.wait(number, 0)
    except TimeoutError:
        return 0


class _Waiters:
    """The tasks of one loop that wait on one handle. It lasts as long as there are any."""

    def __init__(self, loop: asyncio.AbstractEventLoop, handle: _native.Subscriber) -> None:
        self._loop, self._handle = loop, handle
        self._wishes: dict[asyncio.Future[int], _Wish] = {}
        self._timer = loop.call_later(_SHORTEST_PAUSE, self._look)
        self._last_came = 0.0

    def add(self, future: asyncio.Future[int], wish: _Wish) -> None:
        self._wishes[future], self._last_came = wish, self._loop.time()

    def remove(self, future: asyncio.Future[int]) -> None:
        del self._wishes[future]
        if not self._wishes:
            self._timer.cancel()
            del _waiters[self._loop, self._handle]

    def _look(self) -> None:
        pause = (self._loop.time() - self._last_came) / 20
        pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._timer = self._loop.call_later(pause, self._look)
        if not (wishes := {f: wish for f, wish in self._wishes.items() if not f.done()}):
            return
        try:
            found = _newer(self._handle, min(wishes.values()).number)
            number, _, channel_id = self._handle.newest()
        except Error as error:
            for future in wishes:
                future.set_exception(type(error)(*error.args))  # each gets its own traceback
            return
        number = max(number, found)  # a single slot may be under the next publish by now
        for future, wish in wishes.items():
            if number > wish.number or (number and wish.channel_id not in (0, channel_id)):
                future.set_result(number)


_waiters: dict[tuple[asyncio.AbstractEventLoop, _native.Subscriber], _Waiters] = {}


async def wait(
    handle: _native.Subscriber, name: str, newer_than: int | None, timeout: float | None
) -> int:
    if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
        raise InvalidError(f"a timeout must be at least 0 seconds, or None, not {timeout!r}")
    # If nothing is newer than the last version read, then the newest before that look was it.
    newest, _, channel_id = handle.newest()
    if found := _newer(handle, newer_than):
        return found
    loop = asyncio.get_running_loop()
    if (loop, handle) not in _waiters:
        _waiters[loop, handle] = _Waiters(loop, handle)
    waiters, future = _waiters[loop, handle], loop.create_future()
    waiters.add(future, _Wish(newest if newer_than is None else newer_than, channel_id))
    try:
        await asyncio.wait((future,), timeout=timeout)
        if future.done():
            return int(future.result())
        raise TimeoutError(
            f'channel "{name}": timed out after {timeout:.3g} s waiting for a newer version'
        )
    finally:
        future.cancel()  # or asyncio would log an error that came as the task was cancelled
        waiters.remove(future)
