"""Brings the ranks of `Subscriber(group=)` to one version. Each runs the same `VersionSearch`."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from .. import _native
from .._errors import MismatchError, NotFoundError, TimeoutError
from .group import Group
from .search import Key, VersionSearch

T = TypeVar("T")

_SLICE_SECONDS = 0.25  # the longest that a rank sleeps without hearing from the others


class Readers:
    """Every call is collective, and one rank's error is raised on all."""

    def __init__(
        self,
        process_group: object,
        timeout: float | None,
        open_own: Callable[[], None],
        close_own: Callable[[], None],
    ) -> None:
        self._group = group = Group(process_group, "subscriber")
        self._pins: dict[Key, _native.Pin] = {}  # only during a read
        self._has_read = False
        with contextlib.ExitStack() as undo:

            def open_for_now() -> None:
                open_own()
                undo.callback(close_own)

            group.agree(open_for_now)
            group.connect()
            group.timeout = timeout
            undo.pop_all()

    def read(
        self,
        handle: _native.Subscriber,
        version: int | None,
        take: Callable[[int], T],
        find_held: Callable[[], Key | None] | None = None,
    ) -> T:
        """Has each rank `take` the same version: the one named, or else the newest that all have.

        For a pull, `find_held` gives the version that this rank's weights hold if the pull would
        have nothing to do, and else None. If that is the same on every rank, nothing is taken and
        the result is its number.
        """
        handle.require_open()
        if version is None and not self._has_read:
            self._group.agree(lambda: bool(handle.pin(None)))  # each waits for a first version
            self._has_read = True
        while True:
            try:
                number, is_held = self._choose(handle, version, find_held)
                return cast(T, number) if is_held else self._group.do(partial(take, number))
            except NotFoundError:  # unless it was named, a new owner has replaced the slots
                if version is not None:
                    raise
            finally:
                self._pins.clear()

    def _choose(
        self,
        handle: _native.Subscriber,
        version: int | None,
        find_held: Callable[[], Key | None] | None,
    ) -> tuple[int, bool]:
        """The number of the version to read, and whether every rank's weights hold it already."""
        search, timeout = VersionSearch(), self._group.timeout
        deadline = time.monotonic() + (math.inf if timeout is None else max(timeout, 1))

        def begin() -> tuple[object, ...]:
            if version is not None:
                return str(version), None, None
            if held := find_held and find_held():
                return "None", held, ([], held, False)
            return "None", None, self._play_round(handle, search, math.inf)

        asked, held, reports = zip(*self._group.agree(begin), strict=True)
        if len(set(asked)) > 1:
            raise MismatchError(f"the ranks ask for different versions: {', '.join(asked)}")
        if version is not None:
            return version, False
        if held[0] and all(theirs == held[0] for theirs in held):
            return held[0][0], True
        play_round = partial(self._play_round, handle, search, deadline)
        while True:
            pinned, newest, are_overdue = zip(*reports, strict=True)
            if found := search.advance(pinned, newest):
                return found[0], False
            if any(are_overdue):
                numbers = [number for number, _ in newest]
                raise TimeoutError(f"the ranks have no version in common; their newest: {numbers}")
            reports = tuple(self._group.agree(play_round))

    def _play_round(
        self, handle: _native.Subscriber, search: VersionSearch, deadline: float
    ) -> tuple[list[Key], Key, bool]:
        """Pins what the search asks for. Reports the pins, the newest, and if the time is up."""
        self._pins = {key: pin for key, pin in self._pins.items() if key in search.candidates}
        numbers = [key[0] for key in search.candidates if key not in self._pins]
        newest, _, run = handle.newest()
        for number in numbers:
            self._pin(handle, number)
        if search.leader == self._group.rank:
            self._pin(handle, None)
        elif numbers and not self._pins and newest <= max(numbers):  # this rank lags
            with contextlib.suppress(TimeoutError):
                newest = handle.wait(newest, _SLICE_SECONDS)
            for number in numbers:
                self._pin(handle, number)
        elif not search.candidates and search.leader is None:
            time.sleep(_SLICE_SECONDS)
        return list(self._pins), (newest, run), time.monotonic() > deadline

    def _pin(self, handle: _native.Subscriber, version: int | None) -> None:
        with contextlib.suppress(NotFoundError):
            pin, (number, _, run, _) = handle.pin(version)
            self._pins[number, run] = pin

    def check(self, check: Callable[[], None]) -> None:
        self._group.agree(check)

    def wait_for(
        self, handle: _native.Subscriber, number: int, run: int, timeout: float | None
    ) -> None:
        """As the handle's own `wait_for`, until every rank has the version."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def has_come() -> bool:
            left = max(deadline - time.monotonic(), 0)
            try:
                handle.wait_for(number, run, min(left, _SLICE_SECONDS))
            except TimeoutError:
                if left <= _SLICE_SECONDS:
                    raise
                return False
            return True

        while not all(self._group.agree(has_come)):
            pass

    def follow(
        self,
        handle: _native.Subscriber,
        seen: tuple[int, int, int],
        is_copy: bool,
        wait: bool,
        timeout: float | None,
    ) -> tuple[int, int, int] | None:
        """As the handle's own `follow`, which rank 0 asks for all."""

        def ask() -> object:
            handle.require_open()
            if self._group.rank == 0:
                with contextlib.suppress(TimeoutError):
                    return handle.follow(seen, is_copy, wait, timeout, _SLICE_SECONDS)
            return "later"

        while (newest := self._group.agree(ask)[0]) == "later":
            pass
        return tuple(newest) if newest else None

    def close(self) -> None:
        self._group.close()
