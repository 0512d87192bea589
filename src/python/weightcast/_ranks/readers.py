"""Brings the ranks of one reader to one version.

A version can be read by number for as long as anyone on the same route pins it. So rank 0 pins the
newest and the others pin that number. Ranks on other routes, such as behind a relay, may be late
or have skipped it. Then each offers what it has, and keeps that pinned until the latest rank has
got there or gone past.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from .. import _native
from .._channel.destination import Destination
from .._errors import MismatchError, NotFoundError, TimeoutError
from .group import Group

T = TypeVar("T")
Key: TypeAlias = tuple[int, int]  # a version's number and channel id

_SLICE_SECONDS = 0.25  # the longest that a rank sleeps without hearing from the others


class _Report(NamedTuple):
    pinned: list[Key]
    newest: Key
    is_overdue: bool


class _Search:
    """One rank's part in finding a version that all can pin."""

    def __init__(self, handle: _native.Subscriber, patience: timedelta) -> None:
        self.handle = handle
        self._deadline = time.monotonic() + patience.total_seconds()
        self._pins: dict[Key, _native.Pin] = {}
        self._offered: set[Key] = set()
        self._passed: set[Key] = set()  # which some rank will never have
        self._slowest: int | None = None

    def pin(self, number: int | None) -> None:
        with contextlib.suppress(NotFoundError):
            pin, found = self.handle.pin(number)
            self._pins[found[0], found[2]] = pin

    def close(self) -> None:
        """Lets go of the pins now, and not when some traceback does."""
        self._pins.clear()

    def _newest(self) -> Key:
        number, _, channel_id = self.handle.newest()
        return number, channel_id

    def report(self) -> _Report:
        return _Report(list(self._pins), self._newest(), time.monotonic() > self._deadline)

    def _pin_each(self, keys: set[Key]) -> None:
        for number, _ in keys - self._passed - self._pins.keys():
            if number:
                self.pin(number)

    def advance(self, reports: list[_Report]) -> _Report:
        """After reports without a version in common."""
        slowest = min(report.newest[0] for report in reports)
        if len({report.newest[1] for report in reports if report.newest[0]}) > 1:
            self._pins.clear()  # a mirror is still with another job, whose numbers mean nothing
            self._offered.clear()
            time.sleep(_SLICE_SECONDS)
            return self.report()
        self._passed |= {key for key in self._offered if key[0] <= slowest}
        self._offered = {key for report in reports for key in report.pinned}
        for key in self._passed & self._pins.keys():
            del self._pins[key]
        self._pin_each(self._offered)
        # A relay picks its next version as it delivers one, so that is the moment to pin another.
        if not self._pins or self._slowest not in (None, slowest):
            self._pin_each({self._newest()})
        self._slowest = slowest
        if not self._pins:
            with contextlib.suppress(TimeoutError):
                self.handle.wait(self._newest()[0], _SLICE_SECONDS)
            self._pin_each(self._offered)
        return self.report()


def _read_report(answer: Any) -> _Report:
    pinned, newest, is_overdue = answer
    return _Report(list(map(tuple, pinned)), tuple(newest), is_overdue)


class Readers:
    """Every call is collective, and one rank's error is raised on all."""

    def __init__(
        self,
        process_group: object,
        timeout: float | None,
        open_own: Callable[[], None],
        close_own: Callable[[], None],
    ) -> None:
        self._group = group = Group(process_group)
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
        destination: Destination | None = None,
    ) -> T:
        """Has each rank `take` one version. Where that is a pull into `destination`, and every
        rank's is up to date, it only gives their version's number."""
        handle.require_open()
        if version is None and not self._has_read:
            self._group.agree(lambda: bool(handle.pin(None)))  # each waits for a first version
            self._has_read = True
        while True:
            try:
                with contextlib.closing(_Search(handle, self._group.patience())) as search:
                    return self._read_once(search, version, take, destination)
            except NotFoundError:  # unless it was named, a new owner has replaced the slots
                if version is not None:
                    raise

    def _read_once(
        self,
        search: _Search,
        version: int | None,
        take: Callable[[int], T],
        destination: Destination | None,
    ) -> T:
        def begin() -> tuple[str, object, _Report]:
            held = None
            if version is None and destination and destination.is_up_to_date(search.handle):
                held = destination.held
            elif version is None and self._group.rank == 0:
                search.pin(None)
            return str(version), held, search.report()

        asked, held, answers = zip(*self._group.agree(begin), strict=True)
        if len(set(asked)) > 1:
            raise MismatchError(f"the ranks ask for different versions: {', '.join(asked)}")
        if held[0] and all(theirs == held[0] for theirs in held):
            return cast(T, held[0][0])
        number = self._find_common(search, answers) if version is None else version
        return self._group.do(lambda: take(number))

    def _find_common(self, search: _Search, answers: Iterable[Any]) -> int:
        while True:
            reports = list(map(_read_report, answers))
            if common := set(reports[0].pinned).intersection(*(r.pinned for r in reports)):
                return max(common)[0]
            if any(report.is_overdue for report in reports):
                newest = [report.newest[0] for report in reports]
                raise TimeoutError(
                    f"the ranks have no version in common; their newest are {newest}"
                )
            answers = self._group.agree(functools.partial(search.advance, reports))

    def follow(
        self,
        handle: _native.Subscriber,
        yielded: tuple[int, int, int],
        wait: bool,
        timeout: float | None,
    ) -> bool:
        """As the handle's own `follow`, which rank 0 asks for all."""

        def ask() -> bool | None:
            handle.require_open()
            if self._group.rank == 0:
                with contextlib.suppress(TimeoutError):
                    return handle.follow(yielded, wait, timeout, _SLICE_SECONDS)
            return None

        while (more := self._group.agree(ask)[0]) is None:
            pass
        return bool(more)

    def close(self) -> None:
        self._group.close()
