"""Lets asyncio tasks wait for a subscriber's next version.

An event loop cannot sleep on a futex. So each loop gets one of the library's watchers, which writes
a key to a pipe whenever a channel is worth another look. The loop itself then looks, for all the
tasks that wait on that channel. No Python code runs on any other thread.
"""

from __future__ import annotations

import asyncio
import contextvars
import copy
import os
import weakref
from numbers import Real

from .. import _native
from .._errors import Error, InvalidError, TimeoutError

_READ_BYTES = 4096  # a whole number of keys


def _newer(handle: _native.Subscriber, number: int | None) -> int:
    """As `wait`, but gives 0 where that would sleep."""
    try:
        return handle.wait(number, 0)
    except TimeoutError:
        return 0


class _Waiters:
    """The tasks of one loop that wait on one handle.

    Attributes:
        after: For each task's future, the number and run of the version that it wants one after.
            A version of another run will do as well, unless that run is 0.
        key: What the watcher gave when it was last armed for the handle.
    """

    def __init__(self, handle: _native.Subscriber) -> None:
        self.handle, self.key = handle, 0
        self.after: dict[asyncio.Future[int], tuple[int, int]] = {}

    def pending(self) -> dict[asyncio.Future[int], tuple[int, int]]:
        return {future: version for future, version in self.after.items() if not future.done()}

    def look(self) -> bool:
        """Wakes the tasks whose version has come, and returns whether any others remain."""
        if not (pending := self.pending()):
            return False
        found = _newer(self.handle, min(pending.values())[0])
        newest, _, newest_run = self.handle.newest()
        newest = max(newest, found)  # a single slot may be under the next publish by now
        remain = False
        for future, (number, run) in pending.items():
            if newest > number or (newest and run not in (0, newest_run)):
                future.set_result(newest)
            else:
                remain = True
        return remain


class _Watcher:
    """All the waits of one event loop. Only the loop keeps it alive, so it ends with the loop.

    The waiters of each handle are listed in `_armed`, under their key, until that key is read.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop  # so that no other loop gets its id meanwhile
        self._handle = _native.Watcher.open()
        self._waiters: dict[_native.Subscriber, _Waiters] = {}
        self._armed: dict[int, set[_Waiters]] = {}
        os.set_blocking(self._handle.fileno(), False)
        # The loop would otherwise keep this task's context variables for as long as it lives.
        contextvars.Context().run(loop.add_reader, self._handle.fileno(), self._read_keys)

    def add(
        self, handle: _native.Subscriber, future: asyncio.Future[int], after: tuple[int, int]
    ) -> None:
        waiters = self._waiters[handle] = self._waiters.get(handle) or _Waiters(handle)
        waiters.after[future] = after
        if waiters not in self._armed.get(waiters.key, ()):
            self._watch(waiters, looks_first=False)

    def remove(self, handle: _native.Subscriber, future: asyncio.Future[int]) -> None:
        waiters = self._waiters[handle]
        del waiters.after[future]
        if not waiters.after:
            del self._waiters[handle]
            self._armed.get(waiters.key, set()).discard(waiters)

    def _read_keys(self) -> None:
        try:
            for key in memoryview(os.read(self._handle.fileno(), _READ_BYTES)).cast("Q"):
                for waiters in self._armed.pop(key, ()):
                    self._watch(waiters, looks_first=True)
        except BaseException:  # Ctrl-C has lost the keys, and the loop may be run again
            self._loop.call_soon(self._watch_all)
            raise

    def _watch_all(self) -> None:
        self._armed.clear()
        for waiters in self._waiters.values():
            self._watch(waiters, looks_first=True)

    def _watch(self, waiters: _Waiters, *, looks_first: bool) -> None:
        """Arms the watcher and then looks, since a version that came before that sends no key.

        With `looks_first` it begins with a look, which may leave no task to arm the watcher for.
        """
        try:
            if not looks_first or waiters.look():
                waiters.key = self._handle.arm(waiters.handle)
                self._armed.setdefault(waiters.key, set()).add(waiters)
                waiters.look()
        except Error as error:
            for future in waiters.pending():
                future.set_exception(copy.copy(error))  # each gets its own traceback


# By the process and the id of the loop.
_watchers: weakref.WeakValueDictionary[tuple[int, int], _Watcher] = weakref.WeakValueDictionary()


def _watcher_of(loop: asyncio.AbstractEventLoop) -> _Watcher:
    if (watcher := _watchers.get(key := (os.getpid(), id(loop)))) is None:
        watcher = _watchers[key] = _Watcher(loop)
    return watcher


def _time_out(future: asyncio.Future[int], name: str, seconds: float) -> None:
    if not future.done():
        message = f'channel "{name}": timed out after {seconds:.3g} s waiting for a newer version'
        future.set_exception(TimeoutError(message))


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
    watcher = _watcher_of(loop)
    future: asyncio.Future[int] = loop.create_future()
    timer = None if timeout is None else loop.call_later(timeout, _time_out, future, name, timeout)
    try:
        watcher.add(handle, future, (newest if newer_than is None else newer_than, run))
        return await future
    finally:
        if timer:
            timer.cancel()
        watcher.remove(handle, future)
