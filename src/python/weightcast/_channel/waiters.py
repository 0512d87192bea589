"""Lets asyncio tasks wait for a subscriber's next version, with no thread.

An event loop cannot sleep on a futex, so one timer looks at the channel for all of a loop's tasks.
It pauses for a twentieth of the time that the last of them to come has waited, within limits.
"""

import asyncio
from numbers import Real

from .. import _native
from .._errors import Error, InvalidError, TimeoutError

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.005  # seconds


def _newer(handle: _native.Subscriber, number: int | None) -> int:
    """As `wait`, but gives 0 where that would sleep."""
    try:
        return handle.wait(number, 0)
    except TimeoutError:
        return 0


class _Waiters:
    """The tasks of one loop that wait on one handle. It lasts as long as there are any.

    Attributes:
        after: For each task's future, the number and run of the version that it wants one after.
            A version of another run will do as well, unless that run is 0.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, handle: _native.Subscriber) -> None:
        self._loop, self._handle, self.last_came = loop, handle, 0.0
        self.after: dict[asyncio.Future[int], tuple[int, int]] = {}
        self.timer = loop.call_later(_SHORTEST_PAUSE, self._look)

    def _look(self) -> None:
        pause = min(max((self._loop.time() - self.last_came) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self.timer = self._loop.call_later(pause, self._look)
        if not (waiting := {f: version for f, version in self.after.items() if not f.done()}):
            return
        try:
            found = _newer(self._handle, min(waiting.values())[0])
            newest, _, newest_run = self._handle.newest()
        except Error as error:
            for future in waiting:
                future.set_exception(type(error)(*error.args))  # each gets its own traceback
            return
        newest = max(newest, found)  # a single slot may be under the next publish by now
        for future, (number, run) in waiting.items():
            if newest > number or (newest and run not in (0, newest_run)):
                future.set_result(newest)


_waiters: dict[tuple[asyncio.AbstractEventLoop, _native.Subscriber], _Waiters] = {}


async def wait(
    handle: _native.Subscriber, name: str, newer_than: int | None, timeout: float | None
) -> int:
    if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
        raise InvalidError(f"a timeout must be at least 0 seconds, or None, not {timeout!r}")
    # If nothing is newer than the last version read, then the newest before that look was it.
    newest, _, run = handle.newest()
    if found := _newer(handle, newer_than):
        return found
    loop = asyncio.get_running_loop()
    waiters = _waiters[loop, handle] = _waiters.get((loop, handle)) or _Waiters(loop, handle)
    future, waiters.last_came = loop.create_future(), loop.time()
    waiters.after[future] = newest if newer_than is None else newer_than, run
    try:
        await asyncio.wait((future,), timeout=timeout)
        if future.done():
            return int(future.result())
        raise TimeoutError(
            f'channel "{name}": timed out after {timeout:.3g} s waiting for a newer version'
        )
    finally:
        future.cancel()  # or asyncio would log an error that came as the task was cancelled
        del waiters.after[future]
        if not waiters.after:
            _waiters.pop((loop, handle)).timer.cancel()
